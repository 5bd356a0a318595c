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

---An element that a point blends in.
---@class GridTap
---@field at Tensor|integer its position, from 0
---@field weight Tensor|number
---@field is_inside Tensor|boolean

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
---@param options GridOptions
---@return GridTap[]
local function taps_along(share, size, options)
  local at = options.align_corners and (share + 1) / 2 * (size - 1) or ((share + 1) * size - 1) / 2
  local reach, has_zeros, taps = REACH[options.mode], options.padding_mode == "zeros", {}
  if reach < 2 and not has_zeros then at = folded(at, size, options) end
  local start = reach == 0 and at:detach():round() or at:detach():floor()
  for k = math.min(1 - reach, 0), reach do
    local place, distance = start + k, k > 0 and start + k - at or at - (start + k)
    local cubic = (k == 0 or k == 1) and resample.cubic_near or resample.cubic_far
    taps[#taps + 1] = {
      at = folded(place, size, options):to "int64",
      weight = reach == 2 and cubic(distance) or reach == 1 and 1 - distance or 1,
      is_inside = (reach < 2 or has_zeros) and place:ge(0):logical_and(place:lt(size)) or true,
    }
  end
  return taps
end

---Every way to take one tap of each side, with its position among the pixels of all the samples.
---@param points Tensor [N, P, sides]
---@param shape integer[] of the images
---@param options GridOptions
---@return GridTap[]
local function corners_of(points, shape, options)
  local samples = ops.ramp(0, 1, "int64", points.device, #points, 1)
  local corners, shares = { { at = samples, weight = 1, is_inside = true } }, points:unbind(3)
  for d = 3, #shape do
    local finer = {}
    for _, tap in ipairs(taps_along(shares[#shape + 1 - d], shape[d], options)) do
      for _, corner in ipairs(corners) do
        finer[#finer + 1] = {
          at = corner.at * shape[d] + tap.at,
          weight = corner.weight * tap.weight,
          is_inside = corner.is_inside == true and tap.is_inside
            or ops.logical_and(corner.is_inside, tap.is_inside),
        }
      end
    end
    corners = finer
  end
  return corners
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
    -- Channels go last, so that a tap reads one row. The row after the pixels is the zeros outside.
    local rows = common.wide(x):movedim(2, -1):reshape(pixels, shape[2]):pad(1, 0, 1)
    local sum ---@type Tensor
    local points =
      grid:to(dtype.compute(x.dtype == "float64" and x.dtype or grid.dtype)):flatten(2, -2)
    for _, corner in ipairs(corners_of(points, shape, options)) do
      local values = rows[(corner.is_inside == true and corner.at or where(
        corner.is_inside,
        corner.at,
        pixels
      )) + 1]
      local weight = corner.weight --[[@as Tensor]]
      if options.mode ~= "nearest" then values = values * weight:unsqueeze(3) end
      sum = sum and sum + values or values
    end
    return sum
      :to(x.dtype)
      :transpose(2, 3)
      :clone()
      :view(#x, shape[2], unpack(grid.shape, 2, sides + 1))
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
