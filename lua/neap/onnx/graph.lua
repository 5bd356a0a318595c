-- Turns a model's graph into a program: checked nodes, whose values are numbered slots.
local attributes = require "neap.onnx.attributes"
local check = require "neap.base.check"
local core = require "neap.core"
local declared = require "neap.onnx.declared"
local in_order = require "neap.onnx.order"
local operators = require "neap.onnx.operators"
local tensors = require "neap.onnx.tensors"

local graph = {}

local MOST_VALUES = 4096 -- that a node takes or gives, as they cross Lua's stack

---@class neap.OnnxNode
---@field title string for messages
---@field operator neap.OnnxOperator
---@field attributes table<string, any> with `opset`, and the number of `outputs`
---@field inputs (integer|false)[]
---@field outputs (integer|false)[]
---@field uses integer[] its inputs, and the outer values that its graphs use
---@field frees integer[] the values that no later node needs

---@class neap.OnnxGraph
---@field inputs integer[]
---@field outputs integer[]
---@field nodes neap.OnnxNode[]
---@field captures integer[] the outer values that it uses
---@field leftovers integer[] what it still holds at its end
---@field declared neap.OnnxDeclared[] its outputs

---@class neap.OnnxStored a tensor of the file
---@field slot integer
---@field name string
---@field tensor Tensor
---@field is_initializer boolean?

---@class neap.OnnxScope
---@field slots table<string, integer>
---@field outer neap.OnnxScope?

---@class neap.OnnxBuilder
---@field reader neap.Reader
---@field count integer of slots
---@field stored neap.OnnxStored[]
---@field nodes neap.OnnxNode[] of all the graphs, each after those that it needs
local Builder = {}
Builder.__index = Builder

---@param domain string?
---@return boolean
local function is_standard(domain) return not domain or domain == "" or domain == "ai.onnx" end

---@param node table
---@return integer opset 0 if it has none
local function opset_of(node)
  for _, entry in ipairs(node.opset_import) do
    if is_standard(entry.domain) then return entry.version or 0 end
  end
  return 0
end

---@param reader neap.Reader
---@param proto table
---@param missing table<string, boolean>
local function find_missing(reader, proto, missing)
  for _, node in ipairs(proto.node) do
    local name, opset = node.op_type or "", opset_of(node)
    if not is_standard(node.domain) then
      missing[node.domain .. "." .. name] = true
    elseif opset < 1 then
      reader:fail "it names no opset, so it may be cut short"
    elseif opset > operators.LATEST then
      reader:fail("opset %.0f is not supported; the latest is %d", opset, operators.LATEST)
    elseif not operators.find(name, opset) then
      local is_old = operators.find(name, operators.LATEST)
      missing[is_old and ("%s (of opset %d)"):format(name, opset) or name] = true
    end
    for _, attribute in ipairs(node.attribute) do
      if attribute.g then find_missing(reader, attribute.g, missing) end
    end
  end
end

---@param reader neap.Reader
---@param proto table
local function refuse_missing(reader, proto)
  local missing = {}
  find_missing(reader, proto, missing)
  if not next(missing) then return end
  local _, start = pcall(reader.fail, reader, "these operators are not supported: ")
  error(start .. check.key_list(missing), 0) -- the core would cut a long list short
end

---@param scope neap.OnnxScope?
---@param name string
---@return integer?
local function lookup(scope, name) return scope and (scope.slots[name] or lookup(scope.outer, name)) end

---@param scope neap.OnnxScope
---@param name string
---@return integer slot
function Builder:define(scope, name)
  if scope.slots[name] then self.reader:fail("the value '%s' is made twice", name) end
  self.count = self.count + 1
  scope.slots[name] = self.count
  return self.count
end

---@param scope neap.OnnxScope
---@param name string
---@return integer slot
function Builder:use(scope, name)
  return lookup(scope, name) or self.reader:fail("nothing before it makes the value '%s'", name)
end

---@param scope neap.OnnxScope
---@param name string
---@param tensor Tensor
---@param is_initializer boolean?
function Builder:store(scope, name, tensor, is_initializer)
  local entry = { name = name, tensor = tensor, is_initializer = is_initializer }
  entry.slot = self:define(scope, name)
  table.insert(self.stored, entry)
end

