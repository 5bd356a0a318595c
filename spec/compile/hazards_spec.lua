-- Plans for sm_90 whose launches share memory, run in the most contrary order that they allow.
local interpret = require "spec.support.interpret"
local neap = require "neap"

local function hold(fn, ...)
  local wanted = { fn(...) }
  for i, got in ipairs { interpret(fn, 2)(...) } do
    assert.is_true(((got - wanted[i]):norm() / wanted[i]:norm()):item() < 1e-5)
  end
end

describe("a kernel that writes over its input", function()
  it("is followed by the other writers of its output", function()
    hold(function(x, w, y)
      local old, new = x:matmul(w), neap.empty(128, 64)
      local early = old:narrow(1, 65, 64):matmul(w)
      new:narrow(1, 1, 64):copy_(old:narrow(1, 1, 64):tanh() * 2)
      local between = new:narrow(1, 1, 64):matmul(w)
      new:narrow(1, 65, 64):copy_(y:matmul(w):tanh())
      return early, between, new:matmul(w)
    end, neap.randn(128, 64) * 0.1, neap.randn(64, 64) * 0.1, neap.randn(64, 64))
  end)

  it("leaves a recurrence's gradients right", function()
    local a, b =
      neap.nn.parameter(neap.randn(64, 64) * 0.1), neap.nn.parameter(neap.randn(64, 64) * 0.1)
    hold(function(x)
      local gates, h, states = neap.linear(x, a), x[1], {}
      for t = 1, 4 do
        h = neap.linear(gates[t]:tanh() * h, b)
        states[t] = h
      end
      return unpack(neap.gradients(neap.linear(neap.stack(states), a):square():mean(), { a, b }))
    end, neap.randn(4, 300, 64))
  end)
end)
