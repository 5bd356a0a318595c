local expect = require "spec.support.expect"
local neap = require "neap"

describe("changes in place", function()
  local function has_gradients(name, fn)
    it("are followed " .. name, function()
      neap.seed(1)
      local inputs =
        { neap.randn(3, 4, { dtype = "float64" }), neap.randn(4, { dtype = "float64" }) }
      assert.is_true(neap.gradcheck(function(a, b) return fn(a:clone(), b) end, inputs))
    end)
  end

  has_gradients("along a chain", function(a, b) return a:mul_(b):sin_():add_(b):mul_(a) end)

  has_gradients("from a view to its base", function(a, b)
    a[2]:mul_(b)
    a:t()[{ { 1, 4, 2 } }]:exp_()
    return a
  end)

  has_gradients("from a base to an older view", function(a, b)
    local column, spread = a[{ {}, 2 }], a[1]:expand(3, 4)
    a:mul_(b)
    return spread * column:unsqueeze(2)
  end)

  has_gradients("between two views", function(a, b)
    local row, column = a[1], a[{ {}, 1 }]
    row:mul_(b)
    return column
  end)

  has_gradients("into a tensor that required no gradient", function(a, b)
    local buffer = neap.zeros(2, 4, { dtype = "float64" })
    buffer[1] = a[3] * b
    return buffer
  end)

  has_gradients("through an overlapping copy", function(a)
    a[{ { 2, 3 } }] = a[{ { 1, 2 } }]
    return a
  end)

  it("read an overlapping source before they write", function()
    local x = neap.arange(1, 5)
    x[{ { 2, 5 } }]:add_(x[{ { 1, 4 } }])
    assert.same({ 1, 3, 5, 7, 9 }, x:totable())
    local square = neap.tensor { { 1, 2 }, { 3, 4 } }
    assert.same({ { 1, 3 }, { 2, 4 } }, square:copy_(square:t()):totable())
  end)

  it("are refused on a leaf and its views, except under no_grad", function()
    local x = neap.ones(2, { requires_grad = true })
    expect.error(function() x:add_(1) end, "leaf", "no_grad")
    expect.error(function() x[1] = 0 end, "leaf", "no_grad")
    neap.no_grad(x.add_, x, 1)
    assert.same({ 2, 2 }, x:totable())
    assert.is_true(x.is_leaf and x.requires_grad)
  end)

  it("to a saved value fail the backward pass", function()
    local x = neap.ones(2, { requires_grad = true })
    local y = x:exp()
    local loss = y:sum()
    y:detach()[1] = 0
    expect.error(function() loss:backward() end, "exp", "changed in place")
  end)

  it("to a value that was not saved do no harm", function()
    local x, constant = neap.ones(2, { requires_grad = true }), neap.ones(2)
    local loss = (x + constant):sum()
    constant:zero_()
    loss:backward()
    assert.same({ 1, 1 }, x.grad:totable())
  end)

  it("by an optimizer fail a later pass through the old weights", function()
    local weight = neap.nn.parameter(neap.ones(2))
    local opt, loss = neap.optim.AdamW { weight }, weight:square():sum()
    loss:backward { retain_graph = true }
    opt:step()
    expect.error(function() loss:backward() end, "changed in place")
  end)
end)
