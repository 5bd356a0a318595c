-- Determinants, from LU factors. The derivatives of `det` hold at singular matrices too.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local matrix = require "neap.linalg.matrix"
local ops = require "neap.linalg.primitives"

local define, attach, H, where = matrix.define, matrix.attach, matrix.adjoint, ops.where

---@class neap.linalg.determinant
local M = {}

---@param lu Tensor
---@param pivots Tensor
---@return Tensor the pivots' values, negated where rows were exchanged
local function signed_diagonal(lu, pivots)
  local values = ops.diagonal(lu)
  return where(pivots:eq(ops.ramp(1, 1, "int32", lu.device, lu:size(-1))), values, -values)
end

---@param x Tensor a number for each matrix
---@return Tensor
local function for_each(x) return x:unsqueeze(-1):unsqueeze(-1) end

---The adjoint of the adjugate, which is conj(det(a))·a⁻ᴴ wherever there is an inverse. It is a
---polynomial in the factors, so a zero pivot may be replaced by one far below every other element.
---@param lu Tensor
---@param pivots Tensor
---@return Tensor
local function cofactors(lu, pivots)
  if lu:numel() == 0 then return ops.clone(lu) end
  local wide = lu:to(dtype.is_complex(lu.dtype) and "complex128" or "float64")
  local least = where(wide:eq(0), 1, wide:abs()):min({ -2, -1 }, { keepdim = true })
  local is_zero = wide:eq(0):logical_and(matrix.on_diagonal(lu, lu:size(-1)))
  wide = where(is_zero, (least * 2 ^ -60):clamp(2 ^ -1000), wide)
  local det = signed_diagonal(wide, pivots):prod(-1)
  return (for_each(det:conj()) * ops.inv(wide, pivots, nil, wide, true)):to(lu.dtype)
end

---@param x Tensor
---@return Tensor the product of the elements before each in its row
local function product_before(x) return x:cumprod(-1):pad(-1, 1, -1, { value = 1 }) end

---The gradient of `cofactors`, in the basis of the singular vectors, where nothing is divided.
---@param g Tensor
---@param a Tensor
---@return Tensor
local function cofactors_gradient(g, _, a)
  if a:numel() == 0 then return g end
  local s, u, vh = ops.svd(a, false)
  local is_on = matrix.on_diagonal(a, a:size(-1))
  local rest = where(is_on, 1, s:unsqueeze(-2))
  local others = where(is_on, 0, product_before(rest) * product_before(rest:flip(-1)):flip(-1))
  local turned = for_each((M.det(u) * M.det(vh)):conj()) * vh:matmul(H(g)):matmul(u)
  local along = (others * ops.diagonal(turned):unsqueeze(-2)):sum(-1)
  return u:matmul(along:diag_embed() - others * turned):matmul(vh)
end

---@type fun(g: Tensor, det: Tensor, a: Tensor, lu: Tensor, pivots: Tensor): Tensor
local function det_gradient(g, _, a, lu, pivots)
  return for_each(g) * attach(cofactors(lu, pivots), cofactors_gradient, a)
end

---@type fun(a: Tensor): Tensor
M.det = define("det", "a", {}, function(a)
  matrix.order(a)
  local lu, pivots = ops.lu(core.detach(a))
  return attach(signed_diagonal(lu, pivots):prod(-1), det_gradient, a, lu, pivots)
end)

---@type fun(g: Tensor, log: Tensor, a: Tensor, lu: Tensor, pivots: Tensor): Tensor
local function log_gradient(g, _, a, lu, pivots)
  return for_each(g) * ops.inv(lu, pivots, nil, a, true)
end

---@type fun(g: Tensor, sign: Tensor, a: Tensor, lu: Tensor, pivots: Tensor): Tensor
local function sign_gradient(g, sign, a, lu, pivots)
  local turn = g * sign:conj()
  return log_gradient(turn - turn:real(), sign, a, lu, pivots)
end

---@param a Tensor
---@return Tensor sign
---@return Tensor log
local function slogdet(a)
  matrix.order(a)
  local lu, pivots = ops.lu(core.detach(a))
  local values = signed_diagonal(lu, pivots)
  local log = values:abs():log():sum(-1)
  local sign = where(log:isnan(), log, values:sgn():prod(-1))
  if dtype.is_complex(a.dtype) then sign = attach(sign, sign_gradient, a, lu, pivots) end
  return sign, attach(log, log_gradient, a, lu, pivots)
end

---@type fun(a: Tensor): Tensor, Tensor
M.slogdet = define("slogdet", "a", {}, slogdet)

---@type fun(a: Tensor): Tensor
M.logdet = define("logdet", "a", {}, function(a)
  local sign, log = slogdet(a)
  return log + where(sign:eq(0), 1, sign):log()
end)

return M
