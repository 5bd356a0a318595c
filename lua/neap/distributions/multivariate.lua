-- The normal distribution of a vector.
local core = require "neap.core"
local distribution = require "neap.distributions.distribution"
local domains = require "neap.distributions.domains"
local family = require "neap.distributions.family"
local linalg = require "neap.linalg"
local neap = require "neap.ops"
local variates = require "neap.ops.variates"

local LOG_SQRT_2PI = math.log(2 * math.pi) / 2
local MATRIX, KEEP = { -2, -1 }, { keepdim = true }

---@param a Tensor
---@return Tensor
local function transposed(a) return a:transpose(-2, -1) end

---@param a Tensor
---@return Tensor
local function identity(a) return neap.eye(a:size(-1), { dtype = a.dtype, device = a.device }) end

---@param a Tensor
---@return Tensor
local function diagonal(a) return (a * identity(a)):sum(-1) end

---@param lower Tensor
---@return Tensor
local function inverse(lower)
  return linalg.solve_triangular(lower, identity(lower), { upper = false })
end

---@param a Tensor
---@param x Tensor
---@return Tensor
local function applied(a, x)
  if a.ndim == 2 then return x:matmul(a:t()) end
  return a:matmul(x:unsqueeze(-1)):squeeze(-1)
end

-- The factorisation finds a matrix that is not positive definite.
---@type Domain
local SYMMETRIC = {
  text = "those of symmetric matrices",
  dims = 2,
  holds = function(a)
    local spread = diagonal(a):abs():sqrt()
    local slack = 1e-4 * spread:unsqueeze(-1) * spread:unsqueeze(-2)
    return core.ops.le((a - transposed(a)):abs(), slack):all(MATRIX, KEEP)
  end,
}

---@type Domain
local LOWER = {
  text = "0 above the diagonal, and above 0 on it",
  dims = 2,
  holds = function(a)
    return a:eq(a:tril()):logical_and(diagonal(a):gt(0):unsqueeze(-1)):all(MATRIX, KEEP)
  end,
}

---The covariance's Cholesky factor. It is not broadcast, so one matrix serves a whole batch.
---@param p Parameters
---@return Tensor
local function factor(p)
  if p.scale_tril then return p.scale_tril:tril() end
  if p.covariance_matrix then return linalg.cholesky(p.covariance_matrix) end
  return inverse(transposed(linalg.cholesky(p.precision_matrix:flip(MATRIX)):flip(MATRIX)))
end

---@param lower Tensor
---@return Tensor
local function log_volume(lower) return diagonal(lower):log():sum(-1) end

---@param formula fun(lower: Tensor): Tensor
---@return fun(p: Parameters): Tensor
local function matrix_field(formula)
  return function(p) return formula(factor(p)):expand(distribution.join(p.batch, p.event, p.event)) end
end

return {
  MultivariateNormal = family {
    name = "MultivariateNormal",
    parameters = { { "loc", domains.vector(domains.real) } },
    choices = {
      { "covariance_matrix", SYMMETRIC },
      { "precision_matrix", SYMMETRIC },
      { "scale_tril", LOWER },
    },
    fields = {
      scale_tril = matrix_field(function(lower) return lower end),
      covariance_matrix = matrix_field(function(lower) return lower:matmul(transposed(lower)) end),
      precision_matrix = matrix_field(function(lower)
        local whitening = inverse(lower)
        return transposed(whitening):matmul(whitening)
      end),
    },
    is_wide = true,
    draw = function(p) return p.loc + applied(factor(p), variates.normal(p.loc)) end,
    log_prob = function(p, x)
      local lower = factor(p)
      local distance = applied(inverse(lower), x - p.loc):square():sum(-1)
      return distance / -2 - log_volume(lower) - p.event[1] * LOG_SQRT_2PI
    end,
    mean = function(p) return p.loc end,
    variance = function(p) return factor(p):square():sum(-1):expand(p.loc.shape) end,
    entropy = function(p)
      return (log_volume(factor(p)) + p.event[1] * (0.5 + LOG_SQRT_2PI)):expand(p.batch)
    end,
    kl = function(p, q)
      local own, other = factor(p), factor(q)
      local whitening = inverse(other)
      local trace = whitening:matmul(own):square():sum(MATRIX)
      local distance = applied(whitening, p.loc - q.loc):square():sum(-1)
      return (trace + distance - p.event[1]) / 2 + log_volume(other) - log_volume(own)
    end,
  },
}
