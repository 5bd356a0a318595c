-- Gemma 2 and 3: a scaled embedding, GeGLU, a norm on both sides of each branch, and a window in
-- most layers. Gemma 2 caps its scores and logits. Gemma 3 normalises its queries and keys, and
-- its layers with a window have a rotary base of their own.
local dtype = require "neap.base.dtype"
local layer = require "neap.nn.layer"
local llama = require "neap.models.llama"
local module = require "neap.nn.module"
local neap = require "neap.ops"

---An RMSNorm that scales by 1 + weight. Half precision could not hold the sum.
local OffsetRMSNorm = layer.unary_class(
  "OffsetRMSNorm",
  "width:size",
  { eps = { "amount", 1e-6 } },
  function(self, width, options)
    self.eps = options.eps
    self.weight = layer.constant({ width }, 0, options)
  end,
  function(self, x)
    local scale = self.weight:to(dtype.compute(self.weight.dtype)) + 1
    return neap.rms_norm(x, scale, { eps = self.eps }):to(x.dtype)
  end
)

local GeGLU = module.builtin(
  "GeGLU",
  layer.unary("GeGLU", function(self, x)
    local gate, value = self.up(x):chunk(2, -1)
    return self.down(gate:gelu { approximate = "tanh" } * value)
  end)
)
GeGLU.init = llama.GatedMLP.init

---The factor is rounded to the embedding's dtype, as it was in training.
---@param self Module
---@param ids Tensor [B, T]
---@return Tensor [B, T, C]
local function embed(self, ids)
  local x = self.tokens(ids)
  return x * neap.full({} --[[@as any]], math.sqrt(x:size(-1)), layer.placed(x))
end

---@param name string
---@param period integer by default, the last of so many layers has no window
---@param options table<string, any>
---@return Module
local function family(name, period, options)
  options.window, options.full_layers, options.scale = { "size", 4096 }, { "shape" }, { "number" }
  local function finish(self, c)
    local function norm(width) return OffsetRMSNorm(width, layer.inherit(c, { eps = c.eps })) end
    local is_full = llama.listed(name, c, "full_layers")
    for i, block in ipairs(self.blocks) do
      local attention = block.attention
      block.post_norm1, block.post_norm2 = norm(c.width), norm(c.width)
      if c.qk_norm then
        attention.q_norm, attention.k_norm = norm(attention.head_dim), norm(attention.head_dim)
      end
      attention.is_local = not (is_full[i] or not c.full_layers and i % period == 0)
      if not attention.is_local then
        attention.window = nil
      elseif c.local_rope_base then
        attention.rope_base, attention.rope_scaling = c.local_rope_base, nil
      end
    end
  end
  local variant = { norm = OffsetRMSNorm, mlp = GeGLU, embed = embed, finish = finish }
  return llama.family(name, options, variant)
end

return {
  Gemma2 = family("Gemma2", 2, { softcap = { "amount", 50 }, logit_softcap = { "amount", 30 } }),
  Gemma3 = family("Gemma3", 6, {
    rope_base = 1e6,
    local_rope_base = 1e4,
    qk_norm = true,
    logit_softcap = { "amount" },
  }),
}
