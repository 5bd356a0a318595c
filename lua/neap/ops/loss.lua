-- Losses.
local check = require "neap.check"
local core = require "neap.core"
local define = require "neap.define"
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

return M
