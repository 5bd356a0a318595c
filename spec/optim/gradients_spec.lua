local expect = require "spec.support.expect"
local neap = require "neap"

local optim = neap.optim

local function with_gradient(values)
  local grad = neap.tensor(values)
  local weight = neap.nn.parameter(grad:zeros_like())
  weight.grad = grad
  return weight
end

describe("clip_grad_norm", function()
  it("scales all the gradients to the limit, and returns the norm that they had", function()
    local a, b, idle = with_gradient { 3, 4 }, with_gradient(12), neap.nn.parameter(neap.ones(1))
    assert.equal(13, optim.clip_grad_norm({ a, idle, b, a }, 6.5):item())
    expect.close({ 1.5, 2 }, a.grad)
    expect.close(6, b.grad)
  end)

  it("leaves small gradients alone", function()
    local weight = with_gradient { 3, 4 }
    assert.equal(5, optim.clip_grad_norm({ weight }, 6):item())
    assert.same({ 3, 4 }, weight.grad:totable())
  end)

  it("takes more tensors than one launch does", function()
    local weights = {}
    for i = 1, 400 do
      weights[i] = with_gradient(1)
    end
    assert.equal(20, optim.clip_grad_norm(weights, 1):item())
    expect.close(0.05, weights[400].grad)
  end)

  it(
    "gives 0 with no gradients",
    function() assert.equal(0, optim.clip_grad_norm({}, 1):item()) end
  )
end)

describe("accumulate", function()
  it("gives the loss and gradients of the whole batch", function()
    neap.seed(1)
    local layer, batches = neap.nn.Linear(3, 2), neap.randn(4, 5, 3)
    local loss = layer(batches):square():mean()
    local wanted = neap.gradients(loss, { layer.weight })[1]
    expect.close(
      loss,
      optim.accumulate(4, function(i) return layer(batches[i]):square():mean() end)
    )
    expect.close(wanted, layer.weight.grad)
  end)
end)
