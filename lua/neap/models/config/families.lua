-- What the config.json of each family holds, by its model_type.
local check = require "neap.base.check"
local fields = require "neap.models.config.fields"
local json = require "neap.io.json"
local rope = require "neap.models.config.rope"

local check_fixed, given, read = fields.check_fixed, fields.given, fields.read

local MOST_LAYERS = 2 ^ 16

---@class neap.Family
---@field class string in neap.models
---@field architecture string in Transformers
---@field fields table<string, { [1]: string, [2]: string, [3]: any }> option -> field, kind, default
---@field aliases table<string, string> field -> another name for it, which wins
---@field fixed table<string, any[]> the values that other fields may have, if they are given
---@field ropes string[]? the rope_types that it may have, beside the default
---@field read fun(path: string, published: table, options: table)? what `fields` cannot say
---@field write fun(c: table<string, any>, published: table)? the same

---@param class string
---@param context integer
---@param kv_heads integer?
---@param head_dim integer?
---@return neap.Family
local function llama_like(class, context, kv_heads, head_dim)
  return {
    class = class,
    architecture = class .. "ForCausalLM",
    fields = {
      vocab = { "vocab_size", "size" },
      context = { "max_position_embeddings", "size", context },
      layers = { "num_hidden_layers", "size" },
      width = { "hidden_size", "size" },
      hidden = { "intermediate_size", "size" },
      heads = { "num_attention_heads", "size" },
      kv_heads = { "num_key_value_heads", "size", kv_heads or json.null },
      head_dim = { "head_dim", "size", head_dim or json.null },
      eps = { "rms_norm_eps", "amount", 1e-6 },
      tied = { "tie_word_embeddings", "boolean", false },
    },
    aliases = {},
    ropes = { "llama3" },
    fixed = {
      hidden_act = { "silu", "swish" },
      attention_bias = { false },
      mlp_bias = { false },
      use_sliding_window = { false },
      partial_rotary_factor = { 1 },
    },
  }
end

---@type table<string, neap.Family>
local FAMILIES = {
  gpt2 = {
    class = "GPT2",
    architecture = "GPT2LMHeadModel",
    fields = {
      vocab = { "vocab_size", "size", 50257 },
      context = { "n_positions", "size", 1024 },
      layers = { "n_layer", "size", 12 },
      width = { "n_embd", "size", 768 },
      hidden = { "n_inner", "size", json.null },
      heads = { "n_head", "size", 12 },
      eps = { "layer_norm_epsilon", "amount", 1e-5 },
      tied = { "tie_word_embeddings", "boolean", true },
    },
    aliases = {
      n_embd = "hidden_size",
      n_head = "num_attention_heads",
      n_layer = "num_hidden_layers",
      n_positions = "max_position_embeddings",
    },
    fixed = {
      activation_function = { "gelu_new", "gelu_pytorch_tanh", "gelu_fast" },
      scale_attn_weights = { true },
      scale_attn_by_inverse_layer_idx = { false },
      add_cross_attention = { false },
    },
  },
  llama = llama_like("Llama", 2048),
  qwen2 = llama_like("Qwen2", 32768, 32),
  qwen3 = llama_like("Qwen3", 32768, 32, 128),
}

local mistral = llama_like("Mistral", 131072, 8)
mistral.fields.window, mistral.fixed.layer_types = { "sliding_window", "size", 4096 }, {}

local phi = llama_like("Phi3", 4096)
phi.fields.window, phi.fields.eps[3] = { "sliding_window", "size", json.null }, 1e-5
phi.fixed.partial_rotary_factor, phi.fixed.layer_types, phi.ropes = nil, {}, { "longrope", "su" }
function phi.write(_, published) -- the default may lie outside the vocabulary
  published.pad_token_id = published.pad_token_id or json.null
end

