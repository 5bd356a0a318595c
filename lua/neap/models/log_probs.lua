-- `model:log_probs`, which goes without the logits wherever no user's code could tell.
local check = require "neap.base.check"
local core = require "neap.core"
local fields = require "neap.base.fields"
local log_probs = require "neap.ops.log_probs"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"

---@param model Module
---@param x Tensor [B, T, C]
---@param targets Tensor [B, T]
---@return Tensor
local function from_hidden(model, x, targets)
  local head = model.head
  local function capped(rows)
    return (parts.capped(model, head and head(rows) or neap.linear(rows, parts.tied_weight(model))))
  end
  local is_linear = module.bare_name(head) == "Linear"
  local across = (is_linear or not head) and parts.across(head or model.tokens)
  if across then
    local own = across.own_logits(x, (head or model.tokens).weight, head and head.bias)
    return across.log_probs((parts.capped(model, own)), targets)
  end
  local is_per_token = module.is_module(head) and head.per_token == true
  if
    parts.logit_cap(model) and (is_linear or not head)
    or is_per_token and not parts.has_hooks(head)
  then
    return log_probs.of_head(capped, model.config.vocab, x, targets)
  end
  if not head then return log_probs.of_linear(x, parts.tied_weight(model), nil, targets) end
  if is_linear then return log_probs.of_linear(x, head.weight, head.bias, targets) end
  return log_probs.of_logits(capped(x), targets)
end

---@param model Module
---@param run fun(model: Module, finish: neap.Finish, ids: Tensor, ...): Tensor its own forward
---@param ids Tensor
---@param targets Tensor
---@param ... any the model's options
---@return Tensor
local function find(model, run, ids, targets, ...)
  targets = targets:to(ids.device)
  if not module.bare_name(model) then return log_probs.of_logits(model(ids, ...), targets) end
  fields.note(model)
  return run(model, function(_, x) return from_hidden(model, x, targets) end, ids, ...)
end

---@param model Module
---@param run function
---@param ids Tensor [B, T]
---@param targets Tensor [B, T]
---@param options table|Tensor?
---@param ... nil
---@return Tensor [B, T]
return function(model, run, ids, targets, options, ...)
  if not module.is_module(model) then
    check.fail("log_probs", "call it with a colon, as in model:log_probs(ids, targets)")
  elseif select(1, ...) ~= nil then
    check.fail("log_probs", "argument 4 is one too many")
  end
  local wanted = check.shape_text(check.argument("log_probs", "ids", "tensor", ids).shape)
  local shape = check.shape_text(check.argument("log_probs", "targets", "tensor", targets).shape)
  if shape ~= wanted then
    check.fail("log_probs", "the targets have shape %s, and the ids have %s", shape, wanted)
  end
  return core.keep(core.mark(), find(model, run, ids, targets, options))
end
