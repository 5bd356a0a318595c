-- Reads and checks what comes before the tensors of a GGUF file. The header is read in place, and a
-- list is only measured until it is asked for: a vocabulary would be megabytes of Lua strings.
local check = require "neap.base.check"
local core = require "neap.core"
local elements = require "neap.io.elements"
local ffi = require "ffi"
local quantized = require "neap.ops.quantized"
local types = require "neap.io.gguf.types"
local values = require "neap.io.gguf.values"

local KINDS, BOOL, STRING, LIST = values.KINDS, values.BOOL, values.STRING, values.LIST
local UINT32, UINT64 = KINDS[4], KINDS[10]

---@class neap.GgufList
---@field kind neap.GgufKind
---@field count integer
---@field first integer offset in the file

---@class neap.GgufEntry
---@field name string
---@field shape integer[] outermost first, the reverse of the file's order
---@field code integer
---@field type neap.GgufType? nil for one that neap lacks
---@field first integer offset in the file
---@field bytes integer

---@class neap.GgufHeader
---@field reader neap.Reader
---@field fields table<string, string|number|boolean|neap.GgufList>
---@field kinds table<string, neap.GgufKind> of each field, or of its items
---@field entries neap.GgufEntry[] in the order of their bytes
---@field named table<string, neap.GgufEntry>
---@field package data ffi.cdata* the file's first `size` bytes
---@field package size integer
---@field package length integer of the header
---@field package at integer the next byte
---@field package items integer in all lists so far
local Header = {
  SIGNATURE = "GGUF",
  BYTE = assert(elements.find("dtype", "uint8")),
  ALIGNMENT = 32,
  BAD_ALIGNMENT = "general.alignment must be a power of 2, from 8 to 2^21",
  MOST_BYTES = 2 ^ 27,
  MOST_ENTRIES = 2 ^ 16, -- keys, and tensors
  MOST_ITEMS = 2 ^ 22,
  MOST_DIMENSIONS = 4,
}
Header.__index = Header

---Passes some bytes.
---@param bytes integer
---@return ffi.cdata* start
function Header:take(bytes)
  local at = self.at
  if bytes > self.size - at then
    local is_cut = bytes > self.reader.size - at
    self.reader:fail(is_cut and "it is cut short" or "its header is over the limit of 128 MiB")
  end
  self.at = at + bytes
  return self.data + at
end

---@param kind neap.GgufKind any but a list
---@return any
function Header:value(kind)
  if kind == STRING then
    local length = self:value(UINT64)
    return ffi.string(self:take(length), length)
  end
  local number = tonumber(ffi.cast(kind.pointer, self:take(kind.size))[0])
  if kind == BOOL then return number ~= 0 end
  return number == number and number or 0 / 0
end

---@return neap.GgufKind
function Header:kind()
  local code = self:value(UINT32)
  return KINDS[code] or self.reader:fail("no value has the type %d", code)
end

---@return neap.GgufList
function Header:pass_list()
  local kind, count = self:kind(), self:value(UINT64)
  if kind == LIST then self.reader:fail "lists of lists are not supported" end
  self.items = self.items + count
  if self.items > Header.MOST_ITEMS then
    self.reader:fail "the lists of its metadata are over the limit of 2^22 items in all"
  end
  local list = { kind = kind, count = count, first = self.at }
  for _ = 1, kind == STRING and count or 0 do
    self:take(self:value(UINT64))
  end
  self:take(kind == STRING and 0 or count * kind.size)
  return list
end

function Header:read_field()
  self.reader.part = nil
  local key = self:value(STRING)
  self.reader.part = "key " .. key:sub(1, 200)
  if self.kinds[key] then self.reader:fail "it comes twice" end
  local kind = self:kind()
  if kind ~= LIST then
    self.fields[key], self.kinds[key] = self:value(kind), kind
  else
    self.fields[key] = self:pass_list()
    self.kinds[key] = self.fields[key].kind
  end
end

