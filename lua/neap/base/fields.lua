-- Gives the second run under `recompute` the modules as the first one found them.
local check = require "neap.base.check"
local core = require "neap.core"
local modules = require "neap.base.modules"

local fields = {}

---The fields that each module had when it was first called.
---@alias Snapshot table<Module, { copy: table, put_back: fun() }>

---Those of the runs that are under way. Each run makes a new list, which `compile` then takes for the
---library's own.
---@type Snapshot[]
local open = {}

---Whether a function given to `recompute` is running.
---@return boolean
function fields.are_watched() return open[1] ~= nil end

---`compile` follows a module's call to here, and so into `put_back`, whose writes it must see.
---@param snapshot Snapshot
---@param module Module
local function add(snapshot, module)
  if snapshot[module] then return end
  local copy = {}
  for key, value in pairs(module) do
    copy[key] = value
  end
  local function put_back()
    fields.note(module)
    for key in pairs(module) do
      if copy[key] == nil then rawset(module, key, nil) end
    end
    for key, value in pairs(copy) do
      if not rawequal(rawget(module, key), value) then rawset(module, key, value) end
    end
  end
  snapshot[module] = { copy = copy, put_back = put_back }
end

---Comes before each call of a module.
---@param module Module
function fields.note(module)
  for i = 1, #open do
    add(open[i], module)
  end
end

---Calls `note` on the modules among a function's arguments, as the `self` of a method is.
---@param note fun(module: Module)
---@param ... any
function fields.note_among(note, ...)
  for i = 1, select("#", ...) do
    if modules.is_module((select(i, ...))) then note((select(i, ...))) end
  end
end

---Cuts the tensors in a snapshot from their histories. Otherwise a module that stores a result would
---chain each step's graph to the one before.
---@param snapshot Snapshot
function fields.cut_histories(snapshot)
  for _, entry in pairs(snapshot) do
    for key, x in pairs(entry.copy) do
      if check.is_tensor(x) and core.identity(x) ~= 0 and not x.is_leaf then
        entry.copy[key] = core.pin(core.seal(x:detach()))
      end
    end
  end
end

---@param snapshot Snapshot
function fields.restore(snapshot)
  for _, entry in pairs(snapshot) do
    entry.put_back()
  end
end

---@param outer Snapshot[]
---@param ... any
---@return any ...
local function close(outer, ...)
  open = outer
  return ...
end

---As `pcall(fn, ...)`, and meanwhile adds to `snapshot`. `fn` must not yield.
---@param snapshot Snapshot
---@param fn function
---@param ... any
---@return any ...
function fields.watch(snapshot, fn, ...)
  local outer = open
  open = { snapshot, unpack(outer) }
  fields.note_among(fields.note, ...)
  return close(outer, pcall(fn, ...))
end

return fields
