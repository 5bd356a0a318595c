-- Passes that take away work: dead steps, repeated casts and needless copies.
local dtype = require "neap.base.dtype"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local simplify = {}

local LONGEST_SCAN = 256 -- of a buffer's uses

---Gives a new buffer to each step that overwrites the whole of one, so that most are written once.
---@param steps Step[]
function simplify.rename(steps)
  for buffer, uses in pairs((step.uses(steps))) do
    -- The last contents are the ones that last, so they keep the name.
    local name = buffer
    for i = view.is_outer(buffer) and 0 or #uses, 1, -1 do
      local use = uses[i]
      local starts_afresh = i > 1 and not use.reads and view.covers(use.view)
      use.view.buffer = name
      if starts_afresh then
        name = view.new(buffer.device, buffer.dtype, { buffer.count }).buffer
      end
    end
  end
end

local CHECKS_IDS = { embedding = true } -- an op may use it only for its error

---@param steps Step[]
---@return Step[]
function simplify.prune(steps)
  local is_read, gone, writes_any, is_needed = {}, {}, false, false
  local function look_at_write(v, _, writes)
    writes_any = writes_any or writes
    is_needed = is_needed or writes and (is_read[v.buffer] or not view.is_private(v.buffer))
  end
  local function note_read(v, reads) is_read[v.buffer] = is_read[v.buffer] or reads end
  for at = #steps, 1, -1 do
    local s = steps[at]
    writes_any, is_needed = false, false
    step.each_view(s, look_at_write)
    s.is_a_check = CHECKS_IDS[s.op] and not is_needed
    gone[s] = writes_any and not is_needed and not s.is_a_check
    if not gone[s] then step.each_view(s, note_read) end
  end
  return step.without(steps, gone)
end

---@param uses Use[]
---@return boolean
local function is_written_once(uses)
  for i, use in ipairs(uses) do
    if use.writes ~= (i == 1) then return false end
  end
  return view.covers(uses[1].view) and view.is_private(uses[1].view.buffer)
end
simplify.is_written_once = is_written_once

---Casts an unchanged tensor once, however often it is asked for.
---@param steps Step[]
---@return Step[]
function simplify.share_casts(steps)
  local uses, casts, gone = step.uses_on_demand(steps), {}, {}
  local function forget(v, _, writes)
    if writes then casts[v.buffer] = nil end
  end
  for _, s in ipairs(steps) do
    local from, to = s.inputs[1], s.outputs[1]
    if step.is_copy(s) and from and from.dtype ~= to.dtype and is_written_once(uses[to.buffer]) then
      casts[from.buffer] = casts[from.buffer] or {}
      for _, earlier in ipairs(casts[from.buffer]) do
        local made = earlier.outputs[1]
        if
          view.are_same(earlier.inputs[1], from)
          and made.dtype == to.dtype
          and view.are_alike(made, to)
        then
          step.move_uses(uses[to.buffer], made.buffer)
          gone[s] = true
          break
        end
      end
      if not gone[s] and #casts[from.buffer] < LONGEST_SCAN then
        table.insert(casts[from.buffer], s)
      end
    end
    step.each_view(s, forget)
  end
  return step.without(steps, gone)
end

