-- Turns tensors into charts, which hold plain Lua numbers and know nothing of drawing.
local check = require "neap.base.check"
local neap = require "neap"

---@class neap.Series
---@field name string?
---@field x number[]
---@field y number[] not finite where the line has a gap

---@class neap.Chart
---@field kind "line"|"scatter"|"histogram"|"grid"
---@field series neap.Series[] a histogram's x are the middles of its bins
---@field x number[] the range of the axis
---@field y number[]
---@field is_log boolean? whether y holds logarithms to base 10
---@field cells number[][][] of a grid: [channel][row][column], from 0 to 1
---@field shape integer[] the rows and columns that the cells stand for
---@field range number[] the values that 0 and 1 stand for
---@field is_image boolean?
---@field title string?
---@field xlabel string?
---@field ylabel string?

local charts = {}

local MOST_POINTS, MOST_SERIES, MOST_BINS, MOST_CELLS = 1e6, 8, 1000, 256

---@param value any
---@param what string
---@return Tensor
local function floats(value, what)
  check.argument("plot", what, "values", value)
  if check.is_tensor(value) then return value:detach():to "float64" end
  return neap.tensor(value, { dtype = "float64" })
end

---@param value any
---@param what string
---@return number[]
local function vector(value, what)
  local count = check.is_tensor(value) and value:numel() or type(value) == "table" and #value or 1
  if count == 0 or count > MOST_POINTS then
    check.fail("plot", "%s has %d values; it must have 1 to %d", what, count, MOST_POINTS)
  end
  local x = floats(value, what)
  if x.ndim ~= 1 then
    check.fail("plot", "%s has shape %s; it must be a vector", what, check.shape_text(x.shape))
  end
  return x:totable()
end

---@param low number
---@param high number
---@return number[] a range that is not empty
local function range(low, high)
  if low > high then return { 0, 1 } end
  if math.max(-low, high) > 1e300 then check.fail("plot", "values must lie within ±1e300") end
  if high - low > math.max(math.abs(high) * 1e-12, 1e-300) then return { low, high } end
  local margin = math.abs(high) > 1e-290 and math.abs(high) / 10 or 1
  return { low - margin, high + margin }
end

---@param series neap.Series[]
---@param axis "x"|"y"
---@return number[]
local function extent(series, axis)
  local low, high = math.huge, -math.huge
  for _, one in ipairs(series) do
    for _, value in ipairs(one[axis]) do
      if value - value == 0 then
        low, high = math.min(low, value), math.max(high, value)
      end
    end
  end
  return range(low, high)
end

---@param y any values, or values by name
---@return { name: string?, y: any }[]
local function named(y)
  if check.is_tensor(y) or y[1] ~= nil or next(y) == nil then return { { y = y } } end
  local series = {}
  for name, values in pairs(y) do
    table.insert(series, { name = check.argument("plot", "a name", "string", name), y = values })
  end
  if #series > MOST_SERIES then
    check.fail("plot", "there are %d series; the limit is %d", #series, MOST_SERIES)
  end
  table.sort(series, function(a, b) return a.name < b.name end)
  return series
end

---@param kind string
---@param x any
---@param y any
---@param is_log boolean
---@return table
local function points(kind, x, y, is_log)
  local series = named(y) ---@type any[]
  for _, one in ipairs(series) do
    one.y = vector(one.y, one.name or "y")
    one.x = vector(x or neap.arange(1, #one.y), "x")
    if #one.x ~= #one.y then
      check.fail("plot", "x has %d values, and %s has %d", #one.x, one.name or "y", #one.y)
    end
    for i = 1, is_log and #one.y or 0 do
      one.y[i] = math.log10(one.y[i])
    end
  end
  local across, up = extent(series, "x"), extent(series, "y")
  return { kind = kind, series = series, x = across, y = up, is_log = is_log }
end

---@param y any
---@param options { x: any, log: boolean }
---@return neap.Chart
function charts.line(y, options) return points("line", options.x, y, options.log) end

---@param x any
---@param y any
---@param options { log: boolean }
---@return neap.Chart
function charts.scatter(x, y, options) return points("scatter", x, y, options.log) end

---@param x Tensor
---@return Tensor values those that are finite
---@return number[] range
local function finite(x)
  local values = x:masked_select(x:isfinite())
  if #values == 0 then check.fail("plot", "x has no finite values") end
  return values, range(values:min():item(), values:max():item())
end

---@param x any
---@param options { bins: integer }
---@return table
function charts.histogram(x, options)
  local bins = options.bins
  if bins > MOST_BINS then check.fail("plot", "bins is %.14g; the limit is %d", bins, MOST_BINS) end
  local values, span = finite(floats(x, "x"))
  local width = (span[2] - span[1]) / bins
  local ids = ((values - span[1]) / width):floor():clamp(0, bins - 1):to "int64" + 1
  local counts = neap.zeros(bins, { dtype = "int64" }):index_add(1, ids:to "cpu", 1)
  local middles = {}
  for i = 1, bins do
    middles[i] = span[1] + (i - 0.5) * width
  end
  local series = { { x = middles, y = counts:totable() } }
  return { kind = "histogram", series = series, x = span, y = { 0, counts:max():item() } }
end

---@param x Tensor [C, H, W]
---@param is_image boolean
---@return table
local function grid(x, is_image)
  local shape = { x:size(2), x:size(3) }
  local _, span = finite(x)
  if is_image and span[1] >= 0 and span[2] <= 1 then span = { 0, 1 } end
  local block = { math.ceil(shape[1] / MOST_CELLS), math.ceil(shape[2] / MOST_CELLS) }
  local function pooled(values) -- in blocks, of which the last may be partial
    local whole = values:pad(2, 0, -shape[1] % block[1]):pad(3, 0, -shape[2] % block[2])
    return whole:unflatten(3, { -1, block[2] }):unflatten(2, { -1, block[1] }):sum { 3, 5 }
  end
  local cells = pooled((x - span[1]) / (span[2] - span[1])) / pooled(x:ones_like())
  return { kind = "grid", cells = cells:totable(), shape = shape, range = span, is_image = is_image }
end

---@param x Tensor
---@return neap.Chart
function charts.heatmap(x)
  if x.ndim ~= 2 then
    check.fail("plot", "x has shape %s; it must be a matrix", check.shape_text(x.shape))
  end
  return grid(floats(x, "x"):unsqueeze(1), false)
end

---@param x Tensor
---@return neap.Chart
function charts.image(x)
  if x.ndim ~= 2 and not (x.ndim == 3 and (#x == 1 or #x == 3)) then
    local format = "x has shape %s; it must be [H, W], [1, H, W] or [3, H, W]"
    check.fail("plot", format, check.shape_text(x.shape))
  end
  local values = floats(x, "x") / (x.dtype == "uint8" and 255 or 1)
  return grid(x.ndim == 2 and values:unsqueeze(1) or values, true)
end

return charts
