-- The types of GGUF's tensors.
local quantized = require "neap.ops.quantized"

local types = {}

---@class neap.GgufType
---@field name string as in `quantized.types`
---@field dtype string? of a tensor that holds it as it is
---@field code integer in a file
---@field file_type integer `general.file_type` of a model that is mostly of this type

---@type neap.GgufType[]
local ALL = {
  { name = "f32", dtype = "float32", code = 0, file_type = 0 },
  { name = "f16", dtype = "float16", code = 1, file_type = 1 },
  { name = "bf16", dtype = "bfloat16", code = 30, file_type = 32 },
  { name = "q4_0", code = 2, file_type = 2 },
  { name = "q4_1", code = 3, file_type = 3 },
  { name = "q5_0", code = 6, file_type = 8 },
  { name = "q5_1", code = 7, file_type = 9 },
  { name = "q8_0", code = 8, file_type = 7 },
  { name = "q4_k", code = 12, file_type = 15 },
  { name = "q5_k", code = 13, file_type = 17 },
  { name = "q6_k", code = 14, file_type = 18 },
}

types.SUPPORTED = "F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K and Q6_K"

-- The others, for messages.
local REFUSED = [[
  9=Q8_1 10=Q2_K 11=Q3_K 15=Q8_K 16=IQ2_XXS 17=IQ2_XS 18=IQ3_XXS 19=IQ1_S 20=IQ4_NL 21=IQ3_S 22=IQ2_S
  23=IQ4_XS 24=I8 25=I16 26=I32 27=I64 28=F64 29=IQ1_M 31=Q4_0_4_4 32=Q4_0_4_8 33=Q4_0_8_8 34=TQ1_0
  35=TQ2_0 39=MXFP4 40=NVFP4 41=Q1_0 42=Q2_0 43=F8_E4M3
]]

---@param key string|integer a name, a dtype or a code
---@return neap.GgufType?
function types.find(key)
  for _, each in ipairs(ALL) do
    if each.name == key or each.dtype == key or each.code == key then return each end
  end
end

---@param code integer that `find` does not know
---@return string
function types.refused_name(code)
  return REFUSED:match(("%%s%d=(%%S+)"):format(code)) or ("number %d"):format(code)
end

---@param kind neap.GgufType
---@param shape integer[]
---@return integer
function types.bytes(kind, shape)
  local block, count = quantized.types[kind.name], 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count / block.values * block.bytes
end

return types
