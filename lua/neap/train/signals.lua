-- Lets a job finish its step when SIGINT or SIGTERM asks it to stop.
local check = require "neap.base.check"
local core = require "neap.core"

local signals = {}

---Calls `fn(...)`, during which those signals are only noted. The host then has its handlers back.
---@param fn function
---@param ... any
---@return any
function signals.catching(fn, ...)
  core.note_signals(true)
  local ok, result = pcall(fn, ...)
  core.note_signals(false)
  return check.conclude(ok, result)
end

---@return integer? number of the signal that has been noted
function signals.pending() return core.noted_signal() end

return signals
