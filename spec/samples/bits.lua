local Array = require "spec.support.array"
local entry = require("spec.support.formula").entry
local input = require "spec.support.input"
local neap = require "neap"

local x, exactly = input.values, input.exactly

local NAN, INF = 0 / 0, math.huge
local SPECIAL = exactly { NAN, INF, -INF, 0, -1, 1 }

local function mapped(fn, samples)
  return entry(function(...) return Array.map(fn, ...) end, samples)
end

local function whole(fn, dtypes, second)
  return mapped(fn, {
    { x { 2, 3 }, x({ 3 }, second) },
    { x { 4 }, 3, dtypes = "int64 uint8" },
    large = { { x { 37, 1001 }, x({ 1001 }, second), dtypes = "int64 int8" } },
    dtypes = dtypes,
    derivatives = 0,
  })
end

local function gcd(a, b) return b == 0 and math.abs(a) or gcd(b, a % b) end
local function is_negative(a) return a < 0 or 1 / a < 0 end

local function test(fn)
  return mapped(fn, {
    { exactly { INF, -INF, 0, -0, -1, 1 } },
    { x { 4 }, dtypes = "int32" },
    result = "bool",
    derivatives = 0,
  })
end

local function ignoring_nan(better)
  return mapped(function(a, b) return a ~= a and b or b ~= b and a or better(a, b) end, {
    { x { 2, 3 }, x { 3 } },
    { exactly { NAN, 1, NAN }, exactly { 2, NAN, NAN }, derivatives = 0 },
  })
end

local BITS = { float64 = 53, float32 = 24, bfloat16 = 8, float16 = 11 }
local LEAST = { float64 = 2 ^ -1074, float32 = 2 ^ -149, bfloat16 = 2 ^ -133, float16 = 2 ^ -24 }

return {
  bitwise_and = whole(bit.band, "integer bool"),
  bitwise_or = whole(bit.bor, "integer bool"),
  bitwise_xor = whole(bit.bxor, "integer bool"),
  bitwise_left_shift = whole(function(a, b) return b < 0 and 0 or a * 2 ^ b end, "integer"),
  bitwise_right_shift = whole(
    function(a, b) return math.floor(a / 2 ^ (b < 0 and 63 or b)) end,
    "integer"
  ),
  gcd = whole(gcd, "integer"),
  lcm = whole(function(a, b) return a * b == 0 and 0 or math.abs(a * b) / gcd(a, b) end, "integer"),
  bitwise_not = entry(function(a)
    return Array.map(function(v) return (a.dtype == "bool" and 1 or -1) - v end, a)
  end, { { x { 2, 3 } }, dtypes = "integer bool", derivatives = 0 }),
  copysign = mapped(function(a, b) return is_negative(b) and -math.abs(a) or math.abs(a) end, {
    { x { 2, 3 }, x { 3 } },
    { x { 3 }, -0 },
    large = { { x { 37, 1024 }, x { 1024 } } },
  }),
  ldexp = mapped(function(a, b) return a * 2 ^ b end, {
    { x { 2, 3 }, x { 3 } },
    { exactly { 2 ^ -100, 0 }, 200, derivatives = 0 },
    large = { { x { 37, 1024 }, input.ids({ 1024 }, 9) } },
  }),
  frexp = entry(function(a)
    return Array.map(math.frexp, a), Array.map(function(v) return select(2, math.frexp(v)) end, a)
  end, {
    { x { 2, 3 } },
    { exactly { 0, INF, NAN, 1, 2 ^ -130 }, derivatives = 0 },
    result = { "same", "int32" },
  }),
  nextafter = {
    samples = {
      {
        exactly { 1, 1, -1, 0, 0, 3, INF },
        exactly { 2, 0, 0, 1, -1, 3, INF },
        derivatives = 0,
        slack = 0,
      },
      { x { 3 }, 5, dtypes = "float64" },
    },
    reference = function(a, b)
      if b == 5 then return a end
      local step, least = 2 ^ -BITS[a.dtype], LEAST[a.dtype]
      return Array.new({ 7 }, { 1 + 2 * step, 1 - step, step - 1, least, -least, 3, INF })
    end,
  },
  signbit = test(is_negative),
  isposinf = test(function(a) return a == INF end),
  isneginf = test(function(a) return a == -INF end),
  fmax = ignoring_nan(math.max),
  fmin = ignoring_nan(math.min),
  heaviside = mapped(
    function(a, b) return a == 0 and b or a > 0 end,
    { { SPECIAL, 0.5 }, derivatives = 0 }
  ),
  deg2rad = mapped(math.rad, { { x { 3 } } }),
  rad2deg = mapped(math.deg, { { x { 3 } } }),
  logaddexp2 = mapped(function(a, b) return math.log(2 ^ a + 2 ^ b, 2) end, {
    { x { 2, 3 }, x { 3 } },
    { SPECIAL, SPECIAL, derivatives = 0 },
  }),
  equal = entry(function(a, b) return Array.new({}, { #a == #b and a[2] == b[2] }) end, {
    { exactly { 1, 2 }, exactly { 1, 2 } },
    { exactly { 1, 2 }, exactly { 1, 3 } },
    { exactly { 1, 1 }, exactly { 1 } },
    call = function(a, b) return neap.tensor(a:equal(b), { device = a.device }) end,
    result = "bool",
    derivatives = 0,
  }),
}
