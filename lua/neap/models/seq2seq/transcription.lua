-- Whisper's `generate`, which hears one window, and `transcribe`, which moves that along a sound.
local Sequence = require "neap.models.sequence"
local audio = require "neap.audio"
local check = require "neap.base.check"
local core = require "neap.core"
local folder = require "neap.models.folder"
local generate = require "neap.models.seq2seq.generate"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local replies = require "neap.models.replies"
local seq2seq = require "neap.models.seq2seq"
local speech = require "neap.models.seq2seq.speech"
local timestamps = require "neap.models.seq2seq.timestamps"
local tokenizer = require "neap.tokenizer"

local transcription = {}

local STRIDE, FRAMES_A_SECOND = 2, 100 -- STRIDE frames make one of the encoder's positions
local INT64, NO_SPECIAL = { dtype = "int64" }, { skip_special_tokens = true }

---@param spec table<string, any>
---@return table<string, any> spec with the options of both functions
local function with_speech(spec)
  spec.language, spec.task, spec.timestamps = { "string" }, { "string" }, { "boolean" }
  return spec
end

---@param own table<string, any> see `speech.of`
---@param options table
---@return boolean
local function wants_times(own, options)
  return options.timestamps or options.timestamps == nil and own.timestamps or false
end

---@param own table<string, any>
---@param options table
---@return neap.LogitRule
local function rule_of(own, options)
  local stop = options.stop[1] or own.no_timestamps
  return timestamps.rule(own.no_timestamps + 1, stop, own.max_initial_timestamp)
end

