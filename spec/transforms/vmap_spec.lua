local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local over_examples = require "spec.transforms.looped"
local replays = require "spec.support.replays"
local small_model = require "spec.support.small_model"

local nn, vmap = neap.nn, neap.vmap

-- What `vmap` should give for a function of one or two tensors that returns a list.
local function loop(fn, x, y)
  return over_examples(#x, function(i) return fn(x[i], y and y[i]) end)
end

local function all_close(wanted, got, tolerance)
  assert.equal(#wanted, #got)
  for k, y in ipairs(got) do
    expect.close(wanted[k], y, tolerance or 1e-4)
  end
end

local function per_example(model)
  local parameters = model:parameters()
  return function(x, labels) return neap.gradients(model(x):cross_entropy(labels), parameters) end
end

local function mlp(device)
  return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)):to(device)
end

on_devices("vmap", function(device)
  local function randn(...) return neap.randn({ ... }, { device = device }) end
  local function ids(count, ...) return neap.randint(1, count, { ... }, { device = device }) end

  it("maps the dimensions that its options name, through tables", function()
    local a, b, c = randn(2, 4), randn(4, 3), randn(3)
    local sums, rest, word = vmap(
      function(x, given, scale) return x:sum() + given.b * given.c * scale, { x, given.c }, "word" end,
      { in_dims = { 2, { b = 1, c = false } }, out_dims = { -1, { 1, false } } }
    )(a, { b = b, c = c }, 2)
    expect.close((a:sum(1):unsqueeze(2) + b * c * 2):t(), sums)
    expect.close(a:t(), rest[1])
    assert.equal(c, rest[2])
    assert.equal("word", word)
    expect.close(c:expand(4, 3), vmap(function() return c end)(b))
    assert.same({ 0, 3 }, vmap(function(x) return b:t():matmul(x:exp()) end)(randn(0, 4)).shape)
  end)

  it("promotes an example of no dimensions as it would alone", function()
    local scalars, x = neap.tensor({ 0.1, 0.2 }, { dtype = "float64" }):to(device), randn(3)
    x[1] = 0.1
    local function fn(s) return { x * s, x:eq(s), x:sum() + s } end
    local wanted, got = loop(fn, scalars), vmap(fn)(scalars)
    for k = 1, 3 do
      assert.same({ wanted[k].dtype, wanted[k]:totable() }, { got[k].dtype, got[k]:totable() })
    end
  end)

  it("writes through views, and into its arguments", function()
    local x, w = randn(4, 6), randn(3)
    w.requires_grad = true
    local function fn(row)
      local y = row:zeros_like()
      local tail = y:narrow(1, 4, 3)
      y[{ { 1, 5, 2 } }] = row:narrow(1, 1, 3) * w
      tail:mul_(w):add_(row[1])
      return { y, tail, neap.gradients(tail:square():sum(), { w }, { create_graph = true })[1] }
    end
    local function gradient(results) return neap.gradients(neap.cat(results, 2):sin():sum(), { w }) end
    all_close(loop(fn, x), vmap(fn)(x))
    all_close(gradient(loop(fn, x)), gradient(vmap(fn)(x)))
    local wanted = x + x:sum(1)
    vmap(function(column) column:add_(column:sum()) end, { in_dims = 2 })(x)
    expect.close(wanted, x)
  end)

  it("gives each example's gradients of a model", function()
    local images = nn.Sequential(
      nn.Conv2d(2, 4, 3, { padding = 1 }),
      nn.BatchNorm2d(4),
      nn.MaxPool2d(2),
      nn.Conv2d(4, 4, 1),
      nn.GroupNorm(2, 4),
      nn.Conv2d(4, 3, 2, { stride = 2 }),
      nn.Flatten()
    )
    local Wrapped = nn.module "Wrapped"
    function Wrapped:init(layer) self.layer = layer end
    function Wrapped:forward(x) return (self.layer(x)) end
    for _, case in ipairs {
      { mlp(device), randn(4, 5), ids(3, 4) },
      { images:eval(), randn(3, 1, 2, 4, 4), ids(3, 3, 1) },
      { small_model("Llama", { layers = 1 }), ids(40, 3, 1, 6), ids(40, 3, 1, 6) },
      { small_model("GPT2", { layers = 1 }), ids(40, 3, 1, 6), ids(40, 3, 1, 6) },
      { Wrapped(nn.LSTM(3, 4)), randn(3, 2, 2, 3), ids(4, 3, 2, 2) },
      { Wrapped(nn.MoE(8, 8, 3)), randn(3, 5, 8), ids(8, 3, 5) },
    } do
      local fn = per_example(case[1]:to(device))
      local function flat(grads)
        for i, grad in ipairs(grads) do
          grads[i] = grad:flatten(2)
        end
        return neap.cat(grads, 2)
      end
      local wanted = flat(loop(fn, case[2], case[3]))
      expect.close(wanted, flat(vmap(fn)(case[2], case[3])), 1e-4)
      expect.close(wanted, flat(neap.compile(vmap(fn))(case[2], case[3])), 1e-4)
    end
  end)

  it("follows autocast", function()
    local fn, x, labels = per_example(mlp(device)), randn(4, 2, 5), ids(3, 4, 2)
    local got = neap.autocast("bfloat16", vmap(fn), x, labels)
    all_close(neap.autocast("bfloat16", loop, fn, x, labels), got, 2 ^ -7)
    assert.equal("float32", got[1].dtype)
  end)

  it("compiles large outer products, at odd sizes too", function()
    for _, width in ipairs { 1028, 1027 } do
      local a, b = randn(33, 251), randn(33, width)
      local got = neap.compile(vmap(neap.outer))(a, b)
      assert.is_true(got:eq(a:unsqueeze(3) * b:unsqueeze(2)):all():item())
    end
  end)

  it("launches as much for many examples as for few", function()
    local fn = vmap(per_example(mlp(device)))
    local function launches(count)
      return #neap.explain(fn, { randn(count, 2, 5), ids(3, count, 2) })
    end
    assert.equal(launches(4), launches(16))
  end)

  it("runs an ensemble whose parameters are mapped", function()
    local layer, x, weights, biases = nn.Linear(3, 2), randn(5, 3), randn(4, 2, 3), randn(4, 2)
    local function fn(weight, bias)
      layer.weight, layer.bias = weight, bias
      return { layer(x) }
    end
    all_close(loop(fn, weights, biases), vmap(fn)(weights, biases))
  end)

  it("takes a gradient inside back through an argument's history", function()
    local w = randn(3)
    w.requires_grad = true
    local x = randn(4, 3) * w
    local function fn(row)
      return neap.gradients((row:sin() * w):sum(), { w, row }, { retain_graph = true })
    end
    all_close(loop(fn, x), vmap(fn)(x))
  end)

  it("lets backward inside add every example's gradient", function()
    local model, x = mlp(device), randn(2, 4, 5)
    local function fn(row)
      model(row):square():sum():backward()
      model[1].bias:sum():backward()
      return {}
    end
    local function grads(run)
      model:zero_grad()
      run()
      return { model[1].weight.grad, model[1].bias.grad }
    end
    local wanted = grads(function() loop(fn, x:flatten(1, 2)) end)
    all_close(wanted, grads(function() vmap(vmap(fn))(x) end))
    all_close(wanted, grads(function() neap.compile(vmap(vmap(fn)))(x) end))
    expect.error(function()
      vmap(function(row) return fn(row), model[1].bias.grad end)(x)
    end, "neap.gradients")
  end)

  it("batches a custom op and its backward, from inside and outside", function()
    local scaled = neap.custom {
      forward = function(x, w, factor) return x:sin() * w * factor end,
      backward = function(g, _, x, w, factor) return g * x:cos() * w * factor, g * x:sin() * factor end,
    }
    local x, w = randn(2, 4, 3), randn(1)
    x.requires_grad, w.requires_grad = true, true
    local function fn(row)
      local y = scaled(row, w, 2)
      return { y, neap.gradients(y:square():sum(), { w }, { create_graph = true })[1]:expand(3) }
    end
    local function outer(results) return neap.gradients(neap.cat(results):exp():sum(), { x, w }) end
    all_close(outer(loop(fn, x:flatten(1, 2))), outer(vmap(vmap(fn))(x)))
    local mapped = neap.jacobian(vmap(function(row) return scaled(row, w, 2) end))(x[1])
    expect.close(neap.jacobian(function(rows) return rows:sin() * w * 2 end)(x[1]), mapped)
  end)

  it("works round and within recompute and compile", function()
    local model, x = mlp(device), randn(4, 5)
    local function gradient(y) return neap.gradients(y:square():sum(), model:parameters()) end
    local wanted = gradient(model(x))
    all_close(wanted, gradient(neap.recompute(vmap(model), x)))
    all_close(wanted, gradient(vmap(function(row) return neap.recompute(model, row) end)(x)))
    all_close(wanted, gradient(vmap(neap.compile(model))(x)))
    local y, upstreams = neap.recompute(function() return model(x):dropout(0.5) end), randn(2, 4, 3)
    local function pull(upstream)
      return neap.gradients(y, model:parameters(), { upstream = upstream, retain_graph = true })
    end
    local got = vmap(pull)(upstreams)
    all_close(loop(pull, upstreams), got)
  end)

  it("is recorded once by compile, which sees what the function reads", function()
    local runs = replays.compare(6, function()
      local settings = {}
      local function prepare(call)
        settings.scale = math.max(call, 2)
        return randn(4, 3)
      end
      return vmap(function(row) return row:sum() * settings.scale end), prepare
    end)
    assert.is_true(runs <= 2)
  end)

  it("draws the same numbers or different ones, as it is told", function()
    local x = neap.ones({ 2, 3, 200 }, { device = device, requires_grad = true })
    local function draw(row)
      local y = row:dropout(0.5)
      return y, neap.gradients(y:sum(), { row }, { retain_graph = true })[1], row:rand_like()
    end
    expect.error(function() vmap(draw)(x) end, "randomness")
    for _, outer in ipairs { "same", "different" } do
      for _, inner in ipairs { "same", "different" } do
        local fn = vmap(vmap(draw, { randomness = inner }), { randomness = outer })
        for _, run in ipairs { neap.compile(fn), fn } do
          local y, grad, uniform = run(x)
          expect.close(y, grad)
          for _, z in ipairs { y, uniform } do
            assert.equal(outer == "same", z[1]:allclose(z[2]))
            assert.equal(inner == "same", z[1][1]:allclose(z[1][2]))
          end
          if run == fn then expect.close(y, neap.gradients(y:sum(), { x })[1]) end
        end
      end
    end
  end)

  it("draws by each example's parameters", function()
    local rates = neap.tensor({ 1, 50 }):to(device)
    local function means(rate)
      local gamma = neap.distributions.Gamma(rate, 1):rsample { 4000 }
      return neap.stack { rate:expand(4000):poisson():mean(), gamma:mean() } / rate
    end
    expect.close(neap.ones(2, 2), vmap(means, { randomness = "different" })(rates), 0.1)
    expect.error(function() vmap(means, { randomness = "same" })(rates) end, "different")
  end)

  it("gives attention's dropout the same mask forward and backward", function()
    local q, k, v = randn(2, 6, 8), randn(2, 6, 8), randn(2, 6, 8):expand(3, 2, 6, 8)
    v.requires_grad = true
    local function fn(values)
      local y = neap.attention(q, k, values, { dropout = 0.5 })
      return y, neap.gradients(y:sum(), { values })[1]
    end
    for _, randomness in ipairs { "same", "different" } do
      local y, grad = vmap(fn, { randomness = randomness })(v)
      assert.equal(randomness == "same", y[1]:allclose(y[2]))
      expect.close(y:sum { 2, 3, 4 }, (grad * v):sum { 2, 3, 4 }, 1e-4) -- y is linear in v
    end
  end)
end)

