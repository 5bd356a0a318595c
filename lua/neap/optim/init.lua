-- Optimizers, clipping and schedules.
---@type table<string, function>
local optim = {}

for _, part in ipairs { "adam", "gradients", "muon", "rmsprop", "sgd", "schedule" } do
  for name, value in pairs(require("neap.optim." .. part)) do
    optim[name] = value
  end
end

return require "neap.base.later"(optim, "neap.optim.lbfgs", "LBFGS")
