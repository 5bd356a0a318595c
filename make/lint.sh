#!/bin/sh
# usage: lint.sh check|format
# Run by `make lint` and `make format`, which pass BUILD and INCLUDES.
set -eu

STYLUA=2.5.2
LUALS=3.17.1

# Debian has neither of these, so they come from conda-forge, unless PATH has the same versions.
tools=${XDG_CACHE_HOME:-$HOME/.cache}/neap/stylua-$STYLUA-luals-$LUALS
PATH=$tools/bin:$PATH
has() { "$1" --version 2>/dev/null | grep -qwF "$2"; }
if ! has stylua $STYLUA || ! has lua-language-server $LUALS; then
  if ! command -v micromamba >/dev/null; then
    echo "neap: put StyLua $STYLUA and lua-language-server $LUALS on PATH, or micromamba" >&2
    exit 1
  fi
  echo "neap: installing StyLua and lua-language-server into $tools"
  rm -rf "$tools"
  micromamba create -q -y -p "$tools" -c conda-forge stylua=$STYLUA lua-language-server=$LUALS
fi

c_files() { find src kernels -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh'; }

lua_files() {
  find . -maxdepth 1 -name '*.lua' -o -name .busted -o -name .luacheckrc
  echo bin/neap
  find bench examples lua make rockspec spec src -name '*.lua' -o -name '*.rockspec'
}

check_c_format() { c_files | xargs clang-format --dry-run --Werror; }

check_lua_format() { lua_files | xargs stylua --check; }

check_lua() { lua_files | xargs luacheck --quiet --no-color; }

check_shell() { shellcheck make/*.sh bench/*.sh .ci/run; }

check_types() {
  work=$BUILD/luals
  mkdir -p "$work"
  lua-language-server --check . --checklevel Warning --logpath "$work" --metapath "$work/meta" \
    >"$work/report" && return
  tr '\r' '\n' <"$work/report" | grep -vE '^ *$|^[>=]+ '
  return 1
}

# Kernels that are compiled for each compute type are checked as their float build.
check_c() {
  {
    find src kernels/cpu -name '*.c' ! -path 'kernels/cpu/*/*' | sed "s|\$| -- -std=c11 $INCLUDES|"
    if mpi=$(mpicc --showme:compile 2>/dev/null); then
      echo "kernels/mpi/collective.c -- -std=c11 $INCLUDES $mpi"
    fi
    if vulkan=$(pkg-config --cflags vulkan shaderc 2>/dev/null); then
      find kernels/vulkan -name '*.c' | sed "s|\$| -- -std=c11 $INCLUDES $vulkan -DHEADERS\\\\(X\\\\)=|"
    fi
    find kernels/cpu/*/ -name '*.c' |
      sed "s|\$| -- -std=c11 $INCLUDES -DREAL=float -DBUILD=float_plain -DISA=plain|"
  } | xargs -L 1 -P "$(nproc)" clang-tidy --quiet --extra-arg=-fno-caret-diagnostics
}

if [ "$1" = format ]; then
  c_files | xargs clang-format -i
  lua_files | xargs stylua
  exit
fi

failed=''
for check in c_format lua_format lua shell types c; do
  echo "lint: $check"
  "check_$check" || failed="$failed $check"
done
if [ -n "$failed" ]; then
  echo "neap: lint failed:$failed" >&2
  exit 1
fi
