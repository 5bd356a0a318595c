-- What the rest of the library tells `compile` while a function is being recorded.
local check = require "neap.base.check"

---@class Hooks
---@field preparations function[] run before each replay
---@field conditions (fun(): boolean)[] if one is false, the recording is out of date
---@field modules table<Module, boolean> those that were called

local tracing = {
  current = nil, ---@type Hooks?
  is_deterministic = true,
  revision = 0, -- raised when every recording goes out of date
  optimizers = setmetatable({}, { __mode = "k" }), ---@type table<Optimizer, Method>
}

---@return table<table, any> the `lr` of each optimizer and group
local function rates()
  local found = {}
  for opt in pairs(tracing.optimizers) do
    found[opt] = opt.lr
    for _, group in ipairs(opt.groups) do
      found[group] = rawget(group, "lr") or false
    end
  end
  return found
end

---Calls `fn(...)` with `hooks` as the current ones.
---@param hooks table
---@param fn function
---@param ... any
function tracing.run(hooks, fn, ...)
  hooks.preparations, hooks.conditions, hooks.modules = {}, {}, {}
  local before, has_set_rate, scales = rates(), false, {}
  for opt in pairs(tracing.optimizers) do
    scales[opt] = opt.lr_scale
  end
  tracing.current = hooks
  local ok, problem = pcall(fn, ...)
  tracing.current = nil
  for owner, lr in pairs(before) do
    has_set_rate = has_set_rate or (rawget(owner, "lr") or false) ~= lr
    owner.lr = lr or nil
  end
  for opt, scale in pairs(scales) do
    has_set_rate, opt.lr_scale = has_set_rate or opt.lr_scale ~= scale, scale
  end
  if not ok then error(problem, 0) end
  if has_set_rate then
    check.fail("compile", "a replay would not set lr or lr_scale; set it before the call")
  end
end

return tracing
