-- The numbers and bytes of a Torch7 file, in its binary mode and its ASCII one.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local elements = require "neap.io.elements"
local ffi = require "ffi"

ffi.cdef [[ long long neap_t7_strtoll(const char *text, char **rest, int base) __asm__("strtoll"); ]]

local sources = {}

local BUFFER, LONGEST_WORD = 2 ^ 14, 64
local MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7FF00000 -- the high bits of a double
local BYTES = ffi.typeof "const char *"

---@class neap.T7Storage
---@field dtype string
---@field count integer
---@field is_raw boolean? its elements are bytes, even in ASCII mode
---@field offset integer? in the file

---@class neap.T7Source
---@field reader neap.Reader
---@field at integer the next byte, from 0
---@field buffer string
---@field start integer where the buffer lies in the file
---@field long_size integer
---@field longs integer how many of that size have been read
---@field is_surely_narrow boolean? what was read cannot be one long of 8 bytes
local Binary = {}
Binary.__index = Binary

---Raises a table, which tells a fault of the file from any other error.
---@param format string
---@param ... any
---@return any ... never
function Binary:fail(format, ...) error { cause = format:format(...), reached = self.at } end

---@param bytes number
function Binary:expect(bytes)
  if bytes > self.reader.size - self.at then self:fail "it is cut short" end
end

---Buffers the next bytes, or all that are left.
---@param bytes integer
---@return integer offset of the first in the buffer
function Binary:look(bytes)
  local left = self.reader.size - self.at
  if self.at < self.start or self.at + math.min(bytes, left) > self.start + #self.buffer then
    local size = math.min(math.max(bytes, BUFFER), left)
    self.start, self.buffer = self.at, self.reader:range(self.at, size):string(size)
  end
  return self.at - self.start
end

---@param bytes number
function Binary:skip(bytes)
  self:expect(bytes)
  self.at = self.at + bytes
end

---@param bytes integer
---@return string
function Binary:string(bytes)
  self:expect(bytes)
  local offset = self:look(bytes)
  local text = self.buffer:sub(offset + 1, offset + bytes)
  self:skip(bytes)
  return text
end

local scratch = ffi.new "union { int32_t halves[2]; int64_t wide; double real; }" ---@type any

---@param bytes integer
---@return any union of a number's types
function Binary:scalar(bytes)
  self:expect(bytes)
  local offset = self:look(bytes)
  ffi.copy(scratch, ffi.cast(BYTES, self.buffer) + offset, bytes)
  self.at = self.at + bytes
  return scratch
end

---@return integer
function Binary:int() return self:scalar(4).halves[0] end

---@return integer
function Binary:long()
  self.longs = self.longs + 1
  if self.long_size == 8 then
    return tonumber(self:scalar(8).wide) --[[@as integer]]
  end
  local value, offset = self:int(), self:look(4)
  if self.longs > 1 or self.buffer:sub(offset + 1, offset + 4):find "%Z" then
    self.is_surely_narrow = true
  end
  return value
end

---@return number
function Binary:double()
  -- LuaJIT keeps pointers in the spare bits of a NaN, so the file's own NaN must never be loaded.
  local value = self:scalar(8)
  local high = bit.band(value.halves[1], MAGNITUDE)
  if high > INFINITY or high == INFINITY and value.halves[0] ~= 0 then return 0 / 0 end
  return value.real
end

---Notes where a storage's elements lie, and passes them.
---@param storage neap.T7Storage
function Binary:pass(storage)
  storage.offset = self.at
  self:skip(
    storage.count * (storage.dtype == "int64" and self.long_size or dtype.size[storage.dtype])
  )
end

---@param storage neap.T7Storage
---@param may_map boolean?
---@return Tensor
function Binary:vector(storage, may_map)
  local is_narrow = storage.dtype == "int64" and self.long_size == 4
  local element = assert(elements.find("dtype", is_narrow and "int32" or storage.dtype))
  self.reader:range(storage.offset, storage.count * element.size)
  return self.reader:tensor(element, { storage.count }, false, may_map):to(storage.dtype)
end

---Each number is a word, and a space or a newline follows it. Bytes stay as they are.
---@class neap.T7Text: neap.T7Source
local Ascii = setmetatable({}, Binary)
Ascii.__index = Ascii

---@param bytes number
function Ascii:skip(bytes) Binary.skip(self, bytes > 0 and bytes + 1 or 0) end

---@param is_whole boolean
---@return number
---@return string word
function Ascii:number(is_whole)
  local offset = self:look(LONGEST_WORD)
  local word = self.buffer:match("^([%w.+-]+)[ \n]", offset + 1)
  local value = word and (not is_whole or word:find "^%-?%d+$") and tonumber(word)
  if not value then
    self:expect(#self.buffer:match("^[%w.+-]*", offset + 1) + 1)
    return self:fail("it is damaged: there is no number at byte %.0f", self.at), ""
  end
  self.at = self.at + #word + 1
  return value, word
end

function Ascii:int() return (self:number(true)) end

function Ascii:long() return (self:number(true)) end

function Ascii:double() return (self:number(false)) end

---@param storage neap.T7Storage
function Ascii:pass(storage)
  if storage.is_raw then return Binary.pass(self, storage) end
  storage.offset = self.at
  self:expect(2 * storage.count)
  local is_whole = not dtype.is_float(storage.dtype)
  for _ = 1, storage.count do
    self:number(is_whole)
  end
end

---@param storage neap.T7Storage
---@param may_map boolean?
---@return Tensor
function Ascii:vector(storage, may_map)
  if storage.is_raw then return Binary.vector(self, storage, may_map) end
  local is_whole = not dtype.is_float(storage.dtype)
  local x = core.ops.empty(is_whole and "int64" or "float64", "cpu", storage.count)
  local out = ffi.cast(is_whole and "int64_t *" or "double *", core.address(x))
  self.at = storage.offset
  for i = 0, storage.count - 1 do
    local value, word = self:number(is_whole)
    out[i] = is_whole and ffi.C.neap_t7_strtoll(word, nil, 10) or value
  end
  return x:to(storage.dtype)
end

---@param reader neap.Reader
---@param long_size integer
---@return neap.T7Source
function sources.binary(reader, long_size)
  local source =
    { reader = reader, at = 0, buffer = "", start = 0, long_size = long_size, longs = 0 }
  return setmetatable(source, Binary)
end

---@param reader neap.Reader
---@return neap.T7Source
function sources.ascii(reader) return setmetatable(sources.binary(reader, 8), Ascii) end

return sources
