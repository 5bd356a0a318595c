-- Facts about dtypes.
local dtype = {}

---@type table<string, boolean>
dtype.is_half = { float16 = true, bfloat16 = true }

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

return dtype
