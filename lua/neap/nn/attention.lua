-- The attention block of a transformer.
local basic = require "neap.nn.basic"
local check = require "neap.base.check"
local context = require "neap.base.context"
local layer = require "neap.nn.layer"
local neap = require "neap.ops"
local rotary = require "neap.nn.rotary"

---@class neap.nn.attention
local M = {}

local OPTIONS = {
  kv_heads = { "size" },
  head_dim = { "size" },
  bias = true,
  causal = false,
  dropout = { "share", 0 },
  rope_base = { "amount" },
  rope_scaling = { "table" },
  rope_dim = { "size" },
  window = { "size" },
  softcap = { "amount" },
  scale = { "number" },
  qk_norm = false,
  eps = { "amount", 1e-6 },
}

---@param self Module
---@param width integer
---@param heads integer
---@param options table<string, any>
local function init(self, width, heads, options)
  self.heads, self.kv_heads, self.head_dim =
    heads, options.kv_heads or heads, options.head_dim or width / heads
  if self.head_dim % 1 ~= 0 then
    check.fail("SelfAttention", "a width of %d does not divide among %d heads", width, heads)
  elseif heads % self.kv_heads ~= 0 then
    check.fail("SelfAttention", "%d heads do not divide among %d kv_heads", heads, self.kv_heads)
  end
  self.causal, self.dropout, self.rope_base = options.causal, options.dropout, options.rope_base
  self.window, self.softcap, self.scale = options.window, options.softcap, options.scale
  if options.rope_scaling and not options.rope_base then
    check.fail("SelfAttention", "rope_scaling needs a rope_base")
  end
  if (options.rope_dim or 0) > self.head_dim then
    check.fail(
      "SelfAttention",
      "rope_dim is %d, and a head only %d",
      options.rope_dim,
      self.head_dim
    )
  end
  self.rope_dim = options.rope_dim
  self.rope_scaling = options.rope_scaling and rotary.read_scaling(options.rope_scaling)
  local linear = layer.inherit(options, { bias = options.bias })
  self.qkv = basic.Linear(width, (heads + 2 * self.kv_heads) * self.head_dim, linear)
  self.out = basic.Linear(heads * self.head_dim, width, linear)
  if options.qk_norm then
    self.q_norm = basic.RMSNorm(self.head_dim, layer.inherit(options, { eps = options.eps }))
    self.k_norm = basic.RMSNorm(self.head_dim, layer.inherit(options, { eps = options.eps }))
  end
end

---@alias neap.Attend fun(layer: Module, q: Tensor, k: Tensor, v: Tensor): Tensor

---What one call of a language model leaves, as the context, for the attention layers under it.
---@class neap.Pass
---@field attended integer how many of them have run
---@field mask Tensor? bool, which holds besides any that a layer is given
---@field documents Tensor? [..., T]
---@field written_out Tensor? [..., 1, T, T]: the mask and the documents, if a user's layer needed them
---@field positions Tensor? [..., T]
---@field angles table<string, Tensor>? of those positions, which layers share
---@field attend neap.Attend? takes the place of rope and causal attention, to use a cache
---@field bias Tensor? which `attend` adds to its scores; it must hide the keys that are yet to come
---@field last_of Module? a model that need give only its last token's logits

---@param self Module
---@param q Tensor [..., H, T, D]
---@param k Tensor [..., G, T, D]
---@param v Tensor
---@param mask Tensor?
---@return Tensor
local function attend(self, q, k, v, mask)
  local pass = context.get() or { attended = 0 } ---@type neap.Pass
  pass.attended = pass.attended + 1
  if pass.attend then
    if mask or not self.causal then
      check.fail("generate", "a layer that has a mask or is not causal needs cache = false")
    end
    return pass.attend(self, q, k, v)
  end
  q, k = rotary.apply(self, q, k, pass.positions, pass.angles)
  if pass.documents and mask == pass.written_out then mask = nil end
  return neap.attention(q, k, v, {
    causal = self.causal,
    window = self.window,
    softcap = self.softcap,
    scale = self.scale,
    dropout = self.training and self.dropout or 0,
    mask = pass.mask and require("neap.nn.masks").both(mask, pass.mask) or mask,
    documents = pass.documents,
  })
end

---@param norm Module?
---@param x Tensor
---@param across neap.AcrossHeads?
---@return Tensor
local function normed(norm, x, across)
  if not norm then return x end
  return across and across.normed(norm, x) or norm(x)
end

---@param self Module
---@param x Tensor [..., T, C]
---@param mask Tensor? see `neap.attention`
---@param ... nil
---@return Tensor
local function forward(self, x, mask, ...)
  if select(1, ...) ~= nil then check.fail("SelfAttention", "argument 3 is one too many") end
  if mask ~= nil then check.argument("SelfAttention", "the mask", "tensor", mask) end
  local heads = self.qkv(x):unflatten(-1, -1, self.head_dim)
  local across = self.across ---@type neap.AcrossHeads?
  local ranks = across and across.size or 1
  if across and mask then mask = across.mask(mask, self.heads) end
  local q, k, v =
    heads:split({ self.heads / ranks, self.kv_heads / ranks, self.kv_heads / ranks }, -2)
  q, k = normed(self.q_norm, q, across), normed(self.k_norm, k, across)
  q, k, v = q:transpose(-2, -3), k:transpose(-2, -3), v:transpose(-2, -3)
  return self.out(attend(self, q, k, v, mask):transpose(-2, -3):flatten(-2))
end

M.SelfAttention = layer.class("SelfAttention", "width:size heads:size", OPTIONS, init, forward)

return M
