-- Deals an optimizer's parameters to the ranks, each of which keeps the state, and perhaps the
-- gradient, of its own rows alone.
local job = require "neap.distributed.job"
local neap = require "neap.ops"

local shards = {}

---The rows of one parameter. Rank r has those after `[r - 1]`, up to `[r]`.
---@class neap.ShardRows
---@field [integer] integer
local Rows = {}
Rows.__index = Rows

---@param x Tensor of the parameter's shape
---@param rank integer
---@return Tensor view of rows, which may be none
function Rows:of(x, rank)
  local all, count = x:detach(), self[rank] - self[rank - 1]
  local first = count > 0 and self[rank - 1] + 1 or 1
  return (all.ndim == 0 and all:view(1) or all):narrow(1, first, count)
end

---@return string the same for layouts that give each rank the same elements
function Rows:key() return "rows " .. table.concat(self, " ") end

---@param whole Tensor
---@return Tensor part a copy of this rank's rows
function Rows:take(whole) return self:of(whole, job.rank):clone() end

---The opposite, on ranks that have agreed.
---@param part Tensor
---@param shape integer[]
---@return Tensor whole
function Rows:join(part, shape)
  local whole = neap.zeros(shape, { dtype = part.dtype, device = part.device })
  self:of(whole, job.rank):copy_(part)
  shards.send("broadcast", { self }, { whole })
  return whole
end

---Sends every rank's rows of some tensors from it, or their mean to it. These are an all-gather and
---a reduce-scatter whose shares may differ in size.
---@param op "broadcast"|"average_to"
---@param layouts neap.ShardRows[]
---@param tensors Tensor[] one for each
function shards.send(op, layouts, tensors)
  local pieces, roots = {}, {}
  for i, rows in ipairs(layouts) do
    for rank = 1, job.size do
      if rows[rank] > rows[rank - 1] then
        pieces[#pieces + 1], roots[#roots + 1] = rows:of(tensors[i], rank), rank - 1
      end
    end
  end
  job.run(op, pieces, roots)
end

---Lays the parameters end to end, and cuts that line into equal lengths.
---@param weights Tensor[]
---@param needs_whole boolean? cut only between parameters
---@return table<Tensor, neap.ShardRows>
function shards.deal(weights, needs_whole)
  local cuts, total, start = {}, 0, 0
  for _, weight in ipairs(weights) do
    total = total + (weight.requires_grad and weight:numel() or 0)
  end
  for _, weight in ipairs(weights) do
    local rows, count = weight.shape[1] or 1, weight:numel()
    local units = needs_whole and 1 or math.max(rows, 1)
    cuts[weight] = setmetatable({ [0] = 0, [job.size] = rows }, Rows)
    for rank = 1, job.size - 1 do
      local share = math.min(math.max(total * rank / job.size - start, 0) / math.max(count, 1), 1)
      cuts[weight][rank] = math.floor(share * units + 0.5) * rows / units
    end
    start = start + (weight.requires_grad and count or 0)
  end
  return cuts
end

return shards
