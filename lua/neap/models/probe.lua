-- Whether a cache gives what a model's forward would. It does if only causal attention layers look
-- from one token to another. The library's layers keep to that; a user's code is tried out.
local check = require "neap.base.check"
local compiling = require "neap.compile"
local context = require "neap.base.context"
local core = require "neap.core"
local generator = require "neap.base.generator"
local mix = require "neap.nn.mix"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local rotary = require "neap.nn.rotary"

local probe = {}

-- Tokens in a trial. Code round a whole model, block or attention is the likelier to count them.
local SHORT, LONG = 16, 256

local IS_PER_TOKEN = {}
for name in
  ([[
    Linear LoRA Embedding LayerNorm RMSNorm OffsetRMSNorm Dropout Identity MLP GatedMLP GeGLU MoE
    Block
  ]]):gmatch "%S+"
do
  IS_PER_TOKEN[name] = true
end

---@param owner table
---@return boolean
local function holds_code(owner)
  for _, value in pairs(owner) do
    local meta = type(value) == "table" and not module.is_module(value) and getmetatable(value)
    if type(value) == "function" or meta and meta.__call then return true end
  end
  return false
end

---Whether a module is one that suits a cache, leaving aside the modules under it.
---@param part any
---@param others table<string, boolean>? more classes that do
---@return boolean
function probe.is_known(part, others)
  local name = module.bare_name(part)
  local suits = IS_PER_TOKEN[name] or others and others[name]
  return (suits or name == "SelfAttention" and part.causal) and not holds_code(part)
end

---@param model Module
---@param modules Module[] the model and all under it
---@return integer? tokens that a trial needs, or nil if the model needs none
function probe.length(model, modules)
  if not module.bare_name(model) then return LONG end
  for _, block in ipairs(model.blocks) do
    local attention = module.bare_name(block) == "Block" and block.attention
    if module.bare_name(attention) ~= "SelfAttention" then return LONG end
  end
  for i = 2, #modules do
    if not probe.is_known(modules[i]) then return SHORT end
  end
  return holds_code(model) and SHORT or nil
end

---The tokens of a trial: a prompt's, then others, so that it has variety however short that is.
---@param model Module
---@param prompt Tensor on the CPU
---@param length integer the most
---@return Tensor ids on the model's device
function probe.ids(model, prompt, length)
  length = math.min(length, parts.context(model) or length)
  local others = neap.arange(0, length - 1) % model.config.vocab + 1
  return neap.cat({ prompt, others }):narrow(1, 1, length):to(parts.device(model)):clone()
end

---What stands in for the cache when a model cannot have one: its forward on all the tokens.
---@param model Module|fun(ids: Tensor): Tensor
---@param ids Tensor [B, T]
---@return Tensor logits [B, V] of the last
function probe.last_logits(model, ids)
  local all = check.argument("generate", "the result of forward", "tensor", model(ids))
  if all.ndim ~= 3 or #all ~= #ids then
    local shape = check.shape_text(all.shape)
    check.fail("generate", "forward gave %s; it must give [%d, T, V]", shape, #ids)
  end
  return all:select(2, -1):clone()
end

---Attention among tokens that each came in a row of their own.
---@type neap.Attend
local function attend_across_rows(layer, q, k, v)
  if q:size(3) ~= 1 or #q ~= #context.get().positions then
    check.fail("generate", "the model adds or removes tokens")
  end
  q, k = rotary.apply(layer, q:transpose(1, 3), k:transpose(1, 3))
  return mix(layer, q, k, v:transpose(1, 3), { causal = true }):transpose(1, 3)
end

---Compares a sequence's logits with those of a call in which, as in a step, a row has one token.
---@param model Module
---@param ids Tensor [T]
---@return Tensor do_agree
local function compare(model, ids)
  local positions = neap.arange(1, #ids, { device = ids.device }):unsqueeze(2)
  local pass = { attended = 0, attend = attend_across_rows, positions = positions }
  local whole = model(ids:unsqueeze(1)):view(#ids, -1)
  local apart = context.run(pass, model, ids:unsqueeze(2)):view(whole.shape)
  local _, autocast = core.modes()
  local is_half = autocast or whole.dtype:find "16$"
  -- A ban may be a large number or an infinity, so each logit is held to its own size as well.
  local sizes = whole:abs():to "float32"
  local usual = sizes:lt(1e3):where(sizes, 0):max()
  local is_near = (whole - apart):abs():le((sizes + usual) * (is_half and 2 ^ -5 or 2e-5))
  return whole:eq(apart):logical_or(is_near:logical_and(sizes:lt(math.huge))):all()
end

---Makes the trial. It is compiled as the step is, so code that cannot be compiled fails it too.
---@param model Module
---@return fun(ids: Tensor): boolean
function probe.new(model)
  local compared = compiling.compile(function(ids) return compare(model, ids) end)
  return function(ids)
    local random = generator.save()
    local ok, do_agree = pcall(function() return compared(ids):item() end)
    generator.restore(random)
    return ok and do_agree
  end
end

return probe
