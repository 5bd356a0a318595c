local Array = require "spec.support.array"
local input = require "spec.support.input"

local x = input.values

-- These ops only move elements, so few dtypes tell anything new.
local SIZES = "float64 float32 bfloat16 int64 bool"

local function entry(reference, samples, large)
  return { dtypes = SIZES, reference = reference, samples = samples, large = large }
end

local function listed(first, ...) return type(first) == "table" and first or { first, ... } end

local function product(sizes)
  local count = 1
  for _, size in ipairs(sizes) do
    count = count * size
  end
  return count
end

local function reshape(a, ...)
  local shape = { unpack(listed(...)) }
  for d, size in ipairs(shape) do
    if size == -1 then shape[d] = #a / -product(shape) end
  end
  return Array.new(shape, a)
end

-- `a` with its dimensions from `first` to `last` replaced by these sizes.
local function regroup(a, first, last, sizes)
  local shape = { unpack(a.shape, 1, first - 1) }
  for _, list in ipairs { sizes, { unpack(a.shape, last + 1) } } do
    for _, size in ipairs(list) do
      table.insert(shape, size)
    end
  end
  return reshape(a, shape)
end

local function permute(a, ...)
  local dims, shape = listed(...), {}
  for d, from in ipairs(dims) do
    shape[d] = a:size(from)
  end
  return Array.build(shape, function(index)
    local source = {}
    for d, from in ipairs(dims) do
      source[a:dim(from)] = index[d]
    end
    return a:at(source)
  end)
end

local function transpose(a, first, second)
  local dims = {}
  for d = 1, #a.shape do
    dims[d] = d == a:dim(first) and second or d == a:dim(second) and first or d
  end
  return permute(a, dims)
end

local function narrow(a, dim, first, count, step)
  if first < 0 then first = a:size(dim) + first + 1 end
  return a:along(dim, function(line)
    local part = {}
    for i = 1, count do
      part[i] = line[first + (i - 1) * (step or 1)]
    end
    return part
  end, count)
end

local function select_at(a, dim, position)
  return regroup(narrow(a, dim, position, 1), a:dim(dim), a:dim(dim), {})
end

local function unsqueeze(a, dim)
  dim = dim < 0 and #a.shape + dim + 2 or dim
  return regroup(a, dim, dim - 1, { 1 })
end

local function squeeze(a, dim)
  local shape = {}
  for d, size in ipairs(a.shape) do
    if size > 1 or (dim and d ~= a:dim(dim)) then table.insert(shape, size) end
  end
  return Array.new(shape, a)
end

