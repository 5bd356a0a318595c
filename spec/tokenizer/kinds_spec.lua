local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local process = require "spec.support.process"
local samples = require "spec.support.tokenizers"

local function load(description, parts)
  for key, part in pairs(parts or {}) do
    description[key] = part
  end
  return process.with_file(json.encode(description), neap.tokenizer.load)
end

local function spell(tok, ids)
  local tokens = ids:totable()
  for i, id in ipairs(tokens) do
    tokens[i] = tok:token(id)
  end
  return table.concat(tokens, " ")
end

local function tokens(tok, ...) return spell(tok, tok:encode(...)) end

local function sources(tok, text)
  local parts = tok:batch({ text }, { offsets = true }).offsets[1]:totable()
  for i, range in ipairs(parts) do
    parts[i] = text:sub(range[1], range[2])
  end
  return table.concat(parts, "|")
end

describe("WordPiece", function()
  local tok = load(samples.word_piece())

  it("takes the longest tokens, or gives up a whole word", function()
    assert.equal("ab ##ab ##a [UNK] , b", tokens(tok, "ababa abx,b"))
    assert.equal("ab ##ab ##ab [UNK]", tokens(tok, "ababab abababa"))
  end)

  it("normalises as BERT does, and knows where each token came from", function()
    local text = "É\u{a0}A\u{200b}B東İ [MASK]"
    assert.equal("e ab 東 i [MASK]", tokens(tok, text))
    assert.equal("|É|A\u{200b}B|東|İ|[MASK]|", sources(tok, text))
  end)

  it("decodes and streams with spaces between words", function()
    local ids, write, parts = tok:encode("aba, b", { add_special_tokens = true }), tok:stream(), {}
    for i, id in ipairs(ids:totable()) do
      parts[i] = write(id)
    end
    assert.same({ "[CLS]", " ab", "a", ",", " b", " [SEP]" }, parts)
    assert.equal("aba, b", tok:decode(ids, { skip_special_tokens = true }))
    assert.equal("##a", tok:decode(tok:id "##a"))
  end)

  it("applies normalizers in their order", function()
    local function steps(...)
      local list = { ... }
      for i, name in ipairs(list) do
        list[i] = { type = name }
      end
      return load(samples.word_piece(), { normalizer = { type = "Sequence", normalizers = list } })
    end
    assert.equal("e", tokens(steps("NFD", "StripAccents", "Lowercase"), "É"))
    assert.equal("é", tokens(steps("StripAccents", "Lowercase"), "É"))
    assert.equal("é a b", tokens(steps("Nmt", "Strip", "NFC"), " e\1\u{301}\u{200b}a b "))
  end)

  it("splits at punctuation with each behavior", function()
    for behavior, expected in pairs {
      Isolated = "|a|,|,|x|",
      Removed = "|a|x|",
      MergedWithPrevious = "|a,|,|x|",
      MergedWithNext = "|a|,|,x|",
      Contiguous = "|a|,,|x|",
    } do
      local step = { type = "Punctuation", behavior = behavior }
      assert.equal(expected, sources(load(samples.word_piece(), { pre_tokenizer = step }), "a,,x"))
    end
    local words = load(samples.word_piece(), { pre_tokenizer = { type = "Whitespace" } })
    assert.equal("|a_b|,'|a|", sources(words, "a_b,' a"))
  end)
end)

describe("Unigram", function()
  local tok = load(samples.unigram())

  it("takes the tokens of the best score, and joins unknown characters", function()
    assert.equal("▁a b ▁a bb ▁ <unk> a", tokens(tok, "ab abb 東京a"))
    assert.equal("ab abb", tok:decode(tok:encode "ab   abb"))
  end)

  it("applies a charsmap, with offsets", function()
    local text = "aﬁe\u{301}\1b\na"
    assert.equal("▁a f i é b ▁a", tokens(tok, text))
    assert.equal("a|ﬁ|ﬁ|e|b|\na|", sources(tok, text))
  end)

  it("falls back on bytes, and fails with nothing to fall back on", function()
    local description = samples.unigram()
    table.insert(description.model.vocab, { "<0x78>", 0 })
    description.model.byte_fallback = true
    assert.equal("▁a <0x78> <0x78> a <unk>", tokens(load(description), "axxaxy"))
    description.model.unk_id = json.null
    expect.error(function() load(description):encode "y" end, "encode", "no unk_id")
  end)

  it("refuses damaged files, and normalizers that grow without end", function()
    local rules = samples.charsmap(samples.RULES)
    for words, parts in pairs {
      damaged = { normalizer = samples.precompiled(rules:sub(1, 99)) },
      base64 = { normalizer = { type = "Precompiled", precompiled_charsmap = "?" } },
      ["entry 1"] = { model = { vocab = { { "a" } } } },
      unk_id = { model = { vocab = { { "a", 0 } }, unk_id = 1 } },
      ["1024 bytes"] = { model = { vocab = { { ("a"):rep(1025), 0 } } } },
      ByteLevel = { pre_tokenizer = { type = "ByteLevel" } },
    } do
      expect.error(function() load(samples.unigram(), parts) end, words)
    end
    local step = { type = "Replace", pattern = { Regex = "a" }, content = ("a"):rep(60) }
    local wide = load(samples.unigram(), { normalizer = step })
    expect.error(function() wide:encode(("a"):rep(999)) end, "grow the text")
  end)
end)

