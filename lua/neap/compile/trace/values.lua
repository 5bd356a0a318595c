-- The Lua values that go into and come out of a compiled function.
local check = require "neap.base.check"
local core = require "neap.core"

local values = {}

local MOST_VALUES, DEEPEST = 4096, 16

---@param value any
---@return boolean
function values.is_plain_table(value) return type(value) == "table" and not getmetatable(value) end

local numbers, count = setmetatable({}, { __mode = "k" }), 0

---Text that differs for tensors that show other memory or are other leaves.
---@param x Tensor
---@return string
function values.identity(x)
  local storage, leaf = core.identity(x)
  return storage == 0 and "freed"
    or ("%d %d %d"):format(storage, leaf, select(2, core.memory_of(x)))
end

---Text that differs for different values. Tables and functions are told apart by identity.
---@param value any
---@return string
function values.word(value)
  local kind = type(value)
  if kind == "number" then return ("%a"):format(value) end
  if kind == "string" then return #value .. '"' .. value end
  if kind == "nil" or kind == "boolean" then return tostring(value) end
  if check.is_tensor(value) then return values.identity(value) end
  if not numbers[value] then
    count = count + 1
    numbers[value] = "#" .. count
  end
  return numbers[value]
end

---@param t table
---@return any[] keys the list's in order, then the others in a fixed one
local function keys_of(t)
  local keys, others = {}, {}
  for i in ipairs(t) do
    keys[i] = i
  end
  for key in pairs(t) do
    if not keys[key] then others[#others + 1] = key end
  end
  table.sort(others, function(a, b) return values.word(a) < values.word(b) end)
  for _, key in ipairs(others) do
    keys[#keys + 1] = key
  end
  return keys
end

---A copy of a plain table and those within it, with each tensor replaced.
---@param root table
---@param replace fun(x: Tensor): any
---@param words string[]? gets a description of everything else
---@return table
function values.map(root, replace, words)
  local seen = 0
  local function map(value, depth)
    seen = seen + 1
    if seen > MOST_VALUES or depth > DEEPEST then
      check.fail(
        "compile",
        "arguments and results may hold %d values, in tables %d deep",
        MOST_VALUES,
        DEEPEST
      )
    end
    if check.is_tensor(value) then return replace(value) end
    if not values.is_plain_table(value) then
      if words then words[#words + 1] = values.word(value) end
      return value
    end
    local copy = {}
    for _, key in ipairs(keys_of(value)) do
      if words then words[#words + 1] = depth .. ":" .. values.word(key) end
      copy[key] = map(value[key], depth + 1)
    end
    return copy
  end
  return map(root, 0)
end

---@param ... any
---@return table
function values.pack(...) return { n = select("#", ...), ... } end

return values
