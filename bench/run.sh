#!/bin/sh
# usage: run.sh FOLDER [gpu|ops|zoo|papers|mobile|cpu|cpu_ops|zoo_cpu]...
# Runs neap's benchmarks and PyTorch's in turn, and leaves what each printed in FOLDER. The first run
# of each starts with no cached kernels. MODELS picks some of the models of zoo, papers or zoo_cpu.
set -eu

PARTS='gpu ops zoo papers mobile cpu cpu_ops zoo_cpu'
ZOO='modern packed moe vit resnet50 mlp lstm'
PAPERS='sandwich parallel dit'

results=${1:?usage: run.sh FOLDER [PART]...} python=${PYTHON:-python3}
shift
parts=${*:-$PARTS}
for part in $parts; do
  case " $PARTS " in *" $part "*) continue ;; esac
  echo "neap: there is no part '$part'; the parts are $PARTS" >&2
  exit 1
done
if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
  echo "neap: $python has no PyTorch; name another with PYTHON=" >&2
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

measure_ops() {
  rm -f "$results"/ops.*
  run ops.neap luajit bench/ops.lua
  run ops.torch "$python" bench/torch_ops.py
}

measure_gpu() {
  for model in gpt2 qwen3 char tiny; do
    rm -f "$results/$model".*
    for mode in eager best; do
      run "$model.$mode.torch" "$python" bench/torch_train.py $model $mode
      run "$model.$mode.neap" luajit bench/train.lua $model $mode
    done
    run "$model.deterministic.neap" luajit bench/train.lua $model best --deterministic
  done
}

# A shared processor's speed drifts, so the two sides take turns and the report keeps each one's best.
measure_cpu() {
  rm -f "$results"/cpu.*
  for _ in 1 2 3 4 5; do
    for mode in eager best; do
      run "cpu.$mode.torch" on_two_cores "$python" bench/torch_train.py tiny $mode --device cpu
      run "cpu.$mode.neap" on_two_cores luajit bench/train.lua tiny $mode --device cpu
    done
  done
}

measure_cpu_ops() {
  rm -f "$results"/cpu_ops.*
  for _ in 1 2 3 4 5; do
    run cpu_ops.torch on_two_cores "$python" bench/torch_cpu_ops.py
    run cpu_ops.neap on_two_cores luajit bench/cpu_ops.lua
  done
}

# usage: measure_models PART FILE NAMES
measure_models() {
  for model in ${MODELS:-$3}; do
    rm -f "$results/$1.$model".*
    run "$1.$model.torch" "$python" bench/zoo/run.py "$model" best --models "bench/zoo/$2.py"
    run "$1.$model.neap" luajit bench/zoo/run.lua "$model" best --models "bench/zoo/$2.lua"
  done
}

measure_zoo() { measure_models zoo models "$ZOO"; }

measure_papers() { measure_models papers papers "$PAPERS"; }

measure_mobile() { measure_models mobile mobile mobilenet; }

# Both of PyTorch's modes write to one file, so the faster counts.
measure_zoo_cpu() {
  for model in ${MODELS:-$ZOO}; do
    rm -f "$results/zoo_cpu.$model".*
    for _ in 1 2 3; do
      for mode in best eager; do
        run "zoo_cpu.$model.torch" on_two_cores "$python" bench/zoo/run.py "$model" $mode --small
      done
      run "zoo_cpu.$model.neap" on_two_cores luajit bench/zoo/run.lua "$model" best --small
    done
  done
}

for part in $parts; do
  "measure_$part"
done
