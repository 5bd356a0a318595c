-- Devices: which there are, waiting for them, and their memory.
local core = require "neap.core"
local define = require "neap.base.define"

---@class neap.devices
local M = {}

---"cuda" if there is such a GPU, then the first real one that Vulkan can use, and otherwise "cpu".
---@return string
function M.best_device()
  if core.gpus() > 0 then return "cuda" end
  for i = 1, core.gpus("vulkan", true) do
    local is_usable, name = pcall(core.describe, "vulkan:" .. i)
    if is_usable then return name end
  end
  return "cpu"
end

---The GPU's model, or for the CPU, its threads and vector instructions.
---@type fun(device: string?): string
M.device_name = define("device_name", "device:string?", {}, function(device)
  local name, model = core.describe(device)
  return name == "cpu" and ("cpu x%d %s"):format(core.threads(), model) or model
end)

---Waits for the work queued on every GPU.
---@type fun()
M.synchronize = define("synchronize", "", {}, core.synchronize)

---Bytes in tensors now, the most there have been, and those kept for reuse, and any limit.
---@type fun(device: string?): { live: integer, peak: integer, cached: integer, limit: integer? }
M.memory = define("memory", "device:string?", {}, function(device)
  local live, peak, cached, limit = core.memory(device)
  return { live = live, peak = peak, cached = cached, limit = limit > 0 and limit or nil }
end)

---Bounds the bytes that the process's tensors and cache take on a device. `math.huge` lifts it.
---@type fun(bytes: number, device: string?)
M.set_memory_limit = define(
  "set_memory_limit",
  "bytes:amount device:string?",
  {},
  function(bytes, device) core.limit_memory(device, bytes < 2 ^ 62 and math.max(bytes, 1) or 0) end
)

---Collects dead tensors, and gives the cached memory back to the system.
---@type fun(device: string?)
M.empty_cache = define("empty_cache", "device:string?", {}, function(device)
  collectgarbage()
  core.trim(device)
end)

---Lets go of a tensor now. Its memory is freed once no view or gradient graph needs it.
---@type fun(x: Tensor)
M.free = define("free", "x", {}, core.free)

---Seconds of wall-clock time since some fixed moment.
---@type fun(): number
M.clock = core.clock

return M
