-- The steps in the parts of a tokenizer.json, and what those of its pre-tokenizer and decoder do.
local check = require "neap.base.check"
local json = require "neap.io.json"

local stages = {}

local GPT2_PATTERN = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]
stages.GPT2_PATTERN = GPT2_PATTERN

local MARK = "▁" -- SentencePiece's space
stages.MARK = MARK

---@param format string
---@param ... any
---@return any ... never
function stages.refuse(format, ...) error(format:format(...), 0) end

local refuse = stages.refuse

---The steps of a part, with its Sequences opened.
---@param part any
---@param what string
---@param field string in which a Sequence lists its steps
---@param steps table[]?
---@return table[]
local function flatten(part, what, field, steps)
  steps = steps or {}
  if part == nil or part == json.null then return steps end
  if not json.is_object(part) or type(part.type) ~= "string" then
    refuse("its %s has no type", what)
  elseif part.type ~= "Sequence" then
    steps[#steps + 1] = part
  elseif not json.is_list(part[field]) then
    refuse("its %s is a Sequence with no %s", what, field)
  else
    for _, step in ipairs(part[field]) do
      flatten(step, what, field, steps)
    end
  end
  return steps
end

---@param normalizer any
---@return table[] steps
function stages.normalizers(normalizer) return flatten(normalizer, "normalizer", "normalizers") end

---@param post_processor any
---@return table[] steps
function stages.post_processors(post_processor)
  return flatten(post_processor, "post_processor", "processors")
end

---@param step table
---@param name string of a field
---@param default boolean if it is absent or null
---@return boolean
function stages.flag(step, name, default)
  local value = step[name]
  if value == nil or value == json.null then return default end
  if type(value) ~= "boolean" then
    refuse("%s, in its %s, must be true or false", name, step.type)
  end
  return value
end

---@param step table a Replace
---@param what string
---@return string[] from and to
local function read_replace(step, what)
  local from = json.is_object(step.pattern) and step.pattern.String
  if type(from) ~= "string" or from == "" or type(step.content) ~= "string" then
    refuse("the %s Replace is not supported with such a pattern or content", what)
  end
  return { from, step.content }
end

stages.read_replace = read_replace

---A normalizer in the few terms that GGUF has. Any other is refused.
---@param normalizer any
---@return string? form such as NFC
---@return string[][] edits which follow it, each from and to. From nothing, it is a prefix.
function stages.normal_form(normalizer)
  local loose, last, edits = "", nil, {}
  for _, step in ipairs(stages.normalizers(normalizer)) do
    if step.type == "Prepend" and type(step.prepend) == "string" then
      edits[#edits + 1] = { "", step.prepend }
    elseif step.type == "Replace" then
      edits[#edits + 1] = read_replace(step, "normalizer")
    elseif not step.type:find "^NFK?[CD]$" then
      refuse("the normalizer %s is not supported", check.describe(step.type))
    elseif edits[1] then
      refuse("the normalizer %s after Prepend or Replace is not supported", step.type)
    else
      loose, last = step.type:match "K" or loose, step.type:sub(-1)
    end
  end
  return last and "NF" .. loose .. last, edits
end

---Spells out the two classes that Oniguruma 6.9.8 reads differently from its later versions, which
---the tokenizers library has.
---@param pattern string
---@return string
local function modernise(pattern)
  local parts, at, depth = {}, 1, 0
  while at <= #pattern do
    local part = pattern:match("^\\[pP]{[^{}\\]*}", at)
      or depth > 0 and pattern:match("^%[:%^?%l+:%]", at)
      or pattern:match("^%[%^?%]?", at)
      or pattern:match("^\\?.", at)
    at = at + #part
    local letter, caret = part:gsub("[ _-]", ""):match "^\\(.){(%^?)[Ww][Oo][Rr][Dd]}$"
    if letter then
      part = (letter == "p") == (caret == "") and "\\w" or "\\W"
    elseif part:find "^%[:%^?punct:" then
      part = "[" .. part:match "%^?%f[p]" .. "\\p{P}\\p{S}]"
    elseif not part:find "^%[:" then
      depth = math.max(0, depth + (part:find "^%[" and 1 or part == "]" and -1 or 0))
    end
    parts[#parts + 1] = part
  end
  return table.concat(parts)
end

stages.modernise = modernise

-- What \w means in Rust's regex.
local WORD = [=[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]=]

local BEHAVIORS = {
  Isolated = true,
  Removed = true,
  MergedWithPrevious = true,
  MergedWithNext = true,
  Contiguous = true,
}

---@param step table
---@param default string?
---@return string
local function behavior_of(step, default)
  local behavior = step.behavior or default
  return BEHAVIORS[behavior] and behavior
    or refuse("%s with the behavior %s is not supported", step.type, check.describe(behavior))
end

---@type table<string, fun(encoder: any, step: table)>
local PRE_TOKENIZERS = {}

function PRE_TOKENIZERS.ByteLevel(encoder, step)
  if step.add_prefix_space == true then encoder:add_stage "space" end
  if step.use_regex ~= false then encoder:add_stage("pattern", "Isolated", GPT2_PATTERN) end
end

---@param step table a Metaspace
---@return "never"|"first"|"always" which pieces get a space before them
function stages.scheme_of(step)
  local scheme = step.add_prefix_space == false and "never" or step.prepend_scheme or "always"
  if step.replacement ~= MARK then
    refuse("Metaspace with the replacement %s is not supported", check.describe(step.replacement))
  elseif scheme ~= "never" and scheme ~= "first" and scheme ~= "always" then
    refuse("Metaspace with the prepend_scheme %s is not supported", check.describe(scheme))
  end
  return scheme
end

function PRE_TOKENIZERS.Metaspace(encoder, step)
  encoder:add_stage(stages.scheme_of(step))
  if step.split ~= false then encoder:add_stage("mark", "MergedWithNext") end
end

function PRE_TOKENIZERS.Digits(encoder, step)
  encoder:add_stage(
    "pattern",
    "Isolated",
    step.individual_digits == true and [[\p{N}]] or [[\p{N}+]]
  )
end

function PRE_TOKENIZERS.WhitespaceSplit(encoder) encoder:add_stage("white_space", "Removed") end

function PRE_TOKENIZERS.Whitespace(encoder)
  encoder:add_stage("white_space", "Removed")
  encoder:add_stage("pattern", "Isolated", "[" .. WORD .. "]+")
end

function PRE_TOKENIZERS.Punctuation(encoder, step)
  encoder:add_stage("punctuation", behavior_of(step, "Isolated"))
end

function PRE_TOKENIZERS.BertPreTokenizer(encoder)
  encoder:add_stage("white_space", "Removed")
  encoder:add_stage "punctuation"
end

function PRE_TOKENIZERS.Split(encoder, step)
  local behavior, is_inverted = behavior_of(step), step.invert == true
  local pattern = json.is_object(step.pattern) and step.pattern or {}
  if type(pattern.Regex) == "string" then
    encoder:add_stage("pattern", behavior, modernise(pattern.Regex), is_inverted)
  elseif type(pattern.String) == "string" then
    encoder:add_stage("pattern", behavior, pattern.String:gsub("%p", "\\%0"), is_inverted)
  else
    refuse "its Split has no pattern"
  end
end

---@param pre_tokenizer any
---@return table[] steps
function stages.pre_tokenizers(pre_tokenizer)
  return flatten(pre_tokenizer, "pre_tokenizer", "pretokenizers")
end

---@param description table a tokenizer.json
---@return table? step its last pre-tokenizer, unless its words are made of characters
function stages.byte_level(description)
  local last = table.remove(stages.pre_tokenizers(description.pre_tokenizer))
  return last and last.type == "ByteLevel" and last or nil
end

---Whether a step splits at spaces, of which the last edit has left none. Gemma's does.
---@param step table
---@param edit string[]?
---@return boolean
function stages.is_idle(step, edit)
  local at_spaces = step.type == "Split"
    and json.is_object(step.pattern)
    and step.pattern.String == " "
  return at_spaces and step.invert ~= true and edit ~= nil and edit[1] == " " and edit[2] == MARK
end

---@param encoder any
---@param edit string[]? from and to, if the normalizer ends with a Replace
---@param pre_tokenizer any
function stages.add_splits(encoder, edit, pre_tokenizer)
  local steps = stages.pre_tokenizers(pre_tokenizer)
  for i, step in ipairs(steps) do
    if not PRE_TOKENIZERS[step.type] then
      refuse("the pre_tokenizer %s is not supported", check.describe(step.type))
    elseif step.type == "ByteLevel" and i < #steps then
      refuse "a pre_tokenizer after ByteLevel is not supported"
    end
    if not stages.is_idle(step, edit) then PRE_TOKENIZERS[step.type](encoder, step) end
  end
end

---@param decoder any of a byte-level tokenizer
function stages.check_decoder(decoder)
  for _, step in ipairs(flatten(decoder, "decoder", "decoders")) do
    if step.type ~= "ByteLevel" then
      refuse("the decoder %s is not supported", check.describe(step.type))
    end
  end
end

---How tokens that are made of characters become text. U+2581 is a space, except for WordPiece.
---@class neap.Decoding
---@field reads_bytes boolean? whether a token such as <0x0A> is that byte
---@field strips integer the most spaces that the start of a text loses
---@field bares_first boolean? whether the first token of a text is read without its spaces
---@field prefix string? WordPiece's: a token that has none follows a space
---@field cleans_up boolean? whether WordPiece drops that space before punctuation

---The decoders that may follow each other, each once, with what comes first.
local TURNS = { Replace = 1, Metaspace = 1, ByteFallback = 2, Fuse = 3, Strip = 4 }

---@param decoder any
---@param prefix string? of a WordPiece model
---@return neap.Decoding
function stages.decoding(decoder, prefix)
  local steps, turn, is_spaced = flatten(decoder, "decoder", "decoders"), 0, false
  local only = #steps == 1 and steps[1].type == "WordPiece" and steps[1]
  if only or prefix and not steps[1] then
    prefix = only and (only.prefix or "##") or prefix
    if type(prefix) ~= "string" then refuse "its decoder's prefix must be a string" end
    local cleans_up = only and stages.flag(only, "cleanup", true)
    return { strips = 0, bares_first = true, prefix = prefix, cleans_up = cleans_up }
  end
  local self = { strips = 0, reads_bytes = not steps[1] }
  for _, step in ipairs(steps) do
    local name = check.describe(step.type)
    if not TURNS[step.type] then refuse("the decoder %s is not supported", name) end
    local is_fused = turn == TURNS.Fuse
    if TURNS[step.type] <= turn or step.type == "Strip" and not is_fused then
      refuse("the decoder %s is not supported at its place in the sequence", name)
    end
    turn = TURNS[step.type]
    if step.type == "Replace" then
      is_spaced = table.concat(read_replace(step, "decoder"), "\255") == MARK .. "\255 "
    elseif step.type == "Metaspace" then
      is_spaced, self.bares_first = true, stages.scheme_of(step) ~= "never"
    elseif step.type == "Strip" then
      if step.content ~= " " or step.stop ~= 0 or step.start ~= 0 and step.start ~= 1 then
        refuse "the decoder Strip is supported only for one space at the start"
      end
      self.strips = step.start
    end
    self.reads_bytes = self.reads_bytes or step.type == "ByteFallback"
  end
  if steps[1] and not is_spaced then
    refuse("a decoder that does not make a space of %s is not supported", MARK)
  end
  return self
end

return stages
