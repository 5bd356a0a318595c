-- Between the config.json of Transformers and the options of a model.
local check = require "neap.base.check"
local json = require "neap.io.json"
local rotary = require "neap.models.rotary"

local config = {}

---@class neap.Family
---@field class string in neap.models
---@field architecture string in Transformers
---@field fields table<string, { [1]: string, [2]: string, [3]: any }> option -> field, kind, default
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
    fixed = {
      hidden_act = { "silu", "swish" },
      attention_bias = { false },
      mlp_bias = { false },
      use_sliding_window = { false },
      partial_rotary_factor = { 1 },
      quantization_config = {},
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
    },
    fixed = {
      activation_function = { "gelu_new", "gelu_pytorch_tanh", "gelu_fast" },
      scale_attn_weights = { true },
      scale_attn_by_inverse_layer_idx = { false },
      add_cross_attention = { false },
      tie_word_embeddings = { true },
      quantization_config = {},
    },
  },
  llama = llama_like("Llama", 2048),
  qwen2 = llama_like("Qwen2", 32768, 32),
  qwen3 = llama_like("Qwen3", 32768, 32, 128),
}

-- The options that follow from the others when their field is null.
local IS_DERIVED = { hidden = true, kv_heads = true, head_dim = true }

---@param value any
---@return any
local function given(value)
  if value ~= json.null then return value end
end

---@param path string
---@param field string
---@param value any
---@param allowed any[]
local function check_fixed(path, field, value, allowed)
  for _, each in ipairs(allowed) do
    if value == each then return end
  end
  if given(value) == nil then return end
  local shown = type(value) == "table" and "" or " = " .. check.describe(value)
  check.fail("load", "%s: %s%s is not supported", path, field, shown)
end

---Transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters.
---@param path string
---@param published table
---@param options table
local function read_rope(path, published, options)
  local rope = given(published.rope_scaling) or given(published.rope_parameters) or {}
  check.argument("load", path .. ": rope_parameters", "table", rope)
  local kind = given(rope.rope_type) or given(rope.type)
  check_fixed(path, "rope_type", kind, { "default", "llama3" })
  check_fixed(path, "partial_rotary_factor", rope.partial_rotary_factor, { 1 })
  for _, layer_type in ipairs(json.is_list(published.layer_types) and published.layer_types or {}) do
    check_fixed(path, "layer_types", layer_type, { "full_attention" })
  end
  local base = given(rope.rope_theta) or given(published.rope_theta) or 1e4
  if type(base) ~= "number" or base <= 0 then
    check.fail("load", "%s: rope_theta must be a number above 0", path)
  end
  options.rope_base = base
  if kind ~= "llama3" then return end
  options.rope_scaling = {}
  for _, key in ipairs(rotary.SCALING) do
    options.rope_scaling[key] = check.argument("load", path .. ": " .. key, "amount", rope[key])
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
  for field, allowed in pairs(family.fixed) do
    check_fixed(path, field, published[field], allowed)
  end
  local options = {}
  for option, entry in pairs(family.fields) do
    local field, kind, default = unpack(entry)
    local value = published[field]
    if value == nil then value = default end
    if value ~= json.null or not IS_DERIVED[option] then
      options[option] = check.argument("load", path .. ": " .. field, kind, given(value))
    end
  end
  if family.class ~= "GPT2" then read_rope(path, published, options) end
  return family.class, options
end

---The stop tokens that a config.json or generation_config.json names, from 1.
---@param path string for messages
---@param published table
---@param vocab integer
---@return integer[]?
function config.read_stop(path, published, vocab)
  local ids, stop = given(published.eos_token_id), {}
  if ids == nil then return nil end
  check.argument("load", path .. ": eos_token_id", "wholes", ids)
  for _, id in ipairs(type(ids) == "number" and { ids } or ids) do
    stop[#stop + 1] = id >= 0 and id < vocab and id + 1 or nil
  end
  return stop
end

---@param model Module
---@return any eos_token_id
function config.write_stop(model)
  local stop, ids = model.config.stop or {}, {}
  for i, id in ipairs(type(stop) == "number" and { stop } or stop) do
    ids[i] = id - 1
  end
  return #ids > 1 and ids or ids[1] or json.null
end

---@param model Module
---@return string
local function model_type(model)
  local c = model.config
  if c.qk_norm and c.qkv_bias then
    check.fail("save", "Transformers has no model with both qk_norm and qkv_bias")
  end
  return model.positions and "gpt2" or c.qk_norm and "qwen3" or c.qkv_bias and "qwen2" or "llama"
end

---Brings `published` up to date with a model.
---@param model Module
---@param published table
function config.write(model, published)
  local kind, c, block = model_type(model), model.config, model.blocks[1]
  local family = FAMILIES[kind]
  local actual = {
    layers = #model.blocks,
    hidden = block.mlp.down.weight:size(2),
    kv_heads = block.attention.kv_heads,
    head_dim = block.attention.head_dim,
  }
  for option, entry in pairs(family.fields) do
    published[entry[1]] = actual[option] or c[option]
  end
  published.model_type, published.architectures = kind, { family.architecture }
  published.tie_word_embeddings = model.head == nil
  published.bos_token_id = published.bos_token_id or json.null
  published.eos_token_id = published.eos_token_id or config.write_stop(model)
  published.layer_types = nil
  if kind == "gpt2" then
    for _, field in ipairs { "attn_pdrop", "embd_pdrop", "resid_pdrop" } do
      published[field] = published[field] or c.dropout
    end
    return
  end
  -- The older spelling, which both versions read.
  published.rope_parameters, published.rope_theta = nil, c.rope_base
  published.rope_scaling = c.rope_scaling and { rope_type = "llama3" }
  for key, value in pairs(c.rope_scaling or {}) do
    published.rope_scaling[key] = value
  end
end

return config
