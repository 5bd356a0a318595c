-- What the rest of the library tells `compile` while a function is being recorded.
local check = require "neap.base.check"
local core = require "neap.core"

---@class Hooks
---@field preparations function[] run before each replay
---@field keeps_graph boolean? a backward pass retained its graph
---@field lessons table lasts from one try at a recording to the next
---@field learns boolean? another try will be better for them
---@field followed fun(fn: function): function has the recording follow a function that the core calls
---@field refuse fun(reason: string) stops the recording, as the function must run for real

local tracing = {
  current = nil, ---@type Hooks?
  is_deterministic = true,
  revision = 0, -- raised when every recording goes out of date
  optimizers = setmetatable({}, { __mode = "k" }), ---@type table<Optimizer, Method>
  ---For a table, the keys whose numbers are inputs from the first recording on.
  varying = setmetatable({}, { __mode = "k" }), ---@type table<table, table<string, boolean>>
}

---Text that differs between calls whose ops would be recorded differently.
---@return string
function tracing.modes()
  local recording, autocast, is_float8 = core.modes()
  return ("%s %s %s %s %d"):format(
    recording,
    is_float8 and "float8" or autocast,
    core.matmul_mode(),
    tracing.is_deterministic,
    tracing.revision
  )
end

---A float64 tensor of a number, which must not be written to. In a recording it launches nothing.
---@param value number
---@param device string
---@return Tensor
function tracing.scalar(value, device) return core.ops.full(value, "float64", device) end

---Gives `find(root, accepts)`, which searches a module and the tables in it. A recording then depends
---on the ways to what `accepts`, and not on all that the search looked at.
---@generic T
---@param find fun(root: Module, accepts: function): T
---@param root Module
---@param accepts fun(value: any): boolean?
---@return T
function tracing.search(find, root, accepts) return find(root, accepts) end

---Calls `fn(...)` with `hooks` as the current ones.
---@param hooks table
---@param fn function
---@param ... any
function tracing.run(hooks, fn, ...)
  hooks.preparations, tracing.current = {}, hooks
  local ok, problem = pcall(fn, ...)
  tracing.current = nil
  check.conclude(ok, problem)
end

return tracing
