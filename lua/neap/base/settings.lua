-- Tells a slip for one of an object's settings from a field of the user's own.
local check = require "neap.base.check"

local settings = {}

---Each setting's names in PyTorch, Keras, Flax, Optax, Transformers and Torch7, as `bare` gives them.
local OTHER_NAMES = {
  lr = "learningrate learnrate rate stepsize alpha eta",
  lr_scale = "lrmul lrmult lrmultiplier lrfactor learningratescale learningratemultiplier",
  weight_decay = "wd decay l2 weightdecayrate",
  betas = "beta beta1 beta2 b1 b2 adambeta1 adambeta2 momentum",
  eps = "epsilon adamepsilon normeps layernormeps layernormepsilon rmsnormeps varianceepsilon",
  alpha = "rho decay",
  momentum = "beta betas beta1 mom",
  nesterov = "usenesterov",
  dampening = "damping",
  centered = "centred",
  ns_coefficients = "nscoeffs",
  groups = "paramgroups featuregroupcount",
  params = "parameters",
  p = "rate prob probability dropout dropoutp dropoutrate dropoutprob droprate dropprob keepprob",
  dropout = "p dropoutp dropoutrate dropoutprob attentiondropout attndropout attnpdrop",
  training = "train istraining deterministic",
  weight = "weights kernel gamma embeddings",
  bias = "biases usebias",
  running_mean = "movingmean",
  running_var = "movingvariance runningvariance",
  stride = "strides",
  padding = "pad",
  dilation = "dilationrate kerneldilation",
  size = "kernelsize poolsize windowshape",
  heads = "numheads nhead nheads numattentionheads",
  kv_heads = "numkvheads nkvheads numkeyvalueheads",
  causal = "iscausal usecausalmask",
  rope_base = "ropetheta rotarybase",
  rope_scaling = "ropeparameters",
  context = "maxpositionembeddings npositions",
  stop = "eostokenid stoptokens stopids",
  generation = "generationconfig",
  recompute = "gradientcheckpointing",
  config = "stop eostokenid ropebase ropetheta ropescaling recompute generationconfig",
  tokens = "embedtokens wte",
  head = "lmhead",
  num_layers = "nlayers",
  batch_first = "timemajor",
}

---@param name string
---@return string
local function bare(name) return (name:lower():gsub("_", "")) end

---Whether `key` is `name` with two neighbours swapped or, in a long name, with one letter after the
---first added, dropped or changed. A digit marks a name as chosen: `weight2`.
---@param key string
---@param name string
---@return boolean
local function is_misspelling(key, name)
  local at = 1
  while at <= #name and key:byte(at) == name:byte(at) do
    at = at + 1
  end
  local got, wanted = key:sub(at), name:sub(at)
  if got == wanted:sub(1, 2):reverse() .. wanted:sub(3) then return true end
  return #name >= 5
    and at > 1
    and not key:find "%d"
    and (got:sub(2) == wanted or got == wanted:sub(2) or got:sub(2) == wanted:sub(2))
end

---@param words string?
---@param word string
---@return boolean
local function holds(words, word)
  return (" " .. (words or "") .. " "):find(" " .. word .. " ", 1, true) ~= nil
end

---@class Settings
---@field title string of their owner, for a message
---@field names table<string, any> those that can be assigned
---@field absent string the options that cannot, of neap or other engines, apart by spaces

---Raises if an assignment to `owner[key]` looks meant to change a setting, and would not.
---@param known Settings
---@param owner table
---@param key any
---@param value any
function settings.check(known, owner, key, value)
  if type(key) ~= "string" or value == nil or known.names[key] or key:find "^_" then return end
  local word = bare(key)
  for _, name in ipairs(check.sorted_keys(known.names)) do
    local is_alike = owner[name] == nil or type(owner[name]) == type(value)
    if
      word == bare(name)
      or holds(OTHER_NAMES[name], word)
      or (is_alike and is_misspelling(key, name))
    then
      check.fail(known.title, "assigning '%s' would have no effect; the field is '%s'", key, name)
    end
  end
  if holds(bare(known.absent), word) then
    local format = "assigning '%s' would have no effect; its fields are %s"
    check.fail(known.title, format, key, check.key_list(known.names))
  end
end

return settings
