-- A handler for xpcall: gives the message, and the calls in the user's code that led to it.
local system = require "neap.base.system"

local MOST_FRAMES, MOST_LEVELS = 12, 200

---@param message string
---@return string
local function with_advice(message)
  local kind, name = message:match "attempt to %a+ (%a+) '([%w_]+)' %(a nil value%)$"
  if kind ~= "field" and kind ~= "method" and kind ~= "global" then return message end
  local nearest = require("neap.tools.help").nearest(name, kind == "method")
  return nearest and ("%s; did you mean %s?"):format(message, nearest) or message
end

---@param problem any
---@return string
return function(problem)
  local ok, text = pcall(tostring, problem)
  local lines = { with_advice(ok and type(text) == "string" and text or "an error with no text") }
  local last
  for level = 2, MOST_LEVELS do
    local frame = debug.getinfo(level, "Sl")
    if not frame then break end
    local place = ("%s:%d"):format(frame.short_src, frame.currentline)
    local is_users = frame.currentline > 0 and frame.source:sub(1, #system.root) ~= system.root
    local is_told = place == last or lines[1]:sub(1, #place + 1) == place .. ":"
    if is_users and not is_told and #lines <= MOST_FRAMES then
      lines[#lines + 1], last = "  from " .. place, place
    end
  end
  return table.concat(lines, "\n")
end
