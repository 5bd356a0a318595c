-- Whisper: two convolutions halve the frames of a log-mel spectrogram for an encoder with fixed
-- sinusoids, and a decoder with learned positions writes the text.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local layer = require "neap.nn.layer"
local layers = require "neap.models.seq2seq.layers"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local nn = require "neap.nn"
local seq2seq = require "neap.models.seq2seq"
local transformer = require "neap.models.transformer"

---@param c table<string, any>
---@return Tensor [S, C]
local function sinusoids(c)
  local placed, half = layer.placed(c), c.width / 2
  if half % 1 ~= 0 then check.fail("Whisper", "the width must be even, not %d", c.width) end
  if c.uninitialised then return neap.zeros({}, placed):expand(c.source_context, c.width) end
  local rates = (neap.linspace(0, 1, half, { dtype = "float64" }) * -math.log(10000)):exp()
  local angles = neap.arange(0, c.source_context - 1):unsqueeze(2) * rates
  return neap.cat({ angles:sin(), angles:cos() }, 2):to(c.dtype or "float32"):to(c.device or "cpu")
end

---From features [B, mels, 2S] to the first block's input [B, S, C].
local SoundFront = module.builtin(
  "SoundFront",
  layer.unary("SoundFront", function(self, x)
    if module.stock_name(self.conv1) == "Conv1d" then x = x:to(self.conv1.weight.dtype) end
    return self.conv2(self.conv1(x):gelu()):gelu():transpose(2, 3):contiguous() + self.positions
  end)
)

---@param c table<string, any>
function SoundFront:init(c)
  self.conv1 = nn.Conv1d(c.mels, c.width, 3, layer.inherit(c, { padding = 1 }))
  self.conv2 = nn.Conv1d(c.width, c.width, 3, layer.inherit(c, { padding = 1, stride = 2 }))
  self.positions = core.pin(sinusoids(c))
end

---@param self Module
---@param c table<string, any>
local function init(self, c)
  local attention = layer.inherit(c, { bias = true, dropout = c.dropout })
  local function norm() return nn.LayerNorm(c.width, layer.inherit(c)) end
  local function mlp(hidden) return transformer.MLP(c.width, hidden, c.activation, layer.inherit(c)) end
  self.encoder = layers.Stack(c.layers, function()
    local own = nn.SelfAttention(c.width, c.heads, attention)
    return transformer.Block(norm, own, mlp(c.hidden), c.dropout)
  end, norm, c.dropout)
  self.encoder.front = SoundFront(c)
  self.tokens = nn.Embedding(c.vocab, c.width, layer.inherit(c))
  self.positions = nn.Embedding(c.context, c.width, layer.inherit(c))
  self.decoder = layers.Stack(
    c.decoder_layers,
    function()
      return layers.CrossBlock(norm, c.width, c.decoder_heads, attention, mlp(c.decoder_hidden))
    end,
    norm,
    c.dropout
  )
  self.head = transformer.head(c)
end

local read_options = check.options("Whisper", { mask = { "tensor" } })

---@param self Module
---@param features Tensor [B, mels, 2S]
---@param given table?
---@return Tensor states [B, S, C]
local function encode(self, features, given)
  local mels, frames = self.config.mels, 2 * self.config.source_context
  local shape = check.argument("Whisper", "the features", "tensor", features).shape
  if
    not dtype.is_float(features.dtype)
    or #shape ~= 3
    or shape[2] ~= mels
    or shape[3] ~= frames
  then
    local format = "the features are %s %s; it needs floats [B, %d, %d], as from audio.preprocessor"
    check.fail("Whisper", format, features.dtype, check.shape_text(shape), mels, frames)
  elseif read_options(given).mask then
    check.fail("Whisper", "the encoder takes no mask: it hears the padding as silence")
  end
  return (seq2seq.through(self, self.encoder, features))
end

---@param name string
---@return function method which is read on first use
local function of_transcription(name)
  return function(...)
    return check.conclude(true, require("neap.models.seq2seq.transcription")[name](...))
  end
end

---@param model Module
---@param c table<string, any>
local function measure(model, c)
  local encoder, decoder = model.encoder.blocks, model.decoder.blocks
  c.layers, c.decoder_layers, c.tied = #encoder, #decoder, not model.head
  c.vocab, c.context = #model.tokens.weight, #model.positions.weight
  c.hidden, c.decoder_hidden = #encoder[1].mlp.up.weight, #decoder[1].mlp.up.weight
  c.activation = encoder[1].mlp.activation
end

---@type table<string, string|string[]>
local WEIGHTS = {
  ["encoder.front.conv1"] = "encoder.conv1",
  ["encoder.front.conv2"] = "encoder.conv2",
  ["encoder.front.positions"] = "encoder.embed_positions.weight",
  tokens = "decoder.embed_tokens",
  positions = "decoder.embed_positions",
  head = "/proj_out",
}
for _, stack in ipairs { "encoder", "decoder" } do
  for part, names in pairs {
    norm1 = { "self_attn_layer_norm" },
    ["attention.qkv"] = { "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj" },
    ["attention.out"] = { "self_attn.out_proj" },
    cross_norm = { "encoder_attn_layer_norm" },
    ["cross.q"] = { "encoder_attn.q_proj" },
    ["cross.kv"] = { "encoder_attn.k_proj", "encoder_attn.v_proj" },
    ["cross.out"] = { "encoder_attn.out_proj" },
    norm2 = { "final_layer_norm" },
    ["mlp.up"] = { "fc1" },
    ["mlp.down"] = { "fc2" },
  } do
    for i, name in ipairs(names) do
      names[i] = stack .. ".layers.#." .. name
    end
    WEIGHTS[stack .. ".blocks.#." .. part] = names
  end
  WEIGHTS[stack .. ".norm"] = stack .. ".layer_norm"
end

local Whisper = seq2seq.class({
  name = "Whisper",
  model_type = "whisper",
  prefix = "model.",
  fields = {
    vocab = { "vocab_size", "size", 51865 },
    mels = { "num_mel_bins", "size", 80 },
    source_context = { "max_source_positions", "size", 1500 },
    context = { "max_target_positions", "size", 448 },
    width = { "d_model", "size", 384 },
    layers = { "encoder_layers", "size", 4 },
    heads = { "encoder_attention_heads", "size", 6 },
    hidden = { "encoder_ffn_dim", "size", 1536 },
    decoder_layers = { "decoder_layers", "size", 4 },
    decoder_heads = { "decoder_attention_heads", "size", 6 },
    decoder_hidden = { "decoder_ffn_dim", "size", 1536 },
    activation = { "activation_function", "string", "gelu" },
    tied = { "tie_word_embeddings", "boolean", true },
    start = { "decoder_start_token_id", "id", 50258 },
  },
  options = { speech = { "table" } },
  free = "speech",
  rates = "dropout attention_dropout",
  fixed = { scale_embedding = { false }, is_causal = { false } },
  task = "automatic-speech-recognition",
  tasks = {
    ["automatic-speech-recognition"] = {
      "WhisperForConditionalGeneration",
      copies = { ["proj_out.weight"] = "decoder.embed_tokens.weight" },
    },
  },
  weights = WEIGHTS,
  absent = { "k_proj%.bias$" }, -- it adds the same to every score of a query
  init = init,
  measure = measure,
  write = function(c, published) published.num_hidden_layers = c.layers end,
}, {
  encode = encode,
  generate = of_transcription "generate",
  transcribe = of_transcription "transcribe",
})

return { Whisper = Whisper }
