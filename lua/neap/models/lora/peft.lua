-- Adapters as PEFT keeps them: adapter_config.json and adapter_model.safetensors.
local changes = require "neap.models.lora.changes"
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local file = require "neap.io.file"
local folder = require "neap.models.folder"
local folders = require "neap.io.folder"
local heads = require "neap.models.lora.heads"
local hub = require "neap.io.hub"
local json = require "neap.io.json"
local links = require "neap.models.mapping.links"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"
local sites = require "neap.models.lora.sites"
local storage = require "neap.io"

local peft = {}

local WEIGHTS, PREFIX = "adapter_model.safetensors", heads.PREFIX
local FACTORS = { ".lora_A.weight", ".lora_B.weight" }

-- The fields that are read, or that change no result. The tensors' names say which layers are changed.
-- Any other field must be unset, since each of PEFT's variants has one.
local IS_UNDERSTOOD = {}
for name in
  ([[
  r lora_alpha lora_dropout use_rslora base_model_name_or_path revision task_type auto_mapping
  peft_version inference_mode target_modules exclude_modules layers_to_transform layers_pattern
  fan_in_fan_out megatron_core qalora_group_size runtime_config eva_config
]]):gmatch "%S+"
do
  IS_UNDERSTOOD[name] = true
end

-- The other starting points, such as PiSSA's, also change the base model's weights.
local VALUES = {
  peft_type = { LORA = true },
  bias = { none = true },
  init_lora_weights = { [true] = true, gaussian = true, orthogonal = true, eva = true },
}

---@param path string
---@param model Module
---@return { rank: integer, scale: number, dropout: number }
local function read_config(path, model)
  local config = folder.read_object(path)
  if heads.has(model, "head") then config.modules_to_save = nil end -- the tensors' names say which
  for _, name in ipairs(json.keys(config)) do
    local value = config[name]
    local is_unset = not value or type(value) == "table" and next(value) == nil
    if not (is_unset or IS_UNDERSTOOD[name] or VALUES[name] and VALUES[name][value]) then
      local shown = json.encode(value):sub(1, 60)
      check.fail("load", "%s: %s = %s is not supported", path, name:sub(1, 60), shown)
    end
  end
  local function field(name, kind, default)
    return check.argument("load", path .. ": " .. name, kind, config[name] or default)
  end
  local rank = field("r", "size", 8)
  local divisor = field("use_rslora", "boolean", false) and math.sqrt(rank) or rank
  local scale = field("lora_alpha", "number", 8) / divisor
  return { rank = rank, scale = scale, dropout = field("lora_dropout", "share", 0) }
end

---Calls `visit` with each factor, as a view, and its name in PEFT.
---@param model Module
---@param found neap.Site[]
---@param visit fun(name: string, x: Tensor, site: neap.Site)
local function each_factor(model, found, visit)
  for _, site in ipairs(found) do
    local names = sites.matrices(model, site)
    for i, piece in ipairs(site.layer.pieces) do
      for k, x in ipairs { site.layer:factors(i) } do
        visit(PREFIX .. (names[piece.index] or site.path) .. FACTORS[k], x, site)
      end
    end
  end
end

