-- Norms of each sample over its channels' positions. Both are `layer_norm` on a view.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops = core.ops

---@class neap.channel_norm
local M = {}

---@param what string
---@param vector Tensor
---@param channels integer
---@return Tensor column
local function per_channel(what, vector, channels)
  if vector.ndim ~= 1 or #vector ~= channels then
    local format = "%s has shape %s; it must be [%d], one value a channel"
    check.fail("neap", format, what, check.shape_text(vector.shape), channels)
  end
  return vector:unsqueeze(2)
end

---@param x Tensor
---@param least integer dimensions
---@return integer positions of each channel of each sample
local function positions_of(x, least)
  local shape, positions = x.shape, 1
  if #shape < least then
    local format = "x has shape %s; it must be [N, C, ...], with at least %d dimensions"
    check.fail("neap", format, check.shape_text(shape), least)
  elseif not dtype.is_float(x.dtype) then
    check.fail("neap", "x is %s; it must be a float", x.dtype)
  end
  for d = 3, #shape do
    positions = positions * shape[d]
  end
  return positions
end

---@param x Tensor
---@param groups integer
---@param weight Tensor?
---@param bias Tensor?
---@param options { eps: number }
---@return Tensor
local function normalise(x, groups, weight, bias, options)
  local shape, positions = x.shape, positions_of(x, 2)
  if shape[2] % groups ~= 0 then
    check.fail("neap", "%d channels do not divide into %d groups", shape[2], groups)
  end
  local rows = x:reshape(shape[1], groups, shape[2] / groups * positions)
  if weight or bias then rows = rows:to(dtype.compute(x.dtype)) end
  local y = ops.layer_norm(rows, nil, nil, options.eps):view(shape[1], shape[2], positions)
  if weight then y = y * per_channel("weight", weight, shape[2]) end
  if bias then y = y + per_channel("bias", bias, shape[2]) end
  return y:to(x.dtype):view(shape)
end

local OPTIONS = { eps = { "amount", 1e-5 } }

---Gives each group of channels of each sample of x [N, C, ...] a mean of 0 and a variance of 1, then
---scales and shifts each channel.
---@type fun(x: Tensor, groups: integer, weight: Tensor?, bias: Tensor?, options: { eps: number? }?): Tensor
M.group_norm = define("group_norm", "x groups:size weight? bias?", OPTIONS, normalise)

---The same with a group for each channel.
---@type fun(x: Tensor, weight: Tensor?, bias: Tensor?, options: { eps: number? }?): Tensor
M.instance_norm = define(
  "instance_norm",
  "x weight? bias?",
  OPTIONS,
  function(x, weight, bias, options)
    if positions_of(x, 3) == 1 then
      local format = "x has shape %s; each channel needs over 1 value"
      check.fail("instance_norm", format, check.shape_text(x.shape))
    end
    return normalise(x, math.max(x:size(2), 1), weight, bias, options)
  end
)

return M
