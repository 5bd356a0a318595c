-- Losses.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.define"
local dtype = require "neap.base.dtype"
local plain = require "neap.ops.plain"
local rule = require "neap.rule"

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

---The loss of predicting `targets` from `logits`, whose last dimension is the classes.
---@type fun(logits: Tensor, targets: Tensor|integer[], options: { ignore: integer?, reduction: LossReduction?, smoothing: number? }?): Tensor
M.cross_entropy = define(
  "cross_entropy",
  "logits targets:ids",
  { ignore = { "whole", -100 }, reduction = "mean", smoothing = 0 },
  function(logits, targets, options)
    if not check.is_tensor(targets) then
      targets = core.from_table(targets, "int64"):to(logits.device)
    end
    local reduction = reduction_code(options.reduction)
    return (ops.cross_entropy(logits, targets, options.ignore, reduction, options.smoothing))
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

---Defines a loss that compares each element of `x` with the same one of a target.
---@param name string
---@param formula fun(x: Tensor, target: Tensor): Tensor
---@return fun(x: Tensor, target: Tensor, options: { reduction: LossReduction? }?): Tensor
local function elementwise_loss(name, formula)
  return define(name, "x target", { reduction = "mean" }, function(x, target, options)
    local shape, wanted = check.shape_text(x.shape), check.shape_text(target.shape)
    if shape ~= wanted then
      check.fail(name, "x has shape %s and target has %s; they must be the same", shape, wanted)
    elseif not dtype.is_float(x.dtype) then
      check.fail(name, "x is %s; it must be a float", x.dtype)
    end
    local reduces = reduction_code(options.reduction) ~= REDUCTIONS.none
    local wide = dtype.compute(target.dtype == "float64" and "float64" or x.dtype)
    local losses = formula(x:to(wide), target:to(wide))
    if reduces then losses = losses[options.reduction](losses) end
    local _, autocast = core.modes()
    local is_mixed = dtype.is_float(target.dtype) and target.dtype ~= x.dtype
    return (autocast or is_mixed) and losses or losses:to(x.dtype)
  end)
end

M.mse_loss = elementwise_loss("mse_loss", function(x, target) return (x - target):square() end)
M.l1_loss = elementwise_loss("l1_loss", function(x, target) return (x - target):abs() end)

---The loss of predicting probabilities `target` by sigmoid(x). Neither term cancels the other.
M.binary_cross_entropy_with_logits = elementwise_loss(
  "binary_cross_entropy_with_logits",
  function(x, target) return target * (-x):softplus() + (1 - target) * x:softplus() end
)

return M
