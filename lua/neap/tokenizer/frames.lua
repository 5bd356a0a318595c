-- The post-processor of a tokenizer.json: what goes round a text or a pair, and the type of each.
local check = require "neap.base.check"
local json = require "neap.io.json"
local stages = require "neap.tokenizer.stages"

local frames = {}

local refuse = stages.refuse

---One special token, or one of the texts.
---@class neap.FramePart
---@field id any as in the file, until the vocabulary has checked it and added 1
---@field text integer? 1 or 2
---@field type integer from 1

---@class neap.Frames
---@field [1] neap.FramePart[] for one text
---@field [2] neap.FramePart[]? for a pair
---@field trims table? the step that takes spaces out of offsets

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
---@param template any its `single` or its `pair`
---@return neap.FramePart[]
---@return string texts the numbers of those that it holds, in order
local function read_template(step, template)
  local parts, texts = {}, {}
  for _, piece in ipairs(json.is_list(template) and template or {}) do
    local kind = dig(piece, "Sequence", "type_id") or dig(piece, "SpecialToken", "type_id") or 0
    local ids = dig(step.special_tokens, dig(piece, "SpecialToken", "id") or "", "ids")
    if type(kind) ~= "number" or kind % 1 ~= 0 or kind < 0 or kind >= 2 ^ 32 then
      refuse("its post_processor has %s for a type_id", check.describe(kind))
    elseif dig(piece, "Sequence") then
      texts[#texts + 1] = dig(piece, "Sequence", "id") == "B" and 2 or 1
      parts[#parts + 1] = { text = texts[#texts], type = kind + 1 }
    elseif not json.is_list(ids) then
      refuse "its post_processor's template names a token that it does not define"
    elseif #parts + #ids > 1024 then
      refuse "its post_processor's template has over 1024 tokens"
    else
      for _, id in ipairs(ids) do
        parts[#parts + 1] = { id = id, type = kind + 1 }
      end
    end
  end
  return parts, table.concat(texts)
end

---@param layout string c for the cls token, s for sep, and A and B; the second type starts at |
---@param step table?
---@return neap.FramePart[]
local function spell_out(layout, step)
  local parts, kind = {}, 1
  for letter in layout:gmatch "." do
    local text, role = ({ A = 1, B = 2 })[letter], ({ c = "cls", s = "sep" })[letter]
    if text then parts[#parts + 1] = { text = text, type = kind } end
    if role then parts[#parts + 1] = { id = dig(step, role, 2) or false, type = kind } end
    if letter == "|" then kind = 2 end
  end
  return parts
end

---@type table<string, fun(step: table): neap.Frames>
local PROCESSORS = {}

function PROCESSORS.TemplateProcessing(step)
  local single, text = read_template(step, step.single)
  if text ~= "1" then refuse "its post_processor's template must hold the text once" end
  local pair, texts = read_template(step, step.pair)
  return { single, (texts == "12" or texts == "21") and pair or nil }
end

function PROCESSORS.BertProcessing(step)
  return { spell_out("cAs", step), spell_out("cAs|Bs", step) }
end

function PROCESSORS.RobertaProcessing(step)
  return { spell_out("cAs", step), spell_out("cAssBs", step) }
end

---@param post_processor any
---@return neap.Frames
function frames.read(post_processor)
  local found, trims
  for _, step in ipairs(stages.post_processors(post_processor)) do
    if PROCESSORS[step.type] and not found then
      found = PROCESSORS[step.type](step)
    elseif step.type ~= "ByteLevel" then
      refuse("the post_processor %s is not supported", check.describe(step.type))
    end
    local can_trim = step.type == "ByteLevel" or step.type == "RobertaProcessing"
    if can_trim and stages.flag(step, "trim_offsets", true) then trims = step end
  end
  found = found or { spell_out "A", spell_out "A|B" }
  found.trims = trims
  return found
end

return frames
