-- Differences, derivatives and integrals of sampled values.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local need = common.need

---@class neap.differences
local M = {}

---All but the last slice of a dimension, and all but the first.
---@param x Tensor
---@param dim integer
---@return Tensor earlier
---@return Tensor later
local function neighbours(x, dim)
  local size = x:size(dim)
  if size == 0 then return x, x end
  return x:narrow(dim, 1, size - 1), x:narrow(dim, 2, size - 1)
end

---Each element along a dimension (-1) less the one before, `n` times over.
---@type fun(x: Tensor, dim: integer|table?, options: { n: integer?, prepend: Tensor?, append: Tensor? }?): Tensor
M.diff = define(
  "diff",
  "x dim:whole?",
  { n = { "count", 1 }, prepend = { "tensor" }, append = { "tensor" } },
  function(x, dim, options)
    dim = check.position("diff", "dimension", dim or -1, x.ndim)
    if options.n == 0 then return x:clone() end
    if options.prepend then x = core.ops.cat({ options.prepend, x }, dim) end
    if options.append then x = core.ops.cat({ x, options.append }, dim) end
    local y = options.n > 1 and common.wide(x) or x
    for _ = 1, math.min(options.n, x:size(dim)) do
      local earlier, later = neighbours(y, dim)
      y = x.dtype == "bool" and later:ne(earlier) or later - earlier
    end
    return y:to(x.dtype)
  end
)

---The distances between neighbouring places, to broadcast with the differences of `y`.
---@param places Tensor a vector along `dim`, or a place for each value
---@param y Tensor
---@param dim integer
---@return Tensor
local function gaps_of(places, y, dim)
  if places.ndim == 1 then places = common.along(places, dim, y.ndim) end
  local back = dim - y.ndim - 1
  local fits = places.ndim >= -back and places:size(back) == y:size(dim)
  need(
    fits,
    "the places have shape %s; they need one for each slice of dimension %d of %s",
    places,
    dim,
    y
  )
  if dtype.has_gradient(places.dtype) then return common.wide(places):diff(back) end
  return places:to("int64"):diff(back):to(y.dtype)
end

---A result in the half precision of `y`, unless its places made it wider than float32.
---@param result Tensor
---@param y Tensor
---@return Tensor
local function narrowed(result, y) return result.dtype == "float32" and result:to(y.dtype) or result end

---@param y Tensor
---@param dim integer
---@param spacing Tensor|number
---@param order integer at the ends
---@return Tensor
local function derivative(y, dim, spacing, order)
  local size, is_even = y:size(dim), type(spacing) == "number"
  need(size > order, "dimension %d of %s needs at least %d elements", dim, y, order + 1)
  need(
    is_even or check.is_tensor(spacing) and spacing.ndim == 1,
    "each spacing must be a number or a vector"
  )
  local gaps = is_even
      and common.along(common.full(spacing --[[@as number]], y, { size - 1 }), dim, y.ndim)
    or gaps_of(spacing --[[@as Tensor]], y, dim)
  local slopes = y:diff(dim) / gaps
  local left, right = neighbours(slopes, dim)
  local before, after = neighbours(gaps, dim)
  local bends = (right - left) / (before + after)
  local first, last = slopes:narrow(dim, 1, 1), slopes:narrow(dim, -1, 1)
  if order == 2 then
    first = first - (bends * before):narrow(dim, 1, 1)
    last = last + (bends * after):narrow(dim, -1, 1)
  end
  local inner = is_even
      and (y:narrow(dim, 3, size - 2) - y:narrow(dim, 1, size - 2)) / (2 * spacing)
    or left + bends * before
  return core.ops.cat({ first, inner, last }, dim)
end

---An estimate of the derivative along each of these dimensions, or of all.
---@type fun(y: Tensor, dims: Dims|table?, options: { spacing: number|Tensor|(number|Tensor)[]?, edge_order: 1|2? }?): Tensor, Tensor, Tensor
M.gradient = define(
  "gradient",
  "y dims:wholes?",
  { spacing = { "several", 1 }, edge_order = 1 },
  function(y, given, options)
    local order, spacing, results = options.edge_order, options.spacing, {}
    need(order == 1 or order == 2, "edge_order is %.14g; it must be 1 or 2", order)
    need(y.ndim > 0, "a tensor of 0 dimensions has no derivative")
    local dims = common.dimensions(y, given or { unpack({ 1, 2, 3, 4, 5, 6, 7, 8 }, 1, y.ndim) })
    local is_list = type(spacing) == "table"
    need(
      not is_list or #spacing == #dims,
      "spacing must have an entry for each of %d dimensions",
      #dims
    )
    y = common.fractional(y)
    for i, dim in ipairs(dims) do
      results[i] =
        narrowed(derivative(common.wide(y), dim, is_list and spacing[i] or spacing, order), y)
    end
    return unpack(results)
  end
)

---@param name string
---@param total "sum"|"cumsum"
---@return fun(y: Tensor, dim: integer|table?, options: { x: Tensor?, dx: number? }?): Tensor
local function integral(name, total)
  return define(
    name,
    "y dim:whole?",
    { x = { "tensor" }, dx = { "number" } },
    function(y, dim, options)
      need(not (options.x and options.dx), "takes x or dx, not both")
      dim, y = check.position(name, "dimension", dim or -1, y.ndim), common.fractional(y)
      local wide = common.wide(y)
      local earlier, later = neighbours(wide, dim)
      local areas = (earlier + later)
        * (options.x and gaps_of(options.x, wide, dim) or options.dx or 1)
      return narrowed(areas[total](areas, dim - y.ndim - 1) / 2, y)
    end
  )
end

---The integral along a dimension (-1) by the trapezoid rule: whole, and up to each sample.
M.trapezoid = integral("trapezoid", "sum")
M.cumulative_trapezoid = integral("cumulative_trapezoid", "cumsum")

return M
