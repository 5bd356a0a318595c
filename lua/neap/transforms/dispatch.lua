-- Does a primitive's work for all the examples of a vmap, by its batching rule.
--
-- A rule gets a `BatchedCall` and the primitive's own arguments, which have been checked, with dimensions
-- counted from the front. It gives each output for all the examples, with those along its first
-- dimension. Unless it is a view, an output is then reshaped, cast and laid out as it should be.
local Batch = require "neap.transforms.batch"
local check = require "neap.base.check"
local core = require "neap.core"
local levels = require "neap.base.levels"
local rules = require "neap.transforms.rules"

local ops = core.ops

---Whether each example lies as the primitive's own result would, so that it allows the same views.
---@param y Tensor
---@param result { shape: integer[], stride: integer[] }
---@return boolean
local function is_laid_out(y, result)
  local stride = core.strides(y)
  for d, size in ipairs(result.shape) do
    if size > 1 and stride[d + 1] ~= result.stride[d] then return false end
  end
  return stride[1] ~= 0 or #y == 1
end

---@param y Tensor
---@param stride integer[] for one example
---@return Tensor
local function laid_out(y, stride)
  local order, back = {}, {}
  for d = 1, #stride do
    order[d] = d + 1
  end
  table.sort(
    order,
    function(a, b) return stride[a - 1] > stride[b - 1] or stride[a - 1] == stride[b - 1] and a < b end
  )
  table.insert(order, 1, 1)
  for place, d in ipairs(order) do
    back[d] = place
  end
  return ops.permute(ops.clone(ops.permute(y, order)), back)
end

---@param y Tensor
---@param shape integer[]
---@return boolean
local function has_shape(y, shape)
  local own = core.shape(y)
  for d = 1, math.max(#own, #shape) do
    if own[d] ~= shape[d] then return false end
  end
  return true
end

---@param b BatchedCall
---@param y Tensor
---@param result { dtype: string, shape: integer[], stride: integer[] }
---@return Tensor
local function fitted(b, y, result)
  local shape = b:shape(result.shape)
  if not has_shape(y, shape) then y = ops.reshape(y, shape) end
  if core.dtype(y) ~= result.dtype then y = ops.cast(y, result.dtype) end
  return (b.into or is_laid_out(y, result)) and y or laid_out(y, result.stride)
end

---@param b BatchedCall
---@param ... any
---@return Tensor? ...
return function(b, ...)
  b.vmap = levels.by_id(b.level)
  b.size = b.vmap.size
  setmetatable(b, Batch)
  local rule = rules[b.name] or b.kind == "elementwise" and rules.elementwise
  if not rule then check.fail("vmap", "vmap cannot batch the primitive %s", b.name) end
  local into = b.into and b:destination(b.into)
  local outputs = { rule(b, ...) }
  if into then
    if b.name ~= "copy" then outputs[1] = fitted(b, outputs[1], b.results[1]) end
    core.in_place.copy(into, outputs[1])
    return b.into
  end
  for k, result in ipairs(b.results) do
    outputs[k] =
      core.batch(b.kind == "view" and outputs[k] or fitted(b, outputs[k], result), b.level)
  end
  return unpack(outputs)
end
