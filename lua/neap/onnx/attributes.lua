-- Holds a node's attributes to its operator's row.
local neap = require "neap.ops"
local protobuf = require "neap.onnx.protobuf"
local tensors = require "neap.onnx.tensors"

local attributes = {}

local FLOAT, INT, STRING, TENSOR, GRAPH, FLOATS, INTS, STRINGS, TYPE = 1, 2, 3, 4, 5, 6, 7, 8, 13

---For each kind that a row may name, the types that it takes and how to read each.
---@type table<string, table<integer, fun(proto: table, reader: neap.Reader): any>>
local KINDS = {
  number = { [FLOAT] = function(p) return p.f or 0 end, [INT] = function(p) return p.i or 0 end },
  string = { [STRING] = function(p) return p.s or "" end },
  strings = { [STRINGS] = function(p) return p.strings end },
  list = {
    [FLOATS] = function(p) return protobuf.numbers(p.floats) end,
    [INTS] = function(p) return protobuf.numbers(p.ints) end,
    [INT] = function(p) return { p.i or 0 } end,
  },
  -- 0 stands for none.
  dtype = { [INT] = function(p, reader) return (p.i or 0) ~= 0 and tensors.dtype(reader, p.i) end },
  type = { [TYPE] = function() return true end }, -- no result depends on which
  graph = { [GRAPH] = function(p) return p.g end },
  tensor = {
    [TENSOR] = function(p, reader) return p.t and tensors.read(reader, p.t) end,
    [FLOAT] = function(p) return neap.tensor(p.f or 0) end,
    [INT] = function(p, reader)
      if math.abs(p.i or 0) >= 2 ^ 53 then reader:fail "a value_int past 2^53 is not supported" end
      return neap.tensor(p.i or 0, { dtype = "int64" })
    end,
    [FLOATS] = function(p) return tensors.from_span(p.floats, "float32", { p.floats.count }) end,
    [INTS] = function(p) return tensors.from_span(p.ints, "int64", { p.ints.count }) end,
  },
}

---@param reader neap.Reader
---@param proto table an AttributeProto
---@param rule neap.OnnxAttribute
---@return any
local function value_of(reader, proto, rule)
  local read = KINDS[rule.kind][proto.type]
  local value = read and read(proto, reader)
  if value == nil then reader:fail("its attribute %s is not a %s", proto.name, rule.kind) end
  if rule.choices and not rule.choices[value] then
    reader:fail("%s = %s is not supported", proto.name, value)
  end
  return value
end

---The attributes by name, with defaults. A graph is left as its message.
---@param reader neap.Reader
---@param node table a NodeProto
---@param row neap.OnnxOperator
---@param opset integer
---@return table<string, any>
function attributes.read(reader, node, row, opset)
  local values = {}
  for _, proto in ipairs(node.attribute) do
    local rule = row.attributes[proto.name]
    if not rule or opset >= (rule.before or math.huge) then
      reader:fail("the attribute %s is not supported", proto.name or "with no name")
    end
    values[proto.name] = value_of(reader, proto, rule --[[@as neap.OnnxAttribute]])
  end
  for name, rule in pairs(row.attributes) do
    if not values[name] and rule.is_required and opset < (rule.before or math.huge) then
      reader:fail("it lacks the attribute %s", name)
    end
    values[name] = values[name] or rule.default
  end
  return values
end

return attributes
