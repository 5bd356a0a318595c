-- The less common activations, and dropout of whole channels.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local widened = require("neap.ops.floats").widened

local need, where = common.need, core.ops.where

---@class neap.activations
local M = {}

---@type fun(x: Tensor, options: { alpha: number? }?): Tensor
M.celu, M.celu_ = widened("celu", "x", { alpha = 1 }, function(x, options)
  need(options.alpha ~= 0, "alpha cannot be 0")
  return where(x:gt(0), x, (x:clamp(nil, 0) / options.alpha):expm1() * options.alpha)
end)

---@type fun(x: Tensor): Tensor
M.softsign, M.softsign_ = widened("softsign", "x", {}, function(x) return x / (1 + x:abs()) end)

---@type fun(x: Tensor): Tensor
M.tanhshrink, M.tanhshrink_ = widened("tanhshrink", "x", {}, function(x) return x - x:tanh() end)

---@type fun(x: Tensor, options: { lambd: number? }?): Tensor
M.softshrink, M.softshrink_ = widened(
  "softshrink",
  "x",
  { lambd = { "amount", 0.5 } },
  function(x, options) return x - x:clamp(-options.lambd, options.lambd) end
)

---@type fun(x: Tensor, options: { lambd: number? }?): Tensor
M.hardshrink, M.hardshrink_ = widened(
  "hardshrink",
  "x",
  { lambd = 0.5 },
  function(x, options) return where(x:abs():le(options.lambd), 0, x) end
)

---`x` where it is above `limit`, and `value` elsewhere.
---@type fun(x: Tensor, limit: number, value: number): Tensor
M.threshold, M.threshold_ = common.with_in_place(
  "threshold",
  "x limit:number value:number",
  {},
  function(x, limit, value) return x:masked_fill(x:le(limit), value) end
)

---The first half of a dimension (-1), times the sigmoid of the second.
---@type fun(x: Tensor, dim: integer?): Tensor
M.glu = define("glu", "x dim:whole?", {}, function(x, dim)
  common.need_float("x", x)
  local half = x:size(dim or -1) / 2
  need(half % 1 == 0, "x has shape %s; dimension %d must be even", x, dim or -1)
  local value, gate = common.wide(x):split({ half, half }, dim or -1)
  return (value * gate:sigmoid()):to(x.dtype)
end)

---@type fun(x: Tensor, dim: integer?): Tensor
M.softmin = define("softmin", "x dim:whole?", {}, function(x, dim) return x:neg():softmax(dim) end)

---`leaky_relu` with one slope, or one for each channel of x [N, C, ...].
---@type fun(x: Tensor, weight: Tensor): Tensor
M.prelu = define("prelu", "x weight", {}, function(x, weight)
  common.need_float("x", x)
  local is_shared = weight:numel() == 1
  local fits = weight.ndim <= 1 and (is_shared or x.ndim > 1 and #weight == x:size(2))
  need(fits, "weight has shape %s; it needs one slope, or one for each channel of %s", weight, x)
  local slopes = is_shared and weight:view {} or common.along(weight, 2, x.ndim)
  return where(x:gt(0), x, (x * slopes):to(x.dtype))
end)

---Ones that broadcast to `x`, with only its first dimensions.
---@param x Tensor
---@param dims integer
---@return Tensor
local function ones_for(x, dims)
  local shape = x.shape
  for d = dims + 1, #shape do
    shape[d] = 1
  end
  return common.full(1, x, shape, dtype.compute(x.dtype))
end

---@param sides integer
---@return fun(x: Tensor, p: number): Tensor
local function channel_dropout(sides)
  return define(("dropout%dd"):format(sides), "x p:share", {}, function(x, p)
    common.need_float("x", x)
    local front = x.ndim - sides
    need(
      front == 1 or front == 2,
      "x has shape %s; it must have %d or %d dimensions",
      x,
      sides + 1,
      sides + 2
    )
    return (x * ones_for(x, front):dropout(p)):to(x.dtype)
  end)
end

---Zeroes each channel of each sample with probability `p`, and divides the rest by 1 - p.
M.dropout1d, M.dropout2d, M.dropout3d = channel_dropout(1), channel_dropout(2), channel_dropout(3)

local SELU_FLOOR = -1.0507009873554805 * 1.6732632423543772

---@param name string
---@param own_dims integer how many of the first dimensions have draws of their own
---@return fun(x: Tensor, p: number): Tensor
local function alpha_dropout(name, own_dims)
  return (
    widened(name, "x p:share", {}, function(x, p)
      local is_dropped = ones_for(x, own_dims):dropout(p):eq(0)
      local gain = p < 1 and ((1 - p) * (1 + p * SELU_FLOOR ^ 2)) ^ -0.5 or 0
      return (where(is_dropped, SELU_FLOOR, x) - p * SELU_FLOOR) * gain
    end)
  )
end

---Dropout for `selu`, which keeps a mean of 0 and a variance of 1: of elements, and of channels.
M.alpha_dropout = alpha_dropout("alpha_dropout", 8)
M.feature_alpha_dropout = alpha_dropout("feature_alpha_dropout", 2)

---`leaky_relu` with a slope drawn for each element.
---@type fun(x: Tensor, options: { lower: number?, upper: number? }?): Tensor
M.rrelu = widened("rrelu", "x", { lower = 1 / 8, upper = 1 / 3 }, function(x, options)
  local low, high = options.lower, options.upper
  need(low <= high, "lower %.14g is above upper %.14g", low, high)
  return where(x:gt(0), x, x * (low + (high - low) * x:rand_like()))
end)

return M
