-- The speed of a mixture of experts' parts on a GPU: grouped GEMMs beside cuBLASLt's batched ones,
-- gathers and scatters of rows, and a whole compiled layer.
--
--   luajit bench/experts.lua
local neap = require "neap"

local ops = require("neap.core").ops

local ROWS, HALF = 32768, { device = "cuda", dtype = "bfloat16" }

---Prints the median time of a function, and its rate.
---@param name string
---@param work number operations or bytes
---@param unit string
---@param fn function
local function report(name, work, unit, fn)
  local times = {}
  for round = 1, 7 do
    neap.synchronize()
    local begin = neap.clock()
    for _ = 1, 10 do
      neap.scope(function() fn() end)
    end
    neap.synchronize()
    times[round] = (neap.clock() - begin) / 10
  end
  table.sort(times)
  print(("%-52s %8.3f ms %8.2f %s"):format(name, times[4] * 1e3, work / times[4] / 1e12, unit))
end

for _, shape in ipairs { { 8, 768, 3072 }, { 8, 1536, 768 }, { 64, 2048, 1536 } } do
  local groups, k, m = unpack(shape)
  local x, y = neap.randn({ ROWS, k }, HALF), neap.randn({ ROWS, m }, HALF)
  local weights, name = neap.randn(shape, HALF), table.concat(shape, " x ")
  local shares = neap.linspace(1, 3, groups, { device = "cuda" })
  local counts = shares:multinomial(ROWS, { replacement = true }):bincount(groups)
  local xs, ys = x:view(groups, -1, k), y:view(groups, -1, m)
  for _, case in ipairs {
    { "forward", function() return x:grouped_matmul(weights, counts) end },
    { "forward, batched", function() return xs:matmul(weights) end },
    { "input gradient", function() return y:grouped_matmul(weights:transpose(2, 3), counts) end },
    { "input gradient, batched", function() return ys:matmul_bt(weights) end },
    { "weight gradient", function() return ops.grouped_outer(x, y, counts, "float32") end },
    {
      "weight gradient, batched",
      function() return ops.matmul(xs:transpose(2, 3), ys, nil, 1, "float32") end,
    },
  } do
    report(name .. " " .. case[1], 2 * ROWS * k * m, "TFLOP/s", case[2])
  end
end

for _, width in ipairs { 768, 4096 } do
  local x, out = neap.randn({ ROWS, width }, HALF), neap.zeros({ ROWS, width }, HALF)
  local ids, bytes = neap.randperm(ROWS, { device = "cuda" }), 2 * x:numel()
  local name = "rows of " .. width
  report(name .. " gather", 2 * bytes, "TB/s", function() return x[ids] end)
  report(name .. " index_copy_", 2 * bytes, "TB/s", function() out:index_copy_(1, ids, x) end)
  report(name .. " index_add_", 3 * bytes, "TB/s", function() out:index_add_(1, ids, x) end)
end

local moe = neap.nn.MoE(768, 1536, 8, { device = "cuda" })
local x = neap.randn({ ROWS / 2, 768 }, { device = "cuda", requires_grad = true })
local function step()
  moe:zero_grad()
  x.grad = nil
  local y, balance = neap.autocast("bfloat16", moe, x);
  (y:square():mean() + balance):backward()
end
report("MoE(768, 1536, 8) with backward", 6 * ROWS * 768 * 3 * 1536, "TFLOP/s", neap.compile(step))
