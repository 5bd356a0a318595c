-- What the ways of drawing share: ticks, labels and colours.
local style = {}

---Of the series, as 0xRRGGBB. They stay apart for colour-blind readers.
style.colours = { 0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x8c6d31, 0x777777 }

local HEAT = { { 68, 1, 84 }, { 59, 82, 139 }, { 33, 145, 140 }, { 94, 201, 98 }, { 253, 231, 37 } }

---@param value number
---@return boolean
function style.is_finite(value) return value - value == 0 end

---Where a value lies in a range, from 0 to 1.
---@param range number[]
---@param value number
---@return number
function style.share(range, value) return (value - range[1]) / (range[2] - range[1]) end

---Round values within a range, at most `most` + 1 of them.
---@param range number[]
---@param most integer
---@param is_log boolean? whether the range holds logarithms
---@return { share: number, label: string }[]
function style.ticks(range, most, is_log)
  local least = (range[2] - range[1]) / most
  local step = 10 ^ math.floor(math.log10(least))
  step = step * (least <= step and 1 or least <= 2 * step and 2 or least <= 5 * step and 5 or 10)
  if is_log and range[2] - range[1] >= 2 then step = math.ceil(step) end
  local digits = math.log10(math.max(-range[1], range[2]) / step) + 2
  local ticks, format = {}, ("%%.%dg"):format(math.max(digits, is_log and 3 or 6))
  for i = math.ceil(range[1] / step - 1e-9), math.floor(range[2] / step + 1e-9) do
    local value = i == 0 and 0 or i * step
    local label = format:format(is_log and 10 ^ value or value)
    ticks[#ticks + 1] = { share = math.max(style.share(range, value), 0), label = label }
  end
  return ticks
end

---@param share number from 0 to 1
---@return integer colour
function style.heat(share)
  local place = share * (#HEAT - 1)
  local below = math.min(math.floor(place), #HEAT - 2)
  local colour = 0
  for channel = 1, 3 do
    local low, high = HEAT[below + 1][channel], HEAT[below + 2][channel]
    colour = colour * 256 + math.floor(low + (high - low) * (place - below) + 0.5)
  end
  return colour
end

---@param chart neap.Chart a grid
---@param values number[] one for each channel
---@return integer colour magenta unless they are finite
function style.cell(chart, values)
  local colour = 0
  for channel = 1, 3 do
    local value = values[channel] or values[1]
    if not style.is_finite(value) then return 0xff00ff end
    colour = colour * 256 + math.floor(math.min(math.max(value, 0), 1) * 255 + 0.5)
  end
  return chart.is_image and colour or style.heat(colour % 256 / 255)
end

---@param colour integer
---@return integer red
---@return integer green
---@return integer blue
function style.channels(colour)
  return math.floor(colour / 65536), math.floor(colour / 256) % 256, colour % 256
end

return style
