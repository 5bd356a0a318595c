-- Reading and writing the elements that ids or a mask pick.
local check = require "neap.base.check"
local common = require "neap.onnx.operators.common"
local neap = require "neap.ops"

local op, dim_of, ids_of, join = common.op, common.dim, common.ids, common.join

op("Gather", 1, "x indices:value", { axis = 0 }, function(a, x, ids)
  local dim, shape = dim_of(a.axis, x.ndim), x.shape
  local size = shape[dim]
  if type(ids) == "number" then
    if ids < -size or ids >= size then common.fail("there is no index %.0f among %d", ids, size) end
    return x:select(dim, ids % size + 1)
  end
  local picked = x:index_select(dim, ids_of(ids, size):reshape(ids:numel()))
  return picked:reshape(join({ unpack(shape, 1, dim - 1) }, ids.shape, { unpack(shape, dim + 1) }))
end)

op("GatherElements", 11, "x indices", { axis = 0 }, function(a, x, ids)
  local dim = dim_of(a.axis, x.ndim)
  return x:gather(dim, ids_of(ids, x:size(dim)))
end)

---The row that each tuple of ids names, when the dimensions that the tuples cover are made one.
---@param x Tensor
---@param ids Tensor [batch..., ..., K]
---@param batched integer leading dimensions that the two share
---@return Tensor rows of `x`
---@return Tensor positions a vector; 0, which is an error, for a tuple out of range
---@return integer[] rest the shape of a row
local function locate(x, ids, batched)
  local shape, tuples = x.shape, ids.shape
  local used = batched + table.remove(tuples)
  if
    used > #shape
    or batched > #tuples
    or common.product(tuples, 1, batched) ~= common.product(shape, 1, batched)
  then
    common.fail("indices of %s do not fit %s", check.shape_text(ids.shape), check.shape_text(shape))
  end
  local batches = common.product(shape, 1, batched)
  ids = ids:reshape(batches, common.product(tuples, batched + 1), used - batched)
  local position = common.iota(batches, ids):unsqueeze(2):expand(batches, ids:size(2))
  local is_inside = position:ge(0)
  for d = batched + 1, used do
    local id = ids_of(ids:select(3, d - batched), shape[d])
    is_inside = is_inside:logical_and(id:ge(1)):logical_and(id:le(shape[d]))
    position = position * shape[d] + (id - 1)
  end
  local rows = x:reshape(common.product(shape, 1, used), common.product(shape, used + 1))
  return rows, neap.where(is_inside, position + 1, 0):flatten(), { unpack(shape, used + 1) }
end

op("GatherND", 11, "x indices", { batch_dims = 0 }, function(a, x, ids)
  local rows, positions, rest = locate(x, ids, a.batch_dims)
  return rows:index_select(1, positions):reshape(join({ unpack(ids.shape, 1, ids.ndim - 1) }, rest))
end)

local REDUCTION = { "none", "add", "mul", "max", "min" }
local REDUCTIONS = { mul = "prod", max = "amax", min = "amin" }

---@param reduction string
---@param x Tensor
---@param dim integer
---@param ids Tensor
---@param updates Tensor
---@return Tensor
local function scatter(reduction, x, dim, ids, updates)
  if reduction == "none" then return x:scatter(dim, ids, updates) end
  if reduction == "add" then return x:scatter_add(dim, ids, updates) end
  return x:scatter_reduce(dim, ids, updates, REDUCTIONS[reduction])
end

op("ScatterND", 11, "x indices updates", { reduction = REDUCTION }, function(a, x, ids, updates)
  local rows, positions = locate(x, ids, 0)
  updates = updates:reshape(#positions, rows:size(2))
  local write = a.reduction == "add" and neap.index_add or a.reduction == "none" and neap.index_copy
  if write then return write(rows, 1, positions, updates):reshape(x.shape) end
  return scatter(a.reduction, rows, 1, positions:unsqueeze(2):expand(updates.shape), updates):reshape(
    x.shape
  )
end)

local function scatter_elements(a, x, ids, updates)
  local dim = dim_of(a.axis, x.ndim)
  return scatter(a.reduction, x, dim, ids_of(ids, x:size(dim)), updates)
end

for name, since in pairs { Scatter = 9, ScatterElements = 11 } do
  op(name, since, "x indices updates", { axis = 0, reduction = REDUCTION }, scatter_elements)
end

op("NonZero", 9, "x", {}, function(_, x) return x:nonzero():t() - 1 end)

op("Compress", 9, "x condition", { axis = "number?" }, function(a, x, mask)
  x = a.axis and x or x:reshape(x:numel())
  return x:index_select(dim_of(a.axis or 0, x.ndim), mask:nonzero():flatten())
end)

op("OneHot", 9, "indices depth:number values:frozen", { axis = -1 }, function(a, ids, depth, values)
  local dim, classes = dim_of(a.axis, ids.ndim + 1), math.floor(depth)
  local each = common.along(common.iota(classes, ids) + 1, dim, ids.ndim + 1)
  local ones = a.opset < 11 and ids:to "int64" + 1 or ids_of(ids, classes)
  return neap.where(ones:unsqueeze(dim):eq(each), values[2], values[1])
end)

op(
  "ReverseSequence",
  10,
  "x lengths",
  { batch_axis = { 1, 0 }, time_axis = { 0, 1 } },
  function(a, x, lengths)
    local dim = a.time_axis + 1
    local at = common.along(common.iota(x:size(dim), x) + 1, dim, x.ndim)
    lengths = common.along(lengths, a.batch_axis + 1, x.ndim)
    return x:gather(dim, neap.where(at:le(lengths), lengths + 1 - at, at):expand(x.shape))
  end
)
