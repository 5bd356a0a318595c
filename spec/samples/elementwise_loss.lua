local Array = require "spec.support.array"
local input = require "spec.support.input"

local x, exactly = input.values, input.exactly

local SHARES = { low = 0, high = 1 }

local function loss(formula, ...)
  return {
    samples = {
      { x { 2, 3 }, x({ 2, 3 }, SHARES) },
      { x { 5 }, x({ 5 }, SHARES), { reduction = "sum" } },
      { x { 2, 3 }, x({ 2, 3 }, SHARES), { reduction = "none" } },
      { x { 4 }, input.mask { 4 } },
      { x {}, x({}, SHARES) },
      ...,
    },
    large = { { x { 129, 1001 }, x({ 129, 1001 }, SHARES) } },
    reference = function(a, target, options)
      local reduction = options and options.reduction or "mean"
      local losses = Array.map(formula, a, target)
      if reduction == "none" then return losses end
      local sum = Array.total(#losses, function(i) return losses[i] end)
      return Array.new({}, { reduction == "sum" and sum or sum / #losses })
    end,
  }
end

return {
  mse_loss = loss(function(a, target) return (a - target) ^ 2 end),
  l1_loss = loss(function(a, target) return math.abs(a - target) end),
  binary_cross_entropy_with_logits = loss(
    function(a, target) return math.max(a, 0) - a * target + math.log(1 + math.exp(-math.abs(a))) end,
    { exactly { -1000, 1000, 0, 96 }, exactly { 1, 0, 0.25, 1 }, { reduction = "none" } }
  ),
}
