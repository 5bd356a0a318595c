-- The values here are identities and slow sums. spec/interop/special.py has the tails.
local Array = require "spec.support.array"
local input = require "spec.support.input"
local neap = require "neap"

local entries = {}

local function between(low, high, shape)
  return input.values(shape or { 2, 3 }, { low = low, high = high })
end

local function fixed(low, high)
  return input.values({ 3 }, { low = low, high = high, constant = true })
end

-- The trapezoid rule, which is exact to rounding for what is periodic or dies out at both ends.
local function integral(low, high, fn)
  local step = (high - low) / 400
  return Array.total(400, function(i) return fn(low + (i - 0.5) * step) end) * step
end

-- Over (0, 1), with the ends stretched out. `fn` also gets 1 - t.
local function unit_integral(fn)
  return integral(-4, 4, function(u)
    local t, rest =
      1 / (1 + math.exp(-math.pi * math.sinh(u))), 1 / (1 + math.exp(math.pi * math.sinh(u)))
    return fn(t, rest) * t * rest * math.pi * math.cosh(u)
  end)
end

-- Over (0, ∞), for what decays exponentially.
local function long_integral(fn)
  return integral(-5, 5, function(u)
    local t = math.exp(u - math.exp(-u))
    return fn(t) * t * (1 + math.exp(-u))
  end)
end

local function gamma(a)
  return long_integral(function(t) return t ^ (a - 1) * math.exp(-t) end)
end

local function beta(a, b) return gamma(a) * gamma(b) / gamma(a + b) end

local function lower_gamma(a, x)
  return x ^ a * unit_integral(function(t) return t ^ (a - 1) * math.exp(-x * t) end) / gamma(a)
end

local function zeta(s, q)
  return long_integral(
    function(t) return t ^ (s - 1) * math.exp((0.5 - q) * t) / math.sinh(t / 2) / 2 end
  ) / gamma(s)
end

local function erfcx(x)
  return 2 / math.sqrt(math.pi) * long_integral(function(t) return math.exp(-t * (t + 2 * x)) end)
end

local function ndtr(x) return erfcx(-x / math.sqrt(2)) * math.exp(-x * x / 2) / 2 end

local function ndtri(p)
  local x = 0
  for _ = 1, 9 do
    x = x - (ndtr(x) - p) * math.sqrt(2 * math.pi) * math.exp(x * x / 2)
  end
  return x
end

local function add(name, reference, ...)
  local samples = { ... }
  entries["special." .. name] = {
    call = neap.special[name],
    dtypes = "float64 float32",
    layouts = { "transposed" },
    reference = function(...) return Array.map(reference, ...) end,
    samples = samples,
  }
  return entries["special." .. name]
end

local SHAPE, SHARE, REAL = between(0.7, 4), between(0.1, 0.9), between(-2, 2)

