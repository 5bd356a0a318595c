-- SGD, RMSprop and Muon, held to their formulas in plain Lua.
local compare = require "spec.support.compare"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local optim = neap.optim

-- The loss is w² / 2, so a weight is its own gradient.
local function train(opt, weight, steps)
  for _ = 1, steps do
    weight.grad = weight:detach():clone()
    opt:step()
  end
end

-- Each takes one number a step on, and keeps its state in `s`.
local FORMULAS = {
  SGD = function(w, s, o)
    local g, momentum = w + (o.weight_decay or 0) * w, o.momentum or 0
    s.v = s.v and momentum * s.v + (1 - (o.dampening or 0)) * g or g
    return w - (o.lr or 1e-3) * (o.nesterov and g + momentum * s.v or momentum > 0 and s.v or g)
  end,
  RMSprop = function(w, s, o)
    local g, alpha = w + (o.weight_decay or 0) * w, o.alpha or 0.99
    s.square = alpha * (s.square or 0) + (1 - alpha) * g * g
    s.mean = o.centered and alpha * (s.mean or 0) + (1 - alpha) * g or 0
    s.v = (o.momentum or 0) * (s.v or 0) + g / (math.sqrt(s.square - s.mean ^ 2) + (o.eps or 1e-8))
    return w - (o.lr or 1e-2) * s.v
  end,
}

local SETTINGS = {
  { "SGD", {} },
  { "SGD", { lr = 0.1, dampening = 0.5, weight_decay = 0.2 } },
  { "SGD", { lr = 0.1, momentum = 0.9, dampening = 0.3 } },
  { "SGD", { lr = 0.1, momentum = 0.9, nesterov = true, weight_decay = 0.2 } },
  { "RMSprop", {} },
  { "RMSprop", { alpha = 0.9, eps = 0.1, momentum = 0.5, centered = true, weight_decay = 0.2 } },
}

-- Muon changes only the singular values of a matrix whose gradient is itself.
local function muon_values(values, steps, nesterov, adjustment)
  local averages = { 0, 0 }
  for _ = 1, steps do
    local directions = {}
    for i, w in ipairs(values) do
      averages[i] = 0.95 * averages[i] + 0.05 * w
      directions[i] = nesterov and 0.05 * w + 0.95 * averages[i] or averages[i]
    end
    for i, w in ipairs(values) do
      local s = directions[i] / math.sqrt(directions[1] ^ 2 + directions[2] ^ 2)
      for _ = 1, 5 do
        s = 3.4445 * s - 4.775 * s ^ 3 + 2.0315 * s ^ 5
      end
      values[i] = w * (1 - 0.1 * 0.1) - 0.1 * adjustment * s
    end
  end
  return values
end

