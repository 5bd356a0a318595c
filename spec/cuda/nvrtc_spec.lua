-- Compiling for a card needs the CUDA library and NVRTC, but no card.
local files = require "spec.support.files"
local process = require "spec.support.process"

local COMPILE = [[
  require "neap"
  require("neap.core").precompile(%d, { 'extern "C" __global__ void fill(float *x) { *x = 1; }' })
]]

describe("NVRTC", function()
  local library = package.searchpath("neap.cuda", package.cpath)
  if not library then return pending "needs a build with CUDA" end

  -- What is kept for a card, after a run of this command line, in which $1 is the Lua.
  local function compiled(capability, line)
    local code
    files.with_folder(function(folder)
      local script = 'export NEAP_CACHE="$2"; ' .. line
      assert.same({ "", 0 }, { process.shell(script, COMPILE:format(capability), folder) })
      code = files.read(folder .. "kernels/" .. files.list(folder .. "kernels")[1])
      files.remove_folder(folder .. "kernels/")
    end)
    return code
  end

  it("is found with its builtins by the library's rpath alone", function()
    local loader = files.read("/proc/self/maps"):match "/%S*/ld%-[^/%s]*%.so[.%d]*"
    local line = 'unset LD_LIBRARY_PATH; %s --inhibit-cache "$(command -v luajit)" -e "$1"'
    assert.matches("\127ELF", compiled(90, line:format(loader)))
  end)

  it(
    "makes PTX for a card that is newer than it",
    function() assert.matches("%.entry fill", compiled(990, 'luajit -e "$1"')) end
  )
end)
