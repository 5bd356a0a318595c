local expect = require "spec.support.expect"
local neap = require "neap"

local function leaf(...) return neap.randn({ ... }, { requires_grad = true }) end

describe("no_grad", function()
  local x = leaf(2)

  it("records nothing, and passes arguments and results through", function()
    local y, gap, last = neap.no_grad(function(a, b, c) return a * 2, b, c end, x, nil, 3)
    assert.is_false(y.requires_grad)
    assert.same({ nil, 3 }, { gap, last })
    assert.is_true((x * 2).requires_grad)
  end)

  it("nests", function()
    local y = neap.no_grad(function()
      neap.no_grad(neap.exp, x)
      return x * 2
    end)
    assert.is_false(y.requires_grad)
  end)

  it("ends when its function raises, and passes the error on", function()
    local problem = {}
    assert.equal(problem, select(2, pcall(neap.no_grad, error, problem)))
    assert.is_true((x * 2).requires_grad)
  end)

  it("belongs to its coroutine", function()
    local resume = coroutine.wrap(function()
      return neap.no_grad(function()
        coroutine.yield()
        return x * 2
      end)
    end)
    resume()
    assert.is_true((x * 2).requires_grad)
    assert.is_false(resume().requires_grad)
  end)
end)

describe("autocast", function()
  neap.seed(1)
  local x, weight = leaf(3, 8), leaf(4, 8)

  it("lowers products and attention, and nothing else", function()
    neap.autocast("bfloat16", function()
      assert.equal("bfloat16", x:linear(weight).dtype)
      assert.equal("bfloat16", neap.attention(x, weight, weight).dtype)
      assert.equal("float32", x:softmax().dtype)
      assert.equal("float64", x:to("float64"):linear(weight:to "float64").dtype)
      assert.equal("float32", neap.autocast("float32", neap.linear, x, weight).dtype)
    end)
    assert.equal("float32", x:linear(weight).dtype)
  end)

  it("gives float32 weights float32 gradients", function()
    local function gradient(dtype)
      local loss = neap.autocast(dtype, neap.linear, x, weight):square():sum()
      return neap.gradients(loss, { weight })[1]
    end
    assert.equal("float32", gradient("float16").dtype)
    expect.close(gradient "float32", gradient "float16", 2 ^ -9)
  end)

  it("gives them float32 second derivatives too", function()
    local function penalised(dtype)
      local w = neap.nn.parameter(weight)
      local loss = neap.autocast(dtype, neap.linear, x, w):sum()
      neap.gradients(loss, { x }, { create_graph = true })[1]:square():sum():backward()
      return w.grad
    end
    assert.equal("float32", penalised("bfloat16").dtype)
    expect.close(penalised "float32", penalised "bfloat16", 2 ^ -6)
  end)

  it("ends when its function raises", function()
    expect.error(function() neap.autocast("bfloat16", error, "stop") end, "stop")
    assert.equal("float32", x:linear(weight).dtype)
  end)

  it("refuses other dtypes", function()
    expect.error(function() neap.autocast("int8", print) end, "autocast", "'int8'")
  end)
end)

describe("recompute", function()
  neap.seed(1)
  local x, weight = leaf(64, 64), leaf(64, 64)

  local function block(h) return h:linear(weight):tanh():dropout(0.5):sin() end

  local function directly(fn, ...) return fn(...) end

  -- The gradients through two blocks, and the draw that follows them.
  local function outcome(through)
    neap.seed(2)
    local y = neap.autocast("bfloat16", function() return through(block, through(block, x)) end)
    local grads = neap.gradients(y:sum(), { x, weight })
    return { grads[1]:totable(), grads[2]:totable(), neap.rand(1):item() }
  end

  it(
    "gives the same bits, with the same dropout and autocast",
    function() assert.same(outcome(directly), outcome(neap.recompute)) end
  )

  it("nests", function()
    local function twice(...) return neap.recompute(neap.recompute, ...) end
    assert.same(outcome(directly), outcome(twice))
  end)

  it("calls its function again only for backward", function()
    local calls = 0
    local y = neap.recompute(function()
      calls = calls + 1
      return block(x):sum()
    end)
    assert.equal(1, calls)
    neap.gradients(y, { x })
    assert.equal(2, calls)
  end)

  it("holds on to no intermediate value", function()
    local function held(through)
      collectgarbage()
      local before = neap.memory().live
      local y = through(block, x)
      collectgarbage()
      return (neap.memory().live - before) / (4 * y:numel())
    end
    assert.is_true(held(directly) >= 3)
    assert.is_true(held(neap.recompute) < 1.5)
  end)

  it("refuses a function that runs other ops the second time", function()
    local op = neap.sin
    local y = neap.recompute(function() return op(x):sum() end)
    op = neap.cos
    expect.error(function() y:backward() end, "recompute", "different")
  end)

  it("refuses an input that has since been changed", function()
    local gain = neap.ones(64)
    local y = neap.recompute(function() return (x + gain):sin():sum() end)
    gain:zero_()
    expect.error(function() y:backward() end, "recompute", "changed in place")
  end)
end)
