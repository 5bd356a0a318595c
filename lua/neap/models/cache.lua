-- Runs a model a token at a time, keeping each layer's keys and values. The prompts of a batch are
-- lined up at their ends, so that every row writes to the same place.
-- B is the batch, G the heads of keys, S the capacity and D the width of a head.
local core = require "neap.core"
local neap = require "neap.ops"
local rotary = require "neap.models.rotary"
local transformer = require "neap.models.transformer"

---@class neap.Cache
---@field model Module
---@field keys table<Module, Tensor> [B, G, S, D] for each attention layer
---@field values table<Module, Tensor>
---@field elements integer of them all
---@field length Tensor [1]: how many places are in use
---@field angles Tensor? [S, D]
---@field gaps Tensor? [B, 1]: the unused places before each row, if the prompts differ in length
---@field mask Tensor? [B, 1, 1, S]: false at those places
local Cache = {}
Cache.__index = Cache

---@param model Module
---@param rows integer
---@param capacity integer
---@param is_ragged boolean whether the prompts will differ in length
---@return neap.Cache
function Cache.new(model, rows, capacity, is_ragged)
  local weight, _, autocast = model.tokens.weight, core.modes()
  local whole = { dtype = "int64", device = weight.device }
  local placed = { dtype = weight.dtype ~= "float64" and autocast or weight.dtype }
  placed.device = weight.device
  local self = { model = model, keys = {}, values = {}, elements = 0 }
  for _, block in ipairs(model.blocks) do
    local layer = block.attention
    local shape = { rows, layer.kv_heads, capacity, layer.head_dim }
    self.keys[layer], self.values[layer] = neap.zeros(shape, placed), neap.zeros(shape, placed)
    self.elements = self.elements + 2 * self.keys[layer]:numel()
  end
  self.length = neap.zeros({ 1 }, whole)
  self.angles = model.config.rope_base and rotary.angles(model, capacity, weight)
  if is_ragged then
    self.gaps = neap.zeros({ rows, 1 }, whole)
    self.mask = neap.zeros({ rows, 1, 1, capacity }, { dtype = "bool", device = weight.device })
  end
  return setmetatable(self, Cache)
end

---@param model Module
---@param ids Tensor [B, T]
---@param positions Tensor which broadcast to [B, T]
---@param attend neap.Attend
---@return Tensor logits [B, V] of the last token
local function last_logits(model, ids, positions, attend)
  local x = model.tokens(ids)
  if model.positions then x = x + model.positions(positions) end
  for _, block in ipairs(model.blocks) do
    x = block(x, attend)
  end
  return transformer.logits(model, x:select(2, -1))
end

---Reads prompts of one length.
---@param ids Tensor [rows, T]
---@param row integer the first that they fill
---@param gap integer how many places come before them
---@return Tensor logits [rows, V]
function Cache:fill(ids, row, gap)
  local count = ids:size(2)
  local part = { { row, row + #ids - 1 }, {}, { gap + 1, gap + count } }
  local angles = self.angles and self.angles:narrow(1, gap + 1, count)
  local positions = neap.arange(1, count, { device = ids.device })
  return last_logits(self.model, ids, positions, function(layer, q, k, v)
    q, k = rotary.turn(q, angles), rotary.turn(k, angles)
    self.keys[layer][part], self.values[layer][part] = k, v
    return neap.attention(q, k, v, { causal = true })
  end)
end

---Forgets what it held, and reads a prompt for each row.
---@param prompts Tensor[] on the CPU
---@param longest integer
---@return Tensor logits [B, V]
function Cache:start(prompts, longest)
  local device, logits = self.length:fill_(longest).device, {}
  if not self.gaps then return self:fill(neap.stack(prompts):to(device), 1, 0) end
  for _, values in pairs(self.values) do
    values:zero_() -- a masked value still counts if it is NaN
  end
  for row, ids in ipairs(prompts) do
    self.gaps[row]:fill_(longest - #ids)
    logits[row] = self:fill(ids:to(device):unsqueeze(1), row, longest - #ids)
  end
  local places = neap.arange(1, self.mask:size(-1), { device = device })
  self.mask:copy_(places:gt(self.gaps):view(self.mask.shape))
  return neap.cat(logits)
end

---Reads one more token of each row. Whatever changes from one call to the next is in tensors.
---@param ids Tensor [B, 1]
---@return Tensor logits [B, V]
function Cache:advance(ids)
  local place = self.length:add_(1)
  local angles = self.angles and self.angles:index_select(1, place)
  local positions = self.gaps and self.model.positions and place - self.gaps or place
  return last_logits(self.model, ids, positions, function(layer, q, k, v)
    local keys, values = self.keys[layer], self.values[layer]
    keys:index_copy_(3, place, rotary.turn(k, angles):to(keys.dtype))
    values:index_copy_(3, place, v:to(values.dtype))
    q = rotary.turn(q, angles):to(keys.dtype)
    return neap.attention(q, keys, values, { length = place, mask = self.mask })
  end)
end

return Cache
