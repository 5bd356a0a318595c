-- Calls a model a token at a time, keeping the keys and values of each attention call in it. The
-- prompts of a batch are lined up at their ends, so that every row writes to the same place.
-- B is the batch, G the heads of keys, S the capacity and D the width of a head.
local check = require "neap.base.check"
local context = require "neap.base.context"
local core = require "neap.core"
local fused = require "neap.ops.fused_attention"
local mix = require "neap.nn.mix"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local rotary = require "neap.nn.rotary"

---@class neap.Slot
---@field layout string
---@field keys Tensor [B, G, S, D]
---@field values Tensor
---@field can_append boolean whether the device has a kernel for `append`

---@class neap.Cache
---@field model any a module, or a function from ids to logits
---@field rows integer
---@field capacity integer
---@field slots neap.Slot[] in the order of the calls, so that a layer may run twice
---@field angles table<string, Tensor> [S, D] by `rotary.key`
---@field is_long table<string, boolean> whether those are for a sequence past `rotary.switch`
---@field longest integer of the prompts
---@field length Tensor [1]: how many places the next step attends to
---@field tickets Tensor see `attention_append` in src/ops/attention.c
---@field gaps Tensor? [B, 1]: the unused places before each row, if the prompts differ in length
---@field mask Tensor? [B, 1, 1, S]: false at those places
local Cache = {}
Cache.__index = Cache

local TICKETS = 1024 -- see src/ops/attention.h

---@param device string
---@return Tensor
function Cache.new_tickets(device)
  return core.pin(neap.zeros({ TICKETS }, { dtype = "int32", device = device }))
end

---@param model Module|fun(ids: Tensor): Tensor
---@param batch neap.Batch
---@return neap.Cache
function Cache.new(model, batch)
  local rows, capacity, whole =
    batch.rows, batch.capacity, { dtype = "int64", device = batch.device }
  local self = { model = model, rows = rows, capacity = capacity, slots = {}, angles = {} }
  self.longest, self.is_long, self.tickets = 0, {}, Cache.new_tickets(batch.device)
  self.length = core.pin(neap.zeros({ 1 }, whole))
  if batch.is_ragged then
    self.gaps = core.pin(neap.zeros({ rows, 1 }, whole))
    self.mask = core.pin(neap.zeros({ rows, 1, 1, capacity }, whole):to "bool")
  end
  return setmetatable(self, Cache)
end

---@return integer elements of all the keys and values
function Cache:size()
  local elements = 0
  for _, slot in ipairs(self.slots) do
    elements = elements + 2 * slot.keys:numel()
  end
  return elements
end

---Lets go of the keys and values now, so that the next cache can have their memory.
function Cache:free()
  for _, slot in ipairs(self.slots) do
    core.free(slot.keys)
    core.free(slot.values)
  end
end

---The slot for an attention call, made anew unless it suits these values.
---@param index integer
---@param v Tensor [rows, G, T, D]
---@return neap.Slot
function Cache:slot_for(index, v)
  local _, autocast = core.modes()
  local shape = { self.rows, v:size(2), self.capacity, v:size(4) }
  local placed = { dtype = v.dtype ~= "float64" and autocast or v.dtype, device = v.device }
  local layout = check.shape_text(shape) .. placed.dtype .. placed.device
  if not self.slots[index] or self.slots[index].layout ~= layout then
    local keys, values = core.pin(neap.zeros(shape, placed)), core.pin(neap.zeros(shape, placed))
    local can_append = fused.takes_step(keys, keys, values)
    self.slots[index] = { layout = layout, keys = keys, values = values, can_append = can_append }
  end
  return self.slots[index]
end

---@param layer Module
---@param q Tensor
---@return Tensor? angles [S, D]
function Cache:angles_for(layer, q)
  if not layer.rope_base then return nil end
  local key = rotary.key(layer) .. q.dtype
  local is_long = self.longest > (rotary.switch(layer) or math.huge)
  if self.is_long[key] ~= is_long then -- in place, as a recorded step reads them
    local angles = rotary.angles(layer, self.capacity, q, self.longest)
    self.angles[key] = self.angles[key] and self.angles[key]:copy_(angles) or core.pin(angles)
    self.is_long[key] = is_long
  end
  return self.angles[key]
end

