-- What gives an encoder-decoder's `generate` its logits. The encoder runs once. A decoder of the
-- library's layers has two caches, of its own keys and of the encoder's, and a compiled step, which
-- the model keeps for its next call. Any other reads all its tokens at each step.
local Cache = require "neap.models.cache"
local compiling = require "neap.compile"
local context = require "neap.base.context"
local core = require "neap.core"
local mix = require "neap.nn.mix"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local probe = require "neap.models.probe"
local seq2seq = require "neap.models.seq2seq"
local transformer = require "neap.models.transformer"

local ROUNDING = 128 -- of both capacities, so that calls of about the same lengths share a step
local MOST_KEPT = 2 ^ 26 -- elements of the caches

local SUITS_CACHE = {
  Stack = true,
  CrossBlock = true,
  CrossAttention = true,
  RelativeBias = true,
  FeedForward = true,
}

---@class neap.Caches
---@field key string what they were made for
---@field own neap.Cache
---@field cross neap.Cache
---@field states Tensor? the encoder's, until their keys and values are in `cross`
---@field step neap.Step

---@class neap.Decoding
---@field model Module
---@field modules Module[] the model and all under it
---@field input Tensor
---@field mask Tensor? [B, S]
---@field states Tensor? [B, S, C], unless the model's forward is a user's
---@field can_cache boolean
---@field caches neap.Caches?
local Decoding = {}
Decoding.__index = Decoding

---@param model Module
---@return boolean whether only causal attention looks from one token of the decoder's to another
local function suits_cache(model)
  if model.decode ~= seq2seq.decode or module.bare_name(model.decoder) ~= "Stack" then
    return false
  end
  local roots = { model.tokens, model.decoder, unpack(model.decoder.blocks) }
  roots[#roots + 1] = model.positions
  roots[#roots + 1] = model.head
  for _, root in ipairs(roots) do
    for _, part in ipairs(module.is_module(root) and root:modules() or { root }) do
      if not probe.is_known(part, SUITS_CACHE) then return false end
    end
  end
  return true
end

---Runs the encoder.
---@param model Module
---@param input Tensor a batch
---@param mask Tensor?
---@param may_cache boolean
---@return neap.Decoding
function Decoding.new(model, input, mask, may_cache)
  local self = { model = model, modules = model:modules(), input = input, mask = mask }
  if module.bare_name(model) then
    self.states = parts.evaluating(self.modules, model.encode, model, input, { mask = mask })
  end
  self.can_cache = may_cache and self.states ~= nil and suits_cache(model)
  return setmetatable(self, Decoding)
end

---The decoder and the head, in a call by `caches.own`.
---@param model Module
---@param caches neap.Caches
---@param ids Tensor [B, T]
---@return Tensor logits [B, 1, V]
local function decode_cached(model, caches, ids)
  local current, cross, count = context.get(), caches.cross, 0 ---@type neap.StackPass, neap.Cache
  current.keys = current.positions and caches.own.capacity
  function current.recall(layer, q)
    count = count + 1
    if caches.states then
      local k, v = layer:project(caches.states)
      local slot, used = cross:slot_for(count, v), { {}, {}, { 1, v:size(3) } }
      slot.keys[used], slot.values[used] = k, v
    end
    local slot, length = cross.slots[count], current.positions and cross.length or cross.longest
    q = q:to(slot.keys.dtype)
    return mix(layer, q, slot.keys, slot.values, { length = length, mask = cross.mask })
  end
  local x = model.decoder(seq2seq.embed(model, ids, current.positions), nil, false)
  return seq2seq.head(model, x:narrow(2, -1, 1))
end

---@param length integer
---@return integer
local function rounded(length) return math.ceil(length / ROUNDING) * ROUNDING end

---The model's caches if they suit, or else new ones. Nobody else has them until `close`.
---@param length integer the most tokens in a row
---@return neap.Caches
function Decoding:take(length)
  local model, rows, device = self.model, #self.states, self.states.device
  local own = { rows = rows, capacity = rounded(length), is_ragged = false, device = device }
  local cross = { rows = rows, capacity = rounded(self.states:size(2)), device = device }
  cross.is_ragged = self.mask ~= nil
  local autocast = tostring((select(2, core.modes())))
  local key = ("%s %d %d %d %s %s"):format(
    autocast,
    rows,
    own.capacity,
    cross.capacity,
    cross.is_ragged,
    device
  )
  local last = rawget(model, transformer.DECODER)
  rawset(model, transformer.DECODER, nil)
  if last and last.key == key then return last end
  if last then
    last.own:free()
    last.cross:free()
  end
  local caches = { key = key, cross = Cache.new(model, cross) }
  local cache = Cache.new(function(ids) return decode_cached(model, caches, ids) end, own)
  caches.own, caches.step = cache, compiling.compile(function(ids) return cache:advance(ids) end)
  return caches
end

---@param prefixes Tensor[]
---@param length integer
---@return Tensor logits
---@return neap.Step
function Decoding:start_cached(prefixes, length)
  if not self.caches then
    self.caches = self:take(length)
    local cross, count = self.caches.cross, self.states:size(2)
    self.caches.states, cross.longest = self.states, count
    cross.length:fill_(count)
    for _, slot in ipairs(self.model.decoder.relative and self.caches.own.slots or {}) do
      slot.keys:zero_() -- what only a bias hides still counts if it is NaN
      slot.values:zero_()
    end
    if self.mask then cross.mask:narrow(4, 1, count):copy_(self.mask:reshape(-1, 1, 1, count)) end
  end
  local logits = self.caches.own:start(prefixes, #prefixes[1])
  self.caches.states = nil
  return logits, self.caches.step
end

---@param prefixes Tensor[]
---@return Tensor logits
---@return neap.Step
function Decoding:start_plain(prefixes)
  local model, ids = self.model, core.pin(neap.stack(prefixes):to(self.input.device))
  local options = self.mask and { mask = self.mask }
  local function forward(all)
    if self.states then return model:decode(self.states, all, options) end
    return model(self.input, all, options)
  end
  local function step(last)
    ids = core.pin(neap.cat({ ids, last }, 2))
    return probe.last_logits(forward, ids)
  end
  return probe.last_logits(forward, ids),
    function(last) return core.keep(core.mark(), step(last)) end
end

---Forgets any tokens so far, and reads the first of each row.
---@param prefixes Tensor[] of one length, on the CPU
---@param count integer how many tokens may follow, which a model with a `context` need not foretell
---@return Tensor logits [B, V]
---@return neap.Step
function Decoding:start(prefixes, count)
  local start = self.can_cache and self.start_cached or self.start_plain
  local length = parts.context(self.model) or #prefixes[1] + count
  local logits, step =
    core.keep(core.mark(), parts.evaluating(self.modules, start, self, prefixes, length))
  return logits, function(ids) return (parts.evaluating(self.modules, step, ids)) end
end

function Decoding:close()
  local caches = self.caches
  if caches and caches.own:size() + caches.cross:size() <= MOST_KEPT then
    rawset(self.model, transformer.DECODER, caches)
  end
end

return Decoding
