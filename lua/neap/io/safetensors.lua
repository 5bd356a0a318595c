-- safetensors: the header's length in 8 bytes, the header in JSON, then the tensors with no gaps.
local binary = require "neap.io.binary"
local check = require "neap.base.check"
local core = require "neap.core"
local elements = require "neap.io.elements"
local json = require "neap.io.json"

local safetensors = {}

local MOST_HEADER_BYTES, MOST_HEADER_VALUES = 2 ^ 24, 2 ^ 20
local CROWDED = "its header is over the limit of 2^20 values, about 100,000 tensors"
local METADATA = "__metadata__"

-- A key of the metadata. It holds, in 8 hex digits, the CRC-32 of the tensors' bytes followed by the
-- header with zeros for those digits.
safetensors.CHECKSUM = "neap.checksum"

local BLANK = ("0"):rep(8)

---@param text string a header
---@param crc integer of the tensors' bytes
---@return string? digits nil if the header has no place for them
---@return integer? offset of that place in the header, from 0
local function checksum(text, crc)
  local _, offset = text:find('"' .. safetensors.CHECKSUM .. '":"', 1, true)
  if not offset then return nil end
  local blank = text:sub(1, offset) .. BLANK .. text:sub(offset + #BLANK + 1)
  return ("%08x"):format(core.crc32(blank, crc)), offset
end

---@class neap.SafetensorsEntry
---@field name string
---@field element neap.Element
---@field shape integer[]
---@field first integer offset after the header
---@field bytes integer

---@param value any
---@return boolean
local function is_counts(value)
  if not json.is_list(value) then return false end
  for _, count in ipairs(value) do
    if type(count) ~= "number" or count < 0 or count % 1 ~= 0 then return false end
  end
  return true
end

---@param reader neap.Reader
---@return table header
---@return string text
local function read_header(reader)
  local start = reader:range(0, 9):string(9)
  if start:sub(9) ~= "{" then
    reader:fail "it is not a safetensors, .npy, .npz, GGUF or Torch7 file"
  end
  local length = binary.number(start, 0, 8)
  if length > MOST_HEADER_BYTES then
    reader:fail("its header claims %.0f bytes; the limit is 16 MiB", length)
  end
  local text = reader:range(8, length):string(length)
  if json.is_crowded(text, MOST_HEADER_VALUES) then reader:fail(CROWDED) end
  local header, cause = json.decode(text)
  if not header then reader:fail("its header is not JSON: %s", cause) end
  return header, text
end

---@param reader neap.Reader
---@param name string
---@param info any
---@return neap.SafetensorsEntry
local function read_entry(reader, name, info)
  reader.part = "tensor " .. name:sub(1, 200)
  local offsets = json.is_object(info) and info.data_offsets or {}
  if not (is_counts(offsets) and #offsets == 2 and is_counts(info.shape)) then
    reader:fail "it needs a shape and two data_offsets, all whole numbers from 0"
  end
  local element = elements.find("safetensors", info.dtype)
    or reader:fail("neap has no dtype for %s", check.describe(info.dtype))
  local bytes, given = elements.bytes(element, info.shape), offsets[2] - offsets[1]
  if bytes ~= given then
    reader:fail("its shape needs %.0f bytes, and it has %.0f", bytes, given)
  end
  return { name = name, element = element, shape = info.shape, first = offsets[1], bytes = bytes }
end

---@param reader neap.Reader
---@param header table with no metadata
---@param start integer
---@return neap.SafetensorsEntry[] entries in the file's order
local function read_entries(reader, header, start)
  local entries = {}
  for i, name in ipairs(json.keys(header)) do
    entries[i] = read_entry(reader, name, header[name])
  end
  reader.part = nil
  table.sort(entries, function(a, b)
    if a.first ~= b.first then return a.first < b.first end
    return a.bytes < b.bytes
  end)
  local size = start
  for _, entry in ipairs(entries) do
    if start + entry.first ~= size then
      reader:fail("tensor %s overlaps another, or follows a gap", entry.name:sub(1, 200))
    end
    size = size + entry.bytes
  end
  reader:expect_size(size, reader.size)
  return entries
end

---@param metadata any
---@return boolean
local function is_metadata(metadata)
  if not json.is_object(metadata) then return false end
  for key, value in pairs(metadata) do
    if type(key) ~= "string" or type(value) ~= "string" then return false end
  end
  return true
end

---@param reader neap.Reader
---@param loading neap.Loading
---@return table<string, Tensor> tensors
---@return table<string, string> metadata
function safetensors.read(reader, loading)
  local header, text = read_header(reader)
  local metadata, tensors = header[METADATA], {}
  if metadata == nil or metadata == json.null then metadata = {} end
  if not is_metadata(metadata) then reader:fail "its metadata is not an object of strings" end
  header[METADATA] = nil
  local start, is_summing = 8 + #text, loading.verifies and metadata[safetensors.CHECKSUM] ~= nil
  local entries = read_entries(reader, header, start)
  reader:range(start, reader.size - start, is_summing)
  for _, entry in ipairs(entries) do
    if loading.wants(entry.name) then
      reader.part = "tensor " .. entry.name:sub(1, 200)
      if not is_summing then reader:range(start + entry.first, entry.bytes) end
      tensors[entry.name] =
        loading.place(reader.tensor, reader, entry.element, entry.shape, false, loading.may_map)
    end
  end
  reader.part = nil
  if is_summing and checksum(text, reader:crc()) ~= metadata[safetensors.CHECKSUM] then
    reader:fail "it is damaged: its contents do not match its checksum"
  end
  return tensors, metadata
end

---@param metadata table<string, string>?
---@return table<string, string>? metadata with any checksum blank
local function clear_checksum(metadata)
  if not (metadata and metadata[safetensors.CHECKSUM]) then return metadata end
  local copy = {}
  for key, value in pairs(metadata) do
    copy[key] = key == safetensors.CHECKSUM and BLANK or value
  end
  return copy
end

---Any checksum in the metadata is computed afresh.
---@param writer neap.Writer
---@param tensors table<string, Tensor>
---@param options { metadata: table<string, string>? }
function safetensors.write(writer, tensors, options)
  if tensors[METADATA] then writer:fail("a tensor cannot be named %s", METADATA) end
  if options.metadata and not is_metadata(options.metadata) then
    writer:fail "the keys and values of metadata must be strings"
  end
  -- With the widest elements first, every tensor is aligned.
  local names = json.keys(tensors)
  table.sort(names, function(a, b)
    local wider = elements.of(tensors[a]).size - elements.of(tensors[b]).size
    return wider > 0 or wider == 0 and a < b
  end)
  local header = {
    [METADATA] = clear_checksum(options.metadata) --[[@as any]],
  }
  local offset = 0
  for _, name in ipairs(names) do
    local element, shape = elements.of(tensors[name]), json.list(tensors[name].shape)
    if not element.safetensors then
      writer:fail("safetensors has no %s; save view_as_real(%s), or use .npz", element.dtype, name)
    end
    local after = offset + elements.bytes(element, shape)
    header[name] = { dtype = element.safetensors, shape = shape, data_offsets = { offset, after } }
    offset = after
  end
  local text = json.encode(header)
  text = text .. (" "):rep(-(8 + #text) % 64)
  if #text > MOST_HEADER_BYTES then writer:fail "the header would be over the limit of 16 MiB" end
  if json.is_crowded(text, MOST_HEADER_VALUES) then writer:fail(CROWDED) end
  writer:string(binary.pack("8", #text) .. text)
  local is_summing = (options.metadata or {})[safetensors.CHECKSUM] ~= nil
  writer:range(is_summing)
  for _, name in ipairs(names) do
    writer:tensor(tensors[name])
  end
  if not is_summing then return end
  local digits, place = checksum(text, select(2, writer:range()))
  writer:string(assert(digits), 8 + place)
end

return safetensors
