-- Reads text files as people save them, and gives clean UTF-8 in pieces of whole characters.
local Bytes = require "neap.data.bytes"
local check = require "neap.base.check"
local core = require "neap.core"
local iconv = require "neap.base.iconv"
local utf8 = require "neap.base.utf8"

local text = {}

text.BYTE_ORDER_MARK = "\239\187\191"

local ADVICE = "give its encoding, or convert it with iconv"

local OTHER_FILES = {
  ["^%%PDF%-%d"] = "PDF",
  ["^PAR1\21"] = "Parquet, whose name must end in .parquet",
  ["^PK\3\4"] = "a ZIP archive; unpack it first",
  ["^%(\181/\253"] = "Zstandard; unpack it first",
  ["^\253" .. "7zXZ"] = "xz; unpack it first",
  ["^BZh%d1AY&SY"] = "bzip2; unpack it first",
}

---Windows-1252, which is what "Latin-1" files mostly are, leaves five of Latin-1's codes out.
---@type table<string, string>
local WINDOWS = setmetatable({}, {
  __index = function(self, byte)
    local character, is_whole = assert(iconv "WINDOWS-1252")(byte, true)
    self[byte] = is_whole and character or assert(iconv "ISO-8859-1")(byte, true)
    return self[byte]
  end,
})

---@param part string
---@return integer
function text.count_newlines(part)
  local count, at = 0, part:find("\n", 1, true)
  while at do
    count, at = count + 1, part:find("\n", at + 1, true)
  end
  return count
end

---Takes the next bytes, and the line on which they begin. Gives their text, or nil and a problem.
---@alias neap.TextDecoder fun(bytes: string, is_last: boolean, line: integer): string?, string?

---A decoder of Latin-1, which gives up when what it has seen is better explained in another way.
---@param damaged string the problem, if that way is UTF-8
---@return neap.TextDecoder
local function latin1(damaged)
  local sound, flawed, high, crowded, all = 0, 0, 0, 0, 0
  return function(bytes)
    all = all + #bytes
    for run in bytes:gmatch "[\128-\255]+" do
      if utf8.find_flaw(run) then
        flawed = flawed + 1
      else
        sound = sound + 1
      end
      high, crowded = high + #run, crowded + (#run > 3 and #run or 0)
    end
    if sound >= flawed then return nil, damaged end
    -- Western languages spread their accents among plain letters; other scripts have whole words.
    if crowded > high / 2 and crowded > all / 10 then
      return nil, "is not UTF-8, and looks like Shift JIS, GBK or Windows-1251; " .. ADVICE
    end
    return (bytes:gsub("[\128-\255]", WINDOWS))
  end
end

---A decoder of UTF-8, or of Latin-1 if the first piece that is not ASCII is that.
---@param is_sure boolean that it is UTF-8
---@return neap.TextDecoder
local function narrow(is_sure)
  local held, other = "", nil
  return function(bytes, is_last, line)
    bytes, held = held .. bytes, ""
    if other then return other(bytes, is_last, line) end
    local valid, ascii = core.scan_utf8(bytes)
    if #bytes - valid <= (is_last and 0 or 3) then
      is_sure, held = is_sure or ascii < valid, bytes:sub(valid + 1)
      return bytes:sub(1, valid)
    end
    line = line + text.count_newlines(bytes:sub(1, valid))
    local damaged = ("is UTF-8 until line %d, which is not"):format(line)
    if is_sure then return nil, damaged end
    other = latin1(damaged)
    return other(bytes, is_last, line)
  end
end

---@param convert neap.Converter
---@param problem string in which %d stands for the line
---@return neap.TextDecoder
local function converting(convert, problem)
  return function(bytes, is_last, line)
    local decoded, is_whole = convert(bytes, is_last)
    if is_whole then return decoded end
    return nil, problem:format(line + text.count_newlines(decoded))
  end
end

---@class neap.TextStream
---@field bytes neap.Bytes
---@field line integer on which the next piece begins
---@field private encoding string?
---@field private decode neap.TextDecoder?
---@field private after_return boolean? whether the last piece ended in a carriage return
local Text = {}
Text.__index = Text

---Closes the file, and raises an error that begins with its name.
---@param format string
---@param ... any
---@return any ... never
function Text:fail(format, ...)
  self.bytes:close()
  check.fail(self.bytes.caller, "%s%s", self.bytes.path, format:format(...))
end

---@private
---@param start string the file's first bytes
---@return neap.TextDecoder
function Text:choose_decoder(start)
  for pattern, kind in pairs(OTHER_FILES) do
    if start:find(pattern) then self:fail(" is not text but %s", kind) end
  end
  if self.encoding then
    local convert = iconv((self.encoding:gsub("^[Ll]atin%-", "latin")))
      or self:fail(
        ": there is no encoding %s; `iconv -l` lists them",
        check.describe(self.encoding)
      )
    return converting(convert, "is not " .. self.encoding .. " on line %d")
  elseif start:find "^\255\254%z%z" or start:find "^%z%z\254\255" then
    self:fail(" is in UTF-32; %s", ADVICE)
  end
  local wide = ({ ["\255\254"] = "UTF-16LE", ["\254\255"] = "UTF-16BE" })[start:sub(1, 2)]
    or start:find "^%Z%z%Z%z" and "UTF-16LE"
    or start:find "^%z%Z%z%Z" and "UTF-16BE"
  if wide then
    local problem = "begins like UTF-16, but is cut short or damaged on line %d"
    return converting(assert(iconv(wide)), problem)
  end
  self:refuse_zeros(start)
  return narrow(start:sub(1, 3) == text.BYTE_ORDER_MARK)
end

---@private
---@param piece string
function Text:refuse_zeros(piece)
  local zero = piece:find("\0", 1, true)
  if not zero then return end
  local tried = self.encoding or "UTF-8, Latin-1, or UTF-16 with a byte-order mark"
  local line = self.line + text.count_newlines(piece:sub(1, zero))
  self:fail(" is not text in %s: it has zero bytes on line %d, as a binary file does", tried, line)
end

---@return string? piece of about a mebibyte at most, with "\n" ending its lines
function Text:read()
  local bytes, is_last = self.bytes:read()
  if not bytes then return nil end
  local is_first = not self.decode
  self.decode = self.decode or self:choose_decoder(bytes)
  local piece, problem = self.decode(bytes, is_last, self.line)
  if not piece then return self:fail(" %s", problem) end
  self:refuse_zeros(piece)
  if is_first and piece:sub(1, 3) == text.BYTE_ORDER_MARK then piece = piece:sub(4) end
  if self.after_return and piece:sub(1, 1) == "\n" then piece = piece:sub(2) end
  self.after_return = piece:sub(-1) == "\r"
  if piece:find("\r", 1, true) then piece = piece:gsub("\r\n?", "\n") end
  self.line = self.line + text.count_newlines(piece)
  return piece
end

---@param caller string the public function at work
---@param path string
---@param encoding string? the default is whichever fits of UTF-8, UTF-16 and Latin-1
---@return neap.TextStream
function text.open(caller, path, encoding)
  return setmetatable({ bytes = Bytes.open(caller, path), encoding = encoding, line = 1 }, Text)
end

---The text of a file of up to 64 MiB.
---@param path string
---@param encoding string?
---@return string
function text.read(path, encoding)
  local stream, pieces = text.open("read_text", path, encoding), {}
  for piece in stream.read, stream do
    if #pieces == 64 and piece ~= "" then stream:fail " is over the limit of 64 MiB" end
    pieces[#pieces + 1] = piece
  end
  return table.concat(pieces)
end

return text
