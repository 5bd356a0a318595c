-- Runs a program's nodes.
--
-- A value is a tensor, a list of them, nil for an empty optional, or `{ known = value }` for one that
-- depends only on constants and shapes. Known values are found on the CPU outside any trace, so
-- reading them is no part of a recording. Each slot has a handle of its own, freed at its last use.
local check = require "neap.base.check"
local core = require "neap.core"
local utf8 = require "neap.base.utf8"

local mark, keep, is_tensor = core.mark, core.keep, check.is_tensor

---@class neap.OnnxRun
---@field values table<integer, any> by slot
---@field device string
---@field node neap.OnnxNode? the one that is running
local Run = {}
Run.__index = Run

---@param value any
---@return boolean
local function is_known(value) return type(value) == "table" and value.known ~= nil end

---@param value any
---@return any the tensor or the list, wherever it is
local function held(value) return is_known(value) and value.known or value end

---@param value Tensor|Tensor[]
---@param change fun(x: Tensor, ...): Tensor
---@param ... any
---@return any
local function each(value, change, ...)
  if is_tensor(value) then return change(value, ...) end
  local list = {}
  for i, x in ipairs(value) do
    list[i] = change(x, ...)
  end
  return list
end

---@param x Tensor
---@return number[] with a mask's as 0 and 1
local function numbers_of(x)
  if x.dtype == "bool" then x = x:to "uint8" end
  return x:reshape(x:numel()):totable()
end

---@param value any
---@return number[] which must not be changed
local function list_of(value)
  if not is_known(value) then return numbers_of(value) end
  return value.list or core.untraced(numbers_of, value.known)
end

---@param x Tensor
---@param device string
---@return Tensor
local function moved(x, device) return x:to(device) end

---A tensor or a list of them on the run's device.
---@param value any
---@return any
function Run:tensor(value)
  if not is_known(value) then return value end
  return self.device == "cpu" and value.known
    or core.untraced(each, value.known, moved, self.device)
end

---@param value any which has one element
---@return number
function Run.number(_, value)
  local list = list_of(value)
  if #list ~= 1 then check.fail("onnx", "it needs one number, and got %d", #list) end
  return list[1]
end

---The same value, under a handle that the caller is to release.
---@param value any
---@return any
function Run.share(_, value) return is_tensor(value) and core.share(value) or value end

---@param value any
function Run.release(_, value)
  if is_tensor(value) then core.free(value) end
end

---@param run neap.OnnxRun
---@param value any
---@param is_on_host boolean?
---@return any
local function as_tensor(run, value, is_on_host)
  return is_on_host and value.known or run:tensor(value)
end

---What an operator gets for each kind of input; see operators/row.lua.
---@type table<string, fun(run: neap.OnnxRun, value: any, is_on_host: boolean?): any>
local KINDS = {
  tensor = as_tensor,
  frozen = as_tensor,
  read = as_tensor,
  number = Run.number,
  list = function(_, value) return list_of(value) end,
  numbers = function(_, value) return held(value).ndim == 0 and list_of(value)[1] or list_of(value) end,
  shape = function(_, value) return held(value).shape end,
  dtype = function(_, value) return held(value).dtype end,
  length = function(_, value) return is_tensor(held(value)) and 1 or #held(value) end,
  value = function(run, value, is_on_host)
    local x = is_known(value) and value.known ---@type any
    local number = is_tensor(x) and x.ndim == 0 and x.dtype ~= "bool" and list_of(value)[1]
    -- A double holds no larger integer exactly, and a whole number has no -0.
    local is_exact = number and math.abs(number) < 2 ^ 53 and 1 / number ~= -math.huge
    return is_exact and number or as_tensor(run, value, is_on_host)
  end,
  raw = function(_, value) return value end,
}

