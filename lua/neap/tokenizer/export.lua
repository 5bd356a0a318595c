-- The files of a tokenizer in a model's folder, from which Transformers gets the ids that neap does.
local added = require "neap.tokenizer.added"
local json = require "neap.io.json"
local stages = require "neap.tokenizer.stages"

local QWEN2_PATTERN = [[(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|]]
  .. [[ ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+]]

-- Fields that neap did not follow, and that some version of Transformers would.
local DROPPED = { "add_bos_token", "add_eos_token", "auto_map", "fix_mistral_regex" }

---@param description table
---@return boolean
local function splits_like_qwen2(description)
  local steps = stages.pre_tokenizers(description.pre_tokenizer)
  local normalizers = stages.normalizers(description.normalizer)
  return #normalizers == 1
    and normalizers[1].type == "NFC"
    and description.model.ignore_merges ~= true
    and #steps == 2
    and steps[1].type == "Split"
    and steps[1].behavior == "Isolated"
    and steps[1].pattern.Regex == QWEN2_PATTERN
    and steps[2].use_regex == false
end

---Beside a Qwen2, Transformers takes Qwen2Tokenizer whatever class is named. That has its own way
---to split and default special tokens, and it resets the flags of every token that `config` names.
---@param config table
---@param description table
local function hold_off_qwen2(config, description)
  local has_flags, extra = {}, json.list {}
  for _, token in pairs(config.added_tokens_decoder) do
    has_flags[token.content] = json.encode(token) ~= json.encode(added.read(token.content, ""))
  end
  for key, value in pairs(config) do
    if key:find "_token$" and has_flags[value] then config[key] = nil end
  end
  for _, content in ipairs(config.additional_special_tokens) do
    if not has_flags[content] then extra[#extra + 1] = content end
  end
  config.additional_special_tokens = extra
  for _, name in ipairs { "eos_token", "unk_token", "pad_token" } do
    config[name] = config[name] or json.null
  end
  -- In this file, the field only makes a class read all of tokenizer.json. It lets no code run.
  if not splits_like_qwen2(description) then config.trust_remote_code = true end
end

---@param files table<string, string> by name, as loaded
---@param settings neap.TokenizerSettings
---@param chat_template string?
---@param max_length integer?
---@param model_type string
---@return table<string, string> files
return function(files, settings, chat_template, max_length, model_type)
  local description = json.decode(files["tokenizer.json"])
  local config = json.decode(json.encode(settings.config))
  for _, key in ipairs(DROPPED) do
    config[key] = nil
  end
  if max_length ~= settings.max_length then
    config.model_max_length, config.max_len = max_length, nil
  end
  -- The class of a model would keep only the vocab and the merges of tokenizer.json.
  config.tokenizer_class = "PreTrainedTokenizerFast"
  config.model_input_names = config.model_input_names or { "input_ids", "attention_mask" }
  local byte_level = stages.byte_level(description)
  config.add_prefix_space = byte_level and byte_level.add_prefix_space == true
  config.clean_up_tokenization_spaces = settings.cleans_up
  config.added_tokens_decoder = {}
  for _, token in ipairs(settings.tokens) do
    config.added_tokens_decoder[tostring(token.id)] = added.read(token, "added_tokens")
  end
  for key, value in pairs(config) do -- the flags of each token are in added_tokens_decoder
    if key:find "_token$" and json.is_object(value) then config[key] = value.content end
  end
  for i, value in ipairs(config.additional_special_tokens) do
    config.additional_special_tokens[i] = added.content(value)
  end
  if model_type == "qwen2" then hold_off_qwen2(config, description) end

  local exported = {}
  for name, text in pairs(files) do
    exported[name] = not name:find "/" and text or nil -- named templates go in the config
  end
  local names = json.keys(settings.templates)
  if chat_template ~= settings.chat_template then
    exported["chat_template.jinja"], config.chat_template = chat_template, nil
    exported["chat_template.json"] = nil
  elseif #names > (chat_template and 1 or 0) then
    exported["chat_template.jinja"], config.chat_template = nil, json.list {}
    for i, name in ipairs(names) do
      config.chat_template[i] = { name = name, template = settings.templates[name] }
    end
  elseif not files["chat_template.jinja"] then
    config.chat_template = chat_template -- Transformers' tokenizers do not read chat_template.json
  end
  exported["tokenizer_config.json"] = json.encode(config, true)
  return exported
end
