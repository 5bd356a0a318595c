-- Saving and loading. The code of the formats is loaded on first use.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"

---@class neap.io
local M = {}

---The tensor in a .npy file, or the tensors by name in any other. Safetensors and GGUF also give
---metadata.
---@type fun(path: string, options: { device: string?, dtype: string?, names: string[]?, mapped: boolean? }?): any, table<string, any>?
M.load = define(
  "load",
  "path:string",
  { device = "cpu", dtype = { "string" }, names = { "table" }, mapped = { "boolean" } },
  function(path, options) return require("neap.io.formats").load(path, options) end
)

local save_options = check.options(
  "save",
  { metadata = { "table" }, compress = { "boolean" }, shard_bytes = { "size" } }
)

---Replaces the file at `path`, whole or not at all. The end of its name gives the format.
---@param path string
---@param value Tensor|table<string, Tensor|Quantized>
---@param options { metadata: table<string, any>?, compress: boolean?, shard_bytes: integer? }?
---@param ... nil
function M.save(path, value, options, ...)
  if select(1, ...) ~= nil then check.fail("save", "argument 4 is one too many") end
  check.argument("save", "the path, which comes first,", "string", path)
  require("neap.io.formats").save(path, value, save_options(options))
end
core.name_function(M.save, "save")

---A new log of numbers in this folder, which TensorBoard opens.
---@type fun(folder: string): neap.Log
M.tensorboard = define(
  "tensorboard",
  "folder:string",
  {},
  function(folder) return require "neap.io.tensorboard"(folder) end
)

---Everything that a training run needs in order to go on.
M.checkpoint = {}

---@param path any
---@param values any
---@param surplus any
local function check_arguments(path, values, surplus)
  check.argument("checkpoint", "the path, which comes first,", "string", path)
  if type(values) ~= "table" or getmetatable(values) then
    check.fail("checkpoint", "needs a table such as { model = model, optimizer = opt }")
  end
  if surplus ~= nil then check.fail("checkpoint", "argument 3 is one too many") end
end

---Replaces the file at `path`, whole or not at all, with these values and the random state.
---@param path string
---@param values table<string, any> modules, optimizers, data iterators, tensors and plain values
---@param ... nil
function M.checkpoint.save(path, values, ...)
  check_arguments(path, values, ...)
  core.keep(core.mark(), require("neap.io.checkpoint").save(path, values))
end

---Restores the random state and each object in `given`, whose other values must equal those saved.
---@param path string
---@param given table<string, any>
---@param ... nil
---@return table<string, any>? values the rest of what was saved; nil if there is no such file
function M.checkpoint.resume(path, given, ...)
  check_arguments(path, given, ...)
  return (require("neap.io.checkpoint").resume(path, given))
end

local read_load = check.signature("checkpoint.load", "path:string", { device = "cpu" })

---What was saved, with each object as its `state_dict`. Nothing is restored.
---@param ... string|{ device: string? } path, options
---@return table<string, any>
function M.checkpoint.load(...)
  local path, options = read_load(...)
  return (require("neap.io.checkpoint").load(path, options.device))
end

for name, fn in pairs(M.checkpoint) do
  core.name_function(fn, "checkpoint." .. name)
end

return M
