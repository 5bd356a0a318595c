-- More ways to read and write at ids, in terms of gathers and scatters.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local shapes = require "neap.ops.shape"

local ops, need = core.ops, common.need

---@class neap.indexing
local M = {}

---The elements at these positions of the flattened tensor.
---@type fun(x: Tensor, ids: Ids): Tensor
M.take = define(
  "take",
  "x ids:ids",
  {},
  function(x, ids) return x:flatten()[common.ids("ids", ids, x)] end
)

---Like `gather`, but the other dimensions broadcast. With no dimension, both are flattened.
---@type fun(x: Tensor, ids: Ids, dim: integer?): Tensor
M.take_along_dim = define("take_along_dim", "x ids:ids dim:whole?", {}, function(x, ids, dim)
  ids = common.ids("ids", ids, x)
  if not dim then return x:flatten()[ids:flatten()] end
  need(x.ndim == ids.ndim, "ids has shape %s and x has %s; they need as many dimensions", ids, x)
  dim = check.position("take_along_dim", "dimension", dim, x.ndim)
  local lines, picks = x.shape, ids.shape
  lines[dim], picks[dim] = 1, 1
  local shape = common.broadcast { lines, picks }
  shape[dim] = -1
  return x:expand(shape):gather(dim, ids:expand(shape))
end)

---Writes or adds rows.
---@param rows Tensor
---@param ids Tensor
---@param source Tensor|number|boolean
---@param accumulate boolean
---@return Tensor
local function written(rows, ids, source, accumulate)
  return (accumulate and rows.index_add or rows.index_copy)(rows, 1, ids:flatten(), source)
end

---Writes the elements of `source` at these positions of the flattened tensor.
---@type fun(x: Tensor, ids: Ids, source: Tensor|number, options: { accumulate: boolean? }?): Tensor
M.put, M.put_ = common.with_in_place(
  "put",
  "x ids:ids source:value",
  { accumulate = false },
  function(x, ids, source, options)
    source = check.is_tensor(source) and source:flatten() or source
    return written(x:flatten(), common.ids("ids", ids, x), source, options.accumulate):view(x.shape)
  end
)

---Writes at the places that a tensor of ids for each of the first dimensions gives. These broadcast.
---@type fun(x: Tensor, ids: Ids[], source: Tensor|number, options: { accumulate: boolean? }?): Tensor
M.index_put, M.index_put_ = common.with_in_place(
  "index_put",
  "x ids:table source:value",
  { accumulate = false },
  function(x, ids, source, options)
    local shape, rows = x.shape, common.full(1, x, {}, "int64")
    need(#ids >= 1 and #ids <= #shape, "got %d lists of ids for shape %s", #ids, x)
    for d = 1, #ids do
      local along =
        common.ids("ids", check.argument("index_put", "each entry of ids", "ids", ids[d]), x)
      rows = common.checked(along, shape[d]) + (rows - 1) * shape[d]
    end
    local rest = { unpack(shape, #ids + 1) }
    local width = common.product(rest)
    if check.is_tensor(source) then
      source = source:expand(common.join(rows.shape, rest)):reshape(rows:numel(), width)
    end
    return written(
      x:reshape(common.product(shape, 1, #ids), width),
      rows,
      source,
      options.accumulate
    ):view(shape)
  end
)

---Fills the slices of a dimension at a vector of ids.
---@type fun(x: Tensor, dim: integer, ids: Ids, value: Tensor|number|boolean): Tensor
M.index_fill, M.index_fill_ = common.with_in_place(
  "index_fill",
  "x dim:whole ids:ids value:value",
  {},
  function(x, dim, ids, value)
    need(
      not check.is_tensor(value) or value.ndim == 0,
      "value has shape %s; it must be one number",
      value
    )
    local lines = common.as_lines(x)
    dim = common.dimension(x, dim)
    local is_filled = common.full(false, x, { lines:size(dim) }, "bool"):index_copy(1, ids, true)
    return lines:masked_fill(common.along(is_filled, dim, lines.ndim), value):view(x.shape)
  end
)

---Puts the first elements of `source`, in turn, where the mask is true.
---@type fun(x: Tensor, mask: Tensor, source: Tensor): Tensor
M.masked_scatter, M.masked_scatter_ = common.with_in_place(
  "masked_scatter",
  "x mask source",
  {},
  function(x, mask, source)
    need(mask.dtype == "bool", "the mask is %s; it must be bool", mask.dtype)
    need(
      source.dtype == x.dtype,
      "source is %s; it must be %s, like the tensor",
      source.dtype,
      x.dtype
    )
    mask = mask:expand(common.broadcast { x.shape, mask.shape })
    local ids = mask:flatten():cumsum(1):view(mask.shape)
    -- An empty source gets an element that only the places outside the mask can name.
    if source:numel() == 0 then
      source, ids = source:flatten():pad(1, 0, 1), ids + 1
    end
    return ops.where(mask, source:flatten()[ids:clamp(1)], x)
  end
)

---A copy with `source` as the slice at one position of a dimension.
---@type fun(x: Tensor, source: Tensor, dim: integer, position: integer): Tensor
M.select_scatter = define(
  "select_scatter",
  "x source dim:whole position:whole",
  {},
  function(x, source, dim, position)
    local slice = source:to(x.dtype):expand(x:select(dim, position).shape):unsqueeze(dim)
    return x:index_copy(dim, common.positions(x:size(dim), x)[position], slice)
  end
)

---A copy with `source` in a range of a dimension, which is given as in brackets.
---@type fun(x: Tensor, source: Tensor, dim: integer, range: integer[]): Tensor
M.slice_scatter = define(
  "slice_scatter",
  "x source dim:whole range:table",
  {},
  function(x, source, dim, range)
    local ids, shape = common.positions(x:size(dim), x)[{ range }], x.shape
    shape[common.dimension(x, dim)] = #ids
    return x:index_copy(dim, ids, source:to(x.dtype):expand(shape))
  end
)

---@param flat Tensor positions in row-major order
---@param shape integer[]
---@return Tensor[] positions along each dimension; the first is not bounded
local function unravelled(flat, shape)
  local rest, along = flat - 1, {}
  for d = #shape, 2, -1 do
    local size = math.max(shape[d], 1)
    along[d], rest = rest % size + 1, rest:floor_divide(size)
  end
  along[1] = rest + 1
  return along
end

---The position along each dimension of `shape` of these positions in row-major order.
---@type fun(ids: Tensor, shape: integer[]|integer, ...: integer): Tensor, Tensor, Tensor, Tensor
M.unravel_index = define("unravel_index", "ids shape:shape", {}, function(ids, shape)
  need(#shape > 0 and math.min(unpack(shape)) > 0, "shape %s holds no positions", shape)
  local along = unravelled(common.ids("ids", ids, ids), shape)
  along[1] = common.checked(along[1], shape[1])
  return unpack(along)
end)

---The first `count` rows of `nonzero`, then rows of `fill_value`. It reads nothing on the host.
---@type fun(x: Tensor, count: integer, options: { fill_value: integer? }?): Tensor
M.nonzero_static = define(
  "nonzero_static",
  "x count:count",
  { fill_value = { "whole", -1 } },
  function(x, count, options)
    if x.ndim == 0 or x:numel() == 0 then
      return common.full(options.fill_value, x, { count, x.ndim }, "int64")
    end
    local flat = x:ne(0):flatten():cumsum(1):searchsorted(common.positions(count, x))
    local rows = shapes.stack(unravelled(flat, x.shape), 2)
    return rows:masked_fill(flat:gt(x:numel()):unsqueeze(2), options.fill_value)
  end
)

return M
