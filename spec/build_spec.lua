-- What make would do, as its dry run prints it.
local files = require "spec.support.files"
local process = require "spec.support.process"

local MAKE = "unset MAKEFLAGS MAKELEVEL CUDA CUDA_ARCH MPI NVCC MPICC; "

-- Calls fn(path) with a program that answers as this release of nvcc does.
local function with_nvcc(release, fn)
  files.with_folder(function(folder)
    local banner = ("Cuda compilation tools, release %s, V%s.1"):format(release, release)
    local path = files.write(folder .. "nvcc", ('#!/bin/sh\necho "%s"\n'):format(banner))
    process.shell('chmod +x "$1"', path)
    fn(path)
  end)
end

local function plan(line, nvcc)
  local output, status = process.shell(MAKE .. line .. ' -n BUILD="$1.build" CUDA_ARCH=90', nvcc)
  assert.equal(0, status, output)
  return output
end

describe("the build", function()
  it("shares one set of jobs among its makes, with no warning", function()
    local output, status = process.shell(MAKE .. "make -n for-this-machine CUDA=0")
    assert.equal(0, status, output)
    assert.matches(" core *\n", output)
    assert.equal(1, select(2, output:gsub("directory %-j%d", "")))
    assert.is_nil(output:find "warning:")
  end)

  it("is for the CPU, and says why, with an nvcc before 12.8", function()
    for _, release in ipairs { "9.2", "11.8", "12.0", "12.6" } do
      with_nvcc(release, function(nvcc)
        local wanted = ("needs CUDA 12.8 or later, and %s is %s"):format(nvcc, release)
        local output = plan('make NVCC="$1"', nvcc)
        assert.matches("for the CPU alone: neap " .. wanted, output, 1, true)
        assert.matches(" core *\n", output)
        local refusal, status =
          process.shell(MAKE .. 'make NVCC="$1" "$1.b/obj/cuda-targets" BUILD="$1.b"', nvcc)
        assert.matches(wanted, refusal, 1, true)
        assert.not_equal(0, status)
      end)
    end
  end)

  it("has CUDA with a later one", function()
    for _, release in ipairs { "12.8", "12.10", "13.0" } do
      with_nvcc(release, function(nvcc)
        local output = plan('make NVCC="$1"', nvcc)
        assert.matches(" core cuda\n", output)
        assert.is_nil(output:find "needs CUDA")
      end)
    end
  end)

  it("takes an empty compiler, as LuaRocks passes it, for none given", function()
    with_nvcc("13.0", function(nvcc)
      local output = plan('NVCC="$1" MPICC="$1" make core cuda NVCC= MPICC=', nvcc)
      assert.matches(nvcc .. " -std=c++17", output, 1, true)
      assert.matches(nvcc .. " -std=c11", output, 1, true)
      output = plan('PATH="${1%/*}:$PATH" make cuda NVCC= MPICC=', nvcc)
      assert.matches(nvcc .. " -std=c++17", output, 1, true)
    end)
  end)
end)
