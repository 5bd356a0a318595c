-- Whether a module or a function has a place for a mask.
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"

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
    or (getmetatable(step) or {}).__call
  if layer.is_chain[fn] then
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

return capacity
