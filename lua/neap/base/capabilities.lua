-- What a device can do, as its backend reports it. Code asks this, and not which device it has.
local core = require "neap.core"

---The heads that an attention kernel takes.
---@class HeadLimits
---@field dtypes table<string, boolean>
---@field multiple integer? of the width, which the values must then share
---@field widest integer?

---@class Capabilities
---@field has_host_memory boolean the host can read and write its tensors' memory
---@field has_streams boolean work is queued, so it ends later, and a fault shows at the next read
---@field has_graphs boolean it can queue many launches as one
---@field compiles boolean it compiles kernels from source
---@field has_fast_half boolean a GEMM is no slower in bfloat16 than in float32
---@field needs_cudnn boolean for fast convolutions, other than depthwise ones
---@field attention HeadLimits
---@field attention_step HeadLimits

---@type table<string, Capabilities>
local known = {}

---@param device string
---@return Capabilities
return function(device)
  known[device] = known[device] or core.capabilities(device)
  return known[device]
end
