-- Linear layers, embeddings, norms, activations, dropout and sequences.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap"

---@class neap.nn.basic
local M = {}

M.Linear = layer.class(
  "Linear",
  "inputs:size outputs:size",
  { bias = true },
  function(self, inputs, outputs, options)
    local bound = 1 / math.sqrt(inputs)
    self.weight = layer.uniform({ outputs, inputs }, bound, options)
    self.bias = options.bias and layer.uniform({ outputs }, bound, options) or nil
  end
)

---@param x Tensor
---@return Tensor
function M.Linear:forward(x) return neap.linear(x, self.weight, self.bias) end

M.Embedding = layer.class(
  "Embedding",
  "count:size width:size",
  {},
  function(self, count, width, options)
    self.weight = layer.parameter({ count, width }, options, neap.randn)
  end
)

---@param ids Tensor
---@return Tensor
function M.Embedding:forward(ids) return neap.embedding(ids, self.weight) end

M.LayerNorm = layer.class(
  "LayerNorm",
  "width:size",
  { eps = { "amount", 1e-5 }, bias = true },
  function(self, width, options)
    self.eps = options.eps
    self.weight = layer.constant({ width }, 1, options)
    self.bias = options.bias and layer.constant({ width }, 0, options) or nil
  end
)

---@param x Tensor
---@return Tensor
function M.LayerNorm:forward(x)
  return neap.layer_norm(x, self.weight, self.bias, { eps = self.eps })
end

M.RMSNorm = layer.class(
  "RMSNorm",
  "width:size",
  { eps = { "amount", 1e-6 } },
  function(self, width, options)
    self.eps = options.eps
    self.weight = layer.constant({ width }, 1, options)
  end
)

---@param x Tensor
---@return Tensor
function M.RMSNorm:forward(x) return neap.rms_norm(x, self.weight, { eps = self.eps }) end

M.Dropout = layer.class("Dropout", "p:share?", {}, function(self, p) self.p = p or 0.5 end)

---@param x Tensor
---@return Tensor
function M.Dropout:forward(x) return neap.dropout(x, self.training and self.p or 0) end

---A layer that applies an op, with the arguments that the layer was made with.
---@param name string
---@param op fun(x: Tensor, ...): Tensor
---@return Module
local function applying(name, op)
  local class = module.class(name)
  function class:init(...) self.arguments = { ... } end
  function class:forward(x) return op(x, unpack(self.arguments, 1, table.maxn(self.arguments))) end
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
M.Flatten = applying(
  "Flatten",
  function(x, first, last) return neap.flatten(x, first or 2, last) end
)

for _, class in pairs(M) do
  module.trust(class.forward, false)
end

---Runs modules or functions in turn. They may be given one by one, or in a list.
M.Sequential = module.class "Sequential"

---@param ... Module|function|(Module|function)[]
function M.Sequential:init(...)
  local steps, count = { ... }, select("#", ...)
  if count == 1 and type(steps[1]) == "table" and not getmetatable(steps[1]) then
    steps = steps[1] --[[@as Module[] ]]
    count = table.maxn(steps)
  end
  for i = 1, count do
    self[i] = check.argument("Sequential", "step " .. i, "callable", steps[i])
  end
end

---@param x any
---@return any
function M.Sequential:forward(x)
  for _, step in ipairs(self) do
    x = step(x)
  end
  return x
end

return M