local function expand(a, ...)
  local shape = { unpack(listed(...)) }
  for d, size in ipairs(shape) do
    if size == -1 then shape[d] = a:size(d - #shape - 1) end
  end
  return Array.build(shape, function(index) return a:at(index) end)
end

local function cat(parts, dim)
  dim = parts[1]:dim(dim or 1)
  local shape = { unpack(parts[1].shape) }
  shape[dim] = Array.total(#parts, function(i) return parts[i].shape[dim] end)
  return Array.build(shape, function(index)
    for _, part in ipairs(parts) do
      if index[dim] <= part.shape[dim] then return part:at(index) end
      index[dim] = index[dim] - part.shape[dim]
    end
  end)
end

local function stack(parts, dim)
  local slices = {}
  for i, part in ipairs(parts) do
    slices[i] = unsqueeze(part, dim or 1)
  end
  return cat(slices, dim)
end

local function split(a, sizes, dim)
  local parts, first, total = {}, 1, a:size(dim or 1)
  while first <= total do
    local size = type(sizes) == "table" and sizes[#parts + 1] or math.min(sizes, total - first + 1)
    parts[#parts + 1], first = narrow(a, dim or 1, first, size), first + size
  end
  return parts
end

local function unbind(a, dim)
  local slices = {}
  for i = 1, a:size(dim or 1) do
    slices[i] = select_at(a, dim or 1, i)
  end
  return slices
end

local function index(a, key)
  key = listed(key)
  for d = #key, 1, -1 do
    if type(key[d]) == "number" then
      a = select_at(a, d, key[d])
    elseif #key[d] > 0 then
      local first, last, step = unpack(key[d])
      first, last = first % (a.shape[d] + 1), last % (a.shape[d] + 1)
      a = narrow(a, d, first, math.floor((last - first) / (step or 1)) + 1, step)
    end
  end
  return a
end

local function assign(a, key, value)
  local places, result =
    index(Array.build(a.shape, function(_, i) return i end), key), { unpack(a) }
  local values = Array.map(function(_, v) return v end, places, value)
  for i, place in ipairs(places) do
    result[place] = values[i]
  end
  return Array.new(a.shape, result)
end

local function many(count, shape)
  local parts = {}
  for i = 1, count do
    parts[i] = x(shape)
  end
  return parts
end

local function with(base, extra)
  for key, value in pairs(extra) do
    base[key] = value
  end
  return base
end

return {
  view = with(
    entry(reshape, { { x { 2, 6 }, { 3, -1 } }, { x { 2, 6 }, 2, 2, 3 }, { x { 1 }, {} } }),
    { layouts = { "contiguous", "shifted" } }
  ),
  reshape = entry(
    reshape,
    { { x { 2, 6 }, { 3, -1 } }, { x { 2, 3, 2 }, 4, 3 }, { x { 0, 2 }, 2, 0 } },
    { { x { 3, 65, 33 }, -1, layouts = { "transposed", "heads" } } }
  ),
  expand = entry(
    expand,
    { { x { 3, 1 }, { 2, -1, 4 } }, { x {}, 2, 2 } },
    { { x { 33, 1, 65 }, { 3, 33, 17, 65 } } }
  ),
  permute = entry(permute, { { x { 2, 3, 4 }, { 3, 1, 2 } }, { x { 2, 3, 2 }, -2, -1, 1 } }),
  transpose = entry(transpose, { { x { 2, 3, 4 }, 1, -1 }, { x { 2, 3 }, 2, 2 } }),
  t = entry(function(a) return transpose(a, 1, -1) end, { { x { 2, 3 } }, { x { 3 } } }),
  select = entry(select_at, { { x { 2, 3, 2 }, 2, 3 }, { x { 4 }, -1, -2 } }),
  narrow = entry(
    narrow,
    { { x { 2, 5 }, 2, 2, 3 }, { x { 4, 2 }, 1, -2, 2 }, { x { 4 }, 1, 2, 0 } },
    { { x { 65, 1001 }, 2, 2, 768 } }
  ),
  squeeze = entry(squeeze, { { x { 1, 3, 1 } }, { x { 1, 3, 1 }, -1 }, { x { 1, 3 }, 2 } }),
  unsqueeze = entry(unsqueeze, { { x { 2, 3 }, 2 }, { x { 2, 3 }, -1 }, { x {}, 1 } }),
  flatten = entry(
    function(a, first, last) return regroup(a, a:dim(first or 1), a:dim(last or -1), { -1 }) end,
    { { x { 2, 3, 2 } }, { x { 2, 3, 2 }, 2 }, { x { 2, 3, 2 }, 1, -2 } }
  ),
  unflatten = entry(
    function(a, dim, ...) return regroup(a, a:dim(dim), a:dim(dim), listed(...)) end,
    { { x { 2, 6 }, 2, { 2, 3 } }, { x { 6, 2 }, -2, -1, 2 } }
  ),
  cat = entry(cat, {
    { { x { 2, 3 }, x { 1, 3 }, x { 0, 3 } } },
    { { x { 2, 1, 2 }, x { 2, 3, 2 } }, -2 },
    { many(70, { 1 }), dtypes = "float32" },
  }, {
    { { x { 65, 768 }, x { 65, 256 }, x { 65, 256 } }, 2 },
    { { x { 3, 33, 7 }, x { 3, 100, 7 } }, 2 },
    { { x { 1001 }, x { 4099 } } },
  }),
  stack = entry(
    stack,
    { { many(3, { 2 }) }, { many(2, { 2, 3 }), -1 } },
    { { many(3, { 65, 33 }), 2 } }
  ),
  split = entry(
    split,
    { { x { 5, 2 }, { 1, 4 } }, { x { 2, 5 }, 2, -1 }, { x { 70 }, 1, dtypes = "float32" } },
    { { x { 33, 768 }, { 512, 128, 128 }, 2 } }
  ),
  chunk = entry(
    function(a, count, dim) return split(a, math.ceil(a:size(dim or 1) / count), dim) end,
    { { x { 4, 2 }, 2 }, { x { 2, 5 }, 3, 2 }, { x { 2 }, 3 } }
  ),
  unbind = entry(unbind, { { x { 3, 2 } }, { x { 2, 3, 2 }, -2 } }),

  ["x[range]"] = with(
    entry(index, {
      { x { 3, 2 }, 2 },
      { x { 3 }, -1 },
      { x { 2, 3, 4 }, { {}, 2, { 2, -1 } } },
      { x { 7, 2 }, { { 1, 7, 3 } } },
      { x { 3, 2 }, { { 1, 0 } } },
    }),
    { call = function(a, key) return a[key] end }
  ),
  ["x[range] = value"] = with(
    entry(assign, {
      { x { 3, 2 }, 2, 1 },
      { x { 3, 4 }, { { 2, 3 }, { 1, 4, 2 } }, x { 2, 2 } },
      { x { 3, 4 }, { {}, { 2, 3 } }, x { 2 } },
    }, { { x { 65, 1001 }, { { 2, 64 }, { 2, 769 } }, x { 768 } } }),
    {
      call = function(a, key, value)
        a = a:clone()
        a[key] = value
        return a
      end,
    }
  ),
}
