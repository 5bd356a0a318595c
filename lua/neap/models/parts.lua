-- A model's parts as they are now, which a user may have replaced or changed since it was made.
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local module = require "neap.nn.module"
local rotary = require "neap.nn.rotary"
local settings = require "neap.base.settings"

local parts = {}

---@param part any
---@return Tensor? weight if the part is a plain embedding
function parts.weight_of(part) return module.bare_name(part) == "Embedding" and part.weight or nil end

---@param part any
---@return neap.Across? if it is an embedding or a head whose vocabulary is split across ranks
function parts.across(part)
  local across = module.stock_name(part) and part.across
  return across and across.log_probs and across or nil
end

---@param part any
---@param modules Module[]? it and those under it, if they are known
---@return boolean has_hooks on it, or on any module under it
function parts.has_hooks(part, modules)
  for _, each in ipairs(modules or module.is_module(part) and part:modules() or {}) do
    if module.has_hooks(each) then return true end
  end
  return false
end

---The matrix of a tied head: the embedding's, or that of the only one within a wrapper.
---@param model Module
---@return Tensor [V, C]
function parts.tied_weight(model)
  local tokens, found = model.tokens, {}
  if type(tokens) == "table" and check.is_weight(tokens.weight) then return tokens.weight end
  for _, part in ipairs(module.is_module(tokens) and tokens:modules() or {}) do
    found[#found + 1] = module.name(part) == "Embedding" and part.weight or nil
  end
  if #found ~= 1 then
    check.fail(module.name(model), "its tokens have no one weight to tie the head to; set its head")
  end
  return found[1]
end

---@param model Module
---@return number? cap on its logits
function parts.logit_cap(model)
  local cap = model.config.logit_softcap
  return cap and cap > 0 and cap < math.huge and cap or nil
end

---@param model Module
---@param logits Tensor of its head
---@param ... any the head's other results
---@return Tensor
---@return any ...
function parts.capped(model, logits, ...)
  local cap = parts.logit_cap(model)
  return cap and (logits / cap):tanh() * cap or logits, ...
end

---@param modules Module[]
---@return integer? length past which a sequence must be read again, with other rotary angles
function parts.rope_switch(modules)
  for _, part in ipairs(modules) do
    local switch = module.name(part) == "SelfAttention" and rotary.switch(part)
    if switch then return switch end
  end
end

---@param model Module
---@return integer? context the most positions
function parts.context(model)
  local learned = parts.weight_of(model.positions)
  return learned and #learned or model.config.context
end

---@param model Module
---@return string device that its ids go to
function parts.device(model) return (parts.weight_of(model.tokens) or model:parameters()[1]).device end

---@param model Module
---@param what string
---@param ids any
---@return Tensor
function parts.ids(model, what, ids)
  local name = module.name(model)
  if check.argument(name, what, "tensor", ids).ndim == 0 or ids:size(-1) == 0 then
    check.fail(name, "%s have shape %s; it must be [B, T]", what, check.shape_text(ids.shape))
  end
  return ids
end

---The argument of a call of a model of pictures, in the dtype of its first convolution.
---@param model Module
---@param first any that convolution
---@param pixels any
---@param ... nil
---@return Tensor [B, C, H, W]
function parts.pixels(model, first, pixels, ...)
  local name = module.name(model)
  if select(1, ...) ~= nil then check.fail(name, "argument 2 is one too many") end
  if check.argument(name, "the pixels", "tensor", pixels).ndim ~= 4 then
    local shape = check.shape_text(pixels.shape)
    check.fail(name, "the pixels have shape %s; it must be [B, C, H, W]", shape)
  elseif not dtype.is_float(pixels.dtype) then
    check.fail(
      name,
      "the pixels are %s; image.preprocessor gives the floats it needs",
      pixels.dtype
    )
  end
  return module.stock_name(first) == "Conv2d" and pixels:to(first.weight.dtype) or pixels
end

---Calls `fn(...)` with no dropout. The modules are as they were whenever `on_token` runs, so it may
---yield to a coroutine that trains them or generates too, and need never be resumed.
---@param modules Module[]
---@param fn function
---@param ... any
---@return any, any
function parts.evaluating(modules, fn, ...)
  local training = {}
  for i = 1, #modules do
    if modules[i].training then
      training[#training + 1], modules[i].training = modules[i], false
    end
  end
  local ok, first, second = pcall(fn, ...)
  for i = 1, #training do
    training[i].training = true
  end
  return check.conclude(ok, first, second)
end

---The options that layers copy into fields of their own: option -> class -> field.
local COPIED = {
  causal = { SelfAttention = "causal" },
  dropout = { SelfAttention = "dropout", Dropout = "p" },
  eps = { LayerNorm = "eps", RMSNorm = "eps", OffsetRMSNorm = "eps" },
  local_rope_base = { SelfAttention = "rope_base" },
  rope_base = { SelfAttention = "rope_base" },
  rope_scaling = { SelfAttention = "rope_scaling" },
  scale = { SelfAttention = "scale" },
  softcap = { SelfAttention = "softcap" },
  window = { SelfAttention = "window" },
}

---Where a model has local and full layers, some options are for one kind.
---@param config table<string, any>
---@param option string
---@param part Module
---@return boolean
local function is_for(config, option, part)
  if option == "window" then return part.is_local ~= false end
  if option == "local_rope_base" then return part.is_local == true end
  return not (option:find "^rope" and config.local_rope_base and part.is_local)
end

---The options that a model follows after it is made.
local FOLLOWED = { context = true, generation = true, recompute = true, stop = true }
for option in pairs(COPIED) do
  FOLLOWED[option] = true
end

---@type Settings
local KNOWN = { title = "config", names = FOLLOWED, absent = "" }

---The other keys that each model's `config` has been allowed to have.
---@type table<Module, table<any, boolean>>
local allowed_in = setmetatable({}, { __mode = "k" })

---Raises if a model's `config` has gained a slip for one of those.
---@param model Module
local function check_keys(model)
  local allowed = allowed_in[model] or {}
  for key, value in pairs(model.config) do
    if not allowed[key] then
      settings.check(KNOWN, model.config, key, value)
      allowed[key], allowed_in[model] = true, allowed
    end
  end
end

---The copied options, as each model's layers last had them.
---@type table<Module, table<string, any>>
local copied_to = setmetatable({}, { __mode = "k" })

---Hands to the layers what has changed in the model's `config` since the last call.
---@param model Module
function parts.follow_config(model)
  check_keys(model)
  local before, now = copied_to[model], model.config
  copied_to[model] = before or {}
  for option, field_of in pairs(COPIED) do
    if before and before[option] ~= now[option] then
      for _, part in ipairs(model:modules()) do
        local field = field_of[module.name(part)]
        if field and is_for(now, option, part) then part[field] = now[option] end
      end
    end
    copied_to[model][option] = now[option]
  end
end

return parts
