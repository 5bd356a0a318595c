-- GGUF: a header with typed metadata and a list of tensors, then their bytes, each aligned.
local Header = require "neap.io.gguf.header"
local binary = require "neap.io.binary"
local check = require "neap.base.check"
local core = require "neap.core"
local elements = require "neap.io.elements"
local json = require "neap.io.json"
local neap = require "neap.ops"
local quantized = require "neap.ops.quantized"
local types = require "neap.io.gguf.types"
local values = require "neap.io.gguf.values"

local gguf = {}

local VERSION, LONGEST_NAME = 3, 63 -- llama.cpp refuses longer names

---@param header neap.GgufHeader
function gguf.refuse_split(header)
  local count = header:get("split.count", "count", 1)
  if count > 1 then
    header.reader:fail(
      "it is one of %d split files; join them with llama-gguf-split --merge",
      count
    )
  end
end

---@param reader neap.Reader
---@param entry neap.GgufEntry
---@return neap.GgufType
function gguf.type_of(reader, entry)
  reader.part = "tensor " .. entry.name:sub(1, 200)
  local name = not entry.type and types.refused_name(entry.code)
  return entry.type
    or reader:fail("the type %s is not supported; neap has %s", name, types.SUPPORTED)
end

---A tensor's rows, as they are stored.
---@param reader neap.Reader
---@param entry neap.GgufEntry which is not empty
---@param may_map boolean
---@return neap.WeightPart
function gguf.read_part(reader, entry, may_map)
  local kind = gguf.type_of(reader, entry)
  local width = types.bytes(kind, { entry.shape[#entry.shape] or 1 })
  reader:range(entry.first, entry.bytes)
  local data = reader:tensor(Header.BYTE, { entry.bytes / width, width }, false, may_map)
  return { type = kind.name, data = data }
end

---A tensor's values, which are float32 if it is quantised.
---@param reader neap.Reader
---@param entry neap.GgufEntry
---@param may_map boolean
---@return Tensor
function gguf.read_tensor(reader, entry, may_map)
  local kind = gguf.type_of(reader, entry)
  if kind.dtype or entry.bytes == 0 then
    local element = assert(elements.find("dtype", kind.dtype or "float32"))
    return reader:range(entry.first, entry.bytes):tensor(element, entry.shape, false, may_map)
  end
  local part = gguf.read_part(reader, entry, true)
  local x = quantized.expand(part, "float32"):view(entry.shape)
  core.free(part.data)
  return x
end

---@param ... any as for `gguf.read_part`
---@return Quantized
local function read_weight(...) return quantized.new { gguf.read_part(...) } end

---@param header neap.GgufHeader
---@param loading neap.Loading
---@return table<string, Tensor|Quantized> tensors
---@return table<string, any> metadata
local function read_all(header, loading)
  gguf.refuse_split(header)
  local reader, tensors, may_map = header.reader, {}, loading.may_map ~= false
  for _, entry in ipairs(header.entries) do
    if loading.wants(entry.name) then
      local is_matrix = #entry.shape == 2 and entry.bytes > 0
      local stays = is_matrix and not loading.expands and not gguf.type_of(reader, entry).dtype
      tensors[entry.name] =
        loading.place(stays and read_weight or gguf.read_tensor, reader, entry, may_map)
    end
  end
  reader.part = nil
  return tensors, header:metadata()
end

---@param reader neap.Reader
---@param loading neap.Loading
---@return any ... the tensors, and the metadata
function gguf.read(reader, loading) return Header.with(reader, read_all, loading) end

---A tensor that is to be written.
---@class neap.GgufOutput
---@field name string
---@field shape integer[]
---@field type neap.GgufType
---@field make fun(): Tensor gives its elements or its blocks, when their turn comes

---@param writer neap.Writer
---@param outputs neap.GgufOutput[]
---@param metadata table<string, any>
---@param alignment integer
---@return string
local function encode_header(writer, outputs, metadata, alignment)
  local keys, kinds, items = json.keys(metadata), values.kinds_of[metadata] or {}, 0
  local parts = { Header.SIGNATURE, binary.pack("488", VERSION, #outputs, #keys) }
  for _, key in ipairs(keys) do
    if key == "" or key:find "%z" then writer:fail("%q cannot be a key of the metadata", key) end
    parts[#parts + 1] = values.encode(key, metadata[key], kinds[key])
    items = items + (type(metadata[key]) == "table" and #metadata[key] or 0)
  end
  local offset = 0
  for _, output in ipairs(outputs) do
    local shape, bytes = output.shape, types.bytes(output.type, output.shape)
    if #output.name > LONGEST_NAME or #shape > Header.MOST_DIMENSIONS then
      writer:fail(
        "%s is over a limit: 63 bytes in a name, or 4 dimensions",
        output.name:sub(1, 200)
      )
    end
    parts[#parts + 1] = values.string(output.name) .. binary.pack("4", #shape)
    for d = #shape, 1, -1 do
      parts[#parts + 1] = binary.pack("8", shape[d])
    end
    parts[#parts + 1] = binary.pack("48", output.type.code, offset)
    offset = offset + bytes + -bytes % alignment
  end
  local text = table.concat(parts)
  if
    math.max(#outputs, #keys) > Header.MOST_ENTRIES
    or items > Header.MOST_ITEMS
    or #text > Header.MOST_BYTES
  then
    writer:fail "the header would be over a limit: 65,536 tensors or keys, 2^22 items or 128 MiB"
  end
  return text
end

---@param writer neap.Writer
---@param outputs neap.GgufOutput[]
---@param metadata table<string, any>
function gguf.write_outputs(writer, outputs, metadata)
  local alignment = metadata["general.alignment"] or Header.ALIGNMENT
  if not Header.is_alignment(alignment) then writer:fail(Header.BAD_ALIGNMENT) end
  local function pad() writer:string(("\0"):rep(-writer:range() % alignment)) end
  writer:string(encode_header(writer, outputs, metadata, alignment))
  pad()
  for _, output in ipairs(outputs) do
    core.keep(core.mark(), writer:tensor(output.make()))
    pad()
  end
end

---@param part { data: Tensor, interleaved: integer? }
---@param head integer? the rows of a head, if they are to be interleaved
---@return Tensor data with its rows in that order
function gguf.reorder(part, head)
  local data, from = part.data, part.interleaved
  if from == head then return data end
  if from then data = data:view(-1, from / 2, 2, data:size(2)):transpose(2, 3):flatten(1, 3) end
  return head and data:view(-1, 2, head / 2, data:size(2)):transpose(2, 3):flatten(1, 3) or data
end

---@param writer neap.Writer
---@param tensors table<string, Tensor|Quantized>
---@param options { metadata: table<string, any>? }
function gguf.write(writer, tensors, options)
  local outputs = {}
  for i, name in ipairs(json.keys(tensors)) do
    local x = tensors[name] --[[@as any]]
    local is_quantized = check.is_quantized(x)
    local stored = is_quantized and x.type or x.dtype
    local kind = types.find(stored)
      or writer:fail("%s is %s, and a tensor must be one of %s", name, stored, types.SUPPORTED)
    local function make()
      local rows = {}
      for k, part in ipairs(is_quantized and x.parts or { { data = x } }) do
        rows[k] = gguf.reorder(part)
      end
      return rows[2] and neap.cat(rows) or rows[1]
    end
    outputs[i] = { name = name, shape = x.shape, type = kind, make = make }
  end
  gguf.write_outputs(writer, outputs, options.metadata or {})
end

return gguf
