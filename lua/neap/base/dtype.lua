-- Facts about dtypes.
local capabilities = require "neap.base.capabilities"

local dtype = {}

---@type table<string, boolean>
dtype.is_half = { float16 = true, bfloat16 = true }

---The bytes of an element.
---@type table<string, integer>
-- stylua: ignore
dtype.size = {
  float64 = 8, float32 = 4, float16 = 2, bfloat16 = 2, float8_e4m3 = 1, float8_e5m2 = 1,
  int64 = 8, int32 = 4, int16 = 2, int8 = 1, uint8 = 1, bool = 1, complex64 = 8, complex128 = 16,
}

---@param name string
---@return boolean
function dtype.is_float(name) return name:find "float" ~= nil end

---@param name string
---@return boolean
function dtype.is_integer(name) return name:find "int" ~= nil end

---@param name string
---@return boolean
function dtype.is_complex(name) return name == "complex64" or name == "complex128" end

---@param name string
---@return boolean
function dtype.has_gradient(name) return dtype.is_float(name) or dtype.is_complex(name) end

---The dtype of a complex number's two parts. Any other is its own.
---@param name string
---@return string
function dtype.real(name)
  return name == "complex64" and "float32" or name == "complex128" and "float64" or name
end

---The complex dtype for numbers of this one.
---@param name string
---@return string
function dtype.complex(name) return dtype.real(name) == "float64" and "complex128" or "complex64" end

---The float or complex dtype in which to do several steps of arithmetic on `name`.
---@param name string
---@return string
function dtype.compute(name)
  return (name == "float64" or dtype.is_complex(name)) and name or "float32"
end

---The widest float that a device computes in. Every device stores and casts float64.
---@param device string
---@return string
function dtype.widest(device)
  local shaders = capabilities(device).shaders
  return shaders and not shaders.has_float64 and "float32" or "float64"
end

local SPACINGS = {
  float64 = { 2 ^ -53, 2 ^ -1022 },
  float32 = { 2 ^ -24, 2 ^ -126 },
  bfloat16 = { 2 ^ -8, 2 ^ -126 },
  float16 = { 2 ^ -11, 2 ^ -14 },
}

---@param name string
---@return number gap below 1; nil unless it is a float of 16 bits or more
---@return number tiny its least normal number
function dtype.spacing(name)
  local spacing = SPACINGS[name] or {}
  return spacing[1], spacing[2]
end

return dtype
