-- Small tokenizer.json files of the WordPiece and Unigram kinds.
local bit = require "bit"
local ffi = require "ffi"

local tokenizers = {}

tokenizers.WORDS = {}
for word in ("[PAD] [UNK] [CLS] [SEP] [MASK] a b ab ##a ##b ##ab e é A , ' 東 i"):gmatch "%S+" do
  table.insert(tokenizers.WORDS, word)
end

function tokenizers.word_piece()
  local vocab, added = {}, {}
  for i, word in ipairs(tokenizers.WORDS) do
    vocab[word], added[i] = i - 1, i <= 5 and { id = i - 1, content = word, special = true } or nil
  end
  return {
    added_tokens = added,
    normalizer = { type = "BertNormalizer", lowercase = true },
    pre_tokenizer = { type = "BertPreTokenizer" },
    post_processor = { type = "BertProcessing", cls = { "[CLS]", 2 }, sep = { "[SEP]", 3 } },
    decoder = { type = "WordPiece", prefix = "##", cleanup = true },
    model = {
      vocab = vocab,
      unk_token = "[UNK]",
      continuing_subword_prefix = "##",
      max_input_chars_per_word = 6,
    },
  }
end

-- SentencePiece's compiled form of rules, with a block of 256 units for each node of the trie.
function tokenizers.charsmap(rules)
  local units, texts, blocks = ffi.new "uint32_t[4097]", "", 1
  local trie = units + 1
  units[0], trie[0] = 4 * 4096, bit.lshift(256, 10)
  for _, rule in ipairs(rules) do
    local base, place = 256, 0
    for _, byte in ipairs { rule[1]:byte(1, -1) } do
      place = base + byte
      if trie[place] == 0 then
        blocks = blocks + 1
        trie[place] = bit.lshift(bit.bxor(place, 256 * blocks), 10) + byte
      end
      base = bit.bxor(place, bit.rshift(trie[place], 10))
    end
    trie[place], trie[base] = trie[place] + 256, 2 ^ 31 + #texts
    texts = texts .. rule[2] .. "\0"
  end
  return ffi.string(units, ffi.sizeof(units) --[[@as integer]]) .. texts
end

tokenizers.RULES = { { "ﬁ", "fi" }, { "e\u{301}", "é" }, { "\1", "" }, { "\n", " " } }

local DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

function tokenizers.precompiled(bytes)
  local text = bytes:gsub("..?.?", function(group)
    local a, b, c = group:byte(1, 3)
    local value, digits = a * 65536 + (b or 0) * 256 + (c or 0), ""
    for i = 0, 3 do
      local at = bit.rshift(value, 18 - 6 * i) % 64 + 1
      digits = digits .. (i <= #group and DIGITS:sub(at, at) or "=")
    end
    return digits
  end)
  return { type = "Precompiled", precompiled_charsmap = text }
end

function tokenizers.unigram()
  local vocab = {}
  local scores = "<pad> 0 </s> 0 <unk> 0 ▁ -2 a -3 b -3 ▁a -2 ▁ab -9 bb -1 f -4 i -4 é -4"
  for token, score in scores:gmatch "(%S+) (%S+)" do
    vocab[#vocab + 1] = { token, tonumber(score) }
  end
  local marks = { type = "Metaspace", replacement = "▁", prepend_scheme = "always" }
  local squeeze = { type = "Replace", pattern = { Regex = " {2,}" }, content = " " }
  local rules = tokenizers.precompiled(tokenizers.charsmap(tokenizers.RULES))
  local first, second = { Sequence = { id = "A" } }, { Sequence = { id = "B", type_id = 2 } }
  local stop = { SpecialToken = { id = "</s>", type_id = 0 } }
  return {
    added_tokens = { { id = 1, content = "</s>", special = true } },
    normalizer = { type = "Sequence", normalizers = { rules, squeeze } },
    pre_tokenizer = marks,
    decoder = marks,
    post_processor = {
      type = "TemplateProcessing",
      single = { first, stop },
      pair = { second, stop, first },
      special_tokens = { ["</s>"] = { ids = { 1 } } },
    },
    model = { vocab = vocab, unk_id = 2 },
  }
end

return tokenizers
