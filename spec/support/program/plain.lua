-- Tensors in plain Lua, with the methods that random programs use. A tensor is an Array of cells,
-- and a view lists the same cells. Each cell holds a scalar, which knows its slope against each of
-- the scalars that it came from.
local Array = require "spec.support.array"
local dtypes = require "spec.support.dtypes"

local plain, Tensor = {}, {}
Tensor.__index = Tensor

local BITS = { float32 = 24, bfloat16 = 8, float16 = 11 }
local RANK = { bool = 1, uint8 = 2, int16 = 3, int32 = 4, int64 = 5 }
RANK.bfloat16, RANK.float16, RANK.float32, RANK.float64 = 6, 6, 7, 8

local function round(dtype, value)
  if dtype == "bool" then return value ~= 0 and 1 or 0 end
  if not dtypes.is_float(dtype) then return dtypes.wrap(dtype, (math.modf(value))) end
  if not BITS[dtype] then return value end
  local fraction, power = math.frexp(value)
  local shifter = 1.5 * 2 ^ 52 -- adding it rounds to the even whole number
  return math.ldexp(math.ldexp(fraction, BITS[dtype]) + shifter - shifter, power - BITS[dtype])
end

local function kind(dtype) return dtypes.is_float(dtype) and 3 or dtype == "bool" and 1 or 2 end

