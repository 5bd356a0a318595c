-- What convolution and pooling share. Users give [N, C, ...] with one to three sides, and may leave
-- out N. The primitives take [N, D, H, W, C]; see src/ops/window.h.
local check = require "neap.base.check"
local core = require "neap.core"

local ops = core.ops

local window = {}

---@alias Sides integer|integer[] one number for every direction, or one for each

local AXES = 3
local SIDES = { "W", "H, W", "D, H, W" }

---A setting for each of the three axes. Those that the user's tensors lack get `neutral`.
---@param what string
---@param value Sides
---@param directions integer
---@param neutral integer
---@return integer[]
function window.triple(what, value, directions, neutral)
  if type(value) == "number" then value = { value } end
  if #value ~= 1 and #value ~= directions then
    check.fail("window", "%s has %d numbers, for %d directions", what, #value, directions)
  end
  local triple = {}
  for axis = 1, AXES do
    local direction = axis - AXES + directions
    triple[axis] = direction < 1 and neutral or value[direction] or value[1]
  end
  return triple
end

---`x` as [N, C, D, H, W].
---@param x Tensor
---@param directions integer
---@return Tensor
function window.as_volumes(x, directions)
  local shape, sides = x.shape, SIDES[directions]
  if #shape == directions + 1 then table.insert(shape, 1, 1) end
  if #shape ~= directions + 2 then
    local text = check.shape_text(x.shape)
    check.fail("window", "x has shape %s; it must be [N, C, %s] or [C, %s]", text, sides, sides)
  end
  for _ = directions + 1, AXES do
    table.insert(shape, 3, 1)
  end
  return ops.view(x, shape)
end

---A contiguous copy with the dimensions in another order. Its gradient is copied back to the first
---order, as ops are slow on operands that disagree. A compiled function makes neither copy if it can
---keep the tensors between two such steps in the second order.
---@param x Tensor
---@param ... integer
---@return Tensor
function window.reordered(x, ...)
  if core.is_contiguous(x) then x = ops.view(ops.view(x, x:numel()), x.shape) end
  return ops.permute(x, ...):contiguous()
end

---@param volumes Tensor [N, C, D, H, W]
---@return Tensor [N, D, H, W, C]
function window.channels_last(volumes) return window.reordered(volumes, 1, 3, 4, 5, 2) end

---A primitive's result with channels first, and with the dimensions of the user's `x`.
---@param y Tensor
---@param x Tensor
---@param directions integer
---@return Tensor
function window.result(y, x, directions)
  y = window.reordered(y, 1, 5, 2, 3, 4)
  local shape = y.shape
  for _ = directions + 1, AXES do
    table.remove(shape, 3)
  end
  return ops.view(y, { unpack(shape, #shape - x.ndim + 1) })
end

---The attributes of a primitive.
---@param ... integer[] the triples: the sides, size, stride, padding and dilation
---@return integer[]
function window.attributes(...)
  local all = {}
  for _, triple in ipairs { ... } do
    for _, value in ipairs(triple) do
      all[#all + 1] = value
    end
  end
  return all
end

return window
