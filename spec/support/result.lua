-- The values of a line of Lua, as the comments in docs/reference/examples.md give them.
local neap = require "neap"

local function text(value)
  if neap.is_tensor(value) then return text(value:totable()) end
  if type(value) == "number" then return value == 0 and "0" or ("%.4g"):format(value) end
  if type(value) ~= "table" then return tostring(value) end
  local parts = {}
  for i, part in ipairs(value) do
    parts[i] = text(part)
  end
  return "{" .. table.concat(parts, ", ") .. "}"
end

return function(code)
  return text({ assert(load("return " .. code, code, "t", { neap = neap }))() }):sub(2, -2)
end
