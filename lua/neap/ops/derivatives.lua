-- The gradient rules of the elementwise primitives. In those of two inputs, either may be a number.
local core = require "neap.core"
local rule = require "neap.ops.rule"

local ops = core.ops
local where = ops.where

local NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
local GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
local GELU_CUBIC = 0.044715 * GELU_LINEAR

---@param g Tensor
---@return Tensor
local function pass(g) return g end

---For steps, whose gradient is zero and not absent.
---@param g Tensor
---@return Tensor
local function flat(g) return ops.full(0, g.dtype, g.device, g.shape) end

---@param x Tensor|number
---@param like Tensor
---@return Tensor
local function as_tensor(x, like)
  return type(x) == "number" and ops.full(x, like.dtype, like.device) or x --[[@as Tensor]]
end

---The share of `g` for the first of two candidates, which loses where `loses` is true.
---@param g Tensor
---@param loses Tensor
---@param ties Tensor
---@return Tensor
local function share(g, loses, ties) return where(loses, 0, where(ties, g / 2, g)) end

rule.each("add", pass, pass)
rule.each("sub", pass, function(g) return -g end)
rule.each("mul", function(g, b) return g * b end, function(g, a) return g * a end)
rule.each("div", function(g, b) return g / b end, function(g, a, b) return -g * (a / b / b) end)
rule.each("floor_divide", flat, flat)
rule.each("remainder", pass, function(g, a, b) return -g * ops.floor_divide(a, b) end)
rule.each("fmod", pass, function(g, a, b) return -g * ((a - ops.fmod(a, b)) / b):round() end)

rule.each("pow", function(g, a, b)
  if type(b) == "number" then return b == 0 and flat(g) or g * b * a ^ (b - 1) end
  return g * b * a ^ where(b:eq(0), 1, b - 1)
end, function(g, a, b, out)
  a = as_tensor(a, out):to(out.dtype)
  return g * out * where(a:eq(0):logical_and(b:ge(0)), 1, a):log()
end)

---a / (a² + b²), with no square that could overflow or vanish.
---@param a Tensor|number
---@param b Tensor|number
---@return Tensor
local function over_squared_radius(a, b)
  local radius = ops.hypot(a, b)
  radius = where(radius:eq(0), 1, radius)
  return a / radius / radius
end

rule.each(
  "atan2",
  function(g, a, b) return g * over_squared_radius(b, a) end,
  function(g, a, b) return -g * over_squared_radius(a, b) end
)
rule.each(
  "maximum",
  function(g, a, b) return share(g, ops.lt(a, b), ops.eq(a, b)) end,
  function(g, a, b) return share(g, ops.gt(a, b), ops.eq(a, b)) end
)
rule.each(
  "minimum",
  function(g, a, b) return share(g, ops.gt(a, b), ops.eq(a, b)) end,
  function(g, a, b) return share(g, ops.lt(a, b), ops.eq(a, b)) end
)
rule.each(
  "clamp",
  function(g, a, b, c) return where(a:ge(b):logical_and(a:le(c)), g, 0) end,
  function(g, a, b, c) return where(a:lt(b):logical_and(b:le(c)), g, 0) end,
  function(g, a, b, c) return where(a:gt(c):logical_or(c:lt(b)), g, 0) end
)
rule.each(
  "where",
  false,
  function(g, a) return where(a, g, 0) end,
  function(g, a) return where(a, 0, g) end
)

for _, step in ipairs { "sign", "floor", "ceil", "round", "trunc", "exponent" } do
  rule.each(step, flat)
