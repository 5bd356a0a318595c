-- Reading and batching data.
local check = require "neap.base.check"
local define = require "neap.base.define"
local neap = require "neap.ops"

local data = { batches = require "neap.data.batches" }

---`count` runs of `length` tokens from random places, and the token that follows each one of
---them: a batch of inputs and targets for a language model, both [count, length].
---@type fun(tokens: Tensor, count: integer, length: integer): Tensor, Tensor
data.windows = define(
  "windows",
  "tokens count:size length:size",
  {},
  function(tokens, count, length)
    if tokens.ndim ~= 1 or #tokens <= length then
      check.fail(
        "windows",
        "needs a vector of over %d tokens, not %s",
        length,
        check.shape_text(tokens.shape)
      )
    end
    local on = { device = tokens.device }
    local places = neap.randint(0, #tokens - length - 1, { count, 1 }, on)
      + neap.arange(1, length, on)
    return tokens[places], tokens[places + 1]
  end
)

---Maps a file of 0-based token ids, as nanoGPT and llm.c write them.
---@type fun(path: string, options: { dtype: string? }?): TokenFile
data.token_file = define(
  "token_file",
  "path:string",
  { dtype = { "string" } },
  function(path, options) return require "neap.data.token_file"(path, options.dtype) end
)

---The text of a file, as UTF-8 with "\n" ending its lines.
---@type fun(path: string, options: { encoding: string? }?): string
data.read_text = define(
  "read_text",
  "path:string",
  { encoding = { "string" } },
  function(path, options) return (require("neap.data.text").read(path, options.encoding)) end
)

---The objects in a file of JSON Lines, as a list of tables.
---@type fun(path: string, options: { encoding: string? }?): table[]
data.read_jsonl = define(
  "read_jsonl",
  "path:string",
  { encoding = { "string" } },
  function(path, options) return (require("neap.data.jsonl").read(path, options.encoding)) end
)

---An iterator over the records in a file or a folder, each with its place, such as "a.jsonl:12".
---@type fun(source: string, options: { encoding: string? }?): fun(): table?, string?
data.records = define(
  "records",
  "source:string",
  { encoding = { "string" } },
  function(source, options) return (require("neap.data.source").records(source, options.encoding)) end
)

---About how many bytes of text a file, a folder or a corpus holds.
---@type fun(source: string): integer
data.size = define("size", "source:string", {}, function(path)
  if data.is_corpus(path) then return require("neap.data.manifest").finished("size", path).bytes end
  local source = require "neap.data.source"
  return (source.size("size", source.files("size", path)))
end)

---@class neap.PrepareOptions
---@field tokenizer BPE?
---@field vocab integer?
---@field column string?
---@field encoding string?
---@field on_progress fun(done: integer, total: integer)?

---Encodes a file or a folder into a corpus in `folder`, unless that has been done.
---@type fun(source: string, folder: string, options: neap.PrepareOptions?): Corpus
data.prepare = define(
  "prepare",
  "source:string folder:string",
  {
    tokenizer = { "table" },
    vocab = { "size" },
    column = "text",
    encoding = { "string" },
    on_progress = { "callable" },
  },
  function(source, folder, options) return (require "neap.data.prepare"(source, folder, options)) end
)

---Opens a folder that `prepare` has made.
---@type fun(folder: string): Corpus
data.corpus = define(
  "corpus",
  "folder:string",
  {},
  function(folder) return (require("neap.data.corpus").open("corpus", folder)) end
)

---Whether `prepare` has made this folder, or begun to.
---@type fun(path: string): boolean
data.is_corpus = define(
  "is_corpus",
  "path:string",
  {},
  function(path) return require("neap.data.manifest").exists(path) end
)

return data
