-- The files in which sentence-transformers says how a model's states become one vector.
local check = require "neap.base.check"
local fields = require "neap.models.config.fields"
local folder = require "neap.models.folder"
local json = require "neap.io.json"
local module = require "neap.nn.module"
local nn = require "neap.nn"
local pooling = require "neap.models.pooling"
local storage = require "neap.io"
local system = require "neap.base.system"
local weights = require "neap.models.weights"

local files = {}

---@alias neap.Find fun(name: string, is_required: boolean?): string?, string?

local LIST, PROMPTS = "modules.json", "config_sentence_transformers.json"
local TEXTS = { "bert", "roberta", "distilbert", "xlm-roberta" } -- the first that exists is read
for i, name in ipairs(TEXTS) do
  TEXTS[i] = ("sentence_%s_config.json"):format(name)
end

local MOST_STEPS = 64

---The activations after a dense step, and where PyTorch has them.
local ACTIVATIONS = {
  Identity = "linear",
  GELU = "activation",
  ReLU = "activation",
  Sigmoid = "activation",
  SiLU = "activation",
  Tanh = "activation",
}

---The values that the fields which neap does not follow may have, in each kind of file.
local FIXED = {
  texts = {
    transformer_task = { "feature-extraction" },
    module_output_name = { "token_embeddings" },
  },
  prompts = { model_type = { "SentenceTransformer" } },
  step = {
    module_input_name = { "sentence_embedding" },
    module_output_name = { "sentence_embedding" },
    use_residual = { false },
  },
}
for field in
  ([[
  config_args config_kwargs document_length model_args model_kwargs processing_kwargs
  processor_kwargs query_expansion query_length tokenizer_args tokenizer_name_or_path
]]):gmatch "%S+"
do
  FIXED.texts[field] = {}
end

---Why it is not known whether a model has a pooling, where the hub could not be asked.
---@type table<Module, string>
local doubt_of = setmetatable({}, { __mode = "k" })

---A settings file, as a reader of its fields. One that is absent has none.
---@param path string?
---@param fixed table<string, any[]>
---@return fun(field: string, kind: string, default: any): any
---@return table settings
local function open(path, fixed)
  local settings = path and folder.read_object(path) or {}
  for _, field in ipairs(json.keys(fixed)) do
    fields.check_fixed(path or "", field, settings[field], fixed[field])
  end
  return function(field, kind, default)
    if fields.given(settings[field]) == nil then return default end
    return fields.read(assert(path), field, kind, settings[field])
  end,
    settings
end

---A file that may be absent, but is not to be taken as absent because the hub cannot be asked.
---@param find neap.Find
---@param name string
---@return string?
local function find_surely(find, name)
  local path, doubt = find(name)
  return doubt and find(name, true) or path
end

---@param find neap.Find
---@param options table of Pooling, to which it adds
local function read_texts(find, options)
  local path
  for _, name in ipairs(TEXTS) do
    path = path or find_surely(find, name)
  end
  local field = open(path, FIXED.texts)
  local text = field("modality_config", "table", {}).text
  text = json.is_object(text) and text or {}
  fields.check_fixed(path or "", "method", text.method, { "forward" })
  fields.check_fixed(
    path or "",
    "method_output_name",
    text.method_output_name,
    { "last_hidden_state" }
  )
  options.max_length = field("max_seq_length", "size")
  options.lowercase = field("do_lower_case", "boolean")
end

---@param find neap.Find
---@param options table of Pooling, to which it adds
local function read_prompts(find, options)
  local path = find_surely(find, PROMPTS)
  local field = open(path, FIXED.prompts)
  options.prompts = {}
  for name, text in pairs(field("prompts", "table", {})) do
    local what = "the prompt "
      .. check.describe(fields.read(assert(path), "a prompt's name", "string", name))
    options.prompts[name] = fields.read(assert(path), what, "string", fields.given(text) or "")
  end
  options.prompt_name = field("default_prompt_name", "string")
  if not options.prompts[options.prompt_name] then
    fields.check_fixed(path or "", "default_prompt_name", options.prompt_name, {})
  end
  options.dimensions = field("truncate_dim", "size")
  options.similarity = field("similarity_fn_name", "string")
