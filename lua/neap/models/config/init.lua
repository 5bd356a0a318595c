-- Between the config.json of Transformers and the options of a model.
local FAMILIES = require "neap.models.config.families"
local check = require "neap.base.check"
local fields = require "neap.models.config.fields"
local generation = require "neap.models.generation"
local json = require "neap.io.json"
local mapping = require "neap.models.mapping"
local rope = require "neap.models.config.rope"

local check_fixed, given, read = fields.check_fixed, fields.given, fields.read

local config = {}

---The same as a family's `fixed`, for fields that Transformers reads in any language model.
local FIXED = {
  is_encoder_decoder = { false },
  kv_sharing_modes = {},
  num_kv_shared_layers = { 0 },
  per_layer_config = {},
}

---With either, the cache of Transformers forgets older keys. Qwen has a switch for the first.
local WINDOWS = { "sliding_window", "attention_chunk_size" }

---Fields that may tell of the model as it was loaded, and that `write` has no need of.
local OUTDATED = [[
  auto_map attention_chunk_size is_causal layer_types original_max_position_embeddings
  rope_parameters sliding_window transformers_weights
]]

-- The options that follow from the others, or are off, when their field is null.
local IS_OPTIONAL = {
  hidden = true,
  kv_heads = true,
  head_dim = true,
  window = true,
  softcap = true,
  logit_softcap = true,
}

-- The families that Transformers has only with a width that divides among the heads.
local NEEDS_EVEN_HEADS = { Llama = true, Gemma2 = true, Gemma3 = true }

---@param path string
---@param published table
---@param family neap.Family
---@param options table
local function read_attention(path, published, family, options)
  local kinds = not options.full_layers and published.layer_types
  for _, layer_type in ipairs(json.is_list(kinds) and kinds or {}) do
    check_fixed(path, "layer_types", layer_type, { "full_attention" })
  end
  for _, field in ipairs(WINDOWS) do
    local window = published[field]
    local is_settled = field == "sliding_window"
      and (family.fields.window or family.class:find "^Qwen")
    if not is_settled and not (type(window) == "number" and window >= options.context) then
      check_fixed(path, field, window, {})
    end
  end
  if published.is_causal ~= nil then
    options.causal = read(path, "is_causal", "boolean", published.is_causal)
    if options.window then check_fixed(path, "is_causal", options.causal, { true }) end
  end
end

---The part for text of a Gemma 3 that also sees images. Any other is left as it is.
---@param published table
---@return table
function config.text_part(published)
  local text = published.model_type == "gemma3" and published.text_config ---@type any
  if not json.is_object(text) then return published end
  text.model_type = "gemma3_text"
  for field in ("eos_token_id quantization_config tie_word_embeddings"):gmatch "%S+" do
    if given(published[field]) ~= nil then text[field] = published[field] end
  end
  return text
end

---@param path string for messages
---@param published table
---@return string class
---@return table options
function config.read(path, published)
  local family = FAMILIES[published.model_type]
  if not family then
    local kind = check.describe(published.model_type)
    local known = check.key_list(FAMILIES) .. ", " .. check.key_list(mapping.FILES)
    check.fail("load", "%s: the model_type %s is not supported; neap has %s", path, kind, known)
  end
  for _, fixed in ipairs { fields.FIXED, FIXED, family.fixed } do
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
    if value ~= json.null or not IS_OPTIONAL[option] then
      options[option] = read(path, field, kind, value)
    end
  end
  if family.read then family.read(path, published, options) end
  read_attention(path, published, family, options)
  if family.ropes and not options.rope_base then
    rope.read(path, published, family.ropes, options)
  end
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
  read(path, "eos_token_id", "wholes", ids)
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
  local c, kind = model.options, nil
  for name, family in pairs(FAMILIES) do
    kind = family.class == model.class and name or kind
  end
  local family = FAMILIES[kind]
  if NEEDS_EVEN_HEADS[model.class] and c.width % c.heads ~= 0 then
    check.fail(
      "save",
      "Transformers has no %s whose width does not divide among its heads",
      model.class
    )
  elseif c.window and not c.causal then
    check.fail("save", "neap writes no %s that has a window and is not causal", model.class)
  end
  for field in OUTDATED:gmatch "%S+" do
    published[field] = nil
  end
  generation.clear(published, true)
  for option, entry in pairs(family.fields) do
    published[entry[1]] = entry[2] == "amount" and json.float(c[option]) or c[option]
  end
  if family.fields.window then published.sliding_window = c.window or json.null end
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
  if family.ropes then rope.write(model.class, c, family.ropes, published) end
  if family.write then family.write(c, published) end
end

return config
