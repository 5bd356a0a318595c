-- Losses with one value for each vector along the last dimension: of classes' scores, or an embedding.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local losses = require "neap.ops.composite.losses"

local need, where = common.need, core.ops.where

---@class neap.class_losses
local M = {}

---@param what string
---@param each Tensor
---@param x Tensor
local function need_one_each(what, each, x)
  local fits = x.ndim > 0 and common.same_shape(each.shape, { unpack(x.shape, 1, x.ndim - 1) })
  need(fits, "%s has shape %s; it must have that of x %s, less the last dimension", what, each, x)
end

---@param weight Tensor|number[]
---@param x Tensor
---@return Tensor
local function class_weights(weight, x)
  local weights = common.tensor(weight, x, "float64")
  need(
    common.same_shape(weights.shape, { x:size(-1) }),
    "weight has shape %s; it must have one value for each class of %s",
    weights,
    x
  )
  return weights:to(dtype.compute(x.dtype))
end

---`cross_entropy` for scores that are already log-probabilities.
---@type fun(x: Tensor, targets: Ids, options: { ignore: integer?, reduction: LossReduction?, weight: Tensor|number[]? }?): Tensor
M.nll_loss = define(
  "nll_loss",
  "x targets:ids",
  { ignore = { "whole", -100 }, reduction = "mean", weight = { "values" } },
  function(x, targets, options)
    common.need_float("x", x)
    common.need_choice("reduction", options.reduction, "mean, sum, none")
    targets = common.ids("targets", targets, x)
    need_one_each("targets", targets, x)
    local counts = targets:ne(options.ignore)
    local ids = where(counts, targets, 1)
    local logs = common.wide(x:gather(-1, ids:unsqueeze(-1)):squeeze(-1))
    local shares = counts:to(logs.dtype)
    if options.weight then shares = shares * class_weights(options.weight, x)[ids] end
    local values = where(counts, -logs, 0) * shares
    if options.reduction == "none" then return values end
    return options.reduction == "sum" and values:sum()
      or values:sum() / where(counts:any(), shares:sum(), 1)
  end
)

---The mean over the classes of how far each other score comes within the margin of the target's.
---@type fun(x: Tensor, targets: Ids, options: { p: 1|2?, margin: number?, weight: Tensor|number[]?, reduction: LossReduction? }?): Tensor
M.multi_margin_loss = losses.define(
  "multi_margin_loss",
  "x targets:ids",
  { p = 1, margin = 1, weight = { "values" } },
  function(x, targets, options)
    need(options.p == 1 or options.p == 2, "p is %.14g; it must be 1 or 2", options.p)
    targets = common.ids("targets", targets, x)
    need_one_each("targets", targets, x)
    local ids = targets:unsqueeze(-1)
    local excess = (options.margin - x:gather(-1, ids) + x):relu():scatter(-1, ids, 0)
    local values = (options.p == 2 and excess:square() or excess):mean(-1)
    return options.weight and values * class_weights(options.weight, x)[targets] or values
  end
)

---The same with a margin of 1, for several targets: those before the first negative entry of a row.
---The other classes' scores are sorted, so that each target's sum is a difference of running sums.
---@type fun(x: Tensor, targets: Ids, options: LossOptions?): Tensor
M.multilabel_margin_loss = losses.define(
  "multilabel_margin_loss",
  "x targets:ids",
  {},
  function(x, targets)
    targets = common.ids("targets", targets, x)
    need(
      x.ndim > 0 and common.same_shape(x.shape, targets.shape),
      "x has shape %s and targets has %s; they must be the same",
      x,
      targets
    )
    local scores, counts = x:to "float64", targets:lt(0):cumsum(-1):eq(0)
    local ids = where(counts, targets, 1)
    local is_target = common.full(0, ids, ids.shape):scatter_add(-1, ids, counts:to "int64"):gt(0)
    local others, bounds = where(is_target, math.huge, -scores):sort(), 1 - scores:gather(-1, ids)
    local past = others:searchsorted(bounds)
    local sums = where(others:eq(math.huge), 0, others):cumsum(-1):pad(-1, 1, 0):gather(-1, past)
    local values = where(counts:logical_and(past:gt(1)), (past - 1) * bounds - sums, 0):mean(-1)
    return where(x:isnan():any(-1), common.NAN, values):to(x.dtype)
  end
)

---The mean over the classes of the cross-entropy of sigmoid(x).
---@type fun(x: Tensor, target: Tensor, options: { weight: Tensor|number[]?, reduction: LossReduction? }?): Tensor
M.multilabel_soft_margin_loss = losses.define(
  "multilabel_soft_margin_loss",
  "x target",
  { weight = { "values" } },
  function(x, target, options)
    return losses
      .weighted(losses.logistic(x, losses.matched("target", target, x)), options.weight)
      :mean(-1)
  end
)

---A target of 1 asks for a cosine of 1, and -1 for one under the margin.
---@type fun(x: Tensor, other: Tensor, target: Tensor, options: { margin: number?, reduction: LossReduction? }?): Tensor
M.cosine_embedding_loss = losses.define(
  "cosine_embedding_loss",
  "x other target",
  { margin = 0 },
  function(x, other, target, options)
    need_one_each("target", target, x)
    local cosines = x:cosine_similarity(losses.matched("other", other, x), -1, { eps = 1e-6 })
    return where(target:eq(1), 1 - cosines, 0)
      + where(target:eq(-1), (cosines - options.margin):clamp(0), 0)
  end
)

---@class TripletOptions
---@field margin number?
---@field p number?
---@field eps number?
---@field swap boolean? counts the negative's distance from the positive, where that is less
---@field distance_function (fun(a: Tensor, b: Tensor): Tensor)? in place of `pairwise_distance`
---@field reduction LossReduction?

---Asks that `x` be nearer to `positive` than to `negative`, by the margin.
---@type fun(x: Tensor, positive: Tensor, negative: Tensor, options: TripletOptions?): Tensor
M.triplet_margin_loss = losses.define("triplet_margin_loss", "x positive negative", {
  margin = { "amount", 1 },
  p = { "number" },
  eps = { "number" },
  swap = false,
  distance_function = { "callable" },
}, function(x, positive, negative, options)
  local own = options.distance_function
  need(not (own and (options.p or options.eps)), "p and eps are not for a distance_function")
  need(
    x.ndim == positive.ndim and x.ndim == negative.ndim,
    "got shapes %s, %s and %s; they need as many dimensions",
    x,
    positive,
    negative
  )
  local function distance(a, b)
    a, b = a:to(x.dtype), b:to(x.dtype)
    if own then return check.argument("triplet_margin_loss", "a distance", "tensor", own(a, b)) end
    return a:pairwise_distance(b, { p = options.p, eps = options.eps })
  end
  local far = distance(x, negative)
  if options.swap then far = far:minimum(distance(positive, negative)) end
  return (options.margin + distance(x, positive) - far):clamp(0)
end)

return M
