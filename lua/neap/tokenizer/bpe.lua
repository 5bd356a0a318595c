-- A tokenizer of any kind, as the user holds it.
local added = require "neap.tokenizer.added"
local alphabet = require "neap.tokenizer.alphabet"
local build = require "neap.tokenizer.build"
local check = require "neap.base.check"
local clean_up = require "neap.tokenizer.clean_up"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local export = require "neap.tokenizer.export"
local file = require "neap.io.file"
local folder = require "neap.tokenizer.folder"
local hub = require "neap.io.hub"
local json = require "neap.io.json"
local kinds = require "neap.tokenizer.kinds"
local neap = require "neap.ops"
local pieces = require "neap.tokenizer.pieces"
local rows = require "neap.tokenizer.rows"
local tokenizer_settings = require "neap.tokenizer.settings"
local utf8 = require "neap.base.utf8"

local bpe = {}

bpe.COMPANIONS, bpe.named_templates = folder.COMPANIONS, folder.named_templates

local INT64 = { dtype = "int64" }

---@class BPE
---@field size integer
---@field chat_template string?
---@field id fun(self: BPE, token: string): integer?
---@field max_length integer?
---@field encode fun(self: BPE, text: string, options: neap.EncodeOptions?): Tensor
---@field batch fun(self: BPE, texts: string[], options: neap.BatchOptions?): neap.TokenBatch
---@field stream fun(self: BPE, options: { skip_special_tokens: boolean? }?): fun(ids: Tensor|integer[]|integer?): string
---@field render fun(self: BPE, messages: table[], options: table?): string
---@field chat fun(self: BPE, messages: table[], options: table?): Tensor, Tensor?
---@field token fun(self: BPE, id: integer): string?
---@field bytes fun(self: BPE, id: integer): string?, boolean?
---@field byte_counts fun(self: BPE): Tensor
local BPE = {}
BPE.__index = BPE

---@class neap.Loaded: neap.Vocabulary
---@field settings neap.TokenizerSettings
---@field files table<string, string> by name; tokenizer.json has what the others add to it

---@type table<BPE, neap.Loaded>
local vocabulary_of = setmetatable({}, { __mode = "k" })

---@param name string
---@param signature string
---@param options table
---@param body fun(vocabulary: neap.Loaded, ...): any
local function method(name, signature, options, body)
  local checked = define(name, "vocabulary:table " .. signature, options, body)
  BPE[name] = function(self, ...)
    if not vocabulary_of[self] then check.fail(name, "call it with a colon, as in tok:%s", name) end
    return (checked(vocabulary_of[self], ...))
  end
end

---@param options table
---@return table options with those that `encode` and `batch` share
local function with_row_options(options)
  options.split_special_tokens, options.max_length = { "boolean" }, { "size" }
  options.truncation = { "string" }
  return options
end

method(
  "encode",
  "text:string",
  with_row_options { add_special_tokens = false, pair = { "string" } },
  function(self, text, options)
    if options.pair or options.max_length or options.truncation then
      return (rows.encode(self, text, options))
    end
    local splits = options.split_special_tokens
    if splits == nil then splits = self.settings.splits_special end
    local ids = self.encoder:encode(text, splits)
    if not options.add_special_tokens then return ids end
    return neap.cat { neap.tensor(self.before, INT64), ids, neap.tensor(self.after, INT64) }
  end
)

method(
  "batch",
  "texts:table",
  with_row_options {
    add_special_tokens = true,
    pairs = { "table" },
    pad_to = { "size" },
    padding_side = { "string" },
    offsets = false,
  },
  rows.batch
)

---@param ids any
---@return Tensor
local function as_vector(ids)
  if not check.is_tensor(ids) then
    ids = neap.tensor(check.argument("decode", "ids", "wholes", ids), INT64)
  elseif not dtype.is_integer(ids.dtype) then
    check.fail("decode", "the ids are %s; they must be integers", ids.dtype)
  end
  return ids:to("cpu"):to("int64"):reshape(ids:numel())
end

local DECODING = { skip_special_tokens = false }
local decode_options = check.options("decode", DECODING)

