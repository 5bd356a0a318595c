-- Makes one GEMM of a sum of several, as the gradient of an input that several layers share is:
-- A1 B1 + A2 B2 is [A1 A2] [B1; B2]. The operands are not copied, but made in their new places.
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

---A buffer that holds the sum of some GEMMs' results.
---@class Sum
---@field gemms Step[]
---@field steps Step[] those, and the casts and additions after them; the last makes the buffer

---@class Concatenation
---@field uses table<Buffer, Use[]>
---@field cast_of table<Buffer, Step> for the weights' copies that the plan allocates
---@field is_taken table<Buffer, boolean> by another GEMM
local Concatenation = {}
Concatenation.__index = Concatenation

local ALIGNMENT = 64 -- elements
local MOST_GEMMS = 8

---Whether a GEMM's operands can move into larger matrices.
---@param s Step
---@param at integer
---@return boolean
function Concatenation:can_move(s, at)
  local a, b = s.inputs[1], s.inputs[2]
  if
    s.op ~= "matmul"
    or s.inputs[3]
    or s.accumulates
    or s.attrs[1] ~= 1
    or not self.cast_of[b.buffer]
  then
    return false
  end
  local depth = a.shape[#a.shape]
  if
    #b.shape ~= 2
    or depth % ALIGNMENT ~= 0
    or b.shape[2] % 8 ~= 0
    or self.is_taken[a.buffer]
    or self.is_taken[b.buffer]
  then
    return false
  end
  for _, v in ipairs { a, b } do
    if not (view.covers(v) and view.is_contiguous(v)) then return false end
  end
  for _, use in ipairs(self.uses[a.buffer]) do
    if use.writes and use.at >= at or not step.takes_longer_rows(use, depth) then return false end
  end
  return view.is_private(a.buffer)
end

---The sum that a step reads all of, if nothing else does.
---@param sums table<Buffer, Sum>
---@param s Step
---@param i integer
---@return Sum?
function Concatenation:sum_read(sums, s, i)
  local v, out = s.inputs[i], s.outputs[1]
  local sum = v and sums[v.buffer]
  if not sum or #self.uses[v.buffer] ~= 2 or not view.is_private(v.buffer) then return end
  local made = sum.steps[#sum.steps].outputs[1]
  return view.are_same(v, made) and view.covers(v) and view.are_alike(v, out) and sum or nil
end

---@param steps Step[]
---@return table<Step, Sum> sums of several GEMMs that are part of no other, by their last steps
function Concatenation:find(steps)
  local sums, whole = {}, {}
  for at, s in ipairs(steps) do
    local out, is_cast = s.outputs[1], step.is_copy(s) and s.outputs[1].dtype == "float32"
    local a, b =
      (is_cast or s.op == "add") and self:sum_read(sums, s, 1),
      s.op == "add" and self:sum_read(sums, s, 2)
    local sum
    if s.kernel == "matmul" and self:can_move(s, at) then
      sum, self.is_taken[s.inputs[1].buffer], self.is_taken[s.inputs[2].buffer] =
        { gemms = { s }, steps = { s } }, true, true
    elseif a and is_cast then
      sum = { gemms = a.gemms, steps = step.joined(a.steps, { s }) }
    elseif
      a
      and b
      and #a.gemms + #b.gemms <= MOST_GEMMS
      and a.gemms[1].inputs[1].dtype == b.gemms[1].inputs[1].dtype
    then
      sum = { gemms = step.joined(a.gemms, b.gemms), steps = step.joined(a.steps, b.steps, { s }) }
    end
    for _, part in ipairs(sum and { a or b or sum, b or sum } or {}) do
      whole[part.steps[#part.steps]] = nil
    end
    if sum then
      sums[out.buffer], whole[s] = sum, sum.gemms[2] and sum or nil
    end
  end
  return whole
end

---@param sum Sum
---@return Step gemm
---@return Step copy of its result, in place of the sum's last step
function Concatenation:merge(sum)
  local first, last, depth = sum.gemms[1], sum.steps[#sum.steps], 0
  for _, s in ipairs(sum.gemms) do
    depth = depth + s.inputs[2].shape[1]
  end
  local shape, result = { unpack(first.inputs[1].shape) }, first.outputs[1]
  shape[#shape] = depth
  local a = view.new(first.device, first.inputs[1].dtype, shape)
  local b, done, lines = view.new(first.device, a.dtype, { depth, first.inputs[2].shape[2] }), 0, {}
  b.buffer.is_input = true
  for _, s in ipairs(sum.gemms) do
    local width, weights = s.inputs[2].shape[1], s.inputs[2].buffer
    for _, use in ipairs(self.uses[s.inputs[1].buffer]) do
      step.lengthen_rows(use, width, depth)
      use.view.buffer, use.view.offset = a.buffer, use.view.offset + done
    end
    for _, use in ipairs { { view = self.cast_of[weights].outputs[1] }, unpack(self.uses[weights]) } do
      use.view.buffer, use.view.offset = b.buffer, use.view.offset + done * b.shape[2]
    end
    done, lines[#lines + 1] = done + width, s.lines[1]
  end
  first.inputs[1], first.inputs[2], first.lines = a, b, lines
  local copy = step.elementwise("copy", "float32", last.outputs[1], result)
  copy.lines, copy.outputs = lines, last.outputs -- which a later merge may move
  return first, copy
end

---@param steps Step[]
---@param casts Step[] see `defer.casts`
---@return Step[]
return function(steps, casts)
  if not casts[1] then return steps end
  local self = setmetatable({ uses = step.uses(steps), cast_of = {}, is_taken = {} }, Concatenation)
  for _, cast in ipairs(casts) do
    self.cast_of[cast.outputs[1].buffer] = #self.uses[cast.outputs[1].buffer] < 64 and cast or nil
  end
  local sums, gone, result = self:find(steps), {}, {}
  for _, sum in pairs(sums) do
    for _, s in ipairs(sum.steps) do
      gone[s] = true
    end
  end
  for _, s in ipairs(steps) do
    if sums[s] then
      result[#result + 1], result[#result + 2] = self:merge(sums[s])
    elseif not gone[s] then
      result[#result + 1] = s
    end
  end
  return result
end