---Whether a step's kernel can write to `moved` in place of `out`.
---@param s Step
---@param out View
---@param moved View
---@return boolean
local function can_write(s, out, moved)
  if s.kernel == "attention_backward" and out ~= s.outputs[4] then
    local stride = moved.stride
    local misfit = moved.offset % 8 + stride[1] % 8 + stride[2] % 8 + stride[3] % 8
    return stride[4] == 1 and (s.device == "cpu" or misfit == 0)
  end
  if s.kernel == "elementwise" or s.kernel == "reduce" or s.origin then return false end -- they fuse
  if s.device == "cpu" and s.kernel == "norm_backward" then
    local has_rows = moved.stride[#moved.shape] == 1 and #view.walk(moved.shape, moved.stride) <= 3
    if has_rows and out == s.outputs[1] and view.is_contiguous(out) then return true end
  end
  local is_aligned = moved.offset * dtype.size[moved.dtype] % 256 == 0
  return s.kernel ~= "transfer" and is_aligned and view.are_alike(out, moved)
end

---The one other use of what a copy reads, if that is a plain write.
---@param uses Use[]
---@param copy Step
---@return Use?
local function sole_source(uses, copy)
  local source
  for _, use in ipairs(uses) do
    local from = copy.inputs[1] --[[@as View]]
    if use.step ~= copy and use.view.buffer == from.buffer and view.overlap(use.view, from) then
      if source or use.reads then return end
      source = use
    end
  end
  return source
end

---Whether nothing uses the memory that the copy at `at` writes, from the place `since` until then.
---@param uses Use[]
---@param copy Step
---@param since integer
---@param at integer
---@return boolean
local function is_untouched(uses, copy, since, at)
  local to = copy.outputs[1]
  for _, use in ipairs(uses) do
    local is_between = use.step ~= copy and use.at >= since and use.at <= at
    if is_between and (use.view.buffer ~= to.buffer or view.overlap(use.view, to)) then
      return false
    end
  end
  return true
end

---Sends the output of the step that feeds a copy to the copy's target, if it can.
---@param uses table<Buffer, Use[]>
---@param copy Step
---@param at integer
---@return boolean
local function bypass(uses, copy, at)
  local from, to = copy.inputs[1], copy.outputs[1]
  if from.dtype ~= to.dtype or from.buffer == to.buffer or #from.shape ~= #to.shape then
    return false
  end
  if
    not view.is_private(from.buffer)
    or not view.is_dense(from)
    or view.count(from) ~= view.count(to)
  then
    return false
  end
  if #uses[from.buffer] > LONGEST_SCAN or #uses[to.buffer] > LONGEST_SCAN then return false end
  local source = sole_source(uses[from.buffer], copy)
  if not source or source.at > at then return false end
  local out, moved = source.view, view.moved(source.view, from, to)
  if not moved or not can_write(source.step, out, moved) then return false end
  if not is_untouched(uses[to.buffer], copy, source.at, at) then return false end
  out.buffer, out.offset, out.stride = moved.buffer, moved.offset, moved.stride
  for i, use in ipairs(uses[to.buffer]) do
    if use.step == copy then uses[to.buffer][i] = source end
  end
  return true
end

---Has the readers of a copy of a copy use the original, if the second copy undoes the first.
---@param uses table<Buffer, Use[]>
---@param copy Step
---@return boolean
local function undoes(uses, copy)
  local from, to = copy.inputs[1], copy.outputs[1]
  local first = uses[from.buffer][1].step
  local original = step.is_copy(first) and first.inputs[1]
  if not original or original.dtype ~= from.dtype or from.dtype ~= to.dtype then return false end
  for _, v in ipairs { original, from, to } do
    if not (view.covers(v) and is_written_once(uses[v.buffer])) then return false end
  end
  local seen = #original.shape == #first.outputs[1].shape
    and view.moved(from, first.outputs[1], original)
  if not (seen and view.are_alike(seen, to)) then return false end
  local readers = table.move(uses[to.buffer], 2, #uses[to.buffer], 1, {})
  step.move_uses(readers, original.buffer)
  table.move(readers, 1, #readers, #uses[original.buffer] + 1, uses[original.buffer])
  return true
end

---Has a step write straight to where its output would be copied.
---@param steps Step[]
---@return Step[]
function simplify.skip_copies(steps)
  local uses, gone = step.uses_on_demand(steps), {}
  for at, s in ipairs(steps) do
    gone[s] = step.is_copy(s) and (undoes(uses, s) or bypass(uses, s, at))
  end
  return step.without(steps, gone)
end

return simplify
