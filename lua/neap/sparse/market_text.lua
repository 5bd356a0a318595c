-- The lines of a Matrix Market file, and the numbers on them. Memory follows what the file holds,
-- whatever its header says.
local Bytes = require "neap.data.bytes"
local check = require "neap.base.check"
local core = require "neap.core"
local exchange = require "neap.io.exchange"
local ffi = require "ffi"
local shapes = require "neap.ops.shape"
local utf8 = require "neap.base.utf8"

local LONGEST_LINE, BLOCK = 2 ^ 20, 2 ^ 14
local SPACE, PERCENT, ZERO, NINE = (" %09"):byte(1, 4)

---@class MarketText
---@field private bytes neap.Bytes
---@field private text string whole lines, each with its newline
---@field private rest string what has been read after them
---@field private at integer
---@field private line integer the number of the one last given
local Text = {}
Text.__index = Text

---@param path string
---@return MarketText
function Text.open(path)
  return setmetatable(
    { bytes = Bytes.open("mmread", path), text = "", rest = "", at = 1, line = 0 },
    Text
  )
end

---@param format string
---@param ... any
---@return any ... never
function Text:fail(format, ...)
  self.bytes:close()
  check.fail("mmread", "%s: %s", self.bytes.path, utf8.printable(format:format(...)))
end

---@param format string
---@param ... any
---@return any ... never
function Text:fail_here(format, ...) return self:fail("line %d: " .. format, self.line, ...) end

---@private
---@return boolean has_more
function Text:refill()
  local piece, is_last = self.bytes:read()
  if not piece then return false end
  local text, held = self.rest .. piece, ""
  if is_last then
    text = text .. "\n"
  elseif text:byte(-1) == 13 then -- its newline may be in the next piece
    text, held = text:sub(1, -2), "\r"
  end
  if text:find("\r", 1, true) then text = text:gsub("\r\n?", "\n") end
  local last = #text
  while last > 0 and text:byte(last) ~= 10 do
    last = last - 1
  end
  self.text, self.rest, self.at = text:sub(1, last), text:sub(last + 1) .. held, 1
  if #self.rest > LONGEST_LINE then self:fail("line %d is over 1 MiB long", self.line + 1) end
  return true
end

---The next line that is not blank, as a range of `self.text` from its first word.
---@private
---@param takes_comments boolean?
---@return integer? first
---@return integer? past
function Text:advance(takes_comments)
  while self.at <= #self.text or self:refill() do
    local text, first = self.text, self.at
    local past = text:find("\n", first, true)
    if past then
      self.at, self.line = past + 1, self.line + 1
      while first < past and text:byte(first) <= SPACE do
        first = first + 1
      end
      if first < past and (takes_comments or text:byte(first) ~= PERCENT) then
        return first, past
      end
    end
  end
end

---@param takes_comments boolean?
---@return string?
function Text:next_line(takes_comments)
  local first, past = self:advance(takes_comments)
  return first and self.text:sub(first, past - 1)
end

---Fortran may write an exponent with a D, or, if it has three digits, with no letter.
---@param word string
---@return number?
local function fortran(word)
  local digits, power = word:match "^([-+]?[%d.]+)[dD]?([-+]%d%d%d)$"
  if not digits then
    digits, power = word:match "^([-+]?[%d.]+)[dD]([-+]?%d+)$"
  end
  return digits and tonumber(digits .. "e" .. power)
end

---Reads the next line's numbers.
---@param into ffi.cdata* doubles
---@param offset integer
---@param count integer that it must have
---@return boolean was_there
function Text:next_numbers(into, offset, count)
  local at, past = self:advance()
  if not at then return false end
  local text, found = self.text, 0
  while at < past and text:byte(at) ~= PERCENT do
    local first, value, byte = at, 0, text:byte(at)
    while byte >= ZERO and byte <= NINE do
      value, at = 10 * value + (byte - ZERO), at + 1
      byte = text:byte(at)
    end
    if byte > SPACE or at - first > 15 then
      while text:byte(at) > SPACE do
        at = at + 1
      end
      local word = text:sub(first, at - 1)
      value = tonumber(word)
        or fortran(word)
        or self:fail_here("'%s' is not a number", word:sub(1, 40))
    end
    if found < count then into[offset + found] = value end
    found = found + 1
    while at < past and text:byte(at) <= SPACE do
      at = at + 1
    end
  end
  if found ~= count then self:fail_here("it has %d numbers, and needs %d", found, count) end
  return true
end

---The rest of the file.
---@param count integer of lines
---@param width integer of numbers on each
---@param inspect fun(numbers: ffi.cdata*, offset: integer) called for each line
---@return Tensor [count, width] in float64
function Text:table(count, width, inspect)
  local block, blocks, done = ffi.new("double[?]", BLOCK * width), {}, 0
  repeat
    local lines = math.min(BLOCK, count - done)
    for i = 0, lines - 1 do
      if not self:next_numbers(block, i * width, width) then
        self:fail("it is cut short: it has %.0f of its %.0f entries", done + i, count)
      end
      inspect(block, i * width)
    end
    blocks[#blocks + 1] = exchange.from_pointer(block, { lines, width }, { dtype = "float64" })
    done = done + lines
  until done == count
  if self:advance() then self:fail_here("the header gives only %.0f entries", count) end
  local whole = shapes.cat(blocks, 1)
  for _, each in ipairs(blocks) do
    if each ~= whole then core.free(each) end
  end
  return whole
end

return Text
