-- Tries many random programs, compiled against eager, and prints each that fails as a script.
local USAGE =
  "usage: luajit spec/support/program/search.lua FIRST COUNT [--device cuda|sm_90] [--large] [--verbose]"

local program = require "spec.support.program"

local first, count = tonumber(arg[1]), tonumber(arg[2])
local device, profiles, is_verbose = "cpu", { "small", "wide" }, false
local at = 3
while first and arg[at] do
  if arg[at] == "--device" and arg[at + 1] then
    device, at = arg[at + 1], at + 1
  elseif arg[at] == "--large" then
    profiles = { "large" }
  elseif arg[at] == "--verbose" then
    is_verbose = true
  else
    first = nil
  end
  at = at + 1
end
if not (first and count) then
  io.stderr:write(USAGE, "\n")
  os.exit(2)
end

-- The plan for sm_90 runs on the CPU, and NVRTC compiles its kernels if NVRTC=1.
local compile
if device == "sm_90" then
  local function check_sources(steps)
    local sources = require("neap.compile.codegen.launches").sources(steps)
    if os.getenv "NVRTC" then require("neap.core").precompile(90, sources) end
  end
  device = "cpu"
  function compile(fn) return require "spec.support.interpret"(fn, 2, check_sources) end
end

io.stdout:setvbuf "line"
require("neap").zeros({ 1 }, { device = device }) -- a missing device is one error, not one a seed
local tried, failed = 0, 0
for seed = first, first + count - 1 do
  for _, name in ipairs(profiles) do
    local title, written = ("-- seed %d, %s"):format(seed, name), nil
    local ok, message = pcall(function()
      written = program.write(program[name], seed)
      if not written then return end
      if is_verbose then print(title .. "\n" .. program.text(written, device)) end
      program.check(written, device, compile)
    end)
    if written or not ok then tried = tried + 1 end
    if not ok then
      failed = failed + 1
      print(("%s: %s"):format(title, (tostring(message):gsub("\n", "\n-- "))))
      print(written and program.text(written, device) .. "\n" or "")
    end
    collectgarbage()
  end
end
print(("-- %d of %d programs failed"):format(failed, tried))
os.exit(failed == 0 and 0 or 1)
