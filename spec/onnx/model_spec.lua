local expect = require "spec.support.expect"
local files = require "spec.support.files"
local gpu = require "spec.support.gpu"
local lfs = require "lfs"
local neap = require "neap"
local samples = require "spec.onnx.samples"
local write = require "spec.onnx.write"

local node, value, field, ints = write.node, write.value, write.field, samples.ints

local folder

local function save(graph, path)
  return files.write(
    path or folder .. "model.onnx",
    type(graph) == "string" and graph or write.model(graph)
  )
end

local function load(graph) return neap.onnx.load(save(graph)) end

local function refuses(graph, ...)
  expect.error(function() load(graph) end, "onnx.load", "model.onnx", ...)
end

local function single(text, attributes, opset)
  return { inputs = "x", outputs = "y", nodes = { node(text, attributes) }, opset = opset }
end

local function names_of(entries)
  local names = {}
  for i, entry in ipairs(entries) do
    names[i] = entry[1]
  end
  return table.concat(names, " ")
end

describe("onnx", function()
  before_each(function()
    folder = files.make_folder()
    neap.seed(1)
  end)
  after_each(function() files.remove_folder(folder) end)

  describe("a model", function()
    local function encode(w, ids)
      local steps = neap.arange(0, ids:size(2) - 1):unsqueeze(2) * 0.1
      return (w.words[ids + 1] + steps):mean(2):linear(w["head.weight"], w["head.bias"])
    end

    it("runs at any shape, eager and compiled", function()
      local model = load(samples.encoder())
      local compiled = neap.compile(function(ids) return model({ ids = ids }).y end)
      for _, shape in ipairs { { 1, 3 }, { 4, 7 }, { 1, 3 }, { 4, 7 } } do
        local ids = neap.randint(0, 9, shape)
        expect.close(encode(model.weights, ids), model({ ids = ids }).y)
        expect.close(encode(model.weights, ids), compiled(ids))
        collectgarbage()
      end
      local function run(ids) return model { ids = ids } end
      assert.is_true(#neap.explain(run, { neap.randint(0, 9, { 2, 5 }) }) <= 5)
    end)

    it("has its weights as parameters, and the rest as buffers or constants", function()
      local names = names_of(load(samples.encoder()):named_parameters())
      assert.equal("weights.head.bias weights.head.weight weights.words", names)
      local model = load(samples.convolution())
      assert.equal("weights.bias weights.scale weights.w", names_of(model:named_parameters()))
      assert.is_not_nil(model:state_dict()["weights.variance"])
      assert.is_nil(model.weights.scales)
    end)

    it("gives the gradients of the same ops", function()
      local model, ids = load(samples.encoder()), neap.randint(0, 9, { 3, 4 })
      local wanted = neap.gradients(encode(model.weights, ids):sin():sum(), model:parameters())
      model({ ids = ids }).y:sin():sum():backward()
      for i, parameter in ipairs(model:parameters()) do
        expect.close(wanted[i], parameter.grad)
      end
    end)

    it("trains in a compiled step", function()
      local model, ids = load(samples.encoder()), ints { { 0, 1 }, { 2, 3 } }
      local opt = neap.optim.Adam(model:parameters(), { lr = 0.1 })
      local step = neap.compile(function()
        local loss = neap.cross_entropy(model({ ids = ids }).y, { 1, 2 })
        opt:zero_grad()
        loss:backward()
        opt:step()
        return loss
      end)
      local first = step():item()
      for _ = 1, 30 do
        step()
      end
      assert.is_true(step():item() < first / 20)
    end)

    it("uses the weights that it has now, and outlasts a scope", function()
      local model = neap.scope(load, samples.encoder())
      local compiled, inputs = neap.compile(model), { ids = ints { { 1, 2 } } }
      compiled(inputs)
      model.weights.words = neap.nn.parameter(neap.randn(10, 4))
      expect.close(encode(model.weights, inputs.ids), compiled(inputs).y)
      expect.close(
        encode(model.weights, inputs.ids),
        neap.autocast("bfloat16", model, inputs).y:to "float32",
        0.05
      )
      expect.error(function() model:to "float16"(inputs) end, "'words' is float16", "autocast")
    end)

    it("runs on a GPU #cuda", function()
      local device = gpu.device
      if not device then return pending(gpu.absent) end
      local model, ids = load(samples.encoder()), neap.randint(0, 9, { 3, 4 })
      local wanted = model({ ids = ids }).y
      model:to(device)
      for _, way in ipairs { model, neap.compile(model) } do
        expect.close(wanted, way({ ids = ids:to(device) }).y:to "cpu")
      end
    end)

    it("frees each value after its last use", function()
      local nodes = {}
      for i = 1, 40 do
        nodes[i] = node(("v%d = Neg v%d"):format(i, i - 1))
      end
      local model, x = load { inputs = "v0", outputs = "v40", nodes = nodes }, neap.ones(2 ^ 16)
      local most, negate = 0, require("neap.onnx.operators").find("Neg", 18)
      local run, start = negate.run, neap.memory("cpu").live
      finally(function() negate.run = run end)
      function negate.run(...)
        most = math.max(most, neap.memory("cpu").live - start)
        return run(...)
      end
      expect.close(x, model({ v0 = x }).v40)
      assert.is_true(most <= 2 ^ 18)
    end)

    it("gives a constant as a copy, and an input as it is", function()
      local model = load {
        inputs = "x",
        outputs = "y x",
        nodes = { node("y = Constant", { value_ints = { 1, 2 } }) },
      }
      local x = neap.ones(1)
      model({ x = x }).y:zero_()
      assert.same({ 1, 2 }, model({ x = x }).y:totable())
      expect.close(x, model({ x = x }).x)
    end)

    it("loops and branches, with gradients and compiled", function()
      local model = load(samples.loop())
      for _, way in ipairs { model, neap.compile(model) } do
        expect.close({ 4, 12 }, way({ x = neap.tensor { 1, 3 } }).y)
        local outputs = way { x = neap.ones(3) }
        expect.close({ -8, -8, -8 }, outputs.y)
        expect.close({ 1, 2, 4 }, outputs.all:select(2, 1))
      end
      model({ x = neap.tensor { 1, 3 } }).y:sum():backward()
      expect.close({ 16 }, model.weights.w.grad)
      assert.same({ 0 }, model({ x = neap.ones(0) }).all.shape)
    end)

    it("does not compile a shape that an input's values decide", function()
      local model =
        load { inputs = "x shape", outputs = "y", nodes = { node "y = Reshape x shape" } }
      local inputs = { x = neap.ones(6), shape = ints { 2, 3 } }
      assert.same({ 2, 3 }, model(inputs).y.shape)
      expect.error(neap.compile(function() return model(inputs) end), "Reshape 'y'", "compile")
    end)

    it("gives each opset's meaning", function()
      local x = neap.randn(2, 3, 4)
      expect.close(
        x:flatten(2):softmax():view(2, 3, 4),
        load(single("y = Softmax x", {}, 12))({ x = x }).y
      )
      expect.close(x:softmax(), load(single("y = Softmax x", {}, 13))({ x = x }).y)
      expect.close(
        x:sum(2, { keepdim = true }),
        load(single("y = ReduceSum x", { axes = { 1 } }, 11))({ x = x }).y
      )
      refuses(single("y = ReduceSum x", { axes = { 1 } }, 13), "attribute axes")
    end)

    it("draws afresh at each call, with the right means", function()
      local x = neap.tensor({ 0.2, 0.8 }):tile(2000, 1)
      local dropping = single "y = Dropout x ratio on"
      dropping.stored =
        { write.tensor("ratio", neap.tensor(0.25)), write.tensor("on", neap.tensor(true)) }
      for graph, means in pairs {
        [single "y = Bernoulli x"] = { 0.2, 0.8 },
        [single("y = RandomUniformLike x", { low = 1.5, high = 2.5 })] = { 2, 2 },
        [single("y = RandomNormalLike x", { mean = 3.5, scale = 0.5 })] = { 3.5, 3.5 },
        [single("y = Multinomial x", { sample_size = 2 })] = { 0.646, 0.646 },
        [dropping] = { 0.2, 0.8 },
      } do
        local model = load(graph)
        for _, way in ipairs { model, neap.compile(model) } do
          local draws = { way({ x = x }).y:clone(), way({ x = x }).y:clone(), way({ x = x }).y }
          assert.is_true(draws[2]:ne(draws[3]):any():item())
          assert.near(
            0,
            (draws[1]:to("float32"):mean(1) - neap.tensor(means)):abs():max():item(),
            0.04
          )
        end
      end
    end)

    it("scatters the largest or the least", function()
      local x, updates = neap.tensor { 2, 2, 2 }, neap.tensor { 5, 1, 3, 4 }
      for name, ids in pairs {
        ScatterElements = ints { 0, 0, 0, -1 },
        ScatterND = ints { { 0 }, { 0 }, { 0 }, { 2 } },
      } do
        for reduction, wanted in pairs { max = { 5, 2, 4 }, min = { 1, 2, 2 } } do
          local nodes = { node(("y = %s x i u"):format(name), { reduction = reduction }) }
          local model = load { inputs = "x i u", outputs = "y", nodes = nodes }
          expect.close(wanted, model({ x = x, i = ids, u = updates }).y)
        end
      end
    end)

    it("makes an affine grid", function()
      local graph = single("y = AffineGrid x size", { align_corners = 1 }, 20)
      graph.stored = { write.tensor("size", neap.tensor({ 1, 1, 2, 3 }, { dtype = "int64" })) }
      local y = load(graph)({ x = neap.tensor { { { 2, 0, 1 }, { 0, 1, 0 } } } }).y
      expect.close({ -1, -1, 1, -1, 3, -1, -1, 1, 1, 1, 3, 1 }, y:flatten())
    end)

    it("writes out its functions, and sorts its nodes", function()
      expect.close({ -0.02, 12 }, load(samples.functions())({ x = neap.tensor { -1, 3 } }).y)
      local graph = samples.loop()
      graph.nodes = { graph.nodes[4], graph.nodes[3], graph.nodes[2], graph.nodes[1] }
      expect.close({ 4, 12 }, load(graph)({ x = neap.tensor { 1, 3 } }).y)
    end)

    it("shows and checks its inputs", function()
      local model = load(samples.encoder())
      assert.equal("ids: int64 [batch, length]", tostring(model.inputs))
      assert.same({ name = "y", dtype = "float32", shape = { "batch", 2 } }, model.outputs[1])
      for problem, inputs in pairs {
        ["'ids' is missing; it must be int64 [batch, length]"] = {},
        ["'ids' is float32 [1, 2]"] = { ids = neap.ones(1, 2) },
        ["'ids' is int64 [2]"] = { ids = ints { 1, 2 } },
        ["no input 'id'; it takes ids"] = { id = ints { { 1 } } },
        ["model { ids = x }"] = ints { { 1 } },
        ["Gather 'rows': an index is out of range"] = { ids = ints { { 10 } } },
      } do
        expect.error(function() model(inputs) end, "model.onnx", problem)
      end
      expect.error(
        function() load(samples.functions()) { x = neap.ones(3) } end,
        "must be float32 [2]"
      )
    end)

    it("refuses a tuple of ids that is out of range in any place", function()
      local model = load { inputs = "x ids", outputs = "y", nodes = { node "y = GatherND x ids" } }
      expect.close({ 1 }, model({ x = neap.eye(3), ids = ints { { -1, 2 } } }).y)
      expect.error(function() model { x = neap.eye(3), ids = ints { { 0, 4 } } } end, "GatherND")
    end)
  end)

  describe("loading", function()
    it("lists every missing operator, in subgraphs too", function()
      local inner = { outputs = "r", nodes = { node "r = com.example:Inner x" } }
      local nodes = { node("y = If x", { then_branch = inner, else_branch = inner }) }
      for i = 1, 200 do
        nodes[i + 1] = node(("v%d = Unknown%d x"):format(i, i))
      end
      refuses(
        { inputs = "x", outputs = "y", nodes = nodes },
        "Unknown1, ",
        "Unknown99, com.example.Inner"
      )
    end)

    it("names what it does not support", function()
      refuses(single("y = Relu x", { colour = 1 }), "Relu 'y'", "attribute colour")
      refuses(single("y = Gelu x", { approximate = "erf" }, 20), "approximate = erf")
      refuses(single("y = Cast x", { to = 8 }), "dtype string")
      refuses(single("y = Flatten x", { axis = "last" }), "axis is not a number")
      refuses(single "y = Cast x", "lacks the attribute to")
      refuses(single("y = Relu x", {}, 99), "opset 99")
      refuses(single("y = Reshape x", {}, 1), "Reshape (of opset 1)")
      refuses(single "y = Add x", "lacks its input b")
      refuses(single "y = Relu x x", "one too many")
      refuses(single "y = Add x y", "makes the value 'y'")
      refuses({ inputs = { value("x", "uint32") }, outputs = "x", nodes = {} }, "uint32")
    end)

    it("keeps the control codes in its names from the terminal", function()
      refuses(single "y = Relu é\27[2J\255", "the value 'é?[2J?'")
      local model = load { inputs = "\27x", outputs = "\27x", nodes = {} }
      assert.equal("?x: tensor", tostring(model.inputs))
      expect.error(function() model {} end, "'?x'")
    end)

    it("refuses a file that is cut anywhere", function()
      local bytes = write.model(samples.loop())
      for length = 0, #bytes - 1 do
        refuses(bytes:sub(1, length), "cut short")
      end
    end)

    it("allocates nothing on the word of a shape", function()
      local huge = field(1, { 2 ^ 20, 2 ^ 20 }) .. field(2, 1) .. field(8, "w") .. field(9, "1234")
      refuses({ outputs = "w", nodes = {}, stored = { huge } }, "'w'", "has 4 bytes")
    end)

    it("has limits on depth, parts and calls", function()
      local graph = ""
      for _ = 1, 2000 do
        graph = field(1, field(5, field(6, graph)))
      end
      refuses(field(7, graph), "nested over 64 deep")
      refuses(field(7, ("\10\0"):rep(2 ^ 21)), "256 MiB")
      local calls = { write.procedure("F", "a", "b", { node "b = local:F a" }) }
      refuses(
        { inputs = "x", outputs = "y", functions = calls, nodes = { node "y = local:F x" } },
        "64 deep"
      )
    end)
  end)

  describe("external data", function()
    local w

    local function graph_of(entries)
      return { outputs = "w", nodes = {}, stored = { write.external("w", w, entries) } }
    end

    local function make(path) require("neap.base.system").make_folder(folder .. path) end

    before_each(function() w = neap.randn(2, 3) end)

    it("is read from its offset", function()
      files.write(folder .. "data", "pad" .. w:to_bytes())
      expect.close(w, load(graph_of { location = "data", offset = 3, length = 24 })({}).w)
      refuses(graph_of { location = "data", offset = 4 }, "cut short")
      refuses(graph_of { location = "data", length = 20 }, "has 20 bytes")
      refuses(graph_of { location = "other" }, "other, which is missing")
    end)

    it("stays in the model's folder", function()
      make "inner"
      local outside = files.write(folder .. "data", w:to_bytes())
      assert(lfs.link("../data", folder .. "inner/link", true))
      for _, location in ipairs { "../data", outside, "link" } do
        local path = save(graph_of { location = location }, folder .. "inner/model.onnx")
        expect.error(function() neap.onnx.load(path) end, location, "the model's folder")
      end
    end)

    it("follows the links of Hugging Face's cache", function()
      local repository = folder .. "models--a--b/"
      make "models--a--b/snapshots/1/onnx"
      make "models--a--b/blobs"
      make "blobs/ab"
      save(graph_of { location = "data" }, repository .. "blobs/model")
      files.write(folder .. "blobs/ab/shared", w:to_bytes())
      assert(lfs.link("../../blobs/ab/shared", repository .. "blobs/data", true))
      for _, name in ipairs { "model", "data" } do
        assert(lfs.link("../../../blobs/" .. name, repository .. "snapshots/1/onnx/" .. name, true))
      end
      expect.close(w, neap.onnx.load(repository .. "snapshots/1/onnx/model")({}).w)
    end)
  end)
end)
