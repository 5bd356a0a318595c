-- Plans an eager call on a device that has no kernels of its own; src/lua/generated.c keeps the plans.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local launches = require "neap.compile.codegen.launches"
local lone = require "neap.compile.lone"
local step = require "neap.compile.ir.step"
local target = require "neap.compile.target"
local view = require "neap.compile.ir.view"

local ALIGNMENT = 256 -- bytes

---@param s Step|table whose views have the number of a slot in place of a buffer
---@return [userdata, integer] plan a program, and the bytes of its last slot, which is scratch memory
return function(s)
  local buffers, slots, bytes = {}, #s.inputs + #s.outputs + 1, 0
  s.lines = {}
  for _, i in ipairs(s.written) do
    s.inputs[i].is_written = true
  end
  step.each_view(s, function(v)
    local slot = v.buffer
    buffers[slot] = buffers[slot]
      or { device = s.device, dtype = v.dtype, count = v.offset + view.span(v), slot = slot }
    v.buffer = buffers[slot]
  end)
  local steps = lone(s, target.of(s.device))
  for _, buffer in ipairs(select(2, step.uses(steps))) do
    if not buffer.slot then
      buffer.slot, buffer.place = slots, bytes
      bytes = bytes + math.ceil(buffer.count * dtype.size[buffer.dtype] / ALIGNMENT) * ALIGNMENT
    end
  end
  launches.load(steps, target.of)
  return { core.program(steps, slots), bytes }
end
