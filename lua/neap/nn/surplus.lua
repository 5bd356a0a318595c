-- What becomes of the arguments that follow a layer's input. Lua passes on all the results of a
-- call, as in `head(lstm(x))`, and those are dropped. A mask or an option never is.
local check = require "neap.base.check"

local surplus = {}

---@type table<Tensor, any> a module's first result, and its second
local came_with = setmetatable({}, { __mode = "kv" })

---@param value any
---@return boolean
local function is_mask(value) return check.is_tensor(value) and value.dtype == "bool" end

---Notes the results of a module, and returns them.
---@param ... any
---@return any ...
function surplus.note(...)
  local first, second = select(1, ...)
  if second ~= nil and check.is_tensor(first) then came_with[first] = second end
  return ...
end

---How many arguments follow `x`, other than what a module returned with it.
---@param x any
---@param ... any
---@return integer
function surplus.count(x, ...)
  local count = select("#", ...)
  while count > 0 and select(count, ...) == nil do
    count = count - 1
  end
  local is_passed_on = count > 0
    and came_with[x] ~= nil
    and rawequal(came_with[x], (select(1, ...)))
  return is_passed_on and not is_mask((select(1, ...))) and 0 or count
end

---Raises unless all that follows `x` could be further results of the call that gave it: tensors
---other than masks, or lists of them.
---@param name string of a layer that takes one input
---@param x any
---@param ... any
function surplus.refuse(name, x, ...)
  for i = 1, surplus.count(x, ...) do
    local value = select(i, ...)
    local tensor = type(value) == "table" and value[1] or value
    if value ~= nil and (not check.is_tensor(tensor) or is_mask(tensor)) then
      check.fail(name, "argument %d is one too many; this layer takes no mask or option", i + 1)
    end
  end
end

return surplus
