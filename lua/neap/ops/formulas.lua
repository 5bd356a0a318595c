-- Elementwise ops that are formulas of several primitives.
local check = require "neap.base.check"
local complex = require "neap.base.complex"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local floats = require "neap.ops.floats"

local ops = core.ops
local where = ops.where

---@class neap.formulas
local M = {}

local LARGEST, promoted, widened = floats.LARGEST, floats.promoted, floats.widened

---Like clamp, but with no gradient at the bounds.
---@param x Tensor
---@param low number
---@param high number
---@return Tensor
local function bounded(x, low, high) return where(x:le(low), low, where(x:ge(high), high, x)) end

M.hardtanh, M.hardtanh_ = widened(
  "hardtanh",
  "x",
  { min_val = -1, max_val = 1 },
  function(x, options)
    local low, high = options.min_val, options.max_val
    if low > high then check.fail("hardtanh", "min_val %.14g is above max_val %.14g", low, high) end
    return bounded(x, low, high)
  end
)

M.relu6, M.relu6_ = widened("relu6", "x", {}, function(x) return bounded(x, 0, 6) end)

M.hardsigmoid, M.hardsigmoid_ = widened(
  "hardsigmoid",
  "x",
  {},
  function(x) return bounded(x + 3, 0, 6) / 6 end
)

M.hardswish, M.hardswish_ = widened(
  "hardswish",
  "x",
  {},
  function(x) return x * (bounded(x + 3, 0, 6) / 6) end
)

M.selu, M.selu_ = widened(
  "selu",
  "x",
  {},
  function(x) return 1.0507009873554805 * x:elu { alpha = 1.6732632423543772 } end
)

M.logsigmoid, M.logsigmoid_ = widened(
  "logsigmoid",
  "x",
  {},
  function(x) return x:neg():softplus():neg() end
)

M.logit, M.logit_ = widened("logit", "x", { eps = { "share" } }, function(x, options)
  if options.eps then x = x:clamp(options.eps, 1 - options.eps) end
  return (x / (1 - x)):log()
end)

M.frac, M.frac_ = widened("frac", "x", {}, function(x) return x - x:trunc() end)

M.nan_to_num, M.nan_to_num_ = widened(
  "nan_to_num",
  "x",
  { nan = 0, posinf = { "number" }, neginf = { "number" } },
  function(x, options, result)
    if dtype.is_complex(result) then
      return ops.as_complex(M.nan_to_num(x:view_as_real(), options))
    end
    local y = where(x:eq(math.huge), options.posinf or LARGEST[result], x)
    y = where(x:eq(-math.huge), options.neginf or -LARGEST[result], y)
    return where(x:isnan(), options.nan, y)
  end
)

---Works from the nearer end, so that weights of 0 and 1 give the ends exactly.
M.lerp, M.lerp_ = widened("lerp", "a b weight:value", {}, function(a, b, weight)
  if type(weight) == "boolean" then check.fail("lerp", "weight must be a tensor or a number") end
  local gap = b - a
  if check.is_tensor(weight) then
    return where(weight:real():lt(0.5), a + weight * gap, b - (1 - weight) * gap)
  end
  return complex.parts(weight) < 0.5 and a + weight * gap or b - (1 - weight) * gap
end)

M.addcmul, M.addcmul_ = widened(
  "addcmul",
  "x a b",
  { value = { "scalar", 1 } },
  function(x, a, b, options) return x + options.value * a * b end
)

M.addcdiv, M.addcdiv_ = widened(
  "addcdiv",
  "x a b",
  { value = { "scalar", 1 } },
  function(x, a, b, options) return x + options.value * a / b end
)

M.logaddexp, M.logaddexp_ = widened("logaddexp", "a b", {}, function(a, b)
  local leads = a:ge(b)
  local high, low = where(leads, a, b), where(leads, b, a)
  local gap = where(a:eq(b):logical_and(a:isinf()), 0, low - high)
  return ops.add(high, ops.softplus(gap))
end)

---a · log(b), and 0 where a is 0 and the logarithm has no finite value.
M.xlogy, M.xlogy_ = widened(
  "xlogy",
  "a b",
  {},
  function(a, b) return a * where(a:eq(0):logical_and(b:le(0):logical_or(b:isinf())), 1, b):log() end
)

---@param a Tensor
---@param b Tensor
---@param options { rtol: number, atol: number, equal_nan: boolean }
---@return Tensor
local function is_close(a, b, options)
  local both = promoted { a, b }
  local wide = (dtype.is_float(a.dtype) or dtype.is_complex(both)) and dtype.compute(both)
    or "float64"
  a, b = a:detach():to(wide), b:detach():to(wide)
  local gap = (a - b):abs()
  local is_near = gap:le(options.atol + options.rtol * b:abs()):logical_and(gap:isfinite())
  local close = is_near:logical_or(a:eq(b))
  return options.equal_nan and close:logical_or(a:isnan():logical_and(b:isnan())) or close
end

local TOLERANCES = { rtol = { "amount", 1e-5 }, atol = { "amount", 1e-8 }, equal_nan = false }

---Where |a - b| ≤ atol + rtol · |b|.
---@type fun(a: Tensor, b: Tensor, options: { rtol: number?, atol: number?, equal_nan: boolean? }?): Tensor
M.isclose = define("isclose", "a b", TOLERANCES, is_close)

---@type fun(a: Tensor, b: Tensor, options: { rtol: number?, atol: number?, equal_nan: boolean? }?): boolean
M.allclose = define(
  "allclose",
  "a b",
  TOLERANCES,
  function(a, b, options) return is_close(a, b, options):all():item() end
)

return M
