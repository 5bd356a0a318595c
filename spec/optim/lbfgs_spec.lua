local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local WOLFE = { line_search_fn = "strong_wolfe" }

on_devices("LBFGS", function(device)
  local function leaf(values)
    return neap.tensor(values, { dtype = "float64", device = device, requires_grad = true })
  end

  local function closure_of(opt, loss_of)
    return function()
      opt:zero_grad()
      local loss = loss_of()
      loss:backward()
      return loss
    end
  end

  local function rosenbrock(options)
    local x, y = leaf(-1.2), leaf { 1 }
    local opt = neap.optim.LBFGS({ x, y, leaf { 7, 8 } }, options)
    return opt,
      closure_of(opt, function() return (100 * (y - x ^ 2) ^ 2 + (1 - x) ^ 2):sum() end),
      x,
      y
  end

  it("finds the floor of Rosenbrock's valley, and returns the first loss", function()
    local opt, closure, x, y = rosenbrock(WOLFE)
    expect.close(24.2, opt:step(closure))
    for _ = 1, 3 do
      neap.scope(opt.step, opt, closure)
    end
    expect.close(1, x, 1e-4)
    expect.close({ 1 }, y, 1e-4)
  end)

  it("solves least squares with fixed steps and a compiled closure", function()
    local a, w = neap.randn(20, 3, { dtype = "float64", device = device }), leaf { 0, 0, 0 }
    local b, opt = a:matmul(leaf({ 1, -2, 3 }):detach()), neap.optim.LBFGS { w }
    opt:step(neap.compile(closure_of(opt, function() return neap.mse_loss(a:matmul(w), b) end)))
    expect.close({ 1, -2, 3 }, w, 1e-4)
  end)

  it("backs away from a loss of NaN", function()
    local x = leaf(0.5)
    local opt = neap.optim.LBFGS({ x }, WOLFE)
    opt:step(closure_of(opt, function() return 50 * x - x:log() end))
    expect.close(0.02, x, 1e-4)
  end)

  it("resumes from its state to the same bits", function()
    local options = { line_search_fn = "strong_wolfe", max_iter = 5, history_size = 3 }
    local opt, closure, x, y = rosenbrock(options)
    opt:step(closure)
    local other, other_closure, other_x, other_y = rosenbrock(options)
    other:load_state_dict(opt:state_dict())
    neap.no_grad(function() return other_x:copy_(x), other_y:copy_(y) end)
    local broken = opt:state_dict()
    broken["changes.1"] = nil
    expect.error(function() other:load_state_dict(broken) end, "changes.1")
    opt:step(closure)
    other:step(other_closure)
    assert.same({ x:item(), y:item() }, { other_x:item(), other_y:item() })
    assert.is_nil(opt:state_dict()["moves.4"])
  end)

  it("refuses what it cannot do", function()
    local opt, closure = rosenbrock()
    expect.error(function() opt:step() end, "lbfgs_spec.lua", "closure must be a function")
    expect.error(function()
      opt:step(function() end)
    end, "the closure's result")
    expect.error(function()
      neap.compile(function() opt:step(closure) end)()
    end, "compile")
    expect.error(function() rosenbrock { line_search_fn = "armijo" } end, "'armijo'")
    expect.error(
      function() neap.optim.LBFGS { { params = { leaf(1) } }, { params = { leaf(1) } } } end,
      "one group"
    )
    expect.error(
      function() neap.optim.LBFGS { neap.ones(1, { dtype = "bfloat16" }) } end,
      "bfloat16"
    )
  end)
end)