end

---@param find neap.Find
---@param path string of the pooling step's settings
---@return Module
local function read_pooling(find, path)
  local field, flagged = open(path, FIXED.step), {}
  for _, mode in ipairs(pooling.MODES) do
    flagged[#flagged + 1] = field("pooling_mode_" .. mode[2], "boolean") and mode[1] or nil
  end
  local options = {
    modes = field("pooling_mode", "source", flagged[1] and flagged),
    include_prompt = field("include_prompt", "boolean"),
  }
  read_texts(find, options)
  read_prompts(find, options)
  local ok, made = pcall(pooling.Pooling --[[@as function]], options)
  return ok and made or check.fail("load", "%s: %s", path, check.cause(made))
end

---@param find neap.Find
---@param place string a subfolder
---@param model Module with the steps before this one
---@return Module
local function read_dense(find, place, model)
  local path, before = assert(find(place .. "/config.json", true)), model.pooling.dense
  local field, settings = open(path, FIXED.step)
  local named = field("activation_function", "string", "torch.nn.Tanh")
  local activation = named:match "^torch%.nn[%w.]*%.(%w+)$"
  if not ACTIVATIONS[activation] then fields.check_fixed(path, "activation_function", named, {}) end
  local width = before[1] and #before[#before][1].weight
    or #model.pooling.modes * model.config.width
  if settings.in_features ~= width then
    check.fail("load", "%s: in_features must be %d, as the step before gives", path, width)
  end
  local outputs = fields.read(path, "out_features", "size", settings.out_features)
  local ok, linear = pcall(nn.Linear --[[@as function]], width, outputs, {
    bias = field("bias", "boolean"),
    device = model.config.device,
    dtype = model.config.dtype,
    uninitialised = true,
  })
  if not ok then check.fail("load", "%s: %s", path, check.cause(linear)) end
  path = assert(find(place .. "/model.safetensors", true))
  local tensors = storage.load(path)
  for _, entry in ipairs(linear:named_parameters()) do
    local link = { names = { "linear." .. entry[1] }, rows = { #entry[2] } }
    weights.assign(entry[2], weights.take_parts(path, link, entry[2], tensors), link)
  end
  local extra = json.keys(tensors)[1]
  if extra then
    check.fail("load", "%s: config.json has no place for %s", path, extra:sub(1, 200))
  end
  return nn.Sequential(linear, (nn[activation] --[[@as function]])())
end

---Gives a model the pooling that its folder lists, if any.
---@param model Module
---@param find neap.Find
function files.read(model, find)
  if model.head or model.decoder then return end
  local path, doubt = find(LIST)
  doubt_of[model] = doubt
  if not path then return end
  local steps = json.read("load", path)
  if not json.is_list(steps) or #steps > MOST_STEPS then
    check.fail("load", "%s: it must be a list of up to %d steps", path, MOST_STEPS)
  end
  for i, step in ipairs(steps) do
    step = json.is_object(step) and step or {}
    local kind = tostring(step.type):match "^sentence_transformers[%w_.]*%.(%w+)$"
    local place, is_open = step.path, model.pooling and not model.pooling.normalize
    local pattern = i == 1 and "^$" or "^%w[%w_-]*$"
    if type(place) ~= "string" or #place > 99 or not place:find(pattern) then
      check.fail("load", "%s: the path %s is not supported", path, check.describe(place))
    elseif i == 2 and kind == "Pooling" then
      model.pooling = read_pooling(find, assert(find(place .. "/config.json", true)))
    elseif is_open and kind == "Dense" then
      table.insert(model.pooling.dense, read_dense(find, place, model))
    elseif is_open and kind == "Normalize" then
      open(find(place .. "/config.json"), FIXED.step)
      model.pooling.normalize = true
    elseif i > 1 or kind ~= "Transformer" then
      local shown = tostring(step.type):sub(1, 99)
      check.fail("load", "%s: %s is not supported as step %d", path, shown, i)
    end
  end
end

---@param model Module
---@return string? reason why it is not known whether the model's folder lists a pooling
function files.doubt(model)
  local doubt = doubt_of[model]
  return doubt and ("%s, which says how to pool, is not in the cache, and %s"):format(LIST, doubt)
end

---@param step any
---@param place string ending in a slash
local function write_dense(step, place)
  local is_pair = module.is_module(step) and step.forward == nn.Sequential.forward and not step[3]
  local linear = is_pair and step[1] ---@type any
  local activation = is_pair and module.stock_name(step[2])
  local is_plain = ACTIVATIONS[activation] and not (step[2].arguments or {})[1]
  if not (module.stock_name(linear) == "Linear" and is_plain) then
    local format = "each of pooling.dense must be a Sequential of a Linear and one of %s"
    check.fail("save", format, check.key_list(ACTIVATIONS))
  end
  json.write("save", place .. "config.json", {
    in_features = linear.weight:size(2),
    out_features = #linear.weight,
    bias = linear.bias ~= nil,
    activation_function = ("torch.nn.modules.%s.%s"):format(ACTIVATIONS[activation], activation),
  })
  storage.save(place .. "model.safetensors", {
    ["linear.weight"] = weights.convert("pooling", linear.weight, "float32"):detach(),
    ["linear.bias"] = linear.bias and linear.bias:detach():to "float32",
  })
end

---With flags, which every version reads, unless they cannot give the order of the modes.
---@param own Module
---@param width integer
---@return table
local function pooling_settings(own, width)
  local settings, flagged, modes = {}, 0, pooling.modes_of(own)
  for _, mode in ipairs(pooling.MODES) do
    settings["pooling_mode_" .. mode[2]] = modes[flagged + 1] == mode[1]
    flagged = flagged + (modes[flagged + 1] == mode[1] and 1 or 0)
  end
  if flagged < #modes then settings = { pooling_mode = modes } end
  settings.word_embedding_dimension, settings.include_prompt = width, own.include_prompt
  return settings
end

---@param model Module
---@param draft string
---@return string[] outdated
function files.write(model, draft)
  local own, steps = model.pooling, {}
  if not own then return { LIST, PROMPTS, unpack(TEXTS) } end
  if module.stock_name(own) ~= "Pooling" then
    check.fail("save", "sentence-transformers has no place for a pooling of your own")
  elseif model.head or model.decoder then
    check.fail("save", "sentence-transformers has no place for a pooling beside a head or decoder")
  end
  local function add(kind)
    local path = steps[1] and #steps .. "_" .. kind or ""
    local type = "sentence_transformers.models." .. kind
    steps[#steps + 1] = { idx = #steps, name = tostring(#steps), path = path, type = type }
    system.make_folder(draft .. path)
    return draft .. path .. "/"
  end
  add "Transformer"
  json.write("save", add "Pooling" .. "config.json", pooling_settings(own, model.config.width))
  for _, step in ipairs(own.dense) do
    write_dense(step, add "Dense")
  end
  if own.normalize then add "Normalize" end
  json.write("save", draft .. LIST, steps)
  local texts = { max_seq_length = own.max_length, do_lower_case = own.lowercase }
  json.write("save", draft .. TEXTS[1], texts)
  json.write("save", draft .. PROMPTS, {
    prompts = own.prompts,
    default_prompt_name = own.prompt_name,
    truncate_dim = own.dimensions,
    similarity_fn_name = own.similarity,
  })
  return TEXTS
end

return files
