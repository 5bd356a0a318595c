-- Between the `tokenizer.*` keys of a GGUF file and the files that Transformers keeps.
local Header = require "neap.io.gguf.header"
local added = require "neap.tokenizer.added"
local bpe = require "neap.tokenizer.bpe"
local check = require "neap.base.check"
local file = require "neap.io.file"
local json = require "neap.io.json"
local scores = require "neap.tokenizer.gguf.scores"
local splits = require "neap.tokenizer.gguf.splits"
local stages = require "neap.tokenizer.stages"

local gguf = {}

local refuse = stages.refuse

local KEY, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
local NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5

-- The special tokens of tokenizer_config.json, and their keys. The misspelling is the format's.
local ROLES = {
  bos_token = "bos_token_id",
  eos_token = "eos_token_id",
  unk_token = "unknown_token_id",
  sep_token = "seperator_token_id",
  pad_token = "padding_token_id",
  mask_token = "mask_token_id",
}

---@param header neap.GgufHeader
---@param tokens string[]
---@return table<string, integer> vocab
---@return neap.AddedToken[] added
local function read_vocab(header, tokens)
  local kinds, vocab, list = header:list(KEY .. "token_type", "number"), {}, json.list {}
  if kinds and #kinds ~= #tokens then refuse("%d tokens have %d types", #tokens, #kinds) end
  for i, token in ipairs(tokens) do
    local kind = kinds and kinds[i] or NORMAL
    if kind ~= UNUSED and token ~= "" then
      if vocab[token] then refuse("the token %s comes twice", check.describe(token)) end
      vocab[token] = i - 1
    end
    if vocab[token] == i - 1 and (kind == UNKNOWN or kind == CONTROL or kind == USER_DEFINED) then
      local flags = { content = token, normalized = false, special = kind ~= USER_DEFINED }
      local entry = added.read(flags, "tokens")
      list[#list + 1], entry.id = entry, i - 1
    end
  end
  return vocab, list
end

---@param header neap.GgufHeader
---@param tokens string[]
---@param role string
---@return string? token
---@return integer? id from 0
local function read_role(header, tokens, role)
  local id = header:get(KEY .. ROLES[role], "whole")
  return id and tokens[id + 1], id
end

---@param header neap.GgufHeader
---@param tokens string[]
---@param adds_bos boolean unless the file says
---@return table post_processor
local function read_frame(header, tokens, adds_bos)
  local single, special = {}, {}
  local function add(role, default)
    if not header:get(KEY .. "add_" .. role, "boolean", default) then return end
    local token, id = read_role(header, tokens, role)
    if not token then return refuse("it adds a %s to each text, and has none", role) end
    single[#single + 1] = { SpecialToken = { id = token, type_id = 0 } }
    special[token] = { id = token, ids = { id }, tokens = { token } }
  end
  add("bos_token", adds_bos)
  single[#single + 1] = { Sequence = { id = "A", type_id = 0 } }
  add("eos_token", false)
  local pair = { unpack(single) }
  pair[#pair + 1] = { Sequence = { id = "B", type_id = 1 } }
  return { type = "TemplateProcessing", single = single, pair = pair, special_tokens = special }
end

---@param header neap.GgufHeader
---@param description table which gains what is particular to this kind of tokenizer
---@return boolean adds_bos unless the file says
local function describe_bytes(header, description)
  local split = splits.named(header:get(KEY .. "pre", "string", "default"))
  local is_nfc = header:get(KEY .. "normalizer.nfc", "boolean", split.is_nfc)
  description.normalizer = is_nfc and { type = "NFC" } or nil
  description.pre_tokenizer = splits.describe(split)
  description.decoder = { type = "ByteLevel", add_prefix_space = false, trim_offsets = false }
  description.model.merges =
    json.list(header:list(KEY .. "merges", "string") or refuse "it has no merges")
  description.model.ignore_merges = split.takes_whole_words
  return split.adds_bos == true
end

---By `tokenizer.ggml.model`.
---@type table<string, fun(header: neap.GgufHeader, description: table, tokens: string[]): boolean>
local KINDS = { gpt2 = describe_bytes, llama = scores.describe }

---@param header neap.GgufHeader
---@return { description: table, config: table } as in tokenizer.json and tokenizer_config.json
local function describe(header)
  local kind = header:get(KEY .. "model", "string", "none")
  local tokens = header:list(KEY .. "tokens", "string")
  if kind == "none" or not tokens then return refuse "it has no tokenizer" end
  if not KINDS[kind] then
    refuse(
      "the tokenizer %s is not supported; neap has %s",
      check.describe(kind),
      check.key_list(KINDS)
    )
  end
  local vocab, list = read_vocab(header, tokens)
  local description =
    { version = "1.0", added_tokens = list, model = { type = "BPE", vocab = vocab } }
  description.post_processor = read_frame(header, tokens, KINDS[kind](header, description, tokens))

  local config = { tokenizer_class = "PreTrainedTokenizerFast" }
  for role in pairs(ROLES) do
    local token = read_role(header, tokens, role)
    config[role] = vocab[token] and token
  end
  local templates = { default = header:get(TEMPLATE, "string") }
  for key in pairs(header.fields) do
    local name = key:match "^tokenizer%.chat_template%.(.+)"
    if name then templates[name] = header:get(key, "string") end
  end
  config.chat_template = next(templates, next(templates)) and templates or templates.default
  return { description = description, config = config }
end

---@param header neap.GgufHeader
---@return BPE
local function read(header)
  local path = header.reader.path
  local found = bpe.attempt("load", path, describe, header)
  -- Only saving needs the text of tokenizer.json, so until then the header's bytes stand for it.
  local kept = header:keep(false)
  local files = setmetatable(
    { ["tokenizer_config.json"] = bpe.attempt("load", path, json.encode, found.config) },
    {
      __index = function(self, name)
        if name ~= "tokenizer.json" then return nil end
        self[name] = json.encode(describe(kept).description)
        return self[name]
      end,
    }
  )
  return bpe.from_description("load", path, found.description, files)
end

---@param path string
---@return BPE
function gguf.load(path) return (file.read("load", path, Header.with, read)) end

---@param description table
---@param size integer
---@param name any the model's general.name
---@return string[] tokens
---@return integer[] kinds
local function write_vocab(description, size, name)
  local tokens, kinds = {}, {}
  for token, id in pairs(description.model.vocab) do
    tokens[id + 1], kinds[id + 1] = token, NORMAL
  end
  for _, token in ipairs(description.added_tokens or {}) do
    if
      token.lstrip
      or token.rstrip and not scores.strips_right(name, token.content)
      or token.single_word
    then
      refuse("it cannot say that %s strips spaces, or stands alone", check.describe(token.content))
    end
    tokens[token.id + 1], kinds[token.id + 1] =
      token.content, token.special and CONTROL or USER_DEFINED
  end
  if table.maxn(tokens) > size then
    refuse("it has %d tokens, and the model only %d", table.maxn(tokens), size)
  end
  for id = 1, size do
    tokens[id], kinds[id] = tokens[id] or ("[PAD%d]"):format(id - 1), kinds[id] or UNUSED
  end
  return tokens, kinds
end

---@param description table
---@param fields table<string, any> without their prefix
local function write_bytes(description, fields)
  local merges, form, edits = {}, stages.normal_form(description.normalizer)
  if edits[1] then refuse "it has no name for the normalizers Prepend and Replace" end
  if form and form ~= "NFC" then refuse("it has no name for the normalizer %s", form) end
  for _, merge in ipairs(description.model.merges) do
    local text = type(merge) == "table" and table.concat(merge, " ") or merge
    merges[#merges + 1] = not text:find "^#version" and text or nil
  end
  fields.model, fields.merges, fields["normalizer.nfc"] = "gpt2", merges, form ~= nil
  fields.pre = splits.name_of(description) or refuse "it has no name for how this one splits a text"
end

---@param tok BPE
---@param fields table<string, any> without their prefix
local function write_roles(tok, fields)
  local loaded = bpe.loaded(tok)
  for role, key in pairs(ROLES) do
    local token = added.content(loaded.settings.config[role])
    fields[key] = type(token) == "string" and tok:id(token) and tok:id(token) - 1 or nil
  end
  for role, ids in pairs { bos_token = loaded.before, eos_token = loaded.after } do
    if #ids > 1 then refuse "it cannot put several tokens at one end of a text" end
    fields["add_" .. role] = #ids == 1
    fields[ROLES[role]] = ids[1] and ids[1] - 1 or fields[ROLES[role]]
  end
end

---@param tok BPE
---@param size integer
---@param metadata table<string, any>
local function write(tok, size, metadata)
  local loaded, fields, names = bpe.loaded(tok), {}, {}
  if loaded.kind ~= "BPE" then refuse("its model is %s, and neap writes only BPE", loaded.kind) end
  local description = json.decode(loaded.files["tokenizer.json"])
  local name = loaded.decoding and (metadata["general.name"] or scores.name_for(description))
  metadata["general.name"] = name or metadata["general.name"]
  fields.tokens, fields.token_type = write_vocab(description, size, name)
  local write_model = loaded.decoding and scores.write or write_bytes
  write_model(description, fields)
  write_roles(tok, fields)
  for key, value in pairs(fields) do
    metadata[KEY .. key] = value
  end
  local is_as_loaded = tok.chat_template == loaded.settings.chat_template
  for _, kind in ipairs(is_as_loaded and json.keys(loaded.settings.templates) or {}) do
    if kind ~= "default" then
      names[#names + 1], metadata[TEMPLATE .. "." .. kind] = kind, loaded.settings.templates[kind]
    end
  end
  metadata[TEMPLATE], metadata[TEMPLATE .. "s"] = tok.chat_template, names[1] and names
end

---Adds a tokenizer's keys to a model's metadata.
---@param tok BPE
---@param size integer the model's vocabulary, to which the tokens are padded
---@param metadata table<string, any>
function gguf.write(tok, size, metadata)
  if tok.chat_template ~= nil then
    check.argument("save", "chat_template", "string", tok.chat_template)
  end
  bpe.attempt("save", "GGUF cannot hold the tokenizer", write, tok, size, metadata)
end

return gguf
