-- The rows of src/ops/elementwise.h as GLSL functions.
local core = require "neap.core"

local rows = select(2, core.elementwise_rows())

-- In C a test is a number, a cast comes before its operand, and a remainder has its dividend's sign.
local ON_ANY = {
  sign = "a > 0 ? 1 : a < 0 ? -1 : 0",
  logical_and = "a != 0 && b != 0",
  logical_or = "a != 0 || b != 0",
}
local ON_INTEGERS = {
  fmod = "b == 0 || b == -1 ? 0 : a - a / b * b",
  bitwise_left_shift = "b < 0 || b > 63 ? 0 : a << b",
}

-- Vulkan's own versions of these are inexact, or lack float64; see maths.glsl.
local IS_OURS = {}
for name in
  ("sqrt pow exp exp2 log log2 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"):gmatch "%S+"
do
  IS_OURS[name] = true
end

local PARAMETERS = { "real a", "real a, real b", "real a, real b, real c" }

---Defines an op for a type.
---@param p Printer
---@param op string
---@param type string
---@param real string the type's name in GLSL
---@param _ integer? the bits of the result that must be right
---@return string name
return function(p, op, type, real, _)
  local row, name = rows[op], ("%s_%s"):format(op, type)
  local text = ON_ANY[op]
    or type == "int64" and (ON_INTEGERS[op] or row.on_integers)
    or row.on_floats
  text = text:gsub("%f[%w_]R%(", "real("):gsub("([%w_]+)%(", function(called)
    if called ~= "real" then p:need '#include "vulkan/maths.glsl"' end
    return IS_OURS[called] and called .. "_of(" or nil
  end)
  -- With `precise`, sums and products stay apart, so a value has the same bits in every kernel.
  local definition = "real %s(%s) { precise real result = real(%s); return result; }"
  p:need((definition:format(name, PARAMETERS[row.inputs], text):gsub("%f[%w_]real%f[^%w_]", real)))
  return name
end
