-- Learns a byte-level BPE with GPT-2's split pattern. Special tokens come first, then the bytes,
-- then what the merges make.
local alphabet = require "neap.tokenizer.alphabet"
local bpe = require "neap.tokenizer.bpe"
local check = require "neap.base.check"
local json = require "neap.io.json"

local BYTE_LEVEL =
  { type = "ByteLevel", add_prefix_space = false, trim_offsets = true, use_regex = true }

---A tokenizer.json with no merges, and its tokens in order.
---@param special_tokens string[]
---@return table description
---@return string[] tokens
local function untrained(special_tokens)
  local tokens, vocab, added = {}, {}, json.list {}
  local function add(token)
    if vocab[token] then
      check.fail("train", "the special token %s is a byte, or comes twice", check.describe(token))
    end
    vocab[token], tokens[#tokens + 1] = #tokens, token
  end
  for _ in pairs(special_tokens) do
    add(check.argument("train", "each special token", "string", special_tokens[#tokens + 1]))
    added[#tokens] = {
      id = #tokens - 1,
      content = tokens[#tokens],
      special = true,
      normalized = false,
      single_word = false,
      lstrip = false,
      rstrip = false,
    }
  end
  for _, letter in ipairs(alphabet.letters) do
    add(letter)
  end
  return {
    version = "1.0",
    added_tokens = added,
    pre_tokenizer = BYTE_LEVEL,
    decoder = BYTE_LEVEL,
    model = { type = "BPE", vocab = vocab, merges = json.list {} },
  },
    tokens
end

---@param text string
---@param size integer
---@param special_tokens string[]
---@param config table? for a tokenizer_config.json
---@param most integer? bytes of distinct words, past which the rest of the text is left
---@return BPE
return function(text, size, special_tokens, config, most)
  local description, tokens = untrained(special_tokens)
  if size < #tokens or size > 2 ^ 20 then
    check.fail("train", "the size is %.14g; it must be from %d to 2^20", size, #tokens)
  end
  local model = description.model
  local halves =
    bpe.vocabulary("train", "special_tokens", description).encoder:train(text, size, most)
  for i = 1, #halves / 2 do
    local left, right = tokens[halves[2 * i - 1]], tokens[halves[2 * i]]
    if model.vocab[left .. right] then
      local token = check.describe(left .. right)
      check.fail("train", "the special token %s is also how a learnt token is spelt", token)
    end
    model.merges[i] = { left, right }
    model.vocab[left .. right], tokens[#tokens + 1] = #tokens, left .. right
  end
  local files = { ["tokenizer.json"] = json.encode(description) }
  if config then files["tokenizer_config.json"] = json.encode(config) end
  return bpe.new("train", "the result", files)
end
