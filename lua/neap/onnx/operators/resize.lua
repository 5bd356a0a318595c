-- Resizing and sampling. Each axis is resized in turn, as a weighted sum of picked slices.
local common = require "neap.onnx.operators.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local op, fail = common.op, common.fail

---@class neap.OnnxAxis
---@field dim integer
---@field size integer
---@field count integer of samples
---@field scale number
---@field from number the start of the region, as a share of the axis
---@field to number

---Where in the input each sample lies, from 0. `i` holds the samples' numbers, as float64.
---@type table<string, fun(i: Tensor, axis: neap.OnnxAxis): Tensor>
local PLACES = {
  asymmetric = function(i, axis) return i / axis.scale end,
  half_pixel = function(i, axis) return (i + 0.5) / axis.scale - 0.5 end,
  tf_half_pixel_for_nn = function(i, axis) return (i + 0.5) / axis.scale end,
  pytorch_half_pixel = function(i, axis)
    return axis.count > 1 and (i + 0.5) / axis.scale - 0.5 or i * 0
  end,
  half_pixel_symmetric = function(i, axis)
    local shift = (axis.size - axis.count / axis.scale) / 2
    return shift + (i + 0.5) / axis.scale - 0.5
  end,
  align_corners = function(i, axis) return i * (axis.size - 1) / math.max(axis.count - 1, 1) end,
  tf_crop_and_resize = function(i, axis)
    local share = axis.count > 1 and i / (axis.count - 1) or i * 0 + 0.5
    return (share * (axis.to - axis.from) + axis.from) * (axis.size - 1)
  end,
}

---@type table<string, fun(at: Tensor): Tensor>
local NEAREST = {
  floor = neap.floor,
  ceil = neap.ceil,
  round_prefer_floor = function(at) return (at - 0.5):ceil() end,
  round_prefer_ceil = function(at) return (at + 0.5):floor() end,
}

