-- What the losses share.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local losses = {}

---@alias LossOptions { reduction: LossReduction? }

---Defines a loss whose first two arguments are `x` and what it is compared with. Float arithmetic is
---in at least float32, and the formula's result is reduced as the option `reduction` says.
---@param name string
---@param signature string
---@param options table<string, any> besides `reduction`
---@param formula fun(x: Tensor, ...): Tensor gets the arguments with `x` widened, then the options
---@param reductions string? those that it takes, if there are others
---@return function
function losses.define(name, signature, options, formula, reductions)
  options.reduction = "mean"
  return define(name, signature, options, function(x, other, ...)
    local reduction = select(-1, ...).reduction
    common.need_float("x", x)
    common.need_choice("reduction", reduction, reductions or "mean, sum, none")
    local other_dtype = check.is_tensor(other) and other.dtype or x.dtype
    local values =
      formula(x:to(dtype.compute(other_dtype == "float64" and other_dtype or x.dtype)), other, ...)
    if reduction == "batchmean" then
      values = values:sum() / (x.shape[1] or 1)
    elseif reduction ~= "none" then
      values = values[reduction](values)
    end
    local _, autocast = core.modes()
    local is_mixed = dtype.is_float(other_dtype) and other_dtype ~= x.dtype
    return (autocast or is_mixed) and values or values:to(x.dtype)
  end)
end

---`other` in the dtype of `x`, whose shape it must have.
---@param what string
---@param other Tensor
---@param x Tensor
---@return Tensor
function losses.matched(what, other, x)
  common.need(
    common.same_shape(x.shape, other.shape),
    "x has shape %s and %s has %s; they must be the same",
    x,
    what,
    other
  )
  return other:to(x.dtype)
end

---@param values Tensor
---@param weight Tensor|number[]? it broadcasts to the values
---@return Tensor
function losses.weighted(values, weight)
  if not weight then return values end
  return values * common.tensor(weight, values, "float64"):to(values.dtype):expand(values.shape)
end

---The cross-entropy of sigmoid(x). Neither term cancels the other.
---@param x Tensor
---@param target Tensor
---@return Tensor
function losses.logistic(x, target) return target * (-x):softplus() + (1 - target) * x:softplus() end

return losses
