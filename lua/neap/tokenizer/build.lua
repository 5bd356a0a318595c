-- Checks what a tokenizer.json holds, and hands it to the encoder in C.
local add_normalizer = require "neap.tokenizer.normalizers"
local alphabet = require "neap.tokenizer.alphabet"
local check = require "neap.base.check"
local core = require "neap.core"
local frames = require "neap.tokenizer.frames"
local json = require "neap.io.json"
local kinds = require "neap.tokenizer.kinds"
local pieces = require "neap.tokenizer.pieces"
local stages = require "neap.tokenizer.stages"

local refuse = stages.refuse

local MOST_TOKENS = 2 ^ 22

---@class neap.Vocabulary
---@field encoder any
---@field kind "BPE"|"WordPiece"|"Unigram"
---@field size integer
---@field literal_ids table<string, integer> tokens that are not spelt in the alphabet of bytes
---@field literals table<integer, string> the same, by id
---@field spellings table<integer, string> of added tokens, as the normalizer leaves them
---@field frames neap.Frames
---@field decoding neap.Decoding? if its words are made of characters, and so all its tokens are literal
---@field before integer[] what `add_special_tokens` adds
---@field after integer[]

---@param id any as in the file
---@param token any
---@return integer id from 1
local function read_id(id, token)
  if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= MOST_TOKENS then
    local found = check.describe(id)
    refuse("%s has the id %s; ids are whole, from 0 and below 2^22", check.describe(token), found)
  end
  return id + 1
end

---@param model table
---@param decoder any
local function check_byte_level(model, decoder)
  stages.check_decoder(decoder)
  if model.byte_fallback == true then
    refuse "byte-level BPE with byte_fallback is not supported"
  end
  for _, letter in ipairs(type(model.unk_token) == "string" and alphabet.letters or {}) do
    if not model.vocab[letter] then refuse "an unk_token for missing bytes is not supported" end
  end
end

---@param self neap.Vocabulary
---@param vocab table<string, any>
---@return table<integer, string> tokens by id
local function add_vocab(self, vocab)
  local tokens = {}
  for token, published in pairs(vocab) do
    local id, bytes = read_id(published, token), not self.decoding and alphabet.read(token)
    if tokens[id] then refuse("two tokens have the id %d", published) end
    tokens[id], self.size = token, math.max(self.size, id)
    if bytes then
      self.encoder:add_token(id, bytes)
    elseif self.decoding then
      self.encoder:add_piece(id, token, 0, pieces.text(self.decoding, token))
      self.literal_ids[token], self.literals[id] = id, token
    else
      self.encoder:define(id, token, false)
      self.literal_ids[token], self.literals[id] = id, token
    end
  end
  return tokens
end

