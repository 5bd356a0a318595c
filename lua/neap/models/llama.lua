-- Llama and Qwen: RMSNorm, rotary positions, SwiGLU and grouped heads. Qwen2 adds a bias to its
-- queries, keys and values, and Qwen3 normalises its queries and keys.
local check = require "neap.base.check"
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

---What a family has in place of Llama's parts.
---@class neap.Variant
---@field norm (fun(width: integer, options: table): Module)?
---@field mlp (fun(width: integer, hidden: integer, options: table): Module)?
---@field finish fun(model: Module, c: table<string, any>)? changes the model once it is made
---@field embed neap.Embed?
---@field block_mlp (fun(c: table<string, any>, number: integer): Module?)? for some blocks

---@param c table<string, any>
---@return Module
local function attention_of(c)
  local attention = nn.SelfAttention(
    c.width,
    c.heads,
    layer.inherit(c, {
      causal = c.causal,
      bias = c.qkv_bias or false,
      dropout = c.dropout,
      kv_heads = c.kv_heads,
      head_dim = c.head_dim,
      rope_base = c.rope_base,
      rope_dim = c.rope_dim,
      window = c.window,
      softcap = c.softcap,
      scale = c.scale,
      qk_norm = c.qk_norm,
      eps = c.eps,
    })
  )
  attention.out.bias, attention.rope_scaling = nil, c.rope_scaling
  return attention
end

---@param self Module
---@param c table<string, any>
---@param variant neap.Variant
local function init(self, c, variant)
  local Norm, MLP = variant.norm or nn.RMSNorm, variant.mlp or GatedMLP
  local function norm() return Norm(c.width, layer.inherit(c, { eps = c.eps })) end
  c.rope_scaling = c.rope_scaling and rotary.read_scaling(c.rope_scaling)
  local unbiased = layer.inherit(c, { bias = false })
  self.tokens = nn.Embedding(c.vocab, c.width, layer.inherit(c))
  self.blocks = {}
  for i = 1, c.layers do
    local attention = attention_of(c)
    local mlp = variant.block_mlp and variant.block_mlp(c, i)
      or MLP(c.width, c.hidden or (3 * c.width), unbiased)
    self.blocks[i] = transformer.Block(norm, attention, mlp, c.dropout)
  end
  self.norm = norm()
  self.head = transformer.head(c)
  if variant.finish then variant.finish(self, c) end
end

---@param self Module
---@param ids Tensor [B, T]
---@return Tensor [B, T, C]
local function embed(self, ids) return self.tokens(ids) end

local llama = { GatedMLP = GatedMLP }

---A class of models that are built as Llama is.
---@param name string
---@param options table<string, any> its own, and any whose default is not Llama's
---@param variant neap.Variant?
---@return Module
function llama.family(name, options, variant)
  variant = variant or {}
  options.kv_heads, options.head_dim, options.rope_scaling = { "size" }, { "size" }, { "table" }
  options.rope_base, options.eps = options.rope_base or 1e4, options.eps or 1e-6
  local function make(self, c) init(self, c, variant) end
  return transformer.class(name, "vocab layers width heads", options, make, variant.embed or embed)
end

---@param name string of the model
---@param c table<string, any>
---@param option string which lists blocks by their numbers
---@return table<integer, boolean>
function llama.listed(name, c, option)
  local is_listed = {}
  for _, number in ipairs(c[option] or {}) do
    if number < 1 or number > c.layers then
      check.fail(name, "%s has %.14g, and there are %d layers", option, number, c.layers)
    end
    is_listed[number] = true
  end
  return is_listed
end

llama.Llama = llama.family("Llama", { qkv_bias = false, qk_norm = false })
llama.Qwen2 = llama.family("Qwen2", { rope_base = 1e6, qkv_bias = true, qk_norm = false })
llama.Qwen3 = llama.family("Qwen3", { rope_base = 1e6, qkv_bias = false, qk_norm = true })

return llama
