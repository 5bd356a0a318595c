-- The elementwise primitives on complex tensors. In those of two inputs, either may be real or a number.
local core = require "neap.core"
local functions = require "neap.ops.complex.functions"
local parts = require "neap.ops.complex.parts"

local ops = core.ops
local is_complex, join, split = parts.is_complex, parts.join, parts.split
local as_complex, as_real, where = ops.as_complex, ops.view_as_real, ops.where

---@type table<string, fun(...: any): Tensor>
local M = {}

local LARGEST_MULTIPLIED = 64 -- of whole exponents

for _, name in ipairs { "add", "sub" } do
  M[name] = function(a, b)
    a, b = parts.both(a, b)
    return as_complex(ops[name](as_real(a), as_real(b)))
  end
end

function M.neg(a) return as_complex(-as_real(a)) end

---Multiplies or divides both parts by something real.
---@param op function
---@param z Tensor
---@param factor Tensor|number
---@return Tensor
local function scaled(op, z, factor)
  if type(factor) == "number" or factor.ndim == 0 then return as_complex(op(as_real(z), factor)) end
  local re, im = split(z)
  return join(op(re, factor), op(im, factor))
end

function M.mul(first, second)
  first, second = parts.promoted(first, second)
  if not is_complex(first) then return scaled(ops.mul, second, first) end
  if not is_complex(second) then return scaled(ops.mul, first, second) end
  local a, b = split(first)
  local c, d = split(second)
  return join(a * c - b * d, a * d + b * c)
end

function M.square(a)
  local x, y = split(a)
  return join((x - y) * (x + y), x * y * 2)
end

local divide = parts.holomorphic(
  functions.div,
  function(_, _, b) return b:reciprocal() end,
  function(out, _, b) return -out / b end
)

function M.div(a, b)
  if is_complex(b) then return divide(parts.both(a, b)) end
  return scaled(ops.div, parts.promoted(a, b))
end

---@type table<string, fun(out: Tensor, z: Tensor): Tensor>
local derivatives = {
  exp = function(out) return out end,
  exp2 = function(out) return out * math.log(2) end,
  expm1 = function(_, z) return z:exp() end,
  log = function(_, z) return z:reciprocal() end,
  log2 = function(_, z) return z:reciprocal() / math.log(2) end,
  log10 = function(_, z) return z:reciprocal() / math.log(10) end,
  log1p = function(_, z) return (z + 1):reciprocal() end,
  sqrt = function(out) return out:reciprocal() * 0.5 end,
  rsqrt = function(out) return out:square() * out * -0.5 end,
  reciprocal = function(out) return -out:square() end,
  sigmoid = function(out) return out * (-out + 1) end,
  sin = function(_, z) return z:cos() end,
  cos = function(_, z) return -z:sin() end,
  tan = function(out) return out:square() + 1 end,
  sinh = function(_, z) return z:cosh() end,
  cosh = function(_, z) return z:sinh() end,
  tanh = function(out) return -out:square() + 1 end,
  asin = function(_, z) return (-(z - 1)):rsqrt() * (z + 1):rsqrt() end,
  acos = function(_, z) return -(-(z - 1)):rsqrt() * (z + 1):rsqrt() end,
  atan = function(_, z) return (1 + z:square()):reciprocal() end,
  asinh = function(_, z) return (1 + z:square()):rsqrt() end,
  acosh = function(_, z) return (z - 1):rsqrt() * (z + 1):rsqrt() end,
  atanh = function(_, z) return ((1 - z) * (1 + z)):reciprocal() end,
}
for name, derivative in pairs(derivatives) do
  M[name] = parts.holomorphic(functions[name], derivative)
end

local power = parts.holomorphic(
  function(x, y, c, d)
    local size, angle = functions.log(x, y)
    local re, im = functions.exp(c * size - d * angle, d * size + c * angle)
    local is_one = c:eq(0):logical_and(d:eq(0))
    local is_exact = x:eq(0):logical_and(y:eq(0)):logical_and(c:gt(0)):logical_or(is_one)
    return where(is_exact, is_one, re), where(is_exact, 0, im)
  end,
  function(_, a, b) return b * a ^ where(b:eq(0), 1, b - 1) end,
  function(out, a, b) return out * where(a:eq(0):logical_and(b:real():ge(0)), 1, a):log() end
)

---@param z Tensor
---@param n integer above 0
---@return Tensor
local function multiplied(z, n)
  if n == 1 then return z end
  local even = multiplied(z, math.floor(n / 2)):square()
  return n % 2 == 1 and even * z or even
end

function M.pow(a, b)
  if b == 1 then return a:clone() end
  if b == 0.5 or b == -0.5 then return b > 0 and a:sqrt() or a:rsqrt() end
  if type(b) == "number" and b % 1 == 0 and b ~= 0 and math.abs(b) <= LARGEST_MULTIPLIED then
    return multiplied(b > 0 and a or a:reciprocal(), math.abs(b))
  end
  return power(parts.both(a, b))
end

function M.abs(a) return ops.hypot(split(a)) end

function M.where(mask, first, second)
  if not (is_complex(first) or is_complex(second)) then return where(mask:real(), first, second) end
  first, second = parts.both(first, second)
  local a, b = split(first)
  local c, d = split(second)
  return join(where(mask, a, c), where(mask, b, d))
end

for name, combine in pairs { eq = ops.logical_and, ne = ops.logical_or } do
  M[name] = function(first, second)
    first, second = parts.promoted(first, second)
    local a, b = split(first)
    local c, d = split(second)
    return combine(ops[name](a, c), ops[name](b or 0, d or 0))
  end
end

for name, combine in pairs { isnan = "logical_or", isinf = "logical_or", isfinite = "logical_and" } do
  M[name] = function(a)
    local x, y = split(a)
    return ops[combine](ops[name](x), ops[name](y))
  end
end

for _, name in ipairs { "logical_not", "logical_and", "logical_or", "logical_xor" } do
  M[name] = function(a, b)
    return ops[name](is_complex(a) and a:ne(0) or a, is_complex(b) and b:ne(0) or b)
  end
end

return M
