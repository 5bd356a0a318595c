-- T5: RMS norms, no biases, unscaled attention, and in place of positions a bias on each score, which
-- is learned for buckets of the distance. Version 1.1 and Flan gate their feed-forward networks, and
-- have a head of their own.
local check = require "neap.base.check"
local core = require "neap.core"
local fields = require "neap.models.config.fields"
local layer = require "neap.nn.layer"
local layers = require "neap.models.seq2seq.layers"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local nn = require "neap.nn"
local parts = require "neap.models.parts"
local seq2seq = require "neap.models.seq2seq"
local transformer = require "neap.models.transformer"

---@param x number
---@return number nearest in float32
local function single(x)
  local fraction, exponent = math.frexp(x)
  return math.ldexp((fraction * 2 ^ 24 + 2 ^ 52) - 2 ^ 52, exponent - 24)
end

---Half the buckets hold one distance each, and the rest grow by a factor. Some edges are whole
---numbers, so each step is rounded as it was in training.
---@param distance integer
---@param count integer of buckets
---@param farthest integer
---@return integer bucket from 1
local function bucket_of(distance, count, farthest)
  local exact = math.floor(count / 2)
  if distance < exact then return distance + 1 end
  local log = single(math.log(single(distance / exact)))
  local share = single(log / single(math.log(farthest / exact)))
  return math.min(exact + math.floor(single(share * (count - exact))) + 1, count)
end

