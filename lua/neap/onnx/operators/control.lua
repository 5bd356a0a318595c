-- Branches and loops. Each takes the run, and gives a list of values as onnx/run.lua holds them.
local common = require "neap.onnx.operators.common"
local core = require "neap.core"
local neap = require "neap.ops"

local op, fail = common.op, common.fail

---@param run neap.OnnxRun
---@param values any[]
---@param count integer
local function release(run, values, count)
  for i = 1, count do
    run:release(values[i])
  end
end

---@param count integer
---@return any[][]
local function empty_lists(count)
  local lists = {}
  for i = 1, count do
    lists[i] = {}
  end
  return lists
end

---What one output of a body gave at every turn, as one tensor.
---@param run neap.OnnxRun
---@param values any[] which are released
---@param declared neap.OnnxDeclared for the dtype and shape when there was no turn
---@param axis integer
---@return Tensor
local function stacked(run, values, declared, axis)
  local list, shape = {}, { 0 }
  for i, value in ipairs(values) do
    list[i] = run:tensor(value)
  end
  if #list > 0 then
    local y = neap.stack(list, common.dim(axis, list[1].ndim + 1))
    release(run, values, #values)
    return y
  end
  for d, size in ipairs(declared.shape or {}) do
    shape[d + 1] = type(size) == "number" and size or 0
  end
  table.insert(shape, common.dim(axis, #shape), table.remove(shape, 1))
  return neap.zeros(shape, { dtype = declared.dtype, device = run.device })
end

---@param body neap.OnnxGraph
---@param inputs integer
---@param least integer outputs
---@return string|false
local function misfit(body, inputs, least)
  return (#body.inputs ~= inputs or #body.outputs < least)
    and ("its graph has %d inputs and %d outputs, and needs %d and %d"):format(
      #body.inputs,
      #body.outputs,
      inputs,
      least
    )
end

op(
  "If",
  1,
  "condition:number -> *",
  { then_branch = "graph", else_branch = "graph" },
  function(a, run, condition)
    return run:graph(condition ~= 0 and a.then_branch or a.else_branch, {})
  end,
  {
    manner = "control",
    refuse = function(a)
      return misfit(a.then_branch, 0, a.outputs) or misfit(a.else_branch, 0, a.outputs)
    end,
  }
)

---@param value number|boolean
---@param kind string
---@return table
local function known(value, kind) return { known = core.untraced(core.from_table, value, kind) } end

local function loop(a, run, limit, condition, ...)
  if not (limit or condition) then fail "a loop with no count and no condition would never end" end
  local body, carried = a.body, select("#", ...)
  local scans, state, turn = empty_lists(#body.outputs - carried - 1), {}, 0
  for i, value in pairs { ... } do
    state[i] = run:share(value)
  end
  while turn < (limit or math.huge) and condition ~= 0 do
    local results =
      run:graph(body, { known(turn, "int64"), known(true, "bool"), unpack(state, 1, carried) })
    release(run, state, carried)
    state, turn = { unpack(results, 2, carried + 1) }, turn + 1
    condition = condition and run:number(results[1])
    run:release(results[1])
    for i, list in ipairs(scans) do
      list[turn] = results[carried + 1 + i]
    end
  end
  for i, list in ipairs(scans) do
    state[carried + i] = stacked(run, list, body.declared[carried + 1 + i], 0)
  end
  return state
end

op("Loop", 1, "limit:number? condition:number? state:raw* -> *", { body = "graph" }, loop, {
  manner = "control",
  refuse = function(a, inputs)
    return misfit(a.body, math.max(inputs, 2), math.max(a.outputs + 1, inputs - 1))
  end,
})

---The slices of each scanned input, in the order of the turns.
---@param a table
---@param inputs Tensor[]
---@return Tensor[][]
local function slices_of(a, inputs)
  local slices = {}
  for i, x in ipairs(inputs) do
    local dim = common.dim((a.scan_input_axes or {})[i] or 0, x.ndim)
    slices[i] = ((a.scan_input_directions or {})[i] == 1 and x:flip(dim) or x):unbind(dim)
    if #slices[i] ~= #slices[1] then fail "its scanned inputs differ in length" end
  end
  return slices
end

local function scan(a, run, ...)
  local body, carried = a.body, select("#", ...) - a.num_scan_inputs
  local slices, scans, state =
    slices_of(a, { select(carried + 1, ...) }), empty_lists(#body.outputs - carried), {}
  for i = 1, carried do
    state[i] = run:share((select(i, ...)))
  end
  for turn = 1, #slices[1] do
    for i, list in ipairs(slices) do
      state[carried + i] = list[turn]
    end
    local results = run:graph(body, state)
    release(run, state, #body.inputs)
    state = { unpack(results, 1, carried) }
    for i, list in ipairs(scans) do
      list[(a.scan_output_directions or {})[i] == 1 and #slices[1] + 1 - turn or turn] =
        results[carried + i]
    end
  end
  for i, list in ipairs(scans) do
    state[carried + i] =
      stacked(run, list, body.declared[carried + i], (a.scan_output_axes or {})[i] or 0)
  end
  return state
end

op(
  "Scan",
  9,
  "first rest* -> *",
  {
    body = "graph",
    num_scan_inputs = "number",
    scan_input_axes = "list?",
    scan_input_directions = "list?",
    scan_output_axes = "list?",
    scan_output_directions = "list?",
  },
  scan,
  {
    manner = "control",
    refuse = function(a, inputs)
      if a.num_scan_inputs < 1 or a.num_scan_inputs > inputs then
        return "num_scan_inputs is out of range"
      end
      return misfit(a.body, inputs, math.max(a.outputs, inputs - a.num_scan_inputs))
    end,
  }
)

op(
  "SequenceMap",
  17,
  "list rest* -> *",
  { body = "graph" },
  function(a, run, list, ...)
    local lists = empty_lists(#a.body.outputs)
    for turn = 1, #list do
      local inputs = { list, ... }
      for i, value in ipairs(inputs) do
        if type(value) == "table" and #value ~= #list then fail "its sequences differ in length" end
        inputs[i] = type(value) == "table" and value[turn] or value
      end
      for i, value in ipairs(run:graph(a.body, inputs)) do
        lists[i][turn] = run:tensor(value)
      end
    end
    return lists
  end,
  { manner = "control", refuse = function(a, inputs) return misfit(a.body, inputs, a.outputs) end }
)
