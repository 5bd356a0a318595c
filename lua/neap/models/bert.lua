-- BERT and its kin: learned positions, and a norm after each residual sum. DistilBERT has no token
-- types. RoBERTa and XLM-R number their positions from after the padding token's id.
local check = require "neap.base.check"
local context = require "neap.base.context"
local layer = require "neap.nn.layer"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local nn = require "neap.nn"
local parts = require "neap.models.parts"
local pass = require "neap.models.pass"
local transformer = require "neap.models.transformer"

local M = {}

local PostNormBlock = module.builtin("PostNormBlock", function(self, x, mask)
  x = self.norm1(x + self.dropout(pass.call_masked("attention", self.attention, x, mask)))
  return self.norm2(x + self.dropout(self.mlp(x)))
end)

---@param c table<string, any>
---@return Module
local function norm(c) return nn.LayerNorm(c.width, layer.inherit(c, { eps = c.eps or 1e-12 })) end

---@param c table<string, any>
function PostNormBlock:init(c)
  self.attention = nn.SelfAttention(c.width, c.heads, layer.inherit(c, { dropout = c.dropout }))
  self.norm1 = norm(c)
  self.mlp = transformer.MLP(c.width, c.hidden, c.activation, layer.inherit(c))
  self.norm2, self.dropout = norm(c), nn.Dropout(c.dropout)
end

local WordHead = module.builtin(
  "WordHead",
  function(self, x, words)
    return neap.linear(
      self.norm(transformer.activation(self.activation)(self.dense(x))),
      words,
      self.bias
    )
  end
)

---@param c table<string, any>
function WordHead:init(c)
  self.dense, self.norm = nn.Linear(c.width, c.width, layer.inherit(c)), norm(c)
  self.bias = layer.constant({ c.vocab }, 0, c)
  self.activation = c.pad and "gelu" or c.activation
end

