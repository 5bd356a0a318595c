-- The layers that an encoder-decoder has beside those of a language model.
-- B is the batch, T the tokens, S the encoder's positions, C the width and H the heads.
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local layer = require "neap.nn.layer"
local masks = require "neap.nn.masks"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local nn = require "neap.nn"
local pass = require "neap.models.pass"

local layers = {}

---@class neap.StackPass: neap.Pass
---@field recompute boolean?
---@field keys integer? how many a cache has room for, in a step
---@field recall (fun(layer: Module, q: Tensor): Tensor)? takes the place of cross-attention

---Queries from the decoder's tokens, keys and values from the encoder's states.
local CrossAttention = module.builtin("CrossAttention", function(self, x, states, mask)
  local q = self.q(x):unflatten(-1, self.heads, -1):transpose(-2, -3)
  local recall = (context.get() or {}).recall
  local mixed
  if recall then
    mixed = recall(self, q)
  else
    local k, v = self:project(states)
    local dropout = self.training and self.dropout or 0
    mixed = neap.attention(q, k, v, { mask = mask, scale = self.scale, dropout = dropout })
  end
  return self.out(mixed:transpose(-2, -3):flatten(-2))
end)

---@param width integer
---@param heads integer
---@param options table as for `nn.SelfAttention`
function CrossAttention:init(width, heads, options)
  local inner = options.head_dim and heads * options.head_dim or width
  local linear = layer.inherit(options, { bias = options.bias })
  self.heads, self.scale, self.dropout = heads, options.scale, options.dropout
  self.q, self.kv = nn.Linear(width, inner, linear), nn.Linear(width, 2 * inner, linear)
  self.out = nn.Linear(inner, width, linear)
end

---@param states Tensor [B, S, C]
---@return Tensor keys [B, H, S, D]
---@return Tensor values
function CrossAttention:project(states)
  return self.kv(states):unflatten(-1, 2 * self.heads, -1):transpose(-2, -3):chunk(2, -3)
end

---A decoder's block: causal attention, cross-attention and a feed-forward network, behind norms.
layers.CrossBlock = module.builtin("CrossBlock", function(self, x, mask, states, states_mask)
  x = x + self.dropout(pass.call_masked("attention", self.attention, self.norm1(x), mask))
  x = x + self.dropout(self.cross(self.cross_norm(x), states, states_mask))
  return x + self.dropout(self.mlp((self.norm2(x))))
end)

---@param norm fun(): Module
---@param width integer
---@param heads integer
---@param options table of both attention layers
---@param mlp Module
function layers.CrossBlock:init(norm, width, heads, options, mlp)
  self.norm1, self.attention = norm(), nn.SelfAttention(width, heads, options)
  self.attention.causal = true
  self.cross_norm, self.cross = norm(), CrossAttention(width, heads, options)
  self.norm2, self.mlp, self.dropout = norm(), mlp, nn.Dropout(options.dropout)
end

---@param block any
---@param x Tensor
---@param mask Tensor?
---@param states Tensor|false|nil false where a cache stands for them, and nil in an encoder
---@param states_mask Tensor?
---@return Tensor
local function call_block(block, x, mask, states, states_mask)
  if states == nil then return pass.call_masked("block", block, x, mask) end
  return (block(x, mask, states, states_mask))
end

---An encoder or a decoder. It may be given a `front`, which comes first, and `relative`, which gives
---every block a bias for its scores. The masks are as `neap.attention` takes them.
layers.Stack = module.builtin("Stack", function(self, x, mask, states, states_mask)
  local current = context.get() or { attended = 0 } ---@type neap.StackPass
  x = self.dropout(self.front and self.front(x) or x)
  if self.relative then
    local queries = current.positions or neap.arange(1, x:size(-2), { device = x.device })
    local bias = self.relative(queries, current.keys or x:size(-2))
    if current.attend then
      local places = neap.arange(1, bias:size(-1), { device = x.device })
      current.bias = masks.both(bias, places:le(queries:unsqueeze(2)))
    else
      mask = masks.both(bias, mask)
    end
  end
  local mark = core.mark()
  for i = 1, table.maxn(self.blocks) do
    local block = self.blocks[i] or check.fail("blocks", "%d is missing; use table.remove", i)
    x = current.recompute and neap.recompute(call_block, block, x, mask, states, states_mask)
      or call_block(block, x, mask, states, states_mask)
    if module.stock_name(self) then core.keep(mark, x) end
  end
  return self.norm(x)
end)

---@param count integer
---@param block fun(): Module
---@param norm fun(): Module
---@param dropout number
function layers.Stack:init(count, block, norm, dropout)
  self.dropout, self.blocks = nn.Dropout(dropout), {}
  for i = 1, count do
    self.blocks[i] = block()
  end
  self.norm = norm()
end

return layers
