-- A compiled function: its recordings, and the choice among them.
local context = require "neap.base.context"
local core = require "neap.core"
local fields = require "neap.base.fields"
local inputs = require "neap.compile.trace.inputs"
local levels = require "neap.base.levels"
local plan_of = require "neap.compile.plan"
local replay_of = require "neap.compile.replay"
local stages = require "neap.compile.stages"
local trace_of = require "neap.compile.trace"
local tracing = require "neap.base.tracing"

local MOST_RECORDINGS = 16
local TIMES_ALGORITHMS = 4 -- see src/core/backend.h

---@class Recording
---@field modes string
---@field guards Guards? nil once it can never fit again
---@field replay Replay?
---@field refusal string? in place of a replay: why the function runs for real

---@type table<Recording, boolean>
local alive = setmetatable({}, { __mode = "k" })

---After each cycle of the collector, frees the recordings of what it has collected.
local function watch_collector()
  getmetatable(newproxy(true)).__gc = function()
    for recording in pairs(alive) do
      if recording.guards:is_dead() then
        alive[recording], recording.guards, recording.replay = nil, nil, nil
      end
    end
    if next(alive) then watch_collector() end
  end
end

---The call's arguments and inputs, unless the trace was made for other kinds of tensor.
---@param trace Trace
---@param values any[] from its guards
---@return Tensor[] arguments
---@return Tensor[]? inputs
local function tensors_for(trace, values)
  local tensors = {}
  for i, symbol in ipairs(trace.arguments) do
    tensors[i] = values[symbol.at]
  end
  local gathered = inputs.gather(trace, tensors)
  return tensors, gathered and not next(inputs.aliased(trace, gathered)) and gathered or nil
end

---@param replay Replay
---@param values any[]
---@param tensors Tensor[]
---@param gathered Tensor[]
---@return table results
---@return Tensor[] made
local function run(replay, values, tensors, gathered)
  local effects = replay.trace.effects
  effects:prepare(values)
  local made = replay:run(tensors, gathered)
  return effects:apply(values, made), made
end

---@param recordings Recording[]
---@param i integer
local function bring_forward(recordings, i)
  if i > 1 then table.insert(recordings, 1, table.remove(recordings, i)) end
end

---@param trace Trace
---@return Plan
local function plan_for_devices(trace)
  return plan_of(trace, stages(trace.steps), tracing.is_deterministic and 0 or TIMES_ALGORITHMS)
end

---@class Cache
---@field fn function
---@field plan_for fun(trace: Trace): Plan
---@field recordings Recording[] the latest used come first
---@field pasts table see `State`
---@field calls integer
---@field recorded integer
---@field has_warned table<string, boolean> by format
local Cache = {}
Cache.__index = Cache

---@param format string
---@param ... any
function Cache:warn(format, ...)
  if self.has_warned[format] then return end
  self.has_warned[format] = true
  local info = type(self.fn) == "function" and debug.getinfo(self.fn, "S")
  local where = info and (" at %s:%d"):format(info.short_src, info.linedefined) or ""
  io.stderr:write(("neap.compile: the function%s %s\n"):format(where, format:format(...)))
end

---@param modes string
---@param arguments table
---@return table? results
---@return Tensor[]? made
function Cache:record(modes, arguments)
  local recordings = self.recordings
  for i = #recordings, 1, -1 do
    if not recordings[i].guards then table.remove(recordings, i) end
  end
  recordings[MOST_RECORDINGS] = nil
  local trace, values = trace_of(self.fn, arguments, self.pasts)
  local replay = not trace.refusal and replay_of(trace, self.plan_for(trace)) or nil
  local recording =
    { modes = modes, guards = trace.guards, replay = replay, refusal = trace.refusal }
  table.insert(recordings, 1, recording)
  if not next(alive) then watch_collector() end
  alive[recording], self.recorded = true, self.recorded + 1
  if self.recorded >= MOST_RECORDINGS and self.recorded > self.calls / 4 then
    self:warn(
      "has been recorded %d times in %d calls. Keep its shapes and branches fixed.",
      self.recorded,
      self.calls
    )
  end
  if replay then return run(replay, values, tensors_for(trace, values)) end
end

---@param arguments table
---@return table? results nil if the function must run for real
---@return Tensor[]? made the new tensors that are among them or were assigned
function Cache:call(arguments)
  local modes, recordings = tracing.modes(), self.recordings
  self.calls = self.calls + 1
  for i, each in ipairs(recordings) do
    local guards, replay = each.guards, each.replay
    local values = each.modes == modes and guards and guards:check(arguments)
    if values and replay then
      local tensors, gathered = tensors_for(replay.trace, values)
      if gathered then
        bring_forward(recordings, i)
        local results, made = run(replay, values, tensors, gathered)
        local omitted = replay.trace.effects.omitted
        if omitted then
          self:warn("does not repeat %s. To count calls, count outside it.", omitted)
        end
        return results, made
      end
    elseif values then
      bring_forward(recordings, i)
      return self:warn("runs without compiling, as %s.", each.refusal)
    end
  end
  return self:record(modes, arguments)
end

---@param fn function
---@param plan_for (fun(trace: Trace): Plan)? for tests
---@return function
return function(fn, plan_for)
  local cache =
    setmetatable({ fn = fn, recordings = {}, calls = 0, recorded = 0, has_warned = {} }, Cache)
  cache.plan_for, cache.pasts = plan_for or plan_for_devices, setmetatable({}, { __mode = "k" })
  return function(...)
    if tracing.current or core.detect_nan() or fields.are_watched() then return fn(...) end
    if levels.are_open() then return fn(...) end
    local mark, arguments = core.mark(), { n = select("#", ...), context = context.get(), ... }
    local ok, results, made = pcall(cache.call, cache, arguments)
    core.keep(mark, made)
    if not ok then error(results, 0) end
    if not results then return fn(...) end
    return core.spare(mark, unpack(results, 1, results.n))
  end
end
