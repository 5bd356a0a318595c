-- Reads the files that Transformers keeps beside a tokenizer.json, as Transformers 5 does.
local added = require "neap.tokenizer.added"
local check = require "neap.base.check"
local json = require "neap.io.json"
local stages = require "neap.tokenizer.stages"

local refuse = stages.refuse

local CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
local TEMPLATE = "chat_template.json"
local FORCES_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"

local END = "<|endoftext|>"

-- In the order in which Transformers gives ids to those that are new.
local NAMES =
  { "bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token" }

---@class neap.TokenizerClass
---@field tokens table<string, string> its default special tokens
---@field takes_prefix_space boolean? whether it reads add_prefix_space
---@field keeps_split boolean? with a prefix space; the others then split as GPT-2 does
---@field resets_flags boolean? of its special tokens

local PLAIN = { tokens = {} }
local GPT2 =
  { tokens = { bos_token = END, eos_token = END, unk_token = END }, takes_prefix_space = true }
local NEOX = {
  tokens = { bos_token = END, eos_token = END, unk_token = END, pad_token = "<|padding|>" },
  takes_prefix_space = true,
}
local QWEN = {
  tokens = { eos_token = END, unk_token = END, pad_token = END },
  takes_prefix_space = true,
  keeps_split = true,
  resets_flags = true,
}
local GEMMA = { tokens = {} }
for name in ("bos eos unk pad mask"):gmatch "%S+" do
  GEMMA.tokens[name .. "_token"] = "<" .. name .. ">"
end
local ROBERTA = { tokens = {}, takes_prefix_space = true }
for i, token in ipairs { "<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>" } do
  ROBERTA.tokens[NAMES[i]] = token
end

---By tokenizer_class with no "Fast" or "Tokenizer" at its end, and by model_type.
---@type table<string, neap.TokenizerClass>
local CLASSES = {
  PreTrained = PLAIN,
  TokenizersBackend = PLAIN,
  Bloom = PLAIN,
  Llama = PLAIN,
  Gemma = GEMMA,
  GPT2 = GPT2,
  CodeGen = GPT2,
  Whisper = GPT2,
  GPTNeoX = NEOX,
  Qwen2 = QWEN,
  Qwen3_5 = QWEN,
  Roberta = ROBERTA,
  Bart = ROBERTA,
  llama = PLAIN,
  mistral = PLAIN,
  phi3 = PLAIN,
  gemma2 = GEMMA,
  gemma3 = GEMMA,
  gemma3_text = GEMMA,
  gpt2 = GPT2,
  gpt_neox = NEOX,
  qwen2 = QWEN,
  qwen3 = QWEN,
  qwen3_moe = QWEN,
  roberta = ROBERTA,
  bart = ROBERTA,
}

-- The models whose split pattern fix_mistral_regex replaces.
local MISTRAL =
  { mistral = true, mistral3 = true, ministral = true, pixtral = true, voxtral = true }

---@param value any
---@return boolean whether it is true to Python
local function is_set(value)
  return value and value ~= "" and value ~= 0 and (type(value) ~= "table" or next(value) ~= nil)
    or false
end

---@param text string?
---@param name string
---@return table
local function read_object(text, name)
  local value, cause = json.decode(text or "{}")
  if value == nil then refuse("%s is not JSON: %s", name, cause) end
  return json.is_object(value) and value or refuse("%s is not a JSON object", name)
end

---@param config table
---@param read_model fun(): table
---@return neap.TokenizerClass? class nil for one that neap does not know
local function find_class(config, read_model)
  local name = config.tokenizer_class
  if not is_set(name) then
    local model = read_model()
    name = is_set(model.tokenizer_class) and model.tokenizer_class
      or model.model_type
      or "PreTrained"
  end
  return CLASSES[tostring(name):gsub("Fast$", ""):gsub("Tokenizer$", "")]
end

---@param config table
---@param class neap.TokenizerClass?
---@param read_model fun(): table
local function refuse_the_rest(config, class, read_model)
  for key in ("fast_tokenizer_files init_inputs language task predict_timestamps"):gmatch "%S+" do
    if is_set(config[key]) then refuse("%s, in %s, is not supported", key, CONFIG) end
  end
  local code = json.is_object(config.auto_map) and config.auto_map.AutoTokenizer
    or json.is_list(config.auto_map) and config.auto_map
  if is_set(code) and not class then
    refuse("auto_map, in %s, names Python code, which neap never runs", CONFIG)
  elseif is_set(config.fix_mistral_regex) and MISTRAL[read_model().model_type or "mistral"] then
    refuse("fix_mistral_regex, in %s, is not supported", CONFIG)
  end
