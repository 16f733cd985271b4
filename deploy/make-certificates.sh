# usage: sh make-certificates.sh FOLDER NAME [FOLDER NAME]...
# For compose.yaml. Gives each folder to user 10001, with ca.crt, and tls.crt and tls.key for its DNS name. The authority's
# key is not kept, so there can be no other certificate. A later run changes nothing while the first folder has its own.
set -eu
first=$1
[ ! -e "$first/complete" ] || exit 0
umask 077
authority=$(mktemp -d -p /dev/shm)
trap 'rm -r "$authority"' EXIT

certify() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3650 "$@"; }

certify -subj /CN=kvtrie-compose -keyout "$authority/ca.key" -out "$authority/ca.crt"
while [ $# -gt 0 ]; do
  certify -CA "$authority/ca.crt" -CAkey "$authority/ca.key" -subj "/CN=$2" -keyout "$1/tls.key" -out "$1/tls.crt" \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=DNS:$2"
  cp "$authority/ca.crt" "$1/"
  chown -R 10001:10001 "$1"
  shift 2
done
touch "$first/complete"
