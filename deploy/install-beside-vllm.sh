# usage: sh install-beside-vllm.sh FOLDER
# For Dockerfile.vllm. Installs the wheel in FOLDER that fits python3, and what its extras need. vLLM's kernels are
# compiled for one PyTorch, so it fails rather than replace either. Nothing from an index may stand in for the wheel.
set -eu
constraints=$1/constraints.txt
python3 -m pip install --no-index --find-links "$1" kvtrie
python3 -m pip list --format=freeze | grep -iE '^(kvtrie|vllm|torch[a-z]*|triton)==' >"$constraints"
python3 -m pip install --constraint "$constraints" 'kvtrie[proxy,transformers,vllm]'
