#!/bin/sh
# usage: run.sh FOLDER PEERS [gpu|cpu]
# Runs neap's benchmarks and PyTorch's in turn, and leaves what each printed in FOLDER. PEERS holds
# torch_train.py and torch_ops.py. The first run of each starts with no cached kernels.
set -eu

results=$1 peers=$2 python=${PYTHON:-python3}
if [ ! -r "$peers/torch_train.py" ]; then
  echo "neap: PyTorch's scripts are not in $peers; name their folder with PEERS=" >&2
  exit 1
fi
mkdir -p "$results"
caches=$(mktemp -d)
trap 'rm -rf "$caches"' EXIT

run() {
  name=$1
  shift
  echo "bench: $name"
  cache=$caches/$name
  NEAP_CACHE=$cache CUDA_CACHE_PATH=$cache TORCHINDUCTOR_CACHE_DIR=$cache TRITON_CACHE_DIR=$cache \
    "$@" >>"$results/$name"
}

on_two_cores() { NEAP_THREADS=2 OMP_NUM_THREADS=2 taskset -c 0,1 "$@"; }

if [ "${3:-gpu}" = gpu ]; then
  rm -f "$results"/ops.* "$results"/gpt2.* "$results"/qwen3.* "$results"/char.* "$results"/tiny.*
  run ops.neap luajit bench/ops.lua
  run ops.torch "$python" "$peers/torch_ops.py"
  for model in gpt2 qwen3 char tiny; do
    for mode in eager best; do
      run "$model.$mode.torch" "$python" "$peers/torch_train.py" $model $mode
      run "$model.$mode.neap" luajit bench/train.lua $model $mode
    done
    run "$model.deterministic.neap" luajit bench/train.lua $model best --deterministic
  done
fi

# A shared processor's speed drifts, so the two sides take turns and the report keeps each one's best.
if [ "${3:-cpu}" = cpu ]; then
  rm -f "$results"/cpu*
  for _ in 1 2 3 4 5; do
    for mode in eager best; do
      run "cpu.$mode.torch" on_two_cores "$python" "$peers/torch_train.py" tiny $mode --device cpu
      run "cpu.$mode.neap" on_two_cores luajit bench/train.lua tiny $mode --device cpu
    done
    run cpu_ops.torch on_two_cores "$python" bench/torch_cpu_ops.py
    run cpu_ops.neap on_two_cores luajit bench/cpu_ops.lua
  done
fi
