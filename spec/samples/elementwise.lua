local Array = require "spec.support.array"
local input = require "spec.support.input"

local x, exactly, mask = input.values, input.exactly, input.mask
local abs, exp, floor, log, sqrt = math.abs, math.exp, math.floor, math.log, math.sqrt

local NAN, INF = 0 / 0, math.huge
local POSITIVE, UNIT = { low = 0.25, high = 3 }, { low = -0.9, high = 0.9 }
local SPECIAL = exactly { NAN, INF, -INF, 0, -1, 1 }
local HALVES = "bfloat16 float16"

local function sigmoid(a) return 1 / (1 + exp(-a)) end
local function softplus(a) return a > 40 and a or log(1 + exp(a)) end
local function trunc(a) return a < 0 and math.ceil(a) or floor(a) end
local function maximum(a, b) return (a ~= a or a > b) and a or b end
local function minimum(a, b) return (a ~= a or a < b) and a or b end

-- By a series whose terms are all positive.
local function erf(a)
  if abs(a) > 6 then return a > 0 and 1 or -1 end
  local term, sum = a, a
  for n = 1, 200 do
    term = term * 2 * a * a / (2 * n + 1)
    sum = sum + term
  end
  return 2 / sqrt(math.pi) * exp(-a * a) * sum
end

local function round(a)
  local nearest = floor(a + 0.5)
  return nearest - a == 0.5 and nearest % 2 == 1 and nearest - 1 or nearest
end

local function gelu(a, options)
  if not options then return a * (1 + erf(a / sqrt(2))) / 2 end
  return a * (1 + math.tanh(sqrt(2 / math.pi) * (a + 0.044715 * a ^ 3))) / 2
end

local function finish(entry, fn, samples, large)
  entry.dtypes, entry.large = entry.dtypes or "number", entry.large or {}
  entry.samples = entry.samples or {}
  for _, sample in ipairs(samples) do
    table.insert(entry.samples, sample)
  end
  table.insert(entry.large, large)
  function entry.reference(...) return Array.map(fn, ...) end
  return entry
end

-- `range` is where the op is smooth and finite.
local function unary(fn, entry, range)
  local is_narrow = range == UNIT
  return finish(entry or {}, fn, {
    { x({ 2, 3 }, range), dtypes = is_narrow and "float" or nil },
    { x({}, range), dtypes = "float32" },
    { SPECIAL, dtypes = "float", derivatives = 0, layouts = { "contiguous" } },
  }, { x({ 37, 1001 }, range), dtypes = "float" })
end

local function smooth(fn, range) return unary(fn, { result = "float" }, range) end

local function binary(fn, entry, first, second)
  return finish(entry or {}, fn, {
    { x({ 2, 3 }, first), x({ 2, 3 }, second) },
    { x({ 2, 1, 3 }, first), x({ 2, 1 }, second), dtypes = "float int32" },
    { x({ 2, 3 }, first), 3, dtypes = "float int32" },
    { 3, x({ 4 }, second), dtypes = "float64 float32 int64" },
  }, { x({ 37, 1001 }, first), x({ 37, 1001 }, second), dtypes = "float" })
end

local function with_specials(samples)
  local pair = { exactly { NAN, 1, NAN, INF, 0, -INF }, exactly { 1, NAN, NAN, INF, 0, 2 } }
  pair.dtypes, pair.derivatives = "float", 0
  return { pair, unpack(samples or {}) }
end

local function comparison(fn)
  local ties = { exactly { 0, 1, 0, 1 }, exactly { 0, 0, 1, 1 } }
  local samples = with_specials { ties }
  return binary(fn, { dtypes = "all", result = "bool", derivatives = 0, samples = samples })
end

local function test(fn) return unary(fn, { dtypes = "all", result = "bool", derivatives = 0 }) end

local function dividing(fn)
  local signs = { exactly { 7, -7, 7, -7, 6 }, exactly { 2, 2, -2, -2, -3 } }
  signs.dtypes, signs.derivatives = "float int64 int8", 0
  return binary(fn, { samples = { signs } }, nil, POSITIVE)
end