add("gamma", gamma, { SHAPE })
add(
  "gammaln",
  function(a) return math.log(gamma(a)) end,
  { SHAPE },
  { between(1, 2, {}) },
  { between(1, 2, { 0 }) }
)
entries["special.gammaln"].large = { { between(0.1, 30, { 70001 }) } }
entries["special.gammaln"].dtypes = "float"
add("digamma", function(a)
  return long_integral(function(t) return t ^ (a - 1) * math.log(t) * math.exp(-t) end) / gamma(a)
end, { SHAPE })
add("polygamma", function(_, a) return -2 * zeta(3, a) end, { 2, SHAPE })
add(
  "multigammaln",
  function(a) return math.log(math.sqrt(math.pi) * gamma(a) * gamma(a - 0.5)) end,
  { between(1.5, 4), 2 }
)
add("zeta", zeta, { fixed(2, 5), SHAPE })
add("betaln", function(a, b) return math.log(beta(a, b)) end, { SHAPE, between(8, 14, { 3 }) })
add(
  "gammainc",
  lower_gamma,
  { fixed(0.7, 4), between(0.2, 8) },
  { SHAPE, between(0.2, 8), derivatives = 1 }
)
add(
  "gammaincc",
  function(a, x) return 1 - lower_gamma(a, x) end,
  { between(0.7, 2), between(0.2, 4), derivatives = 1 }
)
add("betainc", function(a, b, x)
  return x ^ a
    * unit_integral(function(t) return t ^ (a - 1) * (1 - x * t) ^ (b - 1) end)
    / beta(a, b)
end, { fixed(0.7, 4), 2.5, SHARE })
add("erfcx", erfcx, { REAL }, { between(20, 400) })
add("ndtr", ndtr, { REAL })
add("log_ndtr", function(x) return math.log(ndtr(x)) end, { between(-9, 2) })
add("ndtri", ndtri, { SHARE })
add("erfinv", function(y) return ndtri((y + 1) / 2) / math.sqrt(2) end, { between(-0.9, 0.9) })
add("entr", function(x) return -x * math.log(x) end, { SHAPE })
add("xlog1py", function(x, y) return x * math.log(1 + y) end, { REAL, SHAPE })
add(
  "sinc",
  function(x) return x == 0 and 1 or math.sin(math.pi * x) / (math.pi * x) end,
  { REAL },
  { input.exactly { 0, 0.05, 3 } }
)
add("spherical_bessel_j0", function(x) return math.sin(x) / x end, { REAL })
add("airy_ai", function(x)
  local function along_ray(t)
    return math.exp(-t ^ 3 / 3 - x * t / 2) * math.sin(math.pi / 3 - x * t * math.sqrt(0.75))
  end
  return long_integral(along_ray) / math.pi
end, { between(-2, 3) })

for n = 0, 1 do
  local function over_circle(fn) return integral(0, math.pi, fn) / math.pi end
  local function scaled_i(x)
    return over_circle(
      function(t) return math.exp(x * math.cos(t) - math.abs(x)) * math.cos(n * t) end
    )
  end
  local function scaled_k(x)
    return integral(0, 8, function(t) return math.exp(x - x * math.cosh(t)) * math.cosh(n * t) end)
  end
  add("bessel_j" .. n, function(x)
    return over_circle(function(t) return math.cos(n * t - x * math.sin(t)) end)
  end, { between(-7, 7) })
  add("bessel_y" .. n, function(x)
    local wave = unit_integral(
      function(t) return math.sin(x * math.sin(math.pi * t) - n * math.pi * t) end
    )
    local function rest(t)
      return (math.exp(n * t) + (-1) ^ n * math.exp(-n * t)) * math.exp(-x * math.sinh(t))
    end
    return wave - long_integral(rest) / math.pi
  end, { SHAPE })
  add("i" .. n, function(x) return scaled_i(x) * math.exp(math.abs(x)) end, { REAL })
  add("i" .. n .. "e", scaled_i, { between(-40, 40) })
  add("scaled_modified_bessel_k" .. n, scaled_k, { between(0.2, 30) })
  add("modified_bessel_k" .. n, function(x) return scaled_k(x) * math.exp(-x) end, { SHAPE })
end

for name, quartic in pairs {
  chebyshev_polynomial_t = { 8, 0, -8, 0, 1 },
  chebyshev_polynomial_u = { 16, 0, -12, 0, 1 },
  chebyshev_polynomial_v = { 16, -8, -12, 4, 1 },
  chebyshev_polynomial_w = { 16, 8, -12, -4, 1 },
  hermite_polynomial_h = { 16, 0, -48, 0, 12 },
  hermite_polynomial_he = { 1, 0, -6, 0, 3 },
  laguerre_polynomial_l = { 1 / 24, -2 / 3, 3, -4, 1 },
  legendre_polynomial_p = { 35 / 8, 0, -30 / 8, 0, 3 / 8 },
} do
  local function at(x)
    return Array.total(5, function(i) return quartic[i] * x ^ (5 - i) end)
  end
  add(name, at, { REAL, 4 })
  if name:find "^cheb" then
    add("shifted_" .. name, function(x) return at(2 * x - 1) end, { REAL, 4 })
  end
end

return entries
