-- ONNX's element types, and its tensors, whether in the model's file or beside it.
local core = require "neap.core"
local disk = require "neap.io.disk"
local elements = require "neap.io.elements"
local exchange = require "neap.io.exchange"
local ffi = require "ffi"
local file = require "neap.io.file"
local protobuf = require "neap.onnx.protobuf"

local tensors = {}

local MOST_DIMENSIONS = 8
local MOST_READINGS = 8 -- of a file of external data, over all the tensors that share its bytes

---For each model that is loading, the bytes that it has taken from each file.
---@type table<neap.Reader, table<string, number>>
local taken = setmetatable({}, { __mode = "k" })

---By ONNX's number. Those that neap has are under its own names.
-- stylua: ignore
local TYPES = {
  "float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool", "float16",
  "float64", "uint32", "uint64", "complex64", "complex128", "bfloat16", "float8e4m3fn",
  "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz", "uint4", "int4", "float4e2m1", "float8e8m0",
  "uint2", "int2", "float6e2m3", "float6e3m2",
}

---Where a tensor without raw bytes has its elements. The rest take an int32 each.
local FIELDS = { float32 = "float_data", float64 = "double_data", int64 = "int64_data" }

---@param reader neap.Reader
---@param code integer?
---@return string
function tensors.dtype(reader, code)
  local name = TYPES[code] or ("number %.0f"):format(code or 0)
  if not elements.find("dtype", name) then reader:fail("the dtype %s is not supported", name) end
  return name
end

---@param path string
---@return string
local function folder_of(path) return path:match "^.*/" or "./" end

---@param folder string
---@return string with no links, ending in a slash
local function real(folder) return (assert(disk.resolve(folder)):gsub("/*$", "/", 1)) end

---Where links to external data may lead: the model's folder, and the one that the model is itself a
---link into. In Hugging Face's cache, that is the repository's blobs, which may be links to shared ones.
---@param path string of the model
---@return string[]
local function homes_of(path)
  local own = real(folder_of(path))
  local homes = { own, folder_of(disk.resolve(path) or own) }
  local cache, repository = own:match "^(.*/)(models%-%-[^/]+)/snapshots/"
  if cache then
    homes[3], homes[4] = cache .. repository .. "/blobs/", cache .. "blobs/"
  end
  return homes
end

---The file of external data.
---@param reader neap.Reader
---@param location string
---@return string
local function locate(reader, location)
  local folder = folder_of(reader.path)
  if not location:find "^[^/%z][^%z]*$" or ("/" .. location .. "/"):find("/../", 1, true) then
    reader:fail("its data is at '%s', which is not in the model's folder", location)
  end
  local path = disk.resolve(folder .. location)
  if not path then return reader:fail("its data is in %s, which is missing", folder .. location) end
  for _, home in ipairs(homes_of(reader.path)) do
    if path:sub(1, #home) == home then return folder .. location end
  end
  return reader:fail("its data is at '%s', a link that leaves the model's folder", location)
end

---@param reader neap.Reader
---@param proto table
---@param element neap.Element
---@param shape integer[]
---@return Tensor
local function external(reader, proto, element, shape)
  local entries, bytes = {}, elements.bytes(element, shape)
  for _, pair in ipairs(proto.external_data) do
    entries[pair.key or ""] = pair.value
  end
  local offset, length = entries.offset or "0", entries.length
  if not offset:find "^%d+$" then reader:fail("its offset, '%s', is no whole number", offset) end
  if length and tonumber(length) ~= bytes then
    reader:fail("its data has %s bytes, but its shape takes %.0f", length, bytes)
  end
  return file.read(reader.caller, locate(reader, entries.location or ""), function(data)
    data.part = reader.part
    if offset + bytes > data.size then
      reader:fail(
        "%s is cut short: it has %.0f bytes, and needs %.0f",
        data.path,
        data.size,
        offset + bytes
      )
    end
    local totals, key = taken[reader] or {}, disk.resolve(data.path) or data.path
    taken[reader], totals[key] = totals, (totals[key] or 0) + bytes
    if totals[key] > MOST_READINGS * data.size then
      data:fail("the model's tensors repeat its bytes over %d times", MOST_READINGS)
    end
    return data:range(tonumber(offset) --[[@as integer]], bytes):tensor(element, shape)
  end)
end

---@param pointer ffi.cdata*
---@param dtype string
---@param shape integer[]
---@return Tensor
local function copy(pointer, dtype, shape)
  if pointer == nil then return core.ops.empty(dtype, "cpu", shape) end
  return exchange.from_pointer(pointer, shape, { dtype = dtype })
end

---A tensor of the numbers in a span, which must fill the shape.
---@param span neap.ProtobufSpan
---@param dtype string
---@param shape integer[]
---@return Tensor
function tensors.from_span(span, dtype, shape)
  if FIELDS[dtype] then return copy(span.pointer, dtype, shape) end
  if not dtype:find "float" then return copy(span.pointer, "int32", shape):to(dtype) end
  local bits = ffi.new("uint16_t[?]", span.count)
  for i = 0, span.count - 1 do
    bits[i] = span.pointer[i]
  end
  return copy(bits, dtype, shape)
end

---@param reader neap.Reader
---@param proto table a TensorProto
---@return Tensor
local function read(reader, proto)
  local dtype = tensors.dtype(reader, proto.data_type)
  if proto.segment then reader:fail "a tensor in segments is not supported" end
  if proto.dims.count > MOST_DIMENSIONS then
    reader:fail("%d dimensions are not supported; the limit is 8", proto.dims.count)
  end
  local element, shape = assert(elements.find("dtype", dtype)), protobuf.numbers(proto.dims)
  local span = 1 -- of the sizes above 0, as an empty tensor has strides too
  for _, size in ipairs(shape) do
    span = span * math.max(size, 1)
    if size < 0 or span > 2 ^ 48 then reader:fail("its shape has a size of %.0f", size) end
  end
  if proto.data_location == 1 then return external(reader, proto, element, shape) end
  local raw, bytes = proto.raw_data, elements.bytes(element, shape)
  local numbers = proto[FIELDS[dtype] or "int32_data"]
  local held = raw and raw.count or numbers.count * element.size
  if held ~= bytes then
    reader:fail("its data has %.0f bytes, but its shape takes %.0f", held, bytes)
  end
  return raw and copy(raw.pointer, dtype, shape) or tensors.from_span(numbers, dtype, shape)
end

---@param reader neap.Reader
---@param proto table a TensorProto
---@return Tensor on the CPU
function tensors.read(reader, proto) return core.keep(core.mark(), read(reader, proto)) end

return tensors
