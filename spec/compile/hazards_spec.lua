-- Plans for sm_90 whose launches share memory, run in the most contrary order that they allow.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local expect = require "spec.support.expect"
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

describe("a plan larger than one allocation", function()
  it("lies in several, and gives the same results and gradients", function()
    local cpu, ops = capabilities "cpu", core.ops
    local whole, empty, PIECE = cpu.largest_allocation, ops.empty, 64 * 1024
    finally(function()
      cpu.largest_allocation, ops.empty = whole, empty
    end)
    local layers = {}
    for i, width in ipairs { 64, 96, 50, 80, 64, 72 } do
      layers[2 * i - 1] = neap.nn.Linear(i > 1 and layers[2 * i - 3].weight:size(1) or 64, width)
      layers[2 * i] = neap.tanh
    end
    local model = neap.nn.Sequential(layers)
    local function step(x)
      for _, parameter in ipairs(model:parameters()) do
        parameter.grad = nil
      end
      local loss = model(x):square():mean()
      loss:backward()
      return loss
    end
    local function outcome(fn, x)
      local parts = { fn(x):reshape(1) }
      for i, parameter in ipairs(model:parameters()) do
        parts[i + 1] = parameter.grad:flatten()
      end
      return neap.cat(parts, 1)
    end
    local function hold_twice(compiled)
      for _ = 1, 2 do
        local x = neap.randn(90, 64)
        expect.close(outcome(step, x), outcome(compiled, x))
      end
    end
    cpu.largest_allocation = PIECE
    hold_twice(interpret(step, 2))
    local total = 0
    function ops.empty(dtype, device, bytes, ...)
      if dtype == "uint8" then
        assert(bytes <= PIECE, "an arena is too large")
        total = total + bytes
      end
      return empty(dtype, device, bytes, ...)
    end
    hold_twice(neap.compile(step))
    assert.is_true(total > PIECE)
  end)
end)
