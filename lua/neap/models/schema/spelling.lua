-- Reads the characters of a JSON string a byte at a time: UTF-8, escapes and surrogate pairs.
local LAST = 0x10FFFF

local ESCAPES = { ['"'] = 34, ["\\"] = 92, ["/"] = 47, b = 8, f = 12, n = 10, r = 13, t = 9 }
local SMALLEST = { 0x80, 0x800, 0x10000 } -- for each count of continuation bytes

---A character that has begun. It will be in `low..high`, or in `low2..high2` as a surrogate pair.
---@class neap.Partial
---@field form "utf8"|"escape"|"hex"
---@field value integer of its digits so far
---@field left integer digits or bytes to come
---@field lead integer? the first of a surrogate pair, once it is read
---@field low integer
---@field high integer
---@field low2 integer?
---@field high2 integer?

---@param value integer
---@param left integer
---@param low integer the least that so many bytes may spell
---@return neap.Partial|integer?
local function utf8(value, left, low)
  local first = value * 64 ^ left
  local high = math.min(first + 64 ^ left - 1, LAST)
  low = math.max(low, first)
  if low <= 0xDFFF and high >= 0xD800 then high = 0xD7FF end
  if low > high then return nil end
  return left == 0 and value
    or { form = "utf8", value = value, left = left, low = low, high = high }
end

---@param lead integer
---@param trail integer
---@return integer
local function paired(lead, trail) return 0x10000 + (lead - 0xD800) * 1024 + trail - 0xDC00 end

---@param value integer
---@param left integer 5 and 6 stand for the "u" and the backslash of a pair's second half
---@param lead integer?
---@return neap.Partial|integer?
local function hex(value, left, lead)
  local low = value * 16 ^ left
  local high = math.min(low + 16 ^ left - 1, 0xFFFF)
  local partial = { form = "hex", value = value, left = left, lead = lead }
  if lead then
    low, high = paired(lead, math.max(low, 0xDC00)), paired(lead, math.min(high, 0xDFFF))
  elseif low <= 0xDBFF and high >= 0xD800 then
    if left == 0 then return hex(0, 6, value) end
    partial.low2, partial.high2 =
      paired(math.max(low, 0xD800), 0xDC00), paired(math.min(high, 0xDBFF), 0xDFFF)
    high = high == 0xFFFF and high or 0xD7FF
  elseif low >= 0xDC00 and high <= 0xDFFF then
    return nil
  end
  if low > high and not partial.low2 then return nil end
  partial.low, partial.high = low, high
  return left == 0 and low or partial
end

---@param partial neap.Partial? nil between characters
---@param byte integer not a closing quote
---@return neap.Partial|integer? result a code point if the byte completes one, and nil if it is wrong
return function(partial, byte)
  if not partial then
    if byte == 92 then return { form = "escape", value = 0, left = 0, low = 0, high = LAST } end
    if byte < 0x80 then return byte >= 32 and byte or nil end
    local left = byte >= 0xF0 and 3 or byte >= 0xE0 and 2 or 1
    return byte >= 0xC0 and byte < 0xF8 and utf8(byte % 2 ^ (6 - left), left, SMALLEST[left]) or nil
  end
  local value, left, character = partial.value, partial.left, string.char(byte)
  if partial.form == "utf8" then
    return byte >= 0x80 and byte < 0xC0 and utf8(value * 64 + byte % 64, left - 1, partial.low)
      or nil
  elseif partial.form == "escape" then
    return character == "u" and hex(0, 4) or ESCAPES[character]
  elseif left > 4 then
    return character == (left == 6 and "\\" or "u") and hex(0, left - 1, partial.lead) or nil
  end
  return character:find "%x" and hex(value * 16 + tonumber(character, 16), left - 1, partial.lead)
    or nil
end
