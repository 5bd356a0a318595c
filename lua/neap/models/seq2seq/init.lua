-- What the encoder-decoders share: their calls, and their settings for `generate`. A model has
-- `tokens`, an `encoder` and a `decoder`, and may have the decoder's `positions` and a `head`.
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local pass = require "neap.models.pass"
local transformer = require "neap.models.transformer"

local seq2seq = {}

local read_mask = check.options("encode", { mask = { "tensor" } })
local read_masks = check.options("decode", { mask = { "tensor" }, decoder_mask = { "tensor" } })

---@param model Module
---@param ids Tensor [B, T]
---@param ... any the options of a call
---@return Tensor? mask [B, 1, 1, T]
function seq2seq.mask_for(model, ids, ...)
  local mask = pass.fit(module.name(model), read_mask, ids, ...).mask
  return mask and mask:unsqueeze(-2):unsqueeze(-2)
end

---Calls the encoder or the decoder, out of reach of any call that is under way round the model.
---@param model Module
---@param stack any
---@param ... any
---@return Tensor
function seq2seq.through(model, stack, ...)
  mapping.check_config(model)
  return (context.run({ attended = 0, recompute = model.config.recompute }, stack, ...))
end

---@param model Module
---@param ids Tensor [B, T]
---@param positions Tensor? from 1 by default
---@return Tensor [B, T, C] for the decoder
function seq2seq.embed(model, ids, positions)
  local x, length, most = model.tokens(ids), ids:size(-1), parts.context(model)
  if not model.positions then return x end
  if length > most then
    check.fail(module.name(model), "%d tokens are more than its context of %d", length, most)
  end
  return x + model.positions(positions or neap.arange(1, length, { device = ids.device }))
end

---@param model Module
---@param x Tensor [B, T, C] from the decoder
---@return Tensor logits [B, T, V]
function seq2seq.head(model, x)
  -- Logits need more than float8's precision.
  if select(3, core.modes()) then return neap.autocast("bfloat16", seq2seq.head, model, x) end
  if model.config.scaled then x = x * x:size(-1) ^ -0.5 end
  return model.head and model.head(x) or neap.linear(x, parts.tied_weight(model))
end

---@param caller string
---@param model any
---@param surplus any
function seq2seq.check_receiver(caller, model, surplus)
  if not module.is_module(model) then
    check.fail(caller, "call it with a colon, as in model:%s(...)", caller)
  elseif not model.decoder then
    check.fail(caller, "the model has no decoder")
  elseif surplus ~= nil then
    check.fail(caller, "there is one argument too many")
  end
end

---@param model Module
---@param states Tensor [B, S, C]
---@param ids Tensor [B, T]
---@param given table?
---@param ... nil
---@return Tensor logits [B, T, V]
function seq2seq.decode(model, states, ids, given, ...)
  seq2seq.check_receiver("decode", model, ...)
  local name, options = module.name(model), read_masks(given)
  parts.ids(model, "the decoder's ids", ids)
  check.argument(name, "the states", "tensor", states)
  if states.ndim ~= ids.ndim + 1 or ids.ndim > 1 and #states ~= #ids then
    local format = "the decoder's ids have shape %s, and the encoder's states %s"
    check.fail(name, format, check.shape_text(ids.shape), check.shape_text(states.shape))
  end
  local mark, mask = core.mark(), seq2seq.mask_for(model, ids, options.decoder_mask)
  local states_mask = seq2seq.mask_for(model, states:select(-1, 1), options.mask)
  local x = seq2seq.embed(model, ids)
  x = seq2seq.through(model, model.decoder, x, mask, states, states_mask)
  return core.keep(mark, seq2seq.head(model, x))
end

---@param self Module
---@param input Tensor
---@param ... any the decoder's ids, if the model has one, and options
---@return Tensor
local function forward(self, input, ...)
  if not self.decoder then return self:encode(input, ...) end
  local ids, given = select(1, ...)
  if not check.is_tensor(ids) then
    local format = "the decoder's ids must be a tensor, not %s; model:encode needs none"
    check.fail(module.name(self), format, check.describe(ids))
  end
  return self:decode(self:encode(input, { mask = read_masks(given).mask }), ...)
end

---@return table
local function settings() return require "neap.models.seq2seq.settings" end

---The class of a family, which gains here what is the same in each.
---@param family table a neap.Mapping with no `forward`
---@param methods table<string, function> `encode`, `generate` and any others
---@return Module
function seq2seq.class(family, methods)
  family.forward, family.options = forward, family.options or {}
  family.options.stop, family.options.generation = { "wholes" }, { "table" }
  family.free = "start stop generation " .. family.free
  function family.depth(c) return c.layers + (c.decoder_layers or 0) end
  local read_more, write_more, write = family.read_more, family.write_more, family.write
  function family.read_more(...)
    settings().read(...)
    if read_more then read_more(...) end
  end
  function family.write_more(...)
    settings().write(...)
    return write_more and write_more(...)
  end
  function family.write(c, published)
    settings().write_config(c, published)
    if write then write(c, published) end
  end
  local class = mapping.class(family)
  methods.decode = seq2seq.decode
  for name, method in pairs(methods) do
    class[name] = method
    core.name_function(method, name)
  end
  transformer.drop_decoder_on_move(class)
  return class
end

return seq2seq
