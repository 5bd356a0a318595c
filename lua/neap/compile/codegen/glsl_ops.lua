-- The rows of src/ops/elementwise.h as GLSL functions. A shader defines only those that it calls.
local core = require "neap.core"

local rows = select(2, core.elementwise_rows())

---@param text string lines of `name: expression of a, b and c`; an indented one carries on
---@return table<string, string>
local function formulas(text)
  local all = {}
  for name, formula in text:gsub("\n  ", " "):gmatch "([%w_]+): ([^\n]+)" do
    all[name] = formula
  end
  return all
end

-- The rows whose C is not GLSL, and what they call of math.h and of src/ops/scalar.h.
local ON_ANY = formulas [[
sign: a > 0 ? 1 : a < 0 ? -1 : 0
logical_and: a != 0 && b != 0
logical_or: a != 0 || b != 0
]]

local ON_INTEGERS = formulas [[
fmod: b == 0 || b == -1 ? 0L : a - a / b * b
bitwise_left_shift: b < 0 || b > 63 ? 0L : a << b
whole_quotient: b == 0 ? 0L : b == -1 ? -a : a / b - int(a / b * b != a && (a < 0) != (b < 0))
common_multiple: a == 0 ? 0UL : uint64_t(abs(a)) / uint64_t(common_divisor(a, b)) * uint64_t(abs(b))
]]

-- `$name` is one of these or a row, and the other calls are GLSL's own or those of maths.glsl.
local ON_FLOATS = formulas [[
fabs: abs(a)
floor: floor(a)
ceil: ceil(a)
trunc: a < 0 ? ceil(a) : floor(a)
rint: abs(a) < 4503599627370496.0 ? copysign(abs(a) + 4503599627370496.0 - 4503599627370496.0, a) : a
isnan: isnan(a)
isinf: isinf(a)
isfinite: !isnan(a) && !isinf(a)
greatest: isnan(a) ? a : a > b ? a : b
least: isnan(a) ? a : a < b ? a : b
div: quotient_of(a, b, true)
reciprocal: $div(1.0, a)
sqrt: sqrt_of(a)
rsqrt: $div(1.0, $sqrt(a))
floor_remainder: $lacks_turn(fmod(a, b), b) != 0 ? fmod(a, b) + b : fmod(a, b)
floor_quotient: b == 0 ? a / b : $rint($div(a - fmod(a, b), b)) - $lacks_turn(fmod(a, b), b)
lacks_turn: a != 0 && (a < 0) != (b < 0)
exponent: a == 0 || $isfinite(a) == 0 ? 0 : exponent_of(a) + 1
pow: pow_of(a, b)
exponential: exp_of(a, 0.0, 0)
exp2: times_power_of_two(1.0, a)
expm1: abs(a) < 0.5 ? a * fma(a, taylor_sum(a, 2, 1), 1.0) : $exp(a) - 1
log: log_over(a, 1.0, 0.0)
log2: log_over(a, 0.693145751953125, 0.0000014286068203094173)
log10: log_over(a, 2.30255126953125, 0.000033823462795684016)
sin: sine_of(a, 0)
cos: sine_of(a, 1)
tan: $div($sin(a), $cos(a))
asin: atan2(a, $sqrt((1 - a) * (1 + a)))
acos: atan2($sqrt((1 - a) * (1 + a)), a)
atan: atan2(a, 1.0)
sinh: abs(a) < 1 ? a * fma(a * a, taylor_sum(a * a, 3, 2), 1.0)
  : copysign($plus_over(exp_of(abs(a), 0.0, -1), -0.25), a)
cosh: $plus_over(exp_of(abs(a), 0.0, -1), 0.25)
plus_over: a + b / a
tanh: copysign($over_two_more($expm1(-2 * abs(a))), a)
over_two_more: $div(a, a + 2)
asinh: copysign(abs(a) > 1e9 ? $log_twice(abs(a)) : log1p(abs(a) + a * a / (1 + $sqrt(1 + a * a))), a)
acosh: a < 1 ? NAN : a > 1e9 ? $log_twice(a) : log1p(a - 1 + $sqrt((a - 1) * (a + 1)))
log_twice: $log(a) + 0.6931471805599453
atanh: copysign(0.5 * log1p($div(2 * abs(a), 1 - abs(a))), a)
erf: abs(a) < 0.5 ? erf_near(a) : copysign(1 - erfc_far(abs(a)), a)
erfc: abs(a) < 0.5 ? 1 - erf_near(a) : a < 0 ? 2 - erfc_far(-a) : erfc_far(a)
sigmoid: 1 / (1 + $exp(-a))
silu_derivative: $sigmoid(a) * (1 + a * (1 - $sigmoid(a)))
normal_cdf: 0.5 * (1 + $erf(a * 0.7071067811865475))
gelu_derivative: $normal_cdf(a) + a * 0.3989422804014327 * $exp(-0.5 * a * a)
gelu_logit: a * fma(0.07135481627260025 * a, a, 1.5957691216057308)
gelu_tanh_derivative: $gelu_slope(a, $sigmoid($gelu_logit(a)))
gelu_slope: b * (1 - b) == 0 ? b : b + b * (1 - b) * a * (1.5957691216057308 + 0.21406444881780075 * a * a)
]]

