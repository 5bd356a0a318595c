-- Defines an op with its own gradient, checks that gradient, and trains through the op.
local flags = dofile((arg[0]:gsub("[^/]*$", "flags.lua", 1)))
local neap = require "neap"

local device = flags.read("[--device NAME]").device or neap.best_device()
flags.try(neap.device_name, device)
neap.seed(1)

-- The y that solves y³ + y = x. Forward iterates, and nothing of that is recorded. Backward needs
-- only the answer: differentiating the equation gives dy/dx = 1 / (3y² + 1).
local solve = neap.custom {
  forward = function(x)
    local y = x:sign() * x:abs() ^ (1 / 3)
    for _ = 1, 8 do -- Newton's method
      y = y - (y ^ 3 + y - x) / (3 * y ^ 2 + 1)
    end
    return y
  end,
  backward = function(upstream, y) return upstream / (3 * y ^ 2 + 1) end,
}

print(("solve(10) = %.4f"):format(solve(neap.tensor(10, { device = device })):item()))

neap.gradcheck(solve, { neap.randn({ 5 }, { dtype = "float64", device = device }) })
print "the gradient matches finite differences"

-- Recovers a gain of 3 from the solutions that it gave.
local x = neap.linspace(-2, 2, 64, { device = device })
local target = solve(x * 3)
local gain = neap.nn.parameter(neap.ones({}, { device = device }))
local opt = neap.optim.SGD({ gain }, { lr = 5, momentum = 0.5 })
for _ = 1, 100 do
  opt:zero_grad()
  neap.mse_loss(solve(gain * x), target):backward()
  opt:step()
end
print(("learned gain %.4f"):format(gain:item()))
