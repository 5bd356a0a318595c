-- A model as Transformers keeps it: config.json, safetensors and generation_config.json.
local bpe = require "neap.tokenizer.bpe"
local check = require "neap.base.check"
local config = require "neap.models.config"
local dtype = require "neap.base.dtype"
local file = require "neap.io.file"
local folders = require "neap.io.folder"
local generation = require "neap.models.generation"
local hub = require "neap.io.hub"
local json = require "neap.io.json"
local live = require "neap.models.live"
local mapping = require "neap.models.mapping"
local models = require "neap.models"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local storage = require "neap.io"
local system = require "neap.base.system"
local weights = require "neap.models.weights"

local folder = {}

local WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
local GENERATION, PREPROCESSOR = "generation_config.json", "preprocessor_config.json"

-- What other programs may have written of a model, and would still read in place of ours.
local OTHER_WEIGHTS = { INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json" }
folder.TOKENIZER_FILES = [[
  added_tokens.json chat_template.jinja chat_template.json merges.txt special_tokens_map.json
  tokenizer.model tokenizer_config.json vocab.json vocab.txt spiece.model
  sentencepiece.bpe.model
]]

---What each loaded model's files said, so that saving keeps the fields that neap does not use.
---@type table<Module, { config: table, generation: table, header: neap.GgufHeader?, source: string?, revision: string? }>
local origin_of = setmetatable({}, { __mode = "k" })

---@param path string
---@return table
local function read_object(path)
  local value = json.read("load", path)
  if not json.is_object(value) then check.fail("load", "%s: it is not a JSON object", path) end
  return value
end
folder.read_object = read_object

---@param caller string
---@param name string
local function check_precision(caller, name)
  if not name:find "^b?float[136][624]$" or not dtype.is_float(neap.zeros(0):to(name).dtype) then
    check.fail(caller, "dtype must be float32, bfloat16, float16 or float64, not %s", name)
  end
end

---@param source string
---@param find fun(name: string, is_required: boolean?): string?
---@return string path with every shard beside it
local function find_weights(source, find)
  local path = find(WEIGHTS)
  if path then return path end
  path = find(INDEX)
  if not path and hub.is_folder(source) and find "pytorch_model.bin" then
    local message = "%s has only pytorch_model.bin, a pickle, which neap never runs; save it again"
    check.fail("load", message .. " with Transformers to get safetensors", source)
  end
  if not path then return (assert(find(WEIGHTS, true))) end
  local shards = read_object(path).weight_map
  for _, shard in pairs(json.is_object(shards) and shards or {}) do
    if type(shard) == "string" then find(shard, true) end
  end
  return path
end

---@param source string
---@param find fun(name: string, is_required: boolean?): string?
---@return table<string, Tensor> tensors that show the file, so that only one is ever held twice
---@return string path
local function open_weights(source, find)
  local path = find_weights(source, find)
  local loaded = storage.load(path, { mapped = true })
  if type(loaded) ~= "table" then check.fail("load", "%s: it is not safetensors", path) end
  for name, x in pairs(loaded) do
    if not check.is_weight(x) then
      check.fail("load", "%s: %s is no tensor", path, tostring(name))
    end
  end
  return loaded, path
end

---@param source string
---@return string that names the same model from any working folder
function folder.full_name(source)
  return file.exists(source) and require("neap.io.disk").resolve(source) or source
end

---@param model Module
---@return string? source from which it was loaded, unless that was an adapter
---@return string? revision
function folder.source_of(model)
  local origin = origin_of[model] or {}
  return origin.source, origin.revision
end

---@param options table see `models.load`
local function check_no_task(options)
  if options.labels or (options.task or "text-generation") ~= "text-generation" then
    check.fail("load", "a language model has only the task text-generation, and no labels")
  end
end

---@param path string
---@param find_in_adapter (fun(name: string): string?)?
---@param options table see `models.load`
---@return Module
local function read_gguf(path, find_in_adapter, options)
  check_no_task(options)
  local model, header = require "neap.models.gguf.load"(path, options)
  local c, found = model.config, find_in_adapter and find_in_adapter(GENERATION)
  local settings = found and read_object(found) or {}
  if found then
    c.stop = config.read_stop(found, settings, c.vocab) or c.stop
    c.generation = generation.read(found, settings, c.vocab)
  end
  origin_of[model] = { config = {}, generation = settings, header = header }
  return model
end

---@param source string
---@param find fun(name: string, is_required: boolean?): string?
---@param find_in_adapter (fun(name: string): string?)?
---@param options table see `models.load`
---@return Module
local function read_folder(source, find, find_in_adapter, options)
  local config_path = assert(find "config.json")
  local published = config.text_part(read_object(config_path))
  local family = mapping.named(published.model_type)
  if family then
    if find_in_adapter then
      options = require("neap.models.lora.heads").options(family, find_in_adapter, options)
    end
    local function open() return open_weights(source, find) end
    local model = require "neap.models.mapping.read"(family, config_path, published, options, open)
    if family.read_more then family.read_more(model, find) end
    origin_of[model] = { config = published, generation = {} }
    return model
  end
  local class, c = config.read(config_path, published)
  check_no_task(options)
  local generation_path = find_in_adapter and find_in_adapter(GENERATION) or find(GENERATION)
  local settings = generation_path and read_object(generation_path) or {}
  local names_stop = settings.eos_token_id ~= nil
  c.stop = config.read_stop(
    names_stop and generation_path or config_path,
    names_stop and settings or published,
    c.vocab
  )
  c.generation = generation.read(
    generation_path or config_path,
    generation_path and settings or published,
    c.vocab
  )
  c.device, c.dtype, c.dropout, c.recompute =
    options.device, options.dtype or "float32", options.dropout, options.recompute

  local loaded, path = open_weights(source, find)
  local tensors, is_tied = weights.tidy(loaded)
  if c.layers > #json.keys(tensors) then
    check.fail("load", "%s: it has too few tensors for %.14g layers", path, c.layers)
  end
  if (c.experts or 0) > #json.keys(tensors) and #c.dense_layers < c.layers then
    check.fail("load", "%s: it has too few tensors for %.14g experts", path, c.experts)
  end
  c.tied, c.uninitialised = c.tied and is_tied, true
  if options.as_stored and not find_in_adapter then
    c.dtype = weights.shared_half(tensors) or c.dtype
  end
  local ok, model = pcall(models[class] --[[@as function]], c)
  if not ok then check.fail("load", "%s: %s", config_path, check.cause(model)) end
  weights.read(path, model, tensors)
  origin_of[model] = { config = published, generation = settings }
  return model
end

---@param source string
---@param options table see `models.load`; `as_stored` leaves weights in half precision if they all are
---@return Module
function folder.load(source, options)
  check_precision("load", options.dtype or "float32")
  neap.device_name(options.device)
  local find, settle, find_in_adapter = hub.open_model(source, options.revision, "config.json")
  local model = type(find) == "string" and read_gguf(find, find_in_adapter, options)
    or read_folder(source, find --[[@as function]], find_in_adapter, options)
  if find_in_adapter then -- merging would expand quantised matrices, so there the changes stay apart
    local peft = require "neap.models.lora.peft"
    local apply = model.tokens and check.is_quantized(model.tokens.weight) and peft.read
      or peft.absorb
    apply(model, find_in_adapter)
  end
  origin_of[model].source = not find_in_adapter and folder.full_name(source) or nil
  origin_of[model].revision = options.revision
  settle()
  model:eval()
  return model
end

---@param path string ending in a slash
---@param files table<string, string>
local function save_tokenizer(path, files)
  for _, name in ipairs { "tokenizer.json", unpack(bpe.COMPANIONS) } do
    local text = files[name]
    if text then file.write("save", path .. name, function(writer) writer:string(text) end) end
    if not text then os.remove(path .. name) end
  end
end

---The files of an older model that a new one makes wrong.
---@param path string ending in a slash
---@param has_tokenizer boolean whether the new one brings its own
---@return string[] names
local function outdated_files(path, has_tokenizer)
  local names = {}
  for _, name in ipairs(OTHER_WEIGHTS) do
    names[#names + 1] = name
    local index = name:find "%.json$" and json.decode(system.read(path .. name) or "")
    local shards = json.is_object(index) and index.weight_map
    local is_listed = {}
    for _, shard in pairs(json.is_object(shards) and shards or {}) do
      local is_shard = type(shard) == "string"
        and (shard:find "%.safetensors$" or shard:find "%.bin$")
      if is_shard and not is_listed[shard] then
        names[#names + 1], is_listed[shard] = shard, true
      end
    end
  end
  for name in (has_tokenizer and folder.TOKENIZER_FILES or ""):gmatch "%S+" do
    names[#names + 1] = name
  end
  return names
end

---@param fields table?
---@return table
local function copy_of(fields)
  local copy = {}
  for field, value in pairs(fields or {}) do
    copy[field] = value
  end
  return copy
end

---@param tokenizer BPE?
---@param model_type string
---@return fun(draft: string) that writes its files
local function tokenizer_writer(tokenizer, model_type)
  if tokenizer and not bpe.is_tokenizer(tokenizer) then
    check.fail("save", "the tokenizer must come from tokenizer.load or tokenizer.train")
  end
  local files = tokenizer and bpe.export(tokenizer, model_type)
  return function(draft)
    if files then save_tokenizer(draft, files) end
  end
end

---Gives what writes the files beside a language model's weights: its settings for `generate`, and
---its tokenizer's.
---@param model Module
---@param vocab integer
---@param model_type string
---@param tokenizer BPE?
---@return fun(draft: string)
function folder.companions(model, vocab, model_type, tokenizer)
  local write_tokenizer = tokenizer_writer(tokenizer, model_type)
  local settings = copy_of((origin_of[model] or {}).generation)
  generation.write(model, settings)
  config.write_tokens(model, vocab, settings)
  return function(draft)
    write_tokenizer(draft)
    json.write("save", draft .. GENERATION, settings)
  end
end

---Removes an older tokenizer's named templates, which would hide those in tokenizer_config.json.
---@param path string ending in a slash
function folder.remove_templates(path)
  for _, name in ipairs(bpe.named_templates(path)) do
    os.remove(path .. name)
  end
end

---@param model Module
---@param precision string
---@param published table which is brought up to date
---@param tokenizer BPE?
---@return table<string, Tensor> tensors
---@return fun(draft: string): string[]? that writes the other files, and names outdated ones
local function contents_of(model, precision, published, tokenizer)
  local family = mapping.of(model)
  if not family then
    local actual = live.read(model)
    local tensors = weights.write(model, actual, precision)
    config.write(actual, published)
    config.write_tokens(model, actual.options.vocab, published)
    return tensors, folder.companions(model, actual.options.vocab, published.model_type, tokenizer)
  end
  local tensors = require "neap.models.mapping.write"(family, model, precision, published)
  local write_tokenizer = tokenizer_writer(tokenizer, family.model_type)
  return tensors,
    function(draft)
      write_tokenizer(draft)
      return family.write_more and family.write_more(model, draft)
    end
end

---@param path string
---@param model Module
---@param options table see `models.save`
function folder.save(path, model, options)
  local is_mapped, preprocessor = mapping.of(model) ~= nil, options.preprocessor
  if
    not (is_mapped or module.is_module(model) and model.config and model.blocks and model.tokens)
  then
    check.fail("save", "the model must be one of those in neap.models")
  elseif
    preprocessor and not (is_mapped and getmetatable(preprocessor) and preprocessor.config)
  then
    local message = "the preprocessor must come from image.preprocessor or audio.preprocessor"
    check.fail("save", "%s, and go with a model of pictures or sound", message)
  end
  local precision = options.dtype or weights.precision(model)
  check_precision("save", precision)
  if hub.ends_in_gguf(path) then
    if is_mapped then check.fail("save", "neap writes no %s as GGUF", module.name(model)) end
    return require "neap.models.gguf.save"(path, model, options, (origin_of[model] or {}).header)
  end
  local published = copy_of((origin_of[model] or {}).config)
  local tensors, write_others = contents_of(model, precision, published, options.tokenizer)
  published.dtype, published.torch_dtype = precision, precision

  if path == "" then check.fail("save", "the folder's name is empty") end
  path = path:gsub("/*$", "/", 1)
  folders.replace("save", path, "config.json", function(draft)
    storage.save(draft .. WEIGHTS, tensors, { metadata = { format = "pt" } })
    local outdated = outdated_files(path, options.tokenizer ~= nil)
    for _, name in ipairs(write_others(draft) or {}) do
      outdated[#outdated + 1] = name
    end
    if preprocessor then json.write("save", draft .. PREPROCESSOR, preprocessor.config) end
    json.write("save", draft .. "config.json", published)
    return outdated
  end)
  if options.tokenizer then folder.remove_templates(path) end
end

return folder
