-- Compiled functions against eager ones, on programs that reach each rewrite and kind of kernel.
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local neap = require "neap"

local compile = neap.compile

local TOLERANCE = { float32 = 2e-5, bfloat16 = 1.6e-2, float16 = 2e-3 }

local function distance(got, wanted)
  got, wanted = got:detach():to "float32", wanted:detach():to "float32"
  return (got - wanted):abs():max():item() / math.max(wanted:abs():max():item(), 1e-30)
end

---Holds the results of `fn`, and the gradients of the first, to the eager ones.
local function compare(device, dtype, shapes, fn, tolerance)
  local function work(upstream, ...)
    local results = { fn(...) }
    for _, grad in ipairs(neap.gradients(results[1], { ... }, { upstream = upstream })) do
      results[#results + 1] = grad
    end
    return results
  end
  local compiled = compile(work)
  for call = 1, 3 do -- the first runs kernel by kernel, and the others as a graph
    neap.scope(function()
      local inputs = {}
      for i, shape in ipairs(shapes) do
        inputs[i] = neap.randn(shape, { dtype = dtype, device = device })
        inputs[i].requires_grad = true
      end
      local like = fn(unpack(inputs))
      local upstream = neap.randn(like.shape, { dtype = like.dtype, device = device })
      neap.seed(call)
      local wanted = work(upstream, unpack(inputs))
      neap.seed(call)
      for i, got in ipairs(compiled(upstream, unpack(inputs))) do
        assert.same({ wanted[i].shape, wanted[i].dtype }, { got.shape, got.dtype })
        local off = distance(got, wanted[i])
        assert(
          off <= (tolerance or TOLERANCE[dtype]),
          ("result %d of call %d is off by %g"):format(i, call, off)
        )
      end
    end)
  end
  return compiled
end

local PROGRAMS = {
  ["a residual with dropout and a norm"] = function(width)
    return { { 5, 37, width }, { 5, 37, width }, { width }, { width }, { width } }, function(
      x,
      y,
      bias,
      gain,
      shift
    )
      local sum = x + neap.dropout(y + bias, 0.25)
      return neap.layer_norm(sum, gain, shift) * 2 + sum, sum
    end
  end,
  ["broadcasts, masks and a transpose"] = function(width)
    return { { 33, width }, { 33, 1 }, { width, 33 } }, function(x, column, turned)
      local mask = x:gt(0.5)
      return neap.where(mask, x:tanh() * column, (x - 1):square()) + turned:t(),
        (x * x):sum(1),
        mask:to(x.dtype)
    end
  end,
  ["a gate on two halves"] = function(width)
    return { { 70, 2 * width }, { width } }, function(x, gain)
      return neap.rms_norm(neap.swiglu(x:chunk(2, -1)), gain)
    end
  end,
  ["writes in place"] = function(width)
    return { { 9, width }, { 9, width } }, function(x, y)
      local z = x * y
      z:narrow(1, 2, 3):add_(1):sigmoid_()
      return z:clone():mul_(0.5) + z:flip { 1 }
    end
  end,
}

local function specs(device, widths)
  for name, make in pairs(PROGRAMS) do
    for dtype, list in pairs(widths) do
      it(("%s in %s"):format(name, dtype), function()
        for _, width in ipairs(list) do
          compare(device, dtype, make(width))
        end
      end)
    end
  end

  it("normalises and turns heads, and attends", function()
    for _, size in ipairs { 16, 24, 128 } do
      compare(device, "bfloat16", { { 2, 50, 6, size }, { size } }, function(heads, gain)
        local q, k, v = heads:split({ 4, 1, 1 }, 3)
        q, k = q:rms_norm(gain):transpose(2, 3):rope(), k:rms_norm(gain):transpose(2, 3):rope()
        return neap.attention(q, k, v:transpose(2, 3), { causal = true })
      end)
    end
  end)

  it("finds a loss and its gradient", function()
    for _, case in ipairs { { 65, "mean", 0 }, { 1000, "none", 0.1 }, { 70008, "sum", 0 } } do
      local targets = neap.tensor({ 3, -100, 65, 1, 7 }, { dtype = "int64", device = device })
      compare(
        device,
        "float32",
        { { 5, case[1] } },
        function(logits)
          return neap.cross_entropy(
            logits * 2,
            targets,
            { reduction = case[2], smoothing = case[3] }
          )
        end
      )
    end
  end)

  it("adds up the gradients of a shared matrix", function()
    local ids = neap.randint(1, 40, { 6, 9 }, { device = device })
    compare(
      device,
      "float32",
      { { 40, 32 }, { 32, 32 } },
      function(table, weight)
        return neap.linear(neap.embedding(ids, table):matmul(weight):matmul(weight), table)
      end
    )
  end)
end

-- These are large enough for the templates, and for rows that registers cannot hold.
local function large_specs(device)
  it("follows a GEMM with an activation", function()
    compare(
      device,
      "bfloat16",
      { { 3, 1500, 136 }, { 1288, 136 }, { 1288 }, { 72, 1288 } },
      function(x, up, bias, down)
        return neap.linear(neap.linear(x * 0.1, up, bias):gelu { approximate = "tanh" }, down)
      end
    )
  end)

  it("takes a loss from a GEMM, with rows that are ignored or far off", function()
    local rows, classes, on = 2 * 1201, 2056, { device = device }
    local targets = neap.randint(1, classes, { 2, rows / 2 }, on)
    targets[{ 1, { 1, 40, 3 } }] = -100
    local gain = neap.full({ rows / 2, 1 }, 0.25, { dtype = "bfloat16", device = device })
    for _, is_far in ipairs { false, true } do
      if is_far then gain[{ { 1, 60 } }] = 8 end
      for _, reduction in ipairs { "mean", "none" } do
        compare(
          device,
          "bfloat16",
          { { 2, rows / 2, 72 }, { classes, 72 } },
          function(x, weight)
            return neap.cross_entropy(
              neap.linear(x * gain, weight),
              targets,
              { reduction = reduction }
            )
          end
        )
      end
    end
  end)

  it("follows a GEMM with a gate", function()
    compare(
      device,
      "float16",
      { { 4700, 64 }, { 64, 2 * 1096 }, { 2 * 1096 }, { 1096, 200 } },
      function(x, up, bias, down)
        return neap
          .swiglu(neap.matmul_bias(x * 0.1, up, bias):chunk(2, -1))
          :dropout(0.1)
          :matmul(down * 0.1)
      end
    )
  end)

  it("takes a capped loss over an odd number of classes", function()
    for _, classes in ipairs { 65, 40001 } do
      local targets = neap.randint(1, classes, { 40 }, { device = device })
      compare(
        device,
        "float32",
        { { 40, 24 }, { classes, 24 }, { classes } },
        function(x, weight, bias)
          local logits = neap.autocast("bfloat16", neap.linear, x, weight, bias)
          return neap.cross_entropy((logits / 8):tanh() * 8, targets, { smoothing = 0.1 })
        end,
        TOLERANCE.bfloat16
      )
    end
  end)

  it("pads one matrix for GEMMs that see it in two shapes", function()
    compare(device, "bfloat16", { { 32, 9 }, { 32, 36 }, { 9, 64 } }, function(x, y, weight)
      local shared = weight * 0.5
      return x:tanh():matmul(shared), y:tanh():matmul(shared:view(36, 16))
    end)
  end)

  it("makes one GEMM of layers that share an input, and one of their gradients", function()
    local function train(prepare, has_bias)
      neap.seed(3)
      local options = { bias = has_bias }
      local layers = neap.nn
        .Sequential {
          neap.nn.Linear(64, 64, options),
          neap.nn.Linear(64, 128, options),
          neap.nn.Linear(64, 64, options),
        }
        :to(device)
      local opt = neap.optim.SGD(layers:parameters(), { lr = 0.5 })
      local function attend(x)
        local q, k, v = layers[1](x), layers[2](x), layers[3](x)
        local a, b = k:chunk(2, -1)
        k = neap.cat({ a * b, a - b }, -1):narrow(-1, 33, 64):rms_norm()
        local function heads(y) return y:unflatten(-1, { 2, 32 }):transpose(2, 3) end
        return neap.attention(heads(q), heads(k), heads(v))
      end
      local step = prepare(function(x)
        opt:zero_grad()
        local slope = neap.gradients(neap.autocast("bfloat16", attend, x):square():sum(), { x })[1]
        neap.autocast("bfloat16", attend, x):square():mean():backward()
        opt:step()
        return slope
      end)
      local x = neap.nn.parameter(neap.randn({ 3, 20, 64 }, { device = device }))
      return step(x) + step(x) + x.grad
    end
    for _, has_bias in ipairs { false, true } do
      assert.is_true(
        distance(train(compile, has_bias), train(function(fn) return fn end, has_bias)) < 0.03
      )
    end
  end)

  it("sums a prime number of elements", function()
    compare(
      device,
      "float32",
      { { 100003 } },
      function(x) return x:square():sum(), (x * 2):max() end
    )
  end)

  it("ends a GEMV with an activation, which may pair the halves of its result", function()
    local function gated(x, weight, bias, down)
      local gate, value = neap.linear(x:rms_norm(), weight, bias):chunk(2, -1)
      return neap.linear(neap.swiglu(gate, value), down):gelu() + x
    end
    local compiled = compile(gated)
    for rows, dtype in pairs { [1] = "bfloat16", [3] = "float32", [9] = "bfloat16" } do
      local inputs = {}
      for i, shape in ipairs { { rows, 264 }, { 2 * 2200, 264 }, { 2 * 2200 }, { 264, 2200 } } do
        inputs[i] = neap.randn(shape, { dtype = dtype, device = device }) / 16
      end
      for _ = 1, 3 do
        assert.is_true(
          distance(compiled(unpack(inputs)), gated(unpack(inputs))) <= TOLERANCE[dtype]
        )
      end
    end
  end)

  it("starts a GEMV of a few rows with a norm", function()
    for _, rows in ipairs { 1, 3, 8, 13 } do
      compare(
        device,
        "bfloat16",
        { { rows, 520 }, { rows, 520 }, { 300, 520 } },
        function(x, y, weight)
          local sum = x + y
          return neap.linear(sum:rms_norm(), weight), sum
        end
      )
    end
  end)
end

describe(
  "a compiled function on the CPU",
  function() specs("cpu", { float32 = { 3, 40, 1000 }, bfloat16 = { 40 } }) end
)

describe("a plan for sm_90, run on the CPU,", function()
  setup(function() compile = interpret end)
  teardown(function() compile = neap.compile end)
  specs("cpu", { float32 = { 3, 100 }, bfloat16 = { 384 } })
  large_specs "cpu"
end)

describe("a compiled function #cuda", function()
  if not gpu.device then return pending(gpu.absent) end
  specs(gpu.device, { float32 = { 3, 100, 9000 }, bfloat16 = { 384, 4096 }, float16 = { 64 } })
  large_specs(gpu.device)

  it("keeps apart work on two devices that has nothing in common", function()
    local both = neap.compile(function(a, b) return (a + 1) * 2, (b + 1) * 3 end)
    for _ = 1, 3 do
      local a, b = both(neap.ones(2), neap.ones(2, { device = gpu.device }))
      assert.same({ { 4, 4 }, { 6, 6 } }, { a:totable(), b:totable() })
    end
  end)
end)
