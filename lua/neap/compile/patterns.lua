-- Rewrites, each of which saves a pass over memory.
local dtype = require "neap.base.dtype"
local flow_of = require "neap.compile.flow"
local simplify = require "neap.compile.simplify"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local patterns = {}

---@param forward Step
---@param backward Step
---@return Step
local function both_of(forward, backward)
  return {
    op = "cross_entropy_both",
    kernel = "cross_entropy_both",
    device = forward.device,
    compute = forward.compute,
    inputs = { forward.inputs[1], forward.inputs[2], backward.inputs[4] },
    outputs = { forward.outputs[1], backward.outputs[1] },
    attrs = forward.attrs,
    numbers = {},
  }
end

---Finds a loss and its gradient in one pass, which overwrites the logits if it is their last use.
---@param steps Step[]
---@return Step[]
function patterns.join_loss(steps)
  local uses, flow, joined = step.uses(steps), flow_of(steps), {}
  for at, s in ipairs(steps) do
    local stats = s.op == "cross_entropy_backward"
      and s.device ~= "cpu"
      and uses[s.inputs[3].buffer]
    if stats and #stats == 2 and stats[1].step.op == "cross_entropy" then
      local forward = stats[1].step
      local is_apart = forward.outputs[1].buffer ~= s.inputs[4].buffer
      if is_apart then flow:join(flow.nodes[stats[1].at], flow.nodes[at], at) end
    end
  end
  for i, node in ipairs(flow:order()) do
    local first, second = steps[node.places[1]], steps[node.places[2]]
    joined[i] = second and both_of(first, second) or first
  end
  uses = step.uses(joined)
  for _, s in ipairs(joined) do
    if s.op == "cross_entropy_both" then
      local logits, slopes = s.inputs[1], s.outputs[2]
      local reads, writes = uses[logits.buffer], uses[slopes.buffer]
      local is_last = reads[#reads].step == s and view.is_private(logits.buffer)
      if
        is_last
        and view.covers(logits)
        and view.are_alike(logits, slopes)
        and simplify.is_written_once(writes)
      then
        step.move_uses(writes, logits.buffer)
      end
    end
  end
  return joined
end

local CAN_ADD = { matmul = true, embedding_backward = true }
local NEAR = 8 -- steps; a product that is put off keeps its operands alive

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

---The step that made one term of a sum, if it can be put off until then and add to the other.
---@param uses table<Buffer, Use[]>
---@param at integer of the sum
---@param term View
---@param other View
---@return Step?
local function maker_of(uses, at, term, other)
  local list = uses[term.buffer]
  local made, maker = list[1], list[1].step
  if #list ~= 2 or not simplify.is_written_once(list) or not view.covers(term) then return end
  if not CAN_ADD[maker.kernel] or maker.inputs[3] or maker.accumulates or at - made.at > NEAR then
    return
  end
  if maker.device == "cpu" and maker.compute ~= "float32" then return end
  for _, input in ipairs(maker.inputs) do
    for _, use in ipairs(input and uses[input.buffer] or {}) do
      if input.buffer == other.buffer or use.writes and use.at > made.at and use.at <= at then
        return
      end
    end
  end
  return maker
end

---Has a product, or an embedding's gradient, add itself to a sum.
---@param steps Step[]
---@return Step[]
function patterns.accumulate(steps)
  local uses, gone = step.uses(steps), {}
  for at, s in ipairs(steps) do
    local sum = s.outputs[1]
    local is_sum = s.op == "add" and is_term(sum, sum)
    is_sum = is_sum and is_term(s.inputs[1], sum) and is_term(s.inputs[2], sum)
    for _, i in ipairs(is_sum and { 2, 1 } or {}) do
      local term, other = s.inputs[i], s.inputs[3 - i]
      local olds, news = uses[other.buffer], uses[sum.buffer]
      local is_spent = view.is_private(other.buffer) and view.covers(other) and olds[#olds].at == at
      local can_rename = is_spent
        and view.covers(sum)
        and not view.is_outer(sum.buffer)
        and news[1].at == at
      local maker = (view.are_same(other, sum) or can_rename) and maker_of(uses, at, term, other)
      if maker then
        if other.buffer ~= sum.buffer then
          step.move_uses(olds, sum.buffer)
          for k, use in ipairs(olds) do
            table.insert(news, k, use)
          end
        end
        local out = maker.outputs[1]
        steps[uses[term.buffer][1].at], steps[at], gone[s] = s, maker, true
        out.buffer, out.offset, maker.accumulates = sum.buffer, sum.offset, true
        for _, use in ipairs(news) do
          if use.view == sum then
            use.step, use.view, use.reads = maker, out, true
          end
        end
        break
      end
    end
  end
  return step.without(steps, gone)
end

-- The inputs of `adam`; see src/ops/variants.h.
local WEIGHT, GRAD, MASTER, EACH = 2, 3, 7, 6

---The steps of Adam that read the gradients after `clips`, if nothing else does and they read no others.
---@param uses table<Buffer, Use[]>
---@param clips Step[]
---@return table<Step, boolean>? adams
---@return table<Buffer, boolean>? clipped
local function readers_after(uses, clips)
  local adams, clipped = {}, {}
  for _, clip in ipairs(clips) do
    if clip.compute ~= "float32" or clip.attrs[1] ~= clips[1].attrs[1] then return end
    for i = 2, #clip.inputs do
      local grad, is_later = clip.inputs[i], false
      local buffer = grad.buffer
      if view.is_outer(buffer) or buffer.is_result or clipped[buffer] then return end
      if grad.dtype ~= "float32" or not view.covers(grad) or not uses[buffer] then return end
      clipped[buffer] = true
      for _, use in ipairs(uses[buffer]) do
        if is_later and (use.step.op ~= "adam" or use.writes) then return end
        if is_later then adams[use.step] = true end
        is_later = is_later or use.step == clip
      end
    end
  end
  for adam in pairs(adams) do
    for i = GRAD, #adam.inputs, EACH do
      if not clipped[adam.inputs[i].buffer] then return end
    end
  end
  return adams, clipped
end

---Clips gradients as Adam reads them. They are left as they were, with the factor owed.
---@param steps Step[]
---@param owed table<Buffer, View> gets the factor of each such gradient
---@return Step[]
function patterns.clip_in_adam(steps, owed)
  local uses, clips_by, result, gone = step.uses(steps), {}, {}, {}
  for _, s in ipairs(steps) do
    local norm = s.op == "clip" and s.inputs[1].buffer
    if norm and simplify.is_written_once(uses[norm]) then
      clips_by[norm] = clips_by[norm] or {}
      table.insert(clips_by[norm], s)
    end
  end
  for _, s in ipairs(steps) do
    local clips = s.op == "clip" and clips_by[s.inputs[1].buffer] or {}
    local adams, clipped = readers_after(uses, clips[1] == s and clips or {})
    if adams and clipped and next(adams) then
      local padded, ratio = view.new(s.device, "float64", {}), view.new(s.device, "float64", {})
      local factor = view.new(s.device, "float32", {})
      factor.buffer.is_gradient = true
      result[#result + 1] = step.elementwise("add", "float64", padded, s.inputs[1], 1e-6)
      result[#result + 1] = step.elementwise("div", "float64", ratio, s.attrs[1], padded)
      result[#result + 1] = step.elementwise("minimum", "float64", factor, ratio, 1)
      for adam in pairs(adams) do
        table.insert(adam.inputs, view.copy(factor))
      end
      for buffer in pairs(clipped) do
        owed[buffer] = factor
      end
      for _, clip in ipairs(clips) do
        gone[clip] = true
      end
    end
    result[#result + 1] = s
  end
  return step.without(result, gone)
end

---The one cast of a weight to half precision, if Adam's step at `at` can make it for the next call.
---@param uses table<Buffer, Use[]>
---@param at integer
---@param weight View
---@return Step?
local function cast_of(uses, at, weight)
  local found
  for _, use in ipairs(uses[weight.buffer]) do
    local out = use.step.outputs[1]
    if use.writes and use.view ~= weight and view.overlap(use.view, weight) then return end
    if step.is_copy(use.step) and not use.writes and dtype.is_half[out.dtype] and not found then
      local casts = uses[out.buffer]
      local is_whole = use.view.offset == weight.offset
        and view.count(use.view) == view.count(weight)
      if
        is_whole
        and view.are_alike(use.view, out)
        and simplify.is_written_once(casts)
        and casts[#casts].at < at
      then
        found = use.step
      end
    end
  end
  return found
end

---Has Adam write the half-precision copies of the weights that the next call will need.
---@param steps Step[]
---@return Step[] steps
---@return Step[] casts to run first whenever something else has changed the weights
function patterns.cast_in_adam(steps)
  local uses, casts, gone = step.uses(steps), {}, {}
  for at, s in ipairs(steps) do
    for first = 0, s.op == "adam" and s.device ~= "cpu" and #s.inputs - MASTER or -1, EACH do
      local weight = s.inputs[first + WEIGHT]
      local cast = weight.dtype == "float32" and weight.buffer.tensor and cast_of(uses, at, weight)
      if cast then
        local copy = view.of(cast.outputs[1].buffer, weight.shape)
        copy.is_written = true
        s.inputs[first + MASTER], casts[#casts + 1], gone[cast] = copy, cast, true
      end
    end
  end
  return step.without(steps, gone), casts
end

return patterns