---@param ids Tensor|integer[]|integer
---@param options { skip_special_tokens: boolean? }?
---@param ... nil
---@return string
function BPE:decode(ids, options, ...)
  local vocabulary = vocabulary_of[self]
    or check.fail("decode", "call it with a colon, as in tok:decode")
  if select(1, ...) ~= nil then check.fail("decode", "argument 3 is one too many") end
  local skips = decode_options(options).skip_special_tokens
  local vector = as_vector(ids)
  local text = vocabulary.encoder:decode(vector, skips, "", true)
  if vocabulary.decoding then text = pieces.trimmer(vocabulary, skips)(text, vector) end
  return vocabulary.settings.cleans_up and clean_up(text, true) or text
end

method("stream", "", DECODING, function(self, options)
  local held, unsettled = "", ""
  local trim = self.decoding and pieces.trimmer(self, options.skip_special_tokens)
  return function(ids)
    local vector = as_vector(ids or {})
    local text
    text, held = self.encoder:decode(vector, options.skip_special_tokens, held, not ids)
    if trim then text = trim(text, vector) end
    if self.settings.cleans_up then
      text, unsettled = clean_up(unsettled .. text, not ids)
    end
    return text
  end
end)

method("id", "token:string", {}, function(self, token)
  local bytes = not self.decoding and alphabet.read(token)
  return self.literal_ids[token] or bytes and self.encoder:find(bytes) or nil
end)

method("token", "id:whole", {}, function(self, id)
  if id == 0 then check.fail("token", "there is no id 0 (add 1 to 0-based ids)") end
  local bytes = id >= 1 and id <= self.size and self.encoder:bytes(id)
  return self.literals[id] or bytes and alphabet.spell(bytes) or nil
end)

---@param id integer
---@return string? bytes of text that it stands for
---@return boolean? is_special
function BPE:bytes(id)
  local loaded = vocabulary_of[self] or check.fail("bytes", "call it with a colon, as in tok:bytes")
  if check.argument("bytes", "id", "size", id) > loaded.size then return nil end
  return loaded.encoder:bytes(id)
end

method("byte_counts", "", {}, function(self)
  local counts = {}
  for id = 1, self.size do
    local bytes, is_special = self.encoder:bytes(id)
    counts[id] = bytes and not is_special and #bytes or 0
  end
  return neap.tensor(counts, INT64)
end)

for name, options in pairs {
  render = {},
  chat = { replies = false, split_special_tokens = true },
} do
  options.add_generation_prompt, options.chat_template = false, { "string" }
  options.tools, options.variables = { "table" }, { "table" }
  local checked = define(
    name,
    "tok:table messages:table",
    options,
    function(tok, ...)
      return require("neap.tokenizer.chat")[name](vocabulary_of[tok], tok.chat_template, ...)
    end
  )
  BPE[name] = function(self, ...)
    if not vocabulary_of[self] then check.fail(name, "call it with a colon, as in tok:%s", name) end
    return check.conclude(true, checked(self, ...)) -- a tail call would lose the caller's line
  end
end

---@param path string
---@param ... nil
function BPE:save(path, ...)
  local loaded = vocabulary_of[self] or check.fail("save", "call it with a colon, as in tok:save")
  check.argument("save", "the path", "string", path)
  if select(1, ...) ~= nil then check.fail("save", "argument 2 is one too many") end
  file.write("save", path, function(writer) writer:string(loaded.files["tokenizer.json"]) end)
end

---@param tok BPE
---@return neap.Loaded
function bpe.loaded(tok) return vocabulary_of[tok] end

---@param value any
---@return boolean
function bpe.is_tokenizer(value) return vocabulary_of[value] ~= nil end

---The files to save in a model's folder. A companion that is not among them must not stay there.
---@param tok BPE
---@param model_type string as in config.json
---@return table<string, string> texts by name
function bpe.export(tok, model_type)
  local loaded, template = vocabulary_of[tok], tok.chat_template
  if
    template ~= nil and utf8.find_flaw(check.argument("save", "chat_template", "string", template))
  then
    check.fail("save", "the tokenizer's chat_template is not UTF-8")
  end
  if tok.max_length ~= nil then check.argument("save", "max_length", "size", tok.max_length) end
  return export(loaded.files, loaded.settings, template, tok.max_length, model_type)
end

