-- The time of scans, sorts, scatters and draws on some devices, eager and compiled.
--
--   luajit bench/lines.lua cuda vulkan
--
-- Each figure is in microseconds, and is the best of 3 batches of 10 timed by the host.
local neap = require "neap"
local core = require "neap.core"

local ops, randn = core.ops, neap.randn

---@param count integer
---@param rows integer
---@return Tensor ids of which the first are much the most common
local function skewed(count, rows) return (neap.rand(count):pow(4) * rows):to "int64" + 1 end

---@param name string
---@param fn function
---@param ... Tensor on the CPU
local function time(name, fn, ...)
  io.write(("%-44s"):format(name))
  for _, device in ipairs(arg) do
    local operands = { ... }
    for i, x in ipairs(operands) do
      operands[i] = x:to(device)
    end
    for _, run in ipairs { fn, neap.compile(fn) } do
      local best = math.huge
      for _ = 0, 3 do
        neap.synchronize()
        local begin = neap.clock()
        for _ = 1, 10 do
          neap.scope(function() run(unpack(operands)) end)
        end
        neap.synchronize()
        best = math.min(best, (neap.clock() - begin) / 10)
      end
      io.write(("%9.0f"):format(best * 1e6))
    end
  end
  print()
  io.flush()
  collectgarbage()
end

print(("%-44s eager and compiled on %s"):format("", table.concat(arg, ", then on ")))

local upstream = randn(16384, 384)
for _, rows in ipairs { 65, 256, 50257, 151936 } do
  local function gradient(ids, x) return ops.embedding_backward(ids, x, rows) end
  time(("embedding_backward %d x 384"):format(rows), gradient, skewed(16384, rows), upstream)
end

for _, rows in ipairs { 1, 32 } do
  local logits = randn(rows, 151936) * 3
  time(("draw_tokens %d x 151936, greedy"):format(rows), ops.draw_tokens, logits)
  local settings = neap.tensor({ 0.8, 40, 0.9, 0, 0.5 }, { dtype = "float64" }):tile { rows, 1 }
  time(("draw_tokens %d x 151936, top_k, top_p"):format(rows), ops.draw_tokens, logits, settings)
end

local x = randn(2 ^ 24)
for _, shape in ipairs { { 1, 2 ^ 24, 1 }, { 4096, 4096, 1 }, { 1, 4096, 4096 }, { 2 ^ 20, 16, 1 } } do
  local text = table.concat(shape, " x ")
  time("cumsum " .. text, function(a) return a:cumsum(2) end, x:view(shape))
  time("argsort " .. text, function(a) return a:argsort(2) end, x:view(shape))
end
time("topk 8 of 128 x 2^17", function(a) return a:topk(8, 2) end, x:view(-1, 128))

local rows, ids = x:view(8192, 2048):to "bfloat16", neap.randperm(8192)
time("index_add 8192 x 2048", function(a, i) return a:index_add(1, i, a) end, rows, ids)
time("index_copy 8192 x 2048", function(a, i) return a:index_copy(1, i, a) end, rows, ids)
time("bincount 2^20 in 64", function(i) return neap.bincount(i, 64) end, skewed(2 ^ 20, 64))
for _, name in ipairs { "rand", "randn" } do
  for _, count in ipairs { 16, 2 ^ 24 } do
    local make = neap[name] --[[@as fun(...): Tensor]]
    local function draw(a) return make(count, { device = a.device }) end
    time(("%s %d"):format(name, count), draw, randn(1))
  end
end
