-- Writes small ONNX models as bytes.
local ffi = require "ffi"
local neap = require "neap"

local write = {}

local CODES = { float32 = 1, uint8 = 2, int32 = 6, int64 = 7, bool = 9, float16 = 10, uint32 = 12 }

local function varint(number)
  local bytes, rest = {}, ffi.cast("uint64_t", ffi.cast("int64_t", number))
  while rest >= 128 do
    bytes[#bytes + 1], rest = tonumber(rest % 128) + 128, rest / 128
  end
  return string.char(unpack(bytes)) .. string.char(tonumber(rest))
end

-- A field that holds a whole number or bytes, or one for each of a list.
local function field(id, value)
  if type(value) == "number" then return varint(id * 8) .. varint(value) end
  if type(value) == "string" then return varint(id * 8 + 2) .. varint(#value) .. value end
  local parts = {}
  for i, each in ipairs(value or {}) do
    parts[i] = field(id, each)
  end
  return table.concat(parts)
end
write.field = field

local function words(text)
  local list = {}
  for word in text:gmatch "%S+" do
    list[#list + 1] = word == "_" and "" or word
  end
  return list
end

local function header(name, x)
  return field(1, x.shape) .. field(2, CODES[x.dtype]) .. field(8, name)
end

function write.tensor(name, x) return header(name, x) .. field(9, x:to_bytes()) end

-- A tensor like `x`, whose bytes are in another file.
function write.external(name, x, entries)
  local pairs_ = {}
  for key, value in pairs(entries) do
    pairs_[#pairs_ + 1] = field(1, key) .. field(2, tostring(value))
  end
  table.sort(pairs_)
  return header(name, x) .. field(13, pairs_) .. field(14, 1)
end

function write.value(name, dtype, shape)
  local dims = {}
  for d, size in ipairs(shape or {}) do
    dims[d] = field(type(size) == "number" and 1 or 2, size)
  end
  local tensor = field(1, CODES[dtype] or 0) .. (shape and field(2, field(1, dims)) or "")
  return field(1, name) .. field(2, field(1, tensor))
end

local function attribute(name, value)
  local function typed(code, bytes) return field(1, name) .. bytes .. field(20, code) end
  if type(value) == "string" then return typed(3, field(4, value)) end
  if neap.is_tensor(value) then return typed(4, field(5, write.tensor("", value))) end
  if type(value) == "number" then
    return value % 1 == 0 and typed(2, field(3, value))
      or typed(1, "\21" .. neap.tensor(value):to_bytes())
  end
  if value.reference then return typed(1, field(21, value.reference)) end
  return value.nodes and typed(5, field(6, write.graph(value))) or typed(7, field(8, value))
end

-- `text` is like "y z = domain:Op a _ b", where _ is an input left out.
function write.node(text, attributes)
  local outputs, domain, name, inputs = text:match "^(.-) = ([%w.]-):?([%w_]+)%f[%s%z](.*)$"
  local list = {}
  for key, value in pairs(attributes or {}) do
    list[#list + 1] = attribute(key, value)
  end
  table.sort(list)
  return field(1, words(inputs))
    .. field(2, words(outputs))
    .. field(4, name)
    .. field(5, list)
    .. field(7, domain)
end

-- Inputs and outputs are lists of values, or their names in a string.
function write.graph(graph)
  local function values(given)
    local list = type(given) == "string" and words(given) or given
    for i, name in ipairs(type(given) == "string" and list or {}) do
      list[i] = write.value(name)
    end
    return list
  end
  return field(1, graph.nodes)
    .. field(5, graph.stored)
    .. field(11, values(graph.inputs))
    .. field(12, values(graph.outputs))
end

-- A function of the domain "local".
function write.procedure(name, inputs, outputs, nodes)
  return field(1, name)
    .. field(4, words(inputs))
    .. field(5, words(outputs))
    .. field(7, nodes)
    .. field(10, "local")
end

function write.model(graph)
  return field(1, 10)
    .. field(7, write.graph(graph))
    .. field(25, graph.functions)
    .. field(8, field(2, graph.opset or 18))
end

return write