---Calls a function that raises bare messages.
---@generic T
---@param caller string
---@param place string what to call the tokenizer in a message
---@param fn fun(...): T
---@param ... any
---@return T
local function attempt(caller, place, fn, ...)
  local ok, result = pcall(fn, ...)
  if not ok then
    check.fail(caller, "%s: %s", place, (tostring(result):gsub("^.-:%d+: [%w_]+: ", "")))
  end
  return result
end

bpe.attempt = attempt

---@param caller string
---@param place string what to call it in a message
---@param description any
---@return neap.Vocabulary
function bpe.vocabulary(caller, place, description)
  return (attempt(caller, place, build, description))
end

---@param caller string
---@param place string what to call it in a message
---@param files table<string, string> tokenizer.json and any companions
---@param read_model (fun(): table)? gives the config.json beside the companions
---@return BPE
function bpe.new(caller, place, files, read_model)
  local description, cause = json.decode(files["tokenizer.json"])
  if description == nil then check.fail(caller, "%s: it is not JSON: %s", place, cause) end
  return bpe.from_description(caller, place, description, files, read_model)
end

---Only saving needs the changed text of tokenizer.json, and a large one is slow to write.
---@param files table<string, string>
---@param description table
---@param is_bare boolean? whether no file holds it
---@return table<string, string> files
local function with_changes(files, description, is_bare)
  local changes, model = {}, {}
  for key, value in pairs(description) do -- all but what is large, unless no text holds it
    if key ~= "model" then changes[key] = value end
  end
  for key, value in pairs(description.model) do
    if key ~= "vocab" and key ~= "merges" or is_bare then model[key] = value end
  end
  model.type = kinds.name(description.model)
  local copy = {}
  for name, text in pairs(files) do
    copy[name] = name ~= "tokenizer.json" and text or nil
  end
  local function write(_, name)
    if name ~= "tokenizer.json" then return nil end
    local changed = is_bare and { model = {} } or json.decode(files[name])
    for key, value in pairs(changes) do
      changed[key] = value
    end
    for key, value in pairs(model) do
      changed.model[key] = value
    end
    added.pin(changed)
    copy[name] = json.encode(changed)
    return copy[name]
  end
  return setmetatable(copy, { __index = write })
end

---The same, with tokenizer.json already decoded.
---@param caller string
---@param place string
---@param description any
---@param files table<string, string>
---@param read_model (fun(): table)?
---@param is_bare boolean? whether it is only the model of a vocab.txt
---@return BPE
function bpe.from_description(caller, place, description, files, read_model, is_bare)
  local beside = place:match "^(.+)/" or place
  attempt(caller, place, kinds.check, description)
  local prepared =
    attempt(caller, beside, tokenizer_settings.prepare, description, files, read_model, is_bare)
  local loaded = bpe.vocabulary(caller, place, description) --[[@as neap.Loaded]]
  local settings =
    attempt(caller, beside, tokenizer_settings.apply, description, loaded.size, files, prepared)
  local is_changed = attempt(caller, place, added.pin, description) or settings.is_changed
  if is_changed then
    loaded = bpe.vocabulary(caller, beside, description) --[[@as neap.Loaded]]
  end
  if is_changed or prepared.has_own_parts then files = with_changes(files, description, is_bare) end
  loaded.settings, loaded.files = settings, files
  local self = setmetatable({ size = loaded.size, chat_template = settings.chat_template }, BPE)
  self.max_length = settings.max_length
  vocabulary_of[self] = loaded
  return self
end

---@param source string a file, a folder or a name on the hub
---@param revision string?
---@return BPE
function bpe.load(source, revision)
  if
    not (hub.is_folder(source) or hub.is_gguf(source))
    and (file.exists(source) or source:find "%.json$")
  then
    if revision then check.fail("load", "%s is a file, which has no revision", source) end
    return (bpe.new("load", source, { ["tokenizer.json"] = folder.read(source) }))
  end
  local find, settle, name = folder.open(source, revision)
  local tokenizer
  if type(find) == "string" then
    tokenizer = require("neap.tokenizer.gguf").load(find)
  else
    local path = assert(find(name))
    local files, read_model = folder.read_companions(find, path)
    if name == "vocab.txt" then
      tokenizer =
        bpe.from_description("load", path, folder.read_vocab(path), files, read_model, true)
    else
      files[name] = folder.read(path)
      tokenizer = bpe.new("load", path, files, read_model)
    end
  end
  settle()
  return tokenizer
end

return bpe
