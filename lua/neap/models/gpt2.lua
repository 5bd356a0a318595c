-- GPT-2: LayerNorm, GELU, learned positions and by default a tied head.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local neap = require "neap.ops"
local nn = require "neap.nn"
local parts = require "neap.models.parts"
local transformer = require "neap.models.transformer"

---@param self Module
---@param c table<string, any>
local function init(self, c)
  local function norm()
    return nn.LayerNorm(c.width, layer.inherit(c, { bias = c.bias, eps = c.eps }))
  end
  self.tokens = nn.Embedding(c.vocab, c.width, layer.inherit(c))
  self.positions = nn.Embedding(c.context, c.width, layer.inherit(c))
  self.dropout = nn.Dropout(c.dropout)
  self.blocks = {}
  for i = 1, c.layers do
    local attention = nn.SelfAttention(
      c.width,
      c.heads,
      layer.inherit(c, { causal = c.causal, bias = c.bias, dropout = c.dropout })
    )
    local mlp = transformer.MLP(
      c.width,
      c.hidden or (4 * c.width),
      "gelu_new",
      layer.inherit(c, { bias = c.bias })
    )
    self.blocks[i] = transformer.Block(norm, attention, mlp, c.dropout)
  end
  self.norm = norm()
  self.head = transformer.head(c)
end

---@param self Module
---@param ids Tensor [B, T]
---@param positions Tensor?
---@return Tensor [B, T, C]
local function embed(self, ids, positions)
  if positions then return self.dropout(self.tokens(ids) + self.positions(positions)) end
  local length, learned = neap.size(ids, -1), parts.weight_of(self.positions)
  if learned and length > #learned then
    check.fail("GPT2", "%d tokens are more than its context of %d", length, #learned)
  end
  -- The first rows are a view, whose gradient needs no sorting of ids.
  local added = learned and learned:narrow(1, 1, length)
    or self.positions(neap.arange(1, length, { device = ids.device }))
  return self.dropout(self.tokens(ids) + added)
end

return transformer.class(
  "GPT2",
  "vocab context layers width heads",
  { bias = true, eps = 1e-5 },
  init,
  embed
)
