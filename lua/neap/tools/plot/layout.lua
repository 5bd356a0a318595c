-- Draws a chart on a page with a pen, in pixels from the top left corner.
local style = require "neap.tools.plot.style"

---@class neap.Pen
---@field box fun(x: number, y: number, width: number, height: number, colour: integer)
---@field dot fun(x: number, y: number, colour: integer)
---@field line fun(points: number[], colour: integer, width: number) through x1, y1, x2, y2, ...
---@field text fun(x: number, y: number, text: string, align: number, is_turned: boolean?) `align` is the share of it before x
---@field finish fun(): string the bytes of the file

---@alias neap.Frame { left: number, top: number, width: number, height: number }

local GRID, LETTER = 0xe4e4e4, 7.5 -- a colour, and the width of a character

---@param chart neap.Chart
---@param pen neap.Pen
---@param frame neap.Frame
---@param n integer which series
local function draw_series(chart, pen, frame, n)
  local series, colour, run = chart.series[n], style.colours[n], {}
  local bottom, bar = frame.top + frame.height, frame.width / #series.y
  local function flush()
    if #run == 2 then pen.dot(run[1], run[2], colour) end
    if #run > 2 then pen.line(run, colour, 1.5) end
    run = {}
  end
  for i = 1, #series.y do
    local x = frame.left + style.share(chart.x, series.x[i]) * frame.width
    local y = bottom - style.share(chart.y, series.y[i]) * frame.height
    if chart.kind == "histogram" then
      pen.box(x - bar / 2, y, bar > 4 and bar - 1 or bar, bottom - y, colour)
    elseif style.is_finite(x + y) then
      run[#run + 1], run[#run + 2] = x, y
    end
    if chart.kind == "scatter" or not style.is_finite(x + y) then flush() end
    if #run >= 200 and i < #series.y then -- short paths are far quicker to stroke
      flush()
      run = { x, y }
    end
  end
  flush()
end

---@param chart neap.Chart
---@param pen neap.Pen
---@param frame neap.Frame
local function draw_axes(chart, pen, frame)
  local right, bottom = frame.left + frame.width, frame.top + frame.height
  for _, tick in ipairs(style.ticks(chart.y, 7, chart.is_log)) do
    local y = bottom - tick.share * frame.height
    pen.line({ frame.left, y, right, y }, GRID, 1)
    pen.text(frame.left - 8, y + 4, tick.label, 1)
  end
  for _, tick in ipairs(style.ticks(chart.x, math.max(math.floor(frame.width / 70), 2))) do
    local x = frame.left + tick.share * frame.width
    pen.line({ x, frame.top, x, bottom }, GRID, 1)
    pen.text(x, bottom + 18, tick.label, 0.5)
  end
  for n = 1, #chart.series do
    draw_series(chart, pen, frame, n)
  end
  for n, series in ipairs(chart.series) do
    if series.name then
      pen.box(right - 22, frame.top + 18 * n - 6, 14, 4, style.colours[n])
      pen.text(right - 28, frame.top + 18 * n, series.name, 1)
    end
  end
end

---@param chart neap.Chart
---@param pen neap.Pen
---@param frame neap.Frame
local function draw_grid(chart, pen, frame)
  local width, height, left, top = frame.width - 70, frame.height, frame.left, frame.top
  if chart.is_image then -- its pixels stay square
    local zoom = math.min(frame.width / chart.shape[2], height / chart.shape[1])
    width, height = zoom * chart.shape[2], zoom * chart.shape[1]
    left = left + (frame.width - width) / 2
  end
  local rows, columns = #chart.cells[1], #chart.cells[1][1]
  local function edge(start, length, share) return math.floor(start + length * share) end
  for row = 1, rows do
    local y, next_y = edge(top, height, (row - 1) / rows), edge(top, height, row / rows)
    for column = 1, columns do
      local x, values = edge(left, width, (column - 1) / columns), {}
      for channel, plane in ipairs(chart.cells) do
        values[channel] = plane[row][column]
      end
      pen.box(x, y, edge(left, width, column / columns) - x, next_y - y, style.cell(chart, values))
    end
  end
  if chart.is_image then return end
  for y = 0, height - 1 do
    pen.box(left + width + 12, top + y, 12, 1, style.heat(1 - y / height))
  end
  for _, tick in ipairs(style.ticks(chart.range, 5)) do
    pen.text(left + width + 28, top + height * (1 - tick.share) + 4, tick.label, 0)
  end
  for _, i in ipairs { 1, chart.shape[1] } do
    pen.text(left - 8, top + height * (i - 0.5) / chart.shape[1] + 4, tostring(i), 1)
  end
  for _, i in ipairs { 1, chart.shape[2] } do
    pen.text(left + width * (i - 0.5) / chart.shape[2], top + height + 18, tostring(i), 0.5)
  end
end

---@param chart neap.Chart
---@param pen neap.Pen
---@param width integer
---@param height integer
return function(chart, pen, width, height)
  local longest = 4
  for _, tick in ipairs(chart.y and style.ticks(chart.y, 7, chart.is_log) or {}) do
    longest = math.max(longest, #tick.label)
  end
  local left = math.floor(longest * LETTER) + (chart.ylabel and 38 or 16)
  local top, below = chart.title and 40 or 16, chart.xlabel and 50 or 30
  local frame = { left = left, top = top, width = width - left - 24, height = height - top - below }
  pen.box(0, 0, width, height, 0xffffff)
  local draw = chart.kind == "grid" and draw_grid or draw_axes
  draw(chart, pen, frame)
  if chart.title then pen.text(left + frame.width / 2, 24, chart.title, 0.5) end
  if chart.xlabel then pen.text(left + frame.width / 2, height - 12, chart.xlabel, 0.5) end
  if chart.ylabel then pen.text(20, top + frame.height / 2, chart.ylabel, 0.5, true) end
end
