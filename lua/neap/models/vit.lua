-- The vision transformer: a picture's patches are tokens, behind one that stands for the whole.
local check = require "neap.base.check"
local context = require "neap.base.context"
local layer = require "neap.nn.layer"
local mapping = require "neap.models.mapping"
local neap = require "neap.ops"
local nn = require "neap.nn"
local parts = require "neap.models.parts"
local transformer = require "neap.models.transformer"

---@param sides integer|integer[]
---@return integer height
---@return integer width
local function both(sides)
  if type(sides) == "number" then return sides, sides end
  if #sides ~= 2 then check.fail("ViT", "size and patch must each be one number or two") end
  return sides[1], sides[2]
end

---@param self Module
---@param c table<string, any>
local function init(self, c)
  local function norm() return nn.LayerNorm(c.width, layer.inherit(c, { eps = c.eps })) end
  self.patches = nn.Conv2d(c.channels, c.width, c.patch, layer.inherit(c, { stride = c.patch }))
  local size, patch = { both(c.size) }, { both(c.patch) }
  local count = math.floor(size[1] / patch[1]) * math.floor(size[2] / patch[2])
  self.first = layer.constant({ 1, 1, c.width }, 0, c)
  self.positions = layer.constant({ 1, 1 + count, c.width }, 0, c)
  self.dropout, self.blocks = nn.Dropout(c.dropout), {}
  for i = 1, c.layers do
    local attention = nn.SelfAttention(c.width, c.heads, layer.inherit(c, { dropout = c.dropout }))
    if not c.qkv_bias then attention.qkv.bias = nil end
    local mlp = transformer.MLP(c.width, c.hidden, c.activation, layer.inherit(c))
    self.blocks[i] = transformer.Block(norm, attention, mlp, c.dropout)
  end
  self.norm = norm()
  if c.labels then
    self.head = nn.Linear(c.width, #c.labels, layer.inherit(c))
  elseif c.pooler then
    self.pooler = nn.Linear(c.width, c.pooler, layer.inherit(c))
  end
end

---@param self Module
---@param ... Tensor pixels [B, channels, H, W]
---@return Tensor logits [B, labels], or states [B, 1 + patches, C]
local function forward(self, ...)
  local pixels, height, width = parts.pixels(self, self.patches, ...), both(self.config.size)
  if pixels:size(3) ~= height or pixels:size(4) ~= width then
    local format = "the pictures are %d × %d; they must be %d × %d"
    check.fail("ViT", format, pixels:size(3), pixels:size(4), height, width)
  end
  local x = self.patches(pixels):flatten(3):transpose(2, 3)
  x = neap.cat({ self.first:expand(#x, -1, -1), x }, 2) + self.positions
  x = self.norm(context.run(nil, transformer.through_blocks, self, self.dropout(x)))
  return self.head and self.head(x:select(2, 1)) or x
end

local ViT = mapping.class {
  name = "ViT",
  model_type = "vit",
  prefix = "vit.",
  fields = {
    size = { "image_size", "wholes", 224 },
    patch = { "patch_size", "wholes", 16 },
    channels = { "num_channels", "size", 3 },
    layers = { "num_hidden_layers", "size", 12 },
    width = { "hidden_size", "size", 768 },
    hidden = { "intermediate_size", "size", 3072 },
    heads = { "num_attention_heads", "size", 12 },
    activation = { "hidden_act", "string", "gelu" },
    eps = { "layer_norm_eps", "amount", 1e-12 },
    qkv_bias = { "qkv_bias", "boolean", true },
    pooler = { "pooler_output_size", "size" },
    problem_type = { "problem_type", "string" },
  },
  free = "problem_type",
  rates = "hidden_dropout_prob attention_probs_dropout_prob",
  fixed = { is_causal = { false } },
  task = "image-feature-extraction",
  tasks = {
    ["image-feature-extraction"] = { "ViTModel", is_bare = true },
    ["image-classification"] = { "ViTForImageClassification", is_labelled = true },
  },
  weights = {
    patches = "embeddings.patch_embeddings.projection",
    first = "embeddings.cls_token",
    positions = "embeddings.position_embeddings",
    ["blocks.#.norm1"] = "encoder.layer.#.layernorm_before",
    ["blocks.#.attention.qkv"] = {
      "encoder.layer.#.attention.attention.query",
      "encoder.layer.#.attention.attention.key",
      "encoder.layer.#.attention.attention.value",
    },
    ["blocks.#.attention.out"] = "encoder.layer.#.attention.output.dense",
    ["blocks.#.norm2"] = "encoder.layer.#.layernorm_after",
    ["blocks.#.mlp.up"] = "encoder.layer.#.intermediate.dense",
    ["blocks.#.mlp.down"] = "encoder.layer.#.output.dense",
    norm = "layernorm",
    pooler = "pooler.dense",
    head = "/classifier",
  },
  renamed = {
    { "encoder%.layer%.", "layers." },
    { "attention%.attention%.([qkv])%a+", "attention.%1_proj" },
    { "attention%.output%.dense", "attention.o_proj" },
    { "intermediate%.dense", "mlp.fc1" },
    { "output%.dense", "mlp.fc2" },
  },
  unused = { "^pooler%.", "^classifier%.", "^decoder%.", "mask_token$" },
  init = init,
  forward = forward,
  depth = function(c) return c.layers end,
  read = function(_, _, c, tensors)
    c.pooler = tensors["pooler.dense.weight"] and (c.pooler or c.width)
  end,
  measure = function(model, c)
    c.layers, c.eps = #model.blocks, model.norm.eps
    c.pooler, c.channels = model.pooler and #model.pooler.weight, model.patches.weight:size(2)
    c.hidden, c.activation = #model.blocks[1].mlp.up.weight, model.blocks[1].mlp.activation
  end,
}

return { ViT = ViT }