---Where the language is open, each row gets the likeliest to follow the start token.
---@param decoding neap.Decoding
---@param prefix (integer|false)[] from `speech.prefix`
---@return Tensor[] prefixes
local function detect(decoding, prefix)
  local model, rows = decoding.model, #decoding.input
  if prefix[2] ~= false then return generate.same_prefix(model, prefix, rows) end
  local ids, prefixes = {}, {}
  for _, id in pairs(model.config.speech.languages) do
    ids[#ids + 1] = id
  end
  table.sort(ids)
  local logits = decoding:start(generate.same_prefix(model, nil, rows), 1)
  for row, best in ipairs(logits:index_select(2, ids):argmax(2):totable()) do
    prefixes[row] = neap.tensor({ prefix[1], ids[best], unpack(prefix, 3) }, INT64)
  end
  return prefixes
end

---@param own table<string, any>
---@param prefix Tensor
---@return string? code
local function language_of(own, prefix)
  for code, id in pairs(#prefix > 1 and own.languages or {}) do
    if id == prefix:item(2) then return code end
  end
end

local read_generate = replies.reader(with_speech { prefix = { "ids" } })

---@param model Module
---@param features Tensor [mels, frames], or a batch of them
---@param given table?
---@param ... nil
---@return Tensor|Tensor[] ids that follow the prefix, on the CPU
---@return table? details
function transcription.generate(model, features, given, ...)
  seq2seq.check_receiver("generate", model, ...)
  local options, own = read_generate(model, given), speech.of("generate", model)
  local is_batch = check.argument("generate", "the features", "tensor", features).ndim ~= 2
  if features:numel() == 0 then check.fail("generate", "the features are empty") end
  if options.prefix and (options.language or options.task) then
    check.fail("generate", "a prefix holds the language and the task; give it alone")
  end
  local is_timed = wants_times(own, options)
  local prefix = speech.prefix("generate", model, options, is_timed)
  options.rule = is_timed and rule_of(own, options) or nil
  local sequences = generate.run(model, {
    input = (is_batch and features or features:unsqueeze(1)):to(parts.device(model)),
    options = options,
    is_asked = given ~= nil and given.max_tokens ~= nil,
    prefixes = function(decoding)
      return options.prefix and generate.same_prefix(model, options.prefix, #decoding.input)
        or detect(decoding, prefix)
    end,
  })
  return replies.results(sequences, options, is_batch)
end

---@type table<Module, table<string, any>>
local loaded_for = setmetatable({}, { __mode = "k" })

---The tokenizer or the preprocessor from where the model came.
---@param model Module
---@param name string of the option
---@param load function
---@return any
local function companion(model, name, load)
  local source, revision = folder.source_of(model)
  if not source then check.fail("transcribe", "give the option %s", name) end
  local loaded = loaded_for[model] or {}
  loaded[name], loaded_for[model] = loaded[name] or load(source, { revision = revision }), loaded
  return loaded[name]
end

local read_transcribe = check.options(
  "transcribe",
  with_speech {
    tokenizer = { "table" },
    preprocessor = { "table" },
    rate = { "size" },
    on_segment = { "callable" },
    temperature = { "amount", 0 },
    seed = { "whole" },
    repetition_penalty = { "amount" },
    no_repeat_ngram_size = { "count" },
  }
)
local read_drawing = Sequence.reader "transcribe"

---@param model Module
---@param given table the options of `transcribe`
---@return table options for each window
local function drawing_options(model, given)
  local options = read_drawing(model, {
    tokenizer = given.tokenizer,
    temperature = given.temperature,
    seed = given.seed,
    repetition_penalty = given.repetition_penalty,
    no_repeat_ngram_size = given.no_repeat_ngram_size,
  })
  -- For Whisper, Transformers' max_length leaves out the prefix.
  options.max_tokens = options.max_tokens or options.max_length or parts.context(model)
  options.tokenizer = nil -- the text is made by segments
  return options
end

---@param model Module
---@param sound any
---@param given table
---@return Tensor features [1, mels, frames] of all of it
local function features_of(model, sound, given)
  if type(sound) ~= "string" and not check.is_tensor(sound) then
    check.fail("transcribe", "the sound must be a path or a tensor, not %s", check.describe(sound))
  end
  local prepare = given.preprocessor or companion(model, "preprocessor", audio.preprocessor)
  check.argument("transcribe", "the preprocessor", "callable", prepare)
  return prepare(sound, given.rate, { whole = true })
end

---Hears a window after another, each from the end of the last whole segment.
---@param model Module
---@param features Tensor [1, mels, frames]
---@param job neap.Translation which lacks an input
---@param add fun(span: neap.TimedSpan, offset: integer) gets each segment, and the frames before its window
---@return string finish_reason
local function slide(model, features, job, add)
  local window, total = STRIDE * model.config.source_context, features:size(3)
  local zero = (speech.of("transcribe", model).no_timestamps or math.huge) + 1
  local done, reason = 0, "stop"
  while done < total do
    local mark, count = core.mark(), math.min(window, total - done)
    job.input =
      features:narrow(3, done + 1, count):pad(3, 0, window - count):to(parts.device(model))
    local sequence = generate.run(model, job)[1]
    core.keep(mark)
    local spans, resume = timestamps.split(sequence.ids, zero, math.floor(count / STRIDE))
    for _, span in ipairs(spans) do
      add(span, done)
    end
    if not resume and sequence.finish_reason == "length" then reason = "length" end
    done = done + (resume and STRIDE * resume or count)
  end
  return reason
end

---@param model Module
---@param sound string|Tensor
---@param given table?
---@param ... nil
---@return string text
---@return { language: string?, finish_reason: string, ids: integer[], segments: table[]? }
function transcription.transcribe(model, sound, given, ...)
  seq2seq.check_receiver("transcribe", model, ...)
  given = read_transcribe(given)
  local own, options = speech.of("transcribe", model), drawing_options(model, given)
  local tok = given.tokenizer or companion(model, "tokenizer", tokenizer.load)
  local features = features_of(model, sound, given)
  local is_timed = wants_times(own, given)
    or features:size(3) > STRIDE * model.config.source_context
  local prefix = speech.prefix("transcribe", model, given, is_timed)
  options.rule = is_timed and rule_of(own, options) or nil
  local details, prefixes = { ids = {}, segments = is_timed and {} or nil }, nil
  local job = { options = options, is_asked = false }
  function job.prefixes(decoding) -- the first window settles the language
    prefixes = prefixes or { core.pin(detect(decoding, prefix)[1]) }
    return prefixes
  end
  details.finish_reason = slide(model, features, job, function(span, offset)
    for _, id in ipairs(span.ids) do
      details.ids[#details.ids + 1] = id
    end
    if not is_timed then return end
    local segment = {
      start = (offset + STRIDE * span.first) / FRAMES_A_SECOND,
      finish = (offset + STRIDE * span.last) / FRAMES_A_SECOND,
      text = tok:decode(span.ids, NO_SPECIAL),
    }
    table.insert(details.segments, segment)
    if given.on_segment then given.on_segment(segment) end
  end)
  details.language = language_of(own, assert(prefixes)[1])
  return tok:decode(details.ids, NO_SPECIAL), details
end

return transcription
