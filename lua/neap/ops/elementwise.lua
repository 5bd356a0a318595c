-- Elementwise ops. Most are rows of src/ops/elementwise.h, bound as they are.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops, in_place = core.ops, core.in_place

---@alias Operand Tensor|number|boolean|Complex

---@class neap.elementwise
---@field [string] fun(...): any the ops that are bound by name below
local M = {}

for name in
  ([[
  add sub mul div floor_divide remainder fmod atan2 maximum minimum
  neg abs sign square floor ceil round trunc reciprocal sqrt rsqrt
  exp expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf
  erfc exp2 asinh acosh atanh hypot copysign ldexp
  bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd lcm
  sigmoid relu softplus silu swiglu
  eq ne lt le gt ge isnan isinf isfinite logical_not logical_and logical_or logical_xor
]]):gmatch "%S+"
do
  M[name], M[name .. "_"] = ops[name], in_place[name]
end

---Defines `name` and `name_` from a body whose first argument is the set of primitives to use.
---@param name string
---@param signature string
---@param options table<string, any>
---@param body function
---@return function
---@return function
local function both(name, signature, options, body)
  return define(name, signature, options, function(...) return body(ops, ...) end),
    define(name .. "_", signature, options, function(...) return body(in_place, ...) end)
end

---Defines `name` and `name_` from a formula of several steps, which is rounded only at the end.
---@param name string
---@param options table<string, any>
---@param formula fun(x: Tensor, options: table<string, any>): Tensor
---@return function
---@return function
local function composite(name, options, formula)
  return both(name, "x", options, function(use, x, given)
    if not dtype.is_float(x.dtype) then check.fail(name, "x is %s; it must be a float", x.dtype) end
    local wide = x:to(dtype.compute(x.dtype))
    if use == ops then return formula(wide, given):to(x.dtype) end
    return x:copy_(formula(wide == x and x:clone() or wide, given))
  end)
end

---@type fun(x: Tensor, factor: number): Tensor
M.scale, M.scale_ = both(
  "scale",
  "x factor:number",
  {},
  function(use, x, factor) return use.mul(x, factor) end
)

---@type fun(a: Operand, b: Operand): Tensor
M.pow, M.pow_ = both("pow", "a:value b:value", {}, function(use, a, b)
  if b == 2 then return use.square(a) end
  return use.pow(a, b)
end)

---Keeps `x` between two bounds, either of which may be nil.
---@type fun(x: Tensor, low: Operand?, high: Operand?): Tensor
M.clamp, M.clamp_ = both("clamp", "x low:value? high:value?", {}, function(use, x, low, high)
  if not (low or high) then check.fail("clamp", "needs a low bound or a high one") end
  if (low and high) or dtype.is_float(x.dtype) then
    return use.clamp(x, low or -math.huge, high or math.huge)
  end
  return (low and use.maximum or use.minimum)(x, low or high)
end)

---@type fun(x: Tensor, options: { approximate: "none"|"tanh"? }?): Tensor
M.gelu, M.gelu_ = both("gelu", "x", { approximate = "none" }, function(use, x, options)
  if options.approximate == "tanh" then return use.gelu_tanh(x) end
  if options.approximate ~= "none" then
    check.fail("gelu", "approximate is '%s'; it must be 'none' or 'tanh'", options.approximate)
  end
  return use.gelu(x)
end)

---@type fun(x: Tensor, options: { slope: number? }?): Tensor
M.leaky_relu, M.leaky_relu_ = composite(
  "leaky_relu",
  { slope = 0.01 },
  function(x, options) return ops.where(x:gt(0), x, x * options.slope) end
)

---@type fun(x: Tensor, options: { alpha: number? }?): Tensor
M.elu, M.elu_ = composite(
  "elu",
  { alpha = 1 },
  function(x, options) return ops.where(x:gt(0), x, x:clamp(nil, 0):expm1() * options.alpha) end
)

---@type fun(x: Tensor): Tensor
M.mish, M.mish_ = composite("mish", {}, function(x) return x * x:softplus():tanh() end)

---`a` where the mask is true, and `b` elsewhere.
---@type fun(mask: Tensor, a: Operand, b: Operand): Tensor
M.where = ops.where

---`x` with `value` where the mask is true.
---@type fun(x: Tensor, mask: Tensor, value: Operand): Tensor
M.masked_fill, M.masked_fill_ = both(
  "masked_fill",
  "x mask value:value",
  {},
  function(use, x, mask, value)
    value = check.is_tensor(value) and value:to(x.dtype)
      or dtype.is_float(x.dtype) and value
      or ops.full(value, x.dtype, x.device)
    local filled = ops.where(mask, value, x)
    return use == ops and filled or x:copy_(filled)
  end
)

return M
