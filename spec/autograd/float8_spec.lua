-- autocast("float8"): its values and its limits.
local expect = require "spec.support.expect"
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local neap = require "neap"

local function leaf(x)
  x.requires_grad = true
  return x
end

local function operands(rows, inputs, outputs)
  neap.seed(1)
  return leaf(neap.randn { rows, inputs }), leaf(neap.randn { outputs, inputs })
end

local function linear(...) return neap.autocast("float8", neap.linear, ...) end

-- The result of `fn` and the gradients of its arguments.
local function outcome(fn, upstream, ...)
  local y = fn(...)
  return { y:detach(), unpack(neap.gradients(y, { ... }, { upstream = upstream:to(y.dtype) })) }
end

local function error_of(found, wanted)
  found, wanted = found:to "float64", wanted:to "float64"
  return ((found - wanted):square():sum() / wanted:square():sum()):sqrt():item()
end

local function assert_same(wanted, found)
  assert.equal(#wanted, #found)
  for i, x in ipairs(wanted) do
    assert.equal(x.dtype, found[i].dtype)
    assert.is_true(x:eq(found[i]):all():item(), i)
  end
end

-- What a matrix stands for once rounded, in float64: by rows, and then as its transposed copy has it.
local function rounded(x, kind, largest)
  kind, x = kind or "float8_e4m3", x:detach():to "float64"
  local units = (x:abs():max(2, { keepdim = true }) / (largest or 448)):log2():ceil():exp2()
  local rows = (x / units):to(kind):to "float64" * units
  return rows, (rows / units:max()):to(kind):to "float64" * units:max()
end

local function small_model(options)
  neap.seed(2)
  options.layers, options.width, options.heads, options.hidden, options.vocab = 1, 256, 4, 256, 256
  return neap.models.Qwen3(options), neap.randint(1, 256, { 2, 64 })
end

describe("a linear layer under autocast to float8", function()
  for _, sizes in ipairs {
    { 1, 1, 1 },
    { 1e30, 1e-26, 1e-2 },
    { 1e-15, 1e-13, 1e-14 },
    { 1e16, 1e16, 1 },
  } do
    it(
      ("rounds the operands of each product, of sizes %g, %g and %g"):format(unpack(sizes)),
      function()
        local x, w = operands(131, 256, 272)
        x, w = leaf(x:detach() * sizes[1]), leaf(w:detach() * sizes[2])
        local g = (neap.randn { 131, 272 } * (3 * neap.randn { 131, 1 }):exp() * sizes[3]):to "bfloat16"
        local y, x_grad, w_grad = unpack(outcome(linear, g, x, w))
        local x8, w8, g8 = { rounded(x) }, { rounded(w) }, { rounded(g) }
        assert.same({ "bfloat16", "float32", "float32" }, { y.dtype, x_grad.dtype, w_grad.dtype })
        assert.is_true(error_of(y, x8[1]:matmul_bt(w8[1])) < 2 ^ -9)
        assert.is_true(error_of(x_grad, g8[1]:matmul(w8[2])) < 2 ^ -9)
        assert.is_true(error_of(w_grad, g8[2]:transpose(1, 2):matmul(x8[2])) < 1e-6)
      end
    )
  end

  it("gives a row the same result whatever the other rows hold", function()
    local x, w = operands(128, 256, 256)
    local others = x:detach() * 1e20
    others[1] = x:detach()[1]
    assert_same({ linear(x, w)[1] }, { linear(others, w)[1] })
  end)

  it("takes a batch, a bias and any layout, and leaves the bias's gradient unrounded", function()
    local x, w = operands(128, 256, 256)
    local bias, g = leaf(neap.randn { 256 }), neap.randn({ 4, 32, 256 }):to "bfloat16"
    local function layer(precision)
      return function(a, b, c)
        return neap.autocast(
          precision,
          neap.linear,
          a:view(32, 4, 256):transpose(1, 2),
          b:transpose(1, 2),
          c
        )
      end
    end
    local found, wanted =
      outcome(layer "float8", g, x, w, bias), outcome(layer "bfloat16", g, x, w, bias)
    for i = 1, 3 do
      assert.near(0.037, error_of(found[i], wanted[i]), 0.005)
    end
    assert_same({ wanted[4] }, { found[4] })
  end)

  it("gives each gradient when it alone is wanted, and after a write to the result", function()
    local x, w = operands(128, 256, 256)
    local g = neap.randn { 128, 256 }
    local both = outcome(linear, g * 2, x, w)
    assert_same(
      { both[2] },
      { outcome(function(a) return linear(a, w:detach()):mul_(2) end, g, x)[2] }
    )
    assert_same(
      { both[3] },
      { outcome(function(b) return linear(x:detach(), b):mul_(2) end, g, w)[2] }
    )
  end)

  it("gives zeros for zeros", function()
    local x, w = operands(128, 256, 256)
    for _, each in ipairs(outcome(linear, neap.zeros { 128, 256 }, leaf(x:zeros_like()), w)) do
      assert.equal(0, each:abs():max():item())
    end
  end)

  it("gives no finite number that depends on a row with a NaN or an infinity", function()
    local FINITE = { -- of y and the gradients of x and w, where g, x or w is spoilt
      { 128 * 256, 127 * 256, 0 },
      { 127 * 256, 128 * 256, 0 },
      { 128 * 255, 0, 256 * 256 },
    }
    for _, bad in ipairs { 0 / 0, math.huge, -math.huge } do
      for spoilt = 1, 3 do
        local x, w = operands(128, 256, 256)
        local given = { neap.randn { 128, 256 }, x, w }
        given[spoilt]:detach()[5][7] = bad
        for i, each in ipairs(outcome(linear, unpack(given))) do
          assert.equal(FINITE[spoilt][i], each:isfinite():sum():item())
        end
      end
    end
  end)

  it("is bfloat16's for few rows, small sides and odd sides", function()
    local function half(...) return neap.autocast("bfloat16", neap.linear, ...) end
    for _, sides in ipairs {
      { 127, 256, 256 },
      { 128, 1024, 128 },
      { 128, 264, 256 },
      { 128, 256, 258 },
    } do
      local x, w = operands(unpack(sides))
      local g = neap.randn { sides[1], sides[3] }
      assert_same(outcome(half, g, x, w), outcome(linear, g, x, w))
    end
  end)

  it("leaves float64 alone, and fails on wrong shapes as ever", function()
    local x, w = operands(128, 256, 256)
    assert.equal("float64", linear(x:to "float64", w:to "float64").dtype)
    expect.error(function() linear(x, w, neap.zeros { 1 }) end, "linear", "bias")
    expect.error(function() linear(x:view(256, 128), w) end, "linear", "do not multiply")
  end)

  it("refuses a second derivative", function()
    local x, w = operands(128, 256, 256)
    expect.error(
      function() neap.gradients(linear(x, w):sum(), { x }, { create_graph = true }) end,
      "no second derivative"
    )
  end)

  it("nests with the other modes, and keeps to its coroutine", function()
    local x, w = operands(128, 256, 256)
    local eight, half = linear(x, w), neap.autocast("bfloat16", neap.linear, x, w)
    neap.autocast("float8", function()
      assert_same({ half }, { neap.autocast("bfloat16", neap.linear, x, w) })
      assert_same({ eight }, { neap.no_grad(neap.linear, x, w) })
      assert.equal("float32", coroutine.wrap(neap.linear)(x, w).dtype)
      assert_same({ eight }, { neap.linear(x, w) })
      assert.equal("bfloat16", x:matmul(w).dtype)
    end)
    assert.equal("float32", neap.linear(x, w).dtype)
  end)

  it("gives the same bits compiled, in a GPU's plan and under recompute", function()
    local x, w = operands(128, 256, 272)
    local bias, g = leaf(neap.randn { 272 }), neap.randn { 128, 272 }
    local function run(...) return outcome(linear, g, ...) end
    local function again(...) return neap.autocast("float8", neap.recompute, neap.linear, ...) end
    for _, other in ipairs {
      neap.compile(run),
      interpret(run, 2),
      function(...) return outcome(again, g, ...) end,
    } do
      for _ = 1, 3 do
        x:detach():mul_(-37)
        local wanted, found = run(x, w, bias), other(x, w, bias)
        assert.is_true(error_of(table.remove(found), table.remove(wanted)) < 2 ^ -8) -- a sum's order
        assert_same(wanted, found)
      end
    end
  end)

  it("is recorded apart from bfloat16", function()
    local x, w = operands(128, 256, 256)
    local compiled = neap.compile(function() return neap.linear(x:detach(), w:detach()) end)
    for _, precision in ipairs { "bfloat16", "float8", "bfloat16" } do
      assert_same(
        { neap.autocast(precision, neap.linear, x, w) },
        { neap.autocast(precision, compiled) }
      )
    end
  end)
end)

describe("a model under autocast to float8", function()
  it("learns as it does under bfloat16, compiled and with recompute", function()
    local losses = {}
    for _, precision in ipairs { "bfloat16", "float8" } do
      local model, ids = small_model { recompute = true }
      local opt = neap.optim.AdamW(model:parameters(), { lr = 2e-3 })
      local step = neap.compile(function()
        opt:zero_grad()
        local loss = neap.autocast(precision, model, ids):cross_entropy(ids:roll(-1, 2))
        loss:backward()
        opt:step()
        return loss:detach()
      end)
      losses[precision] = {}
      for i = 1, 12 do
        losses[precision][i] = step():item()
      end
    end
    assert.is_true(losses.float8[12] < losses.float8[1] / 2)
    assert.are_not.same(losses.bfloat16, losses.float8)
    for i, loss in ipairs(losses.bfloat16) do
      assert.near(loss, losses.float8[i], 0.03)
    end
  end)

  it("keeps its head in bfloat16, however small the vocabulary", function()
    for _, tied in ipairs { true, false } do
      local model, ids = small_model { tied = tied }
      table.remove(model.blocks)
      assert_same(
        { neap.autocast("bfloat16", model, ids) },
        { neap.autocast("float8", model, ids) }
      )
    end
  end)

  it("keeps a large head in bfloat16 where each rank has a small slice of it", function()
    local model, ids = small_model { tied = true }
    table.remove(model.blocks)
    model.config.vocab = 32000 -- of which this rank has the first 256
    model.tokens.across = { embedding = neap.embedding, linear = neap.linear, log_probs = error }
    assert_same({ neap.autocast("bfloat16", model, ids) }, { neap.autocast("float8", model, ids) })
  end)
end)

describe("#cuda autocast to float8", function()
  if not gpu.device then return pending(gpu.absent) end

  local function on_gpu(x) return leaf(x:detach():to(gpu.device)) end

  for _, sides in ipairs {
    { 131, 256, 272 },
    { 1000, 1040, 400 },
    { 4099, 272, 2064 },
    { 130, 256, 40000 },
  } do
    it(("gives the CPU's values for %d x %d x %d"):format(unpack(sides)), function()
      finally(function() neap.cuda.set_matmul { kernel = "cublas" } end)
      local x, w = operands(unpack(sides))
      local bias, sizes = leaf(neap.randn { sides[3] }), (3 * neap.randn { sides[1], 1 }):exp()
      local g = neap.randn { sides[1], sides[3] } * sizes
      local wanted, upstream = outcome(linear, g, x, w, bias), g:to(gpu.device)
      local function run(...) return outcome(linear, upstream, ...) end
      local given = { on_gpu(x), on_gpu(w), on_gpu(bias) }
      for _, kernel in ipairs { "cublas", "neap" } do
        neap.cuda.set_matmul { kernel = kernel }
        local found, compiled = run(unpack(given)), neap.compile(run)
        for i, each in ipairs(wanted) do
          assert.near(0, error_of(found[i]:to "cpu", each), 3e-3, kernel .. i)
        end
        for _ = 1, 3 do
          assert_same({ unpack(found, 1, 3) }, { unpack(compiled(unpack(given)), 1, 3) })
        end
      end
    end)
  end

  for _, kind in ipairs { "float8_e4m3", "float8_e5m2" } do
    it("rounds and transposes to the CPU's bits in " .. kind, function()
      local ops = require("neap.core").ops
      local function both(x)
        local values, units = ops.float8_round(x, kind)
        return { values, units, ops.float8_transpose(values, units) }
      end
      neap.seed(3)
      for _, shape in ipairs { { 1, 16 }, { 131, 272 }, { 9001, 1040 }, { 7, 70000 } } do
        local x = neap.randn(shape) * (4 * neap.randn { shape[1], 1 }):exp()
        x[1] = x[1]:sign() * 448 * 2 ^ 7 -- the largest that a unit takes
        for _, given in ipairs { x, x:to "bfloat16" } do
          local wanted = both(given)
          for _, run in ipairs { both, neap.compile(both) } do
            for i, found in ipairs(run(given:to(gpu.device))) do
              assert.is_true(found:to_bytes() == wanted[i]:to_bytes(), shape[1] .. " " .. i)
            end
          end
        end
      end
    end)
  end

  it("gives NaN where the CPU does", function()
    for _, bad in ipairs { 0 / 0, -math.huge } do
      local x, w = operands(130, 256, 256)
      x:detach()[130][7] = bad
      local g = neap.randn { 130, 256 }
      local wanted = outcome(linear, g, x, w)
      local function run(...) return outcome(linear, ...) end
      for _, each in ipairs { run, neap.compile(run) } do
        for i, found in ipairs(each(g:to(gpu.device), on_gpu(x), on_gpu(w))) do
          assert_same({ wanted[i]:isnan() }, { found:isnan():to "cpu" })
        end
      end
    end
  end)
end)
