-- The time that `explain` takes to trace and plan long functions for sm_90, at two lengths.
--
--   luajit bench/plan.lua
local neap = require "neap"

---@param ... integer
---@return Tensor
local function weight(...) return neap.nn.parameter(neap.randn { ... } * 0.1) end

---A chain of 2 ops a turn.
---@param turns integer
---@return function
local function chain(turns)
  return function(x)
    for _ = 1, turns do
      x = (x * 0.99):sin()
    end
    return x
  end
end

---An unrolled Runge-Kutta solver of 25 ops a turn, and its backward pass.
---@param turns integer
---@return function
local function solver(turns)
  local inner, outer = weight(16, 16), weight(16, 16)
  local function rate(y) return neap.linear(neap.linear(y, inner):tanh(), outer) end
  return function(x)
    for _ = 1, turns do
      local a = rate(x)
      local b = rate(x + a * 0.05)
      local c = rate(x + b * 0.05)
      x = x + (a + b * 2 + c * 2 + rate(x + c * 0.1)) * (0.1 / 6)
    end
    x:sum():backward()
  end
end

for _, case in ipairs { { "chain", chain, 1000 }, { "solver", solver, 30 } } do
  for _, turns in ipairs { case[3], 10 * case[3] } do
    local fn, best = case[2](turns), math.huge
    for _ = 1, 3 do
      collectgarbage()
      local begin = neap.clock()
      neap.explain(fn, { neap.randn { 32, 16 } }, { target = "sm_90" })
      best = math.min(best, neap.clock() - begin)
    end
    print(("%-6s %5d turns %6.2f s"):format(case[1], turns, best))
  end
end
