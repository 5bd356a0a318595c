-- Saves a model. Every rank calls this for a sharded one, and the first writes it, a weight at a time.
local absent = require "neap.base.absent"
local lockstep = require "neap.distributed.lockstep"
local module = require "neap.nn.module"

---@param name string
---@param save fun(path: string, model: Module, options: table)
---@param path string
---@param model Module
---@param options table
return function(name, save, path, model, options)
  local function write() save(path, model, options) end
  local is_sharded = module.is_module(model) and absent.any(model:parameters())
  if is_sharded then return lockstep.on_first(name .. " of a sharded model", write) end
  write()
end
