local Guide = require "neap.models.schema.guide"
local compile = require "neap.models.schema"
local expect = require "spec.support.expect"
local json = require "neap.io.json"
local neap = require "neap"
local small_model = require "spec.support.small_model"

local TEXT =
  [[{"name": "Zoë", "tags": ["a", "東京"], "age": 12, "a": {"a":1,"a":null}} "\n" -3.5e2 ]]
local tok = neap.tokenizer.train(TEXT:rep(4), 300, { special_tokens = { "<|end|>" } })

local function takes(schema, text)
  local guide = Guide.new(compile("test", schema), tok, {})
  for _, id in ipairs(tok:encode(text):totable()) do
    if guide:banned(tok.size):item(id) or not guide:advance(id) then return false end
  end
  return guide.is_complete
end

local TREE = [[{"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"type": "object", "required": ["kids"],
  "properties": {"kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}},
  "additionalProperties": false}}}]]
local PETS = [[{"discriminator": {"propertyName": "is"}, "oneOf": [
  {"type": "object", "properties": {"is": {"const": "cat"}, "n": {"type": "null"}}},
  {"type": "object", "properties": {"is": {"const": "dog"}, "n": {"type": "boolean"}}}]}]]

-- A schema, the documents that it takes, and those that it does not, with " | " between them.
local CASES = {
  {
    "{}",
    [[null | -0.5E+10 | [ ] | {"a": [{"a": 1}], "b": {}}]],
    "nul | 01 | 1. | [1,] | {1:2} | 1 1 | +1",
  },
  {
    '{"type": "object"}',
    '{\n\t"a": {\n        "a": 1\n  }\n}',
    [[[] | {"a":1,"\u0061":2} | {  } | {} ]],
  },
  {
    '{"type": "string", "minLength": 2, "maxLength": 3}',
    [["東京" | "\ud83d\ude00😀\n" | "\"\\\/" | "\uD7FF\uE000"]],
    [["😀" | "abcd" | "a\ud83d" | "a\ude00" | "a\x" | "a	" | "a\ud83d\u0061"]],
  },
  {
    '{"type": "integer", "minimum": -12, "exclusiveMaximum": 305}',
    "-12 | 0 | 99 | 304",
    "-13 | 305 | 1000 | 1.5",
  },
  { '{"type": "integer", "minimum": 1, "multipleOf": 7}', "7 | 7007", "0 | -7 | 7008" },
  { '{"maximum": 9223372036854775807}', "9223372036854770000", "9223372036854775808" },
  {
    '{"type": "number", "exclusiveMinimum": 0.1, "maximum": 2.5}',
    "0.11 | 1 | 2.50 | 2.4999",
    "0.1 | 0.10000000000000000001 | 2.51 | 3 | -1 | 1e5",
  },
  {
    '{"enum": ["é", "ab", 2, null, [1, {"a": false}]], "maxLength": 1}',
    [["é" | "\u00E9" | 2 | null | [1, {"a":false}] ]] .. "| 2.0",
    [["ab" | "" | 20 | [1] | [1,{"a":true}] | true]],
  },
  {
    '{"prefixItems": [{"type": "null"}], "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}',
    "[null,true] | [null, true, false]",
    "[null] | [true,true] | [null,null] | [null,true,true,true]",
  },
  {
    '{"properties": {"a": {"type": "null"}, "b": false}, "required": ["c"], "additionalProperties": {"type": "integer"}}',
    '{"c":1} | {"a":null,"c":1,"ab":2} | {"c":1,"":2,"a":null}',
    [[{} | {"c":null} | {"c":1,"\u0061":1} | {"c":1,"b":1} | {"c":1,"c":1} | {"c":1,"d":"x"}]],
  },
  { TREE, '{"kids":[{"kids":[]},{"kids":[{"kids":[]}]}]}', '{"kids":[{}]} | {"kids":[],"a":1}' },
  { PETS, '{"n":null,"is":"cat"} | {"is":"dog","n":true}', '{"n":true,"is":"cat"} | {}' },
  {
    '{"allOf": [{"minimum": 3}, {"anyOf": [{"maximum": 4}, {"const": 9}]}]}',
    "3 | 4 | 9",
    "2 | 5",
  },
  {
    [[{"pattern": "^(ab|[^a-y\\d]){2,}$|é+!", "maxLength": 4}]],
    [["abz" | "aéé!" | "東z"]],
    [["ab" | "z1" | "ababz"]],
  },
  {
    '{"format": "date"}',
    '"2024-02-29" | "2000-02-29"',
    '"1900-02-29" | "2023-04-31" | "0000-01-01"',
  },
}

