-- Neural network modules.
local module = require "neap.nn.module"

---@class neap.nn: neap.nn.basic, neap.nn.attention, neap.nn.batch_norm, neap.nn.convolution, neap.nn.recurrent, neap.nn.sequential, neap.nn.experts, neap.nn.channel_norm, neap.nn.resize
local nn =
  { module = module.class, parameter = module.parameter, init = require "neap.nn.initialisers" }

for _, family in ipairs {
  "basic",
  "attention",
  "batch_norm",
  "convolution",
  "recurrent",
  "sequential",
  "experts",
  "channel_norm",
  "resize",
} do
  for name, class in pairs(require("neap.nn." .. family)) do
    nn[name] = class
  end
end

return nn
