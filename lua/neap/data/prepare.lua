-- Makes a corpus: a folder with a tokenizer, a token file and a manifest. The manifest is written
-- first and after every other change, so a process that dies leaves a folder that another goes on with.
local added = require "neap.tokenizer.added"
local bpe = require "neap.tokenizer.bpe"
local check = require "neap.base.check"
local core = require "neap.core"
local corpus = require "neap.data.corpus"
local disk = require "neap.io.disk"
local encode = require "neap.data.encode"
local file = require "neap.io.file"
local json = require "neap.io.json"
local manifest = require "neap.data.manifest"
local sample = require "neap.data.sample"
local source = require "neap.data.source"
local splits = require "neap.data.splits"
local system = require "neap.base.system"
local train = require "neap.tokenizer.train"

local END_OF_TEXT, DEFAULT_VOCAB = "<|endoftext|>", 2 ^ 15
local MOST_WORD_BYTES = 6 * 2 ^ 20 -- of distinct words to learn from; each takes about 70 in memory

---@class neap.Preparation
---@field source string
---@field files neap.SourceFile[]
---@field folder string ending in a slash
---@field options table<string, any>
---@field report fun(done: number) tells of progress, in bytes of the files as they are stored

---A chat model's eos_token ends a turn, so the usual names for the end of a text come before it.
---@param tokenizer BPE
---@return integer id
local function find_separator(tokenizer)
  local loaded = bpe.loaded(tokenizer)
  local eos = added.content(loaded.settings.config.eos_token) or ""
  for _, token in ipairs { END_OF_TEXT, "<|end_of_text|>", eos, "</s>", "<eos>" } do
    local id = loaded.literal_ids[token]
    if id and select(2, loaded.encoder:bytes(id)) then return id end
  end
  local message = "the tokenizer has no special token to put between documents: "
    .. "it needs %s, or an eos_token in its tokenizer_config.json"
  return check.fail("prepare", message, END_OF_TEXT)
end

