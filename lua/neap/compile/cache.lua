-- A compiled function: its recordings, and the choice among them.
local check = require "neap.base.check"
local core = require "neap.core"
local fields = require "neap.base.fields"
local inputs = require "neap.compile.trace.inputs"
local plan_of = require "neap.compile.plan"
local replay_of = require "neap.compile.replay"
local stages = require "neap.compile.stages"
local trace_of = require "neap.compile.trace"
local tracing = require "neap.base.tracing"
local values = require "neap.compile.trace.values"
local guards = require "neap.compile.trace.guards"

local MOST_RECORDINGS = 16
local TIMES_ALGORITHMS = 4 -- see src/core/backend.h

---@class Recording
---@field key string
---@field is_unchanged fun(): boolean
---@field replay Replay

---Text that differs between calls that need different recordings, and the tensors among the arguments.
---@param fn function
---@param arguments table
---@return string
---@return Tensor[]
local function describe_call(fn, arguments)
  local recording, autocast = core.modes()
  local words =
    { tostring(recording), autocast or "", core.matmul_mode(), tostring(tracing.is_deterministic) }
  words[#words + 1] = tostring(tracing.revision)
  local tensors = {}
  values.map(arguments, function(x)
    tensors[#tensors + 1], words[#words + 1] = x, core.layout(x)
  end, words)
  for i = 1, type(fn) == "function" and math.huge or 0 do
    local name, value = debug.getupvalue(fn, i)
    if not name then break end
    words[#words + 1] = values.word(value)
  end
  return table.concat(words, " "), tensors
end

---@param recording Recording
---@param tensors Tensor[]
---@return Tensor[]? inputs
local function fit(recording, tensors)
  local trace = recording.replay.trace
  if not recording.is_unchanged() then return end
  for _, holds in ipairs(trace.conditions) do
    if not holds() then return end
  end
  local gathered = inputs.gather(trace, tensors)
  return gathered and not next(inputs.aliased(trace, gathered)) and gathered or nil
end

---@param trace Trace
---@return Plan
local function plan_for_devices(trace)
  return plan_of(trace, stages(trace.steps), tracing.is_deterministic and 0 or TIMES_ALGORITHMS)
end

---@param fn function
---@param arguments table
---@param tensors Tensor[]
---@param plan_for fun(trace: Trace): Plan
---@return Recording recording with no key
---@return Tensor[] inputs
local function record(fn, arguments, tensors, plan_for)
  local trace, gathered = trace_of.settled(fn, arguments, tensors)
  local roots = { fn }
  for i = 1, arguments.n do
    if not check.is_tensor(arguments[i]) and not values.is_plain_table(arguments[i]) then
      roots[#roots + 1] = arguments[i]
    end
  end
  local is_unchanged = guards(roots, trace.modules, function(x)
    local storage, leaf = core.identity(x)
    local buffer = trace.by_storage[storage]
    return buffer and buffer.tensor ~= nil or not buffer and trace.touched[leaf] == true
  end)
  return { key = "", is_unchanged = is_unchanged, replay = replay_of(trace, plan_for(trace)) },
    gathered
end

---@param fn function
---@param recorded integer
---@param calls integer
local function warn(fn, recorded, calls)
  local info = type(fn) == "function" and debug.getinfo(fn, "S")
  io.stderr:write(
    ("neap.compile: the function%s has been recorded %d times in %d calls. "):format(
      info and (" at %s:%d"):format(info.short_src, info.linedefined) or "",
      recorded,
      calls
    ),
    "Keep its shapes fixed, and pass what changes as a tensor argument.\n"
  )
end

---@param fn function
---@param plan_for (fun(trace: Trace): Plan)? for tests
---@return function
return function(fn, plan_for)
  plan_for = plan_for or plan_for_devices
  local recordings, recorded, calls, has_warned = {}, 0, 0, false -- the latest used come first

  local function call(...)
    local arguments = values.pack(...)
    local key, tensors = describe_call(fn, arguments)
    local recording, gathered
    calls = calls + 1
    for i, each in ipairs(recordings) do
      gathered = each.key == key and fit(each, tensors) or nil
      recording = gathered and table.remove(recordings, i)
      if recording then break end
    end
    if not recording then
      recordings[MOST_RECORDINGS] = nil
      recording, gathered = record(fn, arguments, tensors, plan_for)
      recording.key, recorded = key, recorded + 1
      if recorded >= MOST_RECORDINGS and recorded > calls / 4 and not has_warned then
        has_warned = true
        warn(fn, recorded, calls)
      end
    end
    table.insert(recordings, 1, recording)
    return recording.replay:run(tensors, gathered --[[@as Tensor[] ]])
  end

  ---@param mark integer
  ---@param ok boolean
  ---@param results any
  ---@return any ...
  local function finish(mark, ok, results)
    local kept = {}
    if ok then values.map(results, function(x) kept[#kept + 1] = x end) end
    core.keep(mark, kept)
    if not ok then error(results, 0) end
    return unpack(results, 1, results.n)
  end

  return function(...)
    if tracing.current or core.detect_nan() or fields.are_watched() then return fn(...) end
    return finish(core.mark(), pcall(call, ...))
  end
end