---@param ids Tensor [B, T]
---@param positions Tensor? which broadcast to [B, T]
---@param attend neap.Attend
---@return Tensor logits [B, V] of the last token
function Cache:call(ids, positions, attend)
  local model = self.model
  local pass = { attended = 0, attend = attend, positions = positions }
  pass.last_of = module.bare_name(model) and model or nil -- a user's forward may need them all
  return context.run(pass, model, ids):select(2, -1)
end

---Reads prompts of one length.
---@param ids Tensor [rows, T]
---@param row integer the first that they fill
---@param gap integer how many places come before them
---@return Tensor logits [rows, V]
function Cache:fill(ids, row, gap)
  local count = ids:size(2)
  local part = { { row, row + #ids - 1 }, {}, { gap + 1, gap + count } }
  return self:call(ids, nil, function(layer, q, k, v)
    local slot, angles = self:slot_for(context.get().attended, v), self:angles_for(layer, q)
    angles = angles and angles:narrow(1, gap + 1, count)
    q, k = rotary.turn(q, angles), rotary.turn(k, angles)
    slot.keys[part], slot.values[part] = k, v
    return mix(layer, q, k, v, { causal = true, mask = context.get().bias })
  end)
end

---Forgets what it held, and reads a prompt for each row.
---@param prompts Tensor[] on the CPU
---@param longest integer
---@return Tensor logits [B, V]
function Cache:start(prompts, longest)
  self.longest = longest
  local device, logits = self.length:fill_(longest + 1).device, {}
  if not self.gaps then return self:fill(neap.stack(prompts):to(device), 1, 0) end
  for _, slot in ipairs(self.slots) do
    slot.values:zero_() -- a masked value still counts if it is NaN
  end
  for row, ids in ipairs(prompts) do
    self.gaps[row]:fill_(longest - #ids)
    logits[row] = self:fill(ids:to(device):unsqueeze(1), row, longest - #ids)
  end
  local places = neap.arange(1, self.capacity, { device = device })
  self.mask:copy_(places:gt(self.gaps):view(self.mask.shape))
  return neap.cat(logits)
end

---Stores a key and a value as each row's last, and attends to the row.
---@param layer Module
---@param slot neap.Slot
---@param heads Tensor[] the queries, keys and values, each [B, heads, 1, D]
---@param where { length: Tensor, mask: Tensor?, pages: Tensor? }
---@return Tensor
function Cache:append(layer, slot, heads, where)
  local kind, cap = slot.keys.dtype, layer.softcap or 0
  local q, k, v = heads[1]:to(kind), heads[2]:to(kind), heads[3]:to(kind)
  return core.ops.attention_append(
    q,
    slot.keys,
    slot.values,
    where.length,
    where.mask and where.mask:expand(#q, q:size(2), 1, self.capacity),
    where.pages,
    k,
    v,
    self.tickets,
    layer.scale or (1 / math.sqrt(q:size(4))),
    layer.window or 0,
    cap < math.huge and cap or 0
  )
end

---Reads one more token of each row. Whatever changes from one call to the next is in tensors. The
---length grows last, so that attention can fetch its keys while earlier kernels still run.
---@param ids Tensor [B, 1]
---@return Tensor logits [B, V]
function Cache:advance(ids)
  local place, rows_of = self.length, {}
  local logits = self:call(ids, self.gaps and place - self.gaps or place, function(layer, q, k, v)
    local slot, bias = self.slots[context.get().attended], context.get().bias
    local all = layer.rope_base and self.angles[rotary.key(layer) .. q.dtype]
    if not slot or layer.rope_base and not all then
      check.fail("generate", "the model's attention has changed since the prompt was read")
    end
    if all then rows_of[all] = rows_of[all] or core.pin(all:index_select(1, place)) end
    q, k = rotary.turn(q, rows_of[all]), rotary.turn(k, rows_of[all])
    if slot.can_append and not bias then
      return self:append(layer, slot, { q, k, v }, { length = place, mask = self.mask })
    end
    local keys, values = slot.keys, slot.values
    keys:index_copy_(3, place, k:to(keys.dtype))
    values:index_copy_(3, place, v:to(values.dtype))
    local length = (layer.window or not bias) and place or nil -- a bias has a fused kernel without
    return mix(layer, q:to(keys.dtype), keys, values, { length = length, mask = bias or self.mask })
  end)
  place:add_(1)
  return logits
end

return Cache
