#!/usr/bin/env bash
# test_clean_system.py runs this as root, inside a system that is thrown away afterwards.
set -euxo pipefail
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive PIP_NO_INDEX=1 PIP_FIND_LINKS=/root/index
cd /root
trap 'for job in $(jobs -p); do kill "$job"; done' EXIT

# The wheel serves by UCX, with nothing else installed.
[[ -z $(type -p cc c++; ldconfig -p | grep -E 'grpc|ibverbs|rocksdb|libucp') ]]
python3 -m venv venv
venv/bin/pip install ./*.whl
touch node.log
metrics=$(venv/bin/python -c 'from kvtrie.node_process import free_addresses; print(*free_addresses(1))')
venv/bin/kvtrie serve --listen 127.0.0.1:0 --metrics-listen "$metrics" --data-dir data --ucx-transports sysv 2>node.log &
node=$!
until address=$(grep -oP 'listening on \K\S+' node.log); do
  kill -0 $node || { cat node.log; exit 1; }
  sleep 0.2
done
venv/bin/kvtrie bench "$address" --transport ucx --prompts 2 --duration 100ms --timeout 60s
python3 -c "import urllib.request; print(urllib.request.urlopen('http://$metrics/metrics').read().decode())" |
  grep -E 'kvtrie_direct_transfers_total\{lane="sysv"\} [1-9]'  # UCX names its lane.
kill $node
wait $node

# A source install fails with one command, after which nothing is missing.
if venv/bin/pip install ./source.tar >source.log 2>&1; then exit 1; fi
grep -A6 'needs system packages' source.log
read -ra missing < <(grep -m1 -oP 'apt-get install --no-install-recommends \K.*' source.log)
apt-get install -qq --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io "${missing[@]}" >/dev/null
venv/bin/pip install cmake nanobind ninja
tar -xf source.tar
PATH=$PWD/venv/bin:$PATH cmake -S kvtrie -B build -G Ninja -DKVTRIE_BUILD_PYTHON=ON -DKVTRIE_BUILD_TESTS=OFF \
  -Dnanobind_DIR="$(venv/bin/python -m nanobind --cmake_dir)"
