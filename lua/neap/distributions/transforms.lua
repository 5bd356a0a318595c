-- Invertible maps of each element, for TransformedDistribution.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops = core.ops
local where = ops.where

local M = {}

---@class Bijection
---@field name string
---@field forward fun(x: Tensor, t: Transform): Tensor
---@field inverse fun(y: Tensor, t: Transform): Tensor
---@field log_slope fun(x: Tensor, t: Transform): Tensor
---@field range [number, number] its ends

---@class Transform
---@field map Bijection
---@field loc Tensor|number?
---@field scale Tensor|number?
local Transform = {}
Transform.__index = Transform

---@param name string of the function
---@param value any
---@return Transform
function M.argument(name, value)
  if getmetatable(value) == Transform then return value end
  return check.fail(name, "it needs a transform, not %s", check.describe(value))
end

---@param name string
---@param formula fun(t: Transform, x: Tensor): Tensor
---@return fun(t: Transform, x: Tensor): Tensor
local function method(name, formula)
  return define(name, "t:table x", {}, function(t, x) return formula(M.argument(name, t), x) end)
end

Transform.__call = method("transform", function(t, x) return t.map.forward(x, t) end)

---A value that was rounded to an end of the range is taken to lie just inside it.
Transform.inv = method("inv", function(t, y)
  local low, high = t.map.range[1], t.map.range[2]
  local gap, tiny = dtype.spacing(dtype.is_float(y.dtype) and y.dtype or "float32")
  if low > -math.huge then y = where(y:eq(low), low == 0 and tiny or low + gap, y) end
  if high < math.huge then y = where(y:eq(high), high - gap, y) end
  return t.map.inverse(y, t)
end)

Transform.log_abs_det_jacobian = method(
  "log_abs_det_jacobian",
  function(t, x) return t.map.log_slope(x, t) end
)

---@param map Bijection
---@return fun(): Transform
local function fixed(map)
  return define(
    "distributions." .. map.name,
    "",
    {},
    function() return setmetatable({ map = map }, Transform) end
  )
end

M.ExpTransform = fixed {
  name = "ExpTransform",
  range = { 0, math.huge },
  forward = function(x) return x:exp() end,
  inverse = function(y) return y:log() end,
  log_slope = function(x) return x end,
}

M.SigmoidTransform = fixed {
  name = "SigmoidTransform",
  range = { 0, 1 },
  forward = function(x) return x:sigmoid() end,
  inverse = function(y) return y:log() - (-y):log1p() end,
  log_slope = function(x) return x:logsigmoid() + x:neg():logsigmoid() end,
}

M.SoftplusTransform = fixed {
  name = "SoftplusTransform",
  range = { 0, math.huge },
  forward = function(x) return x:softplus() end,
  inverse = function(y) return y + y:neg():expm1():neg():log() end,
  log_slope = function(x) return x:logsigmoid() end,
}

M.TanhTransform = fixed {
  name = "TanhTransform",
  range = { -1, 1 },
  forward = function(x) return x:tanh() end,
  inverse = function(y) return y:atanh() end,
  log_slope = function(x) return math.log(4) - (2 * x):softplus() - (-2 * x):softplus() end,
}

---@type Bijection
local AFFINE = {
  name = "AffineTransform",
  range = { -math.huge, math.huge },
  forward = function(x, t) return t.loc + t.scale * x end,
  inverse = function(y, t) return (y - t.loc) / t.scale end,
  log_slope = function(x, t) return (ops.full(1, x.dtype, x.device, x.shape) * t.scale):abs():log() end,
}

---@type fun(loc: Tensor|number, scale: Tensor|number): Transform
M.AffineTransform = define(
  "distributions.AffineTransform",
  "loc:value scale:value",
  {},
  function(loc, scale) return setmetatable({ map = AFFINE, loc = loc, scale = scale }, Transform) end
)

return M
