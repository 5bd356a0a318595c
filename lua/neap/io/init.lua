-- Saving and loading. The code of the formats is loaded on first use.
local check = require "neap.check"
local core = require "neap.core"
local define = require "neap.define"

---@class neap.io
local M = {}

---The tensor in a .npy file, or the tensors by name in any other. Safetensors also gives metadata.
---@type fun(path: string, options: { device: string?, names: string[]? }?): any, table<string, string>?
M.load = define(
  "load",
  "path:string",
  { device = "cpu", names = { "table" } },
  function(path, options) return require("neap.io.formats").load(path, options) end
)

local save_options = check.options(
  "save",
  { metadata = { "table" }, compress = { "boolean" }, shard_bytes = { "size" } }
)

---Replaces the file at `path`, whole or not at all. The end of its name gives the format.
---@param path string
---@param value Tensor|table<string, Tensor>
---@param options { metadata: table<string, string>?, compress: boolean?, shard_bytes: integer? }?
---@param ... nil
function M.save(path, value, options, ...)
  if ... ~= nil then check.fail("save", "argument 4 is one too many") end
  check.argument("save", "the path, which comes first,", "string", path)
  require("neap.io.formats").save(path, value, save_options(options))
end
core.name_function(M.save, "save")

return M
