-- The distributions over classes, which are the last dimension of the parameter.
local core = require "neap.core"
local distribution = require "neap.distributions.distribution"
local domains = require "neap.distributions.domains"
local family = require "neap.distributions.family"
local maths = require "neap.distributions.maths"
local variates = require "neap.ops.variates"

local where, join = core.ops.where, distribution.join
local lgamma, times = maths.lgamma, maths.times

local M = {}

local CHANCES = { { "probs", domains.weights }, { "logits", domains.scores } }
local KEEP = { keepdim = true }

---@param p Parameters
---@return Tensor
local function probs(p) return p.probs and p.probs / p.probs:sum(-1, KEEP) or p.logits:softmax(-1) end

---@param p Parameters
---@return Tensor
local function logits(p) return p.probs and maths.log(probs(p)) or p.logits:log_softmax(-1) end

local FIELDS = { probs = probs, logits = logits }

---@param p Parameters
---@return Tensor
local function entropy(p) return -times(probs(p), logits(p)):sum(-1) end

---@param p Parameters
---@param q Parameters
---@return Tensor
local function kl(p, q) return maths.relative(logits(p), logits(q)):sum(-1) end

---All the draws from one row share its running sums.
---@param p Parameters
---@param lead integer[]
---@return Tensor
local function draw_ids(p, lead)
  local weights, count, samples = probs(p), 1, #lead - #p.batch
  for d = 1, samples do
    count = count * lead[d]
  end
  weights = weights:expand(join({ unpack(lead, samples + 1) }, { weights:size(-1) }))
  local ids = weights:multinomial(math.max(count, 1), { replacement = true })
  local rows = ids:reshape(ids:numel() / ids:size(-1), ids:size(-1))
  return rows:narrow(2, 1, count):t():reshape(lead):contiguous()
end

M.Categorical = family {
  name = "Categorical",
  parameters = {},
  choices = CHANCES,
  fields = FIELDS,
  is_discrete = true,
  has_ids = true,
  draw = draw_ids,
  log_prob = function(p, ids)
    local logs = logits(p)
    local classes = logs:size(-1)
    logs = logs:expand(join({ unpack(ids.shape, ids.ndim - #p.batch + 1) }, { classes }))
    local rows = logs:numel() / classes
    -- Each row gathers all its samples, so that its gradient is no larger than itself.
    local columns = ids:reshape(rows > 0 and ids:numel() / rows or 0, rows):t()
    return logs:reshape(rows, classes):gather(2, columns):t():reshape(ids.shape)
  end,
  entropy = entropy,
  kl = kl,
}

---@param p Parameters
---@return Tensor|number
local function total_of(p) return p.total_count and p.total_count:reshape(join(p.batch, { 1 })) or 1 end

local COUNTS = domains.adding_up(domains.count, total_of, function() return 0 end)

---@param p Parameters
---@return Tensor
local function mean(p) return total_of(p) * probs(p) end

---@param p Parameters
---@return Tensor
local function variance(p) return mean(p) * (1 - probs(p)) end

M.OneHotCategorical = family {
  name = "OneHotCategorical",
  parameters = {},
  choices = CHANCES,
  fields = FIELDS,
  is_discrete = true,
  support = COUNTS,
  draw = function(p, lead) return draw_ids(p, lead):one_hot(p.event[1], { dtype = p.dtype }) end,
  log_prob = function(p, x) return times(x, logits(p)):sum(-1) end,
  mean = mean,
  variance = variance,
  entropy = entropy,
  kl = kl,
}

---Shares out each count by halves, with a binomial draw for each node of a tree over the classes.
---@param weights Tensor [rows, classes]
---@param totals Tensor [rows, 1]
---@return Tensor [rows, classes]
local function share_out(weights, totals)
  local classes = weights:size(2)
  if classes == 1 then return totals + 0 * weights end
  local half = math.ceil(classes / 2)
  local left, right = weights:narrow(2, 1, half), weights:narrow(2, half + 1, classes - half)
  local both = left + right:pad(2, 0, classes % 2)
  local counts = share_out(both, totals)
  local firsts = variates.binomial(counts, left / where(both:eq(0), 1, both))
  return core.ops.cat({ firsts, counts - firsts }, 2):narrow(2, 1, classes)
end

M.Multinomial = family {
  name = "Multinomial",
  parameters = { { "total_count", domains.count } },
  choices = CHANCES,
  fields = FIELDS,
  is_discrete = true,
  is_wide = true,
  support = COUNTS,
  draw = function(p)
    local weights, rows = probs(p), p.total_count:numel()
    local counts = share_out(weights:reshape(rows, p.event[1]), p.total_count:reshape(rows, 1))
    return counts:reshape(weights.shape):contiguous()
  end,
  log_prob = function(p, x)
    return lgamma(p.total_count + 1) + (times(x, logits(p)) - lgamma(x + 1)):sum(-1)
  end,
  mean = mean,
  variance = variance,
  entropy = function(p)
    local n, logs = p.total_count, logits(p)
    local each = maths.mean_log_factorial(
      n:reshape(join(p.batch, { 1 })):expand(logs.shape),
      p.numbers.total_count,
      logs,
      maths.log_rest(probs(p))
    )
    return n * entropy(p) - lgamma(n + 1) + each:sum(-1)
  end,
}

return M