describe("a schema", function()
  for _, case in ipairs(CASES) do
    it("takes just its own documents: " .. case[1]:sub(1, 50), function()
      for i, wanted in ipairs { true, false } do
        for text in (case[i + 1] .. " | "):gmatch "(.-) | " do
          assert.equal(wanted, takes(case[1], text), text)
        end
      end
    end)
  end

  it("takes only well-formed UTF-8", function()
    local parser = compile("test", { type = "string" })
    for bytes, wanted in pairs {
      ["\194\128\237\159\191\244\143\191\191\224\160\128"] = true,
      ["\192\128"] = false,
      ["\224\159\191"] = false,
      ["\237\160\128"] = false,
      ["\244\144\128\128"] = false,
      ["\230\157"] = false,
      ["\128"] = false,
    } do
      local state = parser.start
      for character in ('"' .. bytes .. '"'):gmatch "." do
        state = state and parser:move(state, character:byte())
      end
      assert.equal(wanted, state ~= nil)
    end
  end)

  it("masks just the tokens that its parser refuses, and never leaves a model stuck", function()
    for _, case in ipairs(CASES) do
      local parser = compile("test", case[1])
      local guide = Guide.new(parser, tok, {})
      for _ = 1, 25 do
        local banned = guide:banned(tok.size + 2)
        for id, is_banned in ipairs(banned:totable()) do
          local bytes, is_special = tok:bytes(id)
          local state = bytes and not is_special and guide.state
          for i = 1, state and #bytes or 0 do
            state = state and parser:move(state, bytes:byte(i))
          end
          if is_banned ~= not state then error(("token %d in %s"):format(id, case[1])) end
        end
        guide:advance(banned:logical_not():to("float32"):multinomial(1):item())
        if not guide.is_open then guide = Guide.new(parser, tok, {}) end
      end
    end
  end)

  it("bounds a document's depth, however ambiguous the schema is", function()
    local nested = { type = "array", items = { ["$ref"] = "#" } }
    local schema = { anyOf = { nested, { allOf = { nested }, maxItems = 1 } } }
    assert.is_true(takes(schema, ("["):rep(64) .. ("]"):rep(64)))
    assert.is_false(takes(schema, ("["):rep(65) .. ("]"):rep(65)))
  end)

  it("is refused by name where it cannot be held", function()
    local cyclic = {}
    cyclic.items = cyclic
    for schema, message in pairs {
      [{ items = { ["not"] = {} } }] = "'not' is not supported",
      [{ uniqueItems = true }] = "'uniqueItems'",
      [{ format = "color" }] = "'format'",
      [{ type = "text" }] = "'type'",
      [{ multipleOf = 0.1 }] = "'multipleOf'",
      [{ pattern = "(?=a)" }] = "not supported at '(?='",
      [{ pattern = "a.{30}$" }] = "too complex",
      [{ oneOf = { { type = "integer" }, { minimum = 2 } } }] = "'oneOf'",
      [{ ["$ref"] = "other.json" }] = "$ref",
      [{ ["$ref"] = "#/$defs/none" }] = "no schema",
      [{ ["$ref"] = "#" }] = "back to itself",
      [{ type = "object", required = { "a" }, properties = { a = { ["$ref"] = "#" } } }] = "no document",
      [{ title = ("a"):rep(2 ^ 18) }] = "256 KiB",
      [cyclic] = "128 levels",
      ["{"] = "not JSON",
    } do
      expect.error(function() compile("test", schema) end, message)
    end
  end)

  it("holds each row of generate to a document, and ends it there", function()
    local model = small_model("Llama", { vocab = 320, layers = 1, context = 400 })
    local schema = {
      type = "object",
      properties = {
        n = { type = "integer", minimum = 5, maximum = 40 },
        s = { type = "string", maxLength = 4 },
      },
      required = { "n", "s" },
      additionalProperties = false,
    }
    local options =
      { schema = schema, tokenizer = tok, temperature = 1, max_tokens = 300, details = true }
    local ids, details = model:generate({ { 2 }, { 3 }, { 4 }, { 5 } }, options)
    for row, reply in ipairs(details) do
      local value = json.decode(reply.text)
      assert.same({ "stop", tok:decode(ids[row]) }, { reply.finish_reason, reply.text })
      assert.is_true(value.n >= 5 and value.n <= 40 and type(value.s) == "string")
    end
  end)

  it(
    "lets a stop token end only a whole document, and draws again where a key would repeat",
    function()
      local letters = neap.tokenizer.characters '{}":,1a.'
      local model = small_model("Llama", { vocab = letters.size, layers = 1 })
      local function text_of(schema, liked)
        local options =
          { schema = schema, tokenizer = letters, stop = letters:id ".", logit_bias = {} }
        for rank = 1, #liked do
          options.logit_bias[letters:id(liked:sub(rank, rank))] = 1000 - 100 * rank
        end
        options.max_tokens = 12
        return letters:decode(model:generate({ 1 }, options))
      end
      assert.equal("1", text_of({ type = "integer" }, ".1"))
      assert.equal(
        '{"":1,",":1,',
        text_of({ type = "object", additionalProperties = { const = 1 } }, '.",')
      )
    end
  )
end)
