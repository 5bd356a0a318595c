-- Checks what a tokenizer.json holds, and hands it to the encoder in C.
local alphabet = require "neap.tokenizer.alphabet"
local check = require "neap.base.check"
local core = require "neap.core"
local json = require "neap.io.json"
local pieces = require "neap.tokenizer.pieces"
local stages = require "neap.tokenizer.stages"

local refuse = stages.refuse

local MOST_TOKENS = 2 ^ 22

---@class neap.Vocabulary
---@field encoder any
---@field edits string[][] see `stages.normal_form`
---@field size integer
---@field literal_ids table<string, integer> tokens that are not spelt in the alphabet of bytes
---@field literals table<integer, string> the same, by id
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

---@param model any
local function check_model(model)
  if not json.is_object(model) then refuse "it is not a tokenizer.json: it has no model" end
  if model.type ~= "BPE" and (model.type ~= nil or model.merges == nil) then
    refuse("the model %s is not supported; neap reads BPE", check.describe(model.type))
  end
  for part in ("dropout continuing_subword_prefix end_of_word_suffix"):gmatch "%S+" do
    local value = model[part]
    if value and value ~= json.null and value ~= "" and value ~= 0 then
      refuse("BPE with %s is not supported", part)
    end
  end
  if not (json.is_object(model.vocab) and json.is_list(model.merges)) then
    refuse "its model needs an object named vocab and a list named merges"
  end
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
      self.encoder:add_piece(id, token, pieces.text(self.decoding, token))
      self.literal_ids[token], self.literals[id] = id, token
    else
      self.encoder:define(id, token, false)
      self.literal_ids[token], self.literals[id] = id, token
    end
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
    local edits = entry.normalized == true and self.edits or {}
    text, is_byte = pieces.text(self.decoding, pieces.edited(edits, token))
  end
  self.encoder:define(id, text, is_special, is_byte)
  self.literal_ids[token], self.literals[id], tokens[id] = id, token, token
  self.size = math.max(self.size, id)
end

---Raises a bare message if it cannot.
---@param description any the decoded file
---@return neap.Vocabulary
return function(description)
  local model = json.is_object(description) and description.model ---@type any
  check_model(model)
  local form, edits = stages.normal_form(description.normalizer)
  local encoder = core.new_bpe(form, model.ignore_merges == true)
  local self = { encoder = encoder, edits = edits, size = 0, literal_ids = {}, literals = {} }
  stages.add_splits(encoder, edits, description.pre_tokenizer)
  if stages.byte_level(description) then
    check_byte_level(model, description.decoder)
  else
    self.decoding = stages.decoding(description.decoder)
  end
  local tokens = add_vocab(self, model.vocab)
  local is_merged, is_used = add_merges(self, model.merges, model.vocab)
  if self.decoding then pieces.finish(encoder, model, is_used) end
  local added = description.added_tokens or json.null
  if added ~= json.null and not json.is_list(added) then refuse "its added_tokens are no list" end
  for _, entry in ipairs(added) do
    add_added(self, entry, model.vocab, tokens, is_merged)
  end
  self.before, self.after = stages.frame(description.post_processor)
  for _, ids in ipairs { self.before, self.after } do
    for i, id in ipairs(ids) do
      ids[i] = read_id(id, "a token of the post_processor")
      if not tokens[ids[i]] then refuse("its post_processor adds id %d, which no token has", id) end
    end
  end
  return self
end
