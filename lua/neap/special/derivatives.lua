-- The gradient rules of the primitives in src/ops/special.h. All their tensors are float64.
local check = require "neap.base.check"
local core = require "neap.core"
local rule = require "neap.ops.rule"

local ops = core.ops
local where = ops.where

local SQRT_PI, SQRT_2PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)

---@param x Tensor
---@return Tensor
local function digamma(x) return ops.polygamma(x, 0) end

---@param name string
---@param argument string
---@return fun(): Tensor
local function absent(name, argument)
  return function() return check.fail(name, "it has no gradient in %s; detach that", argument) end
end

---a · log(x), which is 0 where both are.
---@param a Tensor
---@param x Tensor
---@return Tensor
local function log_power(a, x) return a * where(a:eq(0):logical_and(x:eq(0)), 1, x):log() end

rule.each("gamma", function(g, a, out) return g * out * digamma(a) end)
rule.each("gammaln", function(g, a) return g * digamma(a) end)
rule.each("polygamma", function(g, a, n) return g * ops.polygamma(a, n + 1) end)
rule.each(
  "zeta",
  absent("special.zeta", "x"),
  function(g, a, b) return -g * a * ops.zeta(a + 1, b) end
)
rule.each(
  "betaln",
  function(g, a, b) return g * (digamma(a) - digamma(a + b)) end,
  function(g, a, b) return g * (digamma(b) - digamma(a + b)) end
)

rule.each("gammainc", function(g, a, b, upper)
  local is_inside = b:ne(0):logical_and(b:ne(math.huge))
  b = where(is_inside, b, 1)
  local slope = (a * b:log() - b - ops.gammaln(a)):exp() * ops.gamma_shift(a, b:log())
  return where(is_inside, upper and g or -g, 0) * slope
end, function(g, a, b, upper)
  local density = (log_power(a - 1, b) - b - ops.gammaln(a)):exp()
  return (upper and -g or g) * where(b:eq(math.huge), 0, density)
end)
rule.each("rand_log_gamma", false, function(g, a, out) return g * ops.gamma_shift(a, out) end)
rule.last "gamma_shift"

rule.each(
  "betainc",
  absent("special.betainc", "a"),
  absent("special.betainc", "b"),
  function(g, a, b, c)
    return g * (log_power(a - 1, c) + log_power(b - 1, 1 - c) - ops.betaln(a, b)):exp()
  end
)

-- Far out, the two terms cancel, and the asymptotic series takes over.
rule.each("erfcx", function(g, a, out)
  local r = a:clamp(200, nil):square():reciprocal()
  local series = r * (r * (1.5 - 3.75 * r) - 1) / SQRT_PI
  return g * where(a:gt(200), series, 2 * a:clamp(nil, 200) * out - 2 / SQRT_PI)
end)
rule.each("erfinv", function(g, out) return g * out:square():exp() * (SQRT_PI / 2) end)
rule.each("ndtri", function(g, out) return g * (out:square() / 2):exp() * SQRT_2PI end)
rule.each("log_ndtr", function(g, a, out)
  local left = 2 / ops.erfcx(a:clamp(nil, 0) * -math.sqrt(0.5))
  local right = (a:square() / -2 - out:clamp(-1, nil)):exp()
  return g * where(a:lt(0), left, right) / SQRT_2PI
end)

---Half the sum of the orders on each side of n. The upper one, and an order of -1, take `sign`.
---@param op fun(x: Tensor, n: integer): Tensor
---@param x Tensor
---@param n integer
---@param sign 1|-1
---@return Tensor
local function neighbours(op, x, n, sign)
  if n == 0 then return sign * op(x, 1) end
  return (op(x, n - 1) + sign * op(x, n + 1)) / 2
end

rule.each("bessel_j", function(g, a, n) return g * neighbours(ops.bessel_j, a, n, -1) end)
rule.each("bessel_y", function(g, a, n) return g * neighbours(ops.bessel_y, a, n, -1) end)
rule.each("bessel_i", function(g, a, n) return g * neighbours(ops.bessel_i, a, n, 1) end)
rule.each(
  "scaled_bessel_i",
  function(g, a, out, n) return g * (neighbours(ops.scaled_bessel_i, a, n, 1) - a:sign() * out) end
)
rule.each(
  "scaled_bessel_k",
  function(g, a, out, n) return g * (out - neighbours(ops.scaled_bessel_k, a, n, 1)) end
)
rule.each(
  "airy",
  function(g, a, n) return g * (n == 0 and ops.airy(a, 1) or a * ops.airy(a, 0)) end
)
rule.each(
  "polynomial",
  function(g, a, b, n, family) return g * ops.polynomial(a, b, n + 1, family) end,
  function(g) return ops.full(0, g.dtype, g.device, g.shape) end
)

return {}
