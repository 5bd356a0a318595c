-- Gives the second run under `recompute` the modules as the first one found them.
local check = require "neap.base.check"
local core = require "neap.core"

local fields = {}

---@alias Snapshot table<Module, table> the fields that each module had when it was first called

---@type Snapshot[] of the runs that are under way
local open = {}

---Whether a function given to `recompute` is running.
---@return boolean
function fields.are_watched() return open[1] ~= nil end

---@param snapshot Snapshot
---@param module Module
local function add(snapshot, module)
  if snapshot[module] then return end
  local copy = {}
  for key, value in pairs(module) do
    copy[key] = value
  end
  snapshot[module] = copy
end

---Comes before each call of a module.
---@param module Module
function fields.note(module)
  for i = 1, #open do
    add(open[i], module)
  end
end

---Cuts the tensors in a snapshot from their histories. Otherwise a module that stores a result would
---chain each step's graph to the one before.
---@param snapshot Snapshot
function fields.cut_histories(snapshot)
  for _, copy in pairs(snapshot) do
    for key, x in pairs(copy) do
      if check.is_tensor(x) and core.identity(x) ~= 0 and not x.is_leaf then
        copy[key] = core.pin(core.seal(x:detach()))
      end
    end
  end
end

---@param snapshot Snapshot
function fields.restore(snapshot)
  for module, copy in pairs(snapshot) do
    fields.note(module)
    for key in pairs(module) do
      rawset(module, key, nil)
    end
    for key, value in pairs(copy) do
      rawset(module, key, value)
    end
  end
end

---@param ... any
---@return any ...
local function close(...)
  open[#open] = nil
  return ...
end

---As `pcall(fn, ...)`, and meanwhile adds to `snapshot`. `fn` must not yield.
---@param snapshot Snapshot
---@param fn function
---@param ... any
---@return any ...
function fields.watch(snapshot, fn, ...)
  open[#open + 1] = snapshot
  return close(pcall(fn, ...))
end

return fields
