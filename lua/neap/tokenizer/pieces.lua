-- A vocabulary as SentencePiece makes them: of characters, with U+2581 for a space, and with tokens
-- such as <0xE6> for the bytes of a character that has none.
local check = require "neap.base.check"
local stages = require "neap.tokenizer.stages"

local pieces = {}

local MARK = stages.MARK

---@param decoding neap.Decoding
---@param token string
---@return string text that it decodes to
---@return boolean is_byte
function pieces.text(decoding, token)
  local digits = #token == 6 and decoding.reads_bytes and token:match "^<0x(%x%x)>$"
  if digits then return string.char(tonumber(digits, 16)), true end
  return token:gsub(MARK, " "), false
end

---An added token that is matched after the normalizer also decodes as that leaves it.
---@param edits string[][] see `stages.normal_form`
---@param token string
---@return string
function pieces.edited(edits, token)
  for _, edit in ipairs(edits) do
    local from, to = edit[1]:gsub("%p", "%%%0"), edit[2]
    token = from == "" and to .. token or token:gsub(from, function() return to end)
  end
  return token
end

---Tells the encoder what stands for a character that has no token.
---@param encoder any which has the vocabulary
---@param model table of a tokenizer.json
---@param is_used table<integer, boolean> whether a merge takes a token, by the file's id
function pieces.finish(encoder, model, is_used)
  local vocab, byte_ids, count = model.vocab, {}, 0
  local unknown = type(model.unk_token) == "string" and model.unk_token
  if unknown and not vocab[unknown] then
    stages.refuse("its unk_token %s is not in the vocab", check.describe(unknown))
  end
  -- Joints are found by spelling, which says nothing of what such a token, or a gap, stands for.
  local keeps_words = model.ignore_merges == true or is_used[vocab[unknown]]
  for byte = 0, model.byte_fallback == true and 255 or -1 do
    local id = vocab[("<0x%02X>"):format(byte)]
    byte_ids[byte], count, keeps_words =
      id and id + 1, count + (id and 1 or 0), keeps_words or is_used[id]
  end
  keeps_words = keeps_words or not unknown and count < 256
  encoder:use_characters(
    byte_ids,
    unknown and vocab[unknown] + 1,
    model.fuse_unk == true,
    keeps_words
  )
end

---Makes what takes from the start of a text the space that encoding put there.
---@param vocabulary neap.Vocabulary
---@param skips_special boolean
---@return fun(text: string, ids: Tensor): string trim for each part of the text, with its ids
function pieces.trimmer(vocabulary, skips_special)
  local decoding = vocabulary.decoding --[[@as neap.Decoding]]
  local is_first, strips = decoding.bares_first, decoding.strips > 0
  return function(text, ids)
    for i = 1, is_first and #ids or 0 do
      local token = vocabulary.literals[ids:item(i)]
      if token and not (skips_special and select(2, vocabulary.encoder:bytes(ids:item(i)))) then
        local spaced, count = token:gsub(MARK, " ")
        text, is_first = count > 0 and token:gsub(MARK, "") .. text:sub(#spaced + 1) or text, false
        break
      end
    end
    if not strips or text == "" then return text end
    strips = false
    return text:byte() == 32 and text:sub(2) or text
  end
end

return pieces
