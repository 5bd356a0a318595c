-- The added tokens of a tokenizer.json, joined by those that the files beside it name.
-- Ids count from 0 here, as in the files.
local check = require "neap.base.check"
local json = require "neap.io.json"
local kinds = require "neap.tokenizer.kinds"
local refuse = require("neap.tokenizer.stages").refuse

local added = {}

local FLAGS = { "special", "normalized", "lstrip", "rstrip", "single_word" }

---@class neap.AddedToken
---@field content string
---@field id integer?
---@field special boolean
---@field normalized boolean
---@field lstrip boolean
---@field rstrip boolean
---@field single_word boolean

---@param value any a token as Transformers writes it
---@return any content of an object, or else the value
function added.content(value) return json.is_object(value) and value.content or value end

---Reads a token as Transformers writes it: a string, which is special, or an object.
---@param value any
---@param place string what to call it in a message
---@param is_special boolean? whatever it says
---@return neap.AddedToken
function added.read(value, place, is_special)
  if type(value) == "string" then value = { content = value, special = true } end
  if not json.is_object(value) or type(value.content) ~= "string" then
    refuse("%s holds something that is not a token", place)
  end
  local token = { content = value.content }
  for _, flag in ipairs(FLAGS) do
    if value[flag] ~= nil and value[flag] ~= json.null and type(value[flag]) ~= "boolean" then
      refuse("%s: %s of %s must be true or false", place, flag, check.describe(value.content))
    end
    token[flag] = value[flag] == true
  end
  token.special = is_special or token.special
  if type(value.normalized) ~= "boolean" then token.normalized = not token.special end
  return token
end

---@class neap.AddedTokens
---@field list neap.AddedToken[]
---@field by_content table<string, neap.AddedToken>
---@field private vocab table<string, integer>
---@field private next_id integer
local Tokens = {}
Tokens.__index = Tokens

---@param description table a tokenizer.json that is known to be sound
---@param size integer its highest id, plus 1
---@return neap.AddedTokens
function added.of(description, size)
  local self = setmetatable(
    { list = json.list {}, by_content = {}, vocab = kinds.vocab(description.model), next_id = size },
    Tokens
  )
  for _, entry in ipairs(description.added_tokens or {}) do
    local token = added.read(entry, "added_tokens")
    token.id, token.normalized = entry.id, entry.normalized == true
    self:put(token)
  end
  return self
end

---Adds a token, or gives its flags to the one that is there. Without an id, it gets the one that
---the tokenizers library would give it.
---@param token neap.AddedToken
---@return integer id
function Tokens:put(token)
  local held = self.by_content[token.content]
  if not held then
    local id = token.id or self.vocab[token.content] or self.next_id
    held = { content = token.content, id = id } --[[@as any]]
    self.list[#self.list + 1], self.by_content[token.content] = held, held
    self.next_id = math.max(self.next_id, held.id + 1)
  end
  for _, flag in ipairs(FLAGS) do
    held[flag] = token[flag]
  end
  return held.id
end

---Adds tokens that a file has numbered. Transformers takes only their order from the numbers, so
---where it would arrive at other ids, there is no telling which a model was trained with.
---@param numbered { id: integer, token: neap.AddedToken }[]
---@param place string what to call them in a message
function Tokens:put_numbered(numbered, place)
  table.sort(numbered, function(a, b) return a.id < b.id end)
  for _, entry in ipairs(numbered) do
    local id = entry.token.content == "" and entry.id or self:put(entry.token)
    if id ~= entry.id then
      local message = "%s gives %s the id %.14g, and by tokenizer.json it would have %d; "
        .. "correct that, or load tokenizer.json alone"
      refuse(message, place, check.describe(entry.token.content), entry.id, id)
    end
  end
end

---The tokenizers library numbers added tokens in order, whatever ids they have, unless they are in
---the vocab. Where it would arrive at other ids, this puts them there.
---@param description table a tokenizer.json that is known to be sound
---@return boolean is_changed
function added.pin(description)
  local vocab, next_id, is_astray = kinds.vocab(description.model), 0, false
  for _ in pairs(description.model.vocab) do
    next_id = next_id + 1
  end
  for _, entry in ipairs(description.added_tokens or {}) do
    is_astray = is_astray or not vocab[entry.content] and entry.id ~= next_id
    next_id = math.max(next_id, entry.id + 1)
  end
  if is_astray and json.is_list(description.model.vocab) then
    refuse "the ids of its added tokens must follow those of a Unigram's vocab, in order"
  end
  for _, entry in ipairs(is_astray and description.added_tokens or {}) do
    vocab[entry.content] = entry.id
  end
  return is_astray
end

return added
