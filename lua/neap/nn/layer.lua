-- What the built-in layers share.
local check = require "neap.base.check"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local surplus = require "neap.nn.surplus"

local layer = {
  is_unary = {}, ---@type table<function, boolean> the `forward` of each layer with one input
  is_chain = {}, ---@type table<function, boolean> and of each that hands its arguments to its steps
}

---Options that no layer reads once it is made, of neap's layers or another engine's.
local FIXED = "trainable requires_grad affine elementwise_affine track_running_stats bidirectional "
  .. "qk_norm eps padding_idx max_norm padding_mode proj_size"

---@alias LayerOptions { device: string?, dtype: string?, uninitialised: boolean? }

---A class whose `init` gets checked arguments. Its options also take `device`, `dtype` and
---`uninitialised`.
---@param name string
---@param signature string see `check.signature`
---@param options table<string, any> see `check.options`
---@param init fun(self: Module, ...)
---@param forward function see `module.builtin`
---@return Module
function layer.class(name, signature, options, init, forward)
  local class = module.builtin(name, forward)
  options.device, options.dtype, options.uninitialised = { "string" }, { "string" }, { "boolean" }
  local read = check.signature(name, signature, options)
  function class:init(...)
    init(self, read(...))
    module.guard_settings(self, FIXED)
  end
  return class
end

---The `forward` of a layer with one input, which refuses a mask or an option after it.
---@param name string
---@param apply fun(self: Module, x: Tensor): Tensor
---@return function
function layer.unary(name, apply)
  local function forward(self, x, ...)
    surplus.refuse(name, x, ...)
    return apply(self, x)
  end
  layer.is_unary[forward] = true
  return forward
end

---The same as `layer.class`, for a layer with one input.
---@param name string
---@param signature string
---@param options table<string, any>
---@param init fun(self: Module, ...)
---@param apply fun(self: Module, x: Tensor): Tensor
---@return Module
function layer.unary_class(name, signature, options, init, apply)
  return layer.class(name, signature, options, init, layer.unary(name, apply))
end

---Options for making a tensor where `options` says.
---@param options { device: string?, dtype: string? }
---@return table
function layer.placed(options) return { device = options.device, dtype = options.dtype } end

---Options for a part of a layer: `extra`, and those that every layer hands down.
---@param options LayerOptions
---@param extra table?
---@return table
function layer.inherit(options, extra)
  local own = extra or {}
  own.device, own.dtype, own.uninitialised = options.device, options.dtype, options.uninitialised
  return own
end

---An uninitialised parameter has a shape but no memory, and draws no numbers.
---@param shape integer[]
---@param options LayerOptions
---@param make fun(shape: integer[], placed: table): Tensor
---@return Tensor
function layer.parameter(shape, options, make)
  local placed = layer.placed(options)
  if options.uninitialised then return module.parameter(neap.zeros({}, placed):expand(shape)) end
  return module.parameter(make(shape, placed))
end

---A parameter drawn evenly from -bound to bound.
---@param shape integer[]
---@param bound number
---@param options LayerOptions
---@return Tensor
function layer.uniform(shape, bound, options)
  local function draw(...) return neap.rand(...):sub_(0.5):mul_(2 * bound) end
  return layer.parameter(shape, options, draw)
end

---@param shape integer[]
---@param value number
---@param options LayerOptions
---@return Tensor
function layer.constant(shape, value, options)
  return layer.parameter(
    shape,
    options,
    function(_, placed) return neap.full(shape, value, placed) end
  )
end

return layer
