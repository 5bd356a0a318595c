-- Elementwise ops on the bits of numbers, and on their signs, NaN and infinities.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local floats = require "neap.ops.floats"

local ops = core.ops
local where = ops.where

---@class neap.bits
local M = {}

---@type fun(x: Tensor): Tensor
M.bitwise_not, M.bitwise_not_ = common.with_in_place(
  "bitwise_not",
  "x",
  {},
  function(x) return x:bitwise_xor(x.dtype == "bool" and x:ones_like() or -1) end
)

---True for -0 too.
---@type fun(x: Tensor): Tensor
M.signbit = define("signbit", "x", {}, function(x) return ops.copysign(1, x:detach()):lt(0) end)

---A mantissa from 0.5 to under 1 in size, and the power of 2 that takes it to `x`.
---@type fun(x: Tensor): Tensor, Tensor
M.frexp = define("frexp", "x", {}, function(x)
  common.need_float("x", x)
  local exponent = ops.exponent(x:detach())
  return x:ldexp(-exponent), exponent:to "int32"
end)

---How many of float32's steps make one of a half type, and its least step.
local STEPS = { bfloat16 = { 2 ^ 16, 2 ^ -133 }, float16 = { 2 ^ 13, 2 ^ -24 } }

---The neighbour of `a` in its dtype, on the side of `b`.
---@type fun(a: Tensor, b: Tensor|number): Tensor
M.nextafter = define("nextafter", "a b:value", {}, function(a, b)
  local result = floats.promoted { a, b }
  common.need(dtype.is_float(result), "got %s; it needs a float", result)
  if not STEPS[result] then return ops.nextafter(a, b) end
  local from = a:detach():to "float32"
  local near = ops.nextafter(from, common.tensor(b, a, "float32"):detach():to "float32")
  local gap, ratio, least = near - from, unpack(STEPS[result])
  local far = from + gap:sign() * (gap:abs() * ratio):clamp(least)
  far = where(from:isinf(), floats.LARGEST[result], far):copysign(near)
  return ops
    .straight_through(where(near:ne(from):logical_and(near:eq(near)), far, near), a)
    :to(result)
end)

---@param name string
---@param leads fun(a: Tensor, b: Operand): Tensor
---@return fun(a: Tensor, b: Tensor|number): Tensor
local function ignoring_nan(name, leads)
  return define(name, "a b:value", {}, function(a, b)
    local is_missing = check.is_tensor(b) and b:isnan() or b ~= b
    return where(leads(a, b):logical_or(is_missing), a, b)
  end)
end

---Like `maximum` and `minimum`, but NaN loses.
M.fmax, M.fmin = ignoring_nan("fmax", ops.ge), ignoring_nan("fmin", ops.le)

---0 below 0, 1 above it, and `value` at it.
---@type fun(x: Tensor, value: Tensor|number): Tensor
M.heaviside = define(
  "heaviside",
  "x value:value",
  {},
  function(x, value) return where(x:eq(0), value, x:gt(0):to(x.dtype)) end
)

---@type fun(x: Tensor): Tensor
M.isposinf = define("isposinf", "x", {}, function(x) return x:isinf():logical_and(x:gt(0)) end)

---@type fun(x: Tensor): Tensor
M.isneginf = define("isneginf", "x", {}, function(x) return x:isinf():logical_and(x:lt(0)) end)

---@type fun(x: Tensor): Tensor
M.deg2rad = define("deg2rad", "x", {}, function(x) return x * (math.pi / 180) end)

---@type fun(x: Tensor): Tensor
M.rad2deg = define("rad2deg", "x", {}, function(x) return x * (180 / math.pi) end)

---log2(2^a + 2^b).
---@type fun(a: Tensor, b: Tensor): Tensor
M.logaddexp2 = floats.widened("logaddexp2", "a b", {}, function(a, b)
  local leads = a:ge(b)
  local high, low = where(leads, a, b), where(leads, b, a)
  local gap = where(a:eq(b):logical_and(a:isinf()), 0, low - high)
  return high + gap:exp2():log1p() / math.log(2)
end)

---Whether the shapes and all the elements are equal.
---@type fun(a: Tensor, b: Tensor): boolean
M.equal = define(
  "equal",
  "a b",
  {},
  function(a, b) return common.same_shape(a.shape, b.shape) and a:eq(b):all():item() end
)

return M
