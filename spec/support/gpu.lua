-- The device that the #cuda specs try. NEAP_SPEC_DEVICE names another, such as cuda:2, or cpu to
-- rehearse those specs with no GPU.
local neap = require "neap"

local chosen = os.getenv "NEAP_SPEC_DEVICE"
local available, reason = neap.cuda.available()

return {
  device = chosen or available and "cuda" or nil,
  absent = "needs a GPU: " .. tostring(reason),
}
