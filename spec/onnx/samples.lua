-- Small models that the specs and the fuzzer share. Each is a graph for `write.model`.
local neap = require "neap"
local write = require "spec.onnx.write"

local node, tensor, value = write.node, write.tensor, write.value

local function ints(data) return neap.tensor(data, { dtype = "int64" }) end

local samples = { ints = ints }

-- Embeds ids, adds their positions, and averages over them, with shapes found as exporters do.
function samples.encoder()
  return {
    inputs = { value("ids", "int64", { "batch", "length" }) },
    outputs = { value("y", "float32", { "batch", 2 }) },
    stored = {
      tensor("words", neap.randn(10, 4)),
      tensor("head.weight", neap.randn(2, 4)),
      tensor("head.bias", neap.randn(2)),
      tensor("step", neap.tensor(0.1)),
      tensor("zero", ints(0)),
      tensor("one", ints(1)),
      tensor("axes", ints { 1 }),
    },
    nodes = {
      node "shape = Shape ids",
      node "length = Gather shape one",
      node "at = Range zero length one",
      node("places = Cast at", { to = 1 }),
      node "steps = Mul places step",
      node "column = Unsqueeze steps axes",
      node "rows = Gather words ids",
      node "sum = Add rows column",
      node "mean = ReduceMean sum axes",
      node("batch = Shape ids", { ["end"] = 1 }),
      node("rest = Constant", { value = ints { -1 } }),
      node("flat = Concat batch rest", { axis = 0 }),
      node "pooled = Reshape mean flat",
      node("y = Gemm pooled head.weight head.bias", { transB = 1 }),
    },
  }
end

-- Multiplies x by w once for each of its elements, and negates it if there are over two.
function samples.loop()
  local body = {
    inputs = "turn going a",
    outputs = "going b a",
    nodes = { node "b = Mul a w" },
  }
  local function branch(name) return { outputs = "r", nodes = { node("r = " .. name .. " last") } } end
  return {
    inputs = { value("x", "float32", { "n" }) },
    outputs = "y all",
    stored = { tensor("w", neap.tensor { 2 }), tensor("two", ints(2)) },
    nodes = {
      node "n = Size x",
      node("last all = Loop n _ x", { body = body }),
      node "many = Greater n two",
      node("y = If many", { then_branch = branch "Neg", else_branch = branch "Identity" }),
    },
  }
end

function samples.convolution()
  local function each(name) return tensor(name, neap.rand(2) + 0.5) end
  return {
    inputs = { value("x", "float32", { 1, 1, 5, 5 }) },
    outputs = "y",
    stored = {
      tensor("w", neap.randn(2, 1, 3, 3)),
      tensor("scales", neap.tensor { 1, 1, 2, 2 }),
      each "scale",
      each "bias",
      each "mean",
      each "variance",
    },
    nodes = {
      node("a = Conv x w", { pads = { 1, 0, 1, 2 } }),
      node "shared = Identity variance",
      node "b = BatchNormalization a scale bias mean shared",
      node("c = MaxPool b", { kernel_shape = { 2, 2 }, strides = { 2, 2 }, ceil_mode = 1 }),
      node("y = Resize c _ scales", { mode = "linear" }),
    },
  }
end

function samples.functions()
  local leak = node("t = LeakyRelu a", { alpha = { reference = "slope" } })
  return {
    inputs = { value("x", "float32", { 2 }) },
    outputs = "y",
    functions = { write.procedure("Leak", "a", "b", { leak, node "b = Add t t" }) },
    nodes = { node("t = local:Leak x", { slope = 0.5 }), node "y = local:Leak t" },
  }
end

return samples
