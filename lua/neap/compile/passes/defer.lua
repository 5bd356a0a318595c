-- Passes that move work to where it is cheaper: into a GEMM, into the next call, or to whoever asks.
local dtype = require "neap.base.dtype"
local simplify = require "neap.compile.passes.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local defer = {}

local CAN_ADD = { matmul = true, scaled_linear = true, embedding_backward = true }
local TAKES_HALF_WEIGHTS = { matmul = true, grouped_matmul = true, all_gather = true }
local NEAR = 8 -- steps; a GEMM that is put off keeps its operands alive

---@param v View|false
---@param sum View
---@return boolean
local function is_term(v, sum)
  return v
    and v.dtype == "float32"
    and view.are_alike(v, sum)
    and view.is_contiguous(v)
    and v.offset % 64 == 0
end

---Whether the step at `made` could run at `at`, and add to `other`.
---@param steps Step[]
---@param made integer
---@param at integer
---@param other View
---@return boolean
local function can_put_off(steps, made, at, other)
  local maker = steps[made]
  if not CAN_ADD[maker.kernel] or maker.inputs[3] or maker.accumulates or at - made > NEAR then
    return false
  end
  for _, input in ipairs(maker.inputs) do
    if input and input.buffer == other.buffer then return false end
  end
  return step.can_wait(steps, made, at) and (maker.device ~= "cpu" or maker.compute == "float32")
end

---Has a kernel that can add to its output do the sum that follows it.
---@param steps Step[]
---@return Step[]
function defer.accumulate(steps)
  local uses, gone, first, last = step.uses(steps), {}, {}, {}
  for buffer, list in pairs(uses) do
    first[buffer], last[buffer] = list[1].at, list[#list].at
  end
  for at = #steps, 1, -1 do
    local s = steps[at]
    local sum = s.outputs[1]
    local is_sum = s.op == "add" and not gone[s] and is_term(sum, sum)
    for i = is_sum and is_term(s.inputs[1], sum) and is_term(s.inputs[2], sum) and 2 or 0, 1, -1 do
      local term, other = s.inputs[i], s.inputs[3 - i]
      local made = uses[term.buffer]
      local is_spent = view.is_private(other.buffer)
        and view.covers(other)
        and last[other.buffer] == at
      local can_rename = is_spent
        and view.covers(sum)
        and not view.is_outer(sum.buffer)
        and first[sum.buffer] == at
      local is_made_for_it = #made == 2 and simplify.is_written_once(made) and view.covers(term)
      if
        (view.are_same(other, sum) or can_rename)
        and is_made_for_it
        and can_put_off(steps, made[1].at, at, other)
      then
        local maker = made[1].step
        first[sum.buffer] = first[other.buffer]
        step.move_uses(other.buffer ~= sum.buffer and uses[other.buffer] or {}, sum.buffer)
        steps[made[1].at], steps[at], gone[s] = s, maker, true
        maker.outputs[1].buffer, maker.outputs[1].offset, maker.accumulates =
          sum.buffer, sum.offset, true
        step.each_view(maker, function(v) last[v.buffer] = math.max(last[v.buffer], at) end)
        break
      end
    end
  end
  return step.without(steps, gone)
end

local FUSES = { elementwise = true, reduce = true, is_sound = true }

---@param uses table<Buffer, Use[]>
---@param s Step
---@return boolean
local function is_last_scaling(uses, s)
  local x, factor, out = s.inputs[1], s.inputs[2], s.outputs[1]
  if s.op ~= "mul" or not x or not factor or not out.buffer.is_gradient or out.buffer.is_result then
    return false
  end
  if x.dtype ~= "float32" or factor.dtype ~= "float32" or out.dtype ~= "float32" then
    return false
  end
  if
    not (
      view.covers(x)
      and view.covers(out)
      and view.are_alike(x, out)
      and view.is_private(x.buffer)
    )
  then
    return false
  end
  local olds = uses[x.buffer]
  for i, use in ipairs(uses[out.buffer]) do
    if (use.step == s) ~= (i == 1) or i > 1 and (use.writes or not FUSES[use.step.kernel]) then
      return false
    end
  end
  return olds[#olds].step == s and x.buffer ~= factor.buffer and factor.buffer.count == 1
end

---Leaves a gradient as it was before a last multiplication by one number, as in clipping. The kernels
---that read it later do that for themselves, and so does `x.grad`.
---@param steps Step[]
---@return table<Buffer, View> factors of such gradients
function defer.scales(steps)
  local uses, factors, is_settled = step.uses_on_demand(steps), {}, {}
  for _, s in ipairs(steps) do
    if s.kernel == "elementwise" and is_last_scaling(uses, s) then
      local gradient, factor = s.outputs[1].buffer, s.inputs[2].buffer
      if is_settled[factor] == nil then
        is_settled[factor] = simplify.is_written_once(uses[factor]) and view.of(factor, {})
      end
      if is_settled[factor] then
        local scaled = view.new(gradient.device, gradient.dtype, { gradient.count }).buffer
        for _, use in ipairs(uses[gradient]) do
          use.view.buffer = use.step.kernel == "is_sound" and gradient or scaled
        end
        step.move_uses(uses[s.inputs[1].buffer], gradient)
        factors[gradient], factor.is_gradient = is_settled[factor], true
      end
    end
  end
  return factors
end

---Whether a step casts a lasting tensor for a GEMM or a gather, before any step changes it, and a later one does.
---@param uses table<Buffer, Use[]>
---@param s Step
---@param at integer
---@return boolean
local function can_carry(uses, s, at)
  local from, to = s.inputs[1], s.outputs[1]
  if
    not (
      step.is_copy(s)
      and from.buffer.tensor
      and dtype.is_half[to.dtype]
      and from.dtype ~= to.dtype
    )
  then
    return false
  end
  local casts = uses[to.buffer]
  for _, use in
    ipairs(casts[2] and TAKES_HALF_WEIGHTS[casts[2].step.kernel] and uses[from.buffer] or {})
  do
    if use.writes then return use.at > at and simplify.is_written_once(casts) end
  end
  return false
end

---Casts a weight after its update, in the same kernel, for the next call to use.
---@param steps Step[]
---@param target_of fun(s: Step): Target?
---@return Step[] steps
---@return Step[] casts to run first whenever something else has changed the weights
function defer.casts(steps, target_of)
  local uses, casts, gone = step.uses_on_demand(steps), {}, {}
  for at, s in ipairs(steps) do
    gone[s] = can_carry(uses, s, at) and (target_of(s) or {}).dialect ~= nil
    casts[#casts + 1] = gone[s] and s or nil
  end
  steps = step.without(steps, gone)
  for _, cast in ipairs(casts) do
    cast.outputs[1].buffer.is_input = true
    steps[#steps + 1] = step.elementwise(cast.op, cast.compute, cast.outputs[1], cast.inputs[1])
    steps[#steps].lines = cast.lines
  end
  return steps, casts
end

return defer
