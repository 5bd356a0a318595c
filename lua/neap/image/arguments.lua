-- Checks that the functions on pictures share.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local arguments = { LONGEST_SIDE = 2 ^ 20, MOST_PIXELS = 2 ^ 28 }

local CHANNELS = { gray = 1, gray_alpha = 2, rgb = 3, rgba = 4 }
local FILTERS = { nearest = true, bilinear = true, bicubic = true, lanczos = true }

---@generic T
---@param what string
---@param given string
---@param choices table<string, T>
---@return T
function arguments.choice(what, given, choices)
  local format = "%s is %s; it must be one of %s"
  return choices[given]
    or check.fail("image", format, what, check.describe(given), check.key_list(choices))
end

---@param mode string?
---@return integer channels or 0 for those of the file
function arguments.channels(mode) return mode and arguments.choice("mode", mode, CHANNELS) or 0 end

---@param interpolation string
---@return string
function arguments.filter(interpolation)
  return arguments.choice("interpolation", interpolation, FILTERS) and interpolation
end

---@param x Tensor
---@return integer height
---@return integer width
function arguments.picture(x)
  if x.ndim < 3 or x.ndim > 4 or x:size(-3) * x:size(-2) * x:size(-1) == 0 then
    local format = "x has shape %s; it must be [C, H, W] or [B, C, H, W], with C, H and W above 0"
    check.fail("image", format, check.shape_text(x.shape))
  end
  return x:size(-2), x:size(-1)
end

---The value of full brightness.
---@param x Tensor
---@return number
function arguments.white(x)
  if dtype.is_float(x.dtype) then return 1 end
  return x.dtype == "uint8" and 255
    or check.fail("image", "x is %s; it must be uint8 or a float", x.dtype)
end

---@param size integer|integer[] one number for a square
---@return integer height
---@return integer width
function arguments.size(size)
  local both = type(size) == "table" and size or { size, size } ---@type any
  if #both ~= 2 or math.min(unpack(both)) < 1 then
    check.fail(
      "image",
      "the size is %s; it must be a height and a width above 0",
      check.shape_text(both)
    )
  end
  local height, width = both[1], both[2]
  if math.max(height, width) > arguments.LONGEST_SIDE or height * width > arguments.MOST_PIXELS then
    local format = "the size %s is over the limit of 2^28 pixels, or 2^20 a side"
    check.fail("image", format, check.shape_text(both))
  end
  return height, width
end

---@param what string
---@param range number|number[]
---@param least number
---@param most number
---@return number low
---@return number high
function arguments.range(what, range, least, most)
  local low, high = unpack(type(range) == "table" and #range == 2 and range or {})
  if not (low and least <= low and low <= high and high <= most) then
    check.fail("image", "%s must be { low, high }, in order, within %g to %g", what, least, most)
  end
  return low, high
end

---The ranges of a random box's share of the area, and of the ratio of its sides.
---@param scale (number|number[])?
---@param ratio (number|number[])?
---@return number[] ends all four
function arguments.box_ranges(scale, ratio)
  local ends = { arguments.range("scale", scale or { 0.08, 1 }, 0, 1) }
  ends[3], ends[4] = arguments.range("ratio", ratio or { 3 / 4, 4 / 3 }, 1e-6, 1e6)
  return ends
end

---A number, or one for each picture, in a shape that broadcasts over x.
---@param what string
---@param value number|Tensor
---@param x Tensor
---@param real string a dtype
---@return Tensor
function arguments.per_picture(what, value, x, real)
  if not check.is_tensor(value) then
    if not (type(value) == "number" and math.abs(value) < math.huge) then
      check.fail("image", "%s must be finite, not %s", what, check.describe(value))
    end
    value = core.ops.full(value, real, x.device)
  end
  ---@cast value Tensor
  local count = value:numel()
  if count ~= 1 and (x.ndim == 3 or count ~= #x) then
    check.fail("image", "%s has %d values; it needs one, or one for each picture", what, count)
  end
  return value:to(real):reshape(x.ndim == 4 and { count, 1, 1, 1 } or { 1, 1, 1 })
end

return arguments
