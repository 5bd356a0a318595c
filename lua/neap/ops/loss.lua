-- Cross-entropy. The other losses are in composite/.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local plain = require "neap.ops.plain"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.loss
local M = {}

---@alias LossReduction "mean"|"sum"|"none"

local REDUCTIONS = { none = 0, mean = 1, sum = 2 } -- as in src/ops/variants.h

---@param reduction string
---@return integer
local function reduction_code(reduction)
  if not REDUCTIONS[reduction] then
    check.fail("loss", "reduction is '%s'; it must be 'mean', 'sum' or 'none'", reduction)
  end
  return REDUCTIONS[reduction]
end

---@class CrossEntropyOptions
---@field ignore integer?
---@field reduction LossReduction?
---@field smoothing number?
---@field weight Tensor|number[]? one for each class

---@param logits Tensor
---@param options CrossEntropyOptions
---@return Tensor? weight in the dtype of the loss
local function class_weights(logits, options)
  local weight = options.weight
  if not weight then return nil end
  if not check.is_tensor(weight) then
    weight = core.from_table(weight, "float64"):to(logits.device)
  end
  ---@cast weight Tensor
  if logits.ndim == 0 or weight.ndim ~= 1 or #weight ~= logits:size(-1) then
    local format = "weight has shape %s; it must have one value for each class of the logits %s"
    check.fail("loss", format, check.shape_text(weight.shape), check.shape_text(logits.shape))
  end
  return weight:to(dtype.compute(logits.dtype))
end

---For classes that have weights. The mean is over the weights of the targets.
---@param logits Tensor
---@param targets Tensor
---@param weight Tensor
---@param options CrossEntropyOptions
---@return Tensor
local function weighted(logits, targets, weight, options)
  local smoothing = options.smoothing --[[@as number]]
  local losses = ops.cross_entropy(logits, targets, options.ignore, REDUCTIONS.none, 0)
  local ids = targets:to "int64"
  local counts = ids:ne(options.ignore)
  local own =
    counts:where(weight:index_select(1, counts:where(ids, 1):flatten()):view(ids.shape), 0)
  losses = losses * own
  if smoothing ~= 0 then
    local spread = (logits:to(weight.dtype):log_softmax() * weight):mean(-1)
    losses = (1 - smoothing) * losses - smoothing * counts:where(spread, 0)
  end
  if options.reduction == "none" then return losses end
  return options.reduction == "sum" and losses:sum()
    or losses:sum() / counts:any():where(own:sum(), 1)
end

---For targets that give each class a probability.
---@param logits Tensor
---@param targets Tensor
---@param weight Tensor?
---@param options CrossEntropyOptions
---@return Tensor
local function soft(logits, targets, weight, options)
  local shape, wanted = check.shape_text(targets.shape), check.shape_text(logits.shape)
  if shape ~= wanted or logits.ndim == 0 then
    local format = "the targets are %s %s; they must be integers, or probabilities of shape %s"
    check.fail("loss", format, targets.dtype, shape, wanted)
  elseif not dtype.is_float(logits.dtype) then
    check.fail("loss", "the logits are %s; they must be floats", logits.dtype)
  elseif options.ignore >= 0 then
    check.fail("loss", "ignore is for targets that are classes, and these are probabilities")
  end
  local wide, smoothing = dtype.compute(logits.dtype), options.smoothing --[[@as number]]
  local shares = targets:to(wide)
  if smoothing ~= 0 then shares = shares * (1 - smoothing) + smoothing / logits:size(-1) end
  local losses = -(logits:to(wide):log_softmax() * (weight and shares * weight or shares)):sum(-1)
  return options.reduction == "none" and losses or losses[options.reduction](losses)
end

---The loss of predicting `targets` from `logits`, whose last dimension is the classes.
---@type fun(logits: Tensor, targets: Tensor|integer[], options: CrossEntropyOptions?): Tensor
M.cross_entropy = define("cross_entropy", "logits targets:ids", {
  ignore = { "whole", -100 },
  reduction = "mean",
  smoothing = { "share", 0 },
  weight = { "values" },
}, function(logits, targets, options)
  if not check.is_tensor(targets) then
    targets = core.from_table(targets, "int64"):to(logits.device)
  end
  local reduction, weight = reduction_code(options.reduction), class_weights(logits, options)
  if dtype.is_float(targets.dtype) then return soft(logits, targets, weight, options) end
  if weight then return weighted(logits, targets, weight, options) end
  return (ops.cross_entropy(logits, targets, options.ignore, reduction, options.smoothing))
end)

---log_softmax(linear(x, weight, bias)) at each target, and 0 where that is -100. No logits are kept.
---@type fun(x: Tensor, weight: Tensor, targets: Tensor, options: { bias: Tensor? }?): Tensor
M.linear_log_probs = define(
  "linear_log_probs",
  "x weight:weight targets",
  { bias = { "tensor" } },
  function(x, weight, targets, options)
    return require("neap.ops.log_probs").of_linear(x, weight, options.bias, targets)
  end
)

rule.each("cross_entropy", function(g, logits, targets, stats, ignore, reduction, smoothing)
  if not rule.is_recorded() then
    return ops.cross_entropy_backward(logits, targets, stats, g, ignore, reduction, smoothing)
  end
  return rule.through(
    (g * stats[-1][1]):expand(targets.shape),
    { true },
    function(x) return plain.cross_entropy(x, targets, ignore, smoothing) end,
    logits
  )
end)

rule.last "cross_entropy_backward"

return M