---@param node neap.OnnxNode
---@param proto table
---@param scope neap.OnnxScope
function Builder:connect(node, proto, scope)
  local row, opset = node.operator, node.attributes.opset
  if math.max(#proto.input, #proto.output) > MOST_VALUES then
    self.reader:fail("it has over %d inputs or outputs", MOST_VALUES)
  end
  for i = 1, math.max(#proto.input, #row.inputs) do
    local name, rule = proto.input[i] or "", row.inputs[i] or row.rest
    local is_input = rule and opset >= rule.since
    if name ~= "" and not is_input then self.reader:fail("input %d is one too many", i) end
    if name == "" and is_input and rule.is_required then
      self.reader:fail("it lacks its input %s", rule.name)
    end
    node.inputs[i] = name ~= "" and self:use(scope, name)
    node.uses[#node.uses + 1] = node.inputs[i] or nil
  end
  for i, name in ipairs(proto.output) do
    node.outputs[i] = name ~= "" and self:define(scope, name)
    if name ~= "" and i > row.outputs then self.reader:fail("output %d is not supported", i) end
    if name ~= "" or row.outputs == math.huge then node.attributes.outputs = i end
  end
end

---@param proto table
---@param scope neap.OnnxScope
---@return neap.OnnxNode? unless it is a constant
function Builder:node(proto, scope)
  local reader, opset = self.reader, opset_of(proto)
  local name = proto.name ~= "" and proto.name or proto.output[1] or ""
  local title = ("%s '%s'"):format(proto.op_type, name)
  local row = assert(operators.find(proto.op_type, opset))
  reader.part = title
  local values = attributes.read(reader, proto, row, opset)
  if proto.op_type == "Constant" then
    local key, tensor = next(values)
    if not key or next(values, key) or #proto.output ~= 1 then reader:fail "it needs one value" end
    return self:store(scope, proto.output[1], tensor)
  end
  local node =
    { title = title, operator = row, attributes = values, inputs = {}, outputs = {}, uses = {} }
  for _, key in ipairs(check.sorted_keys(values)) do
    if row.attributes[key].kind == "graph" then
      values[key] = self:graph(values[key], scope)
      table.move(values[key].captures, 1, #values[key].captures, #node.uses + 1, node.uses)
    elseif check.is_tensor(values[key]) then
      core.pin(values[key])
    end
  end
  reader.part, values.opset, values.outputs = title, opset, 0
  self:connect(node, proto, scope)
  local problem = row.refuse and row.refuse(values, #proto.input)
  if problem then reader:fail("%s", problem) end
  table.insert(self.nodes, node)
  return node
end

---Finds what each node is the last to use, and what the graph takes from outside.
---@param built neap.OnnxGraph
---@param first integer its own slots start here
local function plan_lifetimes(built, first)
  local is_made, is_needed = {}, {}
  for _, slot in ipairs(built.inputs) do
    is_made[slot] = true
  end
  for _, node in ipairs(built.nodes) do
    for _, slot in ipairs(node.outputs) do
      if slot then is_made[slot] = true end
    end
  end
  local function note(slots, last)
    for _, slot in ipairs(slots) do
      if slot and not is_needed[slot] then
        is_needed[slot] = true
        if is_made[slot] then table.insert(last, slot) end
        if slot < first then table.insert(built.captures, slot) end
      end
    end
  end
  note(built.outputs, built.leftovers)
  for i = #built.nodes, 1, -1 do
    local node = built.nodes[i]
    node.frees = {}
    note(node.outputs, node.frees)
    note(node.uses, node.frees)
  end
  note(built.inputs, built.leftovers)
end

---@param proto table
---@param outer neap.OnnxScope?
---@return neap.OnnxGraph
function Builder:graph(proto, outer)
  local reader, scope, first = self.reader, { slots = {}, outer = outer }, self.count + 1
  local built = { inputs = {}, outputs = {}, nodes = {}, captures = {}, leftovers = {} }
  if proto.sparse_initializer[1] then reader:fail "sparse_initializer is not supported" end
  for _, tensor in ipairs(proto.initializer) do
    reader.part = ("the initializer '%s'"):format(tensor.name)
    self:store(scope, tensor.name, tensors.read(reader, tensor), true)
  end
  reader.part = "a graph's inputs"
  for _, value in ipairs(graph.inputs_of(proto)) do
    table.insert(built.inputs, self:define(scope, value.name))
  end
  for _, node in ipairs(in_order(proto.node)) do
    built.nodes[#built.nodes + 1] = self:node(node, scope)
  end
  reader.part = "a graph's outputs"
  for i, value in ipairs(proto.output) do
    built.outputs[i] = self:use(scope, value.name)
  end
  built.declared, reader.part = declared.read(reader, proto.output, "output"), nil
  plan_lifetimes(built, first)
  return built
end

---The inputs that a caller gives. Older files list the initializers among them.
---@param proto table
---@return table[]
function graph.inputs_of(proto)
  local is_stored, inputs = {}, {}
  for _, tensor in ipairs(proto.initializer) do
    is_stored[tensor.name] = true
  end
  for _, value in ipairs(proto.input) do
    if not is_stored[value.name] then inputs[#inputs + 1] = value end
  end
  return inputs
end

---@param reader neap.Reader
---@param proto table a GraphProto with no calls
---@return neap.OnnxGraph
---@return neap.OnnxBuilder
function graph.build(reader, proto)
  refuse_missing(reader, proto)
  local builder = setmetatable({ reader = reader, count = 0, stored = {}, nodes = {} }, Builder)
  return builder:graph(proto), builder
end

return graph
