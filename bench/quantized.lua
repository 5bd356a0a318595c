-- usage: luajit bench/quantized.lua [TYPE...]
-- The CPU's GEMV and GEMM for each type of weight, as the best of many runs. The GEMV is timed on
-- weights that stay in the cache, which shows its arithmetic, and on more than any cache holds.
local neap = require "neap"
local quantized = require "neap.ops.quantized"

local ROWS, WIDTH, COLD_BYTES = 1024, 1536, 2 ^ 27
local TYPES = "float32 bfloat16 float16 bf16 f16 q8_0 q4_0 q4_1 q5_0 q5_1 q4_k q5_k q6_k"

---@param x Tensor
---@param weights (Tensor|Quantized)[]
---@param runs integer
---@return number seconds
local function best(x, weights, runs)
  local least = math.huge
  for run = 1, runs do
    local start = neap.clock()
    neap.linear(x, weights[run % #weights + 1]):free()
    least = math.min(least, neap.clock() - start)
  end
  return least
end

---@param name string
local function measure(name)
  local is_tensor, floats = not quantized.types[name], neap.randn { ROWS, WIDTH }
  local dtype = is_tensor and name or "float32"
  local data = is_tensor and floats:to(name) or quantized.round(floats, name).data
  local bytes, weights = #data:to_bytes(), {}
  for i = 1, COLD_BYTES / bytes do
    weights[i] = is_tensor and data:clone()
      or quantized.new { { type = name, data = data:clone() } }
  end
  local function x(rows) return neap.randn({ rows, WIDTH }, { dtype = dtype }) end
  local function rate(rows, runs)
    return 2e-9 * rows * ROWS * WIDTH / best(x(rows), { weights[1] }, runs)
  end
  local hot, cold = best(x(1), { weights[1] }, 500), best(x(1), weights, 3 * #weights)
  local rates = { rate(4, 200), rate(8, 100), rate(12, 100), rate(64, 50), rate(512, 20) }
  local format = "%-9s" .. ("%10.1f"):rep(2) .. ("%10.0f"):rep(#rates)
  print(format:format(name, bytes / hot * 1e-9, bytes / cold * 1e-9, unpack(rates)))
end

print(("%-9s%20s%50s"):format("", "GB/s of 1 row", "GFLOP/s by rows"))
print(("%-9s" .. ("%10s"):rep(7)):format("weight", "cached", "memory", 4, 8, 12, 64, 512))
for name in (arg[1] and table.concat(arg, " ") or TYPES):gmatch "%S+" do
  measure(name)
  collectgarbage()
end
