-- ONNX models, as modules made of ordinary ops. The code that reads and runs them is read on first use.
local define = require "neap.base.define"

---@class neap.onnx
local onnx = {}

---A module that takes a table of inputs by name, and gives one of outputs.
---@type fun(path: string, options: { device: string? }?): Module
onnx.load = define(
  "onnx.load",
  "path:string",
  { device = "cpu" },
  function(...) return require("neap.onnx.model").load(...) end
)

return onnx
