-- Groups of ranks. Making one is a collective, and each lasts as long as the job.
local check = require "neap.base.check"
local core = require "neap.core"
local job = require "neap.distributed.job"
local tracing = require "neap.base.tracing"

local groups = {}

---@type table<string, RankGroup|false> by what they were made from
local made = {}

---@param name string that the ranks agree on
---@param ranks integer[] rising: those of this rank's group, or of one that it stays out of
---@return RankGroup?
local function make(name, ranks)
  if #ranks == job.size then return job.world end
  if made[name] == nil then
    if tracing.current then check.fail("group", "make it before compile's function, not inside") end
    job.agree(name)
    local place = nil
    for i, rank in ipairs(ranks) do
      place = rank == job.rank and i or place
    end
    local number = core.split_ranks(place and ranks[1] or -1)
    made[name] = place and job.new_group(number, place, ranks) or false
  end
  return made[name] or nil
end

---@param given integer[]
---@return RankGroup?
function groups.listed(given)
  if not given[1] then check.fail("group", "it needs at least one rank") end
  for i, rank in ipairs(given) do
    if rank < 1 or rank > job.size then
      check.fail("group", "rank %.14g is outside 1..%d", rank, job.size)
    elseif i > 1 and rank <= given[i - 1] then
      check.fail("group", "the ranks must rise, and %d follows %d", rank, given[i - 1])
    end
  end
  return make("a group of ranks " .. table.concat(given, ", "), { unpack(given) })
end

---This rank's line through a mesh.
---@param size integer ranks in it
---@param stride integer between them
---@return RankGroup
function groups.line(size, stride)
  local first, ranks = job.rank - math.floor((job.rank - 1) / stride) % size * stride, {}
  for i = 1, size do
    ranks[i] = first + (i - 1) * stride
  end
  return (assert(make(("groups of %d ranks, %d apart"):format(size, stride), ranks)))
end

---@param sizes integer[] of which one may be -1
---@return RankGroup ...
function groups.mesh(sizes)
  local known, open, lines, stride = 1, 0, {}, 1
  for _, size in ipairs(sizes) do
    known, open = known * (size == -1 and 1 or math.max(size, 0)), open + (size == -1 and 1 or 0)
  end
  if known == 0 or open > 1 or job.size % known ~= 0 or open == 0 and known ~= job.size then
    check.fail("mesh", "%d ranks do not make a mesh of %s", job.size, check.shape_text(sizes))
  end
  for d = #sizes, 1, -1 do
    local size = sizes[d] == -1 and job.size / known or sizes[d]
    lines[d], stride = groups.line(size, stride), stride * size
  end
  return unpack(lines, 1, #sizes)
end

---How the ranks divide the work of training.
---@class neap.Mesh
---@field replicas RankGroup that hold the same parts
---@field copy RankGroup that hold one copy of the model between them
---@field shards RankGroup of those, that share a slice of a split layer
---@field tensor RankGroup that each have another slice of it, and the same rows of the batch

---@alias neap.Sharding { shard: boolean?, shard_gradients: boolean?, shard_weights: boolean?, tensor_parallel: integer?, replicas: integer? }

---Also says which ranks take different rows of a batch from now on.
---@param options neap.Sharding
---@return neap.Mesh? mesh nil unless the weights are to be divided
function groups.for_training(options)
  local across, copies = options.tensor_parallel or 1, options.replicas
  if copies and not options.shard_weights then
    check.fail("parallel", "replicas goes with shard_weights")
  elseif (options.shard or options.shard_gradients) and (options.shard_weights or across > 1) then
    local cure = "with shard_weights or tensor_parallel, the optimizer's state follows the weights"
    check.fail("parallel", "leave out %s: %s", options.shard and "shard" or "shard_gradients", cure)
  elseif job.size % (across * (copies or 1)) ~= 0 then
    local format = "%d ranks do not divide into %.14g replicas with tensor_parallel = %.14g; %s"
    check.fail("parallel", format, job.size, copies or 1, across, "start a multiple with mpirun")
  end
  job.data = groups.line(job.size / across, across)
  if not options.shard_weights and across == 1 then return nil end
  copies = options.shard_weights and (copies or 1) or job.size / across
  local replicas, shards, tensor = groups.mesh { copies, -1, across }
  local copy = groups.line(job.size / copies, 1)
  return { replicas = replicas, copy = copy, shards = shards, tensor = tensor }
end

return groups
