-- Documents as tokens on the disk, read in rows for training.
local bpe = require "neap.tokenizer.bpe"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local file = require "neap.io.file"
local manifest = require "neap.data.manifest"
local shuffle = require "neap.data.shuffle"
local splits = require "neap.data.splits"

local corpus = {}

---@class Corpus
---@field tokenizer BPE
---@field separator integer the id that begins each document
---@field size integer in tokens
---@field bytes integer of text
---@field documents integer
---@field fingerprint string
local Corpus = {}
local METATABLE = { __index = Corpus }

---@type table<Corpus, { read: neap.RunReader, splits: table<string, neap.Split> }>
local contents = setmetatable({}, { __mode = "k" })

---@param name string
---@param self Corpus
---@param split string
---@param length integer
---@return integer rows
---@return neap.Split
local function count_rows(name, self, split, length)
  local own = contents[self] or check.fail(name, "call it with a colon, as in corpus:%s", name)
  local found = own.splits[split]
    or check.fail(
      name,
      "the split must be 'training' or 'validation', not %s",
      check.describe(split)
    )
  return math.floor(math.max(found.size - 1, 0) / length), found
end

---How many rows of `length` tokens a split has.
---@type fun(self: Corpus, split: string, length: integer): integer
Corpus.count = define(
  "count",
  "corpus:table split:string length:size",
  {},
  function(self, split, length) return (count_rows("count", self, split, length)) end
)

---@param read neap.RunReader
---@param split neap.Split
---@param befores integer[] how many of the split's tokens come before each run
---@param length integer
---@return Tensor runs [#befores, length]
local function read_runs(read, split, befores, length)
  local starts, broken = {}, {}
  for i, before in ipairs(befores) do
    local start, count = split:locate(before)
    starts[i] = count >= length and start or 1
    if count < length then broken[#broken + 1] = i end
  end
  local runs = read(starts, length)
  for _, i in ipairs(broken) do
    local done = 0
    while done < length do
      local start, count = split:locate(befores[i] + done)
      count = math.min(count, length - done)
      runs[{ { i, i }, { done + 1, done + count } }] = read({ start }, count)
      done = done + count
    end
  end
  return runs
end

---Inputs, targets, and which document each input is in, all [count, length]. With a seed, each
---pass over the split has an order of its own.
---@type fun(self: Corpus, split: string, first: integer, count: integer, length: integer, options: { seed: integer? }?): Tensor, Tensor, Tensor
Corpus.rows = define(
  "rows",
  "corpus:table split:string first:size count:size length:size",
  { seed = { "whole" } },
  function(self, name, first, count, length, options)
    local rows, split = count_rows("rows", self, name, length)
    if rows == 0 then
      check.fail("rows", "the %s split has %d tokens, and needs over %d", name, split.size, length)
    elseif first + count > 2 ^ 53 or count > 2 ^ 24 or math.abs(options.seed or 0) > 2 ^ 53 then
      check.fail("rows", "the limits are 2^24 rows at once, and 2^53 for a row's number or a seed")
    end
    local befores = {}
    for i = 1, count do
      local epoch, row = math.floor((first + i - 2) / rows), (first + i - 2) % rows
      befores[i] = (options.seed and shuffle(row, rows, options.seed, epoch) or row) * length
    end
    local runs = read_runs(contents[self].read, split, befores, length + 1)
    local ids = runs:narrow(2, 1, length):clone()
    local documents = ids:eq(self.separator):to "int64"
    documents:select(2, 1):fill_(1)
    return ids, runs:narrow(2, 2, length):clone(), documents:cumsum(2)
  end
)

---Maps the token file.
---@param caller string the public function at work
---@param folder string ending in a slash
---@param state neap.Manifest
---@return neap.RunReader
function corpus.map(caller, folder, state)
  local path = folder .. manifest.TOKENS
  local handle = file.read(caller, path, function(reader)
    if reader.size ~= state.tokens * state.width then
      reader:fail(
        "it has %.0f bytes, and should have %.0f",
        reader.size,
        state.tokens * state.width
      )
    end
    return reader:map_tokens(0, state.width)
  end)
  return function(starts, length)
    core.prefetch_tokens(handle, starts, length)
    local runs, cause = core.read_tokens(handle, starts, length)
    return runs or check.fail("rows", "%s: %s", path, cause)
  end
end

---@param caller string the public function at work
---@param folder string
---@param tokenizer BPE? if it need not be loaded
---@return Corpus
function corpus.open(caller, folder, tokenizer)
  local state = manifest.finished(caller, folder)
  folder = folder:gsub("/*$", "/", 1)
  local read, separator = corpus.map(caller, folder, state), state.separator + 1
  local self = setmetatable({
    tokenizer = tokenizer or bpe.load(folder),
    separator = separator,
    size = state.tokens,
    bytes = state.bytes,
    documents = state.documents,
    fingerprint = state.fingerprint,
  }, METATABLE)
  contents[self] = { read = read, splits = splits.join(read, self.size, separator, state.held_out) }
  return self
end

return corpus
