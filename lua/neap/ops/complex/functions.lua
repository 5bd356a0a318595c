-- The elementary functions of x + iy, on real tensors. No step overflows unless the result does, and
-- on a branch cut the sign of a zero picks the side, as in C. The inverse functions follow Kahan's
-- "Branch cuts for complex elementary functions".
local core = require "neap.core"

local ops = core.ops
local atan2, hypot, where = ops.atan2, ops.hypot, ops.where

---@alias OnParts fun(x: Tensor, y: Tensor): Tensor, Tensor

---@type table<string, OnParts>
local M = {}

---@param size Tensor not negative
---@param sign Tensor
---@return Tensor
local function with_sign(size, sign) return where((sign + sign:reciprocal()):lt(0), -size, size) end

---A product that is 0 where `factor` is, even if `size` has overflowed.
---@param size Tensor
---@param factor Tensor
---@return Tensor
local function times(size, factor) return where(factor:eq(0), size:sign(), size) * factor end

---root² · (cos(angle) + i sin(angle))
---@type OnParts
local function turned(root, angle)
  return root * angle:cos() * root, where(angle:eq(0), angle, root * angle:sin() * root)
end

function M.exp(x, y) return turned((x * 0.5):exp(), y) end
function M.exp2(x, y) return turned((x * 0.5):exp2(), y * math.log(2)) end

function M.expm1(x, y)
  local re, im = M.exp(x, y)
  return where(x:gt(1), re - 1, x:expm1() * y:cos() - 2 * (y * 0.5):sin():square()), im
end

function M.log(x, y)
  local width, height = x:abs(), y:abs()
  local big, small = ops.maximum(width, height), ops.minimum(width, height)
  local is_near_1 = big:gt(0.5):logical_and(big:lt(2))
  local ratio = where(small:eq(big), 1, small / big)
  local rest = where(is_near_1, (big - 1) * (big + 1) + small:square(), ratio:square())
  return where(is_near_1, 1, big):log() + 0.5 * rest:log1p(), atan2(y, x)
end

for name, base in pairs { log2 = 2, log10 = 10 } do
  M[name] = function(x, y)
    local re, im = M.log(x, y)
    return re / math.log(base), im / math.log(base)
  end
end

function M.log1p(x, y)
  local re, im = M.log(x + 1, y)
  return where(hypot(x, y):lt(0.5), 0.5 * (x * (x + 2) + y:square()):log1p(), re), im
end

function M.sqrt(x, y)
  local width, height = x:abs(), y:abs()
  -- Scaled away from both ends of the range, by the square of a power of 2.
  local root = where(ops.maximum(width, height):gt(1), 0.5, 2 ^ 25):to(x.dtype)
  local unit = 0.5 * root:square()
  local major = (width * unit + hypot(width * unit, height * unit)):sqrt() / root
  local minor = where(height:eq(0):logical_or(y:isinf()), height, height / (2 * major))
  local is_left = x:lt(0)
  return where(is_left, minor, major), with_sign(where(is_left, major, minor), y)
end

---(a + ib) / (c + id) by Smith's method, in which nothing is squared.
---@param a Tensor|number
---@param b Tensor|number
---@param c Tensor
---@param d Tensor
---@return Tensor
---@return Tensor
local function divide(a, b, c, d)
  local is_wide = c:abs():ge(d:abs())
  local big, small = where(is_wide, c, d), where(is_wide, d, c)
  local unit = where(big:abs():gt(0.5), 0.5, 1):to(c.dtype) -- keeps the sums in range
  local ratio = where(small:eq(0), small, small / big) * unit
  local p, q = where(is_wide, unit, ratio), where(is_wide, ratio, unit)
  local size = big * unit + small * ratio
  return (a * p + b * q) / size, (b * p - a * q) / size
end
M.div = divide --[[@as any]]

function M.reciprocal(x, y) return divide(1, 0, x, y) end
function M.rsqrt(x, y) return M.reciprocal(M.sqrt(x, y)) end

function M.sigmoid(x, y)
  local is_left = x:lt(0)
  local re, im = M.exp(ops.neg(x:abs()), where(is_left, y, -y))
  return divide(where(is_left, re, 1), where(is_left, im, 0), re + 1, im)
end

function M.sinh(x, y) return x:sinh() * y:cos(), times(x:cosh(), y:sin()) end
function M.cosh(x, y) return x:cosh() * y:cos(), times(x:sinh(), y:sin()) end
function M.cos(x, y) return M.cosh(-y, x) end

function M.tanh(x, y)
  local ratio, slope = x:tanh(), y:tan()
  local size, secant = 1 + (ratio * slope):square(), x:cosh():reciprocal()
  return ratio * (1 + slope:square()) / size, slope * secant * secant / size
end

---asinh(2·half), also where twice it would overflow.
---@param half Tensor
---@return Tensor
local function asinh_of_twice(half)
  local is_large = half:abs():gt(2 ^ 40)
  return where(is_large, half:asinh() + half:sign() * math.log(2), (2 * half):asinh())
end

---The parts of sqrt(1 - z) / 2, and of sqrt(1 + z).
---@param x Tensor
---@param y Tensor
---@return Tensor, Tensor, Tensor, Tensor
local function roots(x, y)
  local a, b = M.sqrt(1 - x, -y)
  return 0.5 * a, 0.5 * b, M.sqrt(1 + x, y)
end

function M.asin(x, y)
  local a, b, c, d = roots(x, y)
  return atan2(0.5 * x, a * c - b * d), asinh_of_twice(a * d - b * c)
end

function M.acos(x, y)
  local a, b, c, d = roots(x, y)
  return 2 * atan2(2 * a, c), asinh_of_twice(b * c - a * d)
end

function M.acosh(x, y)
  local re, im = M.acos(x, y)
  return im:abs(), with_sign(re, y)
end

function M.atanh(x, y)
  local width = x:abs()
  local gap = hypot(1 - width, y)
  local far = 0.25 * (4 * (width / gap / gap)):log1p()
  local re = where(gap:lt(0.5), 0.5 * (hypot(1 + width, y):log() - gap:log()), far)
  local unit = ops.maximum(width, y:abs()):clamp(1)
  local across = (1 - x) / unit * ((1 + x) * 0.5) - y / unit * (y * 0.5)
  return with_sign(re, x), 0.5 * atan2(y / unit, across)
end

-- Each of these is another with the parts swapped, going in and coming out.
for name, other in pairs { sin = "sinh", tan = "tanh", asinh = "asin", atan = "atanh" } do
  M[name] = function(x, y)
    local im, re = M[other](y, x)
    return re, im
  end
end

return M
