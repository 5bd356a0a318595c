-- How a tensor is dealt to ranks. A split layer's weight is first cut into a slice for each rank
-- that works on it. The elements of that slice, or of any other whole tensor, are padded with zeros
-- to a multiple of the ranks that share it, and each of those has an equal run.
local job = require "neap.distributed.job"
local neap = require "neap.ops"

---@class neap.Cut
---@field dim integer
---@field pieces integer[] sizes along it of the matrices that were fused, each of which is cut alike

---@class neap.ShardLayout
---@field group RankGroup that shares the slice
---@field replicas RankGroup that have the same run
---@field cut neap.Cut?
---@field across RankGroup? that have the other slices
local Layout = {}
Layout.__index = Layout

---@param mesh neap.Mesh
---@param cut neap.Cut?
---@return neap.ShardLayout
function Layout.new(mesh, cut)
  local group = cut and mesh.shards or mesh.copy
  local self = { group = group, replicas = mesh.replicas, cut = cut, across = cut and mesh.tensor }
  return setmetatable(self, Layout)
end

---@return neap.ShardLayout of one slice, as a tensor of its own
function Layout:of_slice()
  return setmetatable({ group = self.group, replicas = self.replicas }, Layout)
end

---@return string the same for layouts that give each rank the same elements
function Layout:key()
  local cut = self.cut and ("%d %d "):format(self.across.size, self.cut.dim)
  return self.group.size .. " " .. (cut and cut .. table.concat(self.cut.pieces, " ") or "")
end

---@param shape integer[]
---@param cut neap.Cut?
---@param count integer of slices
---@return integer[] shape of one
---@return integer elements in it
function Layout.slice_shape(shape, cut, count)
  local own, elements = { unpack(shape) }, 1
  if cut then own[cut.dim] = own[cut.dim] / count end
  for _, size in ipairs(own) do
    elements = elements * size
  end
  return own, elements
end

---@param whole Tensor
---@param cut neap.Cut
---@param across RankGroup
---@return Tensor this rank's slice
function Layout.slice(whole, cut, across)
  local parts, before = {}, 0
  for i, size in ipairs(cut.pieces) do
    local each = size / across.size
    parts[i], before =
      whole:narrow(cut.dim, before + (across.rank - 1) * each + 1, each), before + size
  end
  return parts[2] and neap.cat(parts, cut.dim) or parts[1]
end

---@param slices Tensor[] of every rank
---@param cut neap.Cut
---@return Tensor whole
function Layout.unslice(slices, cut)
  local parts, before = {}, 0
  for _, size in ipairs(cut.pieces) do
    for _, slice in ipairs(slices) do
      parts[#parts + 1] = slice:narrow(cut.dim, before + 1, size / #slices)
    end
    before = before + size / #slices
  end
  return neap.cat(parts, cut.dim)
end

---@param whole Tensor
---@return Tensor runs of every rank in the group, one after another
function Layout:runs(whole)
  local flat = (self.cut and Layout.slice(whole, self.cut, self.across) or whole):reshape(-1)
  local padding = -#flat % self.group.size
  return padding > 0 and flat:pad(1, 0, padding) or flat
end

---@param whole Tensor
---@return Tensor part a new vector
function Layout:take(whole)
  local runs = self:runs(whole)
  local count = #runs / self.group.size
  return runs:narrow(1, (self.group.rank - 1) * count + 1, count):clone()
end

---@param runs Tensor of every rank in the group
---@param shape integer[] of the whole
---@return Tensor whole
function Layout:finish(runs, shape)
  local own, count = Layout.slice_shape(shape, self.cut, self.across and self.across.size or 1)
  local slice = runs:narrow(1, 1, count):view(own)
  if not self.cut then return slice end
  local all = job.deal("all_gather", { slice }, self.across)[1]
  return Layout.unslice({ all:chunk(self.across.size, 1) }, self.cut):contiguous()
end

---The opposite of `take`, on ranks that have agreed.
---@param part Tensor
---@param shape integer[]
---@return Tensor whole which may share the memory of `part`
function Layout:join(part, shape)
  return self:finish(job.deal("all_gather", { part }, self.group)[1], shape)
end

return Layout
