-- Hands the normalizer of a tokenizer.json to the encoder, as a list of edits.
local bit = require "bit"
local check = require "neap.base.check"
local json = require "neap.io.json"
local stages = require "neap.tokenizer.stages"

local refuse = stages.refuse

local DIGITS = {}
for at, digit in ("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"):gmatch "()(.)" do
  DIGITS[digit:byte()] = at - 1
end

---@param text any
---@return string? bytes nil unless it is base64
local function from_base64(text)
  local digits = type(text) == "string" and text:match "^([%w+/]*)=?=?$"
  if not digits then return nil end
  local bytes, held, count = {}, 0, 0
  for at = 1, #digits do
    held, count = bit.lshift(held, 6) + DIGITS[digits:byte(at)], count + 6
    if count >= 8 then
      count = count - 8
      bytes[#bytes + 1] = string.char(bit.band(bit.rshift(held, count), 255))
    end
  end
  return table.concat(bytes)
end

---@type table<string, fun(encoder: any, step: table)>
local NORMALIZERS = {}

for name, kind in pairs {
  NFC = "NFC",
  NFD = "NFD",
  NFKC = "NFKC",
  NFKD = "NFKD",
  Lowercase = "lowercase",
  StripAccents = "drop_marks",
  Nmt = "clean_as_nmt",
} do
  NORMALIZERS[name] = function(encoder) encoder:add_edit(kind) end
end

function NORMALIZERS.BertNormalizer(encoder, step)
  local lowers = stages.flag(step, "lowercase", true)
  if stages.flag(step, "clean_text", true) then encoder:add_edit "clean_as_bert" end
  if stages.flag(step, "handle_chinese_chars", true) then encoder:add_edit "space_ideographs" end
  if stages.flag(step, "strip_accents", lowers) then
    encoder:add_edit "NFD"
    encoder:add_edit "drop_nonspacing_marks"
  end
  if lowers then encoder:add_edit "lowercase" end
end

function NORMALIZERS.Strip(encoder, step)
  if stages.flag(step, "strip_left", true) then encoder:add_edit "strip_left" end
  if stages.flag(step, "strip_right", true) then encoder:add_edit "strip_right" end
end

function NORMALIZERS.Prepend(encoder, step)
  if type(step.prepend) ~= "string" then refuse "its Prepend has no text" end
  encoder:add_edit("prepend", nil, step.prepend)
end

function NORMALIZERS.Replace(encoder, step)
  local regex = json.is_object(step.pattern) and step.pattern.Regex
  if type(regex) == "string" and type(step.content) == "string" then
    encoder:add_edit("replace_matches", stages.modernise(regex), step.content)
  else
    encoder:add_edit("replace", unpack(stages.read_replace(step, "normalizer")))
  end
end

function NORMALIZERS.Precompiled(encoder, step)
  local map = from_base64(step.precompiled_charsmap)
  encoder:add_edit("charsmap", map or refuse "its precompiled_charsmap is not base64")
end

---@param encoder any
---@param normalizer any
---@return string[]? edit from and to, if the last step replaces one string by another
return function(encoder, normalizer)
  local steps = stages.normalizers(normalizer)
  for _, step in ipairs(steps) do
    local add = NORMALIZERS[step.type]
      or refuse("the normalizer %s is not supported", check.describe(step.type))
    add(encoder, step)
  end
  local last = steps[#steps]
  return last and last.type == "Replace" and { last.pattern.String, last.content } or nil
end
