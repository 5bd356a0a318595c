-- The types of element that files hold, under each format's names.
local elements = {}

---@class neap.Element
---@field dtype string of the tensor that holds it
---@field size integer bytes in the file
---@field safetensors string?
---@field numpy string?
---@field is_widened boolean? an unsigned type that neap lacks

---@type neap.Element[]
local ALL = {
  { dtype = "float64", size = 8, safetensors = "F64", numpy = "f8" },
  { dtype = "float32", size = 4, safetensors = "F32", numpy = "f4" },
  { dtype = "float16", size = 2, safetensors = "F16", numpy = "f2" },
  { dtype = "bfloat16", size = 2, safetensors = "BF16" },
  { dtype = "float8_e4m3", size = 1, safetensors = "F8_E4M3" },
  { dtype = "float8_e5m2", size = 1, safetensors = "F8_E5M2" },
  { dtype = "int64", size = 8, safetensors = "I64", numpy = "i8" },
  { dtype = "int32", size = 4, safetensors = "I32", numpy = "i4" },
  { dtype = "int16", size = 2, safetensors = "I16", numpy = "i2" },
  { dtype = "int8", size = 1, safetensors = "I8", numpy = "i1" },
  { dtype = "uint8", size = 1, safetensors = "U8", numpy = "u1" },
  { dtype = "bool", size = 1, safetensors = "BOOL", numpy = "b1" },
  { dtype = "complex64", size = 8, safetensors = "C64", numpy = "c8" },
  { dtype = "complex128", size = 16, numpy = "c16" },
  { dtype = "int32", size = 2, safetensors = "U16", numpy = "u2", is_widened = true },
  { dtype = "int64", size = 4, safetensors = "U32", numpy = "u4", is_widened = true },
  { dtype = "int64", size = 8, safetensors = "U64", numpy = "u8", is_widened = true },
}

---@param naming "dtype"|"safetensors"|"numpy"
---@param name any
---@return neap.Element?
function elements.find(naming, name)
  for _, element in ipairs(ALL) do
    if name and element[naming] == name then return element end
  end
end

---@param x Tensor
---@return neap.Element
function elements.of(x) return (assert(elements.find("dtype", x.dtype))) end

---@param element neap.Element
---@param shape integer[]
---@return integer
function elements.bytes(element, shape)
  local bytes = element.size
  for _, size in ipairs(shape) do
    bytes = bytes * size
  end
  return bytes
end

return elements
