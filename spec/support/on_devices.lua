-- Describes a subject twice: on the CPU, and tagged #cuda on the GPU. Each spec starts from one seed.
local busted = require "busted"
local gpu = require "spec.support.gpu"
local neap = require "neap"

return function(subject, body)
  local function describe_on(title, device)
    busted.describe(title, function()
      if not device then return busted.pending(gpu.absent) end
      busted.before_each(function() neap.seed(1) end)
      body(device)
    end)
  end
  describe_on(subject, "cpu")
  describe_on(subject .. " #cuda", gpu.device)
end
