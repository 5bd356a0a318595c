-- The rows of src/ops/elementwise.h as GLSL functions. A shader defines only those that it calls.
local rows = select(2, require("neap.core").elementwise_rows())

-- The rows whose C is not GLSL, and what rows call of math.h and src/ops/scalar.h. One with no
-- prefix is for floats, and `rough` is for when only some bits matter. `$name` is one of these or a
-- row, and other calls are to GLSL or to a file of LIBRARIES. lavapipe's `trunc` and `roundEven`
-- are wrong for doubles. A subnormal is not equal to 0, even on a device that flushes it.
-- `normal_tail` is the fit in kernels/cpu/maths.h.
local TEXT = [[
any.sign: a > 0 ? 1 : a < 0 ? -1 : 0;
any.logical_and: a != 0 && b != 0;  any.logical_or: a != 0 || b != 0;
int64.fmod: b == 0 || b == -1 ? 0L : a - a / b * b;
int64.bitwise_left_shift: b < 0 || b > 63 ? 0L : a << b;
int64.whole_quotient: b == 0 ? 0L : b == -1 ? -a : a / b - int(a / b * b != a && (a ^ b) < 0);
int64.common_multiple: a == 0 ? 0UL : uint64_t(abs(a)) / common_divisor(a, b) * uint64_t(abs(b));
fabs: abs(a);  isnan: isnan(a);  isinf: isinf(a);  isfinite: !isnan(a) && !isinf(a);
float32.ne: a != b || (floatBitsToUint(a) ^ floatBitsToUint(b)) << 1 != 0;
float64.ne: a != b || (bits_of(a) ^ bits_of(b)) << 1 != 0;  eq: $ne(a, b) == 0;
greatest: mix(mix(b, a, a > b), a, isnan(a));  least: mix(mix(b, a, a < b), a, isnan(a));
fmax: max(a, b);
trunc: a < 0 ? ceil(a) : floor(a);  float32.rint: roundEven(a);
rint: abs(a) < 1L << 52 ? copysign(abs(a) + real(1L << 52) - real(1L << 52), a) : a;
div: quotient_of(a, b, true);  rough.div: quotient_of(a, b, false);  reciprocal: $div(1.0, a);
sqrt: sqrt_of(a);  rough.sqrt: a < 0 ? NAN : sqrt(a);
rsqrt: $div(1.0, $sqrt(a));  rough.rsqrt: a < 0 ? NAN : inversesqrt(a);
floor_remainder: $differ(fmod(a, b), b) != 0 ? fmod(a, b) + b : fmod(a, b);
floor_quotient: b == 0 ? a / b : $rint($div(a - fmod(a, b), b)) - $differ(fmod(a, b), b);
differ: a != 0 && (a < 0) != (b < 0);
exponent: a == 0 || $isfinite(a) == 0 ? 0 : exponent_of(a) + 1;
exponential: exp_of(a, 0.0, 0);  rough.exponential: exp2(a * 1.442695041);
exp2: times_power_of_two(1.0, a);  pow: pow_of(a, b);
expm1: mix($exp(a) - 1, a * fma(a, taylor_sum(a, 2, 1), 1.0), abs(a) < 0.5);
log: log_over(a, 1.0, 0.0);  log2: log_over(a, 0.693145751953125, 0.0000014286068203094173);
log10: log_over(a, 2.30255126953125, 0.000033823462795684016);
log1p: 1 + a == 1 ? a : $log(1 + a) + (a > -1 && a < 1e18 ? (a - (1 + a - 1)) / (1 + a) : 0.0);
sin: sine_of(a, 0);  cos: sine_of(a, 1);  tan: $div($sin(a), $cos(a));
asin: atan2(a, $other_side(a));  acos: atan2($other_side(a), a);  atan: atan2(a, 1.0);
other_side: $sqrt((1 - a) * (1 + a));
sinh: abs(a) < 1 ? a * fma(a * a, taylor_sum(a * a, 3, 2), 1.0)
  : copysign($plus_over(exp_of(abs(a), 0.0, -1), -0.25), a);
cosh: $plus_over(exp_of(abs(a), 0.0, -1), 0.25);  plus_over: a + b / a;
tanh: copysign($over_two_more($expm1(-2 * abs(a))), a);  over_two_more: a / (a + 2);
rough.tanh: abs(a) < 0.06 ? a * (1 - a * a * 0.33333333) : 1 - 2 / (1 + $exp(2 * a));
asinh: copysign($unsigned_asinh(abs(a)), a);  log_twice: $log(a) + 0.6931471805599453;
unsigned_asinh: a > 1e9 ? $log_twice(a) : $log1p(a + a * a / (1 + hypot(a, 1.0)));
acosh: a < 1 ? NAN : a > 1e9 ? $log_twice(a) : $log1p(a - 1 + $sqrt((a - 1) * (a + 1)));
atanh: copysign(0.5 * $log1p($div(2 * abs(a), 1 - abs(a))), a);
erf: abs(a) < 0.5 ? erf_near(a) : copysign(1 - erfc_far(abs(a)), a);
erfc: abs(a) < 0.5 ? 1 - erf_near(a) : a < 0 ? 2 - erfc_far(-a) : erfc_far(a);
sigmoid: 1 / (1 + $exp(-a));  silu_derivative: $sigmoid(a) * (1 + a * (1 - $sigmoid(a)));
normal_cdf: 0.5 * (1 + $erf(a * 0.7071067811865475));
float32.normal_cdf: a < 0 ? $normal_tail(abs(a)) : 1 - $normal_tail(abs(a));
normal_tail: exp2(fma(a, fma(a, fma(a, fma(a, fma(a, fma(a, fma(a, fma(a, fma(a, fma(a,
  -0.0000000200676846, 0.000000638969413), -0.00000865660815), 0.0000632405263), -0.000234956139),
  -0.0000910154988), 0.0070556111), -0.0525123012), -0.45919888), -1.15110645), -1.0));
gelu_derivative: $normal_cdf(a) + a * 0.3989422804014327 * $exp(-0.5 * a * a);
gelu_logit: a * fma(0.07135481627260025 * a, a, 1.5957691216057308);
gelu_tanh_derivative: $gelu_slope(a, $sigmoid($gelu_logit(a)));
gelu_slope: b * (1 - b) == 0 ? b
  : b + b * (1 - b) * a * (1.5957691216057308 + 0.21406444881780075 * a * a);
]]

