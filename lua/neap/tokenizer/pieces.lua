-- A vocabulary of characters. SentencePiece's have U+2581 for a space, and tokens such as <0xE6> for
-- the bytes of a character that has none. WordPiece's mark the tokens that follow no space.
local check = require "neap.base.check"
local clean_up = require "neap.tokenizer.clean_up"
local kinds = require "neap.tokenizer.kinds"
local stages = require "neap.tokenizer.stages"

local pieces = {}

local MARK = stages.MARK

---@param decoding neap.Decoding
---@param text string of one token
---@return string
local function tidy(decoding, text)
  if not (decoding.cleans_up and text:find " [.?!,'nd]") then return text end
  return (clean_up(text, true):gsub(" do not", " don't"))
end

---@param decoding neap.Decoding
---@param token string
---@return string text that it decodes to
---@return boolean is_byte
function pieces.text(decoding, token)
  local prefix = decoding.prefix
  if prefix then
    local is_inner = token:sub(1, #prefix) == prefix
    return tidy(decoding, is_inner and token:sub(#prefix + 1) or " " .. token), false
  end
  local digits = #token == 6 and decoding.reads_bytes and token:match "^<0x(%x%x)>$"
  if digits then return string.char(tonumber(digits, 16)), true end
  return token:gsub(MARK, " "), false
end

---Tells the encoder what stands for a character that has no token.
---@param encoder any which has the vocabulary
---@param model table of a tokenizer.json
---@param is_used table<integer, boolean> whether a merge takes a token, by the file's id
function pieces.finish(encoder, model, is_used)
  local kind, vocab, byte_ids, count = kinds.name(model), kinds.vocab(model), {}, 0
  local unknown = kind ~= "Unigram" and type(model.unk_token) == "string" and model.unk_token
  if (unknown or kind == "WordPiece") and not vocab[unknown] then
    stages.refuse("its unk_token %s is not in the vocab", check.describe(model.unk_token))
  end
  -- Joints are found by spelling, which says nothing of what such a token, or a gap, stands for.
  local keeps_words = model.ignore_merges == true or is_used[vocab[unknown]]
  for byte = 0, model.byte_fallback == true and kind ~= "WordPiece" and 255 or -1 do
    local id = vocab[("<0x%02X>"):format(byte)]
    byte_ids[byte], count, keeps_words =
      id and id + 1, count + (id and 1 or 0), keeps_words or is_used[id]
  end
  keeps_words = keeps_words or not unknown and count < 256
  local id = kind == "Unigram" and model.unk_id or vocab[unknown]
  encoder:use_characters(
    byte_ids,
    type(id) == "number" and id + 1,
    model.fuse_unk == true,
    keeps_words
  )
  if kind == "WordPiece" then
    encoder:limit_words(model.continuing_subword_prefix, model.max_input_chars_per_word)
  end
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
      local id = ids:item(i)
      local token = vocabulary.spellings[id] or vocabulary.literals[id]
      if token and not (skips_special and select(2, vocabulary.encoder:bytes(id))) then
        local bare = decoding.prefix and tidy(decoding, token)
          or token:find(MARK, 1, true) and token:gsub(MARK, "")
        text, is_first = bare and bare .. text:sub(#vocabulary.encoder:bytes(id) + 1) or text, false
        break
      end
    end
    if not strips or text == "" then return text end
    strips = false
    return text:byte() == 32 and text:sub(2) or text
  end
end

return pieces
