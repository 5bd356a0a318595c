-- Histograms. Nothing is read on the host, so edges that turn out unusable give counts of NaN.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops, need = core.ops, common.need
local where = ops.where

---@class neap.histograms
local M = {}

---@class HistogramOptions
---@field range number[]? the first and last edge of each dimension in turn
---@field weight Tensor? one for each point
---@field density boolean?

local OPTIONS = { range = { "numbers" }, weight = { "tensor" }, density = false }

---@param values Tensor a vector
---@param bins Tensor|integer the edges, or a number of equal bins
---@param range number[]?
---@return Tensor
local function edges_of(values, bins, range)
  if check.is_tensor(bins) then
    ---@cast bins Tensor
    need(not range, "range is for a number of bins, and these are edges")
    need(
      bins.ndim == 1 and #bins > 1,
      "the edges have shape %s; they must be a vector of 2 or more",
      bins
    )
    return bins:detach():to(values.dtype)
  end
  check.argument("histogram", "the number of bins", "size", bins)
  if range then
    local is_usable = range[1] <= range[2] and range[2] - range[1] < math.huge
    need(is_usable, "the range %s must be finite, with its lower end first", range)
  end
  local ends = (range or #values == 0) and common.tensor(range or { 0, 1 }, values, "float64")
    or values
  local low, high = ends:min():to "float64", ends:max():to "float64"
  local margin = low:eq(high):to "float64" / 2
  local shares = ops.ramp(0, 1, "float64", values.device, bins + 1) / bins
  return (low - margin):lerp(high + margin, shares):to(values.dtype)
end

---@param points Tensor [N, D]
---@param bins (Tensor|integer)[]
---@param options HistogramOptions
---@return Tensor counts
---@return Tensor[] edges
local function count(points, bins, options)
  local range, kind = options.range, points.dtype
  common.need_float("x", common.fractional(points))
  need(
    not range or type(range) == "table" and #range == 2 * #bins,
    "range must hold %d numbers",
    2 * #bins
  )
  points = points:detach():to(dtype.is_float(kind) and dtype.compute(kind) or "float64")
  local edges, shape, slots, is_inside, is_usable = {}, {}, 0, true, true
  for d, given in ipairs(bins) do
    local values = points:select(2, d)
    local edge = edges_of(values, given, range and { range[2 * d - 1], range[2 * d] })
    edges[d], shape[d] = edge, #edge - 1
    slots = (edge:searchsorted(values, { right = true }):clamp(nil, #edge) - 2) + slots * shape[d]
    is_inside = values:ge(edge[1]):logical_and(values:le(edge[-1])):logical_and(is_inside)
    is_usable = edge[{ { 2, -1 } }]:ge(edge[{ { 1, -2 } }]):all():logical_and(is_usable)
  end
  local total, weight = common.product(shape), options.weight
  local counts = common.full(0, points, { total + 1 }, "float64") -- the last is for the points outside
  slots = where(is_inside, slots, total):clamp(0) + 1
  counts = counts:index_add(1, slots, weight and weight:flatten():to "float64" or 1)
  counts = where(is_usable, counts:narrow(1, 1, total), common.NAN):view(shape)
  if options.density then
    counts = counts / counts:sum()
    for d, edge in ipairs(edges) do
      counts = counts / common.along(edge:to("float64"):diff(), d, #edges)
    end
  end
  return counts:to(points.dtype), edges
end

---@param weight Tensor?
---@param shape integer[]
local function check_weight(weight, shape)
  need(
    not weight or common.same_shape(weight.shape, shape),
    "weight has shape %s; it must be %s",
    weight,
    shape
  )
end

---The counts of the elements in each bin, and the edges. `bins` is their number (100), or the edges.
---@type fun(x: Tensor, bins: integer|number[]|Tensor|HistogramOptions?, options: HistogramOptions?): Tensor, Tensor
M.histogram = define("histogram", "x bins:several?", OPTIONS, function(x, bins, options)
  check_weight(options.weight, x.shape)
  if type(bins) == "table" then bins = common.tensor(bins, x, "float64") end
  local counts, edges = count(x:reshape(x:numel(), 1), { bins or 100 }, options)
  return counts, edges[1]
end)

---The same for points [..., D]. The edges come as one more result for each dimension.
---@type fun(x: Tensor, bins: integer|(integer|Tensor)[], options: HistogramOptions?): Tensor, Tensor, Tensor, Tensor
M.histogramdd = define("histogramdd", "x bins:several", OPTIONS, function(x, bins, options)
  local shape, each = x.shape, {}
  local dims = table.remove(shape)
  need(
    #shape > 0 and dims >= 1 and dims <= 8,
    "x has shape %s; it must be [..., D], with D from 1 to 8",
    x
  )
  need(
    type(bins) ~= "table" or #bins == dims,
    "bins must have an entry for each of %d dimensions",
    dims
  )
  check_weight(options.weight, shape)
  for d = 1, dims do
    each[d] = type(bins) == "table" and bins[d] or bins
  end
  local counts, edges = count(x:reshape(common.product(shape), dims), each, options)
  return counts, unpack(edges)
end)

return M