end

---@param description table
---@param config table
---@param class neap.TokenizerClass?
local function set_prefix_space(description, config, class)
  local step, wanted = stages.byte_level(description), is_set(config.add_prefix_space)
  if not step or wanted == (step.add_prefix_space == true) then return end
  if not class and type(config.add_prefix_space) == "boolean" then
    local name = check.describe(config.tokenizer_class)
    refuse("add_prefix_space, in %s, is not supported for the tokenizer_class %s", CONFIG, name)
  elseif class and class.takes_prefix_space then
    step.add_prefix_space = wanted
    if not class.keeps_split then
      description.pre_tokenizer, step.use_regex = step, true
    end
  end
end

---The keys such as image_token in an object, in the order in which a text has them.
---@param object table
---@param text string
---@return string[]
local function token_keys(object, text)
  local keys, places = {}, {}
  for key, value in pairs(object) do
    if
      key:find "_token$" and (type(value) == "string" or json.is_object(value) and value.content)
    then
      keys[#keys + 1], places[key] = key, text:find('"' .. key .. '"', 1, true) or 0
    end
  end
  table.sort(keys, function(a, b) return places[a] < places[b] end)
  return keys
end

---Moves into `config` what special_tokens_map.json says, and the other names of its fields.
---@param config table
---@param files table<string, string>
---@return string[] keys that may name a special token, in the order that gives new ones their ids
local function gather_special(config, files)
  local map = config.added_tokens_decoder and {} or read_object(files[MAP], MAP)
  local keys = { unpack(NAMES) }
  local function take(object, text)
    for _, key in ipairs(token_keys(object, text or "")) do
      keys[#keys + 1], config[key] = key, object[key]
    end
  end
  take(map, files[MAP])
  take(config, files[CONFIG])
  if is_set(config.extra_special_tokens) and map.additional_special_tokens then
    config.additional_special_tokens = nil
  end
  local extra = json.list {}
  for _, name in ipairs { CONFIG, MAP } do
    local object = name == MAP and map or config
    local given = object.extra_special_tokens
    if json.is_object(given) then take(given, files[name]) end
    if not json.is_list(given) or #given == 0 then
      given = #extra == 0 and object.additional_special_tokens
    end
    if is_set(given) and not json.is_list(given) then
      refuse("additional_special_tokens, in %s, must be a list", name)
    end
    if is_set(given) then
      table.move(given --[[@as table]], 1, #given, #extra + 1, extra)
    end
  end
  config.extra_special_tokens, config.additional_special_tokens = nil, extra
  return keys
end

---@param config table
---@param keys string[]
---@return neap.AddedToken[] named
---@return neap.AddedToken[] extra
local function special_tokens(config, keys)
  local named, extra, is_seen = {}, {}, {}
  local function add(list, value, ...)
    local text = is_set(value) and json.encode(value)
    if text and not is_seen[text] then
      list[#list + 1], is_seen[text] = added.read(value, ...), true
    end
  end
  for _, key in ipairs(keys) do
    add(named, config[key], key, true)
  end
  for _, value in ipairs(config.additional_special_tokens) do
    add(extra, value, "extra_special_tokens or additional_special_tokens")
  end
  return named, extra
end

---@param decoder any
---@param is_named table<string, boolean>
---@return { id: integer, token: neap.AddedToken }[]
local function read_decoder(decoder, is_named)
  local numbered, place = {}, "added_tokens_decoder"
  if not json.is_object(decoder) then refuse("%s must be an object", place) end
  for key, value in pairs(decoder) do
    if not key:find "^%d+$" then refuse("%s has %s for an id", place, check.describe(key)) end
    local token = added.read(value, place, json.is_object(value) and is_named[value.content])
    numbered[#numbered + 1] = { id = tonumber(key), token = token }
  end
  return numbered
end

---@param ids table<string, any> as in added_tokens.json
---@param tokens neap.AddedTokens which have the last word on their own ids
---@param is_special table<string, boolean>
---@return { id: integer, token: neap.AddedToken }[]
local function read_ids(ids, tokens, is_special)
  local numbered, is_taken = {}, {}
  for _, token in ipairs(tokens.list) do
    is_taken[token.id] = true
  end
  for content, id in pairs(ids) do
    if type(id) ~= "number" then refuse("%s gives %s no id", ADDED, check.describe(content)) end
    if not is_taken[id] then
      local token = added.read({ content = content }, ADDED, is_special[content])
      numbered[#numbered + 1] = { id = id, token = token }
    end
  end
  return numbered
end

---@param tokens neap.AddedTokens
---@param config table
---@param class neap.TokenizerClass
---@param files table<string, string>
---@param keys string[] of `config`, which may name special tokens
local function add_tokens(tokens, config, class, files, keys)
  local special, extra = special_tokens(config, keys)
  local is_named, is_special = {}, {}
  for _, token in ipairs(special) do
    is_named[token.content] = true
  end
  for _, token in ipairs(table.move(extra, 1, #extra, #special + 1, special)) do
    is_special[token.content] = true
  end
  if config.added_tokens_decoder then
    tokens:put_numbered(read_decoder(config.added_tokens_decoder, is_named), "added_tokens_decoder")
  else
    tokens:put_numbered(read_ids(read_object(files[ADDED], ADDED), tokens, is_special), ADDED)
  end
  local is_new = {}
  for _, token in ipairs(special) do
    local held = tokens.by_content[token.content]
    is_new[token.content] = is_new[token.content] or not held
    if token.content ~= "" and (class.resets_flags or is_new[token.content]) then
      tokens:put(class.resets_flags and added.read(token.content, CONFIG) or token)
    elseif held and is_named[token.content] then
      held.special = true
    end
  end
end

---chat_template.json is a processor's file, so the tokenizer's own come first.
---@param config table
---@param files table<string, string>
---@return table<string, string> templates by name
local function read_templates(config, files)
  local given, templates = config.chat_template, { default = files["chat_template.jinja"] }
  for path, template in pairs(files) do
    local name = path:match "/(.+)%.jinja$"
    if name then templates[name] = template end
  end
  if next(templates) then return templates end
  if not is_set(given) then given = read_object(files[TEMPLATE], TEMPLATE).chat_template end
  if type(given) == "string" then return { default = given } end
  for name, entry in pairs(type(given) == "table" and given or {}) do
    if json.is_object(entry) then
      name, entry = entry.name, entry.template
    end
    if type(name) == "string" and type(entry) == "string" then templates[name] = entry end
  end
  return templates
end

---@class neap.TokenizerSettings
---@field config table tokenizer_config.json, with the special tokens of the other files
---@field tokens neap.AddedToken[]
---@field splits_special boolean unless `encode` is told otherwise
---@field cleans_up boolean whether decoding drops spaces before punctuation
---@field chat_template string?
---@field templates table<string, string> by name, with that one as "default"
---@field is_changed boolean whether the description was

---Changes a description as the files beside it ask. Raises a bare message if it cannot.
---@param description table a tokenizer.json that is known to be sound
---@param size integer its highest id, from 1
---@param files table<string, string> by name
---@param read_model fun(): table gives the config.json beside them
---@return neap.TokenizerSettings
return function(description, size, files, read_model)
  local config = read_object(files[CONFIG], CONFIG)
  local class = not files[CONFIG] and PLAIN or find_class(config, read_model)
  refuse_the_rest(config, class, read_model)
  local keys = gather_special(config, files)
  for name, token in pairs((class or PLAIN).tokens) do
    if config[name] == nil then config[name] = token end
  end
  if config.pad_token == nil and json.is_object(description.padding) then
    config.pad_token = description.padding.pad_token
  end

  local tokens = added.of(description, size)
  local before = json.encode { tokens.list, description.pre_tokenizer }
  set_prefix_space(description, config, class)
  add_tokens(tokens, config, class or PLAIN, files, keys)
  description.added_tokens = tokens.list
  local templates = read_templates(config, files)
  return {
    config = config,
    tokens = tokens.list,
    splits_special = is_set(config.split_special_tokens),
    cleans_up = is_set(config.clean_up_tokenization_spaces) and is_set(config[FORCES_CLEAN_UP]),
    chat_template = templates.default,
    templates = templates,
    is_changed = before ~= json.encode { tokens.list, description.pre_tokenizer },
  }
end