local function promote(a, b)
  if type(b) == "number" then return b % 1 ~= 0 and kind(a.dtype) < 3 and "float32" or a.dtype end
  if (#a.shape == 0) ~= (#b.shape == 0) then
    local lone, other = #a.shape == 0 and a or b, #a.shape == 0 and b or a
    return kind(lone.dtype) > kind(other.dtype) and lone.dtype or other.dtype
  end
  if a.dtype ~= b.dtype and RANK[a.dtype] == RANK[b.dtype] then return "float32" end
  return RANK[a.dtype] > RANK[b.dtype] and a.dtype or b.dtype
end

local function wrap(dtype, cells)
  return setmetatable({ dtype = dtype, shape = cells.shape, cells = cells }, Tensor)
end

-- A new tensor from an Array of scalars, each { value =, source, slope, source, slope... }.
local function new(dtype, scalars)
  return wrap(
    dtype,
    Array.map(function(scalar)
      local value = round(dtype, scalar.value)
      return { dtypes.is_float(dtype) and { value = value, scalar, 1 } or { value = value } }
    end, scalars)
  )
end

local function scalars_of(x)
  if type(x) == "number" then return { value = x } end
  return Array.map(function(cell) return cell[1] end, x.cells)
end

function plain.tensor(array, dtype)
  return new(dtype, Array.map(function(value) return { value = value } end, array))
end

function Tensor:values()
  local values = Array.map(function(cell) return cell[1].value end, self.cells)
  values.dtype = self.dtype
  return values
end

function Tensor:to(dtype) return dtype == self.dtype and self or new(dtype, scalars_of(self)) end

function Tensor:clone() return new(self.dtype, scalars_of(self)) end

function Tensor:detach() return plain.tensor(self:values(), self.dtype) end

function Tensor:copy_(source)
  local all = Array.map(function(_, s) return s end, self.cells, scalars_of(source))
  for i, cell in ipairs(new(self.dtype, all).cells) do
    self.cells[i][1] = cell[1]
  end
  return self
end
Tensor.fill_ = Tensor.copy_

local function tie(a, b) return a > b and 1 or a == b and 0.5 or 0 end

-- Each gives a value, and its slope against each operand.
local FORMULAS = {
  neg = function(a) return -a, -1 end,
  square = function(a) return a * a, 2 * a end,
  abs = function(a) return math.abs(a), 2 * tie(a, 0) - 1 end,
  relu = function(a) return math.max(a, 0), a > 0 and 1 or 0 end,
  floor = function(a) return math.floor(a), 0 end,
  sin = function(a) return math.sin(a), math.cos(a) end,
  tanh = function(a) return math.tanh(a), 1 - math.tanh(a) ^ 2 end,
  sigmoid = function(a) return 1 / (1 + math.exp(-a)), 0.25 / math.cosh(a / 2) ^ 2 end,
  add = function(a, b) return a + b, 1, 1 end,
  sub = function(a, b) return a - b, 1, -1 end,
  mul = function(a, b) return a * b, b, a end,
  maximum = function(a, b) return math.max(a, b), tie(a, b), tie(b, a) end,
}
for name, formula in pairs(FORMULAS) do
  local function compute(a, b)
    local value, by_a, by_b = formula(a.value, b and b.value)
    return { value = value, a, by_a, b, by_b }
  end
  Tensor[name] = function(a, b)
    return new(
      b and promote(a, b) or a.dtype,
      Array.map(compute, scalars_of(a), b and scalars_of(b))
    )
  end
  Tensor[name .. "_"] = function(a, b) return a:copy_(Tensor[name](a, b)) end
end

function Tensor:gt(other)
  local function compare(a, b) return { value = a.value > b.value and 1 or 0 } end
  return new("bool", Array.map(compare, scalars_of(self), scalars_of(other)))
end

function Tensor:where(a, b)
  local function choose(mask, yes, no) return mask.value == 1 and yes or no end
  return new(promote(a, b), Array.map(choose, scalars_of(self), scalars_of(a), scalars_of(b)))
end

function Tensor:masked_fill_(mask, value)
  return self:copy_(mask:where(self:clone():fill_(value), self))
end

-- The sum of weight(i) times the ith scalar.
local function weighted(scalars, weight)
  local sum = { value = 0 }
  for i, scalar in ipairs(scalars) do
    sum.value, sum[2 * i - 1], sum[2 * i] = sum.value + weight(i) * scalar.value, scalar, weight(i)
  end
  return sum
end

local function total(scalars)
  return weighted(scalars, function() return 1 end)
end

local function summed(dtype) return dtypes.is_float(dtype) and dtype or "int64" end

function Tensor:sum(dims, options)
  return new(summed(self.dtype), scalars_of(self):reduce(dims, options and options.keepdim, total))
end

function Tensor:max(dims, options)
  local function largest(line)
    local top, ties = -math.huge, 0
    for _, scalar in ipairs(line) do
      top, ties =
        math.max(top, scalar.value),
        (scalar.value > top and 0 or ties) + (scalar.value >= top and 1 or 0)
    end
    local mean = weighted(line, function(i) return line[i].value == top and 1 / ties or 0 end)
    mean.value = top
    return mean
  end
  return new(self.dtype, scalars_of(self):reduce(dims, options.keepdim, largest))
end

function Tensor:cumsum(dim)
  local function running(line)
    local sums = {}
    for i = 1, #line do
      sums[i] = total { unpack(line, 1, i) }
    end
    return sums
  end
  return new(summed(self.dtype), scalars_of(self):along(dim, running))
end

function Tensor:softmax(dim)
  local function shares(line)
    local sum, out = Array.total(#line, function(i) return math.exp(line[i].value) end), {}
    local function share(i) return math.exp(line[i].value) / sum end
    for i = 1, #line do
      out[i] = weighted(line, function(j) return share(i) * ((i == j and 1 or 0) - share(j)) end)
      out[i].value = share(i)
    end
    return out
  end
  return new(self.dtype, scalars_of(self):along(dim, shares))
end

function Tensor:matmul(other)
  local a, b = self:to "float64", other:to "float64"
  return a:unsqueeze(#a.shape + 1):mul(b):sum(#a.shape):to(self.dtype)
end

-- A view of this shape. `source` turns an index into the one that it shows.
local function view(x, shape, source)
  return wrap(x.dtype, Array.build(shape, function(index) return x.cells:at(source(index)) end))
end

local function swapped(list, a, b)
  list = { unpack(list) }
  list[a], list[b] = list[b], list[a]
  return list
end

function Tensor:transpose(a, b)
  return view(self, swapped(self.shape, a, b), function(index) return swapped(index, a, b) end)
end

function Tensor:expand(shape)
  return view(self, shape, function(index) return index end)
end

function Tensor:view(shape) return wrap(self.dtype, Array.new(shape, self.cells)) end

function Tensor:reshape(shape) return self:clone():view(shape) end

function Tensor:unsqueeze(dim)
  local shape = { unpack(self.shape) }
  table.insert(shape, dim, 1)
  return self:view(shape)
end

local function pick(x, dim, places)
  local shape = { unpack(x.shape) }
  shape[dim] = #places
  return view(x, shape, function(index)
    index[dim] = places[index[dim]]
    return index
  end)
end

-- x[ranges], for a list of {} and { first, last, step }.
function plain.slice(x, ranges)
  for dim, range in ipairs(ranges) do
    local places = {}
    for place = range[1] or 1, range[2] or x.shape[dim], range[3] or 1 do
      places[#places + 1] = place
    end
    x = pick(x, dim, places)
  end
  return x
end

function Tensor:narrow(dim, first, count)
  local places = {}
  for i = 1, count do
    places[i] = first + i - 1
  end
  return pick(self, dim, places)
end

function Tensor:select(dim, place)
  local shape = { unpack(self.shape) }
  table.remove(shape, dim)
  return pick(self, dim, { place }):view(shape)
end

function Tensor:index_select(dim, ids) return pick(self, dim, ids):clone() end

function Tensor:index_copy_(dim, ids, source)
  pick(self, dim, ids):copy_(source)
  return self
end

function Tensor:index_add_(dim, ids, source)
  local sums = self:to("float64"):clone()
  for i, id in ipairs(ids) do
    sums:select(dim, id):add_(source:select(dim, i))
  end
  return self:copy_(sums)
end

function plain.cat(list, dim)
  local a, b = scalars_of(list[1]), scalars_of(list[2])
  local shape = { unpack(a.shape) }
  shape[dim] = a.shape[dim] + b.shape[dim]
  local function element(index)
    if index[dim] <= a.shape[dim] then return a:at(index) end
    index[dim] = index[dim] - a.shape[dim]
    return b:at(index)
  end
  return new(list[1].dtype, Array.build(shape, element))
end

-- Adds to the `grad` of each leaf that this single element depends on.
function Tensor:backward(leaves)
  local order, slopes = {}, {}
  local function visit(scalar)
    if slopes[scalar] then return end
    slopes[scalar] = 0
    for i = 1, table.maxn(scalar), 2 do
      visit(scalar[i])
    end
    order[#order + 1] = scalar
  end
  visit(self.cells[1][1])
  slopes[order[#order]] = 1
  for at = #order, 1, -1 do
    local scalar = order[at]
    for i = 1, table.maxn(scalar), 2 do
      slopes[scalar[i]] = slopes[scalar[i]] + slopes[scalar] * scalar[i + 1]
    end
  end
  for _, leaf in ipairs(leaves) do
    local grad = Array.map(function(s) return slopes[s] or 0 end, scalars_of(leaf))
    leaf.grad = plain.tensor(grad, "float64"):add(leaf.grad or 0)
  end
end

return plain
