-- Text to ids and back.
local check = require "neap.base.check"
local define = require "neap.base.define"
local neap = require "neap.ops"
local utf8 = require "neap.base.utf8"

local tokenizer = {}

---@param name string
---@param source any
---@return fun(): string
local function characters_of(name, source)
  local flaw = utf8.find_flaw(check.argument(name, "the text", "string", source))
  if flaw then check.fail(name, "the text is not UTF-8 at byte %d", flaw) end
  return source:gmatch(utf8.CHARACTER)
end

---@class Tokenizer
---@field size integer
---@field id fun(self: Tokenizer, token: string): integer?
---@field encode fun(self: Tokenizer, text: string): Tensor
---@field decode fun(self: Tokenizer, ids: Tensor|integer[]): string

---A tokenizer with one token for each Unicode character in `sample`, in order of code.
---@param sample string
---@return Tokenizer
function tokenizer.characters(sample)
  local tokens, id_of = {}, {}
  for character in characters_of("characters", sample) do
    if not id_of[character] then
      tokens[#tokens + 1], id_of[character] = character, 0
    end
  end
  table.sort(tokens)
  for id, token in ipairs(tokens) do
    id_of[token] = id
  end

  return {
    size = #tokens,
    bytes = function(_, id) return tokens[id] end,
    stream = function(self)
      return function(ids) return self:decode(type(ids) == "number" and { ids } or ids or {}) end
    end,
    id = function(_, token) return id_of[token] end,
    encode = function(_, source)
      local ids = {}
      for character in characters_of("encode", source) do
        ids[#ids + 1] = id_of[character]
          or check.fail("encode", "'%s' is not in the vocabulary", character)
      end
      return neap.tensor(ids, { dtype = "int64" })
    end,
    decode = function(_, ids)
      local parts = {}
      for i, id in
        ipairs(
          check.argument(
            "decode",
            "ids",
            "shape",
            neap.is_tensor(ids) and ids:reshape(-1):totable() or ids
          )
        )
      do
        if id < 1 then
          check.fail("decode", "id %d is outside 1..%d (add 1 to 0-based ids)", id, #tokens)
        end
        parts[i] = tokens[id] or ""
      end
      return table.concat(parts)
    end,
  }
end

---The tokenizer in a tokenizer.json, in a model's folder, or under a name on the hub.
---@type fun(source: string, options: { revision: string? }?): BPE
tokenizer.load = define(
  "load",
  "source:string",
  { revision = { "string" } },
  function(source, options) return require("neap.tokenizer.bpe").load(source, options.revision) end
)

---Learns a byte-level BPE of up to `size` tokens.
---@type fun(text: string, size: integer, options: { special_tokens: string[]? }?): BPE
tokenizer.train = define(
  "train",
  "text:string size:size",
  { special_tokens = { "table", {} } },
  function(sample, size, options)
    return require "neap.tokenizer.train"(sample, size, options.special_tokens)
  end
)

return tokenizer
