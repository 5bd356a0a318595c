-- Chooses the order in memory of the buffers that only elementwise steps and reductions use. Where a
-- step's operands disagree, it transposes. So the order of a buffer that cannot change, such as a
-- convolution's with its channels last, spreads to its neighbours, if fewer bytes are then transposed.
local dtype = require "neap.base.dtype"
local simplify = require "neap.compile.passes.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---A buffer that lies as [outer, size, inner] is to lie as [outer, inner, size].
---@class Turn
---@field size integer
---@field inner integer

---@class Layout
---@field uses table<Buffer, Use[]>
---@field target_of fun(s: Step): Target?
---@field is_tried table<Buffer, boolean> each is weighed once, which bounds the search
---@field has_turned boolean?
local Layout = {}
Layout.__index = Layout

---@param v View
---@param turn Turn?
---@return integer[]? stride none if the turned buffer has no such view
---@return integer offset
local function turned(v, turn)
  if not turn then return v.stride, v.offset end
  local size, inner, stride = turn.size, turn.inner, {}
  local low, middle = v.offset % inner, math.floor(v.offset / inner) % size
  local offset = v.offset - middle * inner - low + low * size + middle
  for d, old in ipairs(v.stride) do
    if v.shape[d] == 1 or old % (size * inner) == 0 then
      stride[d] = old
    elseif old % inner == 0 then
      stride[d], middle = old / inner, middle + (v.shape[d] - 1) * old / inner
    else
      stride[d], low = old * size, low + (v.shape[d] - 1) * old
    end
  end
  return low < inner and middle < size and stride or nil, offset
end

---The dimension along which neighbours lie closest.
---@param shape integer[]
---@param stride integer[]
---@return integer? dim none if the view repeats elements
local function fastest(shape, stride)
  local best
  for d, size in ipairs(shape) do
    if size > 1 and stride[d] == 0 then return end
    best = size > 1 and (not best or stride[d] < stride[best]) and d or best
  end
  return best
end

---The operands of an elementwise step that have an element for each of its own, and for each, its
---fastest dimension, counted from the end.
---@param s Step
---@param turns table<Buffer, Turn>
---@return View[]
---@return integer[]
local function streams_of(s, turns)
  local streams, backs, count = {}, {}, s.kernel == "elementwise" and view.count(s.outputs[1])
  step.each_view(s, function(v)
    local dim = view.count(v) == count and fastest(v.shape, (assert(turned(v, turns[v.buffer]))))
    if dim then
      streams[#streams + 1], backs[#backs + 1] = v, #v.shape - dim
    end
  end)
  return streams, backs
end

---The turn that makes a dimension of a view its fastest, if every use of the buffer can follow it.
---@param v View
---@param dim integer
---@return Turn?
function Layout:turn_for(v, dim)
  local buffer, inner = v.buffer, v.stride[dim]
  local period = buffer.count
  for d, stride in ipairs(v.stride) do
    if v.shape[d] > 1 and stride > inner then period = math.min(period, stride) end
  end
  if not view.is_private(buffer) or period % inner ~= 0 or buffer.count % period ~= 0 then
    return
  end
  local turn = { size = period / inner, inner = inner }
  for _, use in ipairs(self.uses[buffer]) do
    local s = use.step
    local is_free = s.kernel == "elementwise" or step.REDUCES_ANY_STRIDES[s.op] and not use.writes
    if not (is_free and self.target_of(s) and turned(use.view, turn)) then return end
  end
  return turn
end

---Turns the buffers that a step joins to one of its operands, those that they are joined to, and so on.
---@param first Step
---@param leader View
---@return table<Buffer, Turn> turns
---@return table<Step, boolean> steps that use them
function Layout:spread(first, leader)
  local turns, steps, queue = {}, {}, { { step = first, view = leader } }
  for _, from in ipairs(queue) do
    local streams, backs, wanted = streams_of(from.step, turns)
    for i, v in ipairs(streams) do
      if v == from.view then wanted = backs[i] end
    end
    for i, v in ipairs(wanted and streams or {}) do
      local is_open = backs[i] ~= wanted and not self.is_tried[v.buffer]
      local turn = is_open and self:turn_for(v, #v.shape - wanted)
      for _, use in ipairs(turn and self.uses[v.buffer] or {}) do
        turns[v.buffer], self.is_tried[v.buffer] = turn, true
        queue[#queue + 1], steps[use.step] = use, true
      end
    end
  end
  return turns, steps
end

---The bytes that these steps move against the order of their other operands.
---@param steps table<Step, boolean>
---@param turns table<Buffer, Turn>
---@return number
local function transposed_bytes(steps, turns)
  local bytes = 0
  for s in pairs(steps) do
    local streams, backs = streams_of(s, turns)
    for i, v in ipairs(streams) do
      if backs[i] ~= backs[#backs] then bytes = bytes + view.count(v) * dtype.size[v.dtype] end
    end
  end
  return bytes
end

---Tries to do without the transposition in a copy, from each of its sides in turn.
---@param s Step
function Layout:improve(s)
  local streams, backs = streams_of(s, {})
  for _, leader in ipairs(step.is_copy(s) and backs[2] and backs[1] ~= backs[2] and streams or {}) do
    local turns, steps = self:spread(s, leader)
    if transposed_bytes(steps, turns) < transposed_bytes(steps, {}) then
      for buffer, turn in pairs(turns) do
        for _, use in ipairs(self.uses[buffer]) do
          local user, v = use.step, use.view
          v.stride, v.offset = assert(turned(v, turn))
          -- A reduction's own kernel may not take these strides.
          if user.kernel == "reduce" then user.origin = user.origin or user end
        end
      end
      self.has_turned = true
      return
    end
  end
end

---Drops the copies that no longer change anything.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@return Step[]
local function without_copies(steps, uses)
  local gone, last_write = {}, {}
  for at, s in ipairs(steps) do
    step.each_view(
      s,
      function(v, _, writes) last_write[v.buffer] = writes and at or last_write[v.buffer] end
    )
  end
  for at, s in ipairs(steps) do
    local from, to = s.inputs[1], s.outputs[1]
    gone[s] = step.is_copy(s)
      and from.dtype == to.dtype
      and view.are_alike(from, to)
      and view.covers(from)
      and view.is_private(from.buffer)
      and (last_write[from.buffer] or at) < at
      and simplify.is_written_once(uses[to.buffer])
    if gone[s] then step.move_uses(uses[to.buffer], from.buffer) end
  end
  return step.without(steps, gone)
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  local self = setmetatable(
    { uses = step.uses_on_demand(steps), target_of = target_of, is_tried = {} },
    Layout
  )
  for _, s in ipairs(steps) do
    if step.is_copy(s) then self:improve(s) end
  end
  return self.has_turned and without_copies(steps, self.uses) or steps
end
