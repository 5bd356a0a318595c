-- What the compiler makes of float8.
local gpu = require "spec.support.gpu"
local interpret = require "spec.support.interpret"
local neap = require "neap"

local function leaf(x)
  x.requires_grad = true
  return x
end

local function names_of(fn, target, ...)
  local names = {}
  for i, row in ipairs(neap.explain(fn, { ... }, { target = target })) do
    names[i] = row.name
  end
  return table.concat(names, "; ")
end

local function count(text, pattern) return select(2, text:gsub(pattern, "")) end

local function check_casts(device, compile)
  local halves = neap.arange(0, 65535):to("int16"):to_bytes()
  local x = neap.from_bytes(halves, { dtype = "bfloat16" }):to "float32"
  x = neap.cat { x, x * (1 + 2 ^ -23), x * (1 - 2 ^ -24), x:narrow(1, 1, 3) } -- ties, and their neighbours
  local function bytes(y) return y:isnan():where(0.3, y):to_bytes() end
  for _, kind in ipairs { "float8_e4m3", "float8_e5m2" } do
    local function run(a, stored)
      return a:neg():to(kind), a:to(kind):to "float32", stored:to("float32"):neg()
    end
    local wanted = { run(x, x:to(kind)) }
    for i, found in ipairs { compile(run)(x:to(device), x:to(kind):to(device)) } do
      assert.is_true(bytes(found:to "float32") == bytes(wanted[i]:to "float32"), kind .. i)
    end
  end
end

-- Three layers share an input, and two passes add to their gradients.
local function shared_layers(device)
  neap.seed(1)
  local weights = {}
  for i, rows in ipairs { 256, 512, 256 } do
    weights[i] = leaf(neap.randn({ rows, 256 }):to(device))
  end
  local function layers(x)
    local a, b, c = x:linear(weights[1]), x:linear(weights[2]), x:linear(weights[3])
    return a:sum(2) * b:sum(2) * c:sum(2)
  end
  return function(inputs)
    local gradients = {}
    for _, weight in ipairs(weights) do
      weight.grad = nil
    end
    for pass = 1, 2 do
      neap.autocast("float8", layers, inputs[pass]):sum():backward()
    end
    for i, weight in ipairs(weights) do
      gradients[i] = weight.grad:clone()
    end
    return gradients
  end,
    neap.randn({ 2, 128, 256 }):to(device)
end

local function check_shared_layers(device, compile)
  local step, inputs = shared_layers(device)
  local compiled = compile(step)
  for _ = 1, 3 do
    local wanted = step(inputs:mul_(3))
    for i, found in ipairs(compiled(inputs)) do
      assert.near(0, ((found - wanted[i]):norm() / wanted[i]:norm()):item(), 5e-3)
    end
  end
end

-- A training step, and its weights.
local function training(device)
  neap.seed(1)
  local up, down =
    leaf(neap.randn({ 512, 256 }):to(device)), leaf(neap.randn({ 256, 512 }):to(device))
  local x, opt = neap.randn({ 128, 256 }):to(device), neap.optim.SGD({ up, down }, { lr = 2 ^ -6 })
  local function network() return x:linear(up):relu():linear(down) end
  return function()
    opt:zero_grad()
    local y = neap.autocast("float8", network)
    y:backward(y:detach():sign())
    opt:step()
    return y:detach()
  end,
    up
end

local function check_training(device, compile)
  local results = {}
  for i, make in ipairs { function(step) return step end, compile } do
    local step, weight = training(device)
    step, results[i] = make(step), {}
    for turn = 1, 5 do
      if turn == 4 then weight:detach():neg_() end
      results[i][turn] = step():to "float32"
    end
  end
  for turn, wanted in ipairs(results[1]) do
    assert.near(0, ((results[2][turn] - wanted):norm() / wanted:norm()):item(), 5e-3, turn)
  end
end

describe("a GPU's plan for float8", function()
  it("casts as the op does", function() check_casts("cpu", interpret) end)

  it("fuses a cast on the cards that have the instruction", function()
    local function round(a) return a:exp():to "float8_e4m3" end
    assert.equal("exp+cast", names_of(round, "sm_89", neap.zeros { 64 }))
    assert.equal("exp; cast", names_of(round, "sm_80", neap.zeros { 64 }))
  end)

  it("rounds each tensor in the kernel that makes it", function()
    local x = leaf(neap.zeros({ 4096, 512 }, { dtype = "bfloat16" }))
    local up, down = leaf(neap.zeros { 2048, 512 }), leaf(neap.zeros { 512, 1024 })
    local function block()
      local gate, value = neap.linear(x:rms_norm(), up):chunk(2, -1)
      return neap.linear(gate:swiglu(value), down)
    end
    local function step() neap.autocast("float8", block):square():sum():backward() end
    local names = names_of(step, "sm_90")
    for _, maker in ipairs { "rms_norm", "swiglu", "swiglu_backward[%w_+]*" } do
      assert.matches(maker .. "%+float8_round", names)
    end
    assert.same({ 6, 6 }, { count(names, "scaled_linear"), count(names, "float8_transpose") })
    assert.is_true(count(names, ";") < 20, names)
  end)

  it("rounds a tensor once, joins GEMMs that share it, and adds into gradients", function()
    local step, inputs = shared_layers "cpu"
    local names = names_of(step, "sm_90", inputs)
    assert.equal(2, count(names, "scaled_linear 128 x 256 x 1024"), names)
    assert.equal(2 + 6, count(names, "scaled_linear"))
    assert.equal(2 + 6, count(names, "float8_transpose"))
    assert.equal(0, count(names, "add"), names)
    check_shared_layers("cpu", interpret)
    check_shared_layers("cpu", neap.compile)
  end)

  it("trains as eager code does", function() check_training("cpu", interpret) end)

  it("rounds a tensor again once it has changed", function()
    local w, other = neap.randn { 256, 256 }, neap.randn { 256, 256 }
    local function run(x, a, b)
      local first = x:linear(a)
      b:mul_(3)
      local second = x:linear(b)
      a:add_(1)
      x:mul_(5)
      return first, second, x:linear(a)
    end
    local x = neap.randn { 128, 256 }
    local wanted = { neap.autocast("float8", run, x:clone(), w:clone(), other:clone()) }
    for i, found in ipairs { neap.autocast("float8", interpret(run), x, w, other) } do
      assert.is_true(found:eq(wanted[i]):all():item(), i)
    end
  end)
end)

describe("#cuda float8 under compile", function()
  if not gpu.device then return pending(gpu.absent) end

  it("casts as the op does", function() check_casts(gpu.device, neap.compile) end)

  it("trains as eager code does", function() check_training(gpu.device, neap.compile) end)

  it(
    "gives eager's gradients for layers that share an input",
    function() check_shared_layers(gpu.device, neap.compile) end
  )
end)
