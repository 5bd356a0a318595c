-- Linear layers, embeddings, norms, activations and dropout.
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"

---@class neap.nn.basic
local M = {}

M.Linear = layer.unary_class(
  "Linear",
  "inputs:size outputs:size",
  { bias = true },
  function(self, inputs, outputs, options)
    local bound = 1 / math.sqrt(inputs)
    self.weight = layer.uniform({ outputs, inputs }, bound, options)
    self.bias = options.bias and layer.uniform({ outputs }, bound, options) or nil
  end,
  function(self, x) return (self.across or neap).linear(x, self.weight, self.bias) end
)

M.Embedding = layer.unary_class(
  "Embedding",
  "count:size width:size",
  {},
  function(self, count, width, options)
    self.weight = layer.parameter({ count, width }, options, neap.randn)
  end,
  function(self, ids) return (self.across or neap).embedding(ids, self.weight) end
)

M.LayerNorm = layer.unary_class(
  "LayerNorm",
  "width:size",
  { eps = { "amount", 1e-5 }, bias = true },
  function(self, width, options)
    self.eps = options.eps
    self.weight = layer.constant({ width }, 1, options)
    self.bias = options.bias and layer.constant({ width }, 0, options) or nil
  end,
  function(self, x) return neap.layer_norm(x, self.weight, self.bias, { eps = self.eps }) end
)

M.RMSNorm = layer.unary_class(
  "RMSNorm",
  "width:size",
  { eps = { "amount", 1e-6 } },
  function(self, width, options)
    self.eps = options.eps
    self.weight = layer.constant({ width }, 1, options)
  end,
  function(self, x) return neap.rms_norm(x, self.weight, { eps = self.eps }) end
)

M.Dropout = layer.unary_class(
  "Dropout",
  "p:share?",
  {},
  function(self, p) self.p = p or 0.5 end,
  function(self, x) return neap.dropout(x, self.training and self.p or 0) end
)

local OP_OPTIONS =
  "approximate slope negative_slope alpha beta threshold dim axis start_dim end_dim"

---A layer that applies an op, with the arguments that the layer was made with.
---@param name string
---@param op fun(x: Tensor, ...): Tensor
---@return Module
local function applying(name, op)
  local class = module.builtin(
    name,
    layer.unary(
      name,
      function(self, x) return op(x, unpack(self.arguments, 1, table.maxn(self.arguments))) end
    )
  )
  function class:init(...)
    self.arguments = { ... }
    module.guard_settings(self, OP_OPTIONS)
  end
  return class
end

M.Identity = applying("Identity", function(x) return x end)
M.ReLU, M.LeakyReLU = applying("ReLU", neap.relu), applying("LeakyReLU", neap.leaky_relu)
M.GELU, M.SiLU = applying("GELU", neap.gelu), applying("SiLU", neap.silu)
M.Tanh, M.Sigmoid = applying("Tanh", neap.tanh), applying("Sigmoid", neap.sigmoid)
M.ELU, M.Mish = applying("ELU", neap.elu), applying("Mish", neap.mish)
M.Softplus, M.Unflatten = applying("Softplus", neap.softplus), applying("Unflatten", neap.unflatten)
M.Softmax, M.LogSoftmax =
  applying("Softmax", neap.softmax), applying("LogSoftmax", neap.log_softmax)
M.Flatten = applying("Flatten", function(x, first, ...) return neap.flatten(x, first or 2, ...) end)

return M
