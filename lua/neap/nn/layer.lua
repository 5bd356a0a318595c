-- What the built-in layers share.
local check = require "neap.base.check"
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

layer.is_blank = false

---Calls `make(...)`, during which parameters have a shape but no memory, and draw no numbers.
---@param make any a class of modules
---@param ... any
---@return any
function layer.blank(make, ...)
  layer.is_blank = true
  local ok, result = pcall(make, ...)
  layer.is_blank = false
  if not ok then error(result, 0) end
  return result
end

---@param shape integer[]
---@param options { device: string?, dtype: string? }
---@param make fun(shape: integer[], placed: table): Tensor
---@return Tensor
function layer.parameter(shape, options, make)
  local placed = layer.placed(options)
  if layer.is_blank then return module.parameter(neap.zeros({}, placed):expand(shape)) end
  return module.parameter(make(shape, placed))
end

---A parameter drawn evenly from -bound to bound.
---@param shape integer[]
---@param bound number
---@param options { device: string?, dtype: string? }
---@return Tensor
function layer.uniform(shape, bound, options)
  local function draw(...) return neap.rand(...):sub_(0.5):mul_(2 * bound) end
  return layer.parameter(shape, options, draw)
end

---@param shape integer[]
---@param value number
---@param options { device: string?, dtype: string? }
---@return Tensor
function layer.constant(shape, value, options)
  return layer.parameter(
    shape,
    options,
    function(_, placed) return neap.full(shape, value, placed) end
  )
end

return layer
