-- Runs modules or functions in turn.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local surplus = require "neap.nn.surplus"

---Its steps may be given one by one, or in a list.
local Sequential = module.class "Sequential"

---@param ... Module|function|(Module|function)[]
function Sequential:init(...)
  local steps, count = { ... }, select("#", ...)
  if count == 1 and type(steps[1]) == "table" and not getmetatable(steps[1]) then
    steps = steps[1] --[[@as Module[] ]]
    count = table.maxn(steps)
    for key in pairs(steps) do
      if type(key) ~= "number" then
        check.fail("Sequential", "the steps must be a list, not named as %s", check.describe(key))
      end
    end
  end
  for i = 1, count do
    self[i] = check.argument("Sequential", "step " .. i, "callable", steps[i])
  end
end

---@type table<any, boolean>
local is_op = {}
for _, op in pairs(neap) do
  is_op[op] = true
end

---How many arguments a step takes after its input. An op has its options there, so it takes none.
---@param step any
---@return number
local function capacity(step)
  local is_function = type(step) == "function"
  local fn = is_function and step
    or module.is_module(step) and step.forward
    or getmetatable(step).__call
  if fn == Sequential.forward then
    local most = 0
    for _, inner in ipairs(step) do
      most = math.max(most, capacity(inner))
    end
    return most
  end
  if is_op[fn] or layer.is_unary[fn] then return 0 end
  if type(fn) ~= "function" then return math.huge end
  local info = debug.getinfo(fn, "u")
  return info.isvararg and math.huge or math.max(info.nparams - (is_function and 1 or 2), 0)
end

---@param x any
---@param ... any such as a mask, for each step that takes them
---@return any
function Sequential:forward(x, ...)
  local count = surplus.count(x, ...)
  if count > 0 and count > capacity(self) then
    local format = "argument %d is one too many; no step takes it, as a mask or otherwise"
    check.fail("Sequential", format, capacity(self) + 2)
  end
  for _, step in ipairs(self) do
    if count == 0 then
      x = step(x)
    else
      x = step(x, unpack({ ... }, 1, math.min(count, capacity(step))))
    end
  end
  return x
end

---@class neap.nn.sequential
local M = { Sequential = Sequential }

return M
