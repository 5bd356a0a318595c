-- Reads text files as people save them, and gives clean UTF-8.
local check = require "neap.base.check"
local iconv = require "neap.base.iconv"
local utf8 = require "neap.base.utf8"

local text = {}

local BYTE_ORDER_MARK = "\239\187\191"

local ADVICE = "give its encoding, or convert it with iconv"

---Windows-1252, which is what "Latin-1" files mostly are, leaves five of Latin-1's codes out.
---@type table<string, string>
local WINDOWS = setmetatable({}, {
  __index = function(self, byte)
    local character, is_whole = iconv(byte, "WINDOWS-1252")
    self[byte] = is_whole and character or assert(iconv(byte, "ISO-8859-1"))
    return self[byte]
  end,
})

---@param before string
---@return integer line on which what follows is
local function line_after(before) return select(2, before:gsub("\n", "")) + 1 end

---Explains why text that is not UTF-8 should not be taken for Latin-1 either.
---@param bytes string
---@param flaw integer the first
---@return string? problem
local function doubt_latin1(bytes, flaw)
  local sound, flawed, high, crowded = 0, 0, 0, 0
  for run in bytes:gmatch "[\128-\255]+" do
    if utf8.find_flaw(run) then
      flawed = flawed + 1
    else
      sound = sound + 1
    end
    high, crowded = high + #run, crowded + (#run > 3 and #run or 0)
  end
  if sound >= flawed or bytes:find("^" .. BYTE_ORDER_MARK) then
    return ("is UTF-8 until line %d, which is not"):format(line_after(bytes:sub(1, flaw)))
  end
  -- Western languages spread their accents among plain letters; other scripts have whole words.
  if crowded > high / 2 and crowded > #bytes / 10 then
    return "is not UTF-8, and looks like Shift JIS, GBK or Windows-1251; " .. ADVICE
  end
end

local OTHER_FILES = { ["^\31\139"] = "gzip; unpack it first", ["^%%PDF%-%d"] = "PDF" }

---@param bytes string
---@param encoding string
---@return string? text
---@return string? problem
local function decode_as(bytes, encoding)
  local decoded, is_whole = iconv(bytes, (encoding:gsub("^[Ll]atin%-", "latin")))
  if not decoded then
    local message = "there is no encoding %s; `iconv -l` lists them"
    return check.fail("read_text", message, check.describe(encoding))
  elseif not is_whole then
    return nil, ("is not %s on line %d"):format(encoding, line_after(decoded))
  elseif decoded:find("\0", 1, true) then
    return nil, ("is not text in %s: it has zero bytes"):format(encoding)
  end
  return decoded
end

---@param bytes string
---@return string? text
---@return string? problem
local function decode(bytes)
  if bytes:find "^\255\254%z%z" or bytes:find "^%z%z\254\255" then
    return nil, "is in UTF-32; " .. ADVICE
  end
  local wide = ({ ["\255\254"] = "UTF-16LE", ["\254\255"] = "UTF-16BE" })[bytes:sub(1, 2)]
    or bytes:find "^%Z%z%Z%z" and "UTF-16LE"
    or bytes:find "^%z%Z%z%Z" and "UTF-16BE"
  local decoded, is_whole = bytes, true ---@type string?, boolean?
  if wide then
    decoded, is_whole = iconv(bytes, wide)
  end
  if not (decoded and is_whole) then
    return nil, "begins like UTF-16, but is cut short or damaged"
  end
  if decoded:find("\0", 1, true) then
    return nil, "is not text in UTF-8, Latin-1, or UTF-16 with a byte-order mark: it has zero bytes"
  end
  local flaw = not wide and utf8.find_flaw(decoded)
  if not flaw then return decoded end
  local problem = doubt_latin1(decoded, flaw)
  if problem then return nil, problem end
  return (decoded:gsub("[\128-\255]", WINDOWS))
end

local MOST_BYTES = 2 ^ 26

---The text of a file, as UTF-8 with "\n" ending its lines.
---@param path string
---@param encoding string? the default is whichever fits of UTF-8, UTF-16 and Latin-1
---@return string
function text.read(path, encoding)
  local file, problem = io.open(path, "rb")
  if not file then return check.fail("read_text", "%s", problem) end
  local bytes
  bytes, problem = file:read(MOST_BYTES + 1)
  file:close()
  if problem then check.fail("read_text", "%s: %s", path, problem) end
  if #(bytes or "") > MOST_BYTES then
    check.fail("read_text", "%s is over the limit of 64 MiB", path)
  end
  for start, kind in pairs(OTHER_FILES) do
    if (bytes or ""):find(start) then
      check.fail("read_text", "%s is not text but %s", path, kind)
    end
  end
  local decoded
  if encoding then
    decoded, problem = decode_as(bytes or "", encoding)
  else
    decoded, problem = decode(bytes or "")
  end
  if not decoded then return check.fail("read_text", "%s %s", path, problem) end
  return (decoded:gsub("^" .. BYTE_ORDER_MARK, ""):gsub("\r\n?", "\n"))
end

return text
