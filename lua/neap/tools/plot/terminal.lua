-- Draws a chart as text: points as Braille dots, two by four to a character, and grids as blocks.
local style = require "neap.tools.plot.style"
local system = require "neap.base.system"

local ROWS, MOST_COLUMNS, MOST_GRID_ROWS, GRID_ZOOM = 12, 64, 48, 4
local DOTS = { [0] = 1, 2, 4, 64, 8, 16, 32, 128 } -- down the left column, then the right
local SHADES = { " ", "░", "▒", "▓", "█" }
local COLOURS = { "34", "31", "32", "35", "33", "36", "91", "90" }

---@param value number
---@return integer
local function round(value) return math.floor(value + 0.5) end

---Calls `dot(x, y)` for each dot of a series, with x from the left and y from the bottom.
---@param chart neap.Chart
---@param series neap.Series
---@param right integer the largest x
---@param dot fun(x: integer, y: integer)
local function trace(chart, series, right, dot)
  local function height(i) return style.share(chart.y, series.y[i]) * (4 * ROWS - 1) end
  if chart.kind == "histogram" then
    local per_dot = #series.y / (right + 1)
    for x = 0, right do
      local first = math.floor(x * per_dot) + 1
      for bin = first, math.max(first, math.floor((x + 1) * per_dot)) do
        for y = 0, series.y[bin] > 0 and round(height(bin)) or -1 do
          dot(x, y)
        end
      end
    end
    return
  end
  local last_x, last_y
  for i = 1, #series.y do
    local x, y = style.share(chart.x, series.x[i]) * right, height(i)
    local is_drawn = style.is_finite(x + y)
    local dx, dy = (last_x or x) - x, (last_y or y) - y
    local steps = is_drawn and math.ceil(math.max(math.abs(dx), math.abs(dy), 1)) or 0
    for step = 0, steps - 1 do
      dot(round(x + dx * step / steps), round(y + dy * step / steps))
    end
    is_drawn = is_drawn and chart.kind == "line"
    last_x, last_y = is_drawn and x or nil, is_drawn and y or nil
  end
end

---@param chart neap.Chart
---@param columns integer
---@return string[] rows from the top
local function canvas(chart, columns)
  local bits, colours, rows = {}, {}, {}
  for n, series in ipairs(chart.series) do
    trace(chart, series, 2 * columns - 1, function(x, y)
      local cell = (ROWS - 1 - math.floor(y / 4)) * columns + math.floor(x / 2)
      bits[cell], colours[cell] = bit.bor(bits[cell] or 0, DOTS[x % 2 * 4 + 3 - y % 4]), COLOURS[n]
    end)
  end
  for row = 1, ROWS do
    local text = {}
    for cell = (row - 1) * columns, row * columns - 1 do
      local dots = bits[cell]
      local braille = dots and string.char(0xe2, 0xa0 + math.floor(dots / 64), 0x80 + dots % 64)
      text[#text + 1] = dots and system.paint(1, colours[cell], braille) or " "
    end
    rows[row] = table.concat(text):gsub(" +$", "")
  end
  return rows
end

---@param chart neap.Chart
---@param lines string[]
local function add_axes(chart, lines)
  local labels, margin = {}, 0
  for _, tick in ipairs(style.ticks(chart.y, 5, chart.is_log)) do
    labels[ROWS - math.floor(round(tick.share * (4 * ROWS - 1)) / 4)] = tick.label
    margin = math.max(margin, #tick.label)
  end
  local columns = math.max(math.min(MOST_COLUMNS, system.columns() - margin - 8), 8)
  for row, text in ipairs(canvas(chart, columns)) do
    local label = labels[row] or ""
    lines[#lines + 1] = (" "):rep(margin - #label)
      .. label
      .. (labels[row] and " ┤" or " │")
      .. text
  end
  local marks, below = {}, ""
  for _, tick in ipairs(style.ticks(chart.x, math.max(math.floor(columns / 10), 2))) do
    local column = math.floor(round(tick.share * (2 * columns - 1)) / 2)
    local gap = margin + 2 + column - math.floor(#tick.label / 2) - #below
    if gap > 0 then
      marks[column + 1], below = "┬", below .. (" "):rep(gap) .. tick.label
    end
  end
  for column = 1, columns do
    marks[column] = marks[column] or "─"
  end
  lines[#lines + 1] = (" "):rep(margin) .. " └" .. table.concat(marks)
  lines[#lines + 1] = below
end

---The mean of each channel over the cells under one of `rows` by `columns` pixels.
---@param cells number[][][]
---@param rows integer
---@param columns integer
---@return fun(row: integer, column: integer): number[]
local function sampler(cells, rows, columns)
  local function span(i, count, size)
    local first = math.floor((i - 1) * size / count) + 1
    return first, math.max(first, math.floor(i * size / count))
  end
  return function(row, column)
    local top, bottom = span(math.min(row, rows), rows, #cells[1])
    local left, right = span(column, columns, #cells[1][1])
    local means, count = {}, (bottom - top + 1) * (right - left + 1)
    for channel, plane in ipairs(cells) do
      means[channel] = 0
      for y = top, bottom do
        for x = left, right do
          means[channel] = means[channel] + plane[y][x] / count
        end
      end
    end
    return means
  end
end

---@param values number[] one for each channel
---@return string
local function shade(values)
  local mean = (values[1] + (values[2] or values[1]) + (values[3] or values[1])) / 3
  return style.is_finite(mean) and SHADES[math.min(math.floor(mean * #SHADES) + 1, #SHADES)] or "?"
end

---@param chart neap.Chart
---@param lines string[]
local function add_grid(chart, lines)
  local height, width = chart.shape[1], chart.shape[2]
  local widest = math.min(MOST_COLUMNS, system.columns())
  local zoom = math.min(widest / width, MOST_GRID_ROWS / height, GRID_ZOOM)
  zoom = zoom >= 1 and math.floor(zoom) or zoom
  local rows, columns = math.ceil(height * zoom / 2), math.max(math.floor(width * zoom), 1)
  local has_colour = system.has_colour(1) -- which gives two pixels to a character
  local at = sampler(chart.cells, has_colour and math.ceil(height * zoom) or rows, columns)
  local function code(row, column)
    return ("2;%d;%d;%d"):format(style.channels(style.cell(chart, at(row, column))))
  end
  for row = 1, rows do
    local text = {}
    for column = 1, columns do
      text[column] = has_colour
          and ("\27[38;%s;48;%sm▀"):format(code(2 * row - 1, column), code(2 * row, column))
        or shade(at(row, column))
    end
    lines[#lines + 1] = table.concat(text) .. (has_colour and "\27[0m" or "")
  end
  lines[#lines + 1] = ("%d x %d, from %.4g (dark) to %.4g"):format(
    height,
    width,
    unpack(chart.range)
  )
end

---@param chart neap.Chart
---@return string
return function(chart)
  local lines, legend = {}, { chart.xlabel }
  lines[#lines + 1] = chart.title and system.paint(1, "1", chart.title)
  lines[#lines + 1] = chart.ylabel
  local add = chart.kind == "grid" and add_grid or add_axes
  add(chart, lines)
  for n, series in ipairs(chart.series or {}) do
    legend[#legend + 1] = series.name and system.paint(1, COLOURS[n], "━ ") .. series.name
  end
  if #legend > 0 then lines[#lines + 1] = "  " .. table.concat(legend, "   ") end
  return table.concat(lines, "\n")
end
