-- Reads from a model's layers the options that would make it as it is now, for saving.
local check = require "neap.base.check"
local json = require "neap.io.json"
local models = require "neap.models"
local module = require "neap.nn.module"
local parts = require "neap.models.parts"
local rotary = require "neap.nn.rotary"

local live = {}

---The fields that a layer's `forward` reads, other than its parts.
local SETTINGS = {
  "heads",
  "kv_heads",
  "head_dim",
  "causal",
  "rope_base",
  "rope_scaling",
  "rope_dim",
  "window",
  "softcap",
  "scale",
  "eps",
  "top_k",
  "normalize",
  "activation",
}

---The fields that may hold a part of a model or of a layer of one.
local PARTS = {}
for name in
  (
    "tokens positions norm head norm1 attention norm2 mlp dropout post_norm1 post_norm2 "
    .. "qkv q_norm k_norm out router up down weight bias"
  ):gmatch "%S+"
do
  PARTS[#PARTS + 1] = name
end

---@param path string
---@param format string
---@param ... any
local function refuse(path, format, ...)
  check.fail("save", "Transformers has no place for %s: %s", path, format:format(...))
end

---@param value any
---@return string
local function show(value)
  if check.is_weight(value) then return check.shape_text(value.shape) end
  if type(value) == "table" and not getmetatable(value) then return json.encode(value) end
  if type(value) == "number" then return json.encode(value) end
  if not module.is_module(value) then return value and check.describe(value) or "none" end
  return module.name(value) .. (module.stock_name(value) and "" or " with a forward of its own")
end

---The part at a path, with every layer on the way one of the library's.
---@param model Module
---@param path string
---@param class string of the last
---@return Module
local function find(model, path, class)
  local part = model
  for key, past in path:gmatch "([^.]+)()" do
    part = part[tonumber(key) or key]
    local name = key == "blocks" or module.stock_name(part)
    if not name or past > #path and name ~= class then
      refuse(path:sub(1, past - 1), "it is %s; merge or remove it first", show(part))
    end
  end
  return part
end

---@param model Module
---@param c table<string, any>
local function read_experts(model, c)
  c.dense_layers = {}
  for i, block in ipairs(model.blocks) do
    local path = ("blocks.%d.mlp"):format(i)
    if module.is_module(block) and module.stock_name(block.mlp) == "MoE" then
      c.experts, c.expert_hidden = unpack(block.mlp.down.shape)
      c.top_k, c.normalize = block.mlp.top_k, block.mlp.normalize
    else
      c.hidden = find(model, path .. ".down", "Linear").weight:size(2)
      table.insert(c.dense_layers, i)
    end
  end
end

---@param model Module
---@param c table<string, any>
local function read_gemma(model, c)
  local is_third = module.name(model) == "Gemma3"
  c.full_layers, c.window = {}, model.config.window
  if is_third then
    c.rope_base, c.local_rope_base = model.config.rope_base, model.config.local_rope_base
  end
  for i in ipairs(model.blocks) do
    local attention = find(model, ("blocks.%d.attention"):format(i), "SelfAttention")
    c.window, c.scale, c.softcap = attention.window or c.window, attention.scale, attention.softcap
    if not attention.window then
      table.insert(c.full_layers, i)
      c.rope_base = attention.rope_base
      c.rope_scaling = attention.rope_scaling and rotary.read_scaling(attention.rope_scaling)
    elseif is_third then
      c.local_rope_base = attention.rope_base
    end
  end
  c.logit_softcap = c.logit_softcap or 0
  if not is_third then c.softcap = c.softcap or 0 end
end

---@param model Module
---@return string class
---@return table options
local function options_of(model)
  local class = module.name(model)
  local is_gpt2, is_gemma, is_mixture = class == "GPT2", class:find "^Gemma", class == "Qwen3MoE"
  local norm = is_gpt2 and "LayerNorm" or is_gemma and "OffsetRMSNorm" or "RMSNorm"
  local vocab, width = unpack(find(model, "tokens", "Embedding").weight.shape)
  local attention = find(model, "blocks.1.attention", "SelfAttention")
  local c = {
    vocab = vocab,
    width = width,
    context = parts.context(model),
    layers = #model.blocks,
    heads = attention.heads,
    causal = attention.causal or false,
    hidden = is_mixture and (model.config.hidden or (3 * width))
      or find(model, "blocks.1.mlp.down", "Linear").weight:size(2),
    logit_softcap = parts.logit_cap(model),
    eps = find(model, "norm", norm).eps,
    tied = not model.head or find(model, "head", "Linear").weight == model.tokens.weight,
    dropout = attention.dropout,
  }
  if is_gpt2 then return "GPT2", c end
  c.kv_heads, c.head_dim = attention.kv_heads, attention.head_dim
  c.rope_base = attention.rope_base
  c.rope_scaling = attention.rope_scaling and rotary.read_scaling(attention.rope_scaling)
  if is_gemma then read_gemma(model, c) end
  if is_mixture then read_experts(model, c) end
  if is_gemma or is_mixture then return class, c end
  c.window = attention.window
  if class == "Phi3" then c.rope_dim = attention.rope_dim end
  if class == "Phi3" or class == "Mistral" then return class, c end
  local has_bias = find(model, "blocks.1.attention.qkv", "Linear").bias
  return attention.q_norm and "Qwen3" or has_bias and "Qwen2" or c.window and "Mistral" or "Llama",
    c
end

---Raises unless a part has the layers, settings and shapes of one that the options make.
---@param part Module
---@param made Module
---@param prefix string
local function compare(part, made, prefix)
  local function compare_field(name, own, wanted)
    if show(own) ~= show(wanted) then
      refuse(name, "it is %s, where the rest of the model needs %s", show(own), show(wanted))
    end
    if module.is_module(own) then compare(own, wanted, name .. ".") end
  end
  for _, key in ipairs(made.blocks and {} or SETTINGS) do
    local is_off = key == "softcap" and (part[key] or 0) == 0 and (made[key] or 0) == 0
    if not is_off then compare_field(prefix .. key, part[key], made[key]) end
  end
  for _, key in ipairs(PARTS) do
    local own = part[key]
    local is_harmless = key == "bias" and not own -- zeros are saved
      or key == "dropout" and (not module.is_module(made[key]) or show(own) == "Identity")
    if not is_harmless then compare_field(prefix .. key, own, made[key]) end
  end
  for i = 1, made.blocks and table.maxn(part.blocks) or 0 do
    compare_field("blocks." .. i, part.blocks[i], made.blocks[i])
  end
end

---@class neap.Live
---@field class string in neap.models
---@field options table with which that class makes the model
---@field skeleton Module made so, uninitialised, and with a head if the model has one

---Raises if no class and options make the model as it is.
---@param model Module
---@return neap.Live
function live.read(model)
  if not module.stock_name(model) then
    check.fail("save", "Transformers has no place for the model's own forward; remove it first")
  end
  parts.follow_config(model)
  local class, options = options_of(model)
  local made = { uninitialised = true }
  for key, value in pairs(options) do
    made[key] = value
  end
  made.tied = not model.head
  local ok, skeleton = pcall(models[class] --[[@as function]], made)
  if not ok then refuse("this model", "%s", check.cause(skeleton)) end
  compare(model, skeleton, "")
  return { class = class, options = options, skeleton = skeleton }
end

return live
