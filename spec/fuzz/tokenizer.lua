-- Damages each kind of tokenizer.json, a vocab.txt, a tokenizer_config.json and a config.json at
-- random. Each must then work, or be refused by name.
-- Random text must come back from a tokenizer as it went in, unless it is not UTF-8.
-- usage: luajit spec/fuzz/tokenizer.lua [rounds] [seed]
local neap = require "neap" -- first, as it sets the search paths

local files = require "spec.support.files"
local json = require "neap.io.json"
local samples_of = require "spec.support.tokenizers"
local utf8 = require "neap.base.utf8"

local ROUNDS, SEED = (tonumber(arg[1]) or 20000) / 10, tonumber(arg[2]) or os.time()

local PIECES = {
  "a",
  "a",
  "b",
  " ",
  " ",
  "\n",
  "1",
  "'s",
  "é",
  "\u{301}",
  "\u{3000}",
  "🙂",
  "\0",
  "<s>",
  "ﬁ",
  "A",
  "東",
}
local VALUES =
  { json.null, true, false, -1, 0, 3, 0.5, 300, 1e300, "", "a", "(", "a b", "NFKD", "Sequence" }

local function pick(list) return list[math.random(#list)] end

local function random_text()
  local parts = {}
  for i = 1, math.random(0, 40) do
    parts[i] = math.random(100) == 1 and string.char(math.random(128, 255)) or pick(PIECES)
  end
  return table.concat(parts)
end

-- Replaces one value, at any depth.
local function damage(owner)
  local key = json.is_list(owner) and math.random(#owner) or pick(json.keys(owner))
  local value = owner[key]
  if type(value) == "table" and next(value) and math.random(6) > 1 then return damage(value) end
  owner[key] = pick { pick(VALUES), pick(VALUES), {}, { pick(VALUES) }, { value } }
end

-- A sound file may still lack what a text or a pair needs.
local LACKS = { "no unk_id", "no template for a pair", "special tokens alone", "grow the text" }

local function use_tokenizer(path)
  local tok, sample = neap.tokenizer.load(path), random_text()
  if utf8.find_flaw(sample) then return end
  local options =
    { offsets = true, max_length = 30, pairs = pick { { "a", sample }, false } or nil }
  local ok, batch = pcall(tok.batch, tok, { sample, "" }, options)
  for _, lack in ipairs(ok and {} or LACKS) do
    if batch:find(lack, 1, true) then return end
  end
  for _, range in ipairs(assert(ok and batch, batch).offsets[1]:totable()) do
    assert(range[1] <= range[2] + 1 and range[2] <= math.max(#sample, 1), "an offset is outside")
  end
  assert(not utf8.find_flaw(tok:decode(batch.ids)), "decode gave no UTF-8")
end

local function damage_bytes(bytes)
  local at = math.random(#bytes)
  local new = pick { "", "\n", "A", "/", string.char(math.random(0, 255)) }
  return bytes:sub(1, at - 1) .. new .. bytes:sub(pick { at, at + 1, at + 1, #bytes + 1 })
end

local function full_description(path)
  neap.tokenizer.train("a ab aab 11 éé", 270, { special_tokens = { "<s>" } }):save(path)
  local found = json.read("fuzz", path)
  local split = { type = "Split", pattern = { Regex = [[\s+|\p{L}+]] }, behavior = "Isolated" }
  found.pre_tokenizer = { type = "Sequence", pretokenizers = { split, found.pre_tokenizer } }
  found.normalizer = { type = "Sequence", normalizers = { { type = "NFC" } } }
  found.post_processor = {
    type = "TemplateProcessing",
    single = { { SpecialToken = { id = "<s>" } }, { Sequence = { id = "A" } } },
    special_tokens = { ["<s>"] = { ids = { 0 } } },
  }
  return json.encode(found)
end

local function round_trip()
  local sample = random_text()
  local ok, tok = pcall(neap.tokenizer.train, sample, 280, { special_tokens = { "<s>" } })
  assert(ok == not utf8.find_flaw(sample), tok)
  if not ok then return end
  local write, parts = tok:stream(), {}
  for i, id in ipairs(tok:encode(sample):totable()) do
    parts[i] = write(id)
    assert(not utf8.find_flaw(parts[i]), "a character was split")
  end
  assert(table.concat(parts) == sample, "the text changed")
  assert(not utf8.find_flaw(tok:decode(neap.randint(1, tok.size, { 30 }))), "decode gave no UTF-8")
end

math.randomseed(SEED)
local folder, refused = files.make_folder(), 0
files.write(folder .. "model.safetensors", files.read "spec/fixtures/llama/model.safetensors")
local bare = files.make_folder()
local BARE = {
  ["vocab.txt"] = table.concat(samples_of.WORDS, "\n"),
  ["tokenizer_config.json"] = json.encode {
    do_lower_case = true,
    strip_accents = false,
    model_max_length = 9,
    padding_side = "left",
    cls_token = "[CLS]",
    tokenizer_class = "BertTokenizer",
  },
}

local function use_bare()
  local damaged = pick(json.keys(BARE))
  for name, source in pairs(BARE) do
    local value = name == damaged and json.decode(source)
    if value then damage(value) end
    source = value and json.encode(value) or name == damaged and damage_bytes(source) or source
    files.write(bare .. name, source)
  end
  local ok, problem = pcall(use_tokenizer, bare)
  assert(ok, not ok and problem:gsub(bare:sub(1, -2):gsub("%p", "%%%0"), folder))
end

local function use_charsmap(path)
  local value, rules = samples_of.unigram(), samples_of.charsmap(samples_of.RULES)
  local at = math.random(#rules)
  for _ = 1, 200 do -- most of the trie is empty
    at = rules:byte(at) == 0 and math.random(#rules) or at
  end
  rules = rules:sub(1, at - 1) .. string.char(math.random(0, 255)) .. rules:sub(at + 1)
  value.normalizer = samples_of.precompiled(pick { rules, rules, damage_bytes(rules) })
  use_tokenizer(files.write(path, json.encode(value)))
end

local samples = {
  { "tokenizer.json", json.encode(samples_of.word_piece()), use_tokenizer },
  { "tokenizer.json", json.encode(samples_of.unigram()), use_tokenizer },
  { "tokenizer.json", nil, use_charsmap },
  { "unused", nil, use_bare },
  { "tokenizer.json", full_description(folder .. "tokenizer.json"), use_tokenizer },
  {
    "config.json",
    files.read "spec/fixtures/llama/config.json",
    function() neap.models.load(folder) end,
  },
}
for round = 1, ROUNDS do
  local name, source, use = unpack(samples[round % #samples + 1], 1, 3)
  if source then
    local value = json.decode(source)
    damage(value)
    files.write(folder .. name, json.encode(value))
  end
  local ok, problem = pcall(use, folder .. name)
  local is_clear = ok or problem:find(folder:sub(1, -2), 1, true) and not problem:find "attempt to"
  refused = refused + (ok and 0 or 1)
  if is_clear then
    is_clear, problem = pcall(round_trip)
  end
  if not is_clear then
    error(("seed %d, round %d, %s: %s"):format(SEED, round, folder, problem), 0)
  end
end
files.remove_folder(folder)
files.remove_folder(bare)
print(
  ("tokenizer: %d damaged files, of which %d were refused (seed %d)"):format(ROUNDS, refused, SEED)
)
