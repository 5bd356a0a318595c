local Array = require "spec.support.array"
local input = require "spec.support.input"
local neap = require "neap"

local x, options = input.values, input.options

local function entry(fields)
  fields.dtypes, fields.derivatives = fields.dtypes or "all", 0
  fields.layouts = { "contiguous" }
  return fields
end

local function filled(shape, value)
  return Array.build(shape, function() return value end)
end

local function shape_of(first) return Array.is_array(first) and first.shape or first end

local function constant(value, first)
  return entry {
    reference = function(given) return filled(shape_of(given), value) end,
    samples = {
      { first { 2, 3 }, options() },
      { first {}, options() },
      { first { 0, 2 }, options() },
    },
    large = { { first { 70001 }, options() } },
  }
end

local function shape(sizes) return sizes end

local function unset(make, first)
  return entry {
    call = function(...) return make(...):zero_() end,
    reference = function(given) return filled(shape_of(given), 0) end,
    samples = { { first { 2, 3 }, options() } },
  }
end

local function full(first)
  return entry {
    reference = function(given, value) return filled(shape_of(given), value) end,
    samples = {
      { first { 2, 3 }, 1, options() },
      { first { 3 }, -0.37, options(), dtypes = "float" },
    },
  }
end

-- Holds 4000 draws to their bounds, and their first two moments to five standard errors.
local function moments(draws, low, high, mean, variance)
  assert(#draws == 4000, "the number of draws is wrong")
  local function average(fn)
    return Array.total(#draws, function(i) return fn(draws[i]) end) / #draws
  end
  assert(average(function(v) return v >= low and v < high and 1 or 0 end) == 1, "out of bounds")
  local drift = average(function(v) return v - mean end)
  local spread = average(function(v) return (v - mean) ^ 2 end)
  assert(math.abs(drift) < 5 * math.sqrt(variance / #draws), "the mean is off by " .. drift)
  assert(math.abs(spread / variance - 1) < 5 * math.sqrt(2 / #draws), "the variance is " .. spread)
end

local function draw(first, ...)
  local law = { ... }
  return entry {
    dtypes = "float",
    verify = function(results) moments(results[1], unpack(law)) end,
    samples = { { first { 40, 100 }, options() } },
    large = { { first { 1 }, options() }, { first { 70001 }, options() } },
  }
end

return {
  tensor = entry {
    reference = function() return Array.new({ 2, 3 }, { 1, 0, 1, 0, 0, 1 }) end,
    samples = {
      { { { 1, 0, 1 }, { 0, 0, 1 } }, options() },
      { { { true, false, true }, { false, false, true } }, options() },
    },
  },
  zeros = constant(0, shape),
  zeros_like = constant(0, x),
  ones = constant(1, shape),
  ones_like = constant(1, x),
  empty = unset(neap.empty, shape),
  empty_like = unset(neap.empty_like, x),
  full = full(shape),
  full_like = full(x),
  rand = draw(shape, 0, 1, 0.5, 1 / 12),
  rand_like = draw(x, 0, 1, 0.5, 1 / 12),
  randn = draw(shape, -7, 7, 0, 1),
  randn_like = draw(x, -7, 7, 0, 1),
  randint = entry {
    dtypes = "integer float32",
    verify = function(results) moments(results[1], 3, 9, 5.5, 35 / 12) end,
    samples = { { 3, 8, { 40, 100 }, options() } },
    large = { { -2 ^ 40, 2 ^ 40, { 70001 }, options(), dtypes = "int64" } },
  },
  arange = entry {
    dtypes = "number",
    reference = function(first, last, given)
      local values = {}
      for value = first, last, given.step or 1 do
        table.insert(values, value)
      end
      return Array.new({ #values }, values)
    end,
    samples = {
      { 1, 5, options() },
      { 9, 1, options { step = -3 } },
      { 1, 0, options() },
      { -1, 1, options { step = 0.25 }, dtypes = "float" },
    },
    large = { { -5, 70001, options(), dtypes = "float32 int32 int64" } },
  },
  linspace = entry {
    dtypes = "float",
    reference = function(first, last, count)
      local step = (last - first) / math.max(count - 1, 1)
      return Array.build({ count }, function(_, i) return first + (i - 1) * step end)
    end,
    samples = { { -1, 2, 8, options() }, { 3, 5, 1, options() }, { 0, 1, 0, options() } },
  },
  eye = entry {
    reference = function(n)
      return Array.build({ n, n }, function(index) return index[1] == index[2] end)
    end,
    samples = { { 3, options() }, { 0, options() } },
    large = { { 129, options() } },
  },
}
