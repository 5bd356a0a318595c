local expect = require "spec.support.expect"
local neap = require "neap"

local optim, parameter = neap.optim, neap.nn.parameter

local function gradient_at(step, i) return math.sin(3 * step + i) end

-- The weight that starts at i, after five steps whose rate is lr · step.
local function plain_adam(i, options, is_decoupled)
  local weight, mean, square, beta1, beta2 = i, 0, 0, unpack(options.betas)
  for step = 1, 5 do
    local grad, lr = gradient_at(step, i), options.lr * step
    if is_decoupled then
      weight = weight * (1 - lr * options.weight_decay)
    else
      grad = grad + options.weight_decay * weight
    end
    mean, square = beta1 * mean + (1 - beta1) * grad, beta2 * square + (1 - beta2) * grad ^ 2
    local size = math.sqrt(square / (1 - beta2 ^ step)) + options.eps
    weight = weight - lr * mean / (1 - beta1 ^ step) / size
  end
  return weight
end

local function step_with(opt, weights, value)
  for _, weight in ipairs(weights) do
    weight.grad = weight:full_like(value)
  end
  opt:step()
end

describe("Adam", function()
  local options = { lr = 0.05, betas = { 0.8, 0.9 }, eps = 1e-3, weight_decay = 0.2 }

  for _, name in ipairs { "Adam", "AdamW" } do
    for _, dtype in ipairs { "float64", "float32", "bfloat16", "float16" } do
      it(("as %s follows its formula in %s"):format(name, dtype), function()
        local weight, wanted = parameter(neap.arange(1, 19, { dtype = dtype })), {}
        local opt = optim[name]({ weight }, options)
        for step = 1, 5 do
          opt.lr = options.lr * step
          weight.grad = (neap.arange(1, 19):to "float64" + 3 * step):sin():to(dtype)
          opt:step()
        end
        for i = 1, 19 do
          wanted[i] = plain_adam(i, options, name == "AdamW")
        end
        expect.close(wanted, weight)
      end)
    end
  end

  it("has PyTorch's defaults", function()
    local a, b =
      parameter(neap.ones(1, { dtype = "float64" })), parameter(neap.ones(1):to "float64")
    step_with(optim.Adam { a }, { a }, 1)
    step_with(optim.AdamW { b }, { b }, 1)
    expect.close({ 1 - 1e-3 / (1 + 1e-8) }, a)
    expect.close({ 1 - 1e-5 - 1e-3 / (1 + 1e-8) }, b)
  end)

  it("updates more parameters than one launch takes, of mixed dtypes and layouts", function()
    local weights = { parameter(neap.zeros(3, 2):t()), parameter(neap.zeros(2):to "float64") }
    for i = 3, 150 do
      weights[i] = parameter(neap.zeros(i))
    end
    step_with(optim.Adam(weights, { lr = 0.5 }), weights, 1)
    for _, weight in ipairs(weights) do
      expect.close(weight:full_like(-0.5), weight, 1e-6)
    end
  end)

  it("adds up updates that are too small for a half-precision weight", function()
    local weight = parameter(neap.ones(1, { dtype = "bfloat16" }))
    local opt = optim.Adam({ weight }, { lr = 2 ^ -12 })
    for _ = 1, 256 do
      step_with(opt, { weight }, 1)
    end
    assert.equal(1 - 2 ^ -4, weight:item())
  end)

  it("refuses betas out of range", function()
    local weights = { parameter(neap.ones(1)) }
    expect.error(function() optim.Adam(weights, { betas = { 0.9, 1 } }) end, "Adam", "betas")
    expect.error(function() optim.Adam(weights, { betas = { 0.9 } }) end, "Adam", "beta")
  end)
end)

describe("an optimizer", function()
  local a, b
  before_each(function()
    a, b = parameter(neap.zeros(2)), parameter(neap.zeros(3))
  end)

  it("lets a group override an option, and follow the others", function()
    local opt = optim.Adam { { params = { a }, lr = 0.25 }, { params = { b } } }
    opt.lr = 2
    step_with(opt, { a, b }, 1)
    expect.close({ -0.25, -2 }, neap.stack { a[1], b[1] })
  end)

  it("skips a parameter with no gradient, and counts its steps apart", function()
    local opt = optim.Adam({ a, b }, { lr = 1 })
    step_with(opt, { a }, 1)
    assert.same({ 0, 0, 0 }, b:totable())
    opt:zero_grad()
    assert.is_nil(a.grad)
    step_with(opt, { b }, 1)
    expect.close({ -1, -1 }, neap.stack { a[1], b[1] })
  end)

  it("resumes from its state, bit for bit", function()
    local opt = optim.AdamW({ a }, { lr = 0.1 })
    step_with(opt, { a }, 1)
    local copy, state = parameter(a:clone()), opt:state_dict()
    step_with(opt, { a }, -3)
    local resumed = optim.AdamW { copy }
    resumed:load_state_dict(state)
    step_with(resumed, { copy }, -3)
    assert.same(a:totable(), copy:totable())
  end)

  it("refuses a state that does not fit", function()
    local opt = optim.AdamW { a }
    step_with(opt, { a }, 1)
    local state = opt:state_dict()
    expect.error(function() optim.AdamW({ b }):load_state_dict(state) end, "[2]", "[3]")
    state["1.step"] = nil
    expect.error(function() opt:load_state_dict(state) end, "1.step")
  end)

  it("follows a module that is cast between steps", function()
    local layer = neap.nn.RMSNorm(1)
    local opt = optim.Adam(layer:parameters(), { lr = 0.25 })
    step_with(opt, layer:parameters(), 1)
    step_with(opt, layer:to("float64"):parameters(), 1)
    expect.close({ 0.5 }, layer.weight, 1e-6)
  end)

  it("refuses bad parameters and options", function()
    expect.error(function() optim.AdamW {} end, "AdamW", "no parameters")
    expect.error(function() optim.AdamW { a, b, a } end, "1 and 3")
    expect.error(function() optim.AdamW { a * 2 } end, "leaf")
    expect.error(function() optim.AdamW({ a }, { lr = -1 }) end, "lr", "-1")
    expect.error(function() optim.AdamW { { params = { a }, decay = 0 } } end, "decay")
    expect.error(function() optim.AdamW({ a }).step() end, "colon")
    local opt = optim.AdamW { a }
    opt.lr = 0 / 0
    expect.error(function() opt:step() end, "lr")
  end)
end)
