-- Reads the files that Transformers keeps beside a tokenizer.json, as Transformers 5 does.
local added = require "neap.tokenizer.added"
local check = require "neap.base.check"
local classes = require "neap.tokenizer.classes"
local json = require "neap.io.json"
local kinds = require "neap.tokenizer.kinds"
local stages = require "neap.tokenizer.stages"

local settings = {}

local refuse = stages.refuse

local CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
local TEMPLATE = "chat_template.json"
local FORCES_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"

local NAMES, PLAIN = classes.NAMES, classes.PLAIN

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
---@param default string if neither file names one
---@return neap.TokenizerClass? class nil for one that neap does not know
---@return any name
local function find_class(config, read_model, default)
  local name = config.tokenizer_class
  if not is_set(name) then
    local model = read_model()
    name = is_set(model.tokenizer_class) and model.tokenizer_class or model.model_type or default
  end
  return classes.BY_NAME[tostring(name):gsub("Fast$", ""):gsub("Tokenizer$", "")], name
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
---@field max_length integer?
---@field pads_left boolean
---@field truncates_left boolean
---@field is_changed boolean whether the description's added tokens or pre-tokenizer were

---@class neap.TokenizerConfig
---@field config table tokenizer_config.json, with the special tokens of the other files
---@field class neap.TokenizerClass?
---@field keys string[] of `config`, which may name special tokens
---@field has_own_parts boolean whether the class put any in the description

---Reads the configuration, and gives a description the parts that its class has for such a model.
---Raises a bare message if it cannot.
---@param description table a tokenizer.json whose model is checked
---@param files table<string, string> by name
---@param read_model fun(): table gives the config.json beside them
---@param is_bare boolean? whether the model is all there is, from a vocab.txt
---@return neap.TokenizerConfig
function settings.prepare(description, files, read_model, is_bare)
  local config = read_object(files[CONFIG], CONFIG)
  local class, name = PLAIN, nil ---@type neap.TokenizerClass?, any
  if files[CONFIG] or is_bare then
    class, name = find_class(config, read_model, is_bare and "Bert" or "PreTrained")
  end
  refuse_the_rest(config, class, read_model)
  local keys = gather_special(config, files)
  for role, token in pairs((class or PLAIN).tokens) do
    if config[role] == nil then config[role] = token end
  end
  if config.pad_token == nil and json.is_object(description.padding) then
    config.pad_token = description.padding.pad_token
  end
  local has_own_parts = class ~= nil and class.kind == kinds.name(description.model)
  if class and has_own_parts then
    class.set_parts(description, config)
    local names = class.has_types and { "input_ids", "token_type_ids", "attention_mask" } or nil
    config.model_input_names = config.model_input_names or names
  elseif is_bare then
    refuse("a vocab.txt is not supported for the tokenizer_class %s", check.describe(name))
  end
  return { config = config, class = class, keys = keys, has_own_parts = has_own_parts }
end

---@param config table
---@param key string
---@param part any of a tokenizer.json, whose direction is the default
---@return boolean
local function is_left(config, key, part)
  local side = config[key]
    or json.is_object(part) and part.direction == "Left" and "left"
    or "right"
  if side ~= "left" and side ~= "right" then
    refuse("%s, in %s, must be left or right", key, CONFIG)
  end
  return side == "left"
end

---Transformers writes 10^30 where there is no limit.
---@param config table
---@return integer?
local function max_length_of(config)
  local length = config.model_max_length or config.max_len
  return type(length) == "number" and length >= 1 and length < 2 ^ 31 - 1 and math.floor(length)
    or nil
end

---Changes a description's tokens as the files beside it ask. Raises a bare message if it cannot.
---@param description table a tokenizer.json that is known to be sound
---@param size integer its highest id, from 1
---@param files table<string, string> by name
---@param prepared neap.TokenizerConfig
---@return neap.TokenizerSettings
function settings.apply(description, size, files, prepared)
  local config, class, keys = prepared.config, prepared.class, prepared.keys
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
    cleans_up = is_set(config.clean_up_tokenization_spaces)
      and (kinds.name(description.model) ~= "BPE" or is_set(config[FORCES_CLEAN_UP])),
    max_length = max_length_of(config),
    pads_left = is_left(config, "padding_side", description.padding),
    truncates_left = is_left(config, "truncation_side", description.truncation),
    chat_template = templates.default,
    templates = templates,
    is_changed = before ~= json.encode { tokens.list, description.pre_tokenizer },
  }
end

return settings
