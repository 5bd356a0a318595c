-- Writes out the calls of a model's own functions, so that its graphs hold only operators.
local functions = {}

local MOST_NODES, DEEPEST = 2 ^ 18, 64
local MOST_COPIED = 2 ^ 27 -- names, numbers and bytes that calls repeat

---@param t table
---@return table
local function copy(t)
  local other = {}
  for key, value in pairs(t) do
    other[key] = value
  end
  return other
end

---@generic A, B
---@param list A[]
---@param change fun(entry: A): B? nil leaves the entry out
---@return B[]
local function map(list, change)
  local changed = {}
  for _, entry in ipairs(list) do
    changed[#changed + 1] = change(entry)
  end
  return changed
end

---@param domain string?
---@param name string?
---@param overload string?
---@return string
local function key_of(domain, name, overload)
  return table.concat({ domain or "", name or "", overload or "" }, "\0")
end

---About how much a message holds, leaving out its graphs' nodes.
---@param message table
---@return number
local function weight_of(message)
  local weight = message.pointer and message.count or 8
  for key, value in pairs(message) do
    if type(value) == "string" then weight = weight + #value + 8 end
    if type(value) == "table" and key ~= "node" then weight = weight + weight_of(value) end
  end
  return weight
end

---Where nodes are being written out: in the model's graph, or in one call.
---@class neap.OnnxCall
---@field rename fun(name: string): string
---@field attributes table<string, table> what references to attributes stand for
---@field opset_import table[]
---@field depth integer

---@class neap.OnnxInliner
---@field reader neap.Reader
---@field bodies table<string, table>
---@field count integer of nodes so far
---@field copied number
---@field is_written table<table, boolean> by node
local Inliner = {}
Inliner.__index = Inliner

---@param graph table
---@param call neap.OnnxCall
---@return table
function Inliner:graph(graph, call)
  local function renamed(value)
    value = copy(value)
    value.name = call.rename(value.name or "")
    return value
  end
  local new = copy(graph)
  new.input, new.output = map(graph.input, renamed), map(graph.output, renamed)
  new.initializer, new.node = map(graph.initializer, renamed), {}
  for _, node in ipairs(graph.node) do
    self:node(node, call, new.node)
  end
  return new
end

---@param node table which is a call, with its own names and attributes settled
---@param body table a FunctionProto
---@param depth integer
---@param into table[]
function Inliner:call(node, body, depth, into)
  if depth > DEEPEST then
    self.reader:fail("its functions call each other over %d deep", DEEPEST)
  end
  local names, given, prefix = { [""] = "" }, {}, ("%s#%d/"):format(node.op_type, self.count)
  for i, name in ipairs(body.input) do
    names[name] = node.input[i] or ""
  end
  for _, list in ipairs { body.attribute_proto, node.attribute } do
    for _, attribute in ipairs(list) do
      given[attribute.name or ""] = attribute
    end
  end
  local function rename(name) return names[name] or prefix .. name end
  local call =
    { rename = rename, attributes = given, opset_import = body.opset_import, depth = depth }
  for _, inner in ipairs(body.node) do
    self:node(inner, call, into)
  end
  for i, name in ipairs(body.output) do
    local handing = { op_type = "Identity", input = { name }, output = { "" }, attribute = {} }
    self:node(handing, call, into)
    into[#into].output[1] = node.output[i] or ""
  end
end

---@param node table
---@param call neap.OnnxCall
---@param into table[]
function Inliner:node(node, call, into)
  self.copied = self.copied + (self.is_written[node] and weight_of(node) or 0)
  if self.copied > MOST_COPIED then
    self.reader:fail "its functions' calls would repeat over 128 MiB"
  end
  self.is_written[node], self.count, node = true, self.count + 1, copy(node)
  if self.count > MOST_NODES then self.reader:fail("it has over %d nodes", MOST_NODES) end
  node.input, node.output = map(node.input, call.rename), map(node.output, call.rename)
  node.opset_import = call.opset_import
  node.attribute = map(node.attribute, function(attribute)
    local reference = attribute.ref_attr_name
    local source = reference and call.attributes[reference]
    if reference and not source then return nil end
    if source and source.g then
      self.reader:fail "a graph as a function's attribute is not supported"
    end
    local new = copy(source or attribute)
    new.name = attribute.name
    if new.g then new.g = self:graph(new.g, call) end
    return new
  end)
  local body = self.bodies[key_of(node.domain, node.op_type, node.overload)]
  if body then return self:call(node, body, call.depth + 1, into) end
  into[#into + 1] = node
end

---The model's graph with no calls. Each node also gets the `opset_import` that holds for it.
---@param reader neap.Reader
---@param model table a ModelProto
---@return table
function functions.inline(reader, model)
  local inliner =
    setmetatable({ reader = reader, bodies = {}, count = 0, copied = 0, is_written = {} }, Inliner)
  for _, body in ipairs(model.functions) do
    inliner.bodies[key_of(body.domain, body.name, body.overload)] = body
    if #body.opset_import == 0 then body.opset_import = model.opset_import end
  end
  local top = { rename = tostring, attributes = {}, opset_import = model.opset_import, depth = 0 }
  return inliner:graph(model.graph, top)
end

return functions
