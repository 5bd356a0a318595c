#!/bin/sh
# usage: setup.sh [--check] NEED...
# Installs the system packages that these needs lack. Whatever works counts, wherever it lies.
# With --check it only names them.
set -eu

DUCKDB=${HOME:-}/.local/share/neap/duckdb
SHADERC=${HOME:-}/.local/share/neap/shaderc

compiles() { printf '#include <%s>\n' "$1" | ${CC:-cc} -E -isystem "${LUA_INCDIR:-.}" -x c -; }

is_met() {
  case $1 in
    cc) compiles stdio.h ;;
    lua-headers) # make looks in the second folder too, once it is there
      test -f "${LUA_INCDIR:-.}/lauxlib.h" || test -f /usr/include/luajit-2.1/lauxlib.h ||
        compiles lauxlib.h
      ;;
    jansson | zlib) compiles "$1.h" ;;
    openblas)
      luajit -e 'require("ffi").load "libopenblas.so.0"' ||
        /sbin/ldconfig -p | grep -F libopenblas.so.0
      ;;
    oniguruma) luajit -e 'require("ffi").load "libonig.so.5"' ;;
    utf8proc) /sbin/ldconfig -p | grep -F libutf8proc.so. ;;
    libzip) /sbin/ldconfig -p | grep -E 'libzip\.so\.[45] ' ;;
    libcurl) /sbin/ldconfig -p | grep -F libcurl.so.4 ;;
    libcrypto) /sbin/ldconfig -p | grep -E 'libcrypto\.so\.(3|1\.1) ' ;;
    libmicrohttpd) /sbin/ldconfig -p | grep -F libmicrohttpd.so.12 ;;
    libturbojpeg | libspng | libsoxr) /sbin/ldconfig -p | grep -F "$1.so.0" ;;
    libsndfile | libprotobuf-c) /sbin/ldconfig -p | grep -F "$1.so.1" ;;
    libonnx-testdata) test -d /usr/share/libonnx-testdata ;;
    duckdb) test -f "$DUCKDB/lib/libduckdb.so" || luajit -e 'require("ffi").load "libduckdb.so"' ;;
    mpi) command -v mpirun && CC=${MPICC:-mpicc} compiles mpi.h ;;
    vulkan) pkg-config --exists vulkan shaderc ;;
    shaderc) test -f "$SHADERC/lib/libshaderc.so.1" ;;
    lavapipe) ls /usr/share/vulkan/icd.d/lvp_icd*.json ;;
    vulkan-validationlayers) test -f /usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json ;;
    python3-venv) python3 -c 'import ensurepip' ;;
    libedit | libcairo) luajit -e "require('ffi').load '$1.so.2'" ;;
    busted) luajit -e 'require "busted.runner"' ;;
    fortunes) sh "$(dirname "$0")/fortunes.sh" --folder ;;
    *) command -v "$1" ;;
  esac
} >/dev/null 2>&1

packages_for() {
  case $1 in
    cc) echo gcc libc6-dev ;;
    lua-headers) echo libluajit-5.1-dev ;;
    jansson) echo libjansson-dev ;;
    zlib) echo zlib1g-dev ;;
    openblas) echo libopenblas0 ;;
    oniguruma) echo libonig5 ;;
    utf8proc) echo libutf8proc-dev ;; # each of these libraries' own packages is named by its version
    libzip) echo libzip-dev ;;
    libmicrohttpd) echo libmicrohttpd-dev ;;
    libcrypto) echo libssl-dev ;;
    libcurl) echo libcurl4 ;;
    libedit | libcairo) echo "${1}2" ;;
    libturbojpeg | libspng | libsoxr) echo "${1}0" ;;
    libsndfile | libprotobuf-c) echo "${1}1" ;;
    mpi) echo openmpi-bin libopenmpi-dev ;;
    vulkan) echo pkg-config libvulkan-dev libshaderc-dev ;;
    lavapipe) echo mesa-vulkan-drivers ;;
    busted) echo lua-busted ;;
    aarch64-linux-gnu-gcc) echo gcc-aarch64-linux-gnu libc6-dev-arm64-cross ;;
    ip) echo iproute2 ;;
    qemu-aarch64) echo qemu-user ;;
    luacheck) echo lua-check ;;
    luarocks) echo luarocks lua5.1 liblua5.1-0-dev ;;
    *) echo "$1" ;;
  esac
}

quit() {
  echo "neap: $*" >&2
  exit 1
}

# usage: from_conda FOLDER WHAT_IS_LOST PACKAGE...
from_conda() {
  folder=$1 loss=$2 && shift 2
  if command -v micromamba >/dev/null; then
    echo "neap: installing $* into $folder"
    micromamba create -q -y -p "$folder" -c conda-forge "$@" || quit "could not install $*"
  else
    echo "neap: with no micromamba to install $*, $loss" >&2
  fi
}

# Debian has no DuckDB. Builds after 1.3 do not load beside Debian 12's C++ library, which CUDA uses.
install_duckdb() { from_conda "$DUCKDB" "Parquet is not tested" libduckdb=1.3; }

install_shaderc() {
  from_conda "$SHADERC" "Vulkan may lack matrix units" shaderc=2026.3 libvulkan-headers=1.4
}

find_missing() {
  missing='' packages=''
  for need; do
    if { [ "$need" = duckdb ] || [ "$need" = shaderc ]; } && $installs; then
      is_met "$need" || "install_$need"
      continue
    fi
    is_met "$need" || missing="$missing $need" packages="$packages $(packages_for "$need")"
  done
}

installs=true
if [ "${1:-}" = --check ]; then installs=false && shift; fi
find_missing "$@"
[ -n "$missing" ] || exit 0

{ $installs && command -v apt-get >/dev/null; } ||
  quit "missing:$missing. Install this system's packages for them; Debian's are:$packages"
sudo=''
if [ "$(id -u)" != 0 ]; then
  command -v sudo >/dev/null || quit "missing:$missing. As root, run: apt-get install$packages"
  sudo=sudo
fi

echo "neap: installing system packages${sudo:+ with sudo}:$packages"
apt_get() { $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@"; }
# One broken source fails the update, and the others may still have what we need.
apt_get update || true
# shellcheck disable=SC2086 # a list of words
apt_get install -y --no-install-recommends $packages >/dev/null ||
  quit "could not install:$packages"

find_missing "$@"
[ -z "$missing" ] || quit "still missing after installing:$missing"
