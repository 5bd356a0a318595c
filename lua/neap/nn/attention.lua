-- The attention block of a transformer.
local basic = require "neap.nn.basic"
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap"

---@class neap.nn.attention
local M = {}

M.SelfAttention = layer.class("SelfAttention", "width:size heads:size", {
  kv_heads = { "size" },
  head_dim = { "size" },
  bias = true,
  causal = false,
  dropout = { "share", 0 },
  rope_base = { "amount" },
  qk_norm = false,
  eps = { "amount", 1e-6 },
}, function(self, width, heads, options)
  self.heads, self.kv_heads, self.head_dim =
    heads, options.kv_heads or heads, options.head_dim or width / heads
  if self.head_dim % 1 ~= 0 then
    check.fail("SelfAttention", "a width of %d does not divide among %d heads", width, heads)
  elseif heads % self.kv_heads ~= 0 then
    check.fail("SelfAttention", "%d heads do not divide among %d kv_heads", heads, self.kv_heads)
  end
  self.causal, self.dropout, self.rope_base = options.causal, options.dropout, options.rope_base
  local linear = layer.placed(options, { bias = options.bias })
  self.qkv = basic.Linear(width, (heads + 2 * self.kv_heads) * self.head_dim, linear)
  self.out = basic.Linear(heads * self.head_dim, width, linear)
  if options.qk_norm then
    self.q_norm = basic.RMSNorm(self.head_dim, layer.placed(options, { eps = options.eps }))
    self.k_norm = basic.RMSNorm(self.head_dim, layer.placed(options, { eps = options.eps }))
  end
end)

---@alias neap.Attend fun(layer: Module, q: Tensor, k: Tensor, v: Tensor): Tensor

---@param x Tensor [..., T, C]
---@param mask Tensor? see `neap.attention`
---@param attend neap.Attend? private to the models: stands in for rope and attention
---@return Tensor
function M.SelfAttention:forward(x, mask, attend)
  local heads = self.qkv(x):unflatten(-1, -1, self.head_dim)
  local q, k, v = heads:split({ self.heads, self.kv_heads, self.kv_heads }, -2)
  if self.q_norm then
    q, k = self.q_norm(q), self.k_norm(k)
  end
  q, k, v = q:transpose(-2, -3), k:transpose(-2, -3), v:transpose(-2, -3)
  if attend then return self.out(attend(self, q, k, v):transpose(-2, -3):flatten(-2)) end
  if self.rope_base then
    q, k = q:rope { base = self.rope_base }, k:rope { base = self.rope_base }
  end
  local dropout = self.training and self.dropout or 0
  local mixed = neap.attention(q, k, v, { causal = self.causal, dropout = dropout, mask = mask })
  return self.out(mixed:transpose(-2, -3):flatten(-2))
end

module.trust(M.SelfAttention.forward, true)

return M
