-- The tokens that tell Whisper its language, its task and whether to give times: `config.speech`, its
-- form in generation_config.json, and the prefix that they make.
local check = require "neap.base.check"
local fields = require "neap.models.config.fields"
local json = require "neap.io.json"

local speech = {}

---The entries of `config.speech` that are the same in the file: kind and field.
local PLAIN = {
  language = { "string", "language" },
  task = { "string", "task" },
  timestamps = { "boolean", "return_timestamps" },
  max_initial_timestamp = { "count", "max_initial_timestamp_index" },
}

---Fields that would change the text, unless they are null or false.
local REFUSED = {
  "compression_ratio_threshold",
  "condition_on_prev_tokens",
  "force_unique_generate_call",
  "logprob_threshold",
  "no_speech_threshold",
}

local SPEC =
  { languages = { "table" }, tasks = { "table" }, forced = { "table" }, no_timestamps = { "size" } }
for name, entry in pairs(PLAIN) do
  SPEC[name] = { entry[1] }
end
for _, name in ipairs(REFUSED) do
  SPEC[name] = { "data" }
end

---@param caller string
---@param model Module
---@return table<string, any> its `config.speech`, checked
function speech.of(caller, model)
  local own = check.argument(caller, "config.speech", "table", model.config.speech or {})
  return check.options(caller, SPEC)(own)
end

---@param path string
---@param published table
---@param of_model table its config.json
---@param c table<string, any>
---@return table<string, any> for `config.speech`
function speech.read(path, published, of_model, c)
  local function id_of(field, id)
    if fields.read(path, field, "count", id) < c.vocab then return id + 1 end
    check.fail("load", "%s: %s has the id %.14g, past the vocabulary", path, field, id)
  end
  local function ids_by_name(field)
    local listed, ids = fields.filled(published[field]), {}
    if not listed or published.is_multilingual == false then return nil end
    for name, id in pairs(fields.read(path, field, "table", listed)) do
      ids[tostring(name):match "^<|(.*)|>$" or tostring(name)] = id_of(field, id)
    end
    return ids
  end
  local own = { languages = ids_by_name "lang_to_id", tasks = ids_by_name "task_to_id" }
  for name, entry in pairs(PLAIN) do
    local value = fields.given(published[entry[2]])
    if value ~= nil then own[name] = fields.read(path, entry[2], entry[1], value) end
  end
  for _, name in ipairs(REFUSED) do
    own[name] = fields.given(published[name]) or nil
  end
  local id = fields.given(published.no_timestamps_token_id)
  own.no_timestamps = id and id_of("no_timestamps_token_id", id)
  local FORCED = "forced_decoder_ids"
  local forced = fields.filled(published[FORCED]) or fields.filled(of_model[FORCED])
  for i, pair in ipairs(forced and fields.read(path, FORCED, "table", forced) or {}) do
    if type(pair) ~= "table" or pair[1] ~= i then
      check.fail("load", "%s: %s must give positions 1, 2 and so on", path, FORCED)
    end
    own.forced = own.forced or {}
    own.forced[i] = fields.given(pair[2]) and id_of(FORCED, pair[2]) or false
  end
  return own
end

---@param own table<string, any> from `speech.of`
---@param published table which is brought up to date
function speech.write(own, published)
  local function ids_by_name(format, ids)
    local written = {}
    for name, id in pairs(ids or {}) do
      written[format:format(name)] = id - 1
    end
    return next(written) and written or nil
  end
  published.lang_to_id = ids_by_name("<|%s|>", own.languages)
  published.task_to_id = ids_by_name("%s", own.tasks)
  if own.languages then published.is_multilingual = true end
  for name, entry in pairs(PLAIN) do
    published[entry[2]] = own[name]
  end
  for _, name in ipairs(REFUSED) do
    published[name] = own[name]
  end
  published.no_timestamps_token_id = own.no_timestamps and own.no_timestamps - 1
  local forced = {}
  for i, id in ipairs(own.forced or {}) do
    forced[i] = { i, id and id - 1 or json.null }
  end
  published.forced_decoder_ids = forced[1] and forced
end

---@param caller string
---@param own table<string, any>
---@param language string a code such as "fr", its token, or a name in English
---@return integer? id unless the model has only English
local function language_id(caller, own, language)
  local name = language:lower()
  local code = name:match "^<|(.*)|>$" or require("neap.models.seq2seq.languages")[name] or name
  if not own.languages and code == "en" then return nil end
  local format, known = "the model has no language %s; it has %s", own.languages or { en = false }
  return known[code] or check.fail(caller, format, check.describe(language), check.key_list(known))
end

---The decoder's first tokens, as Transformers chooses them.
---@param caller string
---@param model Module
---@param options table with a language and a task, or neither
---@param is_timed boolean
---@return (integer|false)[] ids where false stands for a language that is to be detected
function speech.prefix(caller, model, options, is_timed)
  local own = speech.of(caller, model)
  for _, name in ipairs(REFUSED) do
    local format =
      "the model's %s is not supported; to go without it, set model.config.speech.%s = nil"
    if own[name] then check.fail(caller, format, name, name) end
  end
  local language, task = options.language or own.language, options.task or own.task
  local chosen = own.forced or {}
  if language or task then
    local tasks = own.tasks or { transcribe = false }
    if tasks[task or "transcribe"] == nil then
      local format = "the model has no task %s; it has %s"
      check.fail(caller, format, check.describe(task), check.key_list(tasks))
    end
    local id = language and language_id(caller, own, language)
    if own.languages then chosen = { id or false, tasks[task or "transcribe"] } end
  end
  local ids = { model.config.start, own.languages and (chosen[1] or false) }
  for i = #ids, #chosen do
    ids[#ids + 1] = chosen[i] ~= own.no_timestamps and chosen[i] or nil
  end
  if is_timed and not own.no_timestamps then
    local format =
      "timestamps and long sounds need no_timestamps_token_id in generation_config.json"
    check.fail(caller, format)
  end
  ids[#ids + 1] = not is_timed and own.no_timestamps or nil
  return ids
end

return speech