---@param find fun(name: string, is_required: boolean?): string?
---@param rank integer
---@return string path
---@return table<string, Tensor>
local function read_factors(find, rank)
  local pickle = not find(WEIGHTS) and find "adapter_model.bin"
  if pickle then
    check.fail("load", "%s is a pickle, which neap never runs; save it again with PEFT", pickle)
  end
  local path = assert(find(WEIGHTS, true))
  local tensors = storage.load(path)
  for name, x in pairs(tensors) do -- so that nothing is allocated on the word of the config
    if name:sub(-#FACTORS[1]) == FACTORS[1] and x.shape[1] ~= rank then
      local shape = check.shape_text(x.shape)
      check.fail("load", "%s: %s has shape %s, and r is %.14g", path, name, shape, rank)
    end
  end
  return path, tensors
end

---@param path string
---@param name string
---@param given Tensor
---@param x Tensor which is to take its values
---@return Tensor given on that one's device
local function fitting(path, name, given, x)
  local found, wanted = check.shape_text(given.shape), check.shape_text(x.shape)
  if found ~= wanted or not dtype.is_float(given.dtype) then
    local message = "%s: %s is %s %s, and the model needs floats of %s"
    check.fail("load", message, path, name, given.dtype, found, wanted)
  end
  return given:to(x.device)
end

---Gives the tensors the names that Transformers has now, and takes out those of a head.
---@param path string
---@param model Module
---@param loaded table<string, Tensor>
---@return table<string, Tensor> factors
---@return table<Tensor, Tensor> values for the head's parameters
local function sort_out(path, model, loaded)
  local family, own, factors, values = mapping.of(model), heads.parameters(model), {}, {}
  for name, x in pairs(loaded) do
    if own[name] then
      values[own[name]] = fitting(path, name, x, own[name])
    else
      factors[family and links.renamed(family, name) or name] = x
    end
  end
  return factors, values
end

---Attaches an adapter's changes. If any does not fit, the model stays as it was.
---@param model Module
---@param find fun(name: string, is_required: boolean?): string?
function peft.read(model, find)
  local options = read_config(assert(find(hub.ADAPTER)), model)
  local path, loaded = read_factors(find, options.rank)
  local tensors, values = sort_out(path, model, loaded)
  local function is_wanted(_, name) return tensors[PREFIX .. name .. FACTORS[1]] ~= nil end
  local planned, filled = changes.plan("lora.load", model, is_wanted, options), {}
  each_factor(model, planned, function(name, x)
    local given = tensors[name] or check.fail("load", "%s: it lacks %s", path, name)
    filled[name], tensors[name] = x:copy_(fitting(path, name, given, x)):clone(), nil
  end)
  local extra = json.keys(tensors)[1]
  if extra or not planned[1] then
    local what = extra and "the model has no Linear for " .. extra:sub(1, 200) or "it is empty"
    check.fail("load", "%s: %s", path, what)
  end
  each_factor(model, planned, function(name, x)
    if x:ne(filled[name]):logical_and(x:eq(x)):any():item() then
      check.fail("load", "%s: the model ties %s to a layer that has another change", path, name)
    end
  end)
  for parameter, value in pairs(values) do
    parameter:detach():copy_(value)
  end
  changes.install(model, planned)
end

---Adds an adapter's changes into the model's weights.
---@param model Module
---@param find fun(name: string, is_required: boolean?): string?
function peft.absorb(model, find)
  peft.read(model, find)
  changes.merge(model)
end

---@param names string[] of the matrices that have changes
---@param model Module
---@param found neap.Site[]
---@return string[] their last parts, if those name no others, or else the names
local function target_modules(names, model, found)
  local is_last, count = {}, 0
  for _, name in ipairs(names) do
    is_last[name:match "[^.]*$"] = true
  end
  for _, list in ipairs { found, sites.of(model, "Linear") } do
    for _, site in ipairs(list) do
      for _, name in ipairs((sites.matrices(model, site))) do
        count = count + (is_last[name:match "[^.]*$"] and 1 or 0)
      end
    end
  end
  return count == #names and model.tokens and json.keys(is_last) or names
end

---@param model Module
---@param is_language_model boolean
---@return table config
---@return table<string, Tensor> tensors
local function describe(model, is_language_model)
  local found, tensors, names = changes.attached("lora.save", model), {}, {}
  local first = found[1].layer
  local rank = first.up.weight:size(2)
  each_factor(model, found, function(name, x, site)
    local matrices, _, is_published = sites.matrices(model, site)
    local layer = site.layer
    if is_language_model and not is_published or #layer.pieces > #matrices then
      check.fail("lora.save", "Transformers has no place for %s", site.path)
    elseif layer.scale ~= first.scale or layer.up.weight:size(2) ~= rank then
      check.fail("lora.save", "%s and %s differ in rank or scale", found[1].path, site.path)
    end
    tensors[name], names[#names + 1] = x, name:match "^base_model%.model%.(.*)%.lora_A%.weight$"
  end)
  return {
    peft_type = "LORA",
    task_type = is_language_model and "CAUSAL_LM" or json.null,
    r = rank,
    lora_alpha = first.scale * rank,
    lora_dropout = json.float(first.dropout),
    target_modules = target_modules(names, model, found),
    fan_in_fan_out = is_language_model and model.positions ~= nil,
    bias = "none",
    inference_mode = true,
  },
    tensors
end

---@param path string
---@param model Module
---@param options { base: string?, tokenizer: BPE? }
function peft.save(path, model, options)
  if path == "" then check.fail("lora.save", "the folder's name is empty") end
  path = path:gsub("/*$", "/", 1)
  if file.exists(path .. "config.json") then
    check.fail("lora.save", "%s holds a whole model, which would hide the adapter", path)
  end
  local is_language_model = model.config ~= nil and model.tokens ~= nil and model.generate ~= nil
  if options.tokenizer and not is_language_model then
    check.fail("lora.save", "a tokenizer goes only with one of the models in neap.models")
  end
  local config, tensors = describe(model, is_language_model)
  local metadata = { format = "pt", head = heads.write(model, config, tensors) }
  local source, revision = folder.source_of(model)
  config.base_model_name_or_path = options.base or source or json.null
  config.revision = not options.base and revision or json.null
  local write_companions = is_language_model
    and folder.companions(model, model.config.vocab, module.name(model):lower(), options.tokenizer)
  folders.replace("lora.save", path, hub.ADAPTER, function(draft)
    storage.save(draft .. WEIGHTS, tensors, { metadata = metadata })
    if write_companions then write_companions(draft) end
    json.write("lora.save", draft .. hub.ADAPTER, config)
    local outdated = { "adapter_model.bin" }
    for name in (options.tokenizer and folder.TOKENIZER_FILES or ""):gmatch "%S+" do
      outdated[#outdated + 1] = name
    end
    return outdated
  end)
  if options.tokenizer then folder.remove_templates(path) end
end

return peft