---Keys' cubic.
---@param d Tensor distances
---@param c number
---@return Tensor
local function cubic(d, c)
  local near, far = ((c + 2) * d - (c + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * c
  return neap.where(d:le(1), near, neap.where(d:lt(2), far, 0))
end

---A place that is a multiple of a half but for a scale's rounding to float32 is taken to be that.
---@param at Tensor
---@return Tensor
local function snapped(at)
  local near = (at * 2):round() / 2
  return neap.where((at - near):abs():le(at:abs() * 2 ^ -23 + 1e-9), near, at)
end

---@param a table
---@param x Tensor
---@param axis neap.OnnxAxis
---@param at Tensor
---@return Tensor
local function resample(a, x, axis, at)
  local function pick(places)
    return x:index_select(axis.dim, places:clamp(0, axis.size - 1):to "int64" + 1)
  end
  if a.mode == "nearest" then return pick(NEAREST[a.nearest_mode](snapped(at))) end
  local squeeze = a.antialias == 1 and math.min(axis.scale, 1) or 1
  local reach = math.ceil((a.mode == "linear" and 1 or 2) / squeeze)
  local places = at:floor() + (common.iota(2 * reach, x, "float64") - (reach - 1)):unsqueeze(2)
  local distances = (places - at):abs() * squeeze
  local weights = a.mode == "linear" and (1 - distances):relu() or cubic(distances, a.cubic_coeff_a)
  if a.exclude_outside == 1 then weights = weights * places:ge(0) * places:lt(axis.size) end
  weights = (weights / weights:sum(1)):to(x.dtype)
  local sum
  for k = 1, 2 * reach do
    local term = pick(places[k]) * common.along(weights[k], axis.dim, x.ndim)
    sum = sum and sum + term or term
  end
  return sum
end

---@param value number
---@return number
local function to_float32(value)
  local mantissa, exponent = math.frexp(value)
  return math.ldexp(mantissa + 2 ^ 28 - 2 ^ 28, exponent)
end

---@param a table
---@param x Tensor
---@param roi number[]?
---@param scales number[]?
---@param sizes integer[]?
---@return neap.OnnxAxis[]
local function axes_of(a, x, roi, scales, sizes)
  local dims, axes, shared = common.dims(a.axes, x.ndim), {}, nil
  sizes = sizes and #sizes > 0 and sizes or nil
  if #(sizes or scales or {}) ~= #dims then
    fail("it needs a scale or a size for %d axes", #dims)
  end
  for i, dim in ipairs(sizes and a.keep_aspect_ratio_policy ~= "stretch" and dims or {}) do
    local choose = a.keep_aspect_ratio_policy == "not_larger" and math.min or math.max
    local ratio = assert(sizes)[i] / x:size(dim)
    shared = choose(shared or ratio, ratio)
  end
  for i, dim in ipairs(dims) do
    local size = x:size(dim)
    local axis =
      { dim = dim, size = size, from = roi and roi[i] or 0, to = roi and roi[#dims + i] or 1 }
    axis.scale = shared or sizes and sizes[i] / size or assert(scales)[i]
    local length = to_float32(axis.scale * size)
    axis.count = shared and math.floor(length + 0.5) or sizes and sizes[i] or math.floor(length)
    axes[i] = axis
    -- ONNX's own code spaces these samples by the length before it is rounded, and ONNX Runtime after.
    local mode = a.coordinate_transformation_mode
    if
      not sizes
      and (mode == "align_corners" and length ~= axis.count or mode == "tf_crop_and_resize")
    then
      fail(
        "%s with a scale of %g for %d elements is not supported; give sizes",
        mode,
        axis.scale,
        size
      )
    end
  end
  return axes
end

local function resize(a, x, roi, scales, sizes)
  if a.mode ~= "nearest" and not dtype.is_float(x.dtype) then
    fail("mode = %s is not supported for %s", a.mode, x.dtype)
  end
  local mode, y = a.coordinate_transformation_mode, a.mode == "nearest" and x or common.widened(x)
  local is_crop, is_outside = mode == "tf_crop_and_resize", nil
  for _, axis in ipairs(axes_of(a, x, roi, scales, sizes)) do
    if axis.count ~= axis.size or axis.scale ~= 1 and axis.size > 0 or is_crop then
      local at = PLACES[mode](common.iota(axis.count, x, "float64"), axis)
      y = resample(a, y, axis, at)
      if is_crop then
        local beyond = common.along(at:lt(0):logical_or(at:gt(axis.size - 1)), axis.dim, x.ndim)
        is_outside = beyond:logical_or(is_outside or false)
      end
    end
  end
  return (is_outside and y:masked_fill(is_outside, a.extrapolation_value) or y):to(x.dtype)
end

---Before opset 11, samples lie at their cells' starts.
local function upsample(a, x, scales)
  if math.min(1, unpack(scales)) < 1 and a.mode == "nearest" then
    fail "a scale under 1 is not supported before opset 11"
  end
  local settings =
    { mode = a.mode, coordinate_transformation_mode = "asymmetric", nearest_mode = "floor" }
  return resize(settings, x, nil, scales)
end
op("Upsample", 7, "x scales:list@9", { mode = { "nearest", "linear" } }, upsample)
op("Resize", 10, "x scales:list", { mode = { "nearest", "linear" } }, upsample)

op("Resize", 11, "x roi:list? scales:list? sizes:list?", {
  antialias = { 0, 1 },
  axes = "list?",
  coordinate_transformation_mode = {
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
  },
  cubic_coeff_a = -0.75,
  exclude_outside = { 0, 1 },
  extrapolation_value = 0,
  keep_aspect_ratio_policy = { "stretch", "not_larger", "not_smaller" },
  mode = { "nearest", "linear", "cubic" },
  nearest_mode = { "round_prefer_floor", "round_prefer_ceil", "floor", "ceil" },
}, resize)

op("GridSample", 16, "x grid", {
  align_corners = { 0, 1 },
  mode = { "linear", "nearest", "cubic", "bilinear", "bicubic" },
  padding_mode = { "zeros", "border", "reflection" },
}, function(a, x, grid)
  local options = { padding_mode = a.padding_mode, align_corners = a.align_corners == 1 }
  options.mode = a.mode == "nearest" and a.mode or "bi" .. a.mode:gsub("^bi", "")
  return (dtype.is_float(x.dtype) and x or x:to "float64"):grid_sample(grid, options):to(x.dtype)
end)

op(
  "AffineGrid",
  20,
  "theta size:list",
  { align_corners = { 0, 1 } },
  function(a, theta, size) return theta:affine_grid(size, { align_corners = a.align_corners == 1 }) end
)
