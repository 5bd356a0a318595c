-- The distributions on the line whose formulas are elementary.
local core = require "neap.core"
local domains = require "neap.distributions.domains"
local family = require "neap.distributions.family"
local maths = require "neap.distributions.maths"
local special = require "neap.special.functions"
local variates = require "neap.ops.variates"

local ops = core.ops
local where = ops.where

local M = {}

local LOG_SQRT_2PI, EULER = math.log(2 * math.pi) / 2, 0.57721566490153286
local PLACED = { { "loc", domains.real }, { "scale", domains.positive } }

---@param p Parameters
---@param x Tensor
---@return Tensor
local function standard(p, x) return (x - p.loc) / p.scale end

---@param p Parameters
---@param z Tensor
---@return Tensor
local function placed(p, z) return p.loc + p.scale * z:to(p.loc.dtype) end

---@param p Parameters
---@param x Tensor
---@return Tensor
local function normal_log_prob(p, x)
  return standard(p, x):square() / -2 - p.scale:log() - LOG_SQRT_2PI
end

---@param p Parameters
---@param q Parameters
---@return Tensor
local function normal_kl(p, q)
  local ratio = p.scale / q.scale
  return (ratio:square() - 1 + standard(q, p.loc):square()) / 2 - ratio:log()
end

M.Normal = family {
  name = "Normal",
  parameters = PLACED,
  draw = function(p) return placed(p, variates.normal(p.loc)) end,
  log_prob = normal_log_prob,
  cdf = function(p, x) return special.ndtr(standard(p, x)) end,
  icdf = function(p, u) return placed(p, special.ndtri(u)) end,
  mean = function(p) return p.loc end,
  variance = function(p) return p.scale:square() end,
  entropy = function(p) return p.scale:log() + (0.5 + LOG_SQRT_2PI) end,
  kl = normal_kl,
}

M.LogNormal = family {
  name = "LogNormal",
  parameters = PLACED,
  support = domains.positive,
  draw = function(p) return placed(p, variates.normal(p.loc)):exp() end,
  log_prob = function(p, x) return normal_log_prob(p, x:log()) - x:log() end,
  cdf = function(p, x)
    return where(x:le(0), 0, special.ndtr(standard(p, where(x:le(0), 1, x):log())))
  end,
  icdf = function(p, u) return placed(p, special.ndtri(u)):exp() end,
  mean = function(p) return (p.loc + p.scale:square() / 2):exp() end,
  variance = function(p) return p.scale:square():expm1() * (2 * p.loc + p.scale:square()):exp() end,
  entropy = function(p) return p.loc + p.scale:log() + (0.5 + LOG_SQRT_2PI) end,
  kl = normal_kl,
}

M.Uniform = family {
  name = "Uniform",
  parameters = { { "low", domains.real }, { "high", domains.real } },
  holds = function(p) return p.low:lt(p.high) end,
  condition = "low must be below high",
  support = { text = "", holds = function(x, p) return x:ge(p.low):logical_and(x:lt(p.high)) end },
  draw = function(p)
    local x = (p.low + (p.high - p.low) * variates.uniform(p.low)):to(p.dtype)
    return where(x:ge(p.high), p.low, x) -- rounding may reach the end that is left out
  end,
  log_prob = function(p, x) return maths.constant(x, 0) - (p.high - p.low):log() end,
  cdf = function(p, x) return ((x - p.low) / (p.high - p.low)):clamp(0, 1) end,
  icdf = function(p, u) return p.low + (p.high - p.low) * u end,
  mean = function(p) return (p.low + p.high) / 2 end,
  variance = function(p) return (p.high - p.low):square() / 12 end,
  entropy = function(p) return (p.high - p.low):log() end,
  kl = function(p, q)
    local spills = p.low:lt(q.low):logical_or(p.high:gt(q.high))
    return where(spills, math.huge, ((q.high - q.low) / (p.high - p.low)):log())
  end,
}

