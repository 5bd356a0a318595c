-- This process as one rank of a job. With no launcher it is the only one, and opens nothing.
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local tracing = require "neap.base.tracing"

---Some ranks of the job, which can call collectives among themselves.
---@class RankGroup
---@field rank integer this one's place in it
---@field size integer
---@field ranks integer[] their numbers in the job
---@field number integer
local Group = {}

---@class Job
---@field rank integer
---@field size integer
---@field local_rank integer among those on this machine
---@field is_launched boolean
---@field is_alone boolean? this is the first rank, and it works while the others wait
---@field world RankGroup
---@field data RankGroup the ranks that take different rows of a batch
local job = { rank = 1, size = 1, local_rank = 1, is_launched = false }

---@param number integer
---@param rank integer
---@param ranks integer[]
---@return RankGroup
function job.new_group(number, rank, ranks)
  return setmetatable({ number = number, rank = rank, size = #ranks, ranks = ranks }, Group)
end

---@param value any
---@return boolean
function job.is_group(value) return getmetatable(value) == Group end

job.world = job.new_group(0, 1, { 1 })
job.data = job.world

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
    job.is_launched, job.world.rank, job.world.size = true, job.rank, size
    for rank = 1, size do
      job.world.ranks[rank] = rank
    end
  end
  has_joined = true
  return job
end

---@param x Tensor
---@return string the same on ranks that can share it
function job.describe(x)
  return ("%s %s on %s"):format(x.dtype, check.shape_text(x.shape), x.device:match "%a+")
end

---For each recording, the lines of each group by its number.
---@type table<Hooks, table<integer, string[]>>
local recorded = setmetatable({}, { __mode = "k" })

---@param lines table<integer, string[]>
local function agree_on_recording(lines)
  for number = 0, table.maxn(lines) do
    if lines[number] then core.agree("compile", table.concat(lines[number], "\n"), number) end
  end
end

---Raises on every rank of a group unless all give the same lines, which say what they are about to
---do. Ranks may record at different calls, so a compiled function's lines are compared before each
---replay, which every rank of the job must make.
---@param text string
---@param group RankGroup?
function job.agree(text, group)
  if job.is_alone then
    check.fail("distributed", "the first rank is working alone, and cannot do this: %s", text)
  end
  local hooks, number = tracing.current, group and group.number or 0
  if not hooks then return core.agree("distributed", text, number) end
  local lines = recorded[hooks]
  if not lines then
    lines = { [0] = { "a compiled function" } }
    recorded[hooks] = lines
    table.insert(hooks.preparations, function() agree_on_recording(lines) end)
  end
  if number > 0 then table.insert(lines[0], "a collective in group " .. number) end
  lines[number] = lines[number] or {}
  table.insert(lines[number], text)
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
---@param op "all_reduce"|"broadcast"|"average_to"
---@param tensors Tensor[]
---@param attr integer|integer[] a way or a root from 0, or a root for each tensor
---@param group RankGroup?
function job.run(op, tensors, attr, group)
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
    core.ops[op](job.token(device), reals, (group or job.world).number, attrs)
    for i, x in ipairs(packed) do
      if not rawequal(x, tensors[done + i]) then tensors[done + i]:copy_(x) end
    end
    done = done + #packed
  end
end

---Applies a collective that makes new tensors, on which the ranks have agreed, in few launches. A
---rank that is the only one of its group in a larger job gets the same tensors back.
---@param op "all_gather"|"reduce_scatter"|"all_to_all"
---@param tensors Tensor[]
---@param groups RankGroup|RankGroup[] one, or one for each tensor
---@param way integer?
---@return Tensor[]
function job.deal(op, tensors, groups, way)
  local results = {}
  for first, x in ipairs(tensors) do
    local group, places, list, ways = groups[first] or groups, {}, {}, {}
    local is_trivial = not job.is_launched or group.size == 1 and job.size > 1
    results[first] = results[first] or is_trivial and x or nil
    for i = first, results[first] and 0 or #tensors do
      local fits = (groups[i] or groups) == group and tensors[i].device == x.device
      if fits and #list < MOST_TENSORS then
        local real = tensors[i]:is_complex() and tensors[i]:view_as_real() or tensors[i]
        places[#list + 1], ways[#list + 1], list[#list + 1] = i, way or 0, real
      end
    end
    if list[1] then
      local made = { core.ops[op](job.token(x.device), list, group.number, ways) }
      for k, i in ipairs(places) do
        results[i] = tensors[i]:is_complex() and made[k]:view_as_complex() or made[k]
      end
    end
  end
  return results
end

---@type table<string, Stream>
local side_streams = {}

---Calls `fn(...)`, whose work on a GPU waits for the rest only where they use the same tensors.
---@param device string
---@param fn function
---@param ... any
function job.aside(device, fn, ...)
  if not capabilities(device).has_streams then return fn(...) end
  side_streams[device] = side_streams[device] or require("neap.cuda.streams").Stream(device)
  side_streams[device]:run(fn, ...)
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
