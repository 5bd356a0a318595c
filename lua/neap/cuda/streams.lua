-- Streams, whose work a GPU may overlap, and events, which mark a point in a stream's work.
local check = require "neap.base.check"
local core = require "neap.core"

local M = {}

local EXTRA_STREAMS = 15 -- beside the default one, which is number 0

---@class Event
---@field package mark userdata
local Event = {}
Event.__index = Event

---@class Stream
---@field device string
---@field package number integer
local Stream = {}
Stream.__index = Stream

---@param name string
---@param value any
---@param class table
local function need(name, value, class)
  if getmetatable(value) == class then return end
  local wanted = class == Event and "an event" or "a stream"
  check.fail(name, "expected %s, got %s (methods take a colon)", wanted, check.describe(value))
end

---Whether the GPU has passed this point.
---@return boolean
function Event:done()
  need("done", self, Event)
  return (core.reached(self.mark, false))
end

---Waits until it has.
function Event:synchronize()
  need("synchronize", self, Event)
  core.reached(self.mark, true)
end

---The GPU's seconds from `earlier` to this event. Waits for both.
---@param earlier Event
---@return number
function Event:since(earlier)
  need("since", self, Event)
  need("since", earlier, Event)
  earlier:synchronize()
  self:synchronize()
  return (core.elapsed(earlier.mark, self.mark))
end

---@param before integer
---@param ok boolean
---@param ... any
---@return any ...
local function go_back(before, ok, ...)
  core.use_stream(before)
  return check.conclude(ok, ...)
end

---Calls `fn(...)` with its GPU work queued on this stream.
---@param fn function
---@param ... any
---@return any ...
function Stream:run(fn, ...)
  need("run", self, Stream)
  check.argument("run", "fn", "callable", fn)
  return go_back(core.use_stream(self.number), pcall(fn, ...))
end

---Marks the end of the work queued so far.
---@return Event
function Stream:record()
  need("record", self, Stream)
  return setmetatable({ mark = core.record(self.device, self.number) }, Event)
end

---Holds back this stream's later work until an event, or the work now queued on another stream.
---@param other Event|Stream
function Stream:wait(other)
  need("wait", self, Stream)
  local event = getmetatable(other) == Stream and Stream.record(other --[[@as Stream]]) or other
  need("wait", event, Event)
  core.await(self.device, self.number, event.mark)
end

---Waits for the work queued on this stream.
function Stream:synchronize()
  need("synchronize", self, Stream)
  core.drain(self.device, self.number)
end

---@return string
function Stream:__tostring() return ("stream %d on %s"):format(self.number, self.device) end

---@param other Stream
---@return boolean
function Stream:__eq(other) return self.device == other.device and self.number == other.number end

---@param name string
---@param device string?
---@param number integer
---@return Stream
local function stream_on(name, device, number)
  device = check.argument(name, "device", "string", device or "cuda")
  local ok, found = pcall(core.describe, device)
  if not ok then check.fail(name, "%s", tostring(found):match "device: (.*)" or found) end
  if found == "cpu" then check.fail(name, "streams and events are for GPUs, not the cpu") end
  return setmetatable({ device = found, number = number }, Stream)
end

local made = 0

---A stream other than the default one. They are dealt in turn from a pool of 15.
---@param device string?
---@return Stream
function M.Stream(device)
  local stream = stream_on("Stream", device, made % EXTRA_STREAMS + 1)
  made = made + 1
  return stream
end

---@param device string?
---@return Stream
function M.current(device) return stream_on("current_stream", device, core.use_stream()) end

---Marks the end of the work queued so far on the current stream.
---@param device string?
---@return Event
function M.record(device) return stream_on("record", device, core.use_stream()):record() end

return M
