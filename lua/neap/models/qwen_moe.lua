-- Qwen3-MoE: Qwen3, with a mixture of experts in each block but the dense ones.
local layer = require "neap.nn.layer"
local llama = require "neap.models.llama"
local nn = require "neap.nn"

---@param c table<string, any>
---@param number integer of a block
---@return Module?
local function experts_for(c, number)
  if llama.listed("Qwen3MoE", c, "dense_layers")[number] then return nil end
  local options = layer.inherit(c, { top_k = c.top_k, normalize = c.normalize })
  return nn.MoE(c.width, c.expert_hidden or c.width, c.experts, options)
end

return {
  Qwen3MoE = llama.family("Qwen3MoE", {
    rope_base = 1e6,
    qk_norm = true,
    experts = { "size", 8 },
    top_k = { "size", 2 },
    expert_hidden = { "size" },
    normalize = true,
    dense_layers = { "shape" },
  }, { block_mlp = experts_for }),
}
