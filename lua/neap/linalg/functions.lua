-- Functions of a matrix: powers, the exponential, the square root and the polar form.
local matrix = require "neap.linalg.matrix"
local ops = require "neap.linalg.primitives"
local solve = require "neap.linalg.solve"

local define, attach, H, where = matrix.define, matrix.attach, matrix.adjoint, ops.where

---@class neap.linalg.functions
local M = {}

---@type fun(a: Tensor, n: integer): Tensor
M.matrix_power = define("matrix_power", "a n:whole", {}, function(a, n)
  local size = matrix.order(a)
  if n == 0 then return where(ops.full(true, "bool", a.device), matrix.identity(a, size), a) end
  local square, left, power = n < 0 and solve.inv(a) or a, math.abs(n), nil
  while left > 0 do
    if left % 2 == 1 then power = power and power:matmul(square) or square end
    left = math.floor(left / 2)
    if left > 0 then square = square:matmul(square) end
  end
  return n == 1 and ops.clone(a) or power
end)

-- The terms of Padé's approximant of degree 13, which is exact in float64 up to this 1-norm (Higham,
-- 2005). In float32 a smaller norm keeps its denominator better conditioned.
local PADE, REACH, SHORT_REACH = { [0] = 1 }, 5.37, 2
for j = 1, 13 do
  PADE[j] = PADE[j - 1] * (14 - j) / (j * (27 - j))
end

---@param a Tensor
---@return Tensor
local function pade(a)
  local second = a:matmul(a)
  local fourth = second:matmul(second)
  local sixth, identity = second:matmul(fourth), matrix.identity(a, a:size(-1))
  local function three(j) return PADE[j] * second + PADE[j + 2] * fourth + PADE[j + 4] * sixth end
  local function half(j) return sixth:matmul(three(j + 8)) + three(j + 2) + PADE[j] * identity end
  local even, odd = half(0), a:matmul(half(1))
  return identity + solve.solve(even - odd, 2 * odd)
end

---The top right block of exp([aᴴ, g; 0, aᴴ]). Scaled to 1, g adds no squarings.
---@param g Tensor
---@param a Tensor
---@return Tensor
local function exp_gradient(g, _, a)
  local size, corner = a:size(-1), H(a)
  local unit = g:detach():abs():sum({ -2, -1 }, { keepdim = true })
  unit = where(unit:gt(0), unit, 1)
  local block = ops.cat({ ops.cat({ corner, g / unit }, -1), corner:pad(-1, size, 0) }, -2)
  return M.matrix_exp(block):narrow(-2, 1, size):narrow(-1, size + 1, size) * unit
end

---@type fun(a: Tensor): Tensor
M.matrix_exp = define("matrix_exp", "a", {}, function(a)
  local reach = matrix.epsilon(a) < 1e-10 and REACH or SHORT_REACH
  if matrix.order(a) <= 1 then return a:exp() end
  local norm = a:detach():abs():sum(-2):max(-1)
  local counts = where(norm:isfinite(), (norm / reach):log2():ceil():clamp(0), 0)
  local small = a:detach() * ops.exp2(-counts):unsqueeze(-1):unsqueeze(-1)
  return attach(ops.squarings(pade(small), counts:to "int32"), exp_gradient, a)
end)

---Solves h·y + y·h = c, for a Hermitian h. Unlike eigenvectors, y is smooth at equal eigenvalues.
---@param h Tensor
---@param c Tensor
---@return Tensor y
local function lyapunov(h, c)
  local w, v = ops.eigh(h:detach())
  local inner = H(v):matmul(c:detach()):matmul(v) / (w:unsqueeze(-1) + w:unsqueeze(-2))
  return attach(v:matmul(inner):matmul(H(v)), function(g, y, given)
    local c_grad = lyapunov(given, g)
    return -(c_grad:matmul(H(y)) + H(y):matmul(c_grad)), c_grad
  end, h, c)
end

---@param x Tensor
---@return Tensor
local function hermitian_part(x) return (x + H(x)) / 2 end

---@type fun(a: Tensor): Tensor
M.matrix_sqrth = define("matrix_sqrth", "a", {}, function(a)
  -- With a = l·lᴴ and l = u·s·vᴴ, the root is u·s·uᴴ, and no eigenvalue can round to below 0.
  local s, u = ops.svd(ops.cholesky(a:detach()), false)
  local root = hermitian_part((u * s:unsqueeze(-2)):matmul(H(u)))
  return attach(root, function(g, out) return lyapunov(out, hermitian_part(g)) end, a)
end)

---@param g Tensor
---@param u Tensor
---@param a Tensor
---@return Tensor
local function polar_gradient(g, u, a)
  local h, along = hermitian_part(H(u):matmul(a)), H(u):matmul(g)
  local within = u:matmul(lyapunov(h, along - H(along)))
  if a:size(-2) == a:size(-1) then return within end
  return within + solve.solve(h, g - u:matmul(along), { left = false })
end

---@type fun(a: Tensor): Tensor, Tensor
M.polar = define("polar", "a", {}, function(a)
  local rows, columns = matrix.sizes(a)
  if rows < columns then matrix.refuse("a has shape %s; it may not be wider than tall", a.shape) end
  local _, left, right = ops.svd(a:detach(), false)
  local u = attach(left:matmul(right), polar_gradient, a)
  return u, hermitian_part(H(u):matmul(a))
end)

return M
