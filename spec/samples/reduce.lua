local Array = require "spec.support.array"
local input = require "spec.support.input"

local x, exactly = input.values, input.exactly

local NAN, INF = 0 / 0, math.huge
local KEEP = { keepdim = true }

local function sum(list, fn)
  return Array.total(#list, function(i) return fn and fn(list[i]) or list[i] end)
end

local function product(list)
  local result = 1
  for _, value in ipairs(list) do
    result = result * value
  end
  return result
end

-- The position of the first NaN, or else of the first of the largest values of sign · x.
local function winner(list, sign)
  local best = 1
  for i, value in ipairs(list) do
    if value ~= value then return i end
    if sign * value > sign * list[best] then best = i end
  end
  return best
end

local function variance(list, options)
  local mean = sum(list) / #list
  return sum(list, function(v) return (v - mean) ^ 2 end) / (#list - (options.correction or 1))
end

local function norm(list, options)
  local p, largest = options.p or 2, 0
  if p == 0 then
    return sum(list, function(v) return v ~= 0 and 1 or 0 end)
  end
  if p < INF then return sum(list, function(v) return math.abs(v) ^ p end) ^ (1 / p) end
  for _, value in ipairs(list) do
    largest = math.max(largest, math.abs(value))
  end
  return largest
end

local function counts(dtype) return dtype:find "float" and dtype or "int64" end

-- As { shape, dims }: over the first, middle, last and all dimensions, both short and long.
local SMALL = {
  { {} },
  { { 7 } },
  { { 2, 3, 4 }, 1 },
  { { 2, 3, 4 }, 2, KEEP },
  { { 2, 3, 4 }, -1 },
  { { 2, 3, 2 }, nil, KEEP },
  { { 2, 3, 2 }, { 1, 3 } },
  { { 2, 3, 2 }, { -1, 2 }, KEEP },
}
local FEW = { { { 70001 } }, { { 33, 1000 }, 2 }, { { 1001, 33 }, 1 }, { { 5, 129, 37 }, 2 } }
local MANY = {
  { { 600001 } },
  { { 4099, 3 }, 2 },
  { { 1031, 16 }, 2 },
  { { 257, 100 }, 2 },
  { { 130, 768 }, 2 },
  { { 9, 4096 }, 2 },
  { { 3, 50257 }, 2 },
  { { 3, 4099 }, 1 },
  { { 130, 768 }, 1 },
  { { 50257, 3 }, 1 },
  { { 4096, 64 }, 1 },
  { { 300, 2, 65 }, 2 },
  { { 3, 5001, 8 }, 2 },
  { { 17, 13, 100 }, { 1, 3 } },
  { { 6, 7, 8, 33 }, { 2, 4 } },
  unpack(FEW),
}

-- Makes an entry from `fold(list, options)`. `values` are the options of its inputs.
local function reduction(entry, fold, shapes, values)
  local takes_lists = entry.result ~= "int64"
  local function add(samples, list, dtypes)
    for _, case in ipairs(list) do
      if takes_lists or type(case[2]) ~= "table" then
        table.insert(samples, { x(case[1], values), case[2], case[3], dtypes = dtypes })
      end
    end
    return samples
  end
  entry.samples = add(entry.samples or {}, SMALL)
  entry.large = add({}, shapes, entry.dtypes == "all" and "float int32 bool" or nil)
  function entry.reference(array, dims, options)
    options = options or {}
    return array:reduce(dims, options.keepdim, function(list) return fold(list, options) end)
  end
  return entry
end

local function extremes()
  return {
    { exactly { { 1, 3, 3, 1 }, { 2, 2, 2, 2 } }, 2, derivatives = 0 },
    {
      exactly { { 1, NAN, 3, NAN }, { -INF, -INF, -INF, -INF }, { 0, INF, -INF, 1 } },
      2,
      dtypes = "float",
      derivatives = 0,
    },
  }
end

local function extreme(sign)
  local function fold(list) return list[winner(list, sign)] end
  return reduction({ dtypes = "all", samples = extremes() }, fold, sign > 0 and MANY or FEW)
end

local function place_of_extreme(sign)
  local entry = { dtypes = "all", result = "int64", derivatives = 0, samples = extremes() }
  return reduction(entry, function(list) return winner(list, sign) end, sign > 0 and MANY or FEW)
end

local function truth(fold)
  local samples = { { exactly { { 0, 0, 0 }, { 0, 2, 0 }, { 1, 2, 3 } }, 2 }, { x { 2, 0 }, 2 } }
  local entry = { dtypes = "all", result = "bool", derivatives = 0, samples = samples }
  return reduction(entry, function(list)
    return fold(sum(list, function(v) return v ~= 0 and 1 or 0 end), #list)
  end, { FEW[2] })
end

local function spread(fold)
  local samples = { { x { 3, 4 }, 2, { correction = 0 } } }
  local entry = reduction({ samples = samples }, fold, FEW)
  entry.samples[2].derivatives = 0 -- one element gives NaN
  return entry
end

local BIASED = { low = -0.9, high = 1.1 } -- so that a long sum neither cancels nor overflows

return {
  sum = reduction({
    dtypes = "all",
    result = counts,
    samples = {
      { x { 3, 0 }, 2 },
      { x { 3, 4 }, 1, { dtype = "float32" }, dtypes = "bfloat16 int8", result = "float32" },
    },
  }, function(list) return sum(list) end, MANY, BIASED),
  mean = reduction({}, function(list) return sum(list) / #list end, FEW, BIASED),
  prod = reduction({
    result = counts,
    samples = {
      { exactly { { 2, 0, 3 }, { 0, 0, 5 }, { 1, 2, 3 } }, 2, dtypes = "number" },
      { x { 3, 0 }, 2 },
    },
  }, product, { { { 33, 100 }, 2 }, { { 101, 33 }, 1 } }, { low = 0.9, high = 1.1 }),
  max = extreme(1),
  min = extreme(-1),
  argmax = place_of_extreme(1),
  argmin = place_of_extreme(-1),
  any = truth(function(count) return count > 0 end),
  all = truth(function(count, size) return count == size end),
  logsumexp = reduction({
    samples = { { exactly { { -INF, -INF }, { -INF, 1 } }, 2, derivatives = 0 } },
  }, function(list) return math.log(sum(list, math.exp)) end, FEW),
  var = spread(variance),
  std = spread(function(list, options) return math.sqrt(variance(list, options)) end),
  norm = reduction({
    samples = {
      { x { 3, 4 }, 2, { p = 0 }, derivatives = 0 },
      { x { 3, 4 }, 2, { p = 1 } },
      { x { 3, 4 }, 1, { p = 3 } },
      { x { 3, 4 }, 2, { p = INF } },
    },
  }, norm, FEW),
}
