-- neap.distributed: one script run as many ranks. Its parts load on first use.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local devices = require "neap.base.devices"

---@class neap.distributed
local M = {}

---@return Job
local function job() return require("neap.distributed.job").join() end

---This process's number in the job, from 1.
---@type fun(): integer
M.rank = define("rank", "", {}, function() return job().rank end)

---The number of ranks.
---@type fun(): integer
M.size = define("size", "", {}, function() return job().size end)

---This rank's GPU, or "cpu" if there is none. Only CUDA's serve several ranks.
---@type fun(): string
M.device = define("device", "", {}, function()
  local place, count = job().local_rank, core.gpus()
  if count == 0 and job().size == 1 then return devices.best_device() end
  return count > 0 and core.describe("cuda:" .. (place - 1) % count + 1) or "cpu"
end)

---Prints on the first rank alone.
---@param ... any
function M.print(...)
  if job().rank == 1 then print(...) end
end

---How long a rank waits for the others before it ends the job.
---@type fun(seconds: number)
M.set_timeout = define(
  "set_timeout",
  "seconds:amount",
  {},
  function(seconds) require("neap.distributed.job").set_timeout("seconds", seconds) end
)

---The listed ranks as a group, or nil on any other rank. Every rank calls it, with the same list.
---@type fun(ranks: integer[]): RankGroup?
M.group = define("group", "ranks:wholes", {}, function(ranks)
  job()
  return require("neap.distributed.groups").listed(type(ranks) == "table" and ranks or { ranks })
end)

---Lays the ranks out as a tensor of these sizes would, and gives this one's group along each.
---@type fun(sizes: integer[]): RankGroup, ...
M.mesh = define("mesh", "sizes:wholes", {}, function(sizes)
  job()
  return require("neap.distributed.groups").mesh(type(sizes) == "table" and sizes or { sizes })
end)

---The ranks that take different rows of a batch: all, unless layers are split across them.
---@type fun(): RankGroup
M.batch_group = define("batch_group", "", {}, function() return job().data end)

---@param name string of a function in collectives.lua
---@param signature string
---@param options table<string, any>
---@return function
local function collective(name, signature, options)
  options.group = { "table" }
  return define(name, signature, options, function(...)
    local arguments, count = { ... }, select("#", ...)
    local given = arguments[count]
    arguments[count] = setmetatable({ group = given.group or job().world }, { __index = given })
    if not job().is_group(arguments[count].group) then
      check.fail(name, "group must come from distributed.group or distributed.mesh")
    end
    return require("neap.distributed.collectives")[name](unpack(arguments, 1, count))
  end)
end

M.all_reduce = collective("all_reduce", "x", { op = "sum", differentiable = false })
M.all_reduce_ = collective("all_reduce_", "x", { op = "sum" })
M.reduce_scatter = collective("reduce_scatter", "x", { op = "sum", differentiable = false })
M.broadcast = collective("broadcast", "x", { from = { "size", 1 }, differentiable = false })
M.broadcast_ = collective("broadcast_", "x", { from = { "size", 1 } })
M.all_gather = collective("all_gather", "x", { differentiable = false })
M.all_to_all = collective("all_to_all", "x", { differentiable = true })
M.cross_entropy =
  collective("cross_entropy", "logits targets", { ignore = { "whole", -100 }, reduction = "mean" })
M.barrier = collective("barrier", "", {})

---This rank's rows of each tensor of a batch.
---@param ... Tensor|{ uneven: boolean? }
---@return any ... the tensors, and with `uneven` a weight for the loss
function M.split(...) return core.keep(core.mark(), require "neap.distributed.split"(job(), ...)) end
core.name_function(M.split, "split")

---Calls `fn(...)`, and shards each parameter that it makes or loads as soon as that has values.
---@param fn function
---@param ... any
---@return any ...
function M.sharded(fn, ...)
  check.argument("sharded", "fn", "callable", fn)
  job()
  return require "neap.distributed.making"(fn, ...)
end

---Makes the ranks' copies of a model train as one.
---@type fun(model: Module, optimizers: Optimizer|Optimizer[], options: { shard: boolean?, shard_gradients: boolean?, shard_weights: boolean?, replicas: integer?, tensor_parallel: integer?, split: table<string, string>?, bucket_bytes: integer? }?)
M.parallel = define("parallel", "model:table optimizers:table", {
  shard = false,
  shard_gradients = false,
  shard_weights = false,
  replicas = { "size" },
  tensor_parallel = { "size", 1 },
  split = { "table" },
  bucket_bytes = { "size", 25 * 2 ^ 20 },
}, function(...)
  job()
  require "neap.distributed.parallel"(...)
end)

return M