on_devices("SGD, RMSprop and Muon", function(device)
  local wide = { dtype = "float64", device = device }
  local function parameter(values, dtype)
    return neap.nn.parameter(neap.tensor(values, { dtype = dtype or "float64", device = device }))
  end

  for i, setting in ipairs(SETTINGS) do
    local name, options = unpack(setting)
    it(("%s follows its formula with setting %d"):format(name, i), function()
      local wanted, weight = { 1.5, -0.25 }, parameter { 1.5, -0.25 }
      train(optim[name]({ weight }, options), weight, 6)
      for k = 1, 2 do
        local state = {}
        for _ = 1, 6 do
          wanted[k] = FORMULAS[name](wanted[k], state, options)
        end
      end
      compare.tensors("the weight", weight, neap.tensor(wanted, wide))
    end)
  end

  it("Muon follows its formula for tall and wide matrices", function()
    local left = neap.tensor({ { 1, 2 }, { 2, 1 }, { 2, -2 } }, wide) / 3
    local right = neap.tensor({ { 0.6, 0.8 }, { -0.8, 0.6 } }, wide)
    local function matrix(values) return (left * neap.tensor(values, wide)):matmul(right) end
    local tall, flat = neap.nn.parameter(matrix { 3, 1 }), neap.nn.parameter(matrix({ 3, 1 }):t())
    train(optim.Muon({ tall }, { lr = 0.1 }), tall, 3)
    compare.tensors("tall", tall, matrix(muon_values({ 3, 1 }, 3, true, math.sqrt(1.5))), 1e-10)
    train(
      optim.Muon({ flat }, { lr = 0.1, nesterov = false, adjust_lr_fn = "match_rms_adamw" }),
      flat,
      3
    )
    compare.tensors(
      "wide",
      flat:t(),
      matrix(muon_values({ 3, 1 }, 3, false, 0.2 * math.sqrt(3))),
      1e-10
    )
  end)

  it("Muon moves each matrix of a stack as it would alone", function()
    for _, shape in ipairs { { 3, 5, 2 }, { 3, 2, 5 } } do
      local values = neap.randn(shape, wide) * neap.tensor({ 1, 0, 100 }, wide):view(3, 1, 1)
      local stack = parameter(values:totable())
      train(optim.Muon({ stack }, { lr = 0.1 }), stack, 3)
      for i = 1, 3 do
        local alone = parameter(values[i]:totable())
        train(optim.Muon({ alone }, { lr = 0.1 }), alone, 3)
        compare.tensors("a matrix", stack[i], alone, 1e-10)
      end
    end
  end)

  for _, name in ipairs { "SGD", "RMSprop", "Muon" } do
    local options = { lr = 1e-4, momentum = 0.5 }

    it(name .. " adds up steps too small for a half-precision weight", function()
      local half, full = parameter({ { 1, -2 } }, "bfloat16"), parameter({ { 1, -2 } }, "float32")
      local opt = optim[name]({ half, full }, options)
      half.grad, full.grad = half:detach():clone(), full:detach():clone()
      for _ = 1, 100 do
        opt:step()
      end
      assert.is_true(half:item(1, 1) < 1)
      assert.same(full:to("bfloat16"):totable(), half:totable())
      half:detach():fill_(8)
      opt:step()
      assert.same({ { 8, 8 } }, half:totable())
    end)

    it(name .. " resumes from a state_dict with the same bits", function()
      local weight = parameter({ { 1, -2 }, { 0.5, 3 } }, "float16")
      local opt = optim[name]({ weight }, options)
      train(opt, weight, 3)
      local copy = neap.nn.parameter(weight:clone())
      local resumed = optim[name]({ copy }, options)
      resumed:load_state_dict(opt:state_dict())
      train(opt, weight, 2)
      train(resumed, copy, 2)
      assert.same(
        opt:state_dict()["1.master"]:totable(),
        resumed:state_dict()["1.master"]:totable()
      )
    end)
  end

  it("SGD keeps state only for the groups that have momentum", function()
    local a, b = parameter(1), parameter(1)
    local opt = optim.SGD({ { params = { a } }, { params = { b }, momentum = 0.5 } }, { lr = 0.25 })
    a.grad, b.grad = a:ones_like(), b:ones_like()
    opt:step()
    opt.lr = 0.5
    opt:step()
    assert.same({ 0.25, 0 }, { a:item(), b:item() })
    assert.is_nil(opt:state_dict()["1.momentum_buffer"])
    assert.equal(1.5, opt:state_dict()["2.momentum_buffer"]:item())
  end)

  it("refuse settings that make no sense", function()
    local vector, matrix = { parameter { 1 } }, { parameter { { 1 } } }
    assert.error_matches(
      function() optim.SGD(vector, { nesterov = true }) end,
      "SGD: nesterov needs"
    )
    assert.error_matches(
      function() optim.RMSprop(vector, { alpha = 2 }) end,
      "RMSprop: alpha must be"
    )
    assert.error_matches(function() optim.Muon(vector) end, "Muon takes matrices")
    assert.error_matches(function() optim.Muon(matrix, { adjust_lr_fn = "x" }) end, "is 'x'")
    assert.error_matches(
      function() optim.Muon(matrix, { ns_coefficients = { 1 } }) end,
      "3 numbers"
    )
  end)
end)
