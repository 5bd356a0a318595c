-- The special functions. Each works in float64, gradient included, and rounds once.
local core = require "neap.core"
local define = require "neap.base.define"
local operands = require "neap.ops.operands"
require "neap.special.derivatives"

local ops = core.ops
local where = ops.where

---@class neap.special
---@field [string] fun(x: Tensor|number, ...: Tensor|number): Tensor
local M = {}

---@param name string
---@param arguments string their names; each is a tensor or a number
---@param formula fun(...: Tensor): Tensor
local function special(name, arguments, formula)
  local title = "special." .. name
  M[name] = define(title, (arguments:gsub("%w+", "%0:value")), {}, function(...)
    local tensors, result = operands.alike(title, { unpack({ ... }, 1, select("#", ...) - 1) })
    return formula(unpack(tensors)):to(result)
  end)
end

for name in ("gamma gammaln erfcx erfinv log_ndtr ndtri"):gmatch "%S+" do
  special(name, "x", ops[name])
end
special("digamma", "x", function(x) return ops.polygamma(x, 0) end)
special("zeta", "x q", ops.zeta)
special("betaln", "a b", ops.betaln)
special("gammainc", "a x", function(a, x) return ops.gammainc(a, x, false) end)
special("gammaincc", "a x", function(a, x) return ops.gammainc(a, x, true) end)
special("betainc", "a b x", ops.betainc)
special("ndtr", "x", function(x) return (x * -math.sqrt(0.5)):erfc() / 2 end)
special("airy_ai", "x", function(x) return ops.airy(x, 0) end)

---@type fun(n: integer, x: Tensor|number): Tensor
M.polygamma = define("special.polygamma", "n:count x:value", {}, function(n, x)
  local wide, result = operands.alike("special.polygamma", { x })
  return ops.polygamma(wide[1], n):to(result)
end)

---@type fun(x: Tensor|number, p: integer): Tensor
M.multigammaln = define("special.multigammaln", "x:value p:size", {}, function(x, p)
  local wide, result = operands.alike("special.multigammaln", { x })
  x = wide[1]
  local terms = ops.gammaln(x:reshape(x:numel(), 1) + ops.ramp(0, -0.5, "float64", x.device, p))
  local sum = terms:sum(-1):reshape(x.shape) + p * (p - 1) / 4 * math.log(math.pi)
  return where(x:gt((p - 1) / 2), sum, 0 / 0):to(result)
end)

special("entr", "x", function(x)
  local y = -x * x:log()
  return where(x:lt(0), -math.huge, where(x:eq(0), 0, y))
end)

special("xlog1py", "x y", function(x, y)
  local is_void = x:eq(0):logical_and(y:le(-1):logical_or(y:isinf()))
  return x * where(is_void, 0, y):log1p()
end)

---sin(y) / y. Near 0 it is a series, whose derivatives do not cancel.
---@param y Tensor
---@param sine Tensor
---@return Tensor
local function sine_ratio(y, sine)
  local is_near = y:abs():lt(0.25)
  local square, series = where(is_near, y, 0):square(), 1
  for k = 6, 1, -1 do
    series = 1 - square * series / (2 * k * (2 * k + 1))
  end
  return where(is_near, series, where(y:isinf(), 0, sine / where(is_near, 1, y)))
end

special("spherical_bessel_j0", "x", function(x) return sine_ratio(x, x:sin()) end)
special("sinc", "x", function(x)
  local whole = x:detach():round() -- taken off exactly, so that the zeros are exact
  return sine_ratio(x * math.pi, ((x - whole) * math.pi):sin() * (1 - 2 * (whole % 2)))
end)

for n = 0, 1 do
  special("bessel_j" .. n, "x", function(x) return ops.bessel_j(x, n) end)
  special("bessel_y" .. n, "x", function(x) return ops.bessel_y(x, n) end)
  special("i" .. n, "x", function(x) return ops.bessel_i(x, n) end)
  special("i" .. n .. "e", "x", function(x) return ops.scaled_bessel_i(x, n) end)
  special("scaled_modified_bessel_k" .. n, "x", function(x) return ops.scaled_bessel_k(x, n) end)
  special(
    "modified_bessel_k" .. n,
    "x",
    function(x) return ops.scaled_bessel_k(x, n) * (-x):exp() end
  )
end

-- In the order of src/ops/special.h.
for place, name in ipairs {
  "chebyshev_polynomial_t",
  "chebyshev_polynomial_u",
  "chebyshev_polynomial_v",
  "chebyshev_polynomial_w",
  "hermite_polynomial_h",
  "hermite_polynomial_he",
  "laguerre_polynomial_l",
  "legendre_polynomial_p",
} do
  special(name, "x n", function(x, n) return ops.polynomial(x, n, 0, place - 1) end)
  if name:find "^chebyshev" then
    special(
      "shifted_" .. name,
      "x n",
      function(x, n) return ops.polynomial(2 * x - 1, n, 0, place - 1) end
    )
  end
end

return M