local FORMULAS = {} ---@type table<string, string>
for name, formula in TEXT:gmatch "([%w_.]+): ([^;]+);" do
  FORMULAS[name] = formula
end

local GLSL_HAS = " real int abs floor ceil roundEven isnan isinf fma max mix exp2 sqrt inversesqrt "
local MATHS = '#define real %s\n#define MANTISSA %d\n#include "vulkan/maths.glsl"'
local LIBRARIES = { float32 = MATHS:format("float", 23), float64 = MATHS:format("double", 52) }
LIBRARIES.int64 = '#include "vulkan/wholes.glsl"'

---Defines an op for a type, after all that it calls.
---@param p Printer
---@param op string
---@param type string
---@param real string the type's name in GLSL
---@param bits integer? of the result that must be right
---@return string name
local function define(p, op, type, real, bits)
  local function own(name)
    local special = bits and FORMULAS["rough." .. name] or FORMULAS[type .. "." .. name]
    return special or FORMULAS["any." .. name] or type ~= "int64" and FORMULAS[name]
  end
  local name, row = ("%s_%s%s"):format(op, type, bits and "_rough" or ""), rows[op]
  local text = own(op) or row[type == "int64" and "on_integers" or "on_floats"]:gsub("R%(", "real(")
  text = text:gsub("%d+%.%d+", "real(%0lf)"):gsub("(%$?)%f[%w_]([%l%d_]+)%(", function(mark, called)
    local is_formula = mark == "$" or not own(op) and own(called)
    if is_formula then return define(p, called, type, real, bits) .. "(" end
    if not GLSL_HAS:find(" " .. called .. " ", 1, true) then p:need(LIBRARIES[type]) end
  end)
  local inputs = row and row.inputs or text:find "%f[%w_]b%f[^%w_]" and 2 or 1
  -- With `precise`, sums and products stay apart, so a value has the same bits in every kernel.
  local head = ("precise real %s(%s)"):format(
    name,
    ("real a, real b, real c"):sub(1, 8 * inputs - 2)
  )
  p:need((("%s { return real(%s); }"):format(head, text):gsub("%f[%w_]real%f[^%w_]", real)))
  return name
end

return define