---@param path string
---@param layers integer
---@param is_chosen fun(number: integer): boolean
---@return integer[] numbers of blocks, from 1
local function choose(path, layers, is_chosen)
  local numbers = {}
  if layers > MOST_LAYERS then check_fixed(path, "num_hidden_layers", layers, {}) end
  for i = 1, layers do
    numbers[#numbers + 1] = is_chosen(i) and i or nil
  end
  return numbers
end

local mixture = llama_like("Qwen3MoE", 32768, 4)
mixture.architecture, mixture.aliases.num_experts = "Qwen3MoeForCausalLM", "num_local_experts"
mixture.fields.experts = { "num_experts", "size", 128 }
mixture.fields.top_k = { "num_experts_per_tok", "size", 8 }
mixture.fields.expert_hidden = { "moe_intermediate_size", "size", 768 }
mixture.fields.normalize = { "norm_topk_prob", "boolean", false }

function mixture.read(path, published, options)
  local step, is_dense =
    read(path, "decoder_sparse_step", "size", published.decoder_sparse_step or 1), {}
  for _, i in ipairs(read(path, "mlp_only_layers", "shape", given(published.mlp_only_layers) or {})) do
    is_dense[i + 1] = true
  end
  options.dense_layers = choose(
    path,
    options.layers,
    function(i) return is_dense[i] or i % step > 0 end
  )
end

function mixture.write(c, published)
  published.decoder_sparse_step, published.mlp_only_layers = 1, json.list {}
  for i, number in ipairs(c.dense_layers) do
    published.mlp_only_layers[i] = number - 1
  end
end

local FULL, SLIDING = "full_attention", "sliding_attention"

---@param path string
---@param published table
---@param options table
---@param period any of the layers that have no window, unless layer_types lists them
local function read_gemma(path, published, options, period)
  local kinds, scalar = given(published.layer_types), published.query_pre_attn_scalar or 256
  options.scale = read(path, "query_pre_attn_scalar", "size", scalar) ^ -0.5
  options.softcap = options.softcap or published.model_type == "gemma2" and 0 or nil
  options.logit_softcap = options.logit_softcap or 0
  read(path, "sliding_window", "size", options.window)
  if kinds and not (json.is_list(kinds) and #kinds == options.layers) then
    check.fail("load", "%s: layer_types must list %.14g layers", path, options.layers)
  end
  options.full_layers = choose(path, options.layers, function(i)
    if not kinds then return i % read(path, "sliding_window_pattern", "size", period) == 0 end
    check_fixed(path, "layer_types", kinds[i], { FULL, SLIDING })
    return kinds[i] == FULL
  end)
end

---@param c table<string, any>
---@param published table
local function write_gemma(c, published)
  local scalar = c.scale and c.scale ^ -2 or c.head_dim
  published.query_pre_attn_scalar = math.floor(scalar + 0.5)
  if not (math.abs(published.query_pre_attn_scalar / scalar - 1) < 1e-9 and (c.scale or 1) > 0) then
    check.fail("save", "Transformers needs a scale that is 1 over the root of a whole number")
  end
  published.layer_types, published.sliding_window_pattern = {}, nil
  for i = 1, c.layers do
    published.layer_types[i] = SLIDING
  end
  for _, i in ipairs(c.full_layers) do
    published.layer_types[i] = FULL
  end
  published.sliding_window = c.window or 4096
  published.rope_local_base_freq = json.float(c.local_rope_base)
  published.attn_logit_softcapping = (c.softcap or 0) > 0 and json.float(c.softcap) or json.null
  if c.logit_softcap == 0 then published.final_logit_softcapping = json.null end
end

---@param class string
---@param context integer
---@param logit_softcap any
---@return neap.Family
local function gemma_like(class, context, logit_softcap)
  local family = llama_like(class, context, 4, 256)
  local own, fixed = family.fields, family.fixed
  own.vocab[3], own.layers[3], own.width[3] = class == "Gemma2" and 256000 or 262208, 26, 2304
  own.hidden[3], own.heads[3], own.tied[3] = 9216, 8, true
  own.window = { "sliding_window", "size", 4096 }
  own.logit_softcap = { "final_logit_softcapping", "amount", logit_softcap }
  fixed.hidden_act, fixed.hidden_activation = nil, { "gelu_pytorch_tanh", "gelu_new" }
  fixed.use_bidirectional_attention, family.write = { false }, write_gemma
  return family
end

local gemma2 = gemma_like("Gemma2", 8192, 30)
gemma2.fields.softcap = { "attn_logit_softcapping", "amount", 50 }
function gemma2.read(path, published, options) read_gemma(path, published, options, 2) end

local gemma3 = gemma_like("Gemma3", 131072, json.null)
gemma3.fixed.attn_logit_softcapping, gemma3.ropes = {}, { "linear", "llama3" }

---Each kind of layer has its own rope_parameters, and rope_scaling adds to those of the full ones.
function gemma3.read(path, published, options)
  read_gemma(path, published, options, published.sliding_window_pattern or 6)
  local all = read(path, "rope_parameters", "table", given(published.rope_parameters) or {})
  local function settings_of(kind, base, scaling)
    local own = {}
    for _, each in ipairs { given(all[kind]) or {}, scaling } do
      for key, value in pairs(read(path, "rope_parameters", "table", each)) do
        own[key] = value
      end
    end
    return { rope_parameters = own, rope_theta = base }
  end
  for key in pairs(all) do
    if key ~= FULL and key ~= SLIDING then
      check_fixed(path, "rope_parameters." .. key, all[key], {})
    end
  end
  rope.read(path, settings_of(SLIDING, published.rope_local_base_freq), {}, options)
  options.local_rope_base = options.rope_base
  local full = settings_of(FULL, given(published.rope_theta) or 1e6, given(published.rope_scaling))
  rope.read(path, full, gemma3.ropes, options)
end

FAMILIES.mistral, FAMILIES.phi3, FAMILIES.qwen3_moe = mistral, phi, mixture
FAMILIES.gemma2, FAMILIES.gemma3_text = gemma2, gemma3

return FAMILIES
