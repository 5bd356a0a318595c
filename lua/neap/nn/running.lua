-- Names the layer in which an error is being raised. It reads Lua's stack, so a call that succeeds
-- pays nothing.
local modules = require "neap.base.modules"
local paths = require "neap.nn.paths"

local LIBRARY = debug.getinfo(1, "S").source:match "^(.*)nn.running%.lua$"

---@return Module[] running those that are the first argument of one of neap's functions, innermost first
local function on_stack()
  local found = {}
  for level = 2, math.huge do
    local frame = debug.getinfo(level, "S")
    if not frame then break end
    local value = frame.source:sub(1, #LIBRARY) == LIBRARY and select(2, debug.getlocal(level, 1))
    if modules.is_module(value) and value ~= found[#found] then found[#found + 1] = value end
  end
  return found
end

---@return string? path from the outermost module that is running to the innermost that it owns
return function()
  local running, names = on_stack(), {}
  local owner = running[#running]
  for i = #running - 1, 1, -1 do
    local entry = paths.distinct(owner, function(value) return rawequal(value, running[i]) end)[1]
    if entry then
      names[#names + 1], owner = entry[1], running[i]
    end
  end
  return names[1] and table.concat(names, ".")
end
