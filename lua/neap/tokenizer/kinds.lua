-- The three kinds of model in a tokenizer.json: BPE, WordPiece and Unigram.
local check = require "neap.base.check"
local json = require "neap.io.json"
local stages = require "neap.tokenizer.stages"

local kinds = {}

local refuse = stages.refuse

---@type table<string, fun(model: table)>
local CHECKS = {}

function CHECKS.BPE(model)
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

function CHECKS.WordPiece(model)
  local longest = model.max_input_chars_per_word
  if not json.is_object(model.vocab) then refuse "its model needs an object named vocab" end
  if type(model.continuing_subword_prefix) ~= "string" then
    refuse "its model needs a string named continuing_subword_prefix"
  elseif type(longest) ~= "number" or longest % 1 ~= 0 or longest < 0 or longest > 2 ^ 53 then
    refuse "its model needs a whole number named max_input_chars_per_word"
  end
end

function CHECKS.Unigram(model)
  if not (json.is_list(model.vocab) and model.vocab[1]) then
    refuse "its model needs a list named vocab"
  end
  for i, entry in ipairs(model.vocab) do
    local score = type(entry) == "table" and type(entry[1]) == "string" and entry[2]
    if type(score) ~= "number" or math.abs(score) == math.huge then
      refuse("entry %d of its vocab is not a token and a score", i)
    end
  end
  local id = model.unk_id or json.null
  if id ~= json.null and not (type(id) == "number" and model.vocab[id + 1]) then
    refuse("its unk_id, %s, is not in the vocab", check.describe(id))
  end
end

---Older files name no type.
---@param model table
---@return any kind
function kinds.name(model)
  return model.type
    or model.merges ~= nil and "BPE"
    or model.max_input_chars_per_word ~= nil and "WordPiece"
    or json.is_list(model.vocab) and "Unigram"
    or nil
end

---Raises a bare message unless the model has the fields of its kind.
---@param description any a tokenizer.json
---@return "BPE"|"WordPiece"|"Unigram"
function kinds.check(description)
  local model = json.is_object(description) and description.model ---@type any
  if not json.is_object(model) then refuse "it is not a tokenizer.json: it has no model" end
  local kind = kinds.name(model)
  if not CHECKS[kind] then
    local message = "the model %s is not supported; neap reads BPE, WordPiece and Unigram"
    refuse(message, check.describe(kind))
  end
  CHECKS[kind](model)
  return kind
end

local vocab_of = setmetatable({}, { __mode = "k" })

---@param model table that is checked
---@return table<string, integer> vocab the file's id of each token
function kinds.vocab(model)
  if not json.is_list(model.vocab) then return model.vocab end
  local vocab = vocab_of[model]
  if vocab then return vocab end
  vocab = require "table.new"(0, #model.vocab)
  for i, entry in ipairs(model.vocab) do
    vocab[entry[1]] = i - 1
  end
  vocab_of[model] = vocab
  return vocab
end

return kinds
