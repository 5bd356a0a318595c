-- Runs modules or functions in turn.
local capacity = require "neap.nn.capacity"
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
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

layer.is_chain[Sequential.forward] = true

---@class neap.nn.sequential
local M = { Sequential = Sequential }

return M
