local Array = require "spec.support.array"
local input = require "spec.support.input"
local neap = require "neap"

local x, exactly = input.values, input.exactly
local exp, log = math.exp, math.log

local NAN, INF = 0 / 0, math.huge
local WIDE, POSITIVE, SHARES =
  { low = -8, high = 8 }, { low = 0.5, high = 3 }, { low = 0.05, high = 0.95 }

local function clamp(a, low, high) return a ~= a and a or math.max(low, math.min(a, high)) end

local function entry(fn, ...)
  return { samples = { ... }, reference = function(...) return Array.map(fn, ...) end }
end

local function special(...) return { derivatives = 0, ... } end

local function activation(fn, options)
  return entry(
    fn,
    { x({ 3, 4 }, WIDE) },
    { x {} },
    special(exactly { NAN, INF, 0 }),
    options and { x { 7 }, options }
  )
end

local function is_close(a, b, options)
  options = options or {}
  if a ~= a and b ~= b then return options.equal_nan or false end
  local gap = math.abs(a - b)
  return a == b
    or gap < INF and gap <= (options.atol or 1e-8) + (options.rtol or 1e-5) * math.abs(b)
end

local CLOSE = {
  { x { 2, 6 }, x { 6 }, { rtol = 0.5, atol = 0.25 }, dtypes = "number" },
  { exactly { NAN, INF, INF, 1, 1e-9 }, exactly { NAN, INF, -INF, INF, 0 } },
  { exactly { NAN, 1 }, exactly { NAN, 1.000001 }, { equal_nan = true } },
}

return {
  hardtanh = activation(
    function(a, options)
      return clamp(a, options and options.min_val or -1, options and options.max_val or 1)
    end,
    { min_val = -0.5, max_val = 0.25 }
  ),
  relu6 = activation(function(a) return clamp(a, 0, 6) end),
  hardsigmoid = activation(function(a) return clamp(a / 6 + 0.5, 0, 1) end),
  hardswish = activation(function(a) return a * clamp(a / 6 + 0.5, 0, 1) end),
  selu = activation(
    function(a) return a > 0 and 1.0507009873554805 * a or 1.7580993408473766 * (exp(a) - 1) end
  ),
  logsigmoid = activation(function(a) return log(1 / (1 + exp(-a))) end),
  frac = entry(function(a) return math.fmod(a, 1) end, { x({ 3, 4 }, WIDE) }),
  logit = entry(function(a, options)
    a = options and clamp(a, options.eps, 1 - options.eps) or a
    return log(a) - log(1 - a)
  end, { x({ 2, 3 }, SHARES) }, { x { 9 }, { eps = 0.125 } }, special(exactly { 0, 1, 2 })),
  nan_to_num = entry(
    function(a, options)
      options = options or { nan = 0, posinf = 65504, neginf = -65504 }
      return a ~= a and options.nan
        or a == INF and options.posinf
        or a == -INF and options.neginf
        or a
    end,
    { x { 2, 3 } },
    special(exactly { NAN, INF, -INF, 1 }, { nan = 2, posinf = 3, neginf = 4 }),
    { exactly { NAN, INF, -INF }, dtypes = "float16", derivatives = 0 }
  ),
  lerp = entry(
    function(a, b, weight) return (1 - weight) * a + weight * b end,
    { x { 2, 3 }, x { 3 }, 0.25 },
    { x { 3 }, x { 3 }, 1.5 },
    { x { 2, 3 }, x { 2, 3 }, x { 2, 3 } },
    { x { 3 }, x({ 3 }, { dtype = "float32" }), 0.5, dtypes = "bfloat16", result = "float32" }
  ),
  addcmul = entry(
    function(base, a, b, options) return base + (options and options.value or 1) * a * b end,
    { x { 2, 3 }, x { 3 }, x { 2, 1 } },
    { x { 3 }, x { 3 }, x { 3 }, { value = -0.5 } }
  ),
  addcdiv = entry(
    function(base, a, b, options) return base + (options and options.value or 1) * a / b end,
    { x { 2, 3 }, x { 3 }, x({ 2, 1 }, POSITIVE) },
    { x { 3 }, x { 3 }, x({ 3 }, POSITIVE), { value = -0.5 } }
  ),
  logaddexp = entry(
    function(a, b) return log(exp(a) + exp(b)) end,
    { x { 2, 3 }, x { 3 } },
    { exactly { 1, -2 }, exactly { 1, -2 } },
    special(exactly { INF, -INF, -INF, NAN, 1 }, exactly { INF, -INF, 2, 1, NAN })
  ),
  xlogy = entry(
    function(a, b) return a == 0 and b == b and 0 or a * log(b) end,
    { x { 2, 3 }, x({ 3 }, POSITIVE) },
    special(exactly { 0, 0, 0, 0, 1 }, exactly { 0, -1, INF, NAN, 0 })
  ),
  isclose = {
    result = "bool",
    derivatives = 0,
    samples = CLOSE,
    reference = function(...) return Array.map(is_close, ...) end,
  },
  allclose = {
    result = "bool",
    derivatives = 0,
    samples = CLOSE,
    call = function(a, ...) return neap.tensor(neap.allclose(a, ...), { device = a.device }) end,
    reference = function(...) return Array.new({}, { math.min(unpack(Array.map(is_close, ...))) }) end,
  },
}