---@param run neap.OnnxRun
---@param node neap.OnnxNode
---@param is_on_host boolean?
---@return any ...
local function arguments_of(run, node, is_on_host)
  local row, arguments = node.operator, {}
  for i, slot in ipairs(node.inputs) do
    local rule, value = row.inputs[i] or row.rest, run.values[slot]
    if value ~= nil then
      arguments[i] = KINDS[rule.kind](run, value, is_on_host)
    elseif rule and node.attributes.opset < rule.since then
      arguments[i] = node.attributes[rule.name]
    end
  end
  return unpack(arguments, 1, #node.inputs)
end

---@param run neap.OnnxRun
---@param node neap.OnnxNode
---@param is_on_host boolean?
---@return any[]
local function apply(run, node, is_on_host)
  local start, row = mark(), node.operator
  local results
  if row.manner == "random" then
    results = { row.run(node.attributes, run.device, arguments_of(run, node)) }
  else
    results = { row.run(node.attributes, arguments_of(run, node, is_on_host)) }
  end
  local wanted, is_placed = {}, is_on_host or run.device == "cpu"
  for i, slot in ipairs(node.outputs) do
    local result = slot and results[i] or nil ---@type any
    -- One that is made from numbers alone starts on the CPU.
    wanted[i] = is_tensor(result) and core.share(is_placed and result or result:to(run.device))
      or result
  end
  return keep(start, wanted)
end

---@param run neap.OnnxRun
---@param node neap.OnnxNode
---@return boolean
local function can_be_known(run, node)
  local row = node.operator
  if row.manner then return false end
  for i, slot in ipairs(node.inputs) do
    local value = run.values[slot]
    if value ~= nil and not is_known(value) and not (row.inputs[i] or row.rest).is_unread then
      return false
    end
  end
  return true
end

---@param run neap.OnnxRun
---@param node neap.OnnxNode
---@return any[]
local function results_of(run, node)
  if node.operator.manner == "control" then
    return node.operator.run(node.attributes, run, arguments_of(run, node))
  elseif not can_be_known(run, node) then
    return apply(run, node)
  end
  local known = {}
  for i, result in pairs(core.untraced(apply, run, node, true)) do
    known[i] = { known = result }
  end
  return known
end

---@param slots integer[]
function Run:drop(slots)
  for _, slot in ipairs(slots) do
    self:release(self.values[slot])
    self.values[slot] = nil
  end
end

---@param graph neap.OnnxGraph
---@param inputs any[] which stay the caller's
---@return any[] outputs for the caller to release
function Run:graph(graph, inputs)
  local values, outer = self.values, self.node
  for i, slot in ipairs(graph.inputs) do
    values[slot] = self:share(inputs[i])
  end
  for _, node in ipairs(graph.nodes) do
    self.node = node
    local results = results_of(self, node)
    for i, slot in ipairs(node.outputs) do
      if slot then values[slot] = results[i] end
    end
    self:drop(node.frees)
  end
  local outputs = {}
  for i, slot in ipairs(graph.outputs) do
    outputs[i] = self:share(values[slot])
  end
  self:drop(graph.leftovers)
  self.node = outer
  return outputs
end

---@class neap.OnnxProgram
---@field path string
---@field graph neap.OnnxGraph
---@field inputs neap.OnnxDeclared[]
---@field constants table<integer, table> known values by slot
---@field weights { name: string, slot: integer, dtype: string }[]
---@field device string for a model with no weights and no inputs

---@param run neap.OnnxRun
---@param program neap.OnnxProgram
---@param given table<string, any>
---@return table<string, any>
local function outputs_of(run, program, given)
  local inputs, outputs = {}, {}
  for i, entry in ipairs(program.inputs) do
    inputs[i] = given[entry.name]
  end
  local results = run:graph(program.graph, inputs)
  for i, entry in ipairs(program.graph.declared) do
    -- A constant is copied, as the caller may write to it.
    local value = results[i]
    outputs[entry.name] = is_known(value) and each(run:tensor(value), core.ops.clone) or value
  end
  return outputs
end

---@param program neap.OnnxProgram
---@param weights table<string, Tensor>
---@param given table<string, any> checked inputs
---@param device string
---@return table<string, any>
return function(program, weights, given, device)
  local run = setmetatable({ values = {}, device = device }, Run)
  setmetatable(run.values, { __index = program.constants })
  for _, entry in ipairs(program.weights) do
    run.values[entry.slot] = weights[entry.name]
  end
  local ok, outputs = pcall(outputs_of, run, program, given)
  if ok then return outputs end
  local cause = tostring(outputs):gsub("^[^\n]-:%d+: ", ""):gsub("^onnx: ", "")
  -- neap's ops speak of ids from 1, and the caller gave ONNX's.
  cause = cause:gsub("^[%w_]+: index %S+ is outside 1%.%..*", "an index is out of range")
  return check.fail(
    "onnx",
    "%s: %s: %s",
    program.path,
    run.node and utf8.printable(run.node.title),
    cause
  )
end