describe("pairs and batches", function()
  local tok = load(samples.word_piece())

  it("pads rows, with masks, types and offsets", function()
    local batch = tok:batch({ "a b", "" }, { pairs = { " e", "a" }, offsets = true })
    assert.equal("[CLS] [SEP] a [SEP] [PAD] [PAD]", spell(tok, batch.ids[2]))
    assert.same({ true, true, true, true, false, false }, batch.mask[2]:totable())
    assert.same({ { 1, 1, 1, 1, 2, 2 }, { 1, 1, 2, 2, 1, 1 } }, batch.types:totable())
    assert.same({ 1, 0, 1, 1, 3, 3, 1, 0, 2, 2, 1, 0 }, batch.offsets[1]:reshape(-1):totable())
    local left = tok:batch({ "a" }, { pad_to = 4, padding_side = "left" })
    assert.equal("[PAD] [CLS] a [SEP]", spell(tok, left.ids[1]))
    assert.is_nil(left.offsets)
    assert.equal(0, tok:batch({}).ids:size(1))
  end)

  it("follows a template's order and types", function()
    local other = load(samples.unigram())
    local batch = other:batch({ "a" }, { pairs = { "b" } })
    assert.equal("▁ b </s> ▁a", spell(other, batch.ids[1]))
    assert.same({ { 3, 3, 1, 1 } }, batch.types:totable())
  end)

  it("truncates by each strategy", function()
    local function cut(first, second, length, truncation)
      return tokens(tok, first, { pair = second, max_length = length, truncation = truncation })
    end
    assert.equal("a a a b", cut("a a a a a", "b", 4))
    assert.equal("a a b", cut("a a a a", "b b b", 3))
    assert.equal("a b b", cut("a a a", "b b b", 3))
    assert.equal("a b b b", cut("a a", "b b b", 4, "only_first"))
    assert.equal("a a a b", cut("a a a", "b b", 4, "only_second"))
    assert.equal("[CLS] a [SEP]", tokens(tok, "a b", { max_length = 3, add_special_tokens = true }))
    expect.error(function() cut("a", "b b b", 3, "only_first") end, "encode", "leave nothing")
  end)

  it("gives BPE's offsets, trimmed if the file says so", function()
    local bytes = neap.tokenizer.train("ab ab ab", 258)
    assert.equal("ab| ab|é|é", sources(bytes, "ab abé"))
    local description =
      json.decode(require("neap.tokenizer.bpe").export(bytes, "")["tokenizer.json"])
    local step = { type = "ByteLevel", trim_offsets = true, add_prefix_space = false }
    assert.equal("ab||ab", sources(load(description, { post_processor = step }), "ab  ab"))
  end)

  it("says what is wrong", function()
    for words, call in pairs {
      ["entry 2 is 5"] = { { "a", 5 } },
      ["1 texts and 0 pairs"] = { { "a" }, { pairs = {} } },
      ["text 2: the text is not UTF-8"] = { { "a", "\255" } },
      ["pad_to is 2"] = { { "a" }, { pad_to = 2 } },
      ["over the limit"] = { { "a" }, { pad_to = 2 ^ 40 } },
      ["special tokens alone"] = { { "a" }, { max_length = 1 } },
      ["needs a pair"] = { { "a" }, { max_length = 5, truncation = "only_second" } },
      ["needs a max_length"] = { { "a" }, { truncation = "longest_first" } },
      ["not 'longest'"] = { { "a" }, { truncation = "longest" } },
      padding_side = { { "a" }, { padding_side = "top" } },
    } do
      expect.error(function() tok:batch(call[1], call[2]) end, "batch", words)
    end
  end)
end)

describe("an encoder's folder", function()
  local folder

  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  local function open(config)
    json.write("spec", folder .. "tokenizer_config.json", config)
    return neap.tokenizer.load(folder)
  end

  it("may have only a vocab.txt, and is saved as a tokenizer.json", function()
    files.write(folder .. "vocab.txt", table.concat(samples.WORDS, "\r\n") .. "\r\n")
    assert.equal("a e", tokens(neap.tokenizer.load(folder), "A É"))
    assert.equal("a é", tokens(open { strip_accents = false }, "A É"))
    assert.is_nil(open({ model_max_length = 1e30 }).max_length)
    expect.error(function() open { tokenizer_class = "EsmTokenizer" } end, "vocab.txt", "Esm")
    local tok = open { do_lower_case = false, max_len = 7, truncation_side = "left" }
    local model = neap.models.Llama { vocab = 32, layers = 1, width = 8, heads = 2 }
    neap.models.save(folder, model, { tokenizer = tok })
    for _, each in ipairs { tok, neap.tokenizer.load(folder) } do
      assert.same({ 7, #samples.WORDS }, { each.max_length, each.size })
      local options = { add_special_tokens = true, max_length = 4 }
      assert.equal("[CLS] A é [SEP]", tokens(each, "b A é", options))
    end
    tok.max_length = 5
    neap.models.save(folder, model, { tokenizer = tok })
    assert.equal(5, neap.tokenizer.load(folder).max_length)
    expect.error(
      function() neap.models.save(folder .. "a.gguf", model, { tokenizer = tok }) end,
      "WordPiece"
    )
  end)

  it("takes the parts of its class", function()
    json.write("spec", folder .. "tokenizer.json", samples.word_piece())
    assert.equal(
      "A",
      tokens(open { tokenizer_class = "BertTokenizer", do_lower_case = false }, "A")
    )
    assert.equal("a", tokens(open { do_lower_case = false }, "A"))
    json.write("spec", folder .. "tokenizer.json", samples.unigram())
    assert.equal("▁a ▁", tokens(open {}, "a "))
    local tok = open { tokenizer_class = "T5Tokenizer", extra_ids = 2 }
    assert.equal("▁a <extra_id_1>", tokens(tok, "a <extra_id_1>"))
  end)
end)
