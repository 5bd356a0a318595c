-- Batching rules for reading and writing at ids.
local Batch = require "neap.transforms.batch"
local core = require "neap.core"

local ops = core.ops

---@type table<string, BatchRule>
local rules = {}

---A vector that every example shares still serves every line. Otherwise each element gets its own id.
---@param b BatchedCall
---@param ids Tensor
---@param shape integer[] of what they pick
---@param dim integer
---@return Tensor
local function ids_for(b, ids, shape, dim)
  if ids.ndim ~= 1 then return b:all(ids) end
  if not b:has(ids) then return ids end
  local line = {}
  for d, size in ipairs(shape) do
    line[d] = d == dim and size or 1
  end
  return ops.expand(ops.view(b:all(ids), b:shape(line)), b:shape(shape))
end

function rules.gather(b, ids, x, dim)
  local shape = b.results[1].shape
  if ids.ndim ~= 1 or b:has(x) then
    return ops.gather(ids_for(b, ids, shape, dim), b:all(x), dim + 1)
  end
  local picked, parted = ops.gather(b:joined(ids), x, dim), { unpack(shape) }
  table.insert(parted, dim, b.size)
  return Batch.moved(ops.view(picked, parted), dim, 1)
end

for name in ("gather_backward bincount"):gmatch "%S+" do
  rules[name] = function(b, ids, source, dim, size)
    return ops[name](ids_for(b, ids, source.shape, dim), b:all(source), dim + 1, size)
  end
end

for name in ("scatter scatter_add scatter_mul scatter_max"):gmatch "%S+" do
  rules[name] = function(b, ids, source, x, dim)
    return ops[name](ids_for(b, ids, source.shape, dim), b:all(source), b:all(x), dim + 1)
  end
  rules[name .. "_"] = function(b, ids, source, x, dim)
    local into = b:destination(x)
    ids, source = ids_for(b, ids, source.shape, dim), b:all(source)
    if core.is_contiguous(into) then return ops[b.name](ids, source, into, dim + 1) end
    core.in_place.copy(into, ops[name](ids, source, into, dim + 1))
  end
end

---The rows that each example's ids name, once the examples' tables are joined. The gather checks them,
---so that none strays into a neighbour's.
---@param b BatchedCall
---@param ids Tensor
---@param rows integer of one table
---@return Tensor
local function joined_ids(b, ids, rows)
  local places = ops.ramp(1, 1, "int64", ids.device, b.size, rows)
  return ops.gather(ops.reshape(b:all(ids), b.size, ids:numel()), places, 2)
end

function rules.embedding(b, ids, weight)
  if not b:has(weight) then return ops.embedding(b:all(ids), weight) end
  return ops.embedding(joined_ids(b, ids, #weight), b:joined(weight))
end

function rules.embedding_backward(b, ids, upstream, rows)
  upstream = ops.reshape(b:all(upstream), b.size, ids:numel(), upstream:size(-1))
  return ops.embedding_backward(joined_ids(b, ids, rows), upstream, b.size * rows)
end

function rules.searchsorted(b, sorted, values, right)
  if sorted.ndim == 1 and not b:has(sorted) then
    return ops.searchsorted(sorted, b:all(values), right)
  end
  if sorted.ndim == 1 then values = values:flatten() end
  return ops.searchsorted(b:all(sorted), b:all(values), right)
end

return rules
