-- Arithmetic on the values of pictures.
local arguments = require "neap.image.arguments"
local check = require "neap.base.check"
local core = require "neap.core"
local neap = require "neap.ops"

local color = {}

---@param what string
---@param values number|number[]
---@param x Tensor of floats
---@return Tensor
local function per_channel(what, values, x)
  local list = type(values) == "table" and values or { values }
  if #list ~= 1 and #list ~= x:size(-3) then
    check.fail("normalize", "%s has %d values for %d channels", what, #list, x:size(-3))
  end
  return neap.tensor(list, { dtype = x.dtype, device = x.device }):reshape(-1, 1, 1)
end

---(x / white - mean) / std, in the order of Transformers' operations.
---@param x Tensor
---@param mean number|number[]
---@param std number|number[]
---@param white number
---@return Tensor
function color.standardize(x, mean, std, white)
  for _, value in ipairs(type(std) == "table" and std or { std }) do
    if value == 0 then check.fail("normalize", "std has a 0") end
  end
  local y = x.dtype == "uint8" and x:to "float32" or x
  return (y - per_channel("mean", mean, y) * white) / (per_channel("std", std, y) * white)
end

---@param x Tensor
---@param mean number|number[]
---@param std number|number[]
---@return Tensor
function color.normalize(x, mean, std)
  arguments.picture(x)
  return color.standardize(x, mean, std, arguments.white(x))
end

---@param x Tensor
---@return Tensor
local function gray(x)
  if x:size(-3) == 1 then return x end
  local red, green, blue = x:split(1, -3)
  return 0.2989 * red + 0.587 * green + 0.114 * blue
end

---Keeps each pixel's largest and smallest channel, and moves it round the hexagon of hues.
---@param x Tensor
---@param turns Tensor
---@return Tensor
local function shift_hue(x, turns)
  if x:size(-3) == 1 then return x end
  local red, green, blue = x:split(1, -3)
  local top = red:maximum(green):maximum(blue)
  local chroma = top - red:minimum(green):minimum(blue)
  local unit = chroma:masked_fill(chroma:eq(0), 1)
  local other = top:eq(green):where((blue - red) / unit + 2, (red - green) / unit + 4)
  local hue = top:eq(red):where((green - blue) / unit, other) + 6 * turns
  local k = (hue + per_channel("hue", { 5, 3, 1 }, x)) % 6
  return top - chroma * k:minimum(4 - k):clamp(0, 1)
end

---@param x Tensor
---@param base Tensor
---@param factor Tensor
---@return Tensor
local function away_from(x, base, factor) return base + (x - base) * factor end

---In the order that they are made.
---@type { [1]: string, [2]: fun(x: Tensor, amount: Tensor): Tensor }[]
color.ADJUSTMENTS = {
  { "brightness", function(x, by) return x * by end },
  {
    "contrast",
    function(x, by) return away_from(x, gray(x):mean({ -2, -1 }, { keepdim = true }), by) end,
  },
  { "saturation", function(x, by) return away_from(x, gray(x), by) end },
  { "hue", shift_hue },
}

---@param x Tensor
---@param amounts table<string, number|Tensor>
---@return Tensor
function color.adjust_color(x, amounts)
  arguments.picture(x)
  if x:size(-3) ~= 1 and x:size(-3) ~= 3 then
    check.fail("adjust_color", "x has %d channels; it must have 1 or 3", x:size(-3))
  end
  local white, real = arguments.white(x), x.dtype == "float64" and "float64" or "float32"
  local y = x.dtype == real and x:clone() or x:to(real)
  for _, row in ipairs(color.ADJUSTMENTS) do
    local name, adjust = row[1], row[2]
    if amounts[name] then
      local amount = arguments.per_picture(name, amounts[name], x, real)
      y = core.keep(core.mark(), adjust(y, amount):clamp(0, white))
    end
  end
  return (white == 1 and y or y:round()):to(x.dtype)
end

return color
