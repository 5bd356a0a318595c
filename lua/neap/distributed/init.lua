-- neap.distributed: one script run as many ranks. Its parts load on first use.
local core = require "neap.core"
local define = require "neap.base.define"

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

---This rank's GPU, or "cpu" if there is none.
---@type fun(): string
M.device = define("device", "", {}, function()
  local place, count = job().local_rank, core.gpus()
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

---@param name string of a function in collectives.lua
---@param signature string
---@param options table<string, any>
---@return function
local function collective(name, signature, options)
  return define(name, signature, options, function(...)
    job()
    return require("neap.distributed.collectives")[name](...)
  end)
end

M.all_reduce = collective("all_reduce", "x", { op = "sum" })
M.all_reduce_ = collective("all_reduce_", "x", { op = "sum" })
M.reduce_scatter = collective("reduce_scatter", "x", { op = "sum" })
M.broadcast = collective("broadcast", "x", { from = { "size", 1 } })
M.broadcast_ = collective("broadcast_", "x", { from = { "size", 1 } })
M.all_gather = collective("all_gather", "x", {})
M.barrier = collective("barrier", "", {})

---This rank's rows of each tensor of a batch.
---@param ... Tensor|{ uneven: boolean? }
---@return any ... the tensors, and with `uneven` a weight for the loss
function M.split(...) return core.keep(core.mark(), require "neap.distributed.split"(job(), ...)) end
core.name_function(M.split, "split")

---Makes the ranks' copies of a model train as one.
---@type fun(model: Module, optimizers: Optimizer|Optimizer[], options: { shard: boolean?, bucket_bytes: integer? }?)
M.parallel = define(
  "parallel",
  "model:table optimizers:table",
  { shard = false, bucket_bytes = { "size", 25 * 2 ^ 20 } },
  function(...)
    job()
    require "neap.distributed.parallel"(...)
  end
)

return M
