-- Completes variables, fields and methods. It calls nothing that the user wrote.
local check = require "neap.base.check"
local methods = require "neap.tensor"

local M = {}

local TENSOR_FIELDS = { "shape", "ndim", "dtype", "device", "requires_grad", "is_leaf", "grad" }

---Everything that indexing a value can reach.
---@param value any
---@return table
local function members(value)
  local found = {}
  if check.is_tensor(value) then
    for _, name in ipairs(TENSOR_FIELDS) do
      found[name] = select(2, pcall(function() return value[name] end)) or false
    end
    value = methods
  end
  for _ = 1, 16 do -- a chain of metatables may be a ring
    for key, member in next, type(value) == "table" and value or {} do
      if found[key] == nil then found[key] = member end
    end
    local metatable = debug.getmetatable(value)
    value = metatable and rawget(metatable, "__index")
  end
  return found
end

---The value of a path such as `model.blocks[1].weight`.
---@param session neap.Session
---@param path string
---@return any
function M.resolve(session, path)
  local first, rest = path:match "^([%w_]*)(.*)$"
  local value = session:get(first)
  for key in rest:gmatch "[%w_]+" do
    if not (check.is_tensor(value) and tonumber(key)) then
      value = members(value)[tonumber(key) or key]
    end
  end
  return value
end

---@param session neap.Session
---@param before string the text before the word
---@return table candidates by name
local function candidates(session, before)
  local mark = before:match "[^.]([.:])$"
  if not mark then
    local found = members(_G)
    for name in pairs(session.cells) do
      found[name] = true
    end
    for name in pairs(before:find "^%s*%?" and require "neap" or {}) do
      found[name] = true
    end
    return found
  end
  -- What a call gives is unknown until it runs, and is most often a tensor.
  if before:find "[)}]:$" then return methods end
  local found = members(M.resolve(session, before:match "([%w_.%[%]]*).$"))
  for name, value in pairs(found) do
    if mark == ":" and type(value) ~= "function" then found[name] = nil end
  end
  return found
end

---@param session neap.Session
---@param text string the line up to the cursor
---@return string rest what all the choices add to it
---@return string[] choices
function M.line(session, text)
  if not text:find "%S$" then return "  ", {} end -- indentation
  local start = #text - #text:reverse():match "^[%w_]*"
  local word, choices = text:sub(start + 1), {}
  for name in pairs(candidates(session, text:sub(1, start):sub(-200))) do
    if type(name) == "string" and name:find "^_?%a[%w_]*$" and name:sub(1, #word) == word then
      choices[#choices + 1] = name
    end
  end
  table.sort(choices)
  local shared = choices[1] or word
  while #choices > 0 and choices[#choices]:sub(1, #shared) ~= shared do
    shared = shared:sub(1, -2)
  end
  return shared:sub(#word + 1), choices
end

return M
