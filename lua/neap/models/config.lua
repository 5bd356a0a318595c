-- Between the config.json of Transformers and the options of a model.
local check = require "neap.base.check"
local generation = require "neap.models.generation"
local json = require "neap.io.json"
local rotary = require "neap.nn.rotary"

local config = {}

---@class neap.Family
---@field class string in neap.models
---@field architecture string in Transformers
---@field fields table<string, { [1]: string, [2]: string, [3]: any }> option -> field, kind, default
---@field aliases table<string, string> field -> another name for it, which wins
---@field fixed table<string, any[]> the values that other fields may have, if they are given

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

---The same as a family's `fixed`, for fields that Transformers reads whatever the model.
local FIXED = {
  configuration_files = {},
  is_encoder_decoder = { false },
  kv_sharing_modes = {},
  num_kv_shared_layers = { 0 },
  per_layer_config = {},
  pruned_heads = {},
  quantization_config = {},
  transformers_weights = { "model.safetensors", "model.safetensors.index.json" },
}

---With either, the cache of Transformers forgets older keys. Qwen has a switch for the first.
local WINDOWS = { "sliding_window", "attention_chunk_size" }

---Fields that may tell of the model as it was loaded, and that `write` has no need of.
local OUTDATED = [[
  auto_map attention_chunk_size is_causal layer_types original_max_position_embeddings
  rope_parameters sliding_window transformers_weights
]]

-- The options that follow from the others when their field is null.
local IS_DERIVED = { hidden = true, kv_heads = true, head_dim = true }

---@param value any
---@return any
local function given(value)
  if value ~= json.null then return value end
end

---@param value any
---@return any value nil where Python would take it as false for being empty
local function filled(value)
  return value ~= json.null and (type(value) ~= "table" or next(value)) and value or nil
end

---@param path string
---@param field string
---@param value any
---@param allowed any[]
local function check_fixed(path, field, value, allowed)
  for _, each in ipairs(allowed) do
    if value == each then return end
  end
  if given(value) == nil or type(value) == "table" and not filled(value) then return end
  local shown = type(value) == "table" and "" or " = " .. check.describe(value)
  check.fail("load", "%s: %s%s is not supported", path, field, shown)
end

---Transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters.
---@param path string
---@param published table
---@param options table
local function read_rope(path, published, options)
  local field = filled(published.rope_scaling) and "rope_scaling" or "rope_parameters"
  local rope =
    check.argument("load", path .. ": " .. field, "table", filled(published[field]) or {})
  for key, value in pairs(rope) do
    if json.is_object(value) then check_fixed(path, field .. "." .. key, value, {}) end
  end
  local kind = given(rope.rope_type) or given(rope.type)
  check_fixed(path, field .. ".rope_type", kind, { "default", "llama3" })
  check_fixed(path, "partial_rotary_factor", rope.partial_rotary_factor, { 1 })
  local base = given(rope.rope_theta) or given(published.rope_theta) or 1e4
  if type(base) ~= "number" or base <= 0 then
    check.fail("load", "%s: rope_theta must be a number above 0", path)
  end
  options.rope_base = base
  if kind ~= "llama3" then return end
  local original = "original_max_position_embeddings"
  local scaling = { [original] = given(published[original]) or rope[original] or options.context }
  for _, key in ipairs(rotary.SCALING) do
    scaling[key] = check.argument("load", path .. ": " .. key, "amount", scaling[key] or rope[key])
  end
  options.rope_scaling = scaling
end

---@param path string
---@param published table
---@param options table
local function read_attention(path, published, options)
  for _, layer_type in ipairs(json.is_list(published.layer_types) and published.layer_types or {}) do
    check_fixed(path, "layer_types", layer_type, { "full_attention" })
  end
  for _, field in ipairs(WINDOWS) do
    local window = published[field]
    local is_off = field == "sliding_window" and published.model_type:find "^qwen"
    if not is_off and not (type(window) == "number" and window >= options.context) then
      check_fixed(path, field, window, {})
    end
  end
  if published.is_causal ~= nil then
    options.causal =
      check.argument("load", path .. ": is_causal", "boolean", given(published.is_causal))
  end
