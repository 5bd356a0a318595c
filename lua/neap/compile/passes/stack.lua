-- Makes one GEMM of many shallow ones that add to the same matrix, as a weight's gradient through
-- time does. Each then leaves its operands in two stacks, and the matrix is written once.
local dtype = require "neap.base.dtype"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local FEWEST = 4
local WIDEST = 4 -- times a kept operand, as an LSTM's gates are its state
local MOST_EXCESS = 2 ^ 26 -- bytes

---@param v View a matrix
---@return View
local function transposed(v)
  local turned = view.copy(v)
  turned.shape, turned.stride = { v.shape[2], v.shape[1] }, { v.stride[2], v.stride[1] }
  return turned
end

---A GEMM's operands, each with a row for every term of its sums.
---@param s Step
---@return View[]
local function rows_of(s)
  return { transposed(s.inputs[1]), s.op == "linear" and transposed(s.inputs[2]) or s.inputs[2] }
end

---Whether copying its operands costs less than adding to its result.
---@param use Use
---@return boolean
local function is_shallow(use)
  local s, out = use.step, use.view
  if s.kernel ~= "matmul" or out ~= s.outputs[1] or s.inputs[3] or view.count(out) == 0 then
    return false
  end
  local a, b = s.inputs[1], s.inputs[2]
  return #a.shape == 2
    and #b.shape == 2
    and (view.count(a) + view.count(b)) * dtype.size[a.dtype]
      <= view.count(out) * dtype.size[out.dtype]
end

---Whether a GEMM can join those from `first` on. One of its operands must be in memory from then
---on anyway, so that the stacks grow no faster than what backward keeps.
---@param uses table<Buffer, Use[]>
---@param first Use
---@param use Use
---@return boolean
local function continues(uses, first, use)
  local s, leader = use.step, first.step
  return s.accumulates == true
    and view.are_same(use.view, first.view)
    and s.attrs[1] == leader.attrs[1]
    and s.inputs[1].dtype == leader.inputs[1].dtype
    and math.min(uses[s.inputs[1].buffer][1].at, uses[s.inputs[2].buffer][1].at) <= first.at
end

---The bytes by which a GEMM would grow the stacks out of proportion to what backward keeps, as the
---gradient of a piece of the logits would.
---@param uses table<Buffer, Use[]>
---@param first Use
---@param use Use
---@return number
local function excess(uses, first, use)
  local a, b = use.step.inputs[1], use.step.inputs[2]
  if view.count(a) < view.count(b) then
    a, b = b, a
  end
  if use == first or uses[a.buffer][1].at <= first.at then return 0 end
  return math.max(view.count(a) - WIDEST * view.count(b), 0) * dtype.size[a.dtype]
end

---@param chain Use[]
---@param replaced table<Step, Step[]>
local function merge(chain, replaced)
  local first, depth, stacks = chain[1].step, 0, {}
  for _, use in ipairs(chain) do
    depth = depth + use.step.inputs[1].shape[2]
  end
  for i, rows in ipairs(rows_of(first)) do
    stacks[i] = view.new(first.device, rows.dtype, { depth, rows.shape[2] })
  end
  local done = 0
  for _, use in ipairs(chain) do
    local copies, count = {}, use.step.inputs[1].shape[2]
    for i, rows in ipairs(rows_of(use.step)) do
      copies[i] =
        step.elementwise("copy", first.compute, view.narrow(stacks[i], 1, done, count), rows)
      copies[i].lines = use.step.lines
    end
    replaced[use.step], done = copies, done + count
  end
  first.op, first.inputs[1], first.inputs[2] = "matmul", transposed(stacks[1]), stacks[2]
  table.insert(replaced[chain[#chain].step], first)
end

---@param steps Step[] after `defer.accumulate`
---@return Step[]
return function(steps)
  local uses, is_seen, replaced = step.uses_on_demand(steps), {}, {}
  for _, s in ipairs(steps) do
    local buffer = s.accumulates and s.outputs[1].buffer
    local list, at = buffer and not is_seen[buffer] and uses[buffer] or {}, 1
    if buffer then is_seen[buffer] = true end
    while list[at] do
      local chain, bytes = {}, 0
      for i = at, #list do
        local use = list[i]
        if not is_shallow(use) or chain[1] and not continues(uses, chain[1], use) then break end
        bytes = bytes + excess(uses, chain[1] or use, use)
        if bytes > MOST_EXCESS then break end
        chain[#chain + 1] = use
      end
      if #chain >= FEWEST then merge(chain, replaced) end
      at = at + math.max(#chain, 1)
    end
  end
  local result = {}
  for _, s in ipairs(steps) do
    for _, each in ipairs(replaced[s] or { s }) do
      result[#result + 1] = each
    end
  end
  return result
end
