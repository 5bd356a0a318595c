-- The launches of one step on a device that has no kernels of its own. Its op is lowered to the kernel
-- IR or has a template, which may itself use other ops.
local build = require "neap.compile.passes.build"
local dtype = require "neap.base.dtype"
local expand = require "neap.compile.passes.expand"
local group = require "neap.compile.passes.group"
local launches = require "neap.compile.codegen.launches"
local lower = require "neap.compile.passes.lower"
local step = require "neap.compile.ir.step"
local target = require "neap.compile.target"
local templates = require "neap.compile.shaders"
local view = require "neap.compile.ir.view"

local ALIGNMENT = 64 -- bytes, of the longest pack

---A copy of a step in which each distinct operand has a buffer of its own, which starts near it. So
---the passes see only the step, with no operand in another dtype than its buffer's.
---@param s Step
---@return Step
---@return table<Buffer, View> homes where each of those buffers really starts
local function isolated(s)
  local copy, homes, seen = setmetatable({}, { __index = s }), {}, {}
  local function isolate(v)
    local own, unit = view.copy(v), ALIGNMENT / dtype.size[v.dtype]
    own.offset, own.is_written, own.buffer = v.offset % unit, v.is_written, nil
    for other, buffer in pairs(seen[v.buffer] or {}) do
      if view.are_same(v, other) then own.buffer = buffer end
    end
    if own.buffer then return own end
    own.buffer = { device = s.device, dtype = v.dtype, count = own.offset + view.span(v) }
    own.buffer.is_input, own.buffer.is_misaligned = true, v.buffer.is_misaligned
    homes[own.buffer], seen[v.buffer] =
      view.of(v.buffer, {}, v.offset - own.offset), seen[v.buffer] or {}
    seen[v.buffer][v] = own.buffer
    return own
  end
  for _, side in ipairs { "inputs", "outputs" } do
    copy[side] = {}
    for i, v in ipairs(s[side]) do
      copy[side][i] = v and isolate(v)
    end
  end
  copy.is_a_check = false
  return copy, homes
end

local lone

---@param steps Step[]
---@param chosen Target
---@param all Step[] gets their launches
---@param first Step? that has a template, if it is not lowered
local function add_launches(steps, chosen, all, first)
  local target_of = target.chooser(chosen)
  for _, s in ipairs(build(group(lower(expand(steps, target_of), target_of), target_of))) do
    if s == first then return add_launches(templates(s, chosen), chosen, all) end
    for _, launch in ipairs(lone(s, chosen)) do
      all[#all + 1] = launch
    end
  end
end

---@param s Step
---@param chosen Target
---@return Step[]
function lone(s, chosen)
  if s.source or s.op == "transfer" then return { s } end
  if s.op == "generated" then return launches.print(s, chosen) end
  local all, own, homes = {}, isolated(s)
  add_launches({ own }, chosen, all, own)
  for _, launch in ipairs(all) do
    launch.name, launch.lines = s.name or s.op, s.lines
    step.each_view(launch, function(v)
      local home = homes[v.buffer]
      if home then
        local skipped = home.offset * dtype.size[v.buffer.dtype] / dtype.size[v.dtype]
        v.buffer, v.offset = home.buffer, skipped + v.offset
      end
    end)
  end
  return all
end

return lone
