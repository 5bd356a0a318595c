-- usage: train.lua DEVICE FOLDER CHECKPOINT
-- Trains every case, and writes each rank's weights to the folder. It also resumes the checkpoint,
-- and leaves one of its own.
local cases = require "spec.support.ranks.cases"
local neap = require "neap"

local device, folder, checkpoint = ...
local rank, size, weights = neap.distributed.rank(), neap.distributed.size(), {}

local function train(case, from, to)
  local started = neap.clock()
  for name, x in pairs(cases.train(case, device, from, to):state_dict()) do
    weights[case.name .. "/" .. name] = x:to "cpu"
  end
  neap.distributed.print(("%s: %.2f s"):format(case.name, neap.clock() - started))
  io.flush()
end

for _, case in ipairs(cases) do
  train(case)
end
train(cases.RESUMED, nil, folder .. size .. ".checkpoint")
train(cases.RESUMED, checkpoint)
neap.save(("%s%d of %d.safetensors"):format(folder, rank, size), weights)
