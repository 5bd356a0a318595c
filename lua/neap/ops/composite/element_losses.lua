-- Losses that compare each element of `x` with the same one of a target.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local losses = require "neap.ops.composite.losses"

local ops, matched = core.ops, losses.matched
local where = ops.where

---@class neap.element_losses
local M = {}

---@param name string
---@param options table<string, any>
---@param formula fun(x: Tensor, target: Tensor, options: table<string, any>): Tensor
---@param reductions string?
---@return fun(x: Tensor, target: Tensor, options: table<string, number|boolean|string|Tensor>?): Tensor
local function loss(name, options, formula, reductions)
  local function body(x, target, given) return formula(x, matched("target", target, x), given) end
  return losses.define(name, "x target", options, body, reductions)
end

---At least `low`, with the gradient of `x` below it too.
---@param x Tensor
---@param low number
---@return Tensor
local function floored(x, low) return ops.straight_through(x:detach():clamp(low), x) end

M.mse_loss = loss("mse_loss", {}, function(x, target) return (x - target):square() end)
M.l1_loss = loss("l1_loss", {}, function(x, target) return (x - target):abs() end)

---Half the square of a gap, which goes on straight beyond `limit`.
---@param gap Tensor
---@param limit number
---@return Tensor
local function huber(gap, limit)
  local near = gap:clamp(-limit, limit)
  return near * (gap - near / 2)
end

M.huber_loss = loss("huber_loss", { delta = 1 }, function(x, target, options)
  common.need(options.delta > 0, "delta is %.14g; it must be above 0", options.delta)
  return huber(x - target, options.delta)
end)

M.smooth_l1_loss = loss(
  "smooth_l1_loss",
  { beta = { "amount", 1 } },
  function(x, target, options)
    return options.beta == 0 and (x - target):abs()
      or huber(x - target, options.beta) / options.beta
  end
)

---The loss of predicting probabilities `target` by sigmoid(x).
M.binary_cross_entropy_with_logits = loss("binary_cross_entropy_with_logits", {}, losses.logistic)

---A logarithm that is at least -100, with a slope of at most 1e12.
---@param p Tensor
---@param exact Tensor log(p), as a constant
---@return Tensor
local function bounded_log(p, exact)
  return ops.straight_through(exact:clamp(-100), floored(p, 1e-12):log())
end

---The same for probabilities `x`. One outside 0 to 1 gives NaN.
M.binary_cross_entropy = loss(
  "binary_cross_entropy",
  { weight = { "values" } },
  function(x, target, options)
    local yes, no = bounded_log(x, x:detach():log()), bounded_log(1 - x, (-x:detach()):log1p())
    return losses.weighted((target - 1) * no - target * yes, options.weight)
  end
)

---`x` holds log-probabilities, and so does the target with `log_target`.
M.kl_div = loss(
  "kl_div",
  { log_target = false },
  function(x, target, options)
    return options.log_target and target:exp() * (target - x) or target:xlogy(target) - target * x
  end,
  "mean, batchmean, sum, none"
)

M.poisson_nll_loss = loss(
  "poisson_nll_loss",
  { log_input = true, full = false, eps = 1e-8 },
  function(x, target, options)
    local values = options.log_input and x:exp() - target * x
      or x - target * (x + options.eps):log()
    if not options.full then return values end
    local count = target:clamp(1)
    local stirling = count * count:log() - count + (2 * math.pi * count):log() / 2
    return values + where(target:gt(1), stirling, 0)
  end
)

M.soft_margin_loss = loss(
  "soft_margin_loss",
  {},
  function(x, target) return (-target * x):softplus() end
)

M.hinge_embedding_loss = loss(
  "hinge_embedding_loss",
  { margin = 1 },
  function(x, target, options)
    return where(target:ne(-1), x, 0) + where(target:ne(1), (options.margin - x):clamp(0), 0)
  end
)

---A negative variance gives NaN.
---@type fun(x: Tensor, target: Tensor, variance: Tensor|number, options: { full: boolean?, eps: number?, reduction: LossReduction? }?): Tensor
M.gaussian_nll_loss = losses.define(
  "gaussian_nll_loss",
  "x target variance:several",
  { full = false, eps = 1e-6 },
  function(x, target, given, options)
    local variance = common.tensor(given, x, "float64"):to(x.dtype)
    if x.ndim > 0 and common.same_shape(variance.shape, { unpack(x.shape, 1, x.ndim - 1) }) then
      variance = variance:unsqueeze(-1)
    end
    common.need(
      variance.ndim == 0 or variance.ndim == x.ndim,
      "variance has shape %s, which does not fit %s",
      variance,
      x
    )
    variance = where(variance:lt(0), common.NAN, floored(variance, options.eps)):expand(x.shape)
    local values = (variance:log() + (x - matched("target", target, x)):square() / variance) / 2
    return options.full and values + math.log(2 * math.pi) / 2 or values
  end
)

---A target of 1 asks that `x` be above `other` by the margin, and -1 that it be below.
---@type fun(x: Tensor, other: Tensor, target: Tensor, options: { margin: number?, reduction: LossReduction? }?): Tensor
M.margin_ranking_loss = losses.define(
  "margin_ranking_loss",
  "x other target",
  { margin = 0 },
  function(x, other, target, options)
    return (options.margin - matched("target", target, x) * (x - matched("other", other, x))):clamp(
      0
    )
  end
)

return M