-- Operands that reach each way of walking over memory.
local function walks()
  local function laid(shape, name) return x(shape, { layout = name }) end
  return {
    { x { 300007 }, x { 300007 }, dtypes = "float int64 int8", layouts = { "contiguous" } },
    { x { 4099 }, x { 4099 }, dtypes = "all", layouts = { "contiguous", "shifted" } },
    { x { 4096 }, laid({ 4096 }, "shifted"), dtypes = "float" },
    { x { 65, 768 }, x { 768 }, layouts = { "contiguous", "padded" }, dtypes = "float" },
    { x { 129, 101 }, x { 101 }, dtypes = "float" },
    { x { 129, 104 }, x { 129, 1 }, dtypes = "float" },
    { x { 129, 1 }, x { 1, 200 }, dtypes = "float" },
    { x { 5, 33, 64 }, x { 5, 1, 64 }, dtypes = "float" },
    { x { 3, 1, 5, 1, 7, 8 }, x { 4, 1, 6, 1, 8 }, dtypes = "float" },
    { x { 129, 101 }, x {}, dtypes = "float" },
    { x { 129, 101 }, 0.3, dtypes = "float" },
    { x { 129, 101 }, laid({ 129, 101 }, "transposed"), dtypes = "float" },
    { x { 129, 101 }, x { 129, 101 }, layouts = { "transposed", "strided" }, dtypes = "float" },
    { x { 65, 768 }, x({ 65, 768 }, { dtype = "float32" }), dtypes = HALVES .. " int32 bool" },
    { x({ 65, 768 }, { dtype = "float32" }), x { 65, 768 }, dtypes = HALVES },
  }
end

local function arithmetic(fn)
  return binary(fn, {
    dtypes = "all",
    samples = {
      { x { 0, 3 }, x { 3 } },
      {
        x { 2, 3 },
        x({ 3 }, { dtype = "float32" }),
        dtypes = HALVES .. " int64",
        result = "float32",
      },
      { x { 3 }, x({}, { dtype = "float64" }), dtypes = "float32 bfloat16" },
      { x { 3 }, x({ 3 }, { dtype = "int8" }), dtypes = "uint8", result = "int16" },
      { x { 3 }, 0.5, result = "float" },
    },
    large = walks(),
  })
end

local function activation(fn, options)
  local samples = { options and { x { 2, 3 }, options } }
  local large = { options and { x { 37, 1001 }, options } }
  return unary(fn, { dtypes = "float", samples = samples, large = large })
end