describe("vmap", function()
  local x = neap.randn(4, 3)

  it("refuses what cannot be batched, at the caller's line", function()
    local shared, kept = neap.zeros(3), nil
    for message, fn in pairs {
      ["item: this tensor has other values for each example"] = function(row) row:item(1) end,
      ["totable: "] = function(row) row:totable() end,
      ["nonzero: "] = function(row) row:nonzero() end,
      ["to_bytes: "] = function(row) row:to_bytes() end,
      ["data_ptr: "] = function(row) row:data_ptr() end,
      ["add: under vmap, values that differ"] = function(row) shared:add_(row) end,
      ["shapes [3] and [2] do not broadcast"] = function(row) row:add(neap.ones(2)) end,
      ["cannot have a hook"] = function(row) (row * nn.parameter(shared)):register_hook(print) end,
      ["use neap.gradients"] = function(row) nn.parameter(shared).grad = row end,
    } do
      expect.error(function() vmap(fn)(x) end, message, "vmap_spec.lua:")
    end
    vmap(function(row) kept = row end)(x)
    assert.equal("float32 [3] on cpu, batched by vmap", tostring(kept))
    expect.error(function() return kept + 1 end, "a vmap that has ended")
    expect.error(function() return neap.compile(neap.exp)(kept) end, "vmap")
    expect.error(
      function() vmap(nn.BatchNorm1d(3))(neap.randn(2, 4, 3)) end,
      "tensor that they share"
    )
    assert.same({ 0, 0, 0 }, shared:totable())
  end)

  it("checks each example's ids and counts by themselves", function()
    local tables, wrong = neap.randn(2, 3, 4), neap.tensor({ { 4 }, { 1 } }, { dtype = "int64" })
    expect.error(function() vmap(neap.embedding)(wrong, tables) end, "4")
    local counts = neap.tensor({ { 2, 2 }, { 1, 1 } }, { dtype = "int64" })
    for _, dims in ipairs { { 1, 1, 1 }, { 1, false, 1 } } do
      local weights = neap.randn(dims[2] and { 2, 2, 4, 1 } or { 2, 4, 1 })
      local fn = vmap(neap.grouped_matmul, { in_dims = dims })
      expect.error(function() fn(tables, weights, counts) end, "count")
    end
  end)

  it("refuses wrong options and arguments", function()
    local function call(options, ...) return vmap(neap.add, options)(...) end
    expect.error(function() call({}, x, neap.ones(3)) end, "sizes", "must agree")
    expect.error(function() call({}, 1, 2) end, "no tensor to map")
    expect.error(function() call({}, x, neap.ones {}) end, "0 dimensions")
    expect.error(function() call({ in_dims = { 1 } }, x, x) end, "no entry")
    expect.error(function() call({ in_dims = { 1, 1, 1 } }, x, x) end, "3 entries")
    expect.error(function() call({ in_dims = 0 }, x, x) end, "counts from 1")
    expect.error(function() call({ out_dims = { false } }, x, x) end, "differs")
    expect.error(function() call({ randomness = "some" }, x, x) end, "'some'")
    expect.error(function() call({ chunks = 2 }, x, x) end, "unknown option")
  end)

  it("runs quantised layers", function()
    local model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32))
    local ids, rows = neap.randint(1, 64, { 3, 2 }), neap.randn(3, 32)
    neap.quantize(model, "q8_0")
    assert.is_false(neap.is_tensor(model[2].weight))
    expect.close(model(ids), vmap(model)(ids))
    local weight = model[2].weight:dequantize()
    expect.close(
      weight:expand(3, 32, 32),
      vmap(neap.jacobian(model[2], { mode = "forward" }))(rows)
    )
  end)

  it("gives the gradients of no examples", function()
    local layer = nn.Conv2d(2, 2, 3)
    local grads = vmap(function(picture)
      local y = neap.avg_pool2d(neap.max_pool2d(layer(picture:unsqueeze(1)), 2), 2)
      return neap.gradients(neap.attention(y, y, y):sum(), layer:parameters())
    end)(neap.zeros(0, 2, 10, 10))
    assert.same({ 0, 2, 2, 3, 3 }, grads[1].shape)
  end)

  it("belongs to the coroutine that entered it", function()
    local resume = coroutine.wrap(vmap(function(row)
      coroutine.yield()
      return row * 2
    end))
    resume(x)
    assert.same({ 2 }, neap.rand(2).shape)
    expect.close(x * 2, resume())
  end)

  it("shows detect_nan every example", function()
    local logs = vmap(neap.log)
    expect.error(function() neap.detect_nan(logs, neap.tensor { 1, -1 }) end, "NaN", "log")
  end)
end)
