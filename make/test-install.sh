#!/bin/sh
# Installs the working tree in each way that LuaRocks offers, with no network, and uses each copy
# from outside the checkout. Run by `make test-install`, which passes CUDA and CUDA_ARCH.
set -eu

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/neap" "$scratch/empty"
git ls-files -z --cached --others --exclude-standard |
  tar -c --null --ignore-failed-read -T - | tar -x -C "$scratch/neap"
cat docs/reference/*.md | head -c 20000 >"$scratch/text"
cuda=${CUDA:-} arch=${CUDA_ARCH:-}
unset CUDA CUDA_ARCH LUA_PATH LUA_CPATH MAKELEVEL NEAP_BUILD

# These builds only have to work, so they leave out the optimiser and the vector kernels.
export MAKEFLAGS='KERNEL_FLAGS=-fopenmp-simd WITHOUT_AVX=1'

cd "$scratch"
git -C neap init -q
git -C neap add -A
git -C neap -c user.name=test -c user.email= -c commit.gpgsign=false commit -qm test

rocks() {
  tree=$1 && shift
  luarocks --lua-version 5.1 --only-server "$scratch/empty" --tree "$scratch/$tree" "$@" >log 2>&1
}

show_log() { cat log && exit 1; }

try() {
  "$1/bin/neap" doctor | tee log | grep -q "^neap .* in .*/$1/share/" || show_log
  grep -q '^self-test  *cpu passed' log || show_log
  echo '?softmax' | "$1/bin/neap" | grep -q '^Example:'
  "$1/bin/neap" generate --help | grep -q '^usage: neap generate'
  echo "ok: $2"
}

sed "s|git+file://\.|git+file://$scratch/neap|" neap/rockspec/neap-scm-1.rockspec >neap-scm-1.rockspec
rocks git install neap-scm-1.rockspec CUDA="$cuda" CUDA_ARCH="$arch" CFLAGS=-O0 || show_log
try git "from a git URL"

rocks git pack neap || show_log
rocks git remove neap || show_log
rocks binary install neap-scm-1.*.rock || show_log
try binary "from a binary rock"
binary/bin/neap train --data text --out model --depth 1 --batch 2 --steps 3 | grep '^step 3: validation loss [0-9]'

# This nvcc is too old, this mpicc does not work, and shaderc is the system's.
export SHADERC=
make -s -C neap rock >log 2>&1 || show_log
printf '#!/bin/sh\necho "Cuda compilation tools, release 12.4, V12.4.131"\n' >old-nvcc
chmod +x old-nvcc
rocks source install neap/build/neap-*.src.rock NVCC="$scratch/old-nvcc" MPICC=false CFLAGS=-O0 ||
  show_log
grep -q 'old-nvcc is 12.4' log || show_log
try source "from the release's source rock"
source/bin/neap doctor | tee log | grep -q '^MPI  *absent' || show_log

mkdir broken
echo '#error absent' >broken/jansson.h
if CPATH=$scratch/broken rocks lacking install neap/build/neap-*.src.rock CUDA=0; then show_log; fi
grep -q libjansson-dev log || show_log
echo "ok: a missing library is named with its package"
