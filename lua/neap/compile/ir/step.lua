-- Steps, and what they read and write. A list of steps means what running them in order does.
local view = require "neap.compile.ir.view"

local step = {}

---One launch. The fields are those of `Launch` in src/core/backend.h.
---@class Step
---@field op string
---@field kernel string
---@field name string? for a profile, if not the op's
---@field device string
---@field compute string
---@field inputs View[] false for one that is absent or a number
---@field outputs View[]
---@field attrs number[]
---@field numbers number[]
---@field matmul integer?
---@field accumulates boolean?
---@field source string? of a kernel that a pass wrote, with NAME for its name
---@field header string? the one in kernels/cuda that the source needs
---@field is_checked boolean? an earlier step raises the alarm if this one's id is bad
---@field workspace View?
---@field follows integer[]? the places of the earlier steps that it waits for

---@class Use
---@field step Step
---@field at integer the step's place in its list
---@field view View
---@field reads boolean
---@field writes boolean

---An elementwise step.
---@param op string
---@param compute string
---@param out View
---@param ... View|number
---@return Step
function step.elementwise(op, compute, out, ...)
  local inputs, numbers = {}, {}
  for i, operand in ipairs { ... } do
    local is_number = type(operand) == "number"
    inputs[i], numbers[i] =
      not is_number and view.copy(operand --[[@as View]]), is_number and operand or 0
  end
  return {
    op = op,
    kernel = "elementwise",
    device = out.buffer.device,
    compute = compute,
    inputs = inputs,
    outputs = { view.copy(out) },
    attrs = {},
    numbers = numbers,
  }
end

---Whether it copies or casts a tensor.
---@param s Step
---@return boolean
function step.is_copy(s)
  return (s.op == "copy" or s.op == "clone" or s.op == "cast") and s.inputs[1] ~= false
end

---@param s Step
---@param visit fun(v: View, reads: boolean, writes: boolean)
function step.each_view(s, visit)
  for _, v in ipairs(s.inputs) do
    if v then visit(v, true, v.is_written == true) end
  end
  for _, v in ipairs(s.outputs) do
    visit(v, s.accumulates == true, true)
  end
  if s.workspace then visit(s.workspace, false, true) end
end

---The uses of each buffer in order, and the buffers in the order of their first uses.
---@param steps Step[]
---@return table<Buffer, Use[]>
---@return Buffer[]
function step.uses(steps)
  local uses, buffers = {}, {}
  for at, s in ipairs(steps) do
    step.each_view(s, function(v, reads, writes)
      if not uses[v.buffer] then
        uses[v.buffer], buffers[#buffers + 1] = {}, v.buffer
      end
      table.insert(uses[v.buffer], { step = s, at = at, view = v, reads = reads, writes = writes })
    end)
  end
  return uses, buffers
end

---Calls `visit` on the places of every two steps whose order matters.
---@param steps Step[]
---@param visit fun(earlier: integer, later: integer)
function step.each_hazard(steps, visit)
  for _, list in pairs((step.uses(steps))) do
    for i, write in ipairs(list) do
      for j = 1, write.writes and #list or 0 do
        local other = list[j]
        if
          other.at ~= write.at
          and (j > i or not other.writes)
          and view.overlap(write.view, other.view)
        then
          visit(math.min(write.at, other.at), math.max(write.at, other.at))
        end
      end
    end
  end
end

---What a pass keeps for each step, for the steps at these places.
---@param by_place table<integer, any>
---@param places integer[]
---@return any[]
function step.pick(by_place, places)
  local list = {}
  for i, place in ipairs(places) do
    list[i] = by_place[place]
  end
  return list
end

---Has these uses refer to another buffer.
---@param uses Use[]
---@param buffer Buffer
function step.move_uses(uses, buffer)
  for _, use in ipairs(uses) do
    use.view.buffer = buffer
  end
end

---@param steps Step[]
---@param gone table<Step, boolean>
---@return Step[]
function step.without(steps, gone)
  local rest = {}
  for _, s in ipairs(steps) do
    if not gone[s] then rest[#rest + 1] = s end
  end
  return rest
end

return step
