-- autocast("float8"): its values, its limits, and what the compiler makes of it.
local core = require "neap.core"
local expect = require "spec.support.expect"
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

-- What a tensor stands for once rounded, in float64.
local function rounded(x)
  x = x:detach():to "float64"
  local unit = 2 ^ math.ceil(math.log(x:abs():max():item() / 448, 2))
  return (x / unit):to("float8_e4m3"):to "float64" * unit
end

local function small_model(options)
  neap.seed(2)
  options.layers, options.width, options.heads, options.hidden, options.vocab = 1, 128, 2, 128, 128
  return neap.models.Qwen3(options), neap.randint(1, 128, { 2, 64 })
end

describe("a linear layer under autocast to float8", function()
  for _, sizes in ipairs {
    { 1, 1, 1 },
    { 1e30, 1e-28, 1e4 },
    { 1e-18, 1e-16, 1e-17 },
    { 1e18, 1e18, 1 },
  } do
    it(
      ("rounds the operands of each product, of sizes %g, %g and %g"):format(unpack(sizes)),
      function()
        local x, w = operands(160, 128, 144)
        x, w = leaf(x:detach() * sizes[1]), leaf(w:detach() * sizes[2])
        local g = (neap.randn { 160, 144 } * sizes[3]):to "bfloat16"
        local y, x_grad, w_grad = unpack(outcome(linear, g, x, w))
        assert.same({ "bfloat16", "float32", "float32" }, { y.dtype, x_grad.dtype, w_grad.dtype })
        assert.is_true(error_of(y, rounded(x):matmul_bt(rounded(w))) < 2 ^ -9)
        assert.is_true(error_of(x_grad, rounded(g):matmul(rounded(w))) < 2 ^ -9)
        assert.is_true(error_of(w_grad, rounded(g):transpose(1, 2):matmul(rounded(x))) < 1e-6)
      end
    )
  end

  it("takes a batch, a bias and any layout, and leaves the bias's gradient unrounded", function()
    local x, w = operands(128, 128, 128)
    local bias, g = leaf(neap.randn { 128 }), neap.randn({ 4, 32, 128 }):to "bfloat16"
    local function layer(precision)
      return function(a, b, c)
        return neap.autocast(
          precision,
          neap.linear,
          a:view(32, 4, 128):transpose(1, 2),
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
    local x, w = operands(128, 128, 128)
    local g = neap.randn { 128, 128 }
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
    local x, w = operands(128, 128, 128)
    for _, each in ipairs(outcome(linear, neap.zeros { 128, 128 }, leaf(x:zeros_like()), w)) do
      assert.equal(0, each:abs():max():item())
    end
  end)

  it("gives no finite number from an operand with a NaN or an infinity", function()
    for _, bad in ipairs { 0 / 0, math.huge, -math.huge } do
      for spoilt = 1, 3 do
        local x, w = operands(128, 128, 128)
        local given = { neap.randn { 128, 128 }, x, w }
        given[spoilt]:detach()[5][7] = bad
        for i, each in ipairs(outcome(linear, unpack(given))) do
          assert.equal(i == spoilt and 128 * 128 or 0, each:isfinite():sum():item())
        end
      end
    end
  end)

  it("is bfloat16's for small sides, odd sides and a vocabulary", function()
    local function half(...) return neap.autocast("bfloat16", neap.linear, ...) end
    for _, sides in ipairs {
      { 112, 128, 128 },
      { 129, 128, 128 },
      { 128, 136, 128 },
      { 128, 128, 130 },
    } do
      local x, w = operands(unpack(sides))
      local g = neap.randn { sides[1], sides[3] }
      assert_same(outcome(half, g, x, w), outcome(linear, g, x, w))
    end
    local x, w = operands(128, 128, 32000)
    assert_same({ half(x, w) }, { linear(x, w) })
  end)

  it("leaves float64 alone, and fails on wrong shapes as ever", function()
    local x, w = operands(128, 128, 128)
    assert.equal("float64", linear(x:to "float64", w:to "float64").dtype)
    expect.error(function() linear(x, w, neap.zeros { 1 }) end, "linear", "bias")
    expect.error(function() linear(x:view(64, 256), w) end, "linear", "do not multiply")
  end)

  it("refuses a second derivative", function()
    local x, w = operands(128, 128, 128)
    expect.error(
      function() neap.gradients(linear(x, w):sum(), { x }, { create_graph = true }) end,
      "no second derivative"
    )
  end)

  it("refuses a card from before sm_89", function()
    local x, w = operands(128, 128, 128)
    local real = core.describe
    finally(function() core.describe = real end)
    core.describe = function() return "cuda:1", "NVIDIA A100", 80 end
    expect.error(function() linear(x, w) end, "float8", "sm_89", "A100", "bfloat16")
  end)

  it("nests with the other modes, and keeps to its coroutine", function()
    local x, w = operands(128, 128, 128)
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
    local x, w = operands(128, 256, 144)
    local bias, g = leaf(neap.randn { 144 }), neap.randn { 128, 144 }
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
    local x, w = operands(128, 128, 128)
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
      for i = 1, 20 do
        losses[precision][i] = step():item()
      end
    end
    assert.is_true(losses.float8[20] < losses.float8[1] / 2)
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
end)

describe("a GPU's plan for float8", function()
  it("rounds as the cast does", function()
    local halves = neap.arange(0, 65535):to("int16"):to_bytes()
    local x = neap.from_bytes(halves, { dtype = "bfloat16" }):to "float32"
    x = neap.cat { x, x * (1 + 2 ^ -23), x * (1 - 2 ^ -24) } -- each tie, and its neighbours
    local function round(a) return a:to("float8_e4m3"):to "float32" end
    local wanted, found = round(x), interpret(round)(x)
    assert.equal(1, #neap.explain(round, { x }, { target = "sm_90" }))
    assert_same({ wanted:isnan() }, { found:isnan() })
    assert.equal(
      wanted:isnan():where(0, wanted):to_bytes(),
      found:isnan():where(0, found):to_bytes()
    )
  end)

  it("keeps a float8 tensor that is a result", function()
    local x = neap.randn { 64 }
    local function round(a) return a:to "float8_e4m3" end
    assert.equal(round(x):to_bytes(), interpret(round)(x):to_bytes())
  end)

  it("finds maxima in the kernels that make the tensors, and rounds each in one launch", function()
    local x = leaf(neap.zeros({ 4096, 512 }, { dtype = "bfloat16" }))
    local up, down = leaf(neap.zeros { 2048, 512 }), leaf(neap.zeros { 512, 1024 })
    local function block()
      local gate, value = neap.linear(x:rms_norm(), up):chunk(2, -1)
      return neap.linear(gate:swiglu(value), down)
    end
    local names = {}
    local function step() neap.autocast("float8", block):square():sum():backward() end
    for _, row in ipairs(neap.explain(step, {}, { target = "sm_90" })) do
      names[#names + 1] = row.name
      assert.is_truthy(row.source or row.name:find "^linear %d", row.name) -- no op's own kernel
    end
    -- The maker with the rows' maxima, the unit, the rounding, and then the GEMM.
    for _, maker in ipairs { "rms_norm", "swiglu", "swiglu_backward%S*" } do
      local pattern = maker .. "%+abs%+max max%+%S*exp2%S* mul%+cast%S* linear"
      assert.matches(pattern, table.concat(names, " "))
    end
    assert.is_true(#names <= 19)
  end)
end)
