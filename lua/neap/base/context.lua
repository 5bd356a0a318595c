-- A value that a call leaves for all the code under it in the same coroutine. A model's mask reaches
-- its attention layers this way, through wrappers that pass on only their input.
local check = require "neap.base.check"

local context = {}

local MAIN = {}

---@type table<thread|table, any>
local value_of = setmetatable({}, { __mode = "k" })

---@return any
function context.get() return value_of[coroutine.running() or MAIN] end

---@param before any
---@param ... any
---@return any ...
local function restore(before, ...)
  value_of[coroutine.running() or MAIN] = before
  return check.conclude(...)
end

---Calls `fn(...)`, during which `get` gives `value`.
---@param value any
---@param fn any that can be called
---@param ... any
---@return any ...
function context.run(value, fn, ...)
  local before = context.get()
  if value == before then return fn(...) end
  value_of[coroutine.running() or MAIN] = value
  return restore(before, pcall(fn, ...))
end

return context
