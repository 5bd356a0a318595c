-- What a device can do, as its backend reports it. Code asks this, and not which device it has.
local core = require "neap.core"

---The heads that an attention kernel takes.
---@class HeadLimits
---@field dtypes table<string, boolean>
---@field multiple integer? of the width, which the values must then share
---@field widest integer?

---What a generated shader may use.
---@class ShaderLimits
---@field warp integer the size of every subgroup; a block's first size must be a multiple of it
---@field most_threads integer in a block
---@field most_blocks integer along each of the first two axes
---@field shared_bytes integer
---@field pushed_bytes integer longer arguments lie in memory, and their address is pushed
---@field has_float64 boolean
---@field has_float16 boolean arithmetic; every device stores it
---@field has_dot boolean GL_EXT_integer_dot_product
---@field preserves_nan table<string, boolean> by dtype: it may ask for SignedZeroInfNanPreserve
---@field keeps_denormals table<string, boolean> by dtype: it may ask for DenormPreserve
---@field matrices table<string, integer[]> by dtype, m, n and k of a cooperative product in float32

---@class Capabilities
---@field has_host_memory boolean the host can read and write its tensors' memory
---@field has_streams boolean work is queued, so it ends later, and a fault shows at the next read
---@field has_graphs boolean it can queue many launches as one
---@field dialect "cuda"|"glsl"|nil of the source from which it compiles kernels
---@field shaders ShaderLimits? if that is GLSL
---@field is_software boolean a CPU stands in for the GPU
---@field largest_allocation integer bytes; 2^53 where only its memory bounds one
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
