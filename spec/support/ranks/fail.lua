-- usage: fail.lua DEVICE CHECKPOINT HOW [shard_weights]
-- Trains for 8 steps, and saves after each. The last rank fails in the sixth, in the way given.
local neap = require "neap"
local system = require "neap.base.system"

local device, path, how, sharding = ...
local distributed, on = neap.distributed, { device = device }

local STALL = [[
  extern "C" __global__ void stall(const float *cycles, float *x) {
    for (long long end = clock64() + (long long)*cycles; clock64() < end;) *(volatile float *)x = *x;
  }]]

local cycles = neap.zeros(1, on)
local FAILURES = {
  kill = function() os.execute("kill -KILL " .. system.process_id()) end,
  hang = function() os.execute "sleep 30" end,
  raise = function() error "a mistake" end,
  leave = function() os.exit(0) end,
  stall = function() cycles:fill_(4e10) end, -- its host goes on, so only a GPU can notice
}

for name, fail in pairs { kill_saving = FAILURES.kill, raise_saving = FAILURES.raise } do
  FAILURES[name] = function()
    require("neap.io.safetensors").write = function(writer)
      writer:string "the start of a file"
      fail()
    end
  end
end

local model = neap.nn.Linear(4, 1):to(device)
local opt = neap.optim.Adam(model:parameters(), { lr = 0.1 })
distributed.parallel(model, opt, { [sharding or "shard"] = true })
local stall = how == "stall" and neap.cuda.kernel { source = STALL, name = "stall" }
local train = neap.compile(function(x)
  x = x:clone()
  if stall then stall({ blocks = 1, threads = 1 }, cycles, x) end
  opt:zero_grad()
  model(x):square():mean():backward()
  opt:step()
end)

local run = { model = model, optimizer = opt }
local saved = neap.checkpoint.resume(path, run)
if saved then distributed.print("resumed after step " .. saved.step) end
for step = saved and saved.step + 1 or 1, 8 do
  if step == 6 and FAILURES[how] then
    distributed.set_timeout(distributed.rank() == 1 and 1 or 30)
    if distributed.rank() == distributed.size() then FAILURES[how]() end
  end
  train(distributed.split(neap.randn(6, 4):to(device)))
  run.step = step
  neap.checkpoint.save(path, run)
end
distributed.print(("weights: %.4f %.4f %.4f %.4f"):format(unpack(model.weight[1]:totable())))
if how == "exit" then os.exit(0) end -- with its graph alive
