-- What a device can do at best, as measured.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"

local ops = core.ops

---The best rate of a few launches.
---@param work function
---@param field "bytes"|"operations"
---@return number
local function best_rate(work, field)
  local best = 0
  for _, launch in
    ipairs(core.profile(function()
      for _ = 1, 4 do
        work()
      end
    end))
  do
    best = math.max(best, launch[field] / launch.seconds)
  end
  return best
end

local ceilings = {} ---@type table<string, number>

---The rate of a large copy, or of a large product in that dtype.
---@param device string
---@param dtype string? of a product
---@return number
return function(device, dtype)
  local key, mark = device .. (dtype or ""), core.mark()
  if not ceilings[key] then
    local side = device == "cpu" and (dtype and 768 or 4096) or (dtype and 4096 or 8192)
    if capabilities(device).is_software then side = dtype and 256 or 1024 end
    local x = ops.sin(ops.ramp(0, 1, "float32", device, side, side)):to(dtype or "float32")
    local function work() core.free(dtype and ops.linear(x, x, nil, 1) or ops.clone(x)) end
    ceilings[key] = best_rate(work, dtype and "operations" or "bytes")
  end
  return core.keep(mark, ceilings[key])
end
