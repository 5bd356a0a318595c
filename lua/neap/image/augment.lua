-- Random changes, drawn for each picture of a batch. All but `random_resized_crop` are made of ops on
-- the pictures' device, so `compile` can record them.
local arguments = require "neap.image.arguments"
local check = require "neap.base.check"
local color = require "neap.image.color"
local core = require "neap.core"
local geometry = require "neap.image.geometry"
local neap = require "neap.ops"

local augment = {}

local ERASING_TRIES = 10

---A number for each picture, in a shape that broadcasts over x.
---@param x Tensor
---@param low number
---@param high number
---@param tries integer? how many for each, along the last dimension
---@return Tensor
local function uniform(x, low, high, tries)
  local shape = x.ndim == 4 and { #x, 1, 1, tries or 1 } or { 1, 1, tries or 1 }
  return neap.rand(shape, { device = x.device, dtype = "float32" }) * (high - low) + low
end

---A whole number from 0 to `most` for each picture.
---@param x Tensor
---@param most integer|Tensor
---@return Tensor
local function up_to(x, most) return (uniform(x, 0, 1) * (most + 1)):to "int64" end

---The positions from 0 along the rows (-2) or the columns (-1).
---@param x Tensor
---@param dim integer
---@param count integer
---@return Tensor
local function places(x, dim, count)
  return core.ops.ramp(0, 1, "int64", x.device, dim == -2 and { count, 1 } or { count })
end

---One draw, for the choices that the C core makes on the host.
---@return integer
function augment.draw_seed()
  return neap.randint(0, 2 ^ 48 - 1, {}):item() --[[@as integer]]
end

---@param dim integer
---@return fun(x: Tensor, options: { p: number }): Tensor
local function flipping(dim)
  return function(x, options)
    arguments.picture(x)
    return uniform(x, 0, 1):lt(options.p):where(x:flip(dim), x)
  end
end

---@type fun(x: Tensor, options: { p: number }): Tensor
augment.random_horizontal_flip, augment.random_vertical_flip = flipping(-1), flipping(-2)

---@param x Tensor
---@param size integer|integer[]
---@param options { padding: integer|integer[], value: number, mode: string }
---@return Tensor
function augment.random_crop(x, size, options)
  local y, sizes = geometry.pad(x, options.padding, options), { arguments.size(size) }
  if sizes[1] > y:size(-2) or sizes[2] > y:size(-1) then
    local format = "the size %s does not fit in x, which is %s with its padding"
    check.fail("random_crop", format, check.shape_text(sizes), check.shape_text(y.shape))
  end
  for i, count in ipairs(sizes) do
    local dim, shape = i - 3, y.shape
    shape[#shape + 1 + dim] = count
    y = y:gather(dim, (up_to(x, y:size(dim) - count) + places(x, dim, count) + 1):expand(shape))
  end
  return y
end

---@param x Tensor
---@param size integer|integer[]
---@param options { scale: number[]?, ratio: number[]?, interpolation: string }
---@return Tensor
function augment.random_resized_crop(x, size, options)
  local height, width = arguments.picture(x)
  local sizes, ranges = { arguments.size(size) }, arguments.box_ranges(options.scale, options.ratio)
  local seed, made = augment.draw_seed(), {}
  local function cut(picture, i)
    local part = geometry.crop(picture, core.random_box(height, width, seed, i, unpack(ranges)))
    return geometry.resize(part, sizes, options)
  end
  if x.ndim == 3 then return cut(x, 1) end
  if #x == 0 then return geometry.resize(x, sizes, options) end
  for i = 1, #x do
    made[i] = core.keep(core.mark(), cut(x[i], i))
  end
  return neap.stack(made, 1)
end

---@param x Tensor
---@param degrees number|number[]
---@param options { interpolation: string, value: number }
---@return Tensor
function augment.random_rotation(x, degrees, options)
  arguments.picture(x)
  local range = type(degrees) == "table" and degrees or { -degrees, degrees }
  return geometry.rotate(x, uniform(x, arguments.range("degrees", range, -360, 360)), options)
end

---@param x Tensor
---@param options table<string, number|number[]>
---@return Tensor
function augment.color_jitter(x, options)
  arguments.picture(x)
  local amounts = {}
  for _, row in ipairs(color.ADJUSTMENTS) do
    local name, range = row[1], options[row[1]]
    local is_hue = name == "hue"
    if type(range) == "number" then
      range = is_hue and { -range, range } or { math.max(1 - range, 0), 1 + range }
    end
    amounts[name] = range
      and uniform(x, arguments.range(name, range, is_hue and -0.5 or 0, is_hue and 0.5 or 1e6))
  end
  return color.adjust_color(x, amounts)
end

---Of several boxes, each picture takes the first that fits inside it, if any does.
---@param x Tensor
---@param options { p: number, scale: number[]?, ratio: number[]?, value: number }
---@return Tensor
function augment.random_erasing(x, options)
  local height, width = arguments.picture(x)
  local ends = arguments.box_ranges(options.scale or { 0.02, 0.33 }, options.ratio or { 0.3, 3.3 })
  local area = uniform(x, ends[1], ends[2], ERASING_TRIES) * (height * width)
  local ratio = uniform(x, math.log(ends[3]), math.log(ends[4]), ERASING_TRIES):exp()
  local sides = { (area * ratio):sqrt():round(), (area / ratio):sqrt():round() }
  local fits = sides[1]:lt(height):logical_and(sides[2]:lt(width))
  local first = fits:to("uint8"):argmax(-1):unsqueeze(-1)
  local mask = fits:gather(-1, first):logical_and(uniform(x, 0, 1):lt(options.p))
  for i, count in ipairs { height, width } do
    local side = sides[i]:gather(-1, first)
    local at = places(x, i - 3, count) - up_to(x, count - side)
    mask = mask:logical_and(at:ge(0):logical_and(at:lt(side)))
  end
  return x:masked_fill(mask, options.value)
end

return augment
