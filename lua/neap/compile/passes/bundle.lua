-- Holds generated kernels back until something needs them, and launches together those that do not
-- depend on each other. That makes one multi-tensor kernel of an optimizer's loop.
local dtype = require "neap.base.dtype"
local generated = require "neap.compile.ir.generated"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

-- Of memory that stays in use while kernels wait: for one, and for all.
local HEAVY, MOST_HELD = 2 ^ 22, 2 ^ 26

---@param s Step
---@return number
local function held_bytes(s)
  local bytes = 0
  for _, v in ipairs(s.inputs) do
    if not v.is_written and view.is_private(v.buffer) then
      bytes = bytes + v.buffer.count * dtype.size[v.dtype]
    end
  end
  return bytes
end

---@class Queue
---@field steps Step[]
---@field needs integer[][]
---@field waiting table<integer, number> the bytes that each holds, by its place
---@field held number
---@field result Step[]
---@field target_of fun(device: string): Target
local Queue = {}
Queue.__index = Queue

---@param level Step[] that do not depend on each other
function Queue:launch(level)
  local lists = {}
  for _, s in ipairs(level) do
    -- On the CPU a launch costs little, and a lone op's own kernel writes past the cache.
    local stays_alone = s.alone and s.bytes > HEAVY and not self.target_of(s.device).dialect
    local key = stays_alone and s or s.device
    if not lists[key] then
      lists[key] = {}
      lists[#lists + 1] = lists[key]
    end
    table.insert(lists[key], s)
  end
  for _, list in ipairs(lists) do
    self.result[#self.result + 1] = list[2] and generated.bundle(list) or list[1]
  end
end

---Launches those of these steps that wait, and all that they need, each as late as it can be.
---@param places integer[]
function Queue:release(places)
  local chosen, height, levels = {}, {}, {}
  local function choose(list)
    for _, at in ipairs(list) do
      if self.waiting[at] then
        self.held, self.waiting[at], chosen[#chosen + 1], height[at] =
          self.held - self.waiting[at], nil, at, 1
      end
    end
  end
  choose(places)
  for _, at in ipairs(chosen) do
    choose(self.needs[at])
  end
  table.sort(chosen)
  for i = #chosen, 1, -1 do
    for _, need in ipairs(self.needs[chosen[i]]) do
      height[need] = height[need] and math.max(height[need], height[chosen[i]] + 1)
    end
  end
  for _, at in ipairs(chosen) do
    levels[height[at]] = levels[height[at]] or {}
    table.insert(levels[height[at]], self.steps[at])
  end
  for level = table.maxn(levels), 1, -1 do
    self:launch(levels[level])
  end
end

---@param steps Step[]
---@param target_of fun(device: string): Target
---@return Step[]
return function(steps, target_of)
  local queue = setmetatable(
    { steps = steps, needs = step.dependencies(steps), waiting = {}, held = 0, result = {} },
    Queue
  )
  queue.target_of = target_of
  local heavy, all = {}, {}
  for at, s in ipairs(steps) do
    if s.body and (not s.culprit or target_of(s.device).has_error_flag) then
      local bytes = held_bytes(s)
      queue.waiting[at], queue.held, all[#all + 1] = bytes, queue.held + bytes, at
      heavy[#heavy + 1] = bytes > HEAVY and at or nil
    else
      for _, need in ipairs(queue.needs[at]) do
        heavy[#heavy + 1] = need
      end
      queue:release(heavy)
      if queue.held > MOST_HELD or s.op == "transfer" then
        queue:release(all)
        all = {}
      end
      heavy, queue.result[#queue.result + 1] = {}, s
    end
  end
  queue:release(all)
  return queue.result
end
