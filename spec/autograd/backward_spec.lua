local expect = require "spec.support.expect"
local neap = require "neap"

local function leaf(values) return neap.tensor(values, { requires_grad = true }) end

describe("backward", function()
  it("adds to the gradient of each leaf, pass after pass", function()
    local x = leaf { 1, 2 }
    assert.is_nil(x.grad)
    x:square():sum():backward()
    x:sum():backward()
    assert.same({ 3, 5 }, x.grad:totable())
    x.grad = nil
    x:sum():backward()
    assert.same({ 1, 1 }, x.grad:totable())
  end)

  it("sums over every path", function()
    local x = leaf(3)
    local y = x * 2
    neap.backward(y * y + y + x)
    assert.equal(27, x.grad:item())
  end)

  it("keeps gradients only on leaves that require them", function()
    local x, constant = leaf { 1 }, neap.ones(1)
    local y = x * constant
    y:backward()
    assert.same({ true, true, false }, { x.is_leaf, constant.is_leaf, y.is_leaf })
    assert.is_nil(y.grad)
    assert.is_nil(constant.grad)
  end)

  it("gives each leaf memory of its own", function()
    local a, b, upstream = leaf { 1, 2 }, leaf { 3, 4 }, neap.ones(2)
    neap.backward(a + b, upstream)
    a.grad:mul_(5)
    assert.same({ 1, 1 }, b.grad:totable())
    assert.same({ 1, 1 }, upstream:totable())
  end)

  it("gives a gradient the dtype of its leaf", function()
    local x = neap.ones(2, { dtype = "bfloat16", requires_grad = true })
    neap.backward((x:to "float64" * 3):sum())
    assert.equal("bfloat16", x.grad.dtype)
    assert.same({ 3, 3 }, x.grad:totable())
  end)

  it("needs an upstream gradient of the right shape", function()
    local y = leaf { 1, 2 } * 2
    expect.error(function() y:backward() end, "backward", "[2]", "upstream")
    expect.error(function() y:backward(neap.ones(3)) end, "backward", "[2]", "[3]")
  end)

  it("refuses a tensor with no history", function()
    expect.error(function() neap.ones(1):backward() end, "backward", "requires a gradient")
    expect.error(function() leaf({ 1 }):detach():backward() end, "requires a gradient")
  end)

  it("goes through a graph again only if it was retained", function()
    local x = leaf(2)
    local y = x * x
    y:backward { retain_graph = true }
    y:backward()
    assert.equal(8, x.grad:item())
    expect.error(function() y:backward() end, "mul", "retain_graph")
  end)

  it("goes through, and frees, a graph deeper than any stack", function()
    local x = leaf(0)
    local y = x
    for _ = 1, 100000 do
      y = y + x
    end
    y:backward()
    assert.equal(100001, x.grad:item())
  end)

  it("checks what is assigned to requires_grad and grad", function()
    local x = leaf { 1, 2 }
    expect.error(function() neap.arange(1, 2).requires_grad = true end, "int64")
    expect.error(function() x:exp().requires_grad = false end, "not a leaf", "detach")
    expect.error(function() x.grad = neap.ones(3) end, "[3]", "[2]")
  end)
end)

describe("gradients", function()
  it("lists them, with zeros for an unused input, and leaves grad alone", function()
    local a, b, unused = leaf(2), leaf(5), leaf { 1, 1 }
    local grads = neap.gradients(a * b, { a, b, unused })
    assert.same({ 5, 2, { 0, 0 } }, { grads[1]:item(), grads[2]:item(), grads[3]:totable() })
    assert.is_nil(a.grad)
  end)

  it("reaches a result in the middle of a graph", function()
    local middle = leaf(2) * 3
    assert.equal(12, neap.gradients(middle * middle, { middle })[1]:item())
  end)

  it("differentiates again and again with create_graph", function()
    local x = leaf(2)
    local y = x ^ 4
    for _, wanted in ipairs { 32, 48, 48, 24 } do
      y = neap.gradients(y, { x }, { create_graph = true })[1]
      assert.equal(wanted, y:item())
    end
  end)

  it("refuses an input that requires no gradient", function()
    local x, constant = leaf(2), neap.tensor(1)
    expect.error(function() neap.gradients(x * constant, { x, constant }) end, "input 2")
  end)
end)

describe("gradcheck", function()
  local function doubling(derivative)
    return neap.custom {
      forward = function(x) return x * 2 end,
      backward = function(upstream) return upstream * derivative end,
    }
  end
  local x = neap.tensor({ 1, -2, 3 }, { dtype = "float64" })

  it("passes a right gradient", function() assert.is_true(neap.gradcheck(doubling(2), { x })) end)

  it("catches one that is slightly wrong, or NaN", function()
    expect.error(function() neap.gradcheck(doubling(2.0001), { x }) end, "gradcheck", "input 1")
    expect.error(function() neap.gradcheck(doubling(0 / 0), { x }) end, "gradcheck", "input 1")
  end)

  it("needs float64", function()
    expect.error(function() neap.gradcheck(neap.exp, { neap.ones(2) }) end, "float32", "float64")
  end)
end)

describe("custom", function()
  it("gives backward the upstream gradient, the output and the arguments", function()
    local op = neap.custom {
      forward = function(a, factor, b) return a * factor + b end,
      backward = function(upstream, output, a, factor, b)
        return upstream * output * factor, nil, upstream * (a + b)
      end,
    }
    local a, b = leaf(2), leaf(3)
    op(a, 10, b):backward(neap.tensor(2))
    assert.same({ 460, 10 }, { a.grad:item(), b.grad:item() })
  end)

  it("can be differentiated twice", function()
    local exp = neap.custom { forward = neap.exp, backward = function(g, out) return g * out end }
    local x = leaf(1)
    neap.gradients(exp(x), { x }, { create_graph = true })[1]:backward()
    expect.close(math.exp(1), x.grad)
  end)

  it("refuses a gradient of the wrong shape", function()
    local op = neap.custom { forward = neap.sum, backward = function() return neap.ones(3) end }
    expect.error(function() op(leaf { 1, 2 }):backward() end, "[3]", "[2]")
  end)

  it("passes on an error in backward, and recovers", function()
    local op = neap.custom { forward = neap.neg, backward = function() error "no derivative" end }
    local x = leaf(1)
    expect.error(function() op(x):backward() end, "no derivative")
    x:neg():backward()
    assert.equal(-1, x.grad:item())
  end)

  it("needs both functions", function()
    expect.error(function() neap.custom { forward = neap.neg } end, "custom", "backward")
  end)
end)
