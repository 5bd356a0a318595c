local expect = require "spec.support.expect"
local json = require "neap.io.json"
local neap = require "neap"
local process = require "spec.support.process"

local BYTES = { type = "ByteLevel", add_prefix_space = false, use_regex = false }
local TEXT = ("the cat sat on the mat; naïve 東京 🙂\n"):rep(3)

-- A tokenizer.json with every byte, and a token for each of these merges.
local function description(merges, parts)
  local found = process.with_file("", function(path)
    neap.tokenizer.train("", 256):save(path)
    return json.read("spec", path)
  end)
  for i, merge in ipairs(merges) do
    found.model.merges[i] = merge
    found.model.vocab[type(merge) == "table" and table.concat(merge) or merge:gsub(" ", "")] = 255
      + i
  end
  for key, value in pairs(parts or {}) do
    found[key] = value
  end
  return found
end

local function load(found) return process.with_file(json.encode(found), neap.tokenizer.load) end

local function pieces(tok, text, options)
  local ids = tok:encode(text, options):totable()
  for i, id in ipairs(ids) do
    ids[i] = tok:decode(id)
  end
  return table.concat(ids, "|")
end

describe("a BPE tokenizer", function()
  it("merges by rank, then from the left, in either spelling", function()
    local tok = load(description { "b c", { "a", "b" }, "a a", { "a", "bc" } })
    assert.equal("abc|ab|aa|a", pieces(tok, "abcabaaa"))
    assert.same({ 260, 260, "abc" }, { tok.size, tok:id "abc", tok:token(260) })
    assert.same({ tok:encode(" "):item(), "Ġ" }, { tok:id "Ġ", tok:token(tok:id "Ġ") })
    assert.same({}, { tok:id "cab", tok:token(261) })
  end)

  it("takes a whole word with ignore_merges", function()
    local found = description {}
    found.model.vocab.cat = 256
    assert.equal("c|a|t", pieces(load(found), "cat"))
    found.model.ignore_merges = true
    assert.equal("cat| |c|a|t", pieces(load(found), "cat cat"))
  end)

  it("splits by each pre-tokenizer in turn", function()
    local merges = { "1 2", "12 3", "123 4", "Ġ Ġ", "Ġ a", "a 1" }
    local function split(text, ...)
      local sequence = { type = "Sequence", pretokenizers = { ... } }
      return pieces(load(description(merges, { pre_tokenizer = sequence })), text)
    end
    local threes = { type = "Split", pattern = { Regex = [[\p{N}{1,3}]] }, behavior = "Isolated" }
    assert.equal("  | a|1234", split("   a1234", { type = "ByteLevel" }))
    assert.equal(" a", split("a", { type = "ByteLevel", add_prefix_space = true }))
    assert.equal("a|123|4", split("a1234", threes, BYTES))
    assert.equal("a|1|2", split("a12", { type = "Digits", individual_digits = true }, BYTES))
  end)

  it("reads a split pattern as the tokenizers library does", function()
    local function cut(pattern, behavior)
      local step = { type = "Split", pattern = { Regex = pattern }, behavior = behavior }
      step.invert = behavior == "Removed"
      local sequence = { type = "Sequence", pretokenizers = { step, BYTES } }
      return load(
        description({ "1 2", "12 3", "123 4", "2 3", "23 4" }, { pre_tokenizer = sequence })
      )
    end
    for _, case in ipairs {
      { [[\p{Han}+]], "「漢字」、x", "漢字" },
      { [[\p{katakana}+]], "コーヒー。", "コヒ" },
      { [[\P{Greek}]], "α\u{342}1", "\u{342}1" },
      { [=[[\p{L}&&[^\p{Han}]]]=], "a漢b1", "ab" },
      { [[\h]], "fg 9\t", "f9" },
      { [[\s]], "a\u{180e}\u{85}", "\u{85}" },
      { [[\w]], "e\u{301}‿-", "e\u{301}‿" },
      { [[\P{^Word}]], "a²!", "a²" },
      { "[[:punct:]]", "a$,€", "$,€" },
      { "[:punct:]", "a$:p", ":p" },
      { [[a\d{2}+]], "a12345", "a1234" },
      { "(?i)ss", "aßb", "ß" },
      { "(?m)a.", "a\n", "a\n" },
      { "^.|.$", "abc\ndef", "acdf" },
    } do
      local tok = cut(case[1], "Removed")
      assert.equal(case[3], tok:decode(tok:encode(case[2])), case[1])
    end
    assert.equal("1|234", pieces(cut([[(?=(\d{3})+(?!\d))]], "Isolated"), "1234"))
  end)

  it("gives a word the same ids each time, however many words there are", function()
    local tok, words = load(description { "1 2", "Ġ 12", "3 3" }), {}
    for i = 1, 70000 do
      words[i] = " " .. i
    end
    local text = table.concat(words)
    local ids = tok:encode(text .. text)
    assert.equal(text .. text, tok:decode(ids))
    assert.is_true(
      ids:narrow(1, 1, #ids / 2):eq(ids:narrow(1, #ids / 2 + 1, #ids / 2)):all():item()
    )
  end)

  it("takes a single_word token only between words", function()
    local added = { { id = 256, content = "ab", single_word = true } }
    local tok = load(description({}, { added_tokens = added }))
    assert.equal("ab|-|ab| |a|b|_| |1|a|b", pieces(tok, "ab-ab ab_ 1ab"))
    assert.equal(4, #tok:encode "éab")
  end)

  it("finds a token in the white space that another has stripped", function()
    local added = { { id = 256, content = "<s>", rstrip = true }, { id = 257, content = "\n" } }
    assert.equal("<s>|\n|a", pieces(load(description({}, { added_tokens = added })), "<s> \na"))
  end)

  it("decodes an added token that merges also make as the text that they made it of", function()
    local tok = load(description({ "Ġ a" }, { added_tokens = { { id = 256, content = "Ġa" } } }))
    assert.equal("b| a", pieces(tok, "b a"))
  end)

  it("decodes an id with no token to nothing", function()
    local found = description {}
    found.model.vocab.far = 299
    local tok = load(found)
    local ids, write = tok:encode("é"):totable(), tok:stream()
    assert.equal("éfar", tok:decode { ids[1], 280, ids[2], 301, 300, 2 ^ 40 })
    assert.same({ "", "", "", "é" }, { write(ids[1]), write(280), write(5000), write(ids[2]) })
    assert.same({ 300 }, { tok.size, tok:token(280), tok:token(2 ^ 40) })
  end)

  it("saves added tokens after a gap where the tokenizers library keeps their ids", function()
    local tok = load(description({}, { added_tokens = { { id = 260, content = "<s>" } } }))
    assert.equal(261, tok:encode("<s>"):item())
    process.with_file("", function(path)
      tok:save(path)
      assert.equal(260, json.read("spec", path).model.vocab["<s>"])
    end)
  end)

  it("normalises", function()
    local function normal(form, text)
      local tok = load(description({}, { normalizer = { type = form } }))
      return tok:decode(tok:encode(text))
    end
    assert.equal("é ﬁ", normal("NFC", "e\u{301} ﬁ"))
    assert.equal("é fi", normal("NFKC", "e\u{301} ﬁ"))
    assert.equal("e\u{323}\u{301}", normal("NFD", "é\u{323}"))
  end)

  it("finds added tokens, longest first, and the frame round a text", function()
    local tok = load(description({}, {
      added_tokens = {
        { id = 256, content = "<s>", special = true },
        { id = 257, content = "<s>é", lstrip = true, rstrip = true },
      },
      post_processor = {
        type = "TemplateProcessing",
        single = { { SpecialToken = { id = "<s>" } }, { Sequence = { id = "A" } } },
        special_tokens = { ["<s>"] = { ids = { 256 } } },
      },
    }))
    assert.equal("a| |<s>|<s>é|b", pieces(tok, "a <s> \u{3000}<s>é\nb"))
    assert.equal("<|s|>", pieces(tok, "<s>", { split_special_tokens = true }))
    assert.equal("<s>|a", pieces(tok, "a", { add_special_tokens = true }))
    assert.equal("<s>é", tok:decode({ 257, 258 }, { skip_special_tokens = true }))
  end)

  it("streams whole characters, and marks bytes that make none", function()
    local tok = neap.tokenizer.train("", 256)
    local ids, write, parts = tok:encode "a🙂é", tok:stream(), {}
    for i = 1, #ids - 1 do
      parts[i] = write(ids[i])
    end
    assert.same({ "a", "", "", "", "🙂", "" }, parts)
    assert.same({ "\u{fffd}", "" }, { write(), write() })
    assert.equal("\u{fffd}a", tok:decode(ids[neap.tensor({ 2, 3, 1 }, { dtype = "int64" })]))
  end)

  it("encodes a megabyte with no spaces quickly", function()
    local tok, started =
      load(description({ "a a", "aa aa" }, { normalizer = { type = "NFC" } })), os.clock()
    assert.equal(2 ^ 18, #tok:encode(("a"):rep(2 ^ 20)))
    assert.equal(2 ^ 20, #tok:encode(("\u{301}\u{323}"):rep(2 ^ 18)))
    assert.is_true(os.clock() - started < 5)
  end)

  it("refuses bad text and ids", function()
    local tok = neap.tokenizer.train("", 256)
    expect.error(
      function() tok:encode "caf\233" end,
      "bpe_spec.lua",
      "encode",
      "not UTF-8 at byte 4"
    )
    expect.error(function() tok:encode "\237\160\128" end, "not UTF-8 at byte 1")
    expect.error(function() tok:decode { 0 } end, "add 1")
    expect.error(function() tok:decode(-100) end, "1..256")
    expect.error(function() tok:decode(neap.ones(1)) end, "float32")
    expect.error(function() tok.encode "a" end, "colon")
  end)

  it("refuses by name what it cannot follow", function()
    local function split(pattern, behavior)
      local step =
        { type = "Split", pattern = { Regex = pattern }, behavior = behavior or "Isolated" }
      return { pre_tokenizer = { type = "Sequence", pretokenizers = { step, BYTES } } }
    end
    local function model(vocab, merges)
      return { model = { vocab = vocab, merges = json.list(merges) } }
    end
    for piece, parts in pairs {
      WordLevel = { model = { type = "WordLevel" } },
      byte_fallback = { model = { vocab = { a = 0 }, merges = json.list {}, byte_fallback = true } },
      ByteLevel = { normalizer = { type = "ByteLevel" } },
      Metaspace = { pre_tokenizer = { type = "Metaspace" } },
      ["decoder 'ByteLevel'"] = { pre_tokenizer = json.null },
      Fuse = { decoder = { type = "Fuse" } },
      Unheard = { post_processor = { type = "Unheard" } },
      disagree = { added_tokens = { { id = 5, content = "ab" } } },
      Scattered = split("a", "Scattered"),
      Klingon = split "\\p{Klingon}",
      parenthesis = split "(a",
      ["merge 1"] = model({ a = 0 }, { "a a" }),
      ["two tokens"] = model({ a = 0, b = 0 }, {}),
      ["2^22"] = model({ a = 1e9 }, {}),
    } do
      process.with_file(json.encode(description({}, parts)), function(path)
        expect.error(function() neap.tokenizer.load(path) end, path, piece)
      end)
    end
    expect.error(function() process.with_file("{", neap.tokenizer.load) end, "not JSON")
    expect.error(function() neap.tokenizer.load "missing/tokenizer.json" end, "No such file")
  end)
end)

describe("tokenizer.train", function()
  it("merges the commonest pair first, and of equals, the lowest", function()
    local tok =
      neap.tokenizer.train("aaaaa\nbc\nbc\nab\nab<end>zz", 1000, { special_tokens = { "<end>" } })
    local learnt = {}
    for id = 258, tok.size do
      table.insert(learnt, tok:token(id))
    end
    assert.same({ "aa", "ab", "bc", "zz", "aaa", "aaaaa" }, learnt)
    assert.equal(1, tok:id "<end>")
  end)

  it("gives a tokenizer that loses no text, and saves", function()
    local tok, other = neap.tokenizer.train(TEXT, 280), "unseen\0 ζ\r\n  "
    assert.equal(280, tok.size)
    assert.is_true(#tok:encode(TEXT) < #TEXT / 2)
    assert.equal(other, tok:decode(tok:encode(other)))
    process.with_file("", function(path)
      tok:save(path)
      assert.same(tok:encode(TEXT):totable(), neap.tokenizer.load(path):encode(TEXT):totable())
    end)
  end)

  it("refuses bad sizes, texts and special tokens", function()
    local function train(...)
      local options = { special_tokens = { ... } }
      return function() neap.tokenizer.train(TEXT, 300, options) end
    end
    expect.error(function() neap.tokenizer.train(TEXT, 255) end, "from 256")
    expect.error(function() neap.tokenizer.train("\255", 300) end, "not UTF-8")
    expect.error(train("<a>", "<a>"), "twice")
    expect.error(train "", "1 to 1024 bytes")
    expect.error(train(1), "must be a string")
  end)
end)
