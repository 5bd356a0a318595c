-- What a function given to recompute changes, it changes once.
local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local nn = neap.nn

local function directly(fn, ...) return fn(...) end

local function nested(fn, ...)
  return neap.recompute(function(...) return neap.recompute(fn, ...):sin():asin() end, ...)
end

local function as_method(model, x) return neap.recompute(model.forward, model, x) end

on_devices("state under recompute", function(device)
  local on = { device = device }

  -- Each gives a model, whose buffers and gradients are compared after a few steps.
  local MODELS = {}

  function MODELS.batch_norm() return nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.3), nn.Tanh()) end

  function MODELS.shared_batch_norm()
    local norm = nn.BatchNorm1d(3)
    return nn.Sequential(norm, nn.Tanh(), norm, nn.Tanh())
  end

  local function with_buffer(forward)
    return function()
      local Layer = nn.module "Layer"
      Layer.forward = forward
      local layer = Layer()
      layer.weight, layer.buffer = nn.parameter(neap.randn(3)), neap.ones(2, 3)
      return layer
    end
  end

  MODELS.counter = with_buffer(function(self, x)
    self.buffer:add_(1)
    return (x * self.weight):tanh()
  end)

  MODELS.updated_and_used = with_buffer(function(self, x)
    local before = self.buffer:sum(1)
    self.buffer:mul_(0.5):add_(x:detach():mean(1))
    return (x * self.weight * before * self.buffer:sum(1) / 8):tanh()
  end)

  MODELS.reassigned = with_buffer(function(self, x)
    self.calls, self.buffer = (self.calls or 0) + 1, self.buffer * 0.5 + x:detach():mean(1)
    return (x * self.weight * self.buffer[1] / self.calls):tanh()
  end)

  MODELS.written_in_part = with_buffer(function(self, x)
    self.buffer[2]:add_(neap.rand(3, on))
    self.buffer:index_add_(
      1,
      neap.ones(1, { dtype = "int64", device = device }),
      x:detach():narrow(1, 1, 1)
    )
    return (x * self.weight * self.buffer[2] * self.buffer[1] / 8):tanh()
  end)

  local function trained(make, run, wrap, passes)
    neap.seed(3)
    local model, results = make():to(device), {}
    local step = wrap(function(x)
      local loss = 0
      for i = 1, passes do
        loss = run(model, x * i):square():sum() + loss
      end
      loss:backward()
    end)
    for _ = 1, 3 do
      local x = neap.randn(5, 3, { device = device, requires_grad = true })
      step(x)
      results[#results + 1] = x.grad
    end
    for _, parameter in ipairs(model:parameters()) do
      results[#results + 1] = parameter.grad
    end
    for name, x in pairs(model:state_dict()) do
      results[name] = x
    end
    results.next_draw = neap.rand(2, on)
    return results
  end

  local function as_it_is(fn) return fn end

  for name, make in pairs(MODELS) do
    for how, wrap in pairs { eager = as_it_is, compiled = neap.compile } do
      it(("is as without it, for %s, %s"):format(name, how), function()
        for passes = 1, name == "written_in_part" and 1 or 2 do
          local wanted = trained(make, directly, as_it_is, passes)
          for _, run in ipairs { neap.recompute, nested, as_method } do
            for key, x in pairs(trained(make, run, wrap, passes)) do
              expect.close(wanted[key], x, 2e-3)
            end
          end
        end
      end)
    end
  end

  it(
    "keeps a module's fields as the first run left them, and reads them as it found them",
    function()
      local layer = with_buffer(function(self, x)
        self.calls, self.buffer = (self.calls or 0) + 1, self.buffer * 2
        return x:square() * self.buffer[1] * self.calls * self.gain
      end)():to(device)
      local x = neap.ones(3, { device = device, requires_grad = true })
      layer.gain = 1
      local y = neap.recompute(layer, x)
      layer.gain = 10
      y:sum():backward()
      assert.same({ 1, 10, 2 }, { layer.calls, layer.gain, layer.buffer:item(1, 1) })
      assert.same({ 4, 4, 4 }, x.grad:totable())
    end
  )

  it("counts once in a compiled function that it calls", function()
    local count, x = neap.zeros(1, on), neap.ones(1, { device = device, requires_grad = true })
    local tick = neap.compile(function() count:add_(1) end)
    neap.recompute(function() return x:sin(), tick() end):backward()
    assert.equal(1, count:item())
  end)

  it("lets the function change its argument in place", function()
    local x = neap.ones(1, { device = device, requires_grad = true })
    local h = x * 1
    neap.recompute(function(y) return y:mul_(3):square() end, h):backward { retain_graph = true }
    assert.same({ 3, 18 }, { h:item(), x.grad:item() })
    assert.equal(3, neap.gradients(h, { x })[1]:item())
  end)

  it("refuses a tensor that was written in part, and has changed since", function()
    local rows, x = neap.ones(2, on), neap.ones(1, { device = device, requires_grad = true })
    local y = neap.recompute(
      function() return (x * rows[1]:add_(1):clone() * rows[2]:clone()):sin() end
    )
    rows[2] = 5
    expect.error(function() y:backward() end, "changed in place")
  end)

  it("keeps no earlier step's graph through a module that stores a result", function()
    local layer = with_buffer(function(self, x)
      self.last = (x * self.weight):sin()
      return self.last
    end)():to(device)
    local function live_after(steps)
      for _ = 1, steps do
        neap.recompute(layer, neap.ones(4096, 3, on))
      end
      for _ = 1, 6 do
        collectgarbage()
      end
      return neap.memory(device).live
    end
    assert.is_true(live_after(2) + 2 ^ 17 > live_after(30))
  end)
end)
