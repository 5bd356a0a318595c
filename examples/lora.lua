-- LoRA: freezes a model, and trains a small low-rank change to each matrix of its blocks.
local neap = require "neap"

local nn = neap.nn

local Adapted = nn.module "Adapted"

---@param base Module a Linear
---@param rank integer
function Adapted:init(base, rank)
  local outputs, inputs = unpack(base.weight.shape)
  local options = { bias = false, device = base.weight.device, dtype = base.weight.dtype }
  self.base = base
  self.down, self.up = nn.Linear(inputs, rank, options), nn.Linear(rank, outputs, options)
  nn.init.zeros_(self.up.weight)
  self:train(base.training)
end

---@param x Tensor
---@return Tensor
function Adapted:forward(x) return self.base(x) + self.up(self.down(x)) end

---@param model Module
---@param change fun(layer: Module): Module
local function replace_layers(model, change)
  for _, block in ipairs(model.blocks) do
    for _, part in ipairs(type(block) == "table" and block:modules() or {}) do
      for _, name in ipairs { "qkv", "out", "up", "down" } do
        if type(part[name]) == "table" then part[name] = change(part[name]) end
      end
    end
  end
end

local lora = {}

---The parameters that `attach` froze, for each model that has its changes attached.
---@type table<Module, Tensor[]>
local frozen_in = setmetatable({}, { __mode = "k" })

---@param model Module
---@param rank integer
function lora.attach(model, rank)
  if frozen_in[model] then error("lora.attach: merge the changes that the model has first", 2) end
  local frozen, adapted, first_with = {}, {}, {}
  for _, parameter in ipairs(model:parameters()) do
    frozen[#frozen + 1] = parameter.requires_grad and parameter or nil
  end
  replace_layers(model, function(base) -- all are made first, so that an error changes nothing
    if base.forward ~= nn.Linear.forward or adapted[base] then return base end
    adapted[base] = Adapted(base, rank)
    local first = first_with[base.weight] or adapted[base] -- a tied matrix gets one change
    first_with[base.weight], adapted[base].down, adapted[base].up = first, first.down, first.up
    return base
  end)
  replace_layers(model, function(base) return adapted[base] or base end)
  for _, parameter in ipairs(frozen) do
    parameter.requires_grad, parameter.grad = false, nil
  end
  frozen_in[model] = frozen
end

---Adds the changes into the matrices, which leaves a model like the original, and as trainable.
---@param model Module
function lora.merge(model)
  if not frozen_in[model] then error("lora.merge: the model has no changes attached", 2) end
  local is_merged = {}
  neap.no_grad(replace_layers, model, function(layer)
    if layer.forward ~= Adapted.forward then return layer end
    if not is_merged[layer.up] then
      layer.base.weight:add_(layer.up.weight:matmul(layer.down.weight))
    end
    is_merged[layer.up] = true
    return layer.base
  end)
  for _, parameter in ipairs(frozen_in[model]) do
    parameter.requires_grad = true
  end
  frozen_in[model] = nil
end

return lora
