rockspec_format = "3.0"
package = "neap"
version = "0.1.0-1"

-- `make dist` writes this archive, and beside it a copy of this file with the archive's whole URL.
source = { url = "neap-0.1.0.tar.gz" }

description = {
  summary = "A tensor engine for LuaJIT that trains neural networks on the GPU and the CPU",
  detailed = [[
    Tensors, autograd, layers, optimizers and transformer models, on a C core with CUDA kernels.
    It runs under LuaJIT, and opens OpenBLAS (libopenblas.so.0) at run time. CUDA is built if nvcc
    12.8 or later is found: CUDA=0 leaves it out, and CUDA_ARCH="80 90" names the cards.
    MPI, for data-parallel training, is built if mpicc is found: MPI=0 leaves it out.
    NVCC and MPICC name those two compilers.
    Vulkan, for other GPUs, is built if pkg-config finds it and shaderc: VULKAN=0 leaves it out.
    The tokenizer opens Oniguruma and utf8proc when it needs them, .npz files libzip, and downloads
    libcurl and libcrypto. The server opens libmicrohttpd.
    The prompt opens libedit for line editing, and plots open cairo to save PNG.
  ]],
  license = "MIT",
}

supported_platforms = { "linux" }

-- LuaJIT counts as Lua 5.1. To depend on "luajit" would make LuaRocks look for a rock of that name.
dependencies = { "lua == 5.1" }

-- LuaRocks reports a missing one by its key, so the keys are the names of Debian's packages.
external_dependencies = {
  LIBJANSSON_DEV = { library = "jansson" },
  ZLIB1G_DEV = { library = "z" },
}

build = {
  type = "make",
  variables = {
    BUILD = "build/rock",
    CFLAGS = "$(CFLAGS)",
    CUDA = "$(CUDA)",
    CUDA_ARCH = "$(CUDA_ARCH)",
    LUA_INCDIR = "$(LUA_INCDIR)",
    MPI = "$(MPI)",
    MPICC = "$(MPICC)",
    NVCC = "$(NVCC)",
    VULKAN = "$(VULKAN)",
  },
  install_variables = { LUADIR = "$(LUADIR)", LIBDIR = "$(LIBDIR)", BINDIR = "$(BINDIR)" },
  copy_directories = { "examples" },
}

-- LuaRocks' wrapper would start the command under plain Lua.
deploy = { wrap_bin_scripts = false }
