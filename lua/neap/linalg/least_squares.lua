-- The rank of a matrix, and solving within it. The gradients hold while that rank stays the same.
local check = require "neap.base.check"
local matrix = require "neap.linalg.matrix"
local ops = require "neap.linalg.primitives"

local define, H, where = matrix.define, matrix.adjoint, ops.where

---@class neap.linalg.least_squares
local M = {}

---@alias RankOptions { atol: number|Tensor?, rtol: number|Tensor?, hermitian: boolean? }

local RANK_OPTIONS = { atol = { "value" }, rtol = { "value" }, hermitian = false }

---@param tolerance number|Tensor
---@return number|Tensor
local function for_each(tolerance)
  if type(tolerance) == "boolean" then matrix.refuse "a tolerance must be a number or a tensor" end
  if type(tolerance) == "number" then return tolerance end
  return (tolerance --[[@as Tensor]]):detach():unsqueeze(-1)
end

---@param a Tensor
---@param values Tensor singular, or eigenvalues
---@param options RankOptions
---@return Tensor mask of those that count
local function above_noise(a, values, options)
  local sizes = values:abs()
  if sizes:size(-1) == 0 then return sizes:gt(0) end
  local atol, rtol = for_each(options.atol or 0), options.rtol and for_each(options.rtol)
  if not rtol then
    rtol = matrix.epsilon(a) * math.max(matrix.sizes(a))
    rtol = check.is_tensor(atol) and where(atol:gt(0), 0, rtol) or atol > 0 and 0 or rtol
  end
  return sizes:gt(ops.maximum(rtol * sizes:max(-1, { keepdim = true }), atol))
end

---@type fun(a: Tensor, options: RankOptions?): Tensor
M.matrix_rank = define("matrix_rank", "a", RANK_OPTIONS, function(a, options)
  local values = (options.hermitian and ops.eigvalsh or ops.svdvals)(a:detach())
  return above_noise(a, values, options):sum(-1)
end)

---Golub and Pereyra's derivative, with products no larger than `a`.
---@param g Tensor
---@param inverse Tensor
---@param a Tensor
---@return Tensor
local function pinv_gradient(g, inverse, a)
  if a:size(-2) > a:size(-1) then return H(pinv_gradient(H(g), H(inverse), H(a))) end
  local square = H(g):matmul(inverse)
  local outside = square:matmul(H(inverse))
  outside = outside - a:matmul(inverse):matmul(outside)
  return outside
    - H(inverse:matmul(square))
    + H(inverse):matmul(inverse):matmul(H(g) - square:matmul(a))
end

---@param a Tensor
---@param options RankOptions
---@return Tensor
local function pinv(a, options)
  local values, u, vh = (options.hermitian and ops.eigh or ops.svd)(a:detach())
  local factors = where(above_noise(a, values, options), 1 / values, 0):to(values.dtype)
  local inverse = ((vh and H(vh) or u) * factors:unsqueeze(-2)):matmul(H(u))
  return matrix.attach(inverse, pinv_gradient, a)
end

---@type fun(a: Tensor, options: RankOptions?): Tensor
M.pinv = define("pinv", "a", RANK_OPTIONS, pinv)

---The factors are applied one by one. That leaves a small residual where a pseudo-inverse would not.
---@param a Tensor
---@param b Tensor
---@param rcond number?
---@return Tensor x
---@return Tensor rank
---@return Tensor singular_values
local function by_svd(a, b, rcond)
  local options = { rtol = rcond }
  local s, u, vh = ops.svd(a:detach(), false)
  local counts = above_noise(a, s, options)
  local along = where(counts:unsqueeze(-1), H(u):matmul(b:detach()) / s:unsqueeze(-1), 0)
  local function gradient(g, x, given, sides)
    local inverse = pinv(given, options)
    local b_grad, residual = H(inverse):matmul(g), sides - given:matmul(x)
    local unreached = g - inverse:matmul(given:matmul(g))
    local a_grad = residual:matmul(H(inverse:matmul(b_grad))) - b_grad:matmul(H(x))
    return a_grad + H(inverse):matmul(x):matmul(H(unreached)), b_grad
  end
  return matrix.attach(H(vh):matmul(along), gradient, a, b), counts:sum(-1), s
end

---@param a Tensor of full rank
---@param b Tensor
---@return Tensor x
---@return Tensor rank empty
---@return Tensor singular_values empty
local function by_qr(a, b)
  local is_wide = a:size(-2) < a:size(-1)
  local q, r = ops.qr(is_wide and H(a) or a, false)
  local solve = require("neap.linalg.solve").solve_triangular
  local x = is_wide and q:matmul(solve(H(r), b, { upper = false }))
    or solve(r, H(q):matmul(b), { upper = true })
  return x, ops.empty("int64", a.device, 0), ops.empty(a:real().dtype, a.device, 0)
end

local DRIVERS = { gels = by_qr, gelsd = by_svd, gelss = by_svd, gelsy = by_svd }

---@type fun(a: Tensor, b: Tensor, options: { rcond: number?, driver: "gelsd"|"gels"|"gelss"|"gelsy"? }?): Tensor, Tensor, Tensor, Tensor
M.lstsq = define("lstsq", "a b", { rcond = { "amount" }, driver = "gelsd" }, function(a, b, options)
  local rows, columns = matrix.sizes(a)
  local is_vector = b.ndim == 1
    or check.shape_text(b.shape) == check.shape_text(matrix.batch(a.shape, rows))
  local sides, driver = is_vector and b:unsqueeze(-1) or b, DRIVERS[options.driver]
  if not driver then
    matrix.refuse(
      "driver is %s; it must be one of %s",
      check.describe(options.driver),
      check.key_list(DRIVERS)
    )
  elseif driver == by_qr and options.rcond then
    matrix.refuse "the driver 'gels' takes the rank to be full, and so takes no rcond"
  elseif matrix.sizes(sides, "b") ~= rows then
    matrix.refuse("shapes %s and %s do not make a system", a.shape, b.shape)
  end
  local x, rank, s = driver(a, sides, options.rcond)
  local residuals = ops.empty(a:real().dtype, a.device, 0)
  if rows > columns then
    local misses = sides - a:matmul(x)
    residuals = (misses * misses:conj()):real():sum(-2)
  end
  return is_vector and x:squeeze(-1) or x, residuals, rank, s
end)

return M
