-- What the language models share.
local check = require "neap.base.check"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap"

local nn = neap.nn

local transformer = {}

---The key under which a model keeps its decoder. It is no name, so the module system passes it by.
transformer.DECODER = {}

---A residual block: attention, then a feed-forward network, each behind a norm.
transformer.Block = nn.module "Block"

---@param norm fun(): Module
---@param attention Module
---@param mlp Module
---@param dropout number
function transformer.Block:init(norm, attention, mlp, dropout)
  self.norm1, self.attention = norm(), attention
  self.norm2, self.mlp = norm(), mlp
  self.dropout = nn.Dropout(dropout)
end

---@param x Tensor [B, T, C]
---@param attend neap.Attend?
---@return Tensor
function transformer.Block:forward(x, attend)
  x = x + self.dropout(self.attention(self.norm1(x), nil, attend))
  return x + self.dropout(self.mlp(self.norm2(x)))
end

module.trust(transformer.Block.forward, true)

---@param ... any
---@return Tensor|Tensor[]
local function generate(...) return (require "neap.models.generate"(...)) end

---A class of models made from one table of options.
---@param name string
---@param required string the options that must be given, apart by spaces
---@param options table<string, any> the others
---@param init fun(self: Module, config: table<string, any>)
---@return Module
function transformer.class(name, required, options, init)
  for key in required:gmatch "%S+" do
    options[key] = { "size" }
  end
  options.hidden, options.dropout, options.recompute = { "size" }, { "share", 0 }, false
  options.context, options.stop = { "size" }, { "wholes" }
  local class = layer.class(name, "", options, function(self, config)
    for key in required:gmatch "%S+" do
      check.argument(name, key, "size", config[key])
    end
    self.config = config
    init(self, config)
    if layer.is_blank then return end
    -- GPT-2's scheme: what is added to the residual stream shrinks with the depth.
    for _, entry in ipairs(self:named_parameters()) do
      local adds = entry[1]:find "%.out%." or entry[1]:find "%.down%."
      if entry[1]:find "bias$" then
        nn.init.zeros_(entry[2])
      elseif entry[2].ndim > 1 then
        nn.init.normal_(entry[2], { std = adds and 0.02 / math.sqrt(2 * config.layers) or 0.02 })
      end
    end
  end)
  local to = class.to
  function class:to(...)
    if module.is_module(self) then rawset(self, transformer.DECODER, nil) end -- it holds the old weights
    return to(self, ...)
  end
  class.generate = generate
  return class
end

---@param model Module
---@param x Tensor [..., C], from the last block
---@return Tensor logits [..., V]
function transformer.logits(model, x)
  return neap.linear(model.norm(x), (model.head or model.tokens).weight)
end

---Runs a model's blocks, its last norm and its head.
---@param model Module
---@param x Tensor [B, T, C]
---@param attend neap.Attend?
---@return Tensor logits [B, T, V]
function transformer.finish(model, x, attend)
  for _, block in ipairs(model.blocks) do
    x = model.config.recompute and neap.recompute(block, x, attend) or block(x, attend)
  end
  return transformer.logits(model, x)
end

return transformer