function Header:read_entry()
  local reader = self.reader
  reader.part = nil
  local name, shape = self:value(STRING), {}
  reader.part = "tensor " .. name:sub(1, 200)
  if self.named[name] then reader:fail "it comes twice" end
  local ndim = self:value(UINT32)
  if ndim > Header.MOST_DIMENSIONS then
    reader:fail("it has %d dimensions; the limit is 4", ndim)
  end
  for d = ndim, 1, -1 do
    shape[d] = self:value(UINT64)
  end
  local code, first = self:value(UINT32), self:value(UINT64)
  local kind = types.find(code)
  local block = kind and quantized.types[kind.name].values
  if kind and (shape[ndim] or 1) % block ~= 0 then
    reader:fail("its rows do not divide into %s's blocks of %d", kind.name:upper(), block)
  end
  local bytes = kind and types.bytes(kind, shape) or 0
  local entry =
    { name = name, shape = shape, code = code, type = kind, first = first, bytes = bytes }
  self.entries[#self.entries + 1], self.named[name] = entry, entry
end

---@param alignment any
---@return boolean
function Header.is_alignment(alignment)
  return type(alignment) == "number"
    and alignment >= 8
    and alignment <= 2 ^ 21
    and math.frexp(alignment) == 0.5
end

---Turns the tensors' offsets into places in the file, and checks them.
function Header:place_entries()
  local reader, alignment = self.reader, self.fields["general.alignment"] or Header.ALIGNMENT
  if not Header.is_alignment(alignment) then reader:fail(Header.BAD_ALIGNMENT) end
  table.sort(self.entries, function(a, b)
    if a.first ~= b.first then return a.first < b.first end
    return a.bytes < b.bytes
  end)
  local start, size = self.at + -self.at % alignment, 0
  for _, entry in ipairs(self.entries) do
    if entry.first % alignment ~= 0 or start + entry.first < size then
      reader:fail("tensor %s overlaps another, or is not aligned", entry.name:sub(1, 200))
    end
    entry.first = start + entry.first
    size = entry.first + entry.bytes
  end
  if size > reader.size then reader:expect_size(size, reader.size) end
end

function Header:read()
  local reader = self.reader
  local start = reader:range(0, reader.size):string(math.min(reader.size, 32))
  if start:find "^version https://git%-lfs" then
    reader:fail "it is a Git LFS pointer; fetch the real file with `git lfs pull`"
  end
  if ffi.string(self:take(4), 4) ~= Header.SIGNATURE then reader:fail "it is not a GGUF file" end
  local version = self:value(UINT32)
  if version > 0 and version % 2 ^ 24 == 0 then reader:fail "big-endian GGUF is not supported" end
  if version ~= 2 and version ~= 3 then
    reader:fail("GGUF version %d is not supported; neap reads 2 and 3", version)
  end
  local tensors, keys = self:value(UINT64), self:value(UINT64)
  if math.max(tensors, keys) > Header.MOST_ENTRIES then
    reader:fail("it claims %.0f tensors and %.0f keys; the limit is 65,536 of each", tensors, keys)
  end
  for _ = 1, keys do
    self:read_field()
  end
  for _ = 1, tensors do
    self:read_entry()
  end
  reader.part, self.length = nil, self.at
  self:place_entries()
end

---The value of a key that is no list.
---@param key string
---@param kind string see `check.argument`
---@param default any
---@return any
function Header:get(key, kind, default)
  local value = self.fields[key]
  if value == nil then return default end
  if type(value) == "table" then self.reader:fail("a list for %s is not supported", key) end
  return check.argument(self.reader.caller, self.reader.path .. ": " .. key, kind, value)
end

---@param key string
---@param item "string"|"number"|nil what it must hold
---@return neap.GgufList? list at whose first item the header now is
function Header:seek(key, item)
  local list = self.fields[key]
  if list == nil then return nil end
  local found = type(list) == "table"
    and (list.kind == STRING and "string" or list.kind == BOOL and "boolean" or "number")
  if not found or item and found ~= item and list.count > 0 then
    self.reader:fail("%s must be a list of %ss", key, item or "value")
  end
  self.at = list.first
  return list --[[@as neap.GgufList]]
end

---@param key string
---@param item "string"|"number"|nil what it must hold
---@return any[]?
function Header:list(key, item)
  local list, items = self:seek(key, item), {}
  for i = 1, list and list.count or 0 do
    items[i] = self:value(assert(list).kind)
  end
  return list and items
end

---Looks for a few strings in a list, and makes Lua strings of hardly any others.
---@param key string
---@param first string the byte with which they all begin
---@param is_wanted table<string, boolean>
---@return integer[] positions
function Header:search(key, first, is_wanted)
  local list, positions, byte = self:seek(key, "string"), {}, first:byte()
  for i = 1, list and list.count or 0 do
    local length = self:value(UINT64)
    local text = self:take(length)
    if length > 0 and text[0] == byte and is_wanted[ffi.string(text, length)] then
      positions[#positions + 1] = i
    end
  end
  return positions
end

---All the metadata, with lists as Lua's.
---@return table<string, any>
function Header:metadata()
  local metadata = {}
  for key, value in pairs(self.fields) do
    metadata[key] = type(value) == "table" and self:list(key) or value
  end
  values.kinds_of[metadata] = self.kinds
  return metadata
end

---A copy whose lists can still be read once the file is closed.
---@param may_map boolean so that it takes no memory until then
---@return neap.GgufHeader
function Header:keep(may_map)
  local reader, size = self.reader, self.length
  local copy = { reader = reader, fields = self.fields, kinds = self.kinds, size = size }
  copy.bytes = core.pin(reader:range(0, size):tensor(Header.BYTE, { size }, false, may_map))
  copy.data = ffi.cast("uint8_t *", core.address(copy.bytes))
  return setmetatable(copy, Header)
end

---Calls `fn(header, ...)`, after which the header's lists cannot be read.
---@param reader neap.Reader
---@param fn fun(header: neap.GgufHeader, ...): ...
---@param ... any
---@return any ...
function Header.with(reader, fn, ...)
  local size = math.min(reader.size, Header.MOST_BYTES)
  local bytes = reader:range(0, size):tensor(Header.BYTE, { size }, false, true)
  local self = { reader = reader, fields = {}, kinds = {}, entries = {}, named = {} }
  self.data, self.size, self.at, self.items = ffi.cast("uint8_t *", core.address(bytes)), size, 0, 0
  local function finish(...)
    self.size = 0
    core.free(bytes)
    return ...
  end
  setmetatable(self, Header):read()
  return finish(fn(self, ...))
end

return Header
