-- This process as one rank of a job. With no launcher it is the only one, and opens nothing.
local check = require "neap.base.check"
local core = require "neap.core"
local tracing = require "neap.base.tracing"

---@class Job
---@field rank integer
---@field size integer
---@field local_rank integer among those on this machine
---@field is_launched boolean
local job = { rank = 1, size = 1, local_rank = 1, is_launched = false }

job.WAYS = { sum = 0, mean = 1, max = 2, min = 3 } -- see src/ops/collective.h

local MOST_TENSORS = 64 -- of one launch, since each may have an attribute

local has_joined, has_timeout = false, false

---@param what string
---@param seconds any
function job.set_timeout(what, seconds)
  local number = tonumber(seconds)
  if not (number and number > 0) then
    check.fail("distributed", "%s must be a number above 0, not %s", what, check.describe(seconds))
  end
  core.set_timeout(number)
  has_timeout = true
end

---@return Job
function job.join()
  local size = not has_joined and require "neap.distributed.launcher"()
  if size then
    local timeout = not has_timeout and os.getenv "NEAP_TIMEOUT" or ""
    if timeout ~= "" then job.set_timeout("NEAP_TIMEOUT", timeout) end
    job.rank, job.size, job.local_rank = core.join()
    if job.size ~= size then
      local cure = "use the mpirun of the MPI that neap was built with, or srun --mpi=pmix"
      check.fail("distributed", "%d ranks were started, and MPI sees %d; %s", size, job.size, cure)
    end
    job.is_launched = true
  end
  has_joined = true
  return job
end

---@param x Tensor
---@return string the same on ranks that can share it
function job.describe(x)
  return ("%s %s on %s"):format(x.dtype, check.shape_text(x.shape), x.device:match "%a+")
end

---@type table<Hooks, string[]>
local recorded = setmetatable({}, { __mode = "k" })

---Raises on every rank unless all give the same lines, which say what they are about to do. Ranks
---may record at different calls, so a compiled function's lines are compared before each replay.
---@param text string
function job.agree(text)
  local hooks = tracing.current
  if not hooks then return core.agree("distributed", text) end
  if not recorded[hooks] then
    local lines = { "a compiled function" }
    recorded[hooks] = lines
    table.insert(
      hooks.preparations,
      function() core.agree("compile", table.concat(lines, "\n")) end
    )
  end
  table.insert(recorded[hooks], text)
end

---@type table<string, Tensor>
local tokens = {}

---@param device string
---@return Tensor what keeps the collectives on a device in order
function job.token(device)
  tokens[device] = tokens[device] or core.pin(core.untraced(core.ops.empty, "uint8", device, 1))
  return tokens[device]
end

---Applies a collective in place, to tensors with no history on which the ranks have agreed.
---@param op "all_reduce"|"broadcast"
---@param tensors Tensor[]
---@param attr integer|integer[] a way or a root from 0, or a root for each tensor
function job.run(op, tensors, attr)
  local done = 0
  while done < #tensors do
    local device, packed, reals, attrs = tensors[done + 1].device, {}, {}, {}
    for i = 1, math.min(#tensors - done, MOST_TENSORS) do
      local x = tensors[done + i]
      if x.device ~= device then break end
      packed[i] = core.is_contiguous(x) and x or x:clone()
      reals[i] = x:is_complex() and packed[i]:view_as_real() or packed[i]
      attrs[i] = type(attr) == "table" and attr[done + i] or attr
    end
    core.ops[op](job.token(device), reals, attrs)
    for i, x in ipairs(packed) do
      if not rawequal(x, tensors[done + i]) then tensors[done + i]:copy_(x) end
    end
    done = done + #packed
  end
end

---The largest over the ranks of each of some whole numbers.
---@param numbers integer[]
---@return integer[]
function job.most(numbers)
  local x = core.from_table(numbers, "int64")
  job.run("all_reduce", { x }, job.WAYS.max)
  return x:totable()
end

return job
