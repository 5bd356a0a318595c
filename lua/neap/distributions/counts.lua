-- The distributions of a count, from 0.
local check = require "neap.base.check"
local core = require "neap.core"
local domains = require "neap.distributions.domains"
local family = require "neap.distributions.family"
local maths = require "neap.distributions.maths"
local variates = require "neap.ops.variates"

local where = core.ops.where
local lgamma, relative, times = maths.lgamma, maths.relative, maths.times

local M = {}

local LOGITS = { "logits", domains.real }
local CHANCE = { { "probs", domains.share }, LOGITS }

---@param p Parameters
---@return Tensor
local function success(p) return p.probs or p.logits:sigmoid() end

---@param p Parameters
---@return Tensor
local function failure(p) return p.probs and 1 - p.probs or (-p.logits):sigmoid() end

---@param p Parameters
---@return Tensor of success
---@return Tensor of failure
local function logs(p)
  if p.probs then return maths.log(p.probs), maths.log_rest(p.probs) end
  return p.logits:logsigmoid(), (-p.logits):logsigmoid()
end

local FIELDS = {
  probs = success,
  logits = function(p) return p.logits or core.ops.sub(logs(p)) end,
}

---@param p Parameters
---@param successes Tensor
---@param failures Tensor
---@return Tensor
local function trials_log(p, successes, failures)
  local log_success, log_failure = logs(p)
  return times(successes, log_success) + times(failures, log_failure)
end

---@param p Parameters
---@return Tensor
local function trial_entropy(p) return -trials_log(p, success(p), failure(p)) end

---@param p Parameters
---@param q Parameters
---@return Tensor
local function trial_kl(p, q)
  local p_success, p_failure = logs(p)
  local q_success, q_failure = logs(q)
  return relative(p_success, q_success) + relative(p_failure, q_failure)
end

M.Bernoulli = family {
  name = "Bernoulli",
  parameters = {},
  choices = CHANCE,
  fields = FIELDS,
  is_discrete = true,
  support = domains.bit,
  draw = function(p) return variates.bernoulli(success(p)) end,
  log_prob = function(p, x) return trials_log(p, x, 1 - x) end,
  mean = success,
  variance = function(p) return success(p) * failure(p) end,
  entropy = trial_entropy,
  kl = trial_kl,
}

M.Binomial = family {
  name = "Binomial",
  parameters = { { "total_count", domains.count } },
  choices = CHANCE,
  fields = FIELDS,
  is_discrete = true,
  is_wide = true,
  support = {
    text = "",
    holds = function(x, p) return domains.count.holds(x):logical_and(x:le(p.total_count)) end,
  },
  draw = function(p) return variates.binomial(p.total_count, success(p)) end,
  log_prob = function(p, k)
    local n = p.total_count
    return trials_log(p, k, n - k) - maths.betaln(k + 1, n - k + 1) - n:log1p()
  end,
  mean = function(p) return p.total_count * success(p) end,
  variance = function(p) return p.total_count * success(p) * failure(p) end,
  entropy = function(p)
    local n, log_success, log_failure = p.total_count, logs(p)
    local successes = maths.mean_log_factorial(n, p.numbers.total_count, log_success, log_failure)
    local failures = maths.mean_log_factorial(n, p.numbers.total_count, log_failure, log_success)
    return n * trial_entropy(p) - lgamma(n + 1) + successes + failures
  end,
  kl = function(p, q)
    local n, m = p.numbers.total_count, q.numbers.total_count
    if n and m and n ~= m then check.fail("Binomial", "the two must have the same total_count") end
    return where(p.total_count:eq(q.total_count), times(p.total_count, trial_kl(p, q)), 0 / 0)
  end,
}

M.Geometric = family {
  name = "Geometric",
  parameters = {},
  choices = { { "probs", domains.chance }, LOGITS },
  fields = FIELDS,
  is_discrete = true,
  support = domains.count,
  draw = function(p)
    local _, log_failure = logs(p)
    return (variates.exponential(log_failure) / -log_failure):floor()
  end,
  log_prob = function(p, k)
    local log_success, log_failure = logs(p)
    return log_success + times(k, log_failure)
  end,
  mean = function(p) return failure(p) / success(p) end,
  variance = function(p) return failure(p) / success(p):square() end,
  entropy = function(p) return trial_entropy(p) / success(p) end,
  kl = function(p, q) return trial_kl(p, q) / success(p) end,
}

M.Poisson = family {
  name = "Poisson",
  parameters = { { "rate", domains.amount } },
  is_discrete = true,
  is_wide = true,
  support = domains.count,
  draw = function(p) return variates.poisson(p.rate) end,
  log_prob = function(p, k) return times(k, maths.log(p.rate)) - p.rate - lgamma(k + 1) end,
  mean = function(p) return p.rate end,
  variance = function(p) return p.rate end,
  kl = function(p, q) return relative(maths.log(p.rate), maths.log(q.rate)) + q.rate - p.rate end,
}

return M
