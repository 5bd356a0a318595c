-- Parses the regular part of ECMAScript's regular expressions, which JSON Schema's `pattern` uses.
local dfa = require "neap.models.schema.dfa"

local MOST_DEPTH = 64

---@alias neap.CodeSet integer[][] the lowest and highest of each range

---@class neap.Regex
---@field kind "set"|"^"|"$"|"sequence"|"choice"|"repeat"
---@field [integer] neap.Regex
---@field set neap.CodeSet?
---@field least number?
---@field most number?

---@param set neap.CodeSet
---@return neap.CodeSet
local function complement(set)
  table.sort(set, function(a, b) return a[1] < b[1] end)
  local others, low = {}, 0
  for _, range in ipairs(set) do
    others[#others + 1] = range[1] > low and { low, range[1] - 1 } or nil
    low = math.max(low, range[2] + 1)
  end
  others[#others + 1] = low <= dfa.LAST and { low, dfa.LAST } or nil
  return others
end

local CLASSES = {
  d = { { 48, 57 } },
  w = { { 48, 57 }, { 65, 90 }, { 95, 95 }, { 97, 122 } },
  s = { { 9, 13 }, { 0x2000, 0x200A }, { 0x2028, 0x2029 } },
}
for _, code in ipairs { 32, 0xA0, 0x1680, 0x202F, 0x205F, 0x3000, 0xFEFF } do
  table.insert(CLASSES.s, { code, code })
end
CLASSES.D, CLASSES.W, CLASSES.S =
  complement(CLASSES.d), complement(CLASSES.w), complement(CLASSES.s)
local DOT = complement { { 10, 10 }, { 13, 13 }, { 0x2028, 0x2029 } }
local CONTROLS = { t = 9, n = 10, v = 11, f = 12, r = 13 }
local REPEATS = { ["*"] = { 0, math.huge }, ["+"] = { 1, math.huge }, ["?"] = { 0, 1 } }

---@class neap.RegexReader
---@field text string
---@field at integer
---@field fail fun(format: string, ...): any
local Reader = {}
Reader.__index = Reader

---@param pattern string of Lua's, with no captures
---@return string? text that it matches next, which is then passed
function Reader:take(pattern)
  local found = self.text:match("^" .. pattern, self.at)
  self.at = self.at + #(found or "")
  return found
end

function Reader:refuse()
  local rest = self.text:sub(self.at):match "^.?.?.?[\128-\191]*"
  return self.fail("the pattern '%s' is malformed or not supported at '%s'", self.text, rest)
end

---@return neap.CodeSet set of one character or escape
---@return integer? code if it is one character
function Reader:character()
  local class = self:take "\\[dwsDWS]"
  if class then return CLASSES[class:sub(2)] end
  local hex = self:take "\\x%x%x" or self:take "\\u%x%x%x%x"
  local control = not hex and self:take "\\[tnvfr]"
  local code = hex and tonumber(hex:sub(3), 16) or control and CONTROLS[control:sub(2)]
  if not code then
    local text = self:take "\\[%p ]" or self:take "[^\\][\128-\191]*" or self:refuse()
    code = table.remove(dfa.codes(text))
  end
  if code >= 0xD800 and code <= 0xDFFF then self:refuse() end
  return { { code, code } }, code
end

---@return neap.CodeSet set after a "["
function Reader:class()
  local set, is_negated = {}, self:take "%^"
  if self.text:find("^%]", self.at) then self:refuse() end -- dialects disagree
  while not self:take "%]" do
    local ranges, low = self:character()
    if self.text:find("^%-[^%]]", self.at) and low and self:take "%-" then
      local _, high = self:character()
      ranges = { { low, high and high >= low and high or self:refuse() } }
    end
    for _, range in ipairs(ranges) do
      set[#set + 1] = range
    end
  end
  return is_negated and complement(set) or set
end

---@param depth integer
---@return neap.Regex
function Reader:atom(depth)
  local is_group = self:take "%(%?:" or self:take "%(%?P?<[%w_]+>"
  if not is_group and self.text:find("^%(?[*+?{]", self.at) then self:refuse() end
  if is_group or self:take "%(" then
    local inner = self:choice(depth + 1)
    return self:take "%)" and inner or self:refuse()
  end
  local set = self:take "%." and DOT or self:take "%[" and self:class() or self:character()
  return { kind = "set", set = set }
end

---@param depth integer
---@return neap.Regex
function Reader:term(depth)
  local anchor = self:take "[%^$]"
  if anchor then return { kind = anchor } end
  local atom = self:atom(depth)
  local mark = self:take "[*+?]" or self:take "{%d+,?%d*}"
  if not mark then return atom end
  local least, comma, most = mark:match "(%d+)(,?)(%d*)"
  local range = REPEATS[mark]
    or { tonumber(least), tonumber(comma == "" and least or most) or math.huge }
  if range[1] > range[2] then self:refuse() end
  self:take "%?" -- laziness does not change what matches
  return { atom, kind = "repeat", least = range[1], most = range[2] }
end

---@param depth integer
---@return neap.Regex
function Reader:choice(depth)
  if depth > MOST_DEPTH then self.fail("a pattern nests more than %d groups", MOST_DEPTH) end
  local choice = { kind = "choice" }
  repeat
    local sequence = { kind = "sequence" }
    while self.text:find("^[^|)]", self.at) do
      sequence[#sequence + 1] = self:term(depth)
    end
    choice[#choice + 1] = sequence
  until not self:take "|"
  return choice
end

---@param text string
---@param fail fun(format: string, ...): any
---@return neap.Regex
return function(text, fail)
  local reader = setmetatable({ text = text, at = 1, fail = fail }, Reader)
  local regex = reader:choice(0)
  return reader.at > #text and regex or reader:refuse()
end