---@param self neap.Vocabulary
---@param vocab { [1]: string, [2]: number }[] each token and its score
---@return table<integer, string> tokens by id
local function add_scored(self, vocab)
  local tokens, decoding = {}, self.decoding --[[@as neap.Decoding]]
  self.size = read_id(#vocab - 1, "the last token")
  for id, entry in ipairs(vocab) do
    local token = entry[1]
    self.encoder:add_piece(id, token, entry[2], pieces.text(decoding, token))
    self.literal_ids[token], self.literals[id], tokens[id] = id, token, token
  end
  return tokens
end

---@param self neap.Vocabulary
---@param merges any[] each "left right" or { left, right }
---@param vocab table<string, integer>
---@return table<integer, boolean> is_merged by the file's id
---@return table<integer, boolean> is_used by a merge
local function add_merges(self, merges, vocab)
  local is_merged, is_used = {}, {}
  for i, merge in ipairs(merges) do
    local left, right
    if type(merge) == "string" then
      left, right = merge:match "^([^ ]+) ([^ ]+)$"
    elseif json.is_list(merge) and #merge == 2 then
      left, right = merge[1], merge[2]
    end
    local first, second = vocab[left], vocab[right]
    local joined = first and second and vocab[left .. right]
    if joined then
      self.encoder:add_merge(first + 1, second + 1, joined + 1)
      is_merged[joined], is_used[first], is_used[second] = true, true, true
    elseif not (type(merge) == "string" and merge:find "^#version") then
      refuse("merge %d is not two tokens of the vocab that make a third", i)
    end
  end
  return is_merged, is_used
end

---@param self neap.Vocabulary
---@param entry any
---@param vocab table<string, integer>
---@param tokens table<integer, string>
---@param is_merged table<integer, boolean> by the file's id
local function add_added(self, entry, vocab, tokens, is_merged)
  local token = json.is_object(entry) and entry.content ---@type any
  if type(token) ~= "string" then refuse "an added token has no content" end
  local id, is_special = read_id(entry.id, token), entry.special == true
  local known = self.literal_ids[token] or vocab[token] and vocab[token] + 1
  if (known or id) ~= id or (tokens[id] or token) ~= token then
    refuse("the added token %s and its id disagree with the rest", check.describe(token))
  end
  local left, right, alone = entry.lstrip == true, entry.rstrip == true, entry.single_word == true
  self.encoder:add_added(id, token, is_special, entry.normalized == true, left, right, alone)
  -- An added token that also comes out of merges stands for the bytes that it spells.
  local bytes = vocab[token] and alphabet.read(token)
  local text, is_byte = bytes and (#bytes == 1 or is_merged[entry.id]) and bytes or token, false
  if self.decoding then
    self.spellings[id] = entry.normalized == true and self.encoder:normalise(token) or nil
    text, is_byte = pieces.text(self.decoding, self.spellings[id] or token)
  end
  self.encoder:define(id, text, is_special, is_byte)
  self.literal_ids[token], self.literals[id], tokens[id] = id, token, token
  self.size = math.max(self.size, id)
end

---@param self neap.Vocabulary
---@param post_processor any
---@param tokens table<integer, string>
local function add_frames(self, post_processor, tokens)
  self.frames, self.before, self.after = frames.read(post_processor), {}, {}
  for _, frame in ipairs(self.frames) do
    for _, part in ipairs(frame) do
      part.id = not part.text and read_id(part.id, "a token of the post_processor") or nil
      if part.id and not tokens[part.id] then
        refuse("its post_processor adds id %d, which no token has", part.id - 1)
      end
    end
  end
  local side = self.before
  for _, part in ipairs(self.frames[1]) do
    side[#side + 1], side = part.id, part.text and self.after or side
  end
  local trims = self.frames.trims
  if trims then self.encoder:trim_offsets(stages.flag(trims, "add_prefix_space", true)) end
end

---Raises a bare message if it cannot.
---@param description any the decoded file
---@return neap.Vocabulary
return function(description)
  local kind, model = kinds.check(description), description.model
  local encoder = core.new_bpe(kind, kind == "BPE" and model.ignore_merges == true)
  local self = { encoder = encoder, kind = kind, size = 0, literal_ids = {}, literals = {} }
  self.spellings = {}
  stages.add_splits(
    encoder,
    add_normalizer(encoder, description.normalizer),
    description.pre_tokenizer
  )
  if not stages.byte_level(description) then
    local prefix = kind == "WordPiece" and model.continuing_subword_prefix or nil
    self.decoding = stages.decoding(description.decoder, prefix)
  elseif kind == "BPE" then
    check_byte_level(model, description.decoder)
  else
    refuse("%s after ByteLevel is not supported", kind)
  end
  local tokens = (kind == "Unigram" and add_scored or add_vocab)(self, model.vocab)
  local is_merged, is_used = add_merges(self, kind == "BPE" and model.merges or {}, model.vocab)
  if self.decoding then pieces.finish(encoder, model, is_used) end
  local added = description.added_tokens or json.null
  if added ~= json.null and not json.is_list(added) then refuse "its added_tokens are no list" end
  for _, entry in ipairs(added) do
    add_added(self, entry, kinds.vocab(model), tokens, is_merged)
  end
  for id, token in ipairs(kind == "Unigram" and tokens or {}) do
    local last = self.literal_ids[token] -- a token that comes twice is special at both ids
    if last ~= id and select(2, encoder:bytes(last)) then
      encoder:define(id, encoder:bytes(last))
    end
  end
  add_frames(self, description.post_processor, tokens)
  return self
end
