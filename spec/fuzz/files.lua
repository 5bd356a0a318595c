-- Damages good files at random. Each must then load, or be refused by name, and quickly.
-- usage: luajit spec/fuzz/files.lua [rounds] [seed]
local files = require "spec.support.files"
local fuzz = require "spec.support.fuzz"
local neap = require "neap"
local t7 = require "spec.support.t7"

local PIECES =
  { "\0", "\255", "\255\255\255\255", "\0\0\0\0", "0", "9", "-1", "1e300", ".5", "[]", "{}" }
for piece in ('4294967296 null true " , : ( ) [ ] > u8 True U64 U16 BOOL state tensor'):gmatch "%S+" do
  table.insert(PIECES, piece)
end

local SENTENCEPIECE = {
  ["tokenizer.ggml.model"] = "llama",
  ["tokenizer.ggml.tokens"] = { "<unk>", "<s>", "<0x74>", "▁", "h", "e", "he", "▁he" },
  ["tokenizer.ggml.token_type"] = { 2, 3, 6, 1, 1, 1, 1, 1 },
  ["tokenizer.ggml.scores"] = { 0, 0, 0, 0, 0, 0, -1, -2 },
  ["tokenizer.ggml.bos_token_id"] = 1,
}

local function damage(bytes)
  local reach = math.min(#bytes, ({ 128, 1024, #bytes, #bytes })[math.random(4)]) -- headers come first
  local at, kind = math.random(math.max(reach, 1)), math.random(12)
  if kind == 1 then return bytes:sub(1, at) end
  local from = math.random(math.max(#bytes, 1))
  local piece = kind < 6 and string.char(math.random(0, 255))
    or kind < 8 and bytes:sub(from, from + math.random(0, 15))
    or PIECES[math.random(#PIECES)]
  -- Most damage keeps the length, so that it gets past the checks of size.
  local removed = math.random(5) == 1 and math.random(0, 8) or #piece
  return bytes:sub(1, at - 1) .. piece .. bytes:sub(at + removed)
end

local function load(path)
  local loaded = neap.load(path, { mapped = math.random(2) == 1 })
  for _, x in pairs(neap.is_tensor(loaded) and { loaded } or loaded) do
    (neap.is_tensor(x) and x or x:dequantize()):clone()
  end
end

-- A view with strides of 0 may be far larger than its file.
local function load_t7(path)
  local seen = {}
  local function visit(value)
    if neap.is_tensor(value) and value:numel() < 2 ^ 20 then value:clone() end
    if type(value) ~= "table" or seen[value] then return end
    seen[value] = true
    for key, entry in pairs(value) do
      visit(key)
      visit(entry)
    end
  end
  visit((neap.load(path)))
end

local function run_model(path) neap.models.load(path)(neap.ones({ 1, 1 }, { dtype = "int64" })) end

local function encode(path) neap.tokenizer.load(path):encode "the quick fox" end

local function read_tokens(path)
  local tokens = neap.data.token_file(path)
  tokens:read(1, tokens.size)
end

local run = require "spec.support.small_run"(1)
local function resume(path) neap.checkpoint.resume(path, run) end

local SHARDED = "spec/fixtures/checkpoint_3.safetensors"

-- A checksum would catch any damage to the index of shards, so each is saved with a right one.
local function load_shards(index_path)
  local tensors, metadata = neap.load(SHARDED)
  local path = index_path:gsub("[^/]*$", "sharded.safetensors", 1)
  metadata["neap.shards"] = files.read(index_path):gsub("[\128-\255]", "?")
  neap.save(path, tensors, { metadata = metadata })
  neap.checkpoint.load(path)
end

-- Each is a file's name, its bytes, and the function that reads it.
local function samples(folder)
  local tensors = { a = neap.randn(2, 3), b = neap.ones(4):gt(0), c = neap.arange(1, 3) }
  local function saved(name, value, options)
    neap.save(folder .. name, value, options)
    return { name, files.read(folder .. name), load }
  end
  local llm_c = require("neap.io.binary").pack("444", 20240520, 1, 8) .. ("\0"):rep(1012 + 16)
  local blocks = neap.quantize(neap.nn.Linear(32, 2), "q4_0").weight
  local gguf = files.read "spec/fixtures/llama.gguf"
  os.execute(("cp -r %s.shards '%ssharded.safetensors.shards'"):format(SHARDED, folder))
  return {
    { "shards.json", select(2, neap.load(SHARDED))["neap.shards"], load_shards },
    saved("x.npy", tensors.a),
    saved("large.npy", neap.ones(2 ^ 14)),
    saved("x.npz", tensors),
    saved("packed.npz", tensors, { compress = true }),
    saved("x.safetensors", tensors, { metadata = { format = "pt" } }),
    saved("x.safetensors.index.json", tensors, { shard_bytes = 30 }),
    saved("x.gguf", { a = tensors.a, q = blocks }, { metadata = { n = 1, list = { "a", "b" } } }),
    { "model.gguf", gguf, run_model },
    { "tokenizer.gguf", gguf, encode },
    { "pieces.gguf", saved("pieces.gguf", {}, { metadata = SENTENCEPIECE })[2], encode },
    { "streamed.npz", files.read "spec/fixtures/streamed.npz", load },
    { "run", files.read "spec/fixtures/checkpoint_1.safetensors", resume },
    { "summed", files.read "spec/fixtures/checkpoint_2.safetensors", resume },
    { "x.t7", t7.encode(t7.sample()), load_t7 },
    { "narrow.t7", t7.encode(t7.sample(), { long = "int32_t" }), load_t7 },
    { "ascii.t7", t7.encode(t7.sample(), { is_ascii = true }), load_t7 },
    { "tokens.bin", llm_c, read_tokens },
    { "utf8.txt", "\239\187\191déjà 東京\r\n🙂", neap.data.read_text },
    { "utf16.txt", "\255\254a\0\233\0\61\216\0\222", neap.data.read_text },
  }
end

math.randomseed(fuzz.SEED)
local folder = files.make_folder()
local all = samples(folder)
fuzz.run("files", folder, function(round)
  local name, bytes, read = unpack(all[round % #all + 1])
  for _ = 1, math.random(3) do
    bytes = damage(bytes)
  end
  return read, files.write(folder .. name, bytes)
end)
