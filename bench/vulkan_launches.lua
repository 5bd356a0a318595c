-- usage: luajit bench/vulkan_launches.lua [device]
-- What the Vulkan plug-in itself costs: launches, barriers, waits and copies, with a tiny shader.
local neap = require "neap"
local shaders = require "spec.support.shaders"

local device = arg[1] or "vulkan"
io.stdout:setvbuf "line"
print(neap.device_name(device))

-- The best of five, in seconds.
local function time(fn)
  local best = math.huge
  for _ = 1, 5 do
    neap.synchronize()
    local start = neap.clock()
    fn()
    neap.synchronize()
    best = math.min(best, neap.clock() - start)
  end
  return best
end

local function each(title, count, calls, fn)
  local seconds = time(function()
    for _ = 1, calls do
      fn()
    end
  end)
  print(("%-48s %8.2f us"):format(title, seconds / count / calls * 1e6))
end

local x = neap.zeros(64):to(device)
local short = shaders.compile(device, "Floats x;", "a.x.at[i] += 1;")
local long = shaders.compile(device, "Floats x; double pad[64];", "a.x.at[i] += 1;", true)

-- Launches in chains that do not depend on one another.
local function chains(shader, count, width, is_eager)
  local launches, tensors = {}, {}
  for i = 1, count do
    tensors[i] = tensors[i - width] or neap.zeros(64):to(device)
    launches[i] =
      { shader, 1, { "written", tensors[i] }, follows = { i > width and i - width or nil } }
    for at = 1, shader == long and 64 or 0 do
      launches[i][3 + at] = { "float64" }
    end
  end
  return shaders.program(device, launches, is_eager)
end

each("a launch", 1, 2000, chains(short, 1, 1, true))
each("a launch with long arguments", 1, 2000, chains(long, 1, 1, true))
each("a graph of one launch", 1, 200, chains(short, 1, 1))
each("in a graph, a launch with a barrier", 500, 4, chains(short, 500, 1))
each("the same, with long arguments", 500, 4, chains(long, 500, 1))
each("in a graph, a launch of four to a barrier", 500, 4, chains(short, 500, 4))
each("in a graph, a launch with no barrier", 500, 4, chains(short, 500, 500))

local add, small = shaders.program(device, { { short, 1, { "written", x } } }, true), neap.zeros(64)
each("a launch and a wait", 1, 200, function()
  add()
  neap.synchronize()
end)
each("a launch and a download of 256 bytes", 1, 200, function()
  add()
  x:to("cpu"):free()
end)
each("an upload of 256 bytes", 1, 1000, function() small:to(device):free() end)

local host = neap.ones(2 ^ 26)
local there = host:to(device)
print(("upload   %6.1f GB/s"):format(2 ^ 28 / time(function() host:to(device):free() end) / 1e9))
print(("download %6.1f GB/s"):format(2 ^ 28 / time(function() there:to("cpu"):free() end) / 1e9))

-- As generation reads its tokens while the next step runs.
local side, step, waited = neap.cuda.Stream(device), chains(short, 2000, 1), math.huge
local whole = time(function()
  side:run(add)
  step()
  local start = neap.clock()
  side:run(x.to, x, "cpu")
  waited = math.min(waited, neap.clock() - start)
end)
print(
  ("a download on another stream waits %.0f us, beside %.0f us of work"):format(
    waited * 1e6,
    whole * 1e6
  )
)
