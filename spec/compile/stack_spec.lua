-- A weight that every time step uses gets its gradient from one GEMM.
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local nn = neap.nn

-- A cell of the user's own, whose batch shrinks.
local function own_cell(on)
  local cell, gate = nn.Linear(40, 40, on), nn.parameter(neap.randn({ 40, 40 }, on) / 8)
  return { cell.weight, gate }, function(x)
    local h, loss = x[1], 0
    for t = 2, #x do
      h = h:narrow(1, 1, t < 5 and 3 or 2)
      h = cell(h):tanh() * h:matmul(gate):sigmoid() + x[t]:narrow(1, 1, #h)
      loss = loss + h:square():sum()
    end
    return loss
  end
end

local function library(class)
  return function(on)
    local model = nn[class](40, 40, { num_layers = 2, device = on.device })
    return model:parameters(), function(x) return model(x):square():sum() end
  end
end

local MODELS = { ["a user's cell"] = own_cell, LSTM = library "LSTM", GRU = library "GRU" }

local function step_of(loss_of, kind)
  return function(x) neap.autocast(kind, loss_of, x):backward() end
end

on_devices("a recurrence's gradients", function(device)
  for name, make in pairs(MODELS) do
    it("match the eager ones for " .. name .. ", and add up over calls", function()
      local parameters, loss_of = make { device = device }
      local x = neap.randn({ 9, 3, 40 }, { device = device })
      local function gradients(wrap, kind)
        local step, all = wrap(step_of(loss_of, kind)), {}
        step(x)
        step(x)
        for i, p in ipairs(parameters) do
          all[i], p.grad = p.grad:flatten() / p.grad:abs():max(), nil
        end
        return neap.cat(all)
      end
      local function plainly(fn) return fn end
      expect.close(gradients(plainly, "float32"), gradients(neap.compile, "float32"), 1e-4)
      local wrap = device == "cpu" and interpret or neap.compile
      expect.close(gradients(plainly, "bfloat16"), gradients(wrap, "bfloat16"), 0.03)
    end)
  end
end)

describe("a plan", function()
  local function count(fn, x, pattern)
    return select(2, tostring(neap.explain(fn, { x }, { target = "sm_90" })):gsub(pattern, ""))
  end

  it("has one GEMM for each weight's gradient, however many time steps there are", function()
    local _, loss_of = own_cell {}
    assert.equal(2, count(step_of(loss_of, "bfloat16"), neap.randn(30, 3, 40), "matmul 40 x"))
  end)

  it("keeps no operands from one backward pass until the next", function()
    local layer = nn.Linear(40, 40)
    local function accumulate(x)
      for i = 1, #x do
        layer(x[i]:sin()):square():sum():backward()
      end
    end
    assert.equal(6, count(accumulate, neap.randn(6, 3, 40), "matmul 40 x"))
  end)
end)
