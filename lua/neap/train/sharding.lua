-- How a job's options divide it among the ranks.
local distributed = require "neap.distributed"
local groups = require "neap.distributed.groups"

local sharding = {}

---Checks the options, and from now on deals batches as they need.
---@param options table<string, any> of a job
---@return any those for `distributed.parallel`
---@return boolean is_sharded whether the weights are
function sharding.read(options)
  local own = {
    shard = options.shard,
    shard_gradients = options.shard, -- a job reads no gradient on one rank alone
    shard_weights = options.shard_weights,
    tensor_parallel = options.tensor_parallel,
    replicas = options.replicas,
  }
  distributed.size() -- joins the job
  return own, groups.for_training(own) ~= nil
end

---Gives `make(...)`, a model of which no rank holds more than the options let it.
---@param options table<string, any> of a job
---@param make fun(...): Module
---@param ... any
---@return Module
function sharding.make(options, make, ...)
  if select(2, sharding.read(options)) then return distributed.sharded(make, ...) end
  return make(...)
end

---@param options table<string, any> of a job
---@return number share of the weights, gradients and state that a rank holds
function sharding.share(options)
  if not options.shard_weights then return 1 / (options.tensor_parallel or 1) end
  return (options.replicas or 1) / distributed.size()
end

return sharding
