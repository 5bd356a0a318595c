-- Terms that several distributions have, with the right limits and finite gradients at their ends.
local core = require "neap.core"
require "neap.special.derivatives"

local ops = core.ops
local where = ops.where

local maths = { lgamma = ops.gammaln, betaln = ops.betaln }

---@param x Tensor float64
---@return Tensor
function maths.digamma(x) return ops.polygamma(x, 0) end

---@param x Tensor
---@return Tensor
function maths.log(x) return where(x:eq(0), -math.huge, where(x:eq(0), 1, x):log()) end

---log(1 - x)
---@param x Tensor
---@return Tensor
function maths.log_rest(x) return where(x:eq(1), -math.huge, where(x:eq(1), 0, -x):log1p()) end

---A count or a chance times a logarithm, which is 0 where the first is.
---@param k Tensor
---@param log Tensor
---@return Tensor
function maths.times(k, log) return k * where(k:eq(0):logical_and(log:isinf()), 0, log) end

---p · log(p / q), from the logarithms.
---@param log_p Tensor
---@param log_q Tensor
---@return Tensor
function maths.relative(log_p, log_q)
  local is_void, is_unseen = log_p:eq(-math.huge), log_q:eq(-math.huge)
  local term = log_p:exp() * where(is_void:logical_or(is_unseen), 0, log_p - log_q)
  return where(is_unseen:logical_and(log_p:isfinite()), math.huge, term)
end

---A constant with the shape of `x`, which is NaN where `x` is.
---@param x Tensor
---@param value number
---@return Tensor
function maths.constant(x, value) return where(x:isnan(), x:detach(), value) end

---The mean of log k! for a binomial k, as a sum over its values.
---@param n Tensor
---@param most integer? the largest n, which is otherwise read on the host
---@param log_p Tensor
---@param log_q Tensor
---@return Tensor
function maths.mean_log_factorial(n, most, log_p, log_q)
  most = most or n:numel() > 0 and n:max():item() or 0
  local k = ops.ramp(0, 1, "float64", n.device, most + 1)
  local function column(x) return x:reshape(x:numel(), 1) end
  local rest = column(n) - k
  local log_k, counted = maths.lgamma(k + 1), rest:clamp(0, nil)
  local log_mass = maths.lgamma(column(n) + 1) - log_k - maths.lgamma(counted + 1)
  log_mass = log_mass + maths.times(k, column(log_p)) + maths.times(counted, column(log_q))
  return (where(rest:ge(0), log_mass, -math.huge):exp() * log_k):sum(-1):reshape(n.shape)
end

return maths
