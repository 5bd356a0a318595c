-- A BPE tokenizer, as the user holds it.
local added = require "neap.tokenizer.added"
local alphabet = require "neap.tokenizer.alphabet"
local build = require "neap.tokenizer.build"
local check = require "neap.base.check"
local clean_up = require "neap.tokenizer.clean_up"
local define = require "neap.base.define"
local disk = require "neap.io.disk"
local dtype = require "neap.base.dtype"
local export = require "neap.tokenizer.export"
local file = require "neap.io.file"
local hub = require "neap.io.hub"
local json = require "neap.io.json"
local neap = require "neap.ops"
local pieces = require "neap.tokenizer.pieces"
local read_settings = require "neap.tokenizer.settings"
local utf8 = require "neap.base.utf8"

local bpe = {}

-- What Transformers keeps beside a tokenizer.json.
bpe.COMPANIONS = {
  "tokenizer_config.json",
  "special_tokens_map.json",
  "added_tokens.json",
  "chat_template.jinja",
  "chat_template.json",
}

local INT64 = { dtype = "int64" }

---@class BPE
---@field size integer
---@field chat_template string?
---@field id fun(self: BPE, token: string): integer?
---@field encode fun(self: BPE, text: string, options: { add_special_tokens: boolean?, split_special_tokens: boolean? }?): Tensor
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

method(
  "encode",
  "text:string",
  { add_special_tokens = false, split_special_tokens = { "boolean" } },
  function(self, text, options)
    local splits = options.split_special_tokens
    if splits == nil then splits = self.settings.splits_special end
    local ids = self.encoder:encode(text, splits)
    if not options.add_special_tokens then return ids end
    return neap.cat { neap.tensor(self.before, INT64), ids, neap.tensor(self.after, INT64) }
  end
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
  if ... ~= nil then check.fail("decode", "argument 3 is one too many") end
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
  if ... ~= nil then check.fail("save", "argument 2 is one too many") end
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
  return export(loaded.files, loaded.settings, template, model_type)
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
---@param tokens neap.AddedToken[]
---@param pre_tokenizer any
---@return table<string, string> files
local function with_changes(files, tokens, pre_tokenizer)
  local copy = {}
  for name, text in pairs(files) do
    copy[name] = name ~= "tokenizer.json" and text or nil
  end
  local function write(_, name)
    if name ~= "tokenizer.json" then return nil end
    local description = json.decode(files[name])
    description.added_tokens, description.pre_tokenizer = tokens, pre_tokenizer
    added.pin(description)
    copy[name] = json.encode(description)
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
---@return BPE
function bpe.from_description(caller, place, description, files, read_model)
  local loaded = bpe.vocabulary(caller, place, description) --[[@as neap.Loaded]]
  local folder = place:match "^(.+)/" or place
  local settings =
    attempt(caller, folder, read_settings, description, loaded.size, files, read_model)
  if added.pin(description) or settings.is_changed then
    loaded = bpe.vocabulary(caller, folder, description) --[[@as neap.Loaded]]
    files = with_changes(files, description.added_tokens, description.pre_tokenizer)
  end
  loaded.settings, loaded.files = settings, files
  local self = setmetatable({ size = loaded.size, chat_template = settings.chat_template }, BPE)
  vocabulary_of[self] = loaded
  return self
end

---@param reader neap.Reader
---@return string
local function read_whole(reader)
  if reader.size > 2 ^ 26 then reader:fail "it is over the limit of 64 MiB for a tokenizer" end
  return (reader:string(reader.size):gsub("^\239\187\191", ""))
end

---The files of a folder's named templates.
---@param folder string ending in a slash
---@return string[] paths within it
function bpe.named_templates(folder)
  local paths = {}
  for _, name in ipairs(disk.list(folder .. "additional_chat_templates")) do
    if name:find "^[^.].*%.jinja$" then paths[#paths + 1] = "additional_chat_templates/" .. name end
  end
  return paths
end

---@param source string a file, a folder or a name on the hub
---@param revision string?
---@return BPE
function bpe.load(source, revision)
  local path, files, settle, read_model = source, {}, nil, nil
  if
    hub.is_folder(source)
    or hub.is_gguf(source)
    or not (file.exists(source) or source:find "%.json$")
  then
    local find
    find, settle = hub.open_model(source, revision, "tokenizer.json")
    if type(find) == "string" then
      local tokenizer = require("neap.tokenizer.gguf").load(find)
      settle()
      return tokenizer
    end
    path = assert(find "tokenizer.json")
    for _, name in ipairs(bpe.COMPANIONS) do
      local found = find(name)
      files[name] = found and file.read("load", found, read_whole)
    end
    local folder = path:match "^.*/"
    for _, name in ipairs(bpe.named_templates(folder)) do
      files[name] = file.read("load", folder .. name, read_whole)
    end
    function read_model()
      local found = find "config.json"
      local config = found and json.read("load", found)
      return json.is_object(config) and config or {}
    end
  elseif revision then
    check.fail("load", "%s is a file, which has no revision", source)
  end
  files["tokenizer.json"] = file.read("load", path, read_whole)
  local tokenizer = bpe.new("load", path, files, read_model)
  if settle then settle() end
  return tokenizer
end

return bpe
