-- RMSprop: each step is divided by the root of a running mean of squared gradients.
local optimizer = require "neap.optim.optimizer"
local stepwise = require "neap.optim.stepwise"

---@type Formula
local function descend(weight, grad, lr, state, group)
  local alpha = group.alpha
  if group.weight_decay > 0 then grad = grad + weight * group.weight_decay end
  local spread = state.square_avg:mul_(alpha):add_(grad:square():mul_(1 - alpha))
  if group.centered then -- rounding can take the variance of a steady gradient below 0
    spread = (spread - state.grad_avg:mul_(alpha):add_(grad * (1 - alpha)):square()):relu_()
  end
  local step = grad / spread:sqrt():add_(group.eps)
  if group.momentum > 0 then step = state.momentum_buffer:mul_(group.momentum):add_(step) end
  weight:sub_(step * lr)
end

return {
  RMSprop = optimizer {
    name = "RMSprop",
    options = {
      lr = { "amount", 1e-2 },
      alpha = { "share", 0.99 },
      eps = { "amount", 1e-8 },
      weight_decay = { "amount", 0 },
      momentum = { "amount", 0 },
      centered = false,
    },
    slots = { "square_avg" },
    optional_slots = function(group)
      return { momentum_buffer = group.momentum > 0, grad_avg = group.centered }
    end,
    update = stepwise(descend),
  },
}