return {
  add = arithmetic(function(a, b) return a + b end),
  mul = arithmetic(function(a, b) return a * b end),
  sub = binary(function(a, b) return a - b end),
  div = binary(function(a, b) return a / b end, { result = "float" }, nil, POSITIVE),
  floor_divide = dividing(function(a, b) return floor(a / b) end),
  remainder = dividing(function(a, b) return a - floor(a / b) * b end),
  fmod = dividing(math.fmod),
  pow = finish({ dtypes = "float" }, math.pow, {
    { x({ 2, 3 }, POSITIVE), x { 2, 3 } },
    { x { 2, 3 }, 2, dtypes = "number" },
    { x { 2, 3 }, 3, dtypes = "number" },
    { x { 3 }, 0 },
    { x({ 3 }, POSITIVE), -0.5 },
    { 2, x { 3 } },
    { x({ 4 }, POSITIVE), x({ 4 }, POSITIVE), dtypes = "integer" },
  }, { x({ 37, 1001 }, POSITIVE), x { 37, 1001 } }),
  atan2 = binary(math.atan2, { result = "float" }),
  maximum = binary(maximum, { dtypes = "all", samples = with_specials() }),
  minimum = binary(minimum, { dtypes = "all", samples = with_specials() }),
  swiglu = binary(function(a, b) return a * sigmoid(a) * b end, {
    result = "float",
    large = { { x { 65, 768 }, x { 65, 768 }, layouts = { "padded" }, dtypes = "float" } },
  }),

  neg = unary(function(a) return -a end),
  abs = unary(abs),
  sign = unary(function(a) return a > 0 and 1 or a < 0 and -1 or 0 end),
  square = unary(function(a) return a * a end),
  floor = unary(floor),
  ceil = unary(math.ceil),
  trunc = unary(trunc),
  round = unary(round, {
    samples = { { exactly { 0.5, 1.5, 2.5, -0.5, -1.5 }, dtypes = "float", derivatives = 0 } },
  }),
  relu = unary(function(a) return a < 0 and 0 or a end),

  reciprocal = smooth(function(a) return 1 / a end, POSITIVE),
  sqrt = smooth(sqrt, POSITIVE),
  rsqrt = smooth(function(a) return 1 / sqrt(a) end, POSITIVE),
  exp = smooth(exp),
  expm1 = smooth(function(a) return exp(a) - 1 end),
  log = smooth(function(a) return log(a) end, POSITIVE),
  log2 = smooth(function(a) return log(a) / log(2) end, POSITIVE),
  log10 = smooth(math.log10, POSITIVE),
  log1p = smooth(function(a) return log(1 + a) end, POSITIVE),
  sin = smooth(math.sin),
  cos = smooth(math.cos),
  tan = smooth(math.tan, UNIT),
  asin = smooth(math.asin, UNIT),
  acos = smooth(math.acos, UNIT),
  atan = smooth(math.atan),
  sinh = smooth(math.sinh),
  cosh = smooth(math.cosh),
  tanh = smooth(math.tanh),
  erf = smooth(erf),
  erfc = smooth(function(a) return 1 - erf(a) end),
  exp2 = smooth(function(a) return 2 ^ a end),
  asinh = smooth(function(a) return (a < 0 and -1 or 1) * log(abs(a) + sqrt(a * a + 1)) end),
  acosh = smooth(function(a) return log(a + sqrt(a * a - 1)) end, { low = 1.25, high = 4 }),
  atanh = smooth(function(a) return log((1 + a) / (1 - a)) / 2 end, UNIT),
  hypot = binary(function(a, b) return sqrt(a * a + b * b) end, { result = "float" }),
  sigmoid = smooth(sigmoid),
  softplus = smooth(softplus),
  silu = smooth(function(a) return a * sigmoid(a) end),
  gelu = activation(gelu, { approximate = "tanh" }),
  mish = activation(function(a) return a * math.tanh(softplus(a)) end),
  leaky_relu = activation(
    function(a, options) return a > 0 and a or a * (options and options.slope or 0.01) end,
    { slope = 0.3 }
  ),
  elu = activation(
    function(a, options) return a > 0 and a or (exp(a) - 1) * (options and options.alpha or 1) end,
    { alpha = 0.3 }
  ),

  eq = comparison(function(a, b) return a == b end),
  ne = comparison(function(a, b) return a ~= b end),
  lt = comparison(function(a, b) return a < b end),
  le = comparison(function(a, b) return a <= b end),
  gt = comparison(function(a, b) return a > b end),
  ge = comparison(function(a, b) return a >= b end),
  logical_and = comparison(function(a, b) return a ~= 0 and b ~= 0 end),
  logical_or = comparison(function(a, b) return a ~= 0 or b ~= 0 end),
  logical_xor = comparison(function(a, b) return (a ~= 0) ~= (b ~= 0) end),
  logical_not = test(function(a) return a == 0 end),
  isnan = test(function(a) return a ~= a end),
  isinf = test(function(a) return abs(a) == INF end),
  isfinite = test(function(a) return abs(a) < INF end),

  scale = finish({}, function(a, factor) return a * factor end, {
    { x { 2, 3 }, 3 },
    { x { 2, 3 }, -0.37, result = "float" },
  }),
  clamp = finish(
    {},
    function(a, low, high) return minimum(maximum(a, low or -INF), high or INF) end,
    {
      { x { 2, 5 }, 0, 1 },
      { x { 2, 3 }, 1 },
      { x { 2, 3 }, nil, 1 },
      { x { 2, 5 }, x { 5 }, x { 2, 1 } },
      { SPECIAL, -0.5, 0.5, dtypes = "float", derivatives = 0 },
    },
    { x { 37, 1001 }, -1, 0.5, dtypes = "float" }
  ),
  where = finish({ dtypes = "all" }, function(chosen, a, b) return chosen == 1 and a or b end, {
    { mask { 2, 3 }, x { 2, 3 }, x { 2, 3 } },
    { mask { 4, 1 }, x { 3 }, x { 1, 3 } },
    { mask { 2, 3 }, x { 2, 3 }, -INF, dtypes = "float", derivatives = 0 },
    { mask { 2, 3 }, 1, x { 2, 3 }, dtypes = "number" },
  }, { mask { 37, 1001 }, x { 37, 1001 }, x { 1001 } }),
  masked_fill = finish({}, function(a, chosen, value) return chosen == 1 and value or a end, {
    { x { 2, 3 }, mask { 2, 3 }, 5 },
    { x { 2, 5 }, mask { 5 }, x {} },
  }, { x { 5, 64, 64 }, mask { 64, 64 }, -100, dtypes = "float" }),
}
