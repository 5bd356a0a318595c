-- Arrays in plain Lua, on which references are written. An array is a list of numbers in row-major
-- order with a `shape`; true and false are 1 and 0. An index is a list of positions.
local Array = {}
Array.__index = Array

local function count_of(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

local function as_number(value) return value == true and 1 or value or 0 end

function Array.is_array(value) return getmetatable(value) == Array end

function Array.new(shape, values)
  local array = setmetatable({ shape = { unpack(shape) } }, Array)
  for i = 1, count_of(shape) do
    assert(values[i] ~= nil, "the reference left an element out")
    array[i] = as_number(values[i])
  end
  return array
end

-- The array of fn(index, flat position). `fn` may change the index that it is given.
function Array.build(shape, fn)
  local values = {}
  for i = 1, count_of(shape) do
    local index, rest = {}, i - 1
    for d = #shape, 1, -1 do
      index[d], rest = rest % shape[d] + 1, math.floor(rest / shape[d])
    end
    values[i] = fn(index, i)
  end
  return Array.new(shape, values)
end

-- The values of a tensor, with its `dtype`.
function Array.from_tensor(x)
  local values = {}
  local function visit(nested)
    if type(nested) ~= "table" then return table.insert(values, nested) end
    for _, entry in ipairs(nested) do
      visit(entry)
    end
  end
  visit(x:totable())
  local array = Array.new(x.shape, values)
  array.dtype = x.dtype
  return array
end

-- The flat position of an index, which broadcasts: it is read from its end, and sizes of 1 repeat.
function Array:position(index)
  local offset, extra = 0, #index - #self.shape
  for d, size in ipairs(self.shape) do
    offset = offset * size + (size > 1 and index[d + extra] - 1 or 0)
  end
  return offset + 1
end

function Array:at(index) return self[self:position(index)] end

-- A dimension that may count from the end, as one that does not.
function Array:dim(dim) return dim < 0 and #self.shape + dim + 1 or dim end

function Array:size(dim) return self.shape[self:dim(dim)] end

function Array.broadcast_shape(shapes)
  local shape = {}
  for _, other in ipairs(shapes) do
    while #shape < #other do
      table.insert(shape, 1, 1)
    end
    for d, size in ipairs(other) do
      if size ~= 1 then shape[d + #shape - #other] = size end
    end
  end
  return shape
end

-- Applies `fn` to the elements of broadcast arrays. Any other operand is passed as it is.
function Array.map(fn, ...)
  local operands, count, shapes = { ... }, select("#", ...), {}
  for i = 1, count do
    if Array.is_array(operands[i]) then table.insert(shapes, operands[i].shape) end
  end
  return Array.build(Array.broadcast_shape(shapes), function(index)
    local values = {}
    for i = 1, count do
      values[i] = operands[i]
      if Array.is_array(values[i]) then values[i] = values[i]:at(index) end
    end
    return fn(unpack(values, 1, count))
  end)
end

-- Replaces each line along a dimension by the list fn(line), which has `size` entries if given.
function Array:along(dim, fn, size)
  dim = self:dim(dim)
  local shape, lines = { unpack(self.shape) }, {}
  shape[dim] = size or shape[dim]
  return Array.build(shape, function(index)
    local place = index[dim]
    index[dim] = 1
    local first = self:position(index)
    if not lines[first] then
      local line = {}
      for i = 1, self.shape[dim] do
        index[dim] = i
        line[i] = self:at(index)
      end
      lines[first] = fn(line)
    end
    return lines[first][place]
  end)
end

-- Applies `fn` to each list of the elements that differ only in `dims`: one, a list, or nil for all.
function Array:reduce(dims, keepdim, fn)
  local reduced, kept, shape = {}, {}, {}
  for _, dim in ipairs(type(dims) == "number" and { dims } or dims or {}) do
    reduced[self:dim(dim)] = true
  end
  for d, size in ipairs(self.shape) do
    local stays = dims and not reduced[d]
    kept[d] = stays and size or 1
    if stays or keepdim then table.insert(shape, kept[d]) end
  end
  local groups = Array.build(kept, function() return {} end)
  Array.build(self.shape, function(index, i)
    table.insert(groups:at(index), self[i])
    return 0
  end)
  return Array.build(shape, function(_, i) return fn(groups[i]) end)
end

-- The sum of fn(i) for i from 1 to count.
function Array.total(count, fn)
  local sum = 0
  for i = 1, count do
    sum = sum + fn(i)
  end
  return sum
end

return Array
