-- Has a GEMM or a convolution on the CPU do the elementwise steps that follow it, while its results are
-- in the cache. They must be some of relu((x - centre) * scale + shift + residual), where the first
-- three operands have a value for each column; see kernels/cpu/epilogue.h.
local generated = require "neap.compile.ir.generated"
local simplify = require "neap.compile.passes.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local CENTRE, SCALE, SHIFT, RESIDUAL, RELU = 4, 5, 6, 7, 8 -- the first four are places among the inputs
local FOR_COLUMNS = { sub = CENTRE, mul = SCALE, add = SHIFT }
local NEAR = 32 -- steps; a GEMM that is put off keeps its operands alive

---@param v View
---@param x View dense
---@param width integer of its rows
---@return "columns"|"elements"|nil what `v` has a value for each of, in the order of `x`'s memory
local function extent_of(v, x, width)
  local walk = view.walk(x.shape, view.broadcast(v, x.shape), view.order(x.stride))
  local last = walk[#walk]
  if v.dtype ~= "float32" or not last or last.stride ~= 1 then return nil end
  if last.size == width and (#walk == 1 or #walk == 2 and walk[1].stride == 0) then
    return "columns"
  end
  return #walk == 1 and "elements" or nil
end

---@param use Use of the value so far
---@param width integer
---@param filled integer the last place that is taken
---@return integer? place that its step would take
---@return View? operand
local function place_of(use, width, filled)
  local s, x = use.step, use.view
  local out = s.outputs[1]
  if s.kernel ~= "elementwise" or s.compute ~= "float32" or out.dtype ~= "float32" then
    return nil
  end
  if not (view.covers(x) and view.covers(out) and view.are_alike(x, out)) then return nil end
  if s.op == "relu" then return RELU end
  local other = s.inputs[x == s.inputs[1] and 2 or s.op ~= "sub" and 1]
  local extent = FOR_COLUMNS[s.op] and other and extent_of(other, x, width)
  if extent == "columns" and FOR_COLUMNS[s.op] > filled then return FOR_COLUMNS[s.op], other end
  if extent and s.op == "add" and view.count(other) == view.count(x) then return RESIDUAL, other end
end

---Gives `s` the one step that reads its result, and that step's place in the list.
---@param steps Step[]
---@param at integer of `s`
---@param uses table<Buffer, Use[]>
---@param gone table<Step, boolean>
---@return integer? at
local function absorb(steps, at, uses, gone)
  local s = steps[at]
  local out = s.outputs[1]
  local own = uses[out.buffer]
  local use = #own == 2 and simplify.is_written_once(own) and own[2]
  if not use or gone[use.step] or use.at - at > NEAR then return nil end
  local place, operand = place_of(use, out.shape[#out.shape], s.epilogue_end or 0)
  if not place or place <= (s.epilogue_end or 0) then return nil end
  local result = use.step.outputs[1].buffer
  if view.is_outer(result) or uses[result][1].step ~= use.step then return nil end
  if not step.can_wait(steps, at, use.at) then return nil end
  if not s.epilogue_end then
    s.attrs, s.lines, s.name = { unpack(s.attrs) }, { unpack(s.lines) }, s.op
    s.attrs[#s.attrs + 1] = 0
    while #s.inputs < RESIDUAL do
      table.insert(s.inputs, false)
    end
  end
  s.epilogue_end, s.name, out.buffer = place, s.name .. "+" .. use.step.op, result
  if operand then s.inputs[place] = operand end
  if place == RELU then s.attrs[#s.attrs] = 1 end
  generated.add_new(s.lines, use.step.lines)
  steps[at], steps[use.at], gone[use.step] = use.step, s, true
  return use.at
end

---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[]
return function(steps, target_of)
  local uses, gone = step.uses_on_demand(steps), {}
  for first, s in ipairs(steps) do
    local has_room = (s.kernel == "matmul" or s.op == "convolve") and not s.epilogue_end
    local target = has_room
      and not s.accumulates
      and s.inputs[1].dtype == "float32"
      and target_of(s)
    local at = target and not target.dialect and view.covers(s.outputs[1]) and first
    while at do
      at = absorb(steps, at, uses, gone)
    end
  end
  return step.without(steps, gone)
end
