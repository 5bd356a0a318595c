-- Reading images at any points. A point is (x, y, z), with -1 and 1 at the two ends of each side.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local resample = require "neap.ops.resample"
local shapes = require "neap.ops.shape"

local ops, need = core.ops, common.need
local where = ops.where

---@class neap.grid_sample
local M = {}

---@class GridOptions
---@field mode "bilinear"|"nearest"|"bicubic"?
---@field padding_mode "zeros"|"border"|"reflection"?
---@field align_corners boolean? the ends are the centres of the outer pixels, and not their edges

---An element that a point blends in, along one side.
---@class GridTap
---@field at Tensor its offset among the pixels, or `OUTSIDE`; in float64, whose kernels are faster than int64's
---@field weight Tensor?

local OUTSIDE, FEW_CHANNELS = -math.huge, 12
local REACH = { nearest = 0, bilinear = 1, bicubic = 2 }

---Brings places within a side. There is no gradient at its ends.
---@param at Tensor from 0
---@param size integer
---@param options GridOptions
---@return Tensor
local function folded(at, size, options)
  if options.padding_mode == "reflection" and size > 1 then
    local low = options.align_corners and 0 or -0.5
    local span = size - 1 - 2 * low
    at = low + span - ((at - low) % (2 * span) - span):abs()
  end
  return where(at:le(0), 0, where(at:ge(size - 1), size - 1, at))
end

---@param share Tensor from -1 to 1
---@param size integer
---@param stride integer of the side
---@param options GridOptions
---@return GridTap[]
local function taps_along(share, size, stride, options)
  local at = options.align_corners and (share + 1) / 2 * (size - 1) or ((share + 1) * size - 1) / 2
  local reach, has_zeros, taps = REACH[options.mode], options.padding_mode == "zeros", {}
  if reach < 2 and not has_zeros then at = folded(at, size, options) end
  local start = reach == 0 and at:detach():round() or at:detach():floor()
  local past = at - start -- `start + k` would round, far outside
  for k = math.min(1 - reach, 0), reach do
    local mark, place = core.mark(), start + k
    local distance = k > 0 and k - past or past - k
    local cubic = (k == 0 or k == 1) and resample.cubic_near or resample.cubic_far
    local weight = reach == 2 and cubic(distance) or reach == 1 and 1 - distance or nil
    if reach == 2 and not has_zeros then place = folded(place, size, options) end
    local is_inside = place:clamp(0, size - 1):eq(place)
    local position = where(is_inside, place:to "float64" * stride, OUTSIDE)
    position, weight = core.keep(mark, position, weight)
    taps[#taps + 1] = { at = position, weight = weight }
  end
  return taps
end

---Blends along the first side what is blended along the rest, so that few tensors live at once.
---@param pixels Tensor a matrix of all their channels, in which the first is the zeros outside
---@param dim integer along which that has its pixels
---@param at Tensor the pixels that the sides so far lead to
---@param taps GridTap[]? of the first side
---@param ... GridTap[]
---@return Tensor matrix with the points along `dim`
local function blended(pixels, dim, at, taps, ...)
  if not taps then return pixels:index_select(dim, at:clamp(1):to "int64":flatten()) end
  local sum ---@type Tensor
  local mark = core.mark()
  for _, tap in ipairs(taps) do
    local values = blended(pixels, dim, at + tap.at, ...)
    if tap.weight then values = values * tap.weight:flatten():unsqueeze(3 - dim) end
    sum = core.keep(mark, sum and sum + values or values)
  end
  return sum
end

---The values of x [N, C, sides...] at the points of a grid [N, any sides..., point].
---@type fun(x: Tensor, grid: Tensor, options: GridOptions?): Tensor
M.grid_sample = define(
  "grid_sample",
  "x grid",
  { mode = "bilinear", padding_mode = "zeros", align_corners = false },
  function(x, grid, options)
    common.need_float("x", x)
    common.need_float("grid", grid)
    common.need_choice("mode", options.mode, "bilinear, nearest, bicubic")
    common.need_choice("padding_mode", options.padding_mode, "zeros, border, reflection")
    local shape, sides = x.shape, x.ndim - 2
    local fits = sides >= 1
      and sides <= 3
      and grid.ndim == x.ndim
      and #grid == #x
      and grid:size(-1) == sides
    need(
      fits,
      "x has shape %s and grid has %s; they must be like [N, C, H, W] and [N, H', W', 2]",
      x,
      grid
    )
    local pixels = #x * common.product(shape, 3)
    need(pixels > 0 or #x == 0, "x has shape %s, and so no pixels", x)
    -- With many channels a tap reads them as one row. With few, such short rows would be slow.
    local dim, planes = shape[2] > FEW_CHANNELS and 1 or 2, common.wide(x):flatten(3)
    local source = dim == 1 and planes:movedim(2, 3):flatten(1, 2)
      or planes:movedim(2, 1):flatten(2)
    local points =
      grid:to(dtype.compute(x.dtype == "float64" and x.dtype or grid.dtype)):flatten(2, -2)
    local taps = {}
    for side, share in ipairs(points:unbind(3)) do
      local d = #shape + 1 - side
      taps[d - 2] = taps_along(share, shape[d], common.product(shape, d + 1), options)
    end
    local firsts = ops.ramp(2, common.product(shape, 3), "float64", x.device, #x, 1)
    local values = blended(source:pad(dim, 1, 0), dim, firsts, unpack(taps)):to(x.dtype)
    values = values:unflatten(dim, #x, points:size(2)):movedim(dim == 1 and 3 or 1, 2)
    return values:contiguous():view(#x, shape[2], unpack(grid.shape, 2, sides + 1))
  end
)

---The grid that takes each pixel of images of this shape to theta · (x, y, 1).
---@type fun(theta: Tensor, shape: integer[], options: { align_corners: boolean? }?): Tensor
M.affine_grid = define(
  "affine_grid",
  "theta shape:shape",
  { align_corners = false },
  function(theta, shape, options)
    common.need_float("theta", theta)
    local sizes, wide = { unpack(shape, 3) }, common.wide(theta)
    local sides = #sizes
    local fits = sides > 0 and common.same_shape(theta.shape, { shape[1], sides, sides + 1 })
    need(
      fits,
      "theta has shape %s; for images of %s it must be [N, %d, %d]",
      theta,
      shape,
      sides,
      sides + 1
    )
    -- A sum of columns and not a matrix product, which autocast would round too coarsely for positions.
    local columns = shapes.unbind(
      wide:view(
        common.join({ #theta }, { unpack({ 1, 1, 1, 1, 1, 1 }, 1, sides) }, { sides, sides + 1 })
      ),
      -1
    )
    local grid = columns[sides + 1]
    for side, size in ipairs(sizes) do
      local at = ops.ramp(1 - size, 2, wide.dtype, theta.device, size)
      at = at / (options.align_corners and math.max(size - 1, 1) or size)
      grid = grid + columns[sides + 1 - side] * common.along(at, side, sides + 1)
    end
    return grid:to(theta.dtype)
  end
)

return M