---From the positions of the queries [T] and the number of keys S to a bias [H, T, S].
local RelativeBias = module.builtin("RelativeBias", function(self, queries, keys)
  local reach, buckets = math.min(self.max_distance, keys), {}
  local count = self.causal and #self.weight or math.floor(#self.weight / 2)
  for offset = -reach, reach do
    local distance = self.causal and math.max(-offset, 0) or math.abs(offset)
    local ahead = offset > 0 and not self.causal and count or 0
    buckets[offset + reach + 1] = ahead + bucket_of(distance, count, self.max_distance)
  end
  local whole = { dtype = "int64", device = queries.device }
  local by_offset = self.weight:t():index_select(2, neap.tensor(buckets, whole))
  local offsets = (neap.arange(1, keys, whole) - queries:unsqueeze(2)):clamp(-reach, reach)
  return by_offset:index_select(2, offsets:view(-1) + (reach + 1)):unflatten(2, #queries, keys)
end)

---@param c table<string, any>
---@param causal boolean
function RelativeBias:init(c, causal)
  if c.buckets < 4 or c.max_distance <= math.floor(c.buckets / 2) then
    check.fail("T5", "it needs 4 buckets or more, and a max_distance above half their number")
  end
  self.weight = layer.constant({ c.buckets, c.heads }, 0, c)
  self.max_distance, self.causal = c.max_distance, causal
end

local FeedForward = module.builtin(
  "FeedForward",
  layer.unary("FeedForward", function(self, x)
    local activate = transformer.activation(self.activation)
    if self.up then return self.down(self.dropout(activate(self.up(x)))) end
    local gate, value = self.gate_up(x):chunk(2, -1)
    return self.down(self.dropout(activate(gate) * value))
  end)
)

---@param c table<string, any>
function FeedForward:init(c)
  local linear = layer.inherit(c, { bias = false })
  transformer.activation(c.activation)
  self[c.gated and "gate_up" or "up"] = nn.Linear(c.width, (c.gated and 2 or 1) * c.hidden, linear)
  self.activation, self.dropout = c.activation, nn.Dropout(c.dropout)
  self.down = nn.Linear(c.hidden, c.width, linear)
end

---@param self Module
---@param c table<string, any>
local function init(self, c)
  local attention =
    layer.inherit(c, { head_dim = c.head_dim, bias = false, scale = 1, dropout = c.dropout })
  local function norm() return nn.RMSNorm(c.width, layer.inherit(c, { eps = c.eps })) end
  self.tokens = nn.Embedding(c.vocab, c.width, layer.inherit(c))
  self.encoder = layers.Stack(c.layers, function()
    local own = nn.SelfAttention(c.width, c.heads, attention)
    return transformer.Block(norm, own, FeedForward(c), c.dropout)
  end, norm, c.dropout)
  self.encoder.relative = RelativeBias(c, false)
  if c.task == "feature-extraction" then return end
  local function block() return layers.CrossBlock(norm, c.width, c.heads, attention, FeedForward(c)) end
  self.decoder = layers.Stack(c.decoder_layers or c.layers, block, norm, c.dropout)
  self.decoder.relative, self.head = RelativeBias(c, true), transformer.head(c)
  if c.scaled == nil then c.scaled = c.tied end
end

---Each matrix keeps the size of its input, and the queries hold the scale that attention lacks.
---@param model Module
local function initialise(model)
  local c = model.config
  for _, entry in ipairs(model:named_parameters()) do
    local name, x = entry[1], entry[2]:detach()
    if x.ndim > 1 then
      local inputs = name == "tokens.weight" and 1 or name:find "relative" and c.width or x:size(2)
      nn.init.normal_(x, { std = inputs ^ -0.5 })
    end
    if name:find "%.qk?v?%.weight$" then
      x:narrow(1, 1, c.heads * c.head_dim):mul_(c.head_dim ^ -0.5)
    end
  end
end

---@param self Module
---@param ids Tensor [B, S]
---@param ... any options: mask
---@return Tensor states [B, S, C]
local function encode(self, ids, ...)
  local mark = core.mark()
  local mask = seq2seq.mask_for(self, parts.ids(self, "the ids", ids), ...)
  return core.keep(mark, seq2seq.through(self, self.encoder, self.tokens(ids), mask))
end

---@param self Module
---@param ... any ids and options
---@return Tensor [B, C]
local function embed(self, ...)
  return (require("neap.models.vectors").embed(self, self.decoder and encode, ...))
end

---@param ... any
---@return Tensor|Tensor[]
local function generate(...)
  return check.conclude(true, require("neap.models.seq2seq.generate").from_ids(...))
end

local SHARED = "shared.weight"
local COPIES = {
  ["encoder.embed_tokens.weight"] = SHARED,
  ["decoder.embed_tokens.weight"] = SHARED,
  ["lm_head.weight"] = SHARED,
}

---Transformers 5 calls every head tied, and goes by the tensors.
---@param path string
---@param published table
---@param c table<string, any>
---@param tensors table<string, Tensor>
local function read(path, published, c, tensors)
  local kind =
    fields.read(path, "feed_forward_proj", "string", published.feed_forward_proj or "relu")
  if not fields.given(published.dense_act_fn) then
    c.activation = kind == "gated-gelu" and "gelu_new" or kind:gsub("^gated%-", "")
  end
  if fields.given(published.is_gated_act) == nil then c.gated = kind:find "^gated%-" ~= nil end
  if c.scaled == nil then c.scaled = c.tied end
  local head, shared = tensors["lm_head.weight"], tensors[SHARED]
  if c.tied and head and shared then
    c.tied = mapping.is_same(head.shape, shared.shape) and head:eq(shared):all():item()
  end
  for name in pairs(c.task == "feature-extraction" and tensors or {}) do
    if name:find "^decoder%." or name == "lm_head.weight" and shared then tensors[name] = nil end
  end
end

---@param model Module
---@param c table<string, any>
local function measure(model, c)
  local encoder, decoder = model.encoder, model.decoder
  c.layers, c.decoder_layers = #encoder.blocks, decoder and #decoder.blocks or c.decoder_layers
  c.vocab, c.eps = #model.tokens.weight, encoder.norm.eps
  if decoder then c.tied = not model.head end
  c.buckets, c.max_distance = #encoder.relative.weight, encoder.relative.max_distance
  local mlp = encoder.blocks[1].mlp
  c.hidden, c.activation, c.gated = mlp.down.weight:size(2), mlp.activation, not mlp.up
end

---@type table<string, string|string[]>
local WEIGHTS = { tokens = "shared", head = "lm_head" }
for stack, last in pairs { encoder = "1", decoder = "2" } do
  local own, cross, mlp = "0.SelfAttention.", "1.EncDecAttention.", last .. ".DenseReluDense."
  for part, names in pairs {
    norm1 = { "0.layer_norm" },
    ["attention.qkv"] = { own .. "q", own .. "k", own .. "v" },
    ["attention.out"] = { own .. "o" },
    cross_norm = { "1.layer_norm" },
    ["cross.q"] = { cross .. "q" },
    ["cross.kv"] = { cross .. "k", cross .. "v" },
    ["cross.out"] = { cross .. "o" },
    norm2 = { last .. ".layer_norm" },
    ["mlp.up"] = { mlp .. "wi" },
    ["mlp.gate_up"] = { mlp .. "wi_0", mlp .. "wi_1" },
    ["mlp.down"] = { mlp .. "wo" },
  } do
    for i, name in ipairs(names) do
      names[i] = stack .. ".block.#.layer." .. name
    end
    WEIGHTS[stack .. ".blocks.#." .. part] = names
  end
  WEIGHTS[stack .. ".relative"] = stack .. ".block.0.layer." .. own .. "relative_attention_bias"
  WEIGHTS[stack .. ".norm"] = stack .. ".final_layer_norm"
end

local T5 = seq2seq.class({
  name = "T5",
  model_type = "t5",
  prefix = "",
  fields = {
    vocab = { "vocab_size", "size", 32128 },
    layers = { "num_layers", "size", 6 },
    decoder_layers = { "num_decoder_layers", "size" },
    width = { "d_model", "size", 512 },
    hidden = { "d_ff", "size", 2048 },
    heads = { "num_heads", "size", 8 },
    head_dim = { "d_kv", "size", 64 },
    buckets = { "relative_attention_num_buckets", "size", 32 },
    max_distance = { "relative_attention_max_distance", "size", 128 },
    activation = { "dense_act_fn", "string", "relu" },
    gated = { "is_gated_act", "boolean", false },
    eps = { "layer_norm_epsilon", "amount", 1e-6 },
    tied = { "tie_word_embeddings", "boolean", true },
    scaled = { "scale_decoder_outputs", "boolean" },
    start = { "decoder_start_token_id", "id", 1 },
  },
  free = "scaled",
  rates = "dropout_rate",
  fixed = { is_decoder = { false } },
  task = "text2text-generation",
  tasks = {
    ["text2text-generation"] = {
      "T5ForConditionalGeneration",
      "T5WithLMHeadModel",
      copies = COPIES,
    },
    ["feature-extraction"] = { "T5EncoderModel", copies = COPIES },
  },
  weights = WEIGHTS,
  unused = { "EncDecAttention%.relative_attention_bias" },
  init = init,
  initialise = initialise,
  measure = measure,
  read = read,
  apart = "pooling",
  read_more = function(...) require("neap.models.pooling_files").read(...) end,
  write_more = function(...) return require("neap.models.pooling_files").write(...) end,
  write = function(c, published)
    local activation = c.gated and c.activation == "gelu_new" and "gelu" or c.activation
    published.feed_forward_proj = (c.gated and "gated-" or "") .. activation
    published.is_encoder_decoder = c.task ~= "feature-extraction"
  end,
}, { embed = embed, encode = encode, generate = generate })

return { T5 = T5 }
