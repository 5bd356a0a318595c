-- Facts about dtypes.
local dtype = {}

---@type table<string, boolean>
dtype.is_half = { float16 = true, bfloat16 = true }

---The bytes of an element.
---@type table<string, integer>
-- stylua: ignore
dtype.size = {
  float64 = 8, float32 = 4, float16 = 2, bfloat16 = 2, float8_e4m3 = 1, float8_e5m2 = 1,
  int64 = 8, int32 = 4, int16 = 2, int8 = 1, uint8 = 1, bool = 1,
}

---@param name string
---@return boolean
function dtype.is_float(name) return name:find "float" ~= nil end

---@param name string
---@return boolean
function dtype.is_integer(name) return name:find "int" ~= nil end

---The float dtype in which to do several steps of arithmetic on `name`.
---@param name string
---@return string
function dtype.compute(name) return name == "float64" and name or "float32" end

local SPACINGS = {
  float64 = { 2 ^ -53, 2 ^ -1022 },
  float32 = { 2 ^ -24, 2 ^ -126 },
  bfloat16 = { 2 ^ -8, 2 ^ -126 },
  float16 = { 2 ^ -11, 2 ^ -14 },
}

---@param name string
---@return number gap below 1; nil unless it is a float of 16 bits or more
---@return number tiny its least normal number
function dtype.spacing(name) return unpack(SPACINGS[name] or {}) end

return dtype
