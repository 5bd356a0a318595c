-- Hooks on a tensor's gradient.
local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

on_devices("a tensor's hooks", function(device)
  local function leaf() return neap.tensor({ 1, 2 }, { requires_grad = true, device = device }) end
  local function doubled(g) return g * 2 end

  it("see a leaf's whole gradient of one pass, before it is added", function()
    local x, seen = leaf(), {}
    local handle = x:register_hook(function(g) return g:square() end)
    x:register_hook(function(g) seen[#seen + 1] = g end)
    for _ = 1, 2 do
      (x * 2 + x):sum():backward()
    end
    expect.close({ 18, 18 }, x.grad)
    expect.close({ { 9, 9 }, { 9, 9 } }, neap.stack(seen))
    expect.close({ 9, 9 }, neap.gradients((x * 3):sum(), { x })[1])
    x:backward(neap.full({ 2 }, 2, { device = device }))
    expect.close({ 22, 22 }, x.grad)
    handle:remove()
    x:sum():backward()
    expect.close({ 23, 23 }, x.grad)
  end)

  it("replace the gradient of one result of an op, and may write to it", function()
    local x, other = leaf(), leaf()
    local first, second = (x * 1):chunk(2)
    second:register_hook(function(g) g:mul_(5) end);
    (first + second + other[1]):sum():backward()
    expect.close({ 1, 5 }, x.grad)
    expect.close({ 1, 0 }, other.grad)
  end)

  it("run as soon as a leaf's gradient is whole, and may remove themselves", function()
    local early, late, order, handle = leaf(), leaf(), {}, nil
    local middle = early * 2
    early:register_hook(function() order[#order + 1] = "early" end)
    middle:register_hook(function() order[#order + 1] = "middle" end)
    handle = late:register_hook(function()
      order[#order + 1] = "late"
      handle:remove()
    end);
    (middle * late):sum():backward()
    late:sum():backward()
    assert.same({ "late", "middle", "early" }, order)
    expect.close({ 3, 5 }, late.grad)
  end)

  it("are differentiated with the gradient", function()
    local x = leaf()
    local y = x * 1
    local handle = y:register_hook(function(g) return g * x end)
    local first = neap.gradients(y:square():sum(), { x }, { create_graph = true })[1]
    handle:remove()
    expect.close({ 4, 8 }, neap.gradients(first:sum(), { x })[1])
  end)

  it("outlast a parameter's cast and its freezing", function()
    local layer = neap.nn.Linear(1, 1):to(device)
    local handle = layer.bias:register_hook(doubled)
    layer:to "float64"
    layer.bias.requires_grad = false
    layer.bias.requires_grad = true
    layer.bias:sum():backward()
    handle:remove()
    layer.bias:sum():backward()
    expect.close({ 3 }, layer.bias.grad)
  end)

  it("run once under recompute", function()
    local x = leaf()
    local function body(a)
      x:register_hook(doubled)
      local y = a:square()
      y:register_hook(doubled)
      return y:square()
    end
    neap.recompute(body, x):sum():backward()
    expect.close({ 16, 128 }, x.grad)
  end)

  it("are followed by a compiled function as they come, change and go", function()
    local weight, seen, gain = leaf(), {}, 1
    local function step(x)
      weight.grad = nil
      local y = weight * x
      y:register_hook(function(g) return g * x end)
      y:sum():backward()
      return weight.grad:sum()
    end
    local compiled, three = neap.compile(step), neap.full({}, 3, { device = device })
    assert.equal(18, compiled(three):item())
    local handle = weight:register_hook(function(g)
      seen.g = g
      return g * gain
    end)
    for i = 1, 4 do
      gain = i
      assert.equal(2 * i ^ 3, compiled(three * 0 + i):item())
      expect.close({ i * i, i * i }, seen.g)
    end
    assert.is_true(#neap.explain(step, { three }) > 0)
    local second = weight:register_hook(doubled)
    assert.equal(144, compiled(three):item())
    handle:remove()
    assert.equal(36, compiled(three):item())
    second:remove()
    assert.equal(18, compiled(three):item())
  end)

  it("keep a function from being compiled if a replay would lose them", function()
    local x = leaf()
    local function total(a) (a * 3):sum():backward() end
    local function briefly()
      local handle = x:register_hook(doubled)
      total(x)
      handle:remove()
    end
    expect.error(function() neap.explain(briefly, {}) end, "changes the hooks")
    local compiled = neap.compile(total)
    compiled(x)
    local handle = x:register_hook(doubled)
    compiled(x)
    expect.close({ 9, 9 }, x.grad)
    handle:remove()
    assert.is_true(#neap.explain(total, { x }) > 0)
  end)

  it("are freed by a pass, though they hold their own tensor", function()
    local x, weak = leaf(), setmetatable({}, { __mode = "v" })
    local function forward()
      local y = x + 1
      y:register_hook(function(g) return g * y end)
      weak[1] = y
      return y:sum()
    end
    local loss = forward()
    loss:backward { retain_graph = true }
    loss:backward()
    expect.close({ 4, 6 }, x.grad)
    expect.error(function() loss:backward() end, "hooks were freed", "retain_graph")
    jit.flush() -- a compiled trace may hold the hook
    collectgarbage()
    collectgarbage()
    assert.is_nil(weak[1])
  end)

  it("refuse a constant, and a result unlike the gradient", function()
    expect.error(function() neap.ones(1):register_hook(doubled) end, "does not require")
    for wanted, hook in pairs {
      ["float32 []"] = neap.sum,
      ["float64 [2]"] = function(g) return g:to "float64" end,
      ["gave 3"] = function() return 3 end,
      ["its own"] = function() error "its own" end,
    } do
      local x = leaf()
      x:register_hook(hook)
      expect.error(function() x:sum():backward() end, "hooks_spec.lua", wanted)
      assert.is_nil(x.grad)
    end
  end)
end)