---@param self Module
---@param c table<string, any>
local function init(self, c)
  self.tokens = nn.Embedding(c.vocab, c.width, layer.inherit(c))
  self.positions = nn.Embedding(c.context + (c.pad or 0), c.width, layer.inherit(c))
  self.types = c.types and nn.Embedding(c.types, c.width, layer.inherit(c))
  self.norm, self.dropout, self.blocks = norm(c), nn.Dropout(c.dropout), {}
  for i = 1, c.layers do
    self.blocks[i] = PostNormBlock(c)
  end
  if c.task == "text-classification" or c.pooler and c.task == "feature-extraction" then
    self.pooler = nn.Linear(c.width, c.width, layer.inherit(c))
  end
  if c.task == "fill-mask" then
    self.head = WordHead(c)
  elseif c.labels then
    self.head = nn.Linear(c.width, #c.labels, layer.inherit(c))
  end
end

---@param self Module
---@param ids Tensor [B, T]
---@param given table<string, Tensor>
---@return Tensor [B, T, C]
local function embed(self, ids, given)
  local pad, length, positions = self.config.pad, ids:size(-1), given.positions
  local learned = parts.weight_of(self.positions)
  if not positions and learned and length > #learned - (pad or 0) then
    local format = "%d tokens are more than its context of %d"
    check.fail(module.name(self), format, length, #learned - (pad or 0))
  end
  if pad then
    local is_text = ids:ne(pad)
    positions = (positions or is_text:cumsum(-1)) * is_text + pad
  end
  local x = self.tokens(ids)
  if self.types then
    x = x + self.types(given.types or neap.ones({ 1 }, { dtype = "int64", device = ids.device }))
  end
  x = x + self.positions(positions or neap.arange(1, length, { device = ids.device }))
  return self.dropout(self.norm(x))
end

local read_options =
  check.options("Bert", { mask = { "tensor" }, positions = { "tensor" }, types = { "tensor" } })

---@param self Module
---@param ids Tensor
---@param ... any options: mask, types and positions
---@return Tensor states [B, T, C]
local function encode(self, ids, ...)
  local given = pass.fit(module.name(self), read_options, parts.ids(self, "the ids", ids), ...)
  local x = embed(self, ids, given)
  return context.run(pass.masked(given.mask), transformer.through_blocks, self, x)
end

---@param self Module
---@param ... any
---@return Tensor
local function forward(self, ...)
  local x, task = encode(self, ...), self.config.task
  if task == "fill-mask" then return self.head(x, parts.tied_weight(self)) end
  if task == "text-classification" then
    x = self.pooler(x:select(-2, 1))
    x = self.config.types and x:tanh() or x:relu()
  end
  return self.head and self.head(self.dropout(x)) or x
end

---@param self Module
---@param ... any ids and options
---@return Tensor [B, C]
local function embed_texts(self, ...)
  return (require("neap.models.vectors").embed(self, self.head and encode, ...))
end

---@param model Module
---@param c table<string, any>
local function measure(model, c)
  c.layers, c.pooler = #model.blocks, c.pooler ~= nil and model.pooler ~= nil or nil
  c.vocab, c.context = #model.tokens.weight, #model.positions.weight - (c.pad or 0)
  c.types, c.eps = c.types and #model.types.weight, c.eps and model.norm.eps
  c.hidden, c.activation = #model.blocks[1].mlp.up.weight, model.blocks[1].mlp.activation
end

---@param title string that begins its architectures' names
---@param heads table<string, neap.PublishedNames> by task
---@param copies table<string, string> of the head that fills masks
---@return table<string, neap.Task>
local function tasks(title, heads, copies)
  return {
    ["feature-extraction"] = {
      title .. "Model",
      title .. "ForMaskedLM",
      title .. "ForPreTraining",
      is_bare = true,
    },
    ["text-classification"] = {
      title .. "ForSequenceClassification",
      weights = heads.text,
      is_labelled = true,
    },
    ["token-classification"] = {
      title .. "ForTokenClassification",
      weights = { head = "/classifier" },
      is_labelled = true,
    },
    ["question-answering"] = {
      title .. "ForQuestionAnswering",
      weights = { head = "/qa_outputs" },
      is_labelled = true,
    },
    ["fill-mask"] = {
      saved_as = title .. "ForMaskedLM",
      weights = heads.words,
      copies = copies,
      fixed = { tie_word_embeddings = { true } },
    },
  }
end

local WORDS = "embeddings.word_embeddings.weight"

---@param family table what sets one apart
---@return Module
local function class(family)
  family.task, family.apart = "feature-extraction", "pooling"
  family.init, family.forward, family.measure = init, forward, measure
  family.fields.problem_type, family.free = { "problem_type", "string" }, "problem_type"
  family.fixed = {
    position_embedding_type = { "absolute" },
    is_decoder = { false },
    is_causal = { false },
    add_cross_attention = { false },
  }
  family.unused =
    { "_ids$", "^pooler%.", "^cls%.", "^lm_head%.", "^vocab_", "classifier%.", "^qa_" }
  function family.depth(c) return c.layers end
  function family.read_more(...) require("neap.models.pooling_files").read(...) end
  function family.write_more(...) return require("neap.models.pooling_files").write(...) end
  local made = mapping.class(family)
  made.embed = embed_texts
  return made
end

---@param name string
---@param model_type string
---@param vocab integer
---@return table
local function like_bert(name, model_type, vocab)
  return {
    name = name,
    model_type = model_type,
    fields = {
      vocab = { "vocab_size", "size", vocab },
      context = { "max_position_embeddings", "size", 512 },
      types = { "type_vocab_size", "size", 2 },
      layers = { "num_hidden_layers", "size", 12 },
      width = { "hidden_size", "size", 768 },
      hidden = { "intermediate_size", "size", 3072 },
      heads = { "num_attention_heads", "size", 12 },
      activation = { "hidden_act", "string", "gelu" },
      eps = { "layer_norm_eps", "amount", 1e-12 },
    },
    options = { pooler = false },
    rates = "hidden_dropout_prob attention_probs_dropout_prob",
    weights = {
      tokens = "embeddings.word_embeddings",
      positions = "embeddings.position_embeddings",
      types = "embeddings.token_type_embeddings",
      norm = "embeddings.LayerNorm",
      ["blocks.#.attention.qkv"] = {
        "encoder.layer.#.attention.self.query",
        "encoder.layer.#.attention.self.key",
        "encoder.layer.#.attention.self.value",
      },
      ["blocks.#.attention.out"] = "encoder.layer.#.attention.output.dense",
      ["blocks.#.norm1"] = "encoder.layer.#.attention.output.LayerNorm",
      ["blocks.#.mlp.up"] = "encoder.layer.#.intermediate.dense",
      ["blocks.#.mlp.down"] = "encoder.layer.#.output.dense",
      ["blocks.#.norm2"] = "encoder.layer.#.output.LayerNorm",
      pooler = "pooler.dense",
    },
    read = function(_, _, c, tensors)
      c.pooler, c.context = tensors["pooler.dense.weight"] ~= nil, c.context - (c.pad or 0)
    end,
    write = function(c, published) published.max_position_embeddings = c.context + (c.pad or 0) end,
  }
end

local bert = like_bert("Bert", "bert", 30522)
bert.prefix = "bert."
bert.tasks = tasks("Bert", {
  text = { head = "/classifier" },
  words = {
    ["head.dense"] = "/cls.predictions.transform.dense",
    ["head.norm"] = "/cls.predictions.transform.LayerNorm",
    head = "/cls.predictions",
  },
}, {
  ["cls.predictions.decoder.weight"] = WORDS,
  ["cls.predictions.decoder.bias"] = "cls.predictions.bias",
})
M.Bert = class(bert)

for name, model_type in pairs { Roberta = "roberta", XLMRoberta = "xlm-roberta" } do
  local roberta = like_bert(name, model_type, name == "Roberta" and 50265 or 30522)
  roberta.prefix, roberta.fields.pad = "roberta.", { "pad_token_id", "id", 2 }
  roberta.tasks = tasks(name, {
    text = { pooler = "/classifier.dense", head = "/classifier.out_proj" },
    words = {
      ["head.dense"] = "/lm_head.dense",
      ["head.norm"] = "/lm_head.layer_norm",
      head = "/lm_head",
    },
  }, { ["lm_head.decoder.weight"] = WORDS, ["lm_head.decoder.bias"] = "lm_head.bias" })
  M[name] = class(roberta)
end

M.DistilBert = class {
  name = "DistilBert",
  model_type = "distilbert",
  prefix = "distilbert.",
  fields = {
    vocab = { "vocab_size", "size", 30522 },
    context = { "max_position_embeddings", "size", 512 },
    layers = { "n_layers", "size", 6 },
    width = { "dim", "size", 768 },
    hidden = { "hidden_dim", "size", 3072 },
    heads = { "n_heads", "size", 12 },
    activation = { "activation", "string", "gelu" },
  },
  rates = "dropout attention_dropout",
  tasks = tasks("DistilBert", {
    text = { pooler = "/pre_classifier", head = "/classifier" },
    words = {
      ["head.dense"] = "/vocab_transform",
      ["head.norm"] = "/vocab_layer_norm",
      head = "/vocab_projector",
    },
  }, { ["vocab_projector.weight"] = WORDS }),
  weights = {
    tokens = "embeddings.word_embeddings",
    positions = "embeddings.position_embeddings",
    norm = "embeddings.LayerNorm",
    ["blocks.#.attention.qkv"] = {
      "transformer.layer.#.attention.q_lin",
      "transformer.layer.#.attention.k_lin",
      "transformer.layer.#.attention.v_lin",
    },
    ["blocks.#.attention.out"] = "transformer.layer.#.attention.out_lin",
    ["blocks.#.norm1"] = "transformer.layer.#.sa_layer_norm",
    ["blocks.#.mlp.up"] = "transformer.layer.#.ffn.lin1",
    ["blocks.#.mlp.down"] = "transformer.layer.#.ffn.lin2",
    ["blocks.#.norm2"] = "transformer.layer.#.output_layer_norm",
  },
}

return M
