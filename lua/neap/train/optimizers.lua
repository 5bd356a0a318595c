-- Muon for a language model's hidden matrices, and AdamW for the rest.
local check = require "neap.base.check"
local module = require "neap.nn.module"
local optim = require "neap.optim"

local ADAM_SHARE = 0.5 -- of Muon's rate

---@param model Module
---@return table<Tensor, boolean> the weights of its embeddings and its head
local function outer_weights(model)
  local is_outer = {}
  for _, part in ipairs(model:modules()) do
    if module.name(part) == "Embedding" or part == model.head then
      for _, weight in ipairs(part:parameters()) do
        is_outer[weight] = true
      end
    end
  end
  return is_outer
end

---@param model Module
---@param options { lr: number, weight_decay: number }
---@return Optimizer[]
return function(model, options)
  if not module.is_module(model) then check.fail("train.optimizers", "model must be a module") end
  local is_outer, matrices, rest = outer_weights(model), {}, {}
  for _, weight in ipairs(model:parameters()) do
    local is_hidden = weight.ndim == 2 and not is_outer[weight]
    if weight.requires_grad then table.insert(is_hidden and matrices or rest, weight) end
  end
  local optimizers = {}
  optimizers[1] = matrices[1] and optim.Muon(matrices, options)
  optimizers[#optimizers + 1] = rest[1]
    and optim.AdamW(rest, { lr = ADAM_SHARE * options.lr, betas = { 0.9, 0.95 }, weight_decay = 0 })
  return optimizers
end
