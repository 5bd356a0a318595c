-- A template's strings. Each byte may have a mark, which follows it through slicing, joining and
-- escaping, so that the output says where each of its bytes came from.
local budget = require "neap.tokenizer.jinja.budget"

local text = {}

---@class neap.Marked
---@field bytes string
---@field marks string one for each byte; "\0" is no mark
---@field is_safe boolean? it is Jinja's Markup, which escapes what is added to it

---@alias neap.Str string|neap.Marked

local MARKED, BOX_STEPS = { kind = "str" }, 16

---@param value neap.Str
---@return string
function text.bytes(value) return type(value) == "string" and value or value.bytes end

---@param value neap.Str
---@return string
function text.marks(value) return type(value) == "string" and ("\0"):rep(#value) or value.marks end

---@param bytes string
---@param marks string
---@param is_safe boolean?
---@return neap.Marked
function text.new(bytes, marks, is_safe)
  budget.spend(BOX_STEPS)
  return setmetatable({ bytes = bytes, marks = marks, is_safe = is_safe }, MARKED)
end

---@param value any
---@return boolean
function text.is_safe(value) return getmetatable(value) == MARKED and value.is_safe == true end

---@param value neap.Str
---@param first integer a byte
---@param last integer?
---@return neap.Str
function text.sub(value, first, last)
  local bytes = text.bytes(value):sub(first, last)
  budget.bytes(#bytes + 32)
  if type(value) == "string" then return bytes end
  return text.new(bytes, value.marks:sub(first, last), value.is_safe)
end

---@param parts neap.Str[]
---@param separator neap.Str?
---@return neap.Str
function text.join(parts, separator)
  separator = separator or ""
  local size, is_plain = #text.bytes(separator) * (#parts - 1), type(separator) == "string"
  for _, part in ipairs(parts) do
    size, is_plain = size + #text.bytes(part), is_plain and type(part) == "string"
  end
  budget.bytes(math.max(size, 0))
  budget.spend(#parts)
  if is_plain then
    return table.concat(parts, separator --[[@as string]])
  end
  local bytes, marks = {}, {}
  for i, part in ipairs(parts) do
    bytes[i], marks[i] = text.bytes(part), text.marks(part)
  end
  return text.new(
    table.concat(bytes, text.bytes(separator)),
    table.concat(marks, text.marks(separator))
  )
end

---@param value neap.Str
---@param count integer
---@return neap.Str
function text.rep(value, count)
  count = text.bytes(value) == "" and 0 or math.max(count, 0)
  budget.bytes(#text.bytes(value) * count)
  if type(value) == "string" then return value:rep(count) end
  return text.new(value.bytes:rep(count), value.marks:rep(count), value.is_safe)
end

---Iterates over the runs of equal bytes in `marks`.
---@param marks string
---@return function runs which gives the first byte of each, the last, and the mark
function text.runs(marks)
  local last = 0
  return function()
    local first, mark = last + 1, marks:byte(last + 1)
    last = first
    while mark and marks:byte(last + 1) == mark do
      last = last + 1
    end
    return mark and first, last, mark
  end
end

---As `string.gsub`, for a pattern that matches one character.
---@param value neap.Str
---@param pattern string
---@param replace fun(character: string): string?
---@return neap.Str
function text.gsub(value, pattern, replace)
  local size = #text.bytes(value)
  budget.bytes(size)
  local function paid(character)
    local result = replace(character) or character
    size = size + #result - #character
    budget.spend(2)
    if #result > #character then budget.check(size) end
    return result
  end
  if type(value) == "string" then return (value:gsub(pattern, paid)) end
  local bytes, marks = {}, {}
  for first, last, mark in text.runs(value.marks) do
    budget.spend(BOX_STEPS)
    bytes[#bytes + 1] = value.bytes:sub(first, last):gsub(pattern, paid)
    marks[#bytes] = string.char(mark):rep(#bytes[#bytes])
  end
  return text.new(table.concat(bytes), table.concat(marks), value.is_safe)
end

---@param value neap.Str
---@param change fun(mark: integer): integer
---@return neap.Str
function text.remark(value, change)
  local marks = {}
  budget.bytes(#text.bytes(value))
  for first, last, mark in text.runs(text.marks(value)) do
    marks[#marks + 1] = string.char(change(mark)):rep(last - first + 1)
  end
  return text.new(text.bytes(value), table.concat(marks))
end

---The first place of `part` in `bytes`, from `at` on.
---@param bytes string
---@param part string
---@param at integer
---@return integer?
function text.find(bytes, part, at)
  local head = part:sub(1, 32) -- a long part is paid for at each near miss
  while at <= #bytes + 1 do
    local found = bytes:find(head, at, true)
    budget.bytes((found or #bytes + 1) - at + #part)
    if not found or #part == #head or bytes:sub(found, found + #part - 1) == part then
      return found
    end
    at = found + 1
  end
end

return text
