-- Llama and Qwen: RMSNorm, rotary positions, SwiGLU and grouped heads. Qwen2 adds a bias to its
-- queries, keys and values, and Qwen3 normalises its queries and keys.
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local nn = require "neap.nn"
local rotary = require "neap.nn.rotary"
local transformer = require "neap.models.transformer"

local GatedMLP = module.builtin(
  "GatedMLP",
  layer.unary("GatedMLP", function(self, x)
    local gate, value = self.up(x):chunk(2, -1)
    return self.down(neap.swiglu(gate, value))
  end)
)

---@param width integer
---@param hidden integer
---@param options table
function GatedMLP:init(width, hidden, options)
  self.up = nn.Linear(width, 2 * hidden, options)
  self.down = nn.Linear(hidden, width, options)
end

---@param self Module
---@param c table<string, any>
local function init(self, c)
  local function norm() return nn.RMSNorm(c.width, layer.inherit(c, { eps = c.eps })) end
  c.rope_scaling = c.rope_scaling and rotary.read_scaling(c.rope_scaling)
  local unbiased = layer.inherit(c, { bias = false })
  self.tokens = nn.Embedding(c.vocab, c.width, layer.inherit(c))
  self.blocks = {}
  for i = 1, c.layers do
    local attention = nn.SelfAttention(
      c.width,
      c.heads,
      layer.inherit(c, {
        causal = c.causal,
        bias = c.qkv_bias,
        dropout = c.dropout,
        kv_heads = c.kv_heads,
        head_dim = c.head_dim,
        rope_base = c.rope_base,
        qk_norm = c.qk_norm,
        eps = c.eps,
      })
    )
    attention.out.bias, attention.rope_scaling = nil, c.rope_scaling
    self.blocks[i] = transformer.Block(
      norm,
      attention,
      GatedMLP(c.width, c.hidden or (3 * c.width), unbiased),
      c.dropout
    )
  end
  self.norm = norm()
  self.head = transformer.head(c)
end

---@param self Module
---@param ids Tensor [B, T]
---@return Tensor [B, T, C]
local function embed(self, ids) return self.tokens(ids) end

---@param name string
---@param rope_base number
---@return Module
local function family(name, rope_base)
  return transformer.class(name, "vocab layers width heads", {
    kv_heads = { "size" },
    head_dim = { "size" },
    rope_base = rope_base,
    rope_scaling = { "table" },
    qkv_bias = name == "Qwen2",
    qk_norm = name == "Qwen3",
    eps = 1e-6,
  }, init, embed)
end

return { Llama = family("Llama", 1e4), Qwen2 = family("Qwen2", 1e6), Qwen3 = family("Qwen3", 1e6) }
