-- Interpolation and adaptive pooling, a dimension at a time. Their arithmetic loads on first use.
local check = require "neap.base.check"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

---@class neap.resize
local M = {}

---How many dimensions each mode resizes; 0 for any of 1 to 3.
local DIMS_OF_MODE = {
  nearest = 0,
  ["nearest-exact"] = 0,
  area = 0,
  linear = 1,
  bilinear = 2,
  trilinear = 3,
  bicubic = 2,
}

---@param what string
---@param given number|number[]
---@param dims integer
---@return number[]
local function for_each_dim(what, given, dims)
  local list = type(given) == "table" and given or { unpack({ given, given, given }, 1, dims) }
  if #list ~= dims then
    check.fail("neap", "%s has %d entries for %d dimensions", what, #list, dims)
  end
  for _, entry in ipairs(list) do
    if not (entry > 0 and entry < math.huge) then
      check.fail("neap", "%s has %s; each must be above 0", what, check.describe(entry))
    end
  end
  return list
end

---@param x Tensor
---@param dims integer the last ones, which are resized
---@param needs_float boolean
local function check_input(x, dims, needs_float)
  if needs_float and not dtype.is_float(x.dtype) then
    check.fail("neap", "x is %s; it must be a float", x.dtype)
  end
  for back = 1, dims do
    if x:size(-back) == 0 then
      check.fail(
        "neap",
        "x has shape %s; an empty dimension cannot be resized",
        check.shape_text(x.shape)
      )
    end
  end
end

---@class ResizeOptions
---@field size (integer|integer[])?
---@field scale_factor (number|number[])?
---@field mode string?
---@field align_corners boolean?
---@field recompute_scale_factor boolean?

---@param x Tensor
---@param options ResizeOptions
local function check_mode(x, options)
  local mode, dims = options.mode, DIMS_OF_MODE[options.mode]
  if not dims then
    local format = "mode is %s; it must be one of %s"
    check.fail("interpolate", format, check.describe(mode), check.key_list(DIMS_OF_MODE))
  elseif x.ndim < 3 or x.ndim > 5 or dims > 0 and x.ndim ~= dims + 2 then
    local format = "x has shape %s; mode '%s' needs N, C and %s more dimensions"
    check.fail(
      "interpolate",
      format,
      check.shape_text(x.shape),
      mode,
      dims > 0 and dims or "1 to 3"
    )
  elseif options.align_corners and dims == 0 then
    check.fail("interpolate", "mode '%s' has no corners to align", mode)
  elseif (options.size == nil) == (options.scale_factor == nil) then
    check.fail("interpolate", "needs either size or scale_factor")
  end
end

---Resizes the dimensions of x [N, C, ...] after the channels.
---@type fun(x: Tensor, options: ResizeOptions): Tensor
M.interpolate = define("interpolate", "x", {
  size = { "wholes" },
  scale_factor = { "numbers" },
  mode = "nearest",
  align_corners = false,
  recompute_scale_factor = false,
}, function(x, options)
  check_mode(x, options)
  local dims, resample = x.ndim - 2, require "neap.ops.resample"
  check_input(x, dims, not options.mode:find "^nearest")
  local factors, sizes = {}, options.size or {}
  if options.scale_factor then
    factors = for_each_dim("scale_factor", options.scale_factor, dims)
  end
  for i, factor in ipairs(factors) do
    sizes[i] = math.floor(x:size(2 + i) * factor)
  end
  sizes = for_each_dim("the new size", sizes, dims)
  if options.mode == "area" then return resample.average(x, sizes) end
  if options.recompute_scale_factor then factors = {} end
  return resample.interpolate(x, sizes, factors, options.mode, options.align_corners)
end)

---@param name string
---@param dims integer
---@param method "average"|"maximum"
---@return fun(x: Tensor, size: integer|integer[]): Tensor
local function adaptive(name, dims, method)
  return define(name, "x size:wholes", {}, function(x, size)
    if x.ndim ~= dims + 1 and x.ndim ~= dims + 2 then
      local format = "x has shape %s; it must have %d or %d dimensions"
      check.fail(name, format, check.shape_text(x.shape), dims + 1, dims + 2)
    end
    check_input(x, dims, method == "average")
    return require("neap.ops.resample")[method](x, for_each_dim("size", size, dims))
  end)
end

M.adaptive_avg_pool1d = adaptive("adaptive_avg_pool1d", 1, "average")
M.adaptive_avg_pool2d = adaptive("adaptive_avg_pool2d", 2, "average")
M.adaptive_avg_pool3d = adaptive("adaptive_avg_pool3d", 3, "average")
M.adaptive_max_pool1d = adaptive("adaptive_max_pool1d", 1, "maximum")
M.adaptive_max_pool2d = adaptive("adaptive_max_pool2d", 2, "maximum")
M.adaptive_max_pool3d = adaptive("adaptive_max_pool3d", 3, "maximum")

return M
