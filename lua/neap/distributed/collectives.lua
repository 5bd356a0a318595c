-- The collectives that a script calls. No gradient flows through them.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local job = require "neap.distributed.job"
local tracing = require "neap.base.tracing"

local M = {}

local ops = core.ops

local CAN_COMBINE = { float64 = true, float32 = true, int64 = true, int32 = true }

---Checks a reduction, and has the ranks agree on it.
---@param name string
---@param x Tensor
---@param op string
---@return integer way
local function start_reduction(name, x, op)
  if not job.WAYS[op] then
    check.fail(name, "op must be 'sum', 'mean', 'max' or 'min', not %s", check.describe(op))
  elseif dtype.is_complex(x.dtype) and job.WAYS[op] >= job.WAYS.max then
    check.fail(name, "x is %s, which has no %s", x.dtype, op)
  elseif not (CAN_COMBINE[dtype.real(x.dtype)] or dtype.is_half[x.dtype]) then
    check.fail(name, "x is %s; it must be int32, int64, or a float of 16 bits or more", x.dtype)
  elseif op == "mean" and not dtype.has_gradient(x.dtype) then
    check.fail(name, "x is %s; a mean needs a float", x.dtype)
  end
  if job.is_launched then job.agree(("%s by %s of %s"):format(name, op, job.describe(x))) end
  return job.WAYS[op]
end

---Neither MPI nor NCCL says what an extreme of NaN is, so each NaN also goes as a flag.
---@param reduce fun(x: Tensor, way: integer): Tensor
---@param x Tensor
---@param way integer
---@return Tensor
local function keeping_nan(reduce, x, way)
  if way < job.WAYS.max or not dtype.is_float(x.dtype) then return reduce(x, way) end
  local is_nan = reduce(x:isnan():to "int32", job.WAYS.max):ne(0)
  return reduce(x, way):masked_fill_(is_nan, 0 / 0)
end

---@param x Tensor
---@param way integer
---@return Tensor
local function reduce_in_place(x, way)
  job.run("all_reduce", { x }, way)
  return x
end

---@param x Tensor with no history
---@param options { op: string }
---@return Tensor x
local function all_reduce(x, options)
  local way = start_reduction("all_reduce", x, options.op)
  return job.is_launched and keeping_nan(reduce_in_place, x, way) or x
end

---@param x Tensor with no history
---@param options { from: integer }
---@return Tensor x
local function broadcast(x, options)
  if options.from > job.size then
    check.fail("broadcast", "from is %.14g, outside the ranks 1..%d", options.from, job.size)
  elseif job.is_launched then
    job.agree(("broadcast from rank %d of %s"):format(options.from, job.describe(x)))
    job.run("broadcast", { x }, options.from - 1)
  end
  return x
end

for name, change in pairs { all_reduce = all_reduce, broadcast = broadcast } do
  M[name] = function(x, options) return change(x:detach():clone(), options) end
  M[name .. "_"] = function(x, options)
    if x.requires_grad and core.modes() then
      check.fail(name, "x requires a gradient, and none flows through this; use it under no_grad")
    end
    change(x:detach(), options)
    return x
  end
end

---@param x Tensor
---@return Tensor
function M.all_gather(x)
  local rows = x.ndim == 0 and x:detach():view(1) or x:detach()
  if not job.is_launched then return rows:clone() end
  job.agree("all_gather of " .. job.describe(x))
  return ops.all_gather(job.token(x.device), rows)
end

---@param x Tensor
---@param options { op: string }
---@return Tensor
function M.reduce_scatter(x, options)
  if x.ndim == 0 then check.fail("reduce_scatter", "x has 0 dimensions, and so no rows") end
  local way = start_reduction("reduce_scatter", x, options.op)
  if not job.is_launched then return x:detach():clone() end
  local function scatter(...) return ops.reduce_scatter(job.token(x.device), ...) end
  return keeping_nan(scatter, x:detach(), way)
end

function M.barrier()
  if tracing.current then check.fail("barrier", "a function given to compile cannot wait") end
  core.synchronize()
  if job.is_launched then job.agree "barrier" end
end

return M