end

---@param path string for messages
---@param published table
---@return string class
---@return table options
function config.read(path, published)
  local family = FAMILIES[published.model_type]
  if not family then
    local kind, known = check.describe(published.model_type), check.key_list(FAMILIES)
    check.fail("load", "%s: the model_type %s is not supported; neap has %s", path, kind, known)
  end
  for _, fixed in ipairs { FIXED, family.fixed } do
    for field, allowed in pairs(fixed) do
      check_fixed(path, field, published[field], allowed)
    end
  end
  local options = {}
  for option, entry in pairs(family.fields) do
    local field, kind, default = unpack(entry)
    if published[family.aliases[field]] ~= nil then field = family.aliases[field] end
    local value = published[field]
    if value == nil then value = default end
    if value ~= json.null or not IS_DERIVED[option] then
      options[option] = check.argument("load", path .. ": " .. field, kind, given(value))
    end
  end
  read_attention(path, published, options)
  if family.class ~= "GPT2" then read_rope(path, published, options) end
  return family.class, options
end

---The stop tokens that a config.json or generation_config.json names, from 1.
---@param path string for messages
---@param published table
---@param vocab integer
---@return integer[]?
function config.read_stop(path, published, vocab)
  local ids = given(published.eos_token_id)
  if ids == nil then return nil end
  check.argument("load", path .. ": eos_token_id", "wholes", ids)
  return generation.read_ids(type(ids) == "number" and { ids } or ids, vocab)
end

---Brings the special tokens of either file up to date with a model.
---@param model Module
---@param vocab integer
---@param published table
function config.write_tokens(model, vocab, published)
  local stop, ids = check.argument("save", "config.stop", "wholes", model.config.stop or {}), {}
  for i, id in ipairs(type(stop) == "number" and { stop } or stop) do
    if id < 1 or id > vocab then
      check.fail("save", "the stop token %.14g is outside 1..%d", id, vocab)
    end
    ids[i] = id - 1
  end
  published.eos_token_id = #ids > 1 and ids or ids[1] or json.null
  for _, field in ipairs { "bos_token_id", "pad_token_id" } do
    if type(published[field]) == "number" and published[field] >= vocab then
      published[field] = json.null
    end
  end
end

---Brings `published` up to date with a model. With no dropout, it keeps the rates that it had.
---@param model neap.Live
---@param published table
function config.write(model, published)
  local kind, c = model.class:lower(), model.options
  local family = FAMILIES[kind]
  if kind == "llama" and c.width % c.heads ~= 0 then
    check.fail("save", "Transformers has no Llama whose width does not divide among its heads")
  end
  for field in OUTDATED:gmatch "%S+" do
    published[field] = nil
  end
  generation.clear(published, true)
  for option, entry in pairs(family.fields) do
    published[entry[1]] = entry[2] == "amount" and json.float(c[option]) or c[option]
  end
  for _, alias in pairs(family.aliases) do
    published[alias] = nil
  end
  published.model_type, published.architectures = kind, { family.architecture }
  published.bos_token_id = published.bos_token_id or json.null
  published.initializer_range = json.float(published.initializer_range)
  if not c.causal then published.is_causal = false end
  local rates = kind == "gpt2" and "attn_pdrop embd_pdrop resid_pdrop" or "attention_dropout"
  for field in rates:gmatch "%S+" do
    published[field] = c.dropout == 0 and published[field] or c.dropout
  end
  if kind == "gpt2" then return end
  if c.rope_scaling and c.rope_scaling.factors then
    check.fail("save", "Transformers has no place for the factors of rope_scaling")
  end
  -- The older spelling, which both versions read.
  published.rope_theta = json.float(c.rope_base)
  published.rope_scaling = c.rope_scaling and { rope_type = "llama3" }
  for key, value in pairs(c.rope_scaling or {}) do
    published.rope_scaling[key] = key:find "factor$" and json.float(value) or value
  end
end

return config
