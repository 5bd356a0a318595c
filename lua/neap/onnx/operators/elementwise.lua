-- Arithmetic, activations, comparisons and casts.
local common = require "neap.onnx.operators.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local op = common.op

-- stylua: ignore
for name, row in pairs {
  Abs = { 6, "abs" }, Acos = { 7, "acos" }, Acosh = { 9, "acosh" }, Asin = { 7, "asin" },
  Asinh = { 9, "asinh" }, Atan = { 7, "atan" }, Atanh = { 9, "atanh" }, Ceil = { 6, "ceil" },
  Cos = { 7, "cos" }, Cosh = { 9, "cosh" }, Erf = { 9, "erf" }, Exp = { 6, "exp" },
  Floor = { 6, "floor" }, HardSwish = { 14, "hardswish" }, Log = { 6, "log" }, Mish = { 18, "mish" },
  Neg = { 6, "neg" }, Reciprocal = { 6, "reciprocal" }, Relu = { 6, "relu" }, Round = { 11, "round" },
  Sigmoid = { 6, "sigmoid" }, Sin = { 7, "sin" }, Sinh = { 9, "sinh" }, Softplus = { 1, "softplus" },
  Sqrt = { 6, "sqrt" }, Tan = { 7, "tan" }, Tanh = { 6, "tanh" }, Sign = { 9, "sign" },
  Expm1 = { 29, "expm1" }, Log1p = { 29, "log1p" }, Softsign = { 1, "softsign" },
} do
  local fn = neap[row[2]] --[[@as function]]
  op(name, row[1], "x", {}, function(_, x) return fn(x):to(x.dtype) end)
end

-- Before opset 7 these broadcast only by attributes, which are refused.
-- stylua: ignore
for name, row in pairs {
  Add = { 6, "add" }, Sub = { 6, "sub" }, Mul = { 6, "mul" },
  And = { 1, "logical_and" }, Or = { 1, "logical_or" }, Xor = { 1, "logical_xor" },
  Equal = { 1, "eq" }, Less = { 1, "lt" }, Greater = { 1, "gt" },
  LessOrEqual = { 12, "le" }, GreaterOrEqual = { 12, "ge" },
  BitwiseAnd = { 18, "bitwise_and" }, BitwiseOr = { 18, "bitwise_or" }, BitwiseXor = { 18, "bitwise_xor" },
} do
  local fn = neap[row[2]] --[[@as function]]
  op(name, row[1], "a b:value", {}, function(_, a, b) return fn(a, b) end)
end

op("Div", 6, "a b:value", {}, function(_, a, b)
  if dtype.is_float(a.dtype) then return a / b end
  return (a - a:fmod(b)):floor_divide(b) -- toward zero
end)

op(
  "Mod",
  10,
  "a b:value",
  { fmod = 0 },
  function(at, a, b) return at.fmod ~= 0 and a:fmod(b) or a % b end
)

op("Pow", 1, "x y:value", {}, function(_, x, y)
  local is_whole = type(y) == "number" and y % 1 == 0 and y >= 0
    or type(y) ~= "number" and dtype.is_integer(y.dtype)
  if y == 2 then return x * x end
  if dtype.is_float(x.dtype) or is_whole then return x:pow(y):to(x.dtype) end
  return x:to("float64"):pow(y):to(x.dtype)
end)

---@param fn fun(a: Tensor, b: Tensor): Tensor
---@return function
local function folded(fn)
  return function(_, ...)
    local all = { ... }
    local result = all[1]
    for i = 2, #all do
      result = fn(result, all[i])
    end
    return result
  end
end

local sum = folded(neap.add)
op("Max", 6, "first rest*", {}, folded(neap.maximum))
op("Min", 6, "first rest*", {}, folded(neap.minimum))
op("Sum", 6, "first rest*", {}, sum)
op("Mean", 6, "first rest*", {}, function(a, ...) return sum(a, ...) / select("#", ...) end)

op("Clip", 6, "x min:frozen?@11 max:frozen?@11", {}, function(a, x, low, high)
  if a.opset < 11 then
    low, high = low or -3.4028234663852886e38, high or 3.4028234663852886e38
  end
  return (low or high) and x:clamp(low, high) or x
end)

op("Not", 1, "x", {}, function(_, x) return x:logical_not() end)
op("IsNaN", 9, "x", {}, function(_, x) return x:isnan() end)
op("IsInf", 10, "x", { detect_negative = 1, detect_positive = 1 }, function(a, x)
  local positive = x:eq(math.huge):logical_and(a.detect_positive ~= 0)
  return positive:logical_or(x:eq(-math.huge):logical_and(a.detect_negative ~= 0))
end)
op("Where", 9, "condition x y", {}, function(_, mask, x, y) return neap.where(mask, x, y) end)

op(
  "BitShift",
  11,
  "x y",
  { direction = { "LEFT", "RIGHT" } },
  function(a, x, y)
    return (a.direction == "LEFT" and neap.bitwise_left_shift or neap.bitwise_right_shift)(x, y)
  end
)
op("BitwiseNot", 18, "x", {}, function(_, x) return x:bitwise_not() end)

-- Saturation and rounding modes concern only the float8 types, which are refused.
op(
  "Cast",
  6,
  "x",
  { to = "dtype", saturate = 1, round_mode = "string?" },
  function(a, x) return x:to(a.to) end
)
op(
  "CastLike",
  15,
  "x like:dtype",
  { saturate = 1, round_mode = "string?" },
  function(_, x, kind) return x:to(kind) end
)

op(
  "LeakyRelu",
  6,
  "x",
  { alpha = 0.01 },
  function(a, x) return x:leaky_relu { slope = a.alpha } end
)
op("Elu", 6, "x", { alpha = 1 }, function(a, x) return x:elu { alpha = a.alpha } end)
op("Celu", 12, "x", { alpha = 1 }, function(a, x) return x:celu { alpha = a.alpha } end)
op(
  "Selu",
  6,
  "x",
  { alpha = 1.67326319217681884765625, gamma = 1.05070102214813232421875 },
  function(a, x) return x:elu { alpha = a.alpha } * a.gamma end
)
op(
  "Gelu",
  20,
  "x",
  { approximate = { "none", "tanh" } },
  function(a, x) return x:gelu { approximate = a.approximate } end
)
op("Swish", 24, "x", { alpha = 1 }, function(a, x) return x * (x * a.alpha):sigmoid() end)
op(
  "SwiGLU",
  28,
  "gate value",
  { alpha = 1 },
  function(a, gate, value) return gate * (gate * a.alpha):sigmoid() * value end
)
op(
  "GeGLU",
  29,
  "gate value",
  { approximate = { "none", "tanh" } },
  function(a, gate, value) return gate:gelu { approximate = a.approximate } * value end
)
op(
  "HardSigmoid",
  6,
  "x",
  { alpha = 0.2, beta = 0.5 },
  function(a, x) return (x * a.alpha + a.beta):clamp(0, 1) end
)
op(
  "ThresholdedRelu",
  10,
  "x",
  { alpha = 1 },
  function(a, x) return neap.where(x:gt(a.alpha), x, 0) end
)
op("PRelu", 7, "x slope", {}, function(_, x, slope) return neap.where(x:lt(0), x * slope, x) end)
op("Shrink", 9, "x", { bias = 0, lambd = 0.5 }, function(a, x)
  local above = neap.where(x:gt(a.lambd), x - a.bias, 0)
  return neap.where(x:lt(-a.lambd), x + a.bias, above):to(x.dtype)
end)
