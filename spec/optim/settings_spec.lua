-- The fields of an optimizer and its groups.
local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local optim = neap.optim

describe("an optimizer's fields", function()
  local function made(name) return optim[name] { neap.nn.parameter(neap.ones(2, 2)) } end

  for _, case in ipairs {
    { "SGD", "learning_rate", "lr" },
    { "SGD", "learningRate", "lr" },
    { "SGD", "LR", "lr" },
    { "SGD", "momentun", "momentum" },
    { "SGD", "weightDecay", "weight_decay" },
    { "AdamW", "wieght_decay", "weight_decay" },
    { "AdamW", "wd", "weight_decay" },
    { "AdamW", "beta_1", "betas" },
    { "AdamW", "momentum", "betas" },
    { "Adam", "epsilon", "eps" },
    { "RMSprop", "rho", "alpha" },
    { "Muon", "ns_step", "ns_steps" },
  } do
    local name, wrong, right = unpack(case)
    it(("%s refuses %s, and names %s"):format(name, wrong, right), function()
      local opt = made(name)
      for _, owner in ipairs { opt, opt.groups[1] } do
        expect.error(function() owner[wrong] = 0 end, "settings_spec", wrong, "'" .. right .. "'")
        assert.is_nil(owner[wrong])
      end
    end)
  end

  it("refuses options that it lacks, and a closure for a step", function()
    expect.error(function() made("Adam").amsgrad = true end, "amsgrad", "betas, eps")
    expect.error(function() made("SGD").eps = 0.1 end, "eps", "dampening")
    expect.error(function() made("SGD").groups[1].lr_scale = 0.1 end, "lr_scale")
    expect.error(function() made("SGD"):step(print) end, "step", "no argument")
  end)

  it("shares no default with another optimizer", function()
    made("AdamW").betas[1], made("Muon").ns_coefficients[1] = 0.5, 1
    assert.same({ 0.9, 3.4445 }, { made("AdamW").betas[1], made("Muon").ns_coefficients[1] })
  end)

  it("follows parameters and groups that are added", function()
    for _, wrap in ipairs { function(fn) return fn end, neap.compile } do
      local opt, a, b =
        made "SGD", neap.nn.parameter(neap.zeros(1)), neap.nn.parameter(neap.zeros(1))
      local step = wrap(function()
        opt:zero_grad()
        neap.add(a, b):sum():backward()
        opt:step()
      end)
      opt.lr, opt.momentum = 1, 1
      step()
      table.insert(opt.groups[1].params, a)
      table.insert(opt.groups, { params = { b }, lr = 2 })
      opt:load_state_dict(opt:state_dict())
      step()
      step()
      assert.same({ -3, -6 }, { a:item(), b:item() })
      assert.equal(2, opt:state_dict()["3.momentum_buffer"]:item())
      table.insert(opt.groups, { params = { a } })
      expect.error(step, "2 and 4 are the same tensor")
    end
  end)

  it("holds the user's own", function()
    for _, name in ipairs { "SGD", "AdamW", "RMSprop", "Muon" } do
      local opt = made(name)
      for key in ("name steps epoch base_lr initial_lr best loss _lr schedule"):gmatch "%S+" do
        opt[key], opt.groups[1][key] = 1, 2
        assert.same({ 1, 2 }, { opt[key], opt.groups[1][key] })
      end
    end
  end)
end)

on_devices("lr_scale", function(device)
  local a, b, opt
  before_each(function()
    a = neap.nn.parameter(neap.zeros(1, { device = device }))
    b = neap.nn.parameter(neap.zeros(1, { device = device }))
    opt = optim.SGD({ { params = { a } }, { params = { b }, lr = 8 } }, { lr = 1 })
  end)

  local function step()
    opt:zero_grad()
    neap.add(a, b):sum():backward()
    opt:step()
  end

  it("multiplies every group's rate", function()
    opt.lr, opt.lr_scale = 2, 0.25
    step()
    assert.same({ -0.5, -2 }, { a:item(), b:item() })
    opt.lr_scale = -1
    expect.error(step, "lr_scale", "-1")
  end)

  it("is read at each call of one recording", function()
    local plans, plan_of = 0, require "neap.compile.plan"
    local compiled = require "neap.compile.cache"(step, function(trace)
      plans = plans + 1
      return plan_of(trace, require "neap.compile.stages"(trace.steps), 0)
    end)
    for _, scale in ipairs { 1, 0.5, 0, 0.25 } do
      opt.lr_scale = scale
      compiled()
    end
    assert.same({ -1.75, -14, 1 }, { a:item(), b:item(), plans })
    neap.compile(function() opt.lr_scale = 3 end)()
    assert.equal(3, opt.lr_scale)
  end)

  it("is kept by state_dict, and is 1 in a state without it", function()
    local state = optim.SGD({ a, b }, { lr_scale = 0.5 }):state_dict()
    opt:load_state_dict(state)
    assert.equal(0.5, opt.lr_scale)
    state.lr_scale = nil
    opt:load_state_dict(state)
    assert.equal(1, opt.lr_scale)
  end)
end)
