local Array = require "spec.support.array"
local dtypes = require "spec.support.dtypes"
local input = require "spec.support.input"
local neap = require "neap"

local x, exactly = input.values, input.exactly

-- The bits of precision of each float dtype, and the exponent of its least value.
local FORMATS = {
  float64 = { 53, -1074 },
  float32 = { 24, -149 },
  bfloat16 = { 8, -133 },
  float16 = { 11, -24 },
  float8_e4m3 = { 4, -9 },
  float8_e5m2 = { 3, -16 },
}

-- A number as a dtype holds it: floats round to even, and integers toward zero.
local function converted(value, dtype)
  if dtype == "bool" then return value ~= 0 end
  if not FORMATS[dtype] then return (math.modf(value)) end
  if value - value ~= 0 then return value end
  local bits, least = unpack(FORMATS[dtype])
  local step = 2 ^ math.max(select(2, math.frexp(value)) - bits, least)
  local below = math.floor(value / step)
  local rest = value / step - below
  return step * (below + ((rest > 0.5 or (rest == 0.5 and below % 2 == 1)) and 1 or 0))
end

local function cast(a, dtype) return Array.map(converted, a, dtype) end

local function casts(shape, layouts)
  local samples = {}
  for _, target in ipairs(dtypes.list "all") do
    local values = x(shape, { low = target == "uint8" and 0 or -100, high = 100 })
    local derivatives = (layouts or target == "float64") and 2 or 0 -- rounding has no derivative
    table.insert(
      samples,
      { values, target, result = target, derivatives = derivatives, layouts = layouts }
    )
  end
  return samples
end

local function all_casts()
  local samples = casts { 2, 3 }
  local edges =
    exactly { 0 / 0, math.huge, -math.huge, 1 + 2 ^ -8, 1 + 3 * 2 ^ -8, 1 + 2 ^ -11, 1e-7 }
  for _, target in ipairs(dtypes.list "float") do
    table.insert(samples, { edges, target, result = target, dtypes = "float", derivatives = 0 })
  end
  return samples
end

local function same(a) return a end

local function overwritten(a, value)
  return Array.map(function(_, v) return v end, a, value)
end

-- An entry for an op that gives a Lua value.
local function reader(name, reference, samples)
  return {
    dtypes = "all",
    result = "float64",
    derivatives = 0,
    samples = samples,
    reference = reference,
    call = function(a, ...)
      return neap.tensor(a[name](a, ...), { dtype = "float64", device = a.device })
    end,
  }
end

local function scalar(value) return Array.new({}, { value }) end

local function on_clone(name)
  return function(a, ...) return neap[name](a:clone(), ...) end
end

return {
  to = {
    dtypes = "all",
    slack = 0,
    reference = cast,
    samples = all_casts(),
    large = casts({ 9, 1001 }, { "contiguous", "shifted" }),
  },
  ["to float8"] = {
    dtypes = "float32 bfloat16 float16",
    derivatives = 0,
    slack = 0,
    call = function(a, dtype) return a:detach():to(dtype):to(a.dtype) end,
    reference = cast,
    samples = { { x { 4, 5 }, "float8_e4m3" }, { x { 4, 5 }, "float8_e5m2" } },
    large = { { x { 9, 1001 }, "float8_e4m3" }, { x { 9, 1001 }, "float8_e5m2" } },
  },
  clone = {
    dtypes = "all",
    slack = 0,
    reference = same,
    samples = { { x { 2, 3 } }, { x {} }, { x { 0, 2 } } },
    large = { { x { 33, 1001 }, layouts = { "contiguous", "shifted", "strided", "unaligned" } } },
  },
  contiguous = {
    dtypes = "float64 float32 bfloat16 uint8",
    slack = 0,
    reference = same,
    samples = { { x { 2, 3, 2 } } },
    large = {
      { x { 256, 512 }, layouts = { "transposed" } },
      { x { 257, 333 }, layouts = { "transposed" } },
      { x { 3, 10007 }, layouts = { "transposed" } },
      { x { 10007, 3 }, layouts = { "transposed" } },
      { x { 5, 65, 100 }, layouts = { "transposed", "heads" } },
      { x { 2, 6, 33, 64 }, layouts = { "transposed", "heads", "padded" } },
    },
  },
  detach = { dtypes = "all", derivatives = 0, reference = same, samples = { { x { 2, 3 } } } },
  copy_ = {
    dtypes = "all",
    call = on_clone "copy_",
    reference = overwritten,
    samples = {
      { x { 2, 3 }, x { 2, 3 } },
      { x { 2, 3 }, x { 3 } },
      { x { 2, 3 }, x({ 2, 1 }, { dtype = "int16" }), dtypes = "float int64" },
    },
    large = { { x { 65, 768 }, x({ 768 }, { dtype = "float32" }), dtypes = "float" } },
  },
  fill_ = {
    dtypes = "all",
    call = on_clone "fill_",
    reference = overwritten,
    samples = { { x { 2, 3 }, 1 }, { x { 2, 3 }, x {} } },
  },
  zero_ = {
    dtypes = "all",
    call = on_clone "zero_",
    reference = function(a) return overwritten(a, 0) end,
    samples = { { x { 2, 3 } } },
  },

  totable = reader("totable", same, { { x { 2, 3 } }, { x {} } }),
  item = reader(
    "item",
    function(a, ...) return scalar(... and a:at { ... } or a[1]) end,
    { { x { 1, 1 } }, { x { 2, 3 }, 2, 1 } }
  ),
  size = reader(
    "size",
    function(a, dim) return dim and scalar(a:size(dim)) or Array.new({ #a.shape }, a.shape) end,
    { { x { 2, 3 } }, { x { 2, 3 }, 1 }, { x { 2, 3 }, -1 } }
  ),
  numel = reader(
    "numel",
    function(a) return scalar(#a) end,
    { { x { 2, 3 } }, { x {} }, { x { 0 } } }
  ),
  is_contiguous = reader("is_contiguous", function(a) return scalar(a:size(1) == 2) end, {
    { x({ 2, 3 }, { layout = "shifted" }) },
    { x({ 3, 2 }, { layout = "transposed" }) },
    { x({ 3, 2 }, { layout = "unaligned" }) },
  }),
}
