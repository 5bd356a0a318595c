-- The settings of `generate`, and their form in the generation_config.json of Transformers.
local check = require "neap.base.check"
local json = require "neap.io.json"

local generation = {}

---The options that a model's `config.generation` may set: kind, field, and the value that does nothing.
local HONOURED = {
  max_tokens = { "count", "max_new_tokens" },
  max_length = { "size", "max_length" },
  min_tokens = { "count", "min_new_tokens" },
  min_length = { "count", "min_length", 0 },
  temperature = { "amount", "temperature" },
  top_k = { "size", "top_k", 0 },
  top_p = { "share", "top_p", 1 },
  min_p = { "share", "min_p", 0 },
  repetition_penalty = { "amount", "repetition_penalty", 1 },
  no_repeat_ngram_size = { "count", "no_repeat_ngram_size", 0 },
  suppress_tokens = { "shape", "suppress_tokens" },
  begin_suppress_tokens = { "shape", "begin_suppress_tokens" },
}
local LISTS_OF_IDS = { "suppress_tokens", "begin_suppress_tokens" }

---The other fields that change the tokens, each with the value that does nothing. The rest of
---Transformers' fields affect only its speed, what it returns besides tokens, or one of these.
local REFUSED = {
  assistant_ensemble_weight = json.null,
  bad_words_ids = json.null,
  cache_implementation = json.null, -- only "quantized" does
  constraints = json.null,
  dola_layers = json.null,
  encoder_no_repeat_ngram_size = 0,
  encoder_repetition_penalty = 1,
  epsilon_cutoff = 0,
  eta_cutoff = 0,
  exponential_decay_length_penalty = json.null,
  force_bos_token_to_be_generated = false,
  force_words_ids = json.null,
  forced_bos_token_id = json.null,
  forced_eos_token_id = json.null,
  guidance_scale = 1,
  max_time = json.null,
  num_beams = 1,
  num_return_sequences = 1,
  penalty_alpha = 0,
  remove_invalid_values = false,
  sequence_bias = json.null,
  stop_strings = json.null,
  token_healing = false,
  top_h = json.null,
  typical_p = 1,
  watermarking_config = json.null,
}

---Those of either kind that count only with `do_sample`.
local IS_FOR_DRAWS = {}
for name in ("temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff"):gmatch "%S+" do
  IS_FOR_DRAWS[name] = true
end

---Transformers refuses an integer in these.
local FLOATS = "temperature repetition_penalty encoder_repetition_penalty"

local THEIR_TOP_K = 50

---@return table<string, any> spec see `check.options`
function generation.options()
  local spec = {}
  for option, entry in pairs(HONOURED) do
    spec[option] = { entry[1] }
  end
  return spec
end

---@param options table
---@return number temperature
function generation.temperature(options)
  return options.temperature or ((options.top_k or options.top_p or options.min_p) and 1 or 0)
end

---@param caller string
---@param model Module
---@return table options a checked copy of those in its `config.generation`
---@return table refused the fields there that neap does not follow
function generation.of_model(caller, model)
  local options, refused = {}, {}
  local own = check.argument(caller, "config.generation", "table", model.config.generation or {})
  for name, value in pairs(own) do
    (REFUSED[name] ~= nil and refused or options)[name] = value
  end
  return check.options(caller, generation.options())(options), refused
end

---A call's options over the model's own.
---@param caller string
---@param model Module
---@param given table
---@return table
function generation.settle(caller, model, given)
  local options, refused = generation.of_model(caller, model)
  if given.max_length then options.max_tokens = nil end
  if given.top_k or given.top_p or given.min_p then
    options.temperature = options.temperature ~= 0 and options.temperature or nil
  end
  for name, value in pairs(given) do
    options[name] = value
  end
  options.temperature = generation.temperature(options)
  for _, name in ipairs(json.keys(refused)) do
    if options.temperature > 0 or not IS_FOR_DRAWS[name] then
      local message = "the model's %s is not supported; to go without it, set "
      check.fail(caller, message .. "model.config.generation.%s = nil", name, name)
    end
  end
  if options.repetition_penalty == 0 then
    check.fail(caller, "repetition_penalty must be above 0; 1 is none")
  end
  return options
end

---@param published integer[] from 0
---@param vocab integer
---@return integer[] ids from 1, without those that the model cannot give
function generation.read_ids(published, vocab)
  local ids = {}
  for _, id in ipairs(published) do
    ids[#ids + 1] = id >= 0 and id < vocab and id + 1 or nil
  end
  return ids
end

---@param ids integer[] from 1
---@return integer[] published from 0
local function write_ids(ids)
  local published = json.list {}
  for i, id in ipairs(ids) do
    published[i] = id - 1
  end
  return published
end

---@param path string for messages
---@param published table a generation_config.json, or the config.json of a model that has none
---@param vocab integer
---@return table settings for `config.generation`
function generation.read(path, published, vocab)
  local settings, draws = {}, published.do_sample == true
  local function active(field, idle)
    local value = published[field]
    local is_empty = value == json.null or type(value) == "table" and not next(value)
    if is_empty or value == idle or IS_FOR_DRAWS[field] and not draws then return nil end
    return value
  end
  for option, entry in pairs(HONOURED) do
    local kind, field, idle = unpack(entry --[[@as any[] ]])
    local value = active(field, idle)
    if value ~= nil then
      settings[option] = check.argument("load", path .. ": " .. field, kind, value)
    end
  end
  for field, idle in pairs(REFUSED) do
    settings[field] = active(field, idle)
  end
  if settings.cache_implementation ~= "quantized" then settings.cache_implementation = nil end
  for _, name in ipairs(LISTS_OF_IDS) do
    settings[name] = settings[name] and generation.read_ids(settings[name], vocab)
  end
  if draws then
    settings.temperature = settings.temperature or 1
    settings.top_k = published.top_k ~= 0 and (settings.top_k or THEIR_TOP_K) or nil
  end
  return settings
end

---Removes the fields that `read` would use.
---@param published table
---@param draws boolean? whether those that count only with `do_sample` must go in any case
function generation.clear(published, draws)
  draws = draws or published.do_sample == true
  local function clear(field)
    if draws or not IS_FOR_DRAWS[field] then published[field] = nil end
  end
  for _, entry in pairs(HONOURED) do
    clear(entry[2])
  end
  for field in pairs(REFUSED) do
    clear(field)
  end
  clear "do_sample"
end

---Brings `published` up to date with a model.
---@param model Module
---@param published table
function generation.write(model, published)
  local options, refused = generation.of_model("save", model)
  local draws = generation.temperature(options) > 0
  generation.clear(published, draws)
  for _, name in ipairs(LISTS_OF_IDS) do
    options[name] = options[name] and write_ids(options[name])
  end
  if draws then
    published.do_sample, options.top_k = true, options.top_k or 0
  end
  for _, settings in ipairs { options, refused } do
    for name, value in pairs(settings) do
      local field = HONOURED[name] and HONOURED[name][2] or name
      if draws or not IS_FOR_DRAWS[field] then published[field] = value end
    end
  end
  for field in FLOATS:gmatch "%S+" do
    published[field] = json.float(published[field])
  end
end

return generation
