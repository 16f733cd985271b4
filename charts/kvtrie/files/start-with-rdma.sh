# Arguments: the MiB that the node may register with the adapter, UCX's transports and devices, and then kvtrie's own.
# A pod inherits its limit on locked memory from the container runtime, and IPC_LOCK does not lift it for a non-root user.
needed=$1 transports=$2 devices=$3
shift 3
limit=$(ulimit -l)
if [ "$limit" != unlimited ] && [ "$limit" -lt "$(expr "$needed" \* 1024)" ]; then
  printf '{"level":"error","message":"%s %s"}\n' >&2 \
    "RDMA cannot work: this pod may lock $limit KiB of memory, and needs $needed MiB." \
    "Set LimitMEMLOCK=infinity for the container runtime's service, or turn rdma off."
  exit 1
fi
export KVTRIE_SERVE_UCX_TRANSPORTS="$transports" KVTRIE_SERVE_UCX_DEVICES="$devices"
exec kvtrie "$@"
