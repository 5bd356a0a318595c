-- Stochastic gradient descent, with momentum.
local check = require "neap.base.check"
local optimizer = require "neap.optim.optimizer"
local stepwise = require "neap.optim.stepwise"

---@type Formula
local function descend(weight, grad, lr, state, group)
  if group.weight_decay > 0 then grad = grad + weight * group.weight_decay end
  if group.momentum > 0 then
    local push = grad
    if group.dampening > 0 then -- which spares the first step
      local count = state.step:to "int64" + 1 -- a device may lack float64
      state.step:copy_(count)
      push = count:eq(1):where(grad, grad * (1 - group.dampening))
    end
    local velocity = state.momentum_buffer:mul_(group.momentum):add_(push)
    grad = group.nesterov and grad + velocity * group.momentum or velocity
  end
  weight:sub_(grad * lr)
end

return {
  SGD = optimizer {
    name = "SGD",
    options = {
      lr = { "amount", 1e-3 },
      momentum = { "amount", 0 },
      dampening = { "share", 0 },
      weight_decay = { "amount", 0 },
      nesterov = false,
    },
    slots = {},
    optional_slots = function(group)
      local moves = group.momentum > 0
      return { momentum_buffer = moves, step = moves and group.dampening > 0 }
    end,
    check = function(group)
      if group.nesterov and (group.momentum == 0 or group.dampening > 0) then
        check.fail("SGD", "nesterov needs a momentum above 0, and no dampening")
      end
    end,
    update = stepwise(descend),
  },
}
