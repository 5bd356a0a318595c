local Array = require "spec.support.array"
local input = require "spec.support.input"

local x = input.values

-- The two dimensions, and where the diagonal starts in each, from 0.
local function placed(ndim, options, dim1, dim2)
  options = options or {}
  local function dim(d) return d < 0 and ndim + d + 1 or d end
  local offset = options.offset or options.diagonal or 0
  local first, second = dim(options.dim1 or dim1), dim(options.dim2 or dim2)
  return first, second, math.max(-offset, 0), math.max(offset, 0)
end

local function without(list, first, second)
  local rest = { unpack(list) }
  table.remove(rest, math.max(first, second))
  table.remove(rest, math.min(first, second))
  return rest
end

-- Takes the last entry off a list, and puts two others in.
local function spread(list, first, second, entry)
  local all, last = { unpack(list, 1, #list - 1) }, list[#list]
  table.insert(all, math.min(first, second), 0)
  table.insert(all, math.max(first, second), 0)
  all[first], all[second] = entry(last)
  return all
end

local function diagonal(a, options, dim1, dim2)
  local first, second, down, right = placed(#a.shape, options, dim1 or 1, dim2 or 2)
  local shape = without(a.shape, first, second)
  shape[#shape + 1] = math.max(math.min(a.shape[first] - down, a.shape[second] - right), 0)
  return Array.build(shape, function(index)
    return a:at(spread(index, first, second, function(i) return i + down, i + right end))
  end)
end

local function scatter(a, source, options, dim1, dim2)
  local first, second, down, right = placed(#a.shape, options, dim1 or 1, dim2 or 2)
  return Array.build(a.shape, function(index, i)
    if index[first] - down ~= index[second] - right then return a[i] end
    local at = without(index, first, second)
    at[#at + 1] = index[first] - down
    return source:at(at)
  end)
end

local function embed(a, options)
  local first, second, down, right = placed(#a.shape + 1, options, -2, -1)
  local shape = spread(
    a.shape,
    first,
    second,
    function(n) return n + down + right, n + down + right end
  )
  return scatter(Array.build(shape, function() return 0 end), a, options, -2, -1)
end

return {
  diagonal = {
    dtypes = "float32 float64 int32 bool",
    samples = {
      { x { 3, 3 } },
      { x { 2, 3, 4 }, { offset = -1, dim1 = -1, dim2 = 2 } },
      { x { 2, 4, 2 }, { offset = 1 } },
      { x { 2, 3 }, { offset = 5 } },
      { x { 0, 3 } },
    },
    reference = diagonal,
  },
  diag_embed = {
    dtypes = "float32 float64 int32 bool",
    samples = {
      { x { 2, 3 } },
      { x { 2, 2 }, { offset = -1, dim1 = 3, dim2 = 1 } },
      { x { 0 }, { offset = 2 } },
    },
    reference = embed,
  },
  diagonal_scatter = {
    dtypes = "float32 float64 int32",
    samples = {
      { x { 2, 4 }, x { 2 }, { offset = 1 } },
      { x { 2, 2, 3 }, x { 2, 2 }, { offset = -1, dim1 = 3, dim2 = 1 } },
      { x { 2, 2 }, x { 0 }, { offset = 3 } },
    },
    reference = scatter,
  },
  diag = {
    dtypes = "float32 float64 int32",
    samples = { { x { 2 }, { diagonal = 1 } }, { x { 3, 2 }, { diagonal = -1 } } },
    reference = function(a, options) return (#a.shape == 1 and embed or diagonal)(a, options) end,
  },
  trace = {
    dtypes = "float32 float64 int64",
    samples = { { x { 3, 3 } }, { x { 2, 3, 2 } }, { x { 0, 0 } } },
    reference = function(a)
      local lines = diagonal(a, nil, -2, -1)
      local count = table.remove(lines.shape)
      return Array.build(lines.shape, function(_, at)
        return Array.total(count, function(i) return lines[(at - 1) * count + i] end)
      end)
    end,
  },
  kron = {
    dtypes = "float32 float64 int32",
    samples = {
      { x { 2, 2 }, x { 2, 3 } },
      { x { 2, 1, 2 }, x { 3 } },
      { x {}, x { 1 } },
      { x { 0, 2 }, x { 2, 2 } },
    },
    reference = function(a, b)
      local shape, inner = Array.broadcast_shape { a.shape, b.shape }, {}
      for d = 1, #shape do
        inner[d] = b.shape[d + #b.shape - #shape] or 1
        shape[d] = (a.shape[d + #a.shape - #shape] or 1) * inner[d]
      end
      return Array.build(shape, function(index)
        local block, within = {}, {}
        for d, i in ipairs(index) do
          block[d], within[d] = math.ceil(i / inner[d]), (i - 1) % inner[d] + 1
        end
        return a:at(block) * b:at(within)
      end)
    end,
  },
  block_diag = {
    dtypes = "float32 float64 int32",
    samples = { { x { 2, 3 }, x {}, x { 0, 1 }, x { 2 } }, { x { 2, 2 } } },
    reference = function(...)
      local rows, width = {}, 0
      for _, block in ipairs { ... } do
        local columns = block.shape[#block.shape] or 1
        for row = 0, (#block.shape == 2 and block.shape[1] or 1) - 1 do
          rows[#rows + 1] = table.move(block, row * columns + 1, (row + 1) * columns, width + 1, {})
        end
        width = width + columns
      end
      return Array.build({ #rows, width }, function(at) return rows[at[1]][at[2]] or 0 end)
    end,
  },
}
