local Array = require "spec.support.array"
local input = require "spec.support.input"

local x, ids, mask, exactly = input.values, input.ids, input.mask, input.exactly

local SOME = "float64 float32 bfloat16 int32"

local function as_array(list) return Array.is_array(list) and list or Array.new({ #list }, list) end

local function with(shape, dim, size)
  shape = { unpack(shape) }
  shape[dim] = size
  return shape
end

-- The ids of whole slices, as one id for each element.
local function spread(a, dim, list)
  list = as_array(list)
  return Array.build(with(a.shape, dim, #list), function(index) return list[index[dim]] end)
end

local function gather(a, dim, places)
  return Array.build(places.shape, function(index, i)
    index[a:dim(dim)] = places[i]
    return a:at(index)
  end)
end

local function scatter(combine)
  return function(a, dim, places, source)
    local result = Array.new(a.shape, a)
    Array.build(places.shape, function(index, i)
      local value = type(source) == "number" and source or source:at(index)
      index[a:dim(dim)] = places[i]
      result[result:position(index)] = combine(result:at(index), value)
      return 0
    end)
    return result
  end
end

local set, add = scatter(function(_, new) return new end), scatter(function(a, b) return a + b end)

local function by_element(reference)
  return {
    dtypes = "all",
    samples = {
      { x { 4 }, 1, ids({ 7 }, 4), x { 7 } },
      { x { 2, 3, 2 }, 2, ids({ 2, 4, 2 }, 3), x { 2, 4, 2 } },
      { x { 2, 4 }, -1, ids({ 2, 3 }, 4, { dtype = "uint8" }), x { 2, 3 } },
      { x { 3, 4 }, 1, ids({ 2, 3 }, 3), x { 3, 5 } },
      { x { 3, 4 }, 2, ids({ 3, 2 }, 4), 1 },
      { x { 3, 4 }, 2, ids({ 3, 0 }, 4), x { 3, 0 } },
    },
    large = {
      { x { 3 }, 1, ids({ 20001 }, 3), x { 20001 }, dtypes = SOME, slack = 4 },
      { x { 33, 1000 }, 2, ids({ 33, 1501 }, 1000), x { 33, 1501 }, dtypes = SOME },
      { x { 2, 50, 300 }, 2, ids({ 2, 70, 300 }, 50), x { 2, 70, 300 }, dtypes = SOME },
    },
    reference = reference,
  }
end

local function by_slice(reference)
  return {
    dtypes = "all",
    samples = {
      { x { 4 }, 1, { 2, 4, 2 }, x { 3 } },
      { x { 3, 4 }, 1, ids({ 5 }, 3), x { 5, 4 } },
      { x { 2, 3, 2 }, 2, ids({ 4 }, 3, { dtype = "int32" }), x { 2, 4, 2 } },
      { x { 3, 4 }, -1, { 4, 1 }, 1 },
      { x { 3, 4 }, 1, {}, x { 0, 4 } },
    },
    large = {
      { x { 100, 300 }, 1, ids({ 501 }, 100), x { 501, 300 }, dtypes = SOME },
      { x { 5, 2, 7 }, 2, ids({ 3001 }, 2), x { 5, 3001, 7 }, dtypes = SOME, slack = 4 },
      { x { 129, 500 }, 2, ids({ 300 }, 500), x { 129, 300 }, dtypes = SOME },
      { x { 3, 900, 24 }, 2, ids({ 2500 }, 40), x { 3, 2500, 24 }, dtypes = "float", slack = 4 },
      { x { 70001, 2 }, 1, ids({ 40000 }, 70001), x { 40000, 2 }, dtypes = SOME },
      { x { 2, 5, 16 }, 2, ids({ 70001 }, 3), x { 2, 70001, 16 }, dtypes = "float32", slack = 8 },
      { x { 40, 16 }, 1, ids({ 70001 }, 40), x { 70001, 16 }, dtypes = "int32 bfloat16" },
      { x { 90, 1040 }, 1, ids({ 211 }, 90), x { 211, 1040 }, dtypes = "float" },
      { x { 5000, 8 }, 1, ids({ 70 }, 30), x { 70, 8 }, dtypes = SOME },
    },
    reference = function(a, dim, list, source)
      return reference(a, dim, spread(a, a:dim(dim), list), source)
    end,
  }
end

-- The rows of `a` that a key picks, and the shapes of their list and of each.
local function rows_of(a, key, is_mask)
  local rows = {}
  for i, value in ipairs(key) do
    if value ~= 0 then rows[#rows + 1] = is_mask and i or value end
  end
  local shape, width = is_mask and { #rows } or { unpack(key.shape) }, 1
  for d = (is_mask and #key.shape or 1) + 1, #a.shape do
    shape[#shape + 1], width = a.shape[d], width * a.shape[d]
  end
  return shape,
    function(i) return (rows[math.ceil(i / width)] - 1) * width + (i - 1) % width + 1 end
end

local function reading(is_mask, samples, large)
  return {
    dtypes = "all",
    samples = samples,
    large = large,
    call = function(a, key) return a[key] end,
    reference = function(a, key)
      local shape, place = rows_of(a, key, is_mask)
      return Array.build(shape, function(_, i) return a[place(i)] end)
    end,
  }
end

local function writing(is_mask, samples)
  return {
    dtypes = "all",
    samples = samples,
    call = function(a, key, value)
      local copy = a:clone()
      copy[key] = value
      return copy
    end,
    reference = function(a, key, value)
      local result, shape, place = Array.new(a.shape, a), rows_of(a, key, is_mask)
      Array.build(shape, function(index, i)
        result[place(i)] = type(value) == "number" and value or value:at(index)
        return 0
      end)
      return result
    end,
  }
end

local THREE = exactly({ { true, false, true }, { false, false, true } }, { dtype = "bool" })

return {
  gather = {
    dtypes = "all",
    samples = {
      { x { 4 }, 1, ids({ 7 }, 4) },
      { x { 2, 3, 2 }, 1, ids({ 3, 3, 2 }, 2) },
      { x { 2, 3, 2 }, 2, ids({ 2, 1, 2 }, 3, { dtype = "int16" }) },
      { x { 3, 4 }, -1, ids({ 2, 5 }, 4) },
      { x { 3, 4 }, 2, ids({ 3, 0 }, 4) },
    },
    large = {
      { x { 33, 1000 }, 2, ids({ 33, 1501 }, 1000), dtypes = SOME },
      { x { 2, 50, 300 }, 2, ids({ 2, 70, 300 }, 50), dtypes = SOME },
    },
    reference = gather,
  },
  index_select = {
    dtypes = "all",
    samples = {
      { x { 4 }, 1, { 4, 1, 4 } },
      { x { 3, 4 }, 1, ids({ 5 }, 3) },
      { x { 3, 4 }, 2, ids({}, 4) },
      { x { 2, 3, 2 }, -2, ids({ 4 }, 3) },
      { x { 3, 4 }, 1, {} },
    },
    large = {
      { x { 100, 304 }, 1, ids({ 501 }, 100), dtypes = SOME },
      { x { 129, 500 }, 2, ids({ 300 }, 500), dtypes = SOME },
    },
    reference = function(a, dim, list) return gather(a, dim, spread(a, a:dim(dim), list)) end,
  },
  scatter = by_element(set),
  scatter_add = by_element(add),
  index_copy = by_slice(set),
  index_add = by_slice(add),
  one_hot = {
    dtypes = "int64",
    derivatives = 0,
    samples = {
      { ids({}, 3), 3 },
      { ids({ 2, 3 }, 4, { dtype = "uint8" }), 5 },
      { ids({ 0 }, 3), 3 },
    },
    large = { { ids({ 4099 }, 10), 10 } },
    reference = function(a, classes)
      return Array.build(
        with(a.shape, #a.shape + 1, classes),
        function(index) return table.remove(index) == a:at(index) end
      )
    end,
  },
  nonzero = {
    dtypes = "all",
    result = "int64",
    derivatives = 0,
    samples = {
      { x { 9 } },
      { x { 2, 3, 4 } },
      { x { 2, 0 } },
      { exactly(1) },
      { exactly { { 0, 0 }, { 0, 0 } } },
      { exactly { 0, 0 / 0, -0.0, 0.5 }, dtypes = "float" },
    },
    large = { { x { 301, 1001 }, dtypes = "bool" } },
    reference = function(a)
      local found = {}
      Array.build(a.shape, function(index, i)
        if a[i] ~= 0 then found[#found + 1] = index end
        return 0
      end)
      return Array.build({ #found, #a.shape }, function(at) return found[at[1]][at[2]] end)
    end,
  },
  masked_select = {
    dtypes = "all",
    samples = {
      { x { 3, 4 }, mask { 3, 4 } },
      { x { 3, 1 }, mask { 4 } },
      { x { 3 }, mask({ 3 }, { share = 0 }) },
    },
    reference = function(a, marks)
      local kept = {}
      Array.map(function(value, mark)
        if mark ~= 0 then kept[#kept + 1] = value end
        return 0
      end, a, marks)
      return as_array(kept)
    end,
  },
  ["x[ids]"] = reading(false, {
    { x { 4 }, ids({ 2, 3 }, 4) },
    { x { 3, 2, 2 }, ids({ 4 }, 3, { dtype = "uint8" }) },
    { x { 3, 2 }, ids({}, 3) },
    { x { 3, 2 }, ids({ 0 }, 3) },
  }),
  ["x[mask]"] = reading(true, {
    { x { 3, 4 }, mask { 3, 4 } },
    { x { 2, 3, 2 }, THREE },
    { x { 3, 2 }, mask({ 3 }, { share = 0 }) },
    { x { 2 }, mask({}, { share = 1 }) },
  }, { { x { 301, 501 }, mask { 301, 501 }, dtypes = SOME } }),
  ["x[ids] = value"] = writing(false, {
    { x { 4 }, ids({ 2, 3 }, 4), x { 2, 3 } },
    { x { 3, 2 }, ids({ 4 }, 3), x { 2 } },
    { x { 3, 2 }, ids({}, 3), 1 },
  }),
  ["x[mask] = value"] = writing(true, {
    { x { 3, 4 }, mask { 3, 4 }, 1 },
    { x { 2, 3 }, THREE, x { 3 } },
    { x { 2, 3, 2 }, THREE, x { 2 } },
    { x { 2, 3, 2 }, THREE, x { 1, 2 } },
    { x { 2, 3, 2 }, THREE, x { 3, 1 } },
  }),
}
