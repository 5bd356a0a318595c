-- Moving, adding, cutting and broadcasting dimensions.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local shapes = require "neap.ops.shape"

local ops, need = core.ops, common.need

---@class neap.dimensions
local M = {}

---A view with these dimensions in these places, and the others in their order.
---@type fun(x: Tensor, from: Dims, to: Dims): Tensor
M.movedim = define("movedim", "x from:wholes to:wholes", {}, function(x, sources, targets)
  local from, is_moved = common.dimensions(x, sources)
  local to, order, place = common.dimensions(x, targets), {}, 1
  need(#from == #to, "got %d places for %d dimensions", #to, #from)
  if x.ndim == 0 then return x:view {} end
  for i, dim in ipairs(from) do
    order[to[i]] = dim
  end
  for dim = 1, x.ndim do
    while order[place] do
      place = place + 1
    end
    if not is_moved[dim] then order[place] = dim end
  end
  return x:permute(order)
end)

---A view of the windows of `size` that start `step` apart along a dimension. They lie along a new last one.
---@type fun(x: Tensor, dim: integer, size: integer, step: integer): Tensor
M.unfold = define("unfold", "x dim:whole size:count step:size", {}, function(x, dim, size, step)
  dim = common.dimension(x, dim)
  if x.ndim == 0 then return ops.windows(x:view(1), size, step)[1] end
  return ops.windows(x:transpose(dim, -1), size, step):transpose(dim, -2)
end)

---Turns by `count` (1) right angles, from the first of two dimensions (1, 2) toward the second.
---@type fun(x: Tensor, count: integer?, dims: integer[]?): Tensor
M.rot90 = define("rot90", "x count:whole? dims:wholes?", {}, function(x, count, given)
  local dims, turns = common.dimensions(x, given or { 1, 2 }), math.fmod(count or 1, 4) % 4
  need(#dims == 2, "needs 2 dimensions, not %d", #dims)
  if turns % 2 == 0 then return turns == 0 and x:clone() or x:flip(dims) end
  return x:flip(dims[turns == 1 and 2 or 1]):transpose(dims[1], dims[2])
end)

local MOST_PARTS = 7000 -- as for `split`

---Views along a dimension (1): so many of nearly equal size, or a new one at each of these positions.
---@type fun(x: Tensor, cuts: integer|integer[], dim: integer?): Tensor, Tensor, Tensor, Tensor
M.tensor_split = define("tensor_split", "x cuts:wholes dim:whole?", {}, function(x, cuts, dim)
  local size, sizes, done = x:size(dim or 1), {}, 0
  if type(cuts) == "number" then
    need(
      cuts >= 1 and cuts <= MOST_PARTS,
      "cannot make %.14g parts; the limit is %d",
      cuts,
      MOST_PARTS
    )
    for i = 1, cuts do
      sizes[i] = math.floor(size / cuts) + (i <= size % cuts and 1 or 0)
    end
    return x:split(sizes, dim)
  end
  for i, cut in ipairs(cuts) do
    local before = cut > size and size or check.position("tensor_split", "position", cut, size) - 1
    need(before >= done, "the positions %s must not fall", cuts)
    sizes[i], done = before - done, before
  end
  sizes[#cuts + 1] = size - done
  return x:split(sizes, dim)
end)

---@param ndim integer
---@return fun(x: Tensor): Tensor
local function at_least(ndim)
  return define(("atleast_%dd"):format(ndim), "x", {}, function(x)
    local shape = x.shape
    while #shape < ndim do
      table.insert(shape, #shape < 2 and 1 or 3, 1)
    end
    return x:view(shape)
  end)
end

---A vector becomes [1, N] or [1, N, 1], and a matrix [M, N, 1].
M.atleast_1d, M.atleast_2d, M.atleast_3d = at_least(1), at_least(2), at_least(3)

---@alias Stacking fun(tensors: Tensor[]|Tensor, ...: Tensor): Tensor

---@param name string
---@param widen fun(x: Tensor): Tensor
---@param dim integer
---@return Stacking
local function stacking(name, widen, dim)
  return common.listed(name, {}, function(tensors)
    local parts = {}
    for i, x in ipairs(tensors) do
      parts[i] = widen(x)
    end
    return shapes.cat(parts, math.min(dim, parts[1].ndim))
  end)
end

---@type Stacking
M.vstack = stacking("vstack", M.atleast_2d, 1)
---@type Stacking
M.hstack = stacking("hstack", M.atleast_1d, 2)
---@type Stacking
M.dstack = stacking("dstack", M.atleast_3d, 3)
---@type Stacking
M.column_stack = stacking(
  "column_stack",
  function(x) return x.ndim < 2 and x:view(x:numel(), 1) or x end,
  2
)

---The shape that these broadcast to.
---@param ... integer[]
---@return integer[]
function M.broadcast_shapes(...)
  for i = 1, select("#", ...) do
    for _, size in
      ipairs(check.argument("broadcast_shapes", "each shape", "shape", (select(i, ...))))
    do
      check.argument("broadcast_shapes", "each size", "count", size)
    end
  end
  return (common.broadcast { ... })
end
core.name_function(M.broadcast_shapes, "broadcast_shapes")

---Views of the tensors in the shape that they broadcast to.
---@type fun(...: Tensor|Tensor[]): Tensor, Tensor, Tensor, Tensor
M.broadcast_tensors = common.listed("broadcast_tensors", {}, function(tensors)
  local shape, views = {}, {}
  for _, x in ipairs(tensors) do
    shape = common.broadcast { shape, x.shape }
  end
  for i, x in ipairs(tensors) do
    views[i] = x:expand(shape)
  end
  return unpack(views)
end)

---Sums over the dimensions along which `shape` would broadcast to that of `x`.
---@type fun(x: Tensor, shape: integer[]|integer, ...: integer): Tensor
M.sum_to_size = define("sum_to_size", "x shape:shape", {}, function(x, shape)
  local fits, dims = #shape <= x.ndim, {}
  for d, size in ipairs(x.shape) do
    local wanted = shape[d - x.ndim + #shape]
    if wanted ~= size then
      fits, dims[#dims + 1] = fits and (wanted or 1) == 1, d
    end
  end
  need(fits, "shape %s does not broadcast to %s", shape, x)
  return (#dims > 0 and x:sum(dims) or x):view(shape)
end)

return M
