local Array = require "spec.support.array"
local input = require "spec.support.input"

local x, exactly = input.values, input.exactly

local NAN, INF = 0 / 0, math.huge
local DESCENDING, SMALLEST = { descending = true }, { largest = false }

local function is_below(a, b) return a < b or (a == a and b ~= b) end

local function ranking(line, descending)
  local ids = {}
  for i = 1, #line do
    ids[i] = i
  end
  table.sort(ids, function(i, j)
    if is_below(line[i], line[j]) then return not descending end
    if is_below(line[j], line[i]) then return descending == true end
    return i < j
  end)
  return ids
end

local function in_order(a, dim, descending, count)
  if #a.shape == 0 then return a, Array.new({}, { 1 }) end
  dim = a:dim(dim or -1)
  local ids = a:along(dim, function(line) return ranking(line, descending) end, count)
  return Array.build(ids.shape, function(index, i)
    index[dim] = ids[i]
    return a:at(index)
  end),
    ids
end

local SPECIAL = exactly { 1, NAN, -INF, 0, -0.0, INF, -NAN, 1, -0.0, -2 }

local function sort_samples()
  return {
    { x {} },
    { x { 7 } },
    { x { 2, 3, 4 }, 1 },
    { x { 2, 3, 4 }, 2, DESCENDING },
    { x { 2, 3, 4 }, -1 },
    { x { 2, 0 }, 2 },
    { x { 2, 300 }, 2, derivatives = 0 },
    { x { 300, 2 }, 1, DESCENDING, derivatives = 0 },
    { SPECIAL, 1, dtypes = "float", derivatives = 0 },
    { SPECIAL, 1, DESCENDING, dtypes = "float", derivatives = 0 },
  }
end

local SOME = "float64 float32 bfloat16 int32"

local function sorted(shape)
  return x(shape, { edit = function(t) t:copy_((t:sort())) end })
end

return {
  sort = {
    dtypes = "all",
    result = { "same", "int64" },
    samples = sort_samples(),
    large = {
      { x { 70001 }, dtypes = SOME },
      { x { 4099, 3 }, dtypes = SOME },
      { x { 33, 1000 }, 2, DESCENDING, dtypes = SOME },
      { x { 3, 2501, 5 }, 2, dtypes = SOME },
    },
    reference = function(a, dim, options) return in_order(a, dim, options and options.descending) end,
  },
  argsort = {
    dtypes = "all",
    result = "int64",
    derivatives = 0,
    samples = sort_samples(),
    reference = function(a, dim, options)
      return (select(2, in_order(a, dim, options and options.descending)))
    end,
  },
  topk = {
    dtypes = "all",
    result = { "same", "int64" },
    samples = {
      { x { 7 }, 3 },
      { x { 7 }, 0 },
      { x { 2, 5, 3 }, 5, 2 },
      { x { 2, 5, 3 }, 2, 2, SMALLEST },
      { x { 2, 500 }, 1, derivatives = 0 },
      { x { 2, 500 }, 20, -1, SMALLEST, derivatives = 0 },
      { SPECIAL, 4, dtypes = "float", derivatives = 0 },
    },
    large = {
      { x { 3, 50257 }, 50, dtypes = SOME },
      { x { 20001 }, 3000, dtypes = SOME },
      { x { 4099, 8 }, 2, dtypes = SOME },
      { x { 2501, 7 }, 5, 1, SMALLEST, dtypes = SOME },
    },
    reference = function(a, k, dim, options) return in_order(a, dim, not options, k) end,
  },
  searchsorted = {
    dtypes = "all",
    result = "int64",
    derivatives = 0,
    samples = {
      { sorted { 9 }, x { 2, 5 } },
      { sorted { 2, 9 }, x { 2, 5 }, { right = true } },
      { sorted { 0 }, x { 3 } },
      { sorted { 9 }, 0.5 },
      { exactly { -INF, 0, 0, 1, NAN }, SPECIAL, dtypes = "float" },
    },
    large = { { sorted { 5, 3001 }, x { 5, 2001 }, dtypes = SOME } },
    reference = function(lines, values, options)
      if type(values) == "number" then values = Array.new({}, { values }) end
      return Array.build(values.shape, function(index, i)
        local last, value = math.max(#index, 1), values[i]
        return 1
          + Array.total(lines:size(-1), function(j)
            index[last] = j
            local other = lines:at(index)
            if options then return is_below(value, other) and 0 or 1 end
            return is_below(other, value) and 1 or 0
          end)
      end)
    end,
  },
}
