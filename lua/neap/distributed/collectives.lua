-- The collectives that a script calls. A gradient through one is that of the sum of the ranks'
-- losses, so backward is a collective too.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local job = require "neap.distributed.job"
local neap = require "neap.ops"
local tracing = require "neap.base.tracing"

local M = {}

local CAN_COMBINE = { float64 = true, float32 = true, int64 = true, int32 = true }

---@alias neap.Collective { group: RankGroup, op: string?, from: integer?, differentiable: boolean? }

---@param text string
---@param x Tensor
---@param group RankGroup
local function agree(text, x, group)
  if job.is_launched then job.agree(("%s of %s"):format(text, job.describe(x)), group) end
end

---Checks a reduction, and has the ranks agree on it.
---@param name string
---@param x Tensor
---@param options neap.Collective
---@return integer way
local function start_reduction(name, x, options)
  local op = options.op
  if not job.WAYS[op] then
    check.fail(name, "op must be 'sum', 'mean', 'max' or 'min', not %s", check.describe(op))
  elseif dtype.is_complex(x.dtype) and job.WAYS[op] >= job.WAYS.max then
    check.fail(name, "x is %s, which has no %s", x.dtype, op)
  elseif not (CAN_COMBINE[dtype.real(x.dtype)] or dtype.is_half[x.dtype]) then
    check.fail(name, "x is %s; it must be int32, int64, or a float of 16 bits or more", x.dtype)
  elseif op == "mean" and not dtype.has_gradient(x.dtype) then
    check.fail(name, "x is %s; a mean needs a float", x.dtype)
  end
  agree(name .. " by " .. op, x, options.group)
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

---@param op string
---@param x Tensor
---@param group RankGroup
---@param way integer?
---@return Tensor new
local function dealt(op, x, group, way)
  local result = job.deal(op, { x }, group, way)[1]
  return rawequal(result, x) and x:clone() or result
end

---These take a tensor with no history. The first two change it.
---@type table<string, fun(x: Tensor, options: neap.Collective): Tensor>
local forward = {}

function forward.all_reduce(x, options)
  local function reduce(y, way)
    job.run("all_reduce", { y }, way, options.group)
    return y
  end
  local way = start_reduction("all_reduce", x, options)
  return job.is_launched and keeping_nan(reduce, x, way) or x
end

function forward.broadcast(x, options)
  local from, group = options.from, options.group
  if from > group.size then
    check.fail("broadcast", "from is %.14g, outside the ranks 1..%d", from, group.size)
  end
  agree(("broadcast from rank %d"):format(from), x, group)
  if job.is_launched then job.run("broadcast", { x }, from - 1, group) end
  return x
end

function forward.all_gather(x, options)
  agree("all_gather", x, options.group)
  return dealt("all_gather", x.ndim == 0 and x:view(1) or x, options.group)
end

function forward.reduce_scatter(x, options)
  if x.ndim == 0 then check.fail("reduce_scatter", "x has 0 dimensions, and so no rows") end
  local function scatter(y, way) return dealt("reduce_scatter", y, options.group, way) end
  return keeping_nan(scatter, x, start_reduction("reduce_scatter", x, options))
end

function forward.all_to_all(x, options)
  if x.ndim == 0 then check.fail("all_to_all", "x has 0 dimensions, and so no rows") end
  agree("all_to_all", x, options.group)
  return dealt("all_to_all", x, options.group)
end

---The gradient of one rank's term of a reduction. Ranks that tie for an extreme share it.
---@param g Tensor of the whole result, over all its uses
---@param x Tensor
---@param options neap.Collective
---@param result fun(): Tensor
---@return Tensor
local function share_of(g, x, options, result)
  if options.op == "sum" then return g end
  if options.op == "mean" then return g / options.group.size end
  local wins = x:detach():eq(result())
  return wins:where(
    g / M.all_reduce(wins:to "int32", { group = options.group, op = "sum" }):clamp(1),
    0
  )
end

---@type table<string, fun(g: Tensor, out: Tensor, x: Tensor, options: neap.Collective): Tensor>
local backward = {}

function backward.all_reduce(g, out, x, options)
  local total = M.all_reduce(g, { group = options.group, op = "sum" })
  return share_of(total, x, options, function() return out:detach() end)
end

function backward.broadcast(g, _, _, options)
  local total = M.all_reduce(g, { group = options.group, op = "sum" })
  local is_root = core.ops.full(options.group.rank == options.from, "bool", g.device)
  return is_root:where(total, 0) -- on every rank a function of the sum, for the next derivative
end

function backward.all_gather(g, _, x, options)
  return M.reduce_scatter(g, { group = options.group, op = "sum" }):view(x.shape)
end

function backward.reduce_scatter(g, out, x, options)
  local function result() return M.all_gather(out:detach(), options) end
  return share_of(M.all_gather(g, options), x, options, result)
end

function backward.all_to_all(g, _, _, options) return M.all_to_all(g, options) end

local IN_PLACE = { all_reduce = true, broadcast = true }

for name, change in pairs(forward) do
  local function untracked(x, options)
    return change(IN_PLACE[name] and x:detach():clone() or x:detach(), options)
  end
  local tracked = neap.custom { forward = untracked, backward = backward[name] }
  M[name] = function(x, options)
    return (options.differentiable == false and untracked or tracked)(x, options)
  end
end

for name in pairs(IN_PLACE) do
  M[name .. "_"] = function(x, options)
    if x.requires_grad and core.modes() then
      check.fail(name, "x requires a gradient, and none flows through this; use it under no_grad")
    end
    forward[name](x:detach(), options)
    return x
  end
end

function M.cross_entropy(...) return require("neap.distributed.across").cross_entropy(...) end

---@param options neap.Collective
function M.barrier(options)
  if tracing.current then check.fail("barrier", "a function given to compile cannot wait") end
  core.synchronize()
  if job.is_launched then job.agree("barrier", options.group) end
end

return M
