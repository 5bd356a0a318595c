-- Characters as Python sees them. Past ASCII, their classes and cases come from utf8proc.
local budget = require "neap.tokenizer.jinja.budget"
local ffi = require "ffi"
local libraries = require "neap.base.libraries"
local text = require "neap.tokenizer.jinja.text"
local utf8 = require "neap.base.utf8"

ffi.cdef [[
  const char *neap_category(int32_t code) __asm__("utf8proc_category_string");
  int32_t neap_lower(int32_t code) __asm__("utf8proc_tolower");
  int32_t neap_upper(int32_t code) __asm__("utf8proc_toupper");
]]

local unicode = {}

---@param character string
---@return integer
function unicode.code(character)
  local code = character:byte() % (#character == 1 and 128 or 2 ^ (7 - #character))
  for i = 2, #character do
    code = code * 64 + character:byte(i) % 64
  end
  return code
end

---@param code integer
---@return string
function unicode.character(code)
  if code < 128 then return string.char(code) end
  local tail, room = "", 64
  while code >= room do
    tail, code, room = string.char(128 + code % 64) .. tail, math.floor(code / 64), room / 2
  end
  return string.char(256 - 2 * room + code) .. tail
end

---Python's white space.
---@type table<string, boolean>
unicode.SPACES = {}
for first, last in ("9-d 1c-20 85 a0 1680 2000-200a 2028-2029 202f 205f 3000"):gmatch "(%x+)-?(%x*)" do
  for code = tonumber(first, 16), tonumber(last, 16) or tonumber(first, 16) do
    unicode.SPACES[unicode.character(code)] = true
  end
end

---@param bytes string
---@param at integer
---@return string character that starts there, or ""
function unicode.at(bytes, at)
  local lead = bytes:byte(at) or 0
  return bytes:sub(at, at + (lead < 192 and 0 or lead < 224 and 1 or lead < 240 and 2 or 3))
end

---@param bytes string
---@param last integer
---@return string character that ends there, or ""
function unicode.before(bytes, last)
  local first = last
  while first > 1 and bytes:byte(first) >= 128 and bytes:byte(first) < 192 do
    first = first - 1
  end
  return bytes:sub(first, last)
end

---@param bytes string
---@param at integer
---@param set table<string, boolean>
---@return integer first byte from `at` on whose character is not in the set
function unicode.skip(bytes, at, set)
  while set[unicode.at(bytes, at)] do
    at = at + #unicode.at(bytes, at)
  end
  return at
end

---@param bytes string
---@param last integer
---@param set table<string, boolean>
---@return integer last byte up to `last` whose character is not in the set
function unicode.skip_back(bytes, last, set)
  while set[unicode.before(bytes, last)] do
    last = last - #unicode.before(bytes, last)
  end
  return last
end

---@param bytes string
---@return integer
function unicode.length(bytes)
  budget.bytes(#bytes)
  local count = 0
  for i = 1, #bytes do
    count = count + (math.floor(bytes:byte(i) / 64) == 2 and 0 or 1)
  end
  return count
end

---@param bytes string
---@param count integer
---@return integer byte that follows so many characters
function unicode.offset(bytes, count)
  local at = 1
  for _ = 1, count do
    local lead = bytes:byte(at)
    at = at + (lead < 192 and 1 or lead < 224 and 2 or lead < 240 and 3 or 4)
  end
  return at
end

---@param value neap.Str
---@return neap.Str[]
function unicode.characters(value)
  local characters = {}
  for first, after in text.bytes(value):gmatch("()" .. utf8.CHARACTER .. "()") do
    ---@cast first any
    characters[#characters + 1] = text.sub(value, first, after - 1)
  end
  return characters
end

---@return any
local function library() return libraries.open("render", "utf8proc") end

---@param character string
---@return string category such as "Lu"; in ASCII, "Po" stands for all but letters and digits
function unicode.category(character)
  if #character > 1 then return ffi.string(library().neap_category(unicode.code(character))) end
  return character:find "[a-z]" and "Ll"
    or character:find "[A-Z]" and "Lu"
    or character:find "[0-9]" and "Nd"
    or "Po"
end

---@param character string
---@return boolean
function unicode.is_cased(character) return unicode.category(character):find "L[ult]" ~= nil end

-- Ranges with letters whose capitals are several letters, or differ in a title.
local IRREGULAR =
  "149 1c4-1cc 1f0-1f3 390 3b0 587 10d0-10ff 1e96-1e9a 1f50-1f56 1f80-1fff fb00-fb17"

---@param character string
---@param is_title boolean?
---@return string
function unicode.upper(character, is_title)
  if #character == 1 then return character:upper() end
  if character == "ß" then return is_title and "Ss" or "SS" end
  local code = unicode.code(character)
  for first, last in IRREGULAR:gmatch "(%x+)-?(%x*)" do
    if code >= tonumber(first, 16) and code <= (tonumber(last, 16) or tonumber(first, 16)) then
      budget.refuse("the capital of U+%04X", code)
    end
  end
  budget.spend(16)
  return unicode.character(library().neap_upper(code))
end

---Whether the next letter one way, past accents and apostrophes, has a case.
---@param bytes string
---@param at integer
---@param way 1|-1
---@return boolean
local function meets_cased(bytes, at, way)
  local character
  repeat
    budget.spend(4)
    character = (way == 1 and unicode.at or unicode.before)(bytes, at)
    at = at + way * #character
    local is_ignored = character:find "^['.:^`]"
      or character == "’"
      or character == "·"
      or ("Mn Me Cf Lm Sk"):find(unicode.category(character))
  until not is_ignored
  return unicode.is_cased(character)
end

---@param character string
---@param bytes string the text that it is in, since a sigma that ends a word has its own form
---@param at integer
---@return string
function unicode.lower(character, bytes, at)
  if #character == 1 then return character:lower() end
  if character == "İ" then return "i\204\135" end
  if character == "Σ" and meets_cased(bytes, at - 1, -1) and not meets_cased(bytes, at + 2, 1) then
    return "ς"
  end
  return unicode.character(library().neap_lower(unicode.code(character)))
end

return unicode
