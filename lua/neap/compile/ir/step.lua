-- Steps, and what they read and write. A list of steps means what running them in order does.
local hazards = require "neap.compile.ir.hazards"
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
---@field complex integer? a bit for each input, then each output, that is the real view of a complex one
---@field padding integer? a GEMM's last columns, which nothing reads; see passes/pad.lua
---@field epilogue_end integer? see passes/epilogue.lua
---@field lines string[] of the user's code that it comes from
---@field origin Step? the library op whose formula it is a part of
---@field is_a_check boolean? nothing reads its output, but it may raise an error
---@field has_safe_divisor boolean? an earlier step has looked for zeros in it
---@field body Kernel? of a generated kernel
---@field ops string[]? the names of what a generated kernel does
---@field alone Step? an op's own kernel that does the same
---@field parts Step[]? what it means: these, in turn
---@field culprit string? the op that its errors name
---@field waits View[]? inputs of a generated kernel that it only comes after
---@field section Section? of a template
---@field inside Buffer? which passes between its parts, and has no memory
---@field where string? its lines, as text
---@field hole Hole? of attention
---@field decoding DecodingHole? of a step over a cache
---@field passed Buffer[]? which pass between the parts of such a step, and have no memory
---@field source string? in its device's dialect
---@field entries string[]? its functions, if it is not a generated kernel
---@field handle_at integer? then the attribute for the number of the first
---@field bytes number?
---@field operations number?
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
    lines = {},
  }
end

---A name followed by a GEMM's rows, depth and columns.
---@param s Step
---@param name string
---@return string
function step.gemm_name(s, name)
  local out, a = s.outputs[1], s.inputs[1] --[[@as View]]
  local n, k = out.shape[#out.shape] or 1, a.shape[#a.shape]
  return ("%s %d x %d x %d"):format(name, view.count(out) / math.max(n, 1), k, n)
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

---Whether no step after `from` and before `to` changes what the one at `from` reads.
---@param steps Step[]
---@param from integer
---@param to integer
---@return boolean
function step.can_wait(steps, from, to)
  local is_read, can = {}, true
  for _, input in ipairs(steps[from].inputs) do
    is_read[input and input.buffer] = true
  end
  for between = from + 1, to - 1 do
    step.each_view(
      steps[between],
      function(v, _, writes) can = can and not (writes and is_read[v.buffer]) end
    )
  end
  return can
end

---The uses of each buffer in order, and the buffers in the order of their first uses.
---@param steps Step[]
---@return table<Buffer, Use[]>
---@return Buffer[]
function step.uses(steps)
  local uses, buffers, at = {}, {}, 0
  local function add(v, reads, writes)
    local list, use =
      uses[v.buffer], { step = steps[at], at = at, view = v, reads = reads, writes = writes }
    if list then
      list[#list + 1] = use
    else
      uses[v.buffer], buffers[#buffers + 1] = { use }, v.buffer
    end
  end
  for i, s in ipairs(steps) do
    at = i
    step.each_view(s, add)
  end
  return uses, buffers
end

---The same, but found only if a pass asks for some, which must be before it changes any step.
---@param steps Step[]
---@return table<Buffer, Use[]>
function step.uses_on_demand(steps)
  return setmetatable({}, {
    __index = function(self, buffer)
      return setmetatable(self, { __index = (step.uses(steps)) })[buffer]
    end,
  })
end

---For each step, the places of the earlier ones that it must follow.
---@param steps Step[]
---@return integer[][]
function step.dependencies(steps)
  local history, all = hazards(), {}
  for at, s in ipairs(steps) do
    local list, is_listed = {}, { [at] = true }
    step.each_view(s, function(v, _, writes)
      for _, other in
        ipairs((writes and history.write or history.read)(history, { view = v, at = at }))
      do
        if not is_listed[other.at] then
          list[#list + 1], is_listed[other.at] = other.at, true
        end
      end
    end)
    all[at] = list
  end
  return all
end

step.REDUCES_ANY_STRIDES = { sum = true, mean = true, max = true, min = true }

---Whether a use would still work if its buffer's rows, of `width`, were further apart.
---@param use Use
---@param width integer
---@return boolean
function step.takes_longer_rows(use, width)
  local s, v = use.step, use.view
  if not view.keeps_to_rows(v, width) or view.count(v) == 0 then return false end
  if s.kernel == "matmul" then
    return v == s.inputs[1]
      and #s.inputs[2].shape == 2
      and view.covers(v)
      and (v.shape[#v.shape] == width or #v.shape == 2)
  end
  return s.kernel == "elementwise" and s.compute ~= "int64"
    or s.kernel == "attention_backward" and use.writes and v ~= s.outputs[4]
    or step.REDUCES_ANY_STRIDES[s.op] == true and not use.writes
end

---Moves a use's rows of `width` to `pitch` apart.
---@param use Use
---@param width integer
---@param pitch integer
function step.lengthen_rows(use, width, pitch)
  local s, v = use.step, use.view
  v.offset, v.stride = math.floor(v.offset / width) * pitch + v.offset % width, { unpack(v.stride) }
  for d, stride in ipairs(v.stride) do
    v.stride[d] = stride % width == 0 and stride / width * pitch or stride
  end
  if s.kernel == "reduce" then s.origin = s.origin or s end -- its own kernel may not take these strides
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

---@param ... Step[]
---@return Step[]
function step.joined(...)
  local all = {}
  for _, steps in ipairs { ... } do
    for _, s in ipairs(steps) do
      all[#all + 1] = s
    end
  end
  return all
end

return step