M.Exponential = family {
  name = "Exponential",
  parameters = { { "rate", domains.positive } },
  support = domains.amount,
  draw = function(p) return variates.exponential(p.rate) / p.rate end,
  log_prob = function(p, x) return p.rate:log() - p.rate * x end,
  cdf = function(p, x) return -(-p.rate * x:clamp(0, nil)):expm1() end,
  icdf = function(p, u) return u:neg():log1p():neg() / p.rate end,
  mean = function(p) return p.rate:reciprocal() end,
  variance = function(p) return p.rate:square():reciprocal() end,
  entropy = function(p) return 1 - p.rate:log() end,
  kl = function(p, q) return q.rate / p.rate - 1 - (q.rate / p.rate):log() end,
}

---@param u Tensor
---@return Tensor
local function laplace_quantile(u)
  local log = (2 * where(u:lt(0.5), u, 1 - u)):log()
  return where(u:lt(0.5), log, -log)
end

M.Laplace = family {
  name = "Laplace",
  parameters = PLACED,
  draw = function(p) return placed(p, laplace_quantile(variates.uniform(p.loc))) end,
  log_prob = function(p, x) return -standard(p, x):abs() - (2 * p.scale):log() end,
  cdf = function(p, x)
    local z = standard(p, x)
    local tail = where(z:lt(0), z, -z):exp() / 2
    return where(z:lt(0), tail, 1 - tail)
  end,
  icdf = function(p, u) return placed(p, laplace_quantile(u)) end,
  mean = function(p) return p.loc end,
  variance = function(p) return 2 * p.scale:square() end,
  entropy = function(p) return 1 + (2 * p.scale):log() end,
  kl = function(p, q)
    local ratio, gap = p.scale / q.scale, (p.loc - q.loc):abs()
    return ratio * (-gap / p.scale):exp() + gap / q.scale - ratio:log() - 1
  end,
}

M.Cauchy = family {
  name = "Cauchy",
  parameters = PLACED,
  draw = function(p) return placed(p, variates.cauchy(p.loc)) end,
  log_prob = function(p, x) return -2 * standard(p, x):hypot(1):log() - (math.pi * p.scale):log() end,
  cdf = function(p, x) return ops.atan2(1, -standard(p, x)) / math.pi end,
  icdf = function(p, u)
    local cotangent = (math.pi * where(u:lt(0.5), u, 1 - u)):tan():reciprocal()
    return placed(p, where(u:lt(0.5), -cotangent, cotangent))
  end,
  mean = function(p) return maths.constant(p.scale, 0 / 0) end,
  variance = function(p) return maths.constant(p.scale, math.huge) end,
  entropy = function(p) return (4 * math.pi * p.scale):log() end,
  kl = function(p, q)
    local gap = (p.scale - q.scale):square() + (p.loc - q.loc):square()
    return (gap / (4 * p.scale * q.scale)):log1p()
  end,
}

M.Gumbel = family {
  name = "Gumbel",
  parameters = PLACED,
  draw = function(p) return placed(p, variates.exponential(p.loc):log():neg()) end,
  log_prob = function(p, x)
    local z = standard(p, x)
    return -z - (-z):exp() - p.scale:log()
  end,
  cdf = function(p, x) return standard(p, x):neg():exp():neg():exp() end,
  icdf = function(p, u) return placed(p, u:log():neg():log():neg()) end,
  mean = function(p) return p.loc + EULER * p.scale end,
  variance = function(p) return (math.pi * p.scale):square() / 6 end,
  entropy = function(p) return p.scale:log() + (1 + EULER) end,
  kl = function(p, q)
    local ratio, shift = p.scale / q.scale, standard(q, p.loc)
    return EULER * (ratio - 1) - ratio:log() + shift + (special.gammaln(1 + ratio) - shift):expm1()
  end,
}

return M
