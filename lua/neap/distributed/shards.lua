-- Deals an optimizer's parameters to the ranks, each of which keeps the state of its own rows alone.
local job = require "neap.distributed.job"
local neap = require "neap.ops"

---@class Shards
---@field cuts table<Tensor, integer[]> rank r has the rows after `cuts[r - 1]`, up to `cuts[r]`
local Shards = {}
Shards.__index = Shards

---@param weight Tensor
---@param x Tensor of its shape
---@param rank integer
---@return Tensor rows which may be none
function Shards:rows(weight, x, rank)
  local cuts, all = self.cuts[weight], x:detach()
  local count = cuts[rank] - cuts[rank - 1]
  local first = count > 0 and cuts[rank - 1] + 1 or 1
  return (all.ndim == 0 and all:view(1) or all):narrow(1, first, count)
end

---Gives every rank's rows of some tensors to the others.
---@param weights Tensor[]
---@param tensors Tensor[] one of the shape of each
function Shards:exchange(weights, tensors)
  local pieces, roots = {}, {}
  for i, weight in ipairs(weights) do
    local cuts = self.cuts[weight]
    for rank = 1, job.size do
      if cuts[rank] > cuts[rank - 1] then
        pieces[#pieces + 1], roots[#roots + 1] = self:rows(weight, tensors[i], rank), rank - 1
      end
    end
  end
  job.run("broadcast", pieces, roots)
end

---The whole of a slot, on the CPU, which has the memory for it.
---@param weight Tensor
---@param part Tensor
---@return Tensor
function Shards:gather(weight, part)
  local whole = neap.zeros(weight.shape, { dtype = part.dtype })
  job.agree("a sharded optimizer's state_dict, at a slot of " .. job.describe(weight))
  self:rows(weight, whole, job.rank):copy_(part:to "cpu")
  self:exchange({ weight }, { whole })
  return whole
end

---Lays the parameters end to end, and cuts that line into equal lengths.
---@param weights Tensor[]
---@param needs_whole boolean? cut only between parameters
---@return Shards
return function(weights, needs_whole)
  local cuts, total, start = {}, 0, 0
  for _, weight in ipairs(weights) do
    total = total + (weight.requires_grad and weight:numel() or 0)
  end
  for _, weight in ipairs(weights) do
    local rows, count = weight.shape[1] or 1, weight:numel()
    local units = needs_whole and 1 or math.max(rows, 1)
    cuts[weight] = { [0] = 0, [job.size] = rows }
    for rank = 1, job.size - 1 do
      local share = math.min(math.max(total * rank / job.size - start, 0) / math.max(count, 1), 1)
      cuts[weight][rank] = math.floor(share * units + 0.5) * rows / units
    end
    start = start + (weight.requires_grad and count or 0)
  end
  return setmetatable({ cuts = cuts }, Shards)
end
