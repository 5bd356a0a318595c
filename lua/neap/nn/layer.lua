-- What the built-in layers share.
local check = require "neap.check"
local module = require "neap.nn.module"
local neap = require "neap"

local layer = {}

---A class whose `init` gets checked arguments. Its options also take `device` and `dtype`.
---@param name string
---@param signature string see `check.signature`
---@param options table<string, any> see `check.options`
---@param init fun(self: Module, ...)
---@return Module
function layer.class(name, signature, options, init)
  local class = module.class(name)
  options.device, options.dtype = { "string" }, { "string" }
  local read = check.signature(name, signature, options)
  function class:init(...) init(self, read(...)) end
  return class
end

---Options for making a tensor or a layer where `options` says, with `extra` added.
---@param options { device: string?, dtype: string? }
---@param extra table?
---@return table
function layer.placed(options, extra)
  local placed = extra or {}
  placed.device, placed.dtype = options.device, options.dtype
  return placed
end

---A parameter drawn evenly from -bound to bound.
---@param shape integer[]
---@param bound number
---@param options { device: string?, dtype: string? }
---@return Tensor
function layer.uniform(shape, bound, options)
  return module.parameter(neap.rand(shape, layer.placed(options)):sub_(0.5):mul_(2 * bound))
end

---@param shape integer[]
---@param value number
---@param options { device: string?, dtype: string? }
---@return Tensor
function layer.constant(shape, value, options)
  return module.parameter(neap.full(shape, value, layer.placed(options)))
end

return layer
