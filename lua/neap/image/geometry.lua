-- Resizing, cropping, padding and turning.
local arguments = require "neap.image.arguments"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"
local tracing = require "neap.base.tracing"

local geometry = {}

---Resizes the last dimension or the one before with ops, by the weights of src/io/image_resize.c.
---@param x Tensor
---@param dim integer
---@param size integer
---@param filter string
---@return Tensor
local function resize_along(x, dim, size, filter)
  if x:size(dim) == size then return x end
  local is_whole = x.dtype == "uint8"
  local firsts, weights, one = core.resize_taps(x:size(dim), size, filter, is_whole)
  firsts = neap.tensor(firsts, { dtype = "int64", device = x.device })
  if filter == "nearest" then return x:index_select(dim, firsts) end
  weights = neap.tensor(weights, { dtype = is_whole and "int32" or x.dtype, device = x.device })
  weights = weights:reshape(dim == -1 and { size, -1 } or { size, 1, -1 })
  local sum ---@type Tensor
  for k = 1, weights:size(-1) do
    local mark = core.mark()
    local term = x:index_select(dim, firsts + (k - 1)) * weights:select(-1, k)
    local last = sum
    sum = core.keep(mark, last and last + term or term)
    if last then last:free() end
  end
  return is_whole and (sum + one / 2):floor_divide(one):clamp(0, 255):to "uint8" or sum
end

---@param x Tensor
---@param size integer|integer[] one number is the shorter side
---@param options { interpolation: string }
---@return Tensor
function geometry.resize(x, size, options)
  local filter, high, wide = arguments.filter(options.interpolation), arguments.picture(x)
  if type(size) == "number" then
    local shorter = math.min(high, wide)
    size = { math.floor(size * high / shorter), math.floor(size * wide / shorter) }
  end
  local height, width = arguments.size(size)
  if height == high and width == wide then return x:clone() end
  local is_native = x.dtype == "uint8" and capabilities(x.device).has_host_memory
  if is_native and not tracing.current and x:numel() > 0 then
    local shape = x.shape
    shape[#shape - 1], shape[#shape] = height, width
    return core.resize_image(x:flatten(1, -3), height, width, filter):reshape(shape)
  end
  local y = filter ~= "nearest" and arguments.white(x) == 1 and x:to(dtype.compute(x.dtype)) or x
  return resize_along(resize_along(y, -1, width, filter), -2, height, filter):to(x.dtype)
end

---@param x Tensor
---@param top integer
---@param left integer
---@param height integer
---@param width integer
---@return Tensor
function geometry.crop(x, top, left, height, width)
  arguments.picture(x)
  return x:narrow(-2, top, height):narrow(-1, left, width)
end

---Takes the middle. A side that is too short is padded with zeros, with the odd one at the end.
---@param x Tensor
---@param height integer
---@param width integer
---@param round fun(half: number): integer for a margin that is odd
---@return Tensor
function geometry.middle(x, height, width, round)
  for back, size in ipairs { width, height } do
    local spare = x:size(-back) - size
    x = spare >= 0 and x:narrow(-back, round(spare / 2) + 1, size)
      or x:pad(-back, math.floor(-spare / 2), math.ceil(-spare / 2))
  end
  return x
end

---@param half number
---@return integer
local function to_even(half) return half % 2 == 1.5 and math.ceil(half) or math.floor(half) end

---@param x Tensor
---@param size integer|integer[]
---@return Tensor
function geometry.center_crop(x, size)
  arguments.picture(x)
  local height, width = arguments.size(size)
  return geometry.middle(x, height, width, to_even)
end

---@param x Tensor
---@param padding integer|integer[] all sides; across and down; or left, top, right and bottom
---@param options { value: number, mode: string }
---@return Tensor
function geometry.pad(x, padding, options)
  arguments.picture(x)
  local p = type(padding) == "table" and padding or { padding, padding }
  if #p ~= 2 and #p ~= 4 then
    check.fail("pad", "padding has %d entries; it must be a number, or have 2 or 4", #p)
  end
  local manner = { mode = options.mode, value = options.value }
  return x:pad(-1, p[1], p[3] or p[1], manner):pad(-2, p[2], p[4] or p[2], manner)
end

---The pixels at these places, counted from 0, and `value` for a place outside.
---@param x Tensor contiguous
---@param rows Tensor
---@param columns Tensor
---@param value number
---@param kind string the result's dtype
---@return Tensor
local function pixels_at(x, rows, columns, value, kind)
  local height, width, shape = x:size(-2), x:size(-1), x.shape
  shape[#shape - 1] = rows:size(-2)
  local row, column = rows:clamp(0, height - 1), columns:clamp(0, width - 1)
  local ids = (row:to "int64" * width + column:to "int64" + 1):expand(shape)
  local found = x:flatten(-2, -1):gather(-1, ids:flatten(-2, -1)):reshape(shape):to(kind)
  return found:masked_fill(row:ne(rows):logical_or(column:ne(columns)), value)
end

---The same between pixels, as a blend of the four nearest in the dtype of `rows`.
---@param x Tensor contiguous
---@param rows Tensor
---@param columns Tensor
---@param value number
---@return Tensor
local function blend_at(x, rows, columns, value)
  local top, left = rows:floor(), columns:floor()
  local function line(row)
    local near = core.keep(core.mark(), pixels_at(x, row, left, value, rows.dtype))
    return near + (pixels_at(x, row, left + 1, value, rows.dtype) - near) * (columns - left)
  end
  local upper = core.keep(core.mark(), line(top))
  return upper + (core.keep(core.mark(), line(top + 1)) - upper) * (rows - top)
end

local BAND = 2 ^ 19 -- pixels that are turned at once, as each takes about 200 bytes on its way

---@param x Tensor
---@param degrees number|Tensor anticlockwise
---@param options { interpolation: string, value: number }
---@return Tensor
function geometry.rotate(x, degrees, options)
  local height, width = arguments.picture(x)
  arguments.choice("interpolation", options.interpolation, { nearest = true, bilinear = true })
  local real = x.dtype == "float64" and "float64" or "float32"
  local angle = arguments.per_picture("degrees", degrees, x, real) * (math.pi / 180)
  local sin, cos, mid_row, mid_column = angle:sin(), angle:cos(), (height - 1) / 2, (width - 1) / 2
  local across = core.ops.ramp(-mid_column, 1, real, x.device, width)
  local is_nearest = options.interpolation == "nearest"
  local is_blended_float = not is_nearest and arguments.white(x) == 1
  local source = (is_blended_float and x:to(real) or x):contiguous()
  local function band(top, count)
    local down = core.ops.ramp(top - mid_row, 1, real, x.device, count, 1)
    local rows, columns =
      sin * across + cos * down + mid_row, cos * across - sin * down + mid_column
    if is_nearest then
      return pixels_at(source, rows:round(), columns:round(), options.value, x.dtype)
    end
    local blend = blend_at(source, rows, columns, options.value)
    return (is_blended_float and blend or blend:round():clamp(0, 255)):to(x.dtype)
  end
  local bands, step = {}, math.ceil(BAND / width)
  for top = 0, height - 1, step do
    bands[#bands + 1] = core.keep(core.mark(), band(top, math.min(step, height - top)))
  end
  return bands[2] and core.ops.cat(bands, -2) or bands[1]
end

return geometry
