-- Damages a tokenizer.json and a config.json at random. Each must then work, or be refused by name.
-- Random text must come back from a tokenizer as it went in, unless it is not UTF-8.
-- usage: luajit spec/fuzz/tokenizer.lua [rounds] [seed]
local neap = require "neap" -- first, as it sets the search paths

local files = require "spec.support.files"
local json = require "neap.io.json"
local text = require "neap.data.text"

local ROUNDS, SEED = (tonumber(arg[1]) or 20000) / 10, tonumber(arg[2]) or os.time()

local PIECES =
  { "a", "a", "b", " ", " ", "\n", "1", "'s", "é", "\u{301}", "\u{3000}", "🙂", "\0", "<s>" }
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

local function use_tokenizer(path)
  local tok = neap.tokenizer.load(path)
  local sample = random_text()
  if not text.find_flaw(sample) then
    tok:decode(tok:encode(sample, { add_special_tokens = true }))
  end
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
  assert(ok == not text.find_flaw(sample), tok)
  if not ok then return end
  local write, parts = tok:stream(), {}
  for i, id in ipairs(tok:encode(sample):totable()) do
    parts[i] = write(id)
    assert(not text.find_flaw(parts[i]), "a character was split")
  end
  assert(table.concat(parts) == sample, "the text changed")
  assert(not text.find_flaw(tok:decode(neap.randint(1, tok.size, { 30 }))), "decode gave no UTF-8")
end

math.randomseed(SEED)
local folder, refused = files.make_folder(), 0
files.write(folder .. "model.safetensors", files.read "spec/fixtures/llama/model.safetensors")
local samples = {
  { "tokenizer.json", full_description(folder .. "tokenizer.json"), use_tokenizer },
  {
    "config.json",
    files.read "spec/fixtures/llama/config.json",
    function() neap.models.load(folder) end,
  },
}
for round = 1, ROUNDS do
  local name, source, use = unpack(samples[round % 2 + 1])
  local value = json.decode(source)
  damage(value)
  local ok, problem = pcall(use, files.write(folder .. name, json.encode(value)))
  local is_clear = ok or problem:find(folder, 1, true) and not problem:find "attempt to"
  refused = refused + (ok and 0 or 1)
  if is_clear then
    is_clear, problem = pcall(round_trip)
  end
  if not is_clear then
    error(("seed %d, round %d, %s: %s"):format(SEED, round, folder, problem), 0)
  end
end
files.remove_folder(folder)
print(
  ("tokenizer: %d damaged files, of which %d were refused (seed %d)"):format(ROUNDS, refused, SEED)
)
