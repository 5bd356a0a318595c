-- usage: luajit bench/recurrent.lua [CLASS:BATCH:WIDTH...]
-- What one more time step adds to a compiled recurrent layer in bfloat16 on a GPU: forward alone, and
-- with backward. That includes the step's share of the input's GEMM and of the weights' gradients.
local neap = require "neap"

local SHORT, LONG, ROUNDS, CALLS = 16, 80, 5, 8
local USUAL = { "LSTM:64:1024", "LSTM:128:512", "LSTM:20:650", "GRU:64:1024", "GRU:32:256" }

---@param fn function
---@param x Tensor
---@return number seconds of a call in the quickest round
local function time(fn, x)
  local compiled, best = neap.compile(fn), math.huge
  for _ = 0, ROUNDS do
    neap.synchronize()
    local started = neap.clock()
    for _ = 1, CALLS do
      compiled(x)
    end
    neap.synchronize()
    best = math.min(best, (neap.clock() - started) / CALLS)
  end
  return best
end

print(("%-16s%14s%14s"):format("layer", "forward, us", "both, us"))
for _, case in ipairs(arg[1] and arg or USUAL) do
  local class, batch, width = case:match "^(%a+):(%d+):(%d+)$"
  local on = { device = "cuda", dtype = "bfloat16" }
  local layer_of = neap.nn[class] --[[@as fun(...): Module]]
  local layer = layer_of(8, tonumber(width), on)
  local function forward(x) return layer(x):square():sum() end
  local function both(x) return neap.gradients(forward(x), layer:parameters())[1] end
  local micros = {}
  for i, fn in ipairs { function(x) return neap.no_grad(forward, x) end, both } do
    local function of(length) return time(fn, neap.randn({ length, tonumber(batch), 8 }, on)) end
    micros[i] = (of(LONG) - of(SHORT)) / (LONG - SHORT) * 1e6
  end
  print(("%-16s%14.2f%14.2f"):format(case, micros[1], micros[2]))
end
