-- Shards parameters. Each keeps its shape and gives up its memory, and its gradient is averaged
-- into the ranks' parts as soon as backward has finished it.
local Layout = require "neap.distributed.layout"
local Share = require "neap.distributed.share"
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local job = require "neap.distributed.job"
local tape = require "neap.ops.tape"
local window = require "neap.distributed.window"

local weights = {}

local BUCKET_BYTES = 2 ^ 27 -- of gradients, past which a block's do not wait for each other

---For each weight of a split layer, this rank's slice, which is sharded in its turn.
---@type table<Tensor, Tensor>
weights.slices = setmetatable({}, { __mode = "k" })

---@param weight Tensor
---@return boolean
local function fills_memory(weight)
  local _, _, _, count = core.memory_of(weight)
  return core.is_contiguous(weight) and count == weight:numel()
end

---@param weight Tensor
---@param share neap.Shard
local function vacate(weight, share)
  if fills_memory(weight) and core.vacate(absent.keeper(share), weight) then return end
  local new, hook = absent.new(share), core.hook(weight)
  new.requires_grad = weight.requires_grad
  if hook then core.set_hook(new, hook) end
  core.set_data(weight, new)
end

---@param weight Tensor
---@param name string
---@param layout neap.ShardLayout
local function place(weight, name, layout)
  local old, grad = absent.sharded(weight), weight.grad
  if core.keeper(weight) and not old then
    check.fail(
      "parallel",
      "%s shares memory with another parameter; tie by assigning that one",
      name
    )
  end
  if old and old.layout:key() == layout:key() then return end
  local part = layout:take(old and old:gather(old.dtype) or weight:detach())
  part.requires_grad = true
  part.grad = grad and layout:take(absent.present(grad))
  core.set_grad(weight, nil)
  local share = old or Share.new(name, layout, weight.shape, part):enrol()
  if old then
    core.free(old.part)
    old.layout, old.part, old.seen = layout, core.pin(part), nil
  else
    vacate(weight, share)
  end
  absent.shares[weight], weights.slices[weight] = share, nil
  if not layout.cut then return end
  local shape = Layout.slice_shape(share.shape, layout.cut, layout.across.size)
  local slice = Share.new(name, layout:of_slice(), shape, core.share(part)):enrol()
  weights.slices[weight] = core.pin(absent.new(slice))
end

---One backward pass.
---@class neap.ShardedPass: PassObserver
---@field leaves table<integer, Tensor> by their numbers
---@field bucket Tensor[]
---@field bytes integer in that
local Pass = {}
Pass.__index = Pass

---@param bucket Tensor[]
local function average(bucket)
  local runs, groups = {}, {}
  for i, leaf in ipairs(bucket) do
    local layout = absent.source(leaf).layout
    runs[i], groups[i] = layout:runs(core.grad(leaf)), layout.group
    core.set_grad(leaf, nil)
  end
  local parts = job.deal("reduce_scatter", runs, groups, job.WAYS.mean)
  local replicas = absent.source(bucket[1]).layout.replicas
  if replicas.size > 1 then job.run("all_reduce", parts, job.WAYS.mean, replicas) end
  for i, leaf in ipairs(bucket) do
    absent.source(leaf):accumulate(parts[i])
  end
end

function Pass:send()
  local bucket, lines = self.bucket, {}
  self.bucket, self.bytes = {}, 0
  for i, leaf in ipairs(bucket) do
    local share = absent.source(leaf)
    lines[i] = ("a gradient for %s (sharded tensor %d)"):format(share.name, share.number)
  end
  if not bucket[1] then return end
  job.agree(table.concat(lines, "\n"))
  core.keep(core.mark(), job.aside(bucket[1].device, average, bucket))
end

---A block's gradients go when the next block has one, and so behind the gather that follows them.
---@param number integer
---@param is_final boolean
function Pass:leaf(number, is_final)
  local leaf, first = self.leaves[number], self.bucket[1]
  local grad = is_final and leaf and core.grad(leaf)
  if not grad then return end
  core.free(grad)
  local block = absent.source(leaf).block
  if first and not (block and block == absent.source(first).block) then self:send() end
  table.insert(self.bucket, leaf)
  self.bytes = self.bytes + leaf:numel() * dtype.size[leaf.dtype]
  if self.bytes >= BUCKET_BYTES then self:send() end
end

function Pass:finish()
  window.close()
  self:send()
end

---@return neap.ShardedPass
local function observer()
  local leaves = {}
  for weight in pairs(absent.shares) do
    for _, leaf in ipairs(absent.sharded(weight) and { weight, weights.slices[weight] } or {}) do
      leaves[select(2, core.identity(leaf))] = leaf
    end
  end
  return setmetatable({ leaves = leaves, bucket = {}, bytes = 0 }, Pass)
end

---Shards a parameter that every rank has, or deals a sharded one anew.
---@param weight Tensor
---@param name string
---@param layout neap.ShardLayout
function weights.place(weight, name, layout)
  window.close()
  core.keep(core.mark(), place(weight, name, layout))
  tape.observe(observer)
end

local block_count = 0

---Names sharded parameters, and sorts them into blocks: the innermost entry of a list that holds
---each, or else its own layer.
---@param entries { [1]: string, [2]: Tensor }[]
function weights.label(entries)
  local blocks = {}
  for _, entry in ipairs(entries) do
    local name, weight = entry[1], entry[2]
    local path = ("." .. name):match "^(.*%.%d+)%." or name:match "^(.*)%." or name
    if not blocks[path] then
      block_count = block_count + 1
      blocks[path] = { number = block_count, visits = {} }
    end
    blocks[path].has_matrix = blocks[path].has_matrix or weight.ndim > 1
    for _, leaf in ipairs(absent.sharded(weight) and { weight, weights.slices[weight] } or {}) do
      local share = absent.source(leaf)
      share.name, share.block = name, blocks[path]
    end
  end
end

return weights
