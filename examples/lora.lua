-- LoRA: freezes a model, and trains a small low-rank change to each matrix of its blocks.
local neap = require "neap"

local nn = neap.nn

local Adapted = nn.module "Adapted"

---@param base Module a Linear
---@param rank integer
function Adapted:init(base, rank)
  local outputs, inputs = unpack(base.weight.shape)
  local options = { bias = false, device = base.weight.device }
  self.base = base
  self.down, self.up = nn.Linear(inputs, rank, options), nn.Linear(rank, outputs, options)
  nn.init.zeros_(self.up.weight)
end

---@param x Tensor
---@return Tensor
function Adapted:forward(x) return self.base(x) + self.up(self.down(x)) end

---@param model Module
---@param change fun(layer: Module): Module
local function replace_layers(model, change)
  for _, block in ipairs(model.blocks) do
    local attention, mlp = block.attention, block.mlp
    attention.qkv, attention.out = change(attention.qkv), change(attention.out)
    mlp.up, mlp.down = change(mlp.up), change(mlp.down)
  end
end

local lora = {}

---@param model Module
---@param rank integer
function lora.attach(model, rank)
  for _, parameter in ipairs(model:parameters()) do
    parameter.requires_grad = false
  end
  replace_layers(model, function(base) return Adapted(base, rank) end)
end

---Adds the changes into the matrices, which leaves a model like the original.
---@param model Module
function lora.merge(model)
  neap.no_grad(replace_layers, model, function(layer)
    layer.base.weight:add_(layer.up.weight:matmul(layer.down.weight))
    return layer.base
  end)
end

return lora
