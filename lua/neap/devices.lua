-- Devices: which there are, waiting for them, and their memory.
local core = require "neap.core"
local define = require "neap.define"

---@class neap.devices
local M = { cuda = require "neap.cuda" }

---"cuda" if there is a GPU, and otherwise "cpu".
---@return string
function M.best_device() return M.cuda.available() and "cuda" or "cpu" end

---The GPU's model, or for the CPU, its threads and vector instructions.
---@type fun(device: string?): string
M.device_name = define("device_name", "device:string?", {}, function(device)
  local name, model = core.describe(device)
  return name == "cpu" and ("cpu x%d %s"):format(core.threads(), model) or model
end)

---Waits for the work queued on every GPU.
---@type fun()
M.synchronize = define("synchronize", "", {}, core.synchronize)

---Bytes in tensors now, the most there have been, and those kept for reuse.
---@type fun(device: string?): { live: integer, peak: integer, cached: integer }
M.memory = define("memory", "device:string?", {}, function(device)
  local live, peak, cached = core.memory(device)
  return { live = live, peak = peak, cached = cached }
end)

---Seconds of wall-clock time since some fixed moment.
---@type fun(): number
M.clock = core.clock

return M
