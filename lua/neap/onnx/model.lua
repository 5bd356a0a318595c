-- The module that `onnx.load` gives.
local check = require "neap.base.check"
local core = require "neap.core"
local declared = require "neap.onnx.declared"
local file = require "neap.io.file"
local functions = require "neap.onnx.functions"
local graph = require "neap.onnx.graph"
local module = require "neap.nn.module"
local protobuf = require "neap.onnx.protobuf"
local roles_of = require "neap.onnx.roles"
local run = require "neap.onnx.run"
local schema = require "neap.onnx.schema"
local utf8 = require "neap.base.utf8"

local M = {}

---Programs are kept outside their modules, so that no search for tensors walks their nodes.
---@type table<Module, neap.OnnxProgram>
local programs = setmetatable({}, { __mode = "k" })

---A program never changes. With a metatable, `compile` depends on which it is, and not on its parts.
local PROGRAM = {}

---@param program neap.OnnxProgram
---@param weights table<string, Tensor>
---@param given table<string, any>
---@return string
local function device_of(program, weights, given)
  if program.weights[1] then return weights[program.weights[1].name].device end
  for _, entry in ipairs(program.inputs) do
    local value = given[entry.name]
    local x = type(value) == "table" and value[1] or value
    if check.is_tensor(x) then return x.device end
  end
  return program.device
end

---@param program neap.OnnxProgram
---@param weights table<string, Tensor>
---@return string? problem
local function weights_problem(program, weights)
  for _, entry in ipairs(program.weights) do
    local x = weights[entry.name]
    if not check.is_tensor(x) or x.dtype ~= entry.dtype then
      local format = "the weight '%s' is %s; the graph needs %s (autocast gives half precision)"
      return format:format(
        entry.name,
        check.is_tensor(x) and x.dtype or check.describe(x),
        entry.dtype
      )
    end
  end
end

local Model = module.builtin("ONNX", function(self, given, surplus)
  local program, weights = programs[self], self.weights
  if type(given) ~= "table" or surplus ~= nil then
    local first = program.inputs[1]
    local format = "%s: it takes one table of inputs by name, as in model { %s = x }"
    check.fail("onnx", format, program.path, first and utf8.printable(first.name) or "name")
  end
  local problem = weights_problem(program, weights)
  local device = problem and program.device or device_of(program, weights, given)
  problem = problem or declared.problem(program.inputs, given, device)
  if problem then check.fail("onnx", "%s: %s", program.path, utf8.printable(problem)) end
  return run(program, weights, given, device)
end)

---@param nodes neap.OnnxNode[]
---@return table<integer, boolean> slots that are only ever the right side of a product
local function right_sides(nodes)
  local found = {}
  for _, node in ipairs(nodes) do
    for i, slot in ipairs(node.inputs) do
      if slot then
        found[slot] = found[slot] ~= false and i == 2 and node.operator.name == "MatMul"
      end
    end
  end
  return found
end

---Gives the file's tensors to the module, or to the program as constants.
---@param program neap.OnnxProgram
---@param builder neap.OnnxBuilder
---@return table<string, Tensor> weights
local function place(program, builder)
  local weights, is_right = {}, right_sides(builder.nodes)
  for i, role in ipairs(roles_of(builder.stored, builder.nodes)) do
    local entry = builder.stored[i]
    local x, name = entry.tensor, entry.name
    if role == "constant" then
      local list = x.dtype ~= "bool" and x:numel() <= 8 and x:reshape(x:numel()):totable() or nil
      program.constants[entry.slot] = { known = core.pin(x), list = list }
    else
      while weights[name] do -- two branches may each have their own
        name = ("%s#%d"):format(name, i)
      end
      if is_right[entry.slot] and x.ndim == 2 then -- a GEMM of few rows is faster by columns
        x = core.keep(core.mark(), core.ops.empty(x.dtype, "cpu", x:size(2), #x):t():copy_(x))
        core.free(entry.tensor)
      end
      x = x:to(program.device)
      weights[name] = role == "parameter" and module.parameter(x) or core.pin(x)
      table.insert(program.weights, { name = name, slot = entry.slot, dtype = x.dtype })
    end
  end
  return weights
end

---@param reader neap.Reader
---@param proto table a ModelProto
---@param device string
---@return Module
local function build(reader, proto, device)
  if not proto.graph or #proto.opset_import == 0 then
    reader:fail(
      "it has no %s: it is cut short, or no ONNX model",
      proto.graph and "opset" or "graph"
    )
  end
  local top = functions.inline(reader, proto)
  local built, builder = graph.build(reader, top)
  local inputs = declared.read(reader, graph.inputs_of(top), "input")
  local program = setmetatable({
    path = reader.path,
    graph = built,
    inputs = inputs,
    constants = {},
    weights = {},
    device = device,
  }, PROGRAM)
  local model = Model()
  -- The user gets lists of their own, as the program depends on the order of its.
  model.inputs = declared.read(reader, graph.inputs_of(top), "input")
  model.outputs, model.metadata = declared.read(reader, top.output, "output"), {}
  for _, pair in ipairs(proto.metadata_props) do
    model.metadata[pair.key or ""] = pair.value
  end
  model.weights, programs[model] = place(program, builder), program
  return model
end

---@param path string
---@param options { device: string }
---@return Module
function M.load(path, options)
  local device = core.describe(options.device)
  return file.read("onnx.load", path, function(reader)
    return protobuf.read(
      reader,
      schema,
      "Model",
      function(proto) return build(reader, proto, device) end
    )
  end)
end

return M
