-- One vector for a text from its tokens' states, and the files in which sentence-transformers says how.
local check = require "neap.base.check"
local fields = require "neap.models.config.fields"
local json = require "neap.io.json"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local nn = require "neap.nn"
local storage = require "neap.io"
local system = require "neap.base.system"
local weights = require "neap.models.weights"

local pooling = {}

---@param x Tensor [..., T, C]
---@param shares Tensor [..., T, 1]
---@return Tensor sum [..., C]
---@return Tensor total [..., 1] of the shares
local function weigh(x, shares)
  return shares:gt(0):where(x * shares, 0):sum(-2), shares:sum(-2):clamp(1e-9)
end

---@param x Tensor
---@param shares Tensor
---@return Tensor
local function mean(x, shares) return neap.div(weigh(x, shares)) end

---@param is_text Tensor [..., T, 1]
---@return Tensor positions of that shape
local function positions_of(is_text) return neap.ones_like(is_text):cumsum(-2) end

---Each has its name, its flag in a file, and its formula, where `is_text` is 1 or 0 for each token.
---@type { [1]: string, [2]: string, [3]: fun(x: Tensor, is_text: Tensor): Tensor }[]
local MODES = {
  {
    "cls",
    "cls_token",
    function(x, is_text) return mean(x, is_text * is_text:cumsum(-2):eq(1)) end,
  },
  {
    "max",
    "max_tokens",
    function(x, is_text) return is_text:gt(0):where(x, -math.huge):max(-2) end,
  },
  { "mean", "mean_tokens", mean },
  {
    "mean_sqrt_len_tokens",
    "mean_sqrt_len_tokens",
    function(x, is_text)
      local sum, count = weigh(x, is_text)
      return sum / count:sqrt()
    end,
  },
  {
    "weightedmean",
    "weightedmean_tokens",
    function(x, is_text) return mean(x, is_text * positions_of(is_text)) end,
  },
  {
    "lasttoken",
    "lasttoken",
    function(x, is_text)
      return mean(x, is_text * is_text:cumsum(-2):eq(is_text:sum(-2, { keepdim = true })))
    end,
  },
}

---@param name any
---@return table row of MODES
local function mode_named(name)
  local known = {}
  for i, mode in ipairs(MODES) do
    if mode[1] == name then return mode end
    known[i] = mode[1]
  end
  local format = "unknown mode %s; it has %s"
  return check.fail("Pooling", format, check.describe(name), table.concat(known, ", "))
end

---@param self Module
---@param states Tensor [..., T, C]
---@param mask Tensor? [..., T]
---@return Tensor [..., C] in float32 or wider
local function forward(self, states, mask)
  local x = check.argument("Pooling", "the states", "tensor", states)
  x = x.dtype == "float64" and x or x:to "float32"
  local is_text = mask and mask:to(x.dtype) or neap.ones_like(x:detach():select(-1, 1))
  local pooled = {}
  for i, name in ipairs(self.modes) do
    pooled[i] = mode_named(name)[3](x, is_text:unsqueeze(-1))
  end
  local y = #pooled == 1 and pooled[1] or neap.cat(pooled, -1)
  for _, step in ipairs(self.dense) do
    y = step(y:to(states.dtype)):to(x.dtype)
  end
  return self.normalize and y / y:norm(-1, { keepdim = true }):clamp(1e-12) or y
end

