-- Rounds an unchanged tensor to float8 once, however many layers take it. The weights of layers that
-- share an input are rounded into one matrix, so that `share_input` can join their GEMMs.
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local IS_ROUNDING = { float8_round = true, float8_transpose = true }
local NEAR = 64 -- steps

---@param steps Step[]
---@return Step[]
local function share(steps)
  local uses, made_from, gone = step.uses_on_demand(steps), {}, {}
  local function forget(v, _, writes)
    if writes then made_from[v.buffer] = nil end
  end
  for _, s in ipairs(steps) do
    local x = IS_ROUNDING[s.op] and view.is_private(s.outputs[1].buffer) and s.inputs[1]
    local earlier = x and made_from[x.buffer] or {}
    for _, other in ipairs(earlier) do
      if
        x
        and view.are_same(other.inputs[1], x)
        and other.outputs[1].dtype == s.outputs[1].dtype
      then
        for i, out in ipairs(s.outputs) do
          step.move_uses(uses[out.buffer], other.outputs[i].buffer)
        end
        gone[s] = true
      end
    end
    if x and not gone[s] then
      made_from[x.buffer], earlier[#earlier + 1] = earlier, s
    end
    if not gone[s] then step.each_view(s, forget) end
  end
  return step.without(steps, gone)
end

---The roundings of the weights by which the steps from `at` on multiply that one's input.
---@param steps Step[]
---@param uses table<Buffer, Use[]>
---@param at integer
---@param is_taken table<Step, boolean> gets them
---@return Step[]
local function family_at(steps, uses, at, is_taken)
  local family, is_written = {}, {}
  local function note(v, _, writes) is_written[v.buffer] = is_written[v.buffer] or writes end
  for later = at, math.min(at + NEAR, #steps) do
    local s = steps[later]
    local shares = s.op == "scaled_linear"
      and not s.inputs[3]
      and view.are_same(s.inputs[1], steps[at].inputs[1])
    local made = shares and uses[s.inputs[2].buffer]
    local maker = made and made[1].step
    if
      maker
      and maker.op == "float8_round"
      and not is_taken[maker]
      and not is_written[maker.inputs[1].buffer]
    then
      family[#family + 1], is_taken[maker] = maker, true
    end
    step.each_view(s, note)
  end
  return family
end

---Has these roundings write one below the other.
---@param family Step[]
---@param uses table<Buffer, Use[]>
local function stack(family, uses)
  for i, first in ipairs(family[1].outputs) do
    local all = view.new(first.buffer.device, first.dtype, { 0 }).buffer
    for _, s in ipairs(family) do
      local part = s.outputs[i].buffer
      for _, use in ipairs(uses[part]) do
        use.view.buffer, use.view.offset = all, use.view.offset + all.count
      end
      all.count = all.count + part.count
    end
  end
end

---@param steps Step[]
---@return Step[]
local function gather(steps)
  local uses, is_taken, is_placed, result = step.uses_on_demand(steps), {}, {}, {}
  local families = {}
  for at, s in ipairs(steps) do
    families[at] = s.op == "scaled_linear" and family_at(steps, uses, at, is_taken) or {}
  end
  local function place(s)
    result[#result + 1], is_placed[s] = not is_placed[s] and s or nil, true
  end
  for at, s in ipairs(steps) do
    if families[at][2] then
      stack(families[at], uses)
      for _, rounding in ipairs(families[at]) do
        place(rounding)
      end
    end
    place(s)
  end
  return result
end

---@param steps Step[]
---@return Step[]
return function(steps)
  for _, s in ipairs(steps) do
    if s.op == "scaled_linear" then return gather(share(steps)) end
  end
  return steps
end