end
rule.each("neg", function(g) return -g end)
rule.each("abs", function(g, a) return g * a:sign() end)
rule.each("square", function(g, a) return g * a * 2 end)
rule.each("reciprocal", function(g, out) return -g * out * out end)
rule.each("sqrt", function(g, out) return g / (2 * out) end)
rule.each("rsqrt", function(g, out) return -0.5 * g * out * out * out end)
rule.each("exp", function(g, out) return g * out end)
rule.each("expm1", function(g, a) return g * a:exp() end)
rule.each("log", function(g, a) return g / a end)
rule.each("log2", function(g, a) return g / (a * math.log(2)) end)
rule.each("log10", function(g, a) return g / (a * math.log(10)) end)
rule.each("log1p", function(g, a) return g / (1 + a) end)
rule.each("sin", function(g, a) return g * a:cos() end)
rule.each("cos", function(g, a) return -g * a:sin() end)
rule.each("tan", function(g, out) return g * (1 + out * out) end)
rule.each("asin", function(g, a) return g * ((1 - a) * (1 + a)):rsqrt() end)
rule.each("acos", function(g, a) return -g * ((1 - a) * (1 + a)):rsqrt() end)
rule.each("atan", function(g, a) return g / (1 + a * a) end)
rule.each("sinh", function(g, a) return g * a:cosh() end)
rule.each("cosh", function(g, a) return g * a:sinh() end)
rule.each("erf", function(g, a) return g * (-a * a):exp() * (2 / math.sqrt(math.pi)) end)
rule.each("erfc", function(g, a) return g * (-a * a):exp() * (-2 / math.sqrt(math.pi)) end)
rule.each("exp2", function(g, out) return g * out * math.log(2) end)
rule.each("asinh", function(g, a) return g / a:hypot(1) end)
rule.each("acosh", function(g, a) return g * (a - 1):rsqrt() * (a + 1):rsqrt() end)
rule.each("atanh", function(g, a) return g / ((1 - a) * (1 + a)) end)
rule.each(
  "hypot",
  function(g, a, out) return g * (a / where(out:eq(0), 1, out)) end,
  function(g, b, out) return g * (b / where(out:eq(0), 1, out)) end
)
rule.each("copysign", function(g, a, out) return g * a:sign() * out:sign() end, flat)
rule.each("nextafter", pass, flat)
rule.each(
  "ldexp",
  function(g, b) return ops.ldexp(g, b) end,
  function(g, out) return g * out * math.log(2) end
)
rule.each("straight_through", flat, pass)
rule.each("softplus", function(g, a) return g * a:sigmoid() end)

rule.each("relu", function(g, out) return ops.relu_backward(g, out) end)
rule.each("sigmoid", function(g, out) return ops.sigmoid_backward(g, out) end)
rule.each("tanh", function(g, out) return ops.tanh_backward(g, out) end)
rule.each("silu", function(g, a) return ops.silu_backward(g, a) end)
rule.each("gelu", function(g, a) return ops.gelu_backward(g, a) end)
rule.each("gelu_tanh", function(g, a) return ops.gelu_tanh_backward(g, a) end)
rule.each(
  "swiglu",
  function(g, a, b) return ops.swiglu_backward(g, a, b) end,
  function(g, a) return ops.swiglu(a, g) end
)

---@param x Tensor
---@return Tensor
local function silu_curvature(x)
  local s = x:sigmoid()
  return s * (1 - s) * (2 + x * (1 - 2 * s))
end

-- Each fused step is a · f'(b). These are the second derivatives, f''(b).
---@type table<string, fun(b: Tensor): Tensor>
local curvatures = {
  relu_backward = flat,
  sigmoid_backward = function(b) return 1 - 2 * b end,
  tanh_backward = function(b) return -2 * b end,
  silu_backward = silu_curvature,
  gelu_backward = function(b) return NORMAL_PEAK * (-0.5 * b * b):exp() * (2 - b * b) end,
  gelu_tanh_backward = function(b)
    local s = (b * (GELU_LINEAR + GELU_CUBIC * b * b)):sigmoid()
    local rate = GELU_LINEAR + 3 * GELU_CUBIC * b * b
    return s * (1 - s) * (2 * rate + b * ((1 - 2 * s) * rate * rate + 6 * GELU_CUBIC * b))
  end,
}
for name, curvature in pairs(curvatures) do
  rule.each(
    name,
    function(g, b) return ops[name](g, b) end,
    function(g, a, b) return g * a * curvature(b) end
  )
end
rule.each(
  "swiglu_backward",
  function(g, b, c) return ops.swiglu_backward(g, b, c) end,
  function(g, a, b, c) return g * a * c * silu_curvature(b) end,
  function(g, a, b) return ops.swiglu_backward(g, b, a) end
)

return {}
