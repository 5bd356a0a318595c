-- The distributions that are made of gamma draws. Those are kept as logarithms, and a result is
-- held inside the support, where its log_prob is finite.
local core = require "neap.core"
local domains = require "neap.distributions.domains"
local family = require "neap.distributions.family"
local maths = require "neap.distributions.maths"
local special = require "neap.special.functions"
local variates = require "neap.ops.variates"

local where = core.ops.where
local betaln, digamma, lgamma, times = maths.betaln, maths.digamma, maths.lgamma, maths.times

local M = {}

local POSITIVE, KEEP = domains.positive, { keepdim = true }

M.Gamma = family {
  name = "Gamma",
  parameters = { { "concentration", POSITIVE }, { "rate", POSITIVE } },
  is_wide = true,
  support = domains.amount,
  draw = function(p) return (variates.log_gamma(p.concentration):exp() / p.rate):clamp(p.tiny, nil) end,
  log_prob = function(p, x)
    local a = p.concentration
    return a * p.rate:log() + times(a - 1, maths.log(x)) - p.rate * x - lgamma(a)
  end,
  cdf = function(p, x)
    return where(x:le(0), 0, special.gammainc(p.concentration, p.rate * where(x:le(0), 1, x)))
  end,
  mean = function(p) return p.concentration / p.rate end,
  variance = function(p) return p.concentration / p.rate:square() end,
  entropy = function(p)
    local a = p.concentration
    return a - p.rate:log() + lgamma(a) + (1 - a) * digamma(a)
  end,
  kl = function(p, q)
    local a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * digamma(a) - lgamma(a) + lgamma(b) - b * ratio:log() + a * (ratio - 1)
  end,
}

---The mean under `p` of the log density of `q`.
---@param p Parameters
---@param q Parameters
---@return Tensor
local function beta_mean_log(p, q)
  local a, b, c, d = p.concentration1, p.concentration0, q.concentration1, q.concentration0
  local all = digamma(a + b)
  return (c - 1) * (digamma(a) - all) + (d - 1) * (digamma(b) - all) - betaln(c, d)
end

M.Beta = family {
  name = "Beta",
  parameters = { { "concentration1", POSITIVE }, { "concentration0", POSITIVE } },
  is_wide = true,
  support = domains.share,
  draw = function(p)
    local logit = variates.log_gamma(p.concentration1) - variates.log_gamma(p.concentration0)
    return logit:sigmoid():clamp(p.tiny, 1 - p.eps)
  end,
  log_prob = function(p, x)
    local a, b = p.concentration1, p.concentration0
    return times(a - 1, maths.log(x)) + times(b - 1, maths.log_rest(x)) - betaln(a, b)
  end,
  cdf = function(p, x) return special.betainc(p.concentration1, p.concentration0, x:clamp(0, 1)) end,
  mean = function(p) return p.concentration1 / (p.concentration1 + p.concentration0) end,
  variance = function(p)
    local total = p.concentration1 + p.concentration0
    return p.concentration1 * p.concentration0 / (total:square() * (total + 1))
  end,
  entropy = function(p) return -beta_mean_log(p, p) end,
  kl = function(p, q) return beta_mean_log(p, p) - beta_mean_log(p, q) end,
}

---@param p Parameters
---@param logs Tensor of a value
---@return Tensor
local function dirichlet_log(p, logs)
  local a = p.concentration
  return times(a - 1, logs):sum(-1) + lgamma(a:sum(-1)) - lgamma(a):sum(-1)
end

---@param p Parameters
---@return Tensor
local function mean_logs(p) return digamma(p.concentration) - digamma(p.concentration:sum(-1, KEEP)) end

M.Dirichlet = family {
  name = "Dirichlet",
  parameters = { { "concentration", domains.vector(POSITIVE) } },
  is_wide = true,
  support = domains.adding_up(
    domains.amount,
    function() return 1 end,
    function(p) return math.max(1e-5, 4 * p.eps) + p.event[1] * p.tiny end
  ),
  draw = function(p) return variates.log_gamma(p.concentration):softmax(-1):clamp(p.tiny, nil) end,
  log_prob = function(p, x) return dirichlet_log(p, maths.log(x)) end,
  mean = function(p) return p.concentration / p.concentration:sum(-1, KEEP) end,
  variance = function(p)
    local a, total = p.concentration, p.concentration:sum(-1, KEEP)
    return a * (total - a) / (total:square() * (total + 1))
  end,
  entropy = function(p) return -dirichlet_log(p, mean_logs(p)) end,
  kl = function(p, q)
    local logs = mean_logs(p)
    return dirichlet_log(p, logs) - dirichlet_log(q, logs)
  end,
}

---@param p Parameters
---@return Tensor the logarithm of what the density is divided by
local function student_norm(p) return special.betaln(p.df / 2, 0.5) + p.df:log() / 2 + p.scale:log() end

M.StudentT = family {
  name = "StudentT",
  parameters = { { "df", POSITIVE }, { "loc", domains.real, 0 }, { "scale", POSITIVE, 1 } },
  is_wide = true,
  draw = function(p)
    local spread = (((p.df / 2):log() - variates.log_gamma(p.df / 2)) / 2):exp()
    return p.loc + p.scale * spread * variates.normal(p.df)
  end,
  log_prob = function(p, x)
    return (p.df + 1) / -2 * (((x - p.loc) / p.scale):square() / p.df):log1p() - student_norm(p)
  end,
  mean = function(p) return where(p.df:gt(1), p.loc, 0 / 0) end,
  variance = function(p)
    local finite = p.scale:square() * p.df / where(p.df:gt(2), p.df - 2, 1)
    return where(p.df:gt(2), finite, where(p.df:gt(1), maths.constant(finite, math.huge), 0 / 0))
  end,
  entropy = function(p)
    return (p.df + 1) / 2 * (digamma((p.df + 1) / 2) - digamma(p.df / 2)) + student_norm(p)
  end,
}

return M
