-- Trims a GPU step's peak memory by making a few activations again in the backward pass. It takes
-- only those whose inputs are being read there anyway, so each costs one more write.
local dtype = require "neap.base.dtype"
local memory = require "neap.compile.memory"
local simplify = require "neap.compile.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local SHARE = 0.03 -- of the peak to save, at a cost in time of about a tenth of that
local LEAST_PEAK = 2 ^ 32 -- bytes, below which memory is not worth any time
local NEAR = 4 -- steps

---The place of the step at which the most memory is in use, and those bytes.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@return integer
---@return integer
local function find_peak(steps, uses)
  local lives = {}
  for buffer, list in pairs(uses) do
    if not view.is_outer(buffer) then lives[#lives + 1] = memory.life(buffer, list) end
  end
  local load, peak = memory.load(lives, #steps)
  for at = 1, #steps do
    if load[at] == peak then return at, peak end
  end
  return 0, 0
end

---The first use of a step's output past the peak, if the step could run again just before it.
---@param s Step
---@param uses table<Buffer, Use[]>
---@param peak_at integer
---@return integer? position in the output's uses
local function late_use(s, uses, peak_at)
  local list = s.kernel == "elementwise" and s.device ~= "cpu" and uses[s.outputs[1].buffer]
  if not list or not simplify.is_written_once(list) then return end
  local late = 1
  while list[late] and list[late].at < peak_at do
    late = late + 1
  end
  if late <= 2 or not list[late] or list[late].at <= peak_at + NEAR then return end
  for _, input in ipairs(s.inputs) do
    local reads = input and uses[input.buffer]
    local is_near = not reads or math.abs(reads[#reads].at - list[late].at) <= NEAR
    if not is_near or reads and not simplify.is_written_once(reads) then return end
  end
  return late
end

---@param s Step
---@param out View
---@return Step
local function repeated(s, out)
  local operands = {}
  for i, input in ipairs(s.inputs) do
    operands[i] = input or s.numbers[i]
  end
  return step.elementwise(s.op, s.compute, out, unpack(operands))
end

---@param steps Step[]
---@return Step[]
return function(steps)
  local uses, extra, result = step.uses(steps), {}, {}
  local peak_at, peak = find_peak(steps, uses)
  local wanted, is_remade = peak >= LEAST_PEAK and SHARE * peak or 0, {}
  for at, s in ipairs(steps) do
    local late = wanted > 0 and late_use(s, uses, peak_at)
    for _, input in ipairs(late and s.inputs or {}) do
      if input and is_remade[input.buffer] then late = nil end
    end
    if late then
      local out = view.copy(s.outputs[1])
      local list, count = uses[out.buffer], out.buffer.count
      is_remade[out.buffer], out.buffer = true, view.new(s.device, out.dtype, { count }).buffer
      for i = late, #list do
        list[i].view.buffer = out.buffer
      end
      extra[list[late].at] = extra[list[late].at] or {}
      table.insert(extra[list[late].at], repeated(s, out))
      wanted = wanted - count * dtype.size[out.dtype]
    end
    for _, again in ipairs(extra[at] or {}) do
      result[#result + 1] = again
    end
    result[#result + 1] = s
  end
  return result
end
