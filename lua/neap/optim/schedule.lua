-- Learning-rate schedules: functions from a step, counted from 1, to a rate.
local check = require "neap.base.check"

local M = {}

local read_warmup = check.signature("warmup_schedule", "peak:amount warmup:count", {})

---Rises in a line to `peak` at step `warmup`, and stays there.
---@param ... number peak, warmup
---@return fun(step: integer): number
function M.warmup_schedule(...)
  local peak, warmup = read_warmup(...)
  return function(step)
    check.argument("schedule", "the step", "size", step)
    return step < warmup and peak * step / warmup or peak
  end
end

local read_cosine = check.signature(
  "cosine_schedule",
  "peak:amount steps:size",
  { warmup = { "count", 0 }, final = { "amount", 0 } }
)

---Warms up to `peak`, then falls by a cosine to `final` at step `steps`, and stays there.
---@param ... number|{ warmup: integer?, final: number? } peak, steps, options
---@return fun(step: integer): number
function M.cosine_schedule(...)
  local peak, steps, options = read_cosine(...)
  local warmup, final = options.warmup, options.final
  local rise = M.warmup_schedule(peak, warmup)
  return function(step)
    local rate, start = rise(step), math.max(warmup, 1)
    if step <= start then return rate end
    local done = step >= steps and 1 or (step - start) / (steps - start)
    return final + (peak - final) * (1 + math.cos(math.pi * done)) / 2
  end
end

local read_trapezoid = check.signature(
  "trapezoid_schedule",
  "peak:amount steps:size",
  { warmup = { "count", 0 }, decay = { "count" }, final = { "amount", 0 } }
)

---Warms up to `peak`, stays there, and over the last `decay` steps falls in a line toward `final`,
---which it reaches just after step `steps`.
---@param ... number|{ warmup: integer?, decay: integer?, final: number? } peak, steps, options
---@return fun(step: integer): number
function M.trapezoid_schedule(...)
  local peak, steps, options = read_trapezoid(...)
  local rise, final = M.warmup_schedule(peak, options.warmup), options.final
  local decay = options.decay or math.floor(steps / 2)
  return function(step)
    local rate, left = rise(step), math.max(steps + 1 - step, 0)
    return math.min(rate, final + (peak - final) * left / (decay + 1))
  end
end

return M