-- lavapipe's `trunc` and `roundEven` are wrong for doubles. A subnormal is not 0, even if flushed.
local ON_FLOAT32 = formulas [[
rint: roundEven(a)
ne: a != b || (floatBitsToUint(a) ^ floatBitsToUint(b)) << 1 != 0
eq: $ne(a, b) == 0
normal_cdf: normal_cdf_float(a)
]]

-- Where only some bits matter, the device's own functions are good enough.
local ROUGH = formulas [[
exponential: exp2(a * 1.442695041)
div: quotient_of(a, b, false)
sqrt: a < 0 ? NAN : sqrt(a)
rsqrt: a < 0 ? NAN : inversesqrt(a)
tanh: abs(a) < 0.06 ? a * (1 - a * a * 0.33333333) : 1 - 2 / (1 + $exp(2 * a))
]]

local GLSL_HAS = " real int abs floor ceil floatBitsToUint roundEven isnan isinf fma exp2 sqrt inversesqrt "
local MATHS =
  '#define real %s\n#define MANTISSA %d\n#include "vulkan/maths.glsl"\n#undef real\n#undef MANTISSA'
local LIBRARIES = { float32 = MATHS:format("float", 23), float64 = MATHS:format("double", 52) }
LIBRARIES.int64 = '#include "vulkan/wholes.glsl"'

---@param name string
---@param type string
---@param is_rough boolean?
---@return string?
local function own_formula(name, type, is_rough)
  if type == "int64" then return ON_ANY[name] or ON_INTEGERS[name] end
  local narrow = type == "float32" and (is_rough and ROUGH[name] or ON_FLOAT32[name])
  return narrow or ON_ANY[name] or ON_FLOATS[name]
end

---Defines an op for a type, after all that it calls.
---@param p Printer
---@param op string
---@param type string
---@param real string the type's name in GLSL
---@param bits integer? of the result that must be right
---@return string name
local function define(p, op, type, real, bits)
  local name, row = ("%s_%s%s"):format(op, type, bits and "_rough" or ""), rows[op]
  local text = own_formula(op, type, bits ~= nil)
    or (type == "int64" and row.on_integers or row.on_floats)
      :gsub("%f[%w_]R%(", "real(")
      :gsub("([%w_]+)%(", function(called) return own_formula(called, type) and "$" .. called .. "(" end)
  text = text:gsub("%d+%.%d+", "real(%0lf)"):gsub("(%$?)([%w_]+)%(", function(is_ours, called)
    if is_ours ~= "" then return define(p, called, type, real, bits) .. "(" end
    if not GLSL_HAS:find(" " .. called .. " ", 1, true) then p:need(LIBRARIES[type]) end
  end)
  local inputs = row and row.inputs or text:find "%f[%w_]b%f[^%w_]" and 2 or 1
  -- With `precise`, sums and products stay apart, so a value has the same bits in every kernel.
  local definition = ("precise real %s(%s) { return real(%s); }"):format(
    name,
    ("real a, real b, real c"):sub(1, 8 * inputs - 2),
    text
  )
  p:need((definition:gsub("%f[%w_]real%f[^%w_]", real)))
  return name
end

return define
