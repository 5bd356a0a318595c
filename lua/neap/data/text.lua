-- Reads text files as people save them, and gives clean UTF-8.
local check = require "neap.base.check"

local text = {}

local BYTE_ORDER_MARK = "\239\187\191"

---@param code integer
---@return string
local function utf8_of(code)
  if code < 0x80 then return string.char(code) end
  local tail, lead = "", 0x80
  repeat
    tail, code, lead = string.char(0x80 + code % 64) .. tail, math.floor(code / 64), 0x80 + lead / 2
  until code < (256 - lead) / 2
  return string.char(lead + code) .. tail
end

---Matches one character of valid UTF-8, or the bytes of one flaw.
text.CHARACTER = "[%z\1-\127\192-\255][\128-\191]*"

local SEQUENCES = {
  "^[\194-\223][\128-\191]()",
  "^\224[\160-\191][\128-\191]()",
  "^[\225-\236\238\239][\128-\191][\128-\191]()",
  "^\237[\128-\159][\128-\191]()",
  "^\240[\144-\191][\128-\191][\128-\191]()",
  "^[\241-\243][\128-\191][\128-\191][\128-\191]()",
  "^\244[\128-\143][\128-\191][\128-\191]()",
}

---@param bytes string
---@return integer? position of the first byte that is not UTF-8
function text.find_flaw(bytes)
  local at = bytes:find "[\128-\255]"
  while at do
    local after
    for _, sequence in ipairs(SEQUENCES) do
      after = after or bytes:match(sequence, at)
    end
    if not after then return at end
    at = bytes:find("[\128-\255]", after)
  end
end

---@param bytes string
---@param is_big_endian boolean
---@return string? nil if it is not UTF-16
local function from_utf16(bytes, is_big_endian)
  local high
  local decoded = bytes:gsub("..", function(pair)
    local first, second = pair:byte(1, 2)
    local unit = is_big_endian and first * 256 + second or second * 256 + first
    local before = high
    high = unit >= 0xD800 and unit < 0xDC00 and unit
    if before and unit >= 0xDC00 and unit < 0xE000 then
      return utf8_of(0x10000 + (before - 0xD800) * 1024 + unit - 0xDC00)
    end
    return before and "\255" or high and "" or utf8_of(unit)
  end)
  return #bytes % 2 == 0 and not high and not text.find_flaw(decoded) and decoded or nil
end

-- Where Windows-1252, which is what "Latin-1" files mostly are, has other characters from 0x80 on.
local WINDOWS = {}
for character in
  ("€?‚ƒ„…†‡ˆ‰Š‹Œ?Ž??‘’“”•–—˜™š›œ?žŸ"):gmatch(
    text.CHARACTER
  )
do
  WINDOWS[#WINDOWS + 1] = character ~= "?" and character
end

---@param byte string
---@return string
local function from_windows(byte) return WINDOWS[byte:byte() - 0x7F] or utf8_of(byte:byte()) end

---Explains why text that is not UTF-8 should not be taken for Latin-1 either.
---@param bytes string
---@param flaw integer the first
---@return string? problem
local function doubt_latin1(bytes, flaw)
  local sound, flawed, high, crowded = 0, 0, 0, 0
  for run in bytes:gmatch "[\128-\255]+" do
    if text.find_flaw(run) then
      flawed = flawed + 1
    else
      sound = sound + 1
    end
    high, crowded = high + #run, crowded + (#run > 3 and #run or 0)
  end
  if sound >= flawed or bytes:find("^" .. BYTE_ORDER_MARK) then
    local _, breaks = bytes:sub(1, flaw):gsub("\n", "")
    return ("is UTF-8 until line %d, which is not"):format(breaks + 1)
  end
  -- Western languages spread their accents among plain letters; other scripts have whole words.
  if crowded > high / 2 and crowded > #bytes / 10 then
    return "is not UTF-8, and looks like Shift JIS, GBK or Windows-1251; convert it with iconv"
  end
end

local OTHER_FILES = {
  { "^\255\254%z%z", "in UTF-32; convert it to UTF-8" },
  { "^%z%z\254\255", "in UTF-32; convert it to UTF-8" },
  { "^\31\139", "not text but gzip; unpack it first" },
  { "^%%PDF%-%d", "not text but PDF" },
}

---@param bytes string
---@return string? text
---@return string? problem
local function decode(bytes)
  for _, other in ipairs(OTHER_FILES) do
    if bytes:find(other[1]) then return nil, "is " .. other[2] end
  end
  local order = ({ ["\255\254"] = "little", ["\254\255"] = "big" })[bytes:sub(1, 2)]
    or bytes:find "^%Z%z%Z%z" and "little"
    or bytes:find "^%z%Z%z%Z" and "big"
  local decoded = bytes ---@type string?
  if order then decoded = from_utf16(bytes, order == "big") end
  if not decoded then return nil, "begins like UTF-16, but is cut short or damaged" end
  if decoded:find("\0", 1, true) then
    return nil, "is not text in UTF-8, Latin-1, or UTF-16 with a byte-order mark: it has zero bytes"
  end
  local flaw = text.find_flaw(decoded)
  if not flaw then return decoded end
  local problem = doubt_latin1(decoded, flaw)
  if problem then return nil, problem end
  return (decoded:gsub("[\128-\255]", from_windows))
end

local MOST_BYTES = 2 ^ 26

---The text of a file in UTF-8, UTF-16 or Latin-1, as UTF-8 with "\n" ending its lines.
---@param path string
---@return string
function text.read(path)
  local file, problem = io.open(check.argument("read_text", "the path", "string", path), "rb")
  if not file then return check.fail("read_text", "%s", problem) end
  local bytes
  bytes, problem = file:read(MOST_BYTES + 1)
  file:close()
  if problem then check.fail("read_text", "%s: %s", path, problem) end
  if #(bytes or "") > MOST_BYTES then
    check.fail("read_text", "%s is over the limit of 64 MiB", path)
  end
  local decoded
  decoded, problem = decode(bytes or "")
  if not decoded then return check.fail("read_text", "%s %s", path, problem) end
  return (decoded:gsub("^" .. BYTE_ORDER_MARK, ""):gsub("\r\n?", "\n"))
end

return text
