-- Any value as text, for the prompt.
local check = require "neap.base.check"
local module = require "neap.nn.module"

local MOST_ENTRIES, DEEPEST, WIDTH = 40, 3, 76

---@param value table
---@return any[] keys those of its list in order, then the others by name
local function keys_of(value)
  local keys, others = {}, {}
  while rawget(value, #keys + 1) ~= nil do
    keys[#keys + 1] = #keys + 1
  end
  for key in next, value do
    if keys[key] == nil then others[#others + 1] = key end
  end
  table.sort(others, function(a, b) return tostring(a) < tostring(b) end)
  for _, key in ipairs(others) do
    keys[#keys + 1] = key
  end
  return keys
end

---@param value any
---@param depth integer 0 for a value that is not inside a table
---@return string
local function show(value, depth)
  if depth > 0 and type(value) == "string" then
    return (("%q"):format(value:sub(1, 200)):gsub("\\\n", "\\n")) .. (#value > 200 and "..." or "")
  elseif depth > 0 and check.is_tensor(value) then
    local kind = ("%s %s on %s"):format(value.dtype, check.shape_text(value.shape), value.device)
    return ("<%s>"):format(kind)
  elseif depth > 0 and module.is_module(value) then
    return ("<%s>"):format(module.name(value))
  elseif type(value) ~= "table" or rawget(debug.getmetatable(value) or {}, "__tostring") then
    return tostring(value)
  elseif next(value) == nil or depth >= DEEPEST then
    return next(value) == nil and "{}" or "{...}"
  end
  local keys, parts = keys_of(value), {}
  for i = 1, math.min(#keys, MOST_ENTRIES) do
    local key = keys[i]
    local is_name = type(key) == "string" and key:find "^[%a_][%w_]*$"
    local label = key == i and "" or (is_name and key or "[" .. show(key, DEEPEST) .. "]") .. " = "
    parts[i] = label .. show(rawget(value, key), depth + 1)
  end
  if #keys > #parts then parts[#parts + 1] = ("... %d more"):format(#keys - #parts) end
  local line = "{ " .. table.concat(parts, ", ") .. " }"
  if #line + 2 * depth <= WIDTH and not line:find "\n" then return line end
  return "{\n  " .. table.concat(parts, ",\n"):gsub("\n", "\n  ") .. "\n}"
end

---@param values { n: integer }
---@return string
return function(values)
  local parts = {}
  for i = 1, values.n do
    parts[i] = show(values[i], 0)
  end
  return table.concat(parts, table.concat(parts):find "\n" and "\n" or "\t")
end
