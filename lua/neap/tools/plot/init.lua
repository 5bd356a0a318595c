-- neap.plot: pictures of numbers. The work is in the other files here, which load on first use.
local define = require "neap.base.define"

---@class neap.plot
local plot = {}

---@alias neap.Values Tensor|number[]
---@alias neap.PlotOptions { title: string?, xlabel: string?, ylabel: string?, [string]: any }

---@param name string
---@param signature string
---@param options table<string, any> beside the labels
---@return function
local function chart(name, signature, options)
  options.title, options.xlabel, options.ylabel = { "string" }, { "string" }, { "string" }
  return define(
    "plot." .. name,
    signature,
    options,
    function(...)
      return require "neap.tools.plot.figure"(
        require("neap.tools.plot.charts")[name](...),
        select(-1, ...)
      )
    end
  )
end

---@type fun(y: neap.Values|table<string, neap.Values>, options: neap.PlotOptions?): neap.Figure
plot.line = chart("line", "y:values", { x = { "values" }, log = false })

---@type fun(x: neap.Values, y: neap.Values|table<string, neap.Values>, options: neap.PlotOptions?): neap.Figure
plot.scatter = chart("scatter", "x:values y:values", { log = false })

---@type fun(x: neap.Values, options: neap.PlotOptions?): neap.Figure
plot.histogram = chart("histogram", "x:values", { bins = { "size", 30 } })

---@type fun(x: Tensor, options: neap.PlotOptions?): neap.Figure
plot.heatmap = chart("heatmap", "x", {})

---@type fun(x: Tensor, options: neap.PlotOptions?): neap.Figure
plot.image = chart("image", "x", {})

return plot