---@param job neap.Preparation
---@return string digest of all that the result depends on
local function describe_inputs(job)
  local options, root, crc, length = job.options, job.source:gsub("/*$", "", 1), 0, 0
  local function add(...)
    local line = table.concat({ ... }, "\0") .. "\0"
    crc, length = core.crc32(line, crc), length + #line
  end
  add(disk.resolve(job.source), options.column, options.encoding or "")
  for _, each in ipairs(job.files) do
    add(each.path:sub(#root + 1), each.format, each.size, each.modified)
  end
  local texts = options.tokenizer and bpe.export(options.tokenizer, "") or {}
  for _, name in ipairs(json.keys(texts)) do
    add(name, texts[name])
  end
  return ("%.0f-%.0f-%08x"):format(options.vocab or DEFAULT_VOCAB, length, crc)
end

---Raises before the folder is changed, if the source has no text or its first row is bad.
---@param job neap.Preparation
local function check_source(job)
  for _, each in ipairs(job.files) do
    local documents = source.documents(each, job.options)
    local has_text = documents.next() ~= nil
    documents.close()
    if has_text then return end
  end
  check.fail("prepare", "%s holds no text", job.source)
end

---@param job neap.Preparation
---@return BPE
local function learn_tokenizer(job)
  local slices = sample(job.files, job.options, function() job.report(0) end)
  local config = {
    tokenizer_class = "PreTrainedTokenizerFast",
    bos_token = END_OF_TEXT,
    eos_token = END_OF_TEXT,
  }
  local size = job.options.vocab or DEFAULT_VOCAB
  return train(table.concat(slices, END_OF_TEXT), size, { END_OF_TEXT }, config, MOST_WORD_BYTES)
end

---Empties the folder of any other corpus, and saves the tokenizer there.
---@param job neap.Preparation
---@param made_from string
---@param tokenizer BPE
---@return neap.Manifest
local function begin(job, made_from, tokenizer)
  manifest.write(job.folder, { version = manifest.VERSION, made_from = "" })
  for _, name in ipairs { manifest.TOKENS, unpack(bpe.COMPANIONS) } do
    os.remove(job.folder .. name) -- whoever has the old tokens mapped keeps them
  end
  for name, text in pairs(bpe.export(tokenizer, "")) do
    file.write("prepare", job.folder .. name, function(writer) writer:string(text) end)
  end
  local state = {
    version = manifest.VERSION,
    made_from = made_from,
    separator = find_separator(tokenizer) - 1,
    width = tokenizer.size <= 2 ^ 16 and 2 or 4,
    tokens = 0,
    bytes = 0,
    documents = 0,
    crc = 0,
    files_done = 0,
    bytes_done = 0,
  }
  manifest.write(job.folder, state)
  return state
end

---@param job neap.Preparation
---@param state neap.Manifest
---@param tokenizer BPE
local function finish(job, state, tokenizer)
  local read = corpus.map("prepare", job.folder, state)
  local described = core.crc32(bpe.loaded(tokenizer).files["tokenizer.json"], 0)
  state.held_out = json.list(splits.hold_out(read, state.tokens, state.separator + 1))
  state.fingerprint = ("%.0f-%08x-%08x"):format(state.tokens, state.crc, described)
  state.files_done, state.bytes_done = #job.files, 0
  manifest.write(job.folder, state)
end

---@param job neap.Preparation
---@param made_from string
---@return neap.Manifest? state if the folder has all or part of this same corpus
local function find_earlier(job, made_from)
  if not manifest.exists(job.folder) then
    for _, name in ipairs(disk.list(job.folder)) do
      if not name:find "^%." then
        check.fail("prepare", "%s is no corpus, and holds %s; give a new folder", job.folder, name)
      end
    end
    return nil
  end
  local state = manifest.read("prepare", job.folder)
  if state.made_from ~= made_from or not file.exists(job.folder .. "tokenizer.json") then
    return nil
  end
  local spare = (disk.size(job.folder .. manifest.TOKENS) or 0) - state.tokens * state.width
  return (spare == 0 or spare > 0 and not state.held_out) and state or nil
end

---@param job neap.Preparation
---@return Corpus
local function build(job)
  local made_from = describe_inputs(job)
  local state, tokenizer = find_earlier(job, made_from), job.options.tokenizer
  if not (state and state.held_out) then
    if not state then
      check_source(job)
      job.report(0)
    end
    tokenizer = tokenizer or state and bpe.load(job.folder) or learn_tokenizer(job)
    state = state or begin(job, made_from, tokenizer)
    encode(job, bpe.loaded(tokenizer).encoder, state)
    finish(job, state, tokenizer)
  end
  return corpus.open("prepare", job.folder, job.options.tokenizer)
end

---@param options table<string, any>
local function check_tokenizer(options)
  local tokenizer, vocab = options.tokenizer, options.vocab
  if tokenizer and vocab then
    check.fail("prepare", "give a tokenizer or a vocab, not both")
  elseif vocab and (vocab < 257 or vocab > 2 ^ 20) then
    check.fail("prepare", "vocab is %.14g; it must be from 257 to 2^20", vocab)
  elseif tokenizer and not bpe.is_tokenizer(tokenizer) then
    check.fail("prepare", "the tokenizer must come from tokenizer.load or tokenizer.train")
  elseif tokenizer then
    find_separator(tokenizer)
  end
end

---Makes the folder, unless the next call would take its files for data.
---@param folder string
---@param path string the source
local function make_folder(folder, path)
  local problem = system.make_folder(folder)
  if problem then check.fail("prepare", "cannot write %s: %s", check.describe(folder), problem) end
  if (disk.status(folder) or {}).kind ~= "folder" then
    check.fail("prepare", "%s is a file, not a folder", folder)
  end
  if disk.is_seen_from(folder, path) then
    if disk.resolve(folder) ~= disk.resolve(path) and #disk.list(folder) == 0 then
      os.remove(folder)
    end
    check.fail("prepare", "%s is inside the source, %s; give a folder outside it", folder, path)
  end
end

---@param path string
---@param folder string
---@param options table<string, any>
---@return Corpus
return function(path, folder, options)
  check_tokenizer(options)
  local files, total = source.files("prepare", path), 0
  if manifest.exists(path) then check.fail("prepare", "%s is a corpus already", path) end
  if files[1].kind ~= "file" then
    check.fail("prepare", "%s is neither a file nor a folder", path)
  end
  for _, each in ipairs(files) do
    total = total + each.size
  end
  local function report(done)
    if options.on_progress then options.on_progress(math.min(done, total), total) end
  end
  make_folder(folder, path)
  folder = folder:gsub("/*$", "/", 1)
  local lock = disk.lock(folder)
  local ok, result = pcall(
    build,
    { source = path, files = files, folder = folder, options = options, report = report }
  )
  if lock then lock:close() end
  return (check.conclude(ok, result))
end
