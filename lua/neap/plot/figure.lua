-- A figure: a chart that prints on the terminal and saves to a file.
local check = require "neap.base.check"
local style = require "neap.plot.style"

---@class neap.Figure
local Figure = {}
local metatable = { __index = Figure }

---@type table<neap.Figure, neap.Chart>
local chart_of = setmetatable({}, { __mode = "k" })

local LONGEST_LABEL, LARGEST_SIDE = 200, 4096

local read_save = check.signature(
  "figure:save",
  "path:string",
  { width = { "size", 640 }, height = { "size", 400 } }
)

---Replaces the file at `path`, whole or not at all. Its name ends in .svg or .png.
---@param ... string|{ width: integer?, height: integer? } path, options
function Figure:save(...)
  local chart = chart_of[self] or check.fail("figure:save", "call it with a colon")
  local path, size = read_save(...)
  local format = path:lower():match "%.(%a+)$"
  if format ~= "svg" and format ~= "png" then
    check.fail("figure:save", "%s: the name must end in .svg or .png", path)
  end
  if
    math.min(size.width, size.height) < 200 or math.max(size.width, size.height) > LARGEST_SIDE
  then
    check.fail("figure:save", "width and height must be from 200 to %d", LARGEST_SIDE)
  end
  local pen = require("neap.plot." .. format)(size.width, size.height)
  require "neap.plot.layout"(chart, pen, size.width, size.height)
  local bytes = pen.finish()
  require("neap.io.file").write("figure:save", path, function(writer) writer:string(bytes) end)
end

---@param figure neap.Figure
---@return string
function metatable.__tostring(figure) return require "neap.plot.terminal"(chart_of[figure]) end

---@param text string?
---@return string?
local function label(text)
  if text and #text > LONGEST_LABEL then
    check.fail("plot", "a label has %d bytes; the limit is %d", #text, LONGEST_LABEL)
  end
  return text and style.printable(text)
end

---@param chart neap.Chart
---@param options neap.PlotOptions
---@return neap.Figure
return function(chart, options)
  chart.title, chart.xlabel = label(options.title), label(options.xlabel)
  chart.ylabel = label(options.ylabel)
  for _, series in ipairs(chart.series or {}) do
    series.name = label(series.name)
  end
  local figure = setmetatable({}, metatable)
  chart_of[figure] = chart
  return figure
end
