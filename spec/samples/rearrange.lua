local Array = require "spec.support.array"
local input = require "spec.support.input"

local x, exactly = input.values, input.exactly

local NAN, INF = 0 / 0, math.huge

local function as_list(value) return type(value) == "table" and value or { value } end

local function flat(a) return Array.new({ #a }, a) end

-- Rebuilds a dimension with `size` slices: slice i is slice source(i) of `a`, or else `filler`.
local function remap(a, dim, size, source, filler)
  local shape = { unpack(a.shape) }
  dim = a:dim(dim)
  shape[dim] = size
  return Array.build(shape, function(index)
    index[dim] = source(index[dim])
    return index[dim] >= 1 and index[dim] <= a.shape[dim] and a:at(index) or filler
  end)
end

local function triangle(keeps)
  return {
    dtypes = "all",
    samples = {
      { x { 3, 3 } },
      { x { 2, 3, 4 }, { diagonal = 1 } },
      { x { 4, 2 }, { diagonal = -2 } },
      { x { 2, 3 }, { diagonal = 1e30 } },
      { x { 2, 3 }, { diagonal = -1e30 } },
      { x { 0, 3 } },
      { exactly { { 1, NAN }, { INF, 2 } }, dtypes = "float", derivatives = 0 },
    },
    large = { { x { 3, 129, 257 }, { diagonal = 5 }, dtypes = "float32 bfloat16" } },
    reference = function(a, options)
      return Array.build(a.shape, function(index, i)
        local above = index[#index] - index[#index - 1]
        return keeps(above, options and options.diagonal or 0) and a[i] or 0
      end)
    end,
  }
end

return {
  flip = {
    dtypes = "all",
    samples = {
      { x { 5 }, 1 },
      { x { 2, 3, 2 }, { 1, -2 } },
      { x { 2, 3 }, {} },
      { x {}, 1 },
      { x { 2, 0 }, { 1, 2 } },
    },
    large = { { x { 129, 1001 }, { 1, 2 }, dtypes = "float32 int16" } },
    reference = function(a, dims)
      for _, dim in ipairs(#a.shape > 0 and as_list(dims) or {}) do
        local size = a:size(dim)
        a = remap(a, dim, size, function(i) return size + 1 - i end)
      end
      return a
    end,
  },
  roll = {
    dtypes = "all",
    samples = {
      { x { 5 }, 2, 1 },
      { x { 2, 4 }, -9, -1 },
      { x { 2, 3 }, 3, 2 },
      { x { 7 }, 2 ^ 60, 1 },
      { x { 2, 3 }, 1 },
      { x { 3, 4 }, { 1, -1 }, { 1, 2 } },
      { x { 2, 0 }, 1, 2 },
    },
    large = { { x { 129, 1001 }, 77, 2, dtypes = "float32" } },
    reference = function(a, shifts, dims)
      local y = dims and a or flat(a)
      for k, dim in ipairs(as_list(dims or 1)) do
        local size = y:size(dim)
        y = remap(
          y,
          dim,
          size,
          function(i) return (i - 1 - math.fmod(as_list(shifts)[k], size)) % size + 1 end
        )
      end
      return Array.new(a.shape, y)
    end,
  },
  tile = {
    dtypes = "all",
    samples = {
      { x { 2, 3 }, { 2, 3 } },
      { x { 2, 3 }, 2 },
      { x { 2 }, { 2, 1, 2 } },
      { x { 2, 2 }, { 1, 1 } },
      { x { 2, 2 }, { 0, 2 } },
      { x { 2, 1, 1, 1, 1, 1, 1, 2 }, { 2, 1, 2 } },
    },
    large = { { x { 33, 65 }, { 3, 7 }, dtypes = "float32" } },
    reference = function(a, counts)
      counts = as_list(counts)
      while #a.shape < #counts do
        a = Array.new({ 1, unpack(a.shape) }, a)
      end
      for k, count in ipairs(counts) do
        local dim = k - #counts - 1
        local size = a:size(dim)
        a = remap(a, dim, size * count, function(i) return (i - 1) % size + 1 end)
      end
      return a
    end,
  },
  repeat_interleave = {
    dtypes = "all",
    samples = { { x { 2, 3 }, 2, 1 }, { x { 2, 3 }, 3, -1 }, { x { 2, 2 }, 2 }, { x { 3 }, 0, 1 } },
    large = { { x { 33, 65, 9 }, 4, 2, dtypes = "float32" } },
    reference = function(a, count, dim)
      a, dim = dim and a or flat(a), dim or 1
      return remap(a, dim, a:size(dim) * count, function(i) return math.ceil(i / count) end)
    end,
  },
  pad = {
    dtypes = "all",
    samples = {
      { x { 2, 3 }, 2, 1, 2 },
      { x { 2, 3 }, 1, 0, 1, { value = 1 } },
      { x { 2, 4 }, -1, -1, 2 },
      { x { 2, 4 }, 2, -4, 1 },
      { x { 4 }, 1, -1, -2 },
      { x { 0, 2 }, 1, 1, 1 },
      { x { 2 }, 1, 1, 0, { value = -INF }, dtypes = "float", derivatives = 0 },
      { x { 2, 4 }, 2, 3, 2, { mode = "reflect" } },
      { x { 4, 2 }, 1, -2, 3, { mode = "reflect" } },
      { x { 2, 3 }, 2, 4, -1, { mode = "replicate" } },
      { x { 3, 2 }, 1, 3, 1, { mode = "circular" } },
      { x { 4 }, 1, -1, 2, { mode = "circular" } },
    },
    large = {
      { x { 129, 1001 }, 2, 3, 4, dtypes = "float32" },
      { x { 5, 33, 64 }, 2, 7, 32, { mode = "reflect" }, dtypes = "float32 bfloat16" },
      { x { 129, 101 }, 2, 70, 1, { mode = "replicate" }, dtypes = "float32" },
    },
    reference = function(a, dim, before, after, options)
      local size, value = a:size(dim) + before + after, options and options.value or 0
      local n, mode = a:size(dim), options and options.mode
      local first, last = 1 - math.min(before, 0), n + math.min(after, 0)
      return remap(a, dim, size, function(i)
        i = i - before
        if mode == "reflect" then return i < 1 and 2 - i or i > n and 2 * n - i or i end
        if mode == "replicate" then return math.max(1, math.min(i, n)) end
        return mode == "circular" and (i - first) % (last - first + 1) + first or i
      end, value)
    end,
  },
  tril = triangle(function(above, diagonal) return above <= diagonal end),
  triu = triangle(function(above, diagonal) return above >= diagonal end),
}