pooling.Pooling = layer.class("Pooling", "", {
  modes = { "source", "mean" },
  normalize = false,
  max_length = { "size" },
  lowercase = false,
  prompts = { "table", {} },
  prompt = { "string" },
}, function(self, options)
  local modes = options.modes
  self.modes = type(modes) == "table" and { unpack(modes, 1, math.min(#modes, 64)) } or { modes }
  for i = 1, math.max(#self.modes, 1) do
    mode_named(self.modes[i])
  end
  self.dense, self.normalize = {}, options.normalize
  self.max_length, self.lowercase = options.max_length, options.lowercase
  self.prompts, self.prompt = {}, options.prompt
  for name, text in pairs(options.prompts) do
    self.prompts[name] = check.argument("Pooling", "each prompt", "string", text)
  end
end, forward)

local LIST, TEXTS, PROMPTS =
  "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"

---The activations after a dense step, and where PyTorch has them.
local ACTIVATIONS = {
  Identity = "linear",
  GELU = "activation",
  ReLU = "activation",
  Sigmoid = "activation",
  Tanh = "activation",
}

---@param path string?
---@return table
local function read_object(path)
  return path and require("neap.models.folder").read_object(path) or {}
end

---@param find fun(name: string, is_required: boolean?): string?
---@param path string of the pooling step's settings
---@return Module
local function read_pooling(find, path)
  local settings, texts, prompts =
    read_object(path), read_object(find(TEXTS)), read_object(find(PROMPTS))
  local modes = {}
  for _, mode in ipairs(MODES) do
    local flag = settings["pooling_mode_" .. mode[2]]
    modes[#modes + 1] = (flag == true or flag == nil and mode[1] == "mean") and mode[1] or nil
  end
  fields.check_fixed(path, "include_prompt", settings.include_prompt, { true })
  fields.check_fixed(find(PROMPTS) or path, "truncate_dim", prompts.truncate_dim, {})
  local ok, made = pcall(pooling.Pooling --[[@as function]], {
    modes = fields.given(settings.pooling_mode) or modes,
    max_length = fields.given(texts.max_seq_length),
    lowercase = fields.given(texts.do_lower_case),
    prompts = fields.given(prompts.prompts),
    prompt = fields.given(prompts.default_prompt_name),
  })
  return ok and made or check.fail("load", "%s: %s", path, check.cause(made))
end

---@param find fun(name: string, is_required: boolean?): string?
---@param folder string
---@param c table<string, any> the model's options
---@return Module
local function read_dense(find, folder, c)
  local path = assert(find(folder .. "/config.json", true))
  local settings = read_object(path)
  local function field(name, kind) return fields.read(path, name, kind, settings[name]) end
  local activation = field("activation_function", "string"):match "^torch%.nn%..-(%w+)$"
  fields.check_fixed(
    path,
    "activation_function",
    not ACTIVATIONS[activation] and settings.activation_function or nil,
    {}
  )
  fields.check_fixed(path, "use_residual", settings.use_residual, { false })
  local options =
    { bias = field("bias", "boolean"), device = c.device, dtype = c.dtype, uninitialised = true }
  local linear = nn.Linear(field("in_features", "size"), field("out_features", "size"), options)
  path = assert(find(folder .. "/model.safetensors", true))
  local tensors = storage.load(path)
  for _, entry in ipairs(linear:named_parameters()) do
    local link = { names = { "linear." .. entry[1] }, rows = { #entry[2] } }
    weights.assign(entry[2], weights.take_parts(path, link, entry[2], tensors), link)
  end
  return nn.Sequential(linear, nn[activation]())
end

---Gives a model the pooling that its folder lists, if any.
---@param model Module
---@param find fun(name: string, is_required: boolean?): string?
function pooling.read(model, find)
  local path = not model.head and find(LIST)
  for i, step in
    ipairs(path and fields.read(path, "the list", "table", json.read("load", path)) or {})
  do
    step = json.is_object(step) and step or {}
    local kind = tostring(step.type):match "^sentence_transformers%..-(%w+)$"
    local folder, is_open = step.path, model.pooling and not model.pooling.normalize
    if type(folder) ~= "string" or not folder:find(i == 1 and "^$" or "^%w[%w_.-]*$") then
      check.fail("load", "%s: the path %s is not supported", path, check.describe(folder))
    elseif i == 2 and kind == "Pooling" then
      model.pooling = read_pooling(find, assert(find(folder .. "/config.json", true)))
    elseif is_open and kind == "Dense" then
      table.insert(model.pooling.dense, read_dense(find, folder, model.config))
    elseif is_open and kind == "Normalize" then
      model.pooling.normalize = true
    elseif i > 1 or kind ~= "Transformer" then
      check.fail(
        "load",
        "%s: %s is not supported as step %d",
        path,
        tostring(step.type):sub(1, 99),
        i
      )
    end
  end
end

---@param step any
---@param folder string ending in a slash
local function write_dense(step, folder)
  local is_pair = module.is_module(step) and module.name(step) == "Sequential" and not step[3]
  local linear, activation = is_pair and step[1], is_pair and module.stock_name(step[2])
  if
    not (
      module.stock_name(linear) == "Linear"
      and ACTIVATIONS[activation]
      and not step[2].arguments[1]
    )
  then
    local format = "each of pooling.dense must be a Sequential of a Linear and one of %s"
    check.fail("save", format, check.key_list(ACTIVATIONS))
  end
  json.write("save", folder .. "config.json", {
    in_features = linear.weight:size(2),
    out_features = #linear.weight,
    bias = linear.bias ~= nil,
    activation_function = ("torch.nn.modules.%s.%s"):format(ACTIVATIONS[activation], activation),
  })
  storage.save(folder .. "model.safetensors", {
    ["linear.weight"] = weights.convert("pooling", linear.weight, "float32"):detach(),
    ["linear.bias"] = linear.bias and linear.bias:detach():to "float32",
  })
end

---@param model Module
---@param draft string
---@return string[] outdated
function pooling.write(model, draft)
  local own = model.pooling
  if not own then return { LIST, TEXTS, PROMPTS } end
  if module.stock_name(own) ~= "Pooling" then
    check.fail("save", "sentence-transformers has no place for a pooling of your own")
  end
  local steps =
    { { idx = 0, name = "0", path = "", type = "sentence_transformers.models.Transformer" } }
  local function add(kind)
    local path, type = #steps .. "_" .. kind, "sentence_transformers.models." .. kind
    steps[#steps + 1] = { idx = #steps, name = tostring(#steps), path = path, type = type }
    system.make_folder(draft .. path)
    return draft .. path .. "/"
  end
  local settings, flagged = { word_embedding_dimension = model.config.width }, 0
  for _, mode in ipairs(MODES) do
    settings["pooling_mode_" .. mode[2]] = own.modes[flagged + 1] == mode[1]
    flagged = flagged + (own.modes[flagged + 1] == mode[1] and 1 or 0)
  end
  if flagged < #own.modes then -- flags cannot give their order
    settings = { word_embedding_dimension = model.config.width, pooling_mode = own.modes }
  end
  json.write("save", add "Pooling" .. "config.json", settings)
  for _, step in ipairs(own.dense) do
    write_dense(step, add "Dense")
  end
  if own.normalize then add "Normalize" end
  json.write("save", draft .. LIST, steps)
  json.write(
    "save",
    draft .. TEXTS,
    { max_seq_length = own.max_length, do_lower_case = own.lowercase }
  )
  json.write("save", draft .. PROMPTS, { prompts = own.prompts, default_prompt_name = own.prompt })
  return {}
end

return pooling
