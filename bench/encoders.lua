-- For each line of input, prints the median milliseconds of a published model's compiled call.
-- usage: encoders.lua MODEL BATCH LENGTH [TYPE]; a picture's length is its side, and TYPE quantises.
local neap = require "neap"

local clock = require("neap.core").clock

local model = neap.models.load(arg[1])
local batch, length = assert(tonumber(arg[2])), assert(tonumber(arg[3]))
if arg[4] then neap.quantize(model, arg[4]) end

local shape, options = { batch, length }, nil
local x = model.tokens and neap.randint(1000, 30000, shape) or neap.randn(batch, 3, length, length)
if model.tokens then options = { mask = x:gt(0), types = neap.ones_like(x) } end
local run = neap.compile(function(...) return neap.no_grad(model, ...) end)

for _ in io.lines() do
  run(x, options)
  local times, stop = {}, clock() + 0.2
  while clock() < stop do
    local start = clock()
    run(x, options)
    times[#times + 1] = clock() - start
  end
  table.sort(times)
  print(500 * (times[math.ceil(#times / 2)] + times[math.floor(#times / 2) + 1]))
  io.flush()
end
