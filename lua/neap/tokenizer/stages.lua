-- The normalizer, pre-tokenizer, post-processor and decoder of a tokenizer.json.
local check = require "neap.base.check"
local json = require "neap.io.json"

local stages = {}

local GPT2_PATTERN = [['s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+]]
stages.GPT2_PATTERN = GPT2_PATTERN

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
---@return string? form such as NFC
function stages.normal_form(normalizer)
  local loose, last = "", nil
  for _, step in ipairs(flatten(normalizer, "normalizer", "normalizers")) do
    if not step.type:find "^NFK?[CD]$" then
      refuse("the normalizer %s is not supported", check.describe(step.type))
    end
    loose, last = step.type:match "K" or loose, step.type:sub(-1)
  end
  return last and "NF" .. loose .. last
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

---@type table<string, fun(encoder: any, step: table)>
local PRE_TOKENIZERS = {}

function PRE_TOKENIZERS.ByteLevel(encoder, step)
  if step.add_prefix_space == true then encoder:add_stage() end
  if step.use_regex ~= false then encoder:add_stage(GPT2_PATTERN) end
end

function PRE_TOKENIZERS.Digits(encoder, step)
  encoder:add_stage(step.individual_digits == true and [[\p{N}]] or [[\p{N}+]])
end

function PRE_TOKENIZERS.Split(encoder, step)
  local drops_gaps = step.behavior == "Removed" and step.invert == true
  if step.behavior ~= "Isolated" and not drops_gaps then
    refuse("Split with the behavior %s is not supported", check.describe(step.behavior))
  end
  local pattern = json.is_object(step.pattern) and step.pattern or {}
  if type(pattern.Regex) == "string" then
    encoder:add_stage(modernise(pattern.Regex), drops_gaps)
  elseif type(pattern.String) == "string" then
    encoder:add_stage(pattern.String:gsub("%p", "\\%0"), drops_gaps)
  else
    refuse "its Split has no pattern"
  end
end

---@param pre_tokenizer any
---@return table[] steps
function stages.pre_tokenizers(pre_tokenizer)
  return flatten(pre_tokenizer, "pre_tokenizer", "pretokenizers")
end

---@param description table a tokenizer.json that is known to be sound
---@return table step its last pre-tokenizer
function stages.byte_level(description)
  return table.remove(stages.pre_tokenizers(description.pre_tokenizer))
end

---@param encoder any
---@param pre_tokenizer any
function stages.add_splits(encoder, pre_tokenizer)
  local steps = stages.pre_tokenizers(pre_tokenizer)
  for i, step in ipairs(steps) do
    if not PRE_TOKENIZERS[step.type] then
      refuse("the pre_tokenizer %s is not supported", check.describe(step.type))
    elseif step.type == "ByteLevel" and i < #steps then
      refuse "a pre_tokenizer after ByteLevel is not supported"
    end
    PRE_TOKENIZERS[step.type](encoder, step)
  end
  if #steps == 0 or steps[#steps].type ~= "ByteLevel" then
    refuse "a pre_tokenizer that does not end in ByteLevel is not supported"
  end
end

---@param decoder any
function stages.check_decoder(decoder)
  for _, step in ipairs(flatten(decoder, "decoder", "decoders")) do
    if step.type ~= "ByteLevel" then
      refuse("the decoder %s is not supported", check.describe(step.type))
    end
  end
end

---@param value any
---@param ... string|integer
---@return any value at this path of keys, or nil
local function dig(value, ...)
  for _, key in ipairs { ... } do
    value = type(value) == "table" and value[key] or nil
  end
  return value
end

---@param step table a TemplateProcessing
---@return any[] before
---@return any[] after
local function read_template(step)
  local sides, side = { {}, {} }, 1
  for _, piece in ipairs(json.is_list(step.single) and step.single or {}) do
    local ids = dig(step.special_tokens, dig(piece, "SpecialToken", "id") or "", "ids")
    if dig(piece, "Sequence") then
      side = side + 1
    elseif json.is_list(ids) and side <= 2 then
      table.move(ids, 1, #ids, #sides[side] + 1, sides[side])
    else
      refuse "its post_processor's template names a token that it does not define"
    end
  end
  if side ~= 2 then refuse "its post_processor's template must hold the text once" end
  return sides[1], sides[2]
end

---The file's ids of the tokens that its post-processor puts round a text.
---@param post_processor any
---@return any[] before
---@return any[] after
function stages.frame(post_processor)
  local before, after
  for _, step in ipairs(flatten(post_processor, "post_processor", "processors")) do
    if step.type == "TemplateProcessing" and not before then
      before, after = read_template(step)
    elseif step.type == "RobertaProcessing" and not before then
      before, after = { dig(step, "cls", 2) or false }, { dig(step, "sep", 2) or false }
    elseif step.type ~= "ByteLevel" then
      refuse("the post_processor %s is not supported", check.describe(step.type))
    end
  end
  return before or {}, after or {}
end

return stages
