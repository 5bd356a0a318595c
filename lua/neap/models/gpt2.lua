-- GPT-2: LayerNorm, GELU, learned positions and a tied head.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap"
local transformer = require "neap.models.transformer"

local nn = neap.nn

local MLP = nn.module "MLP"

---@param width integer
---@param hidden integer
---@param options table
function MLP:init(width, hidden, options)
  self.up = nn.Linear(width, hidden, options)
  self.down = nn.Linear(hidden, width, options)
end

---@param x Tensor
---@return Tensor
function MLP:forward(x) return self.down(self.up(x):gelu { approximate = "tanh" }) end

local GPT2 = transformer.class(
  "GPT2",
  "vocab context layers width heads",
  { bias = true, eps = 1e-5 },
  function(self, c)
    local function norm()
      return nn.LayerNorm(c.width, layer.placed(c, { bias = c.bias, eps = c.eps }))
    end
    self.tokens = nn.Embedding(c.vocab, c.width, layer.placed(c))
    self.positions = nn.Embedding(c.context, c.width, layer.placed(c))
    self.dropout = nn.Dropout(c.dropout)
    self.blocks = {}
    for i = 1, c.layers do
      local attention = nn.SelfAttention(
        c.width,
        c.heads,
        layer.placed(c, { causal = true, bias = c.bias, dropout = c.dropout })
      )
      local mlp = MLP(c.width, c.hidden or (4 * c.width), layer.placed(c, { bias = c.bias }))
      self.blocks[i] = transformer.Block(norm, attention, mlp, c.dropout)
    end
    self.norm = norm()
  end
)

---@param ids Tensor [B, T]
---@return Tensor logits [B, T, V]
function GPT2:forward(ids)
  local length, context = neap.size(ids, -1), self.config.context
  if length > context then
    check.fail("GPT2", "%d tokens are more than its context of %d", length, context)
  end
  local x = self.tokens(ids) + self.positions.weight:narrow(1, 1, length)
  return transformer.finish(self, self.dropout(x))
end

module.trust(MLP.forward, true)
module.trust(GPT2.forward, true)

return GPT2
