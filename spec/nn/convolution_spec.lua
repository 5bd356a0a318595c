local compare = require "spec.support.compare"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local nn = neap.nn

on_devices("convolution and pooling layers", function(device)
  local on = { device = device }

  it("Conv2d passes on its options, and starts within 1 / sqrt(fan in)", function()
    local options = { stride = { 2, 1 }, padding = 1, dilation = { 1, 2 }, groups = 2 }
    local conv, x = nn.Conv2d(4, 16, { 3, 2 }, options):to(device), neap.randn({ 2, 4, 7, 6 }, on)
    assert.same({ 16, 2, 3, 2 }, conv.weight.shape)
    assert.near(0.95, conv.weight:abs():max():item() * math.sqrt(12), 0.05)
    compare.tensors("y", conv(x), neap.conv2d(x, conv.weight, conv.bias, options))
  end)

  it("Conv1d keeps the length with padding 'same', and may have no bias", function()
    local conv = nn.Conv1d(1, 1, 2, { padding = "same", bias = false, device = device })
    conv:load_state_dict { weight = neap.tensor { { { 1, 10 } } } }
    assert.same({ { 21, 32, 3 } }, conv(neap.tensor({ { 1, 2, 3 } }, on)):totable())
  end)

  it("pools step by their size unless told otherwise", function()
    local x = neap.tensor({ { 1, 3, 2, 6 }, { 5, 7, 0, 4 } }, on)
    assert.same({ { 3, 6 }, { 7, 4 } }, nn.MaxPool1d(2)(x):totable())
    assert.same({ { 0.5, 2.5, 3 }, { 2.5, 3.5, 2 } }, nn.AvgPool1d(2, { padding = 1 })(x):totable())
    assert.same({ { { 7, 7, 6 } } }, nn.MaxPool2d(2, { stride = 1 })(x:unsqueeze(1)):totable())
    assert.same({ { { 4, 3 } } }, nn.AvgPool2d(2)(x:unsqueeze(1)):totable())
  end)

  it("the first of equals takes a max pool's gradient, and padding never does", function()
    local x = neap.full({ 1, 2, 2 }, -math.huge, { device = device, requires_grad = true })
    x:max_pool2d(3, { stride = 1, padding = 1 }):backward(neap.ones({ 1, 2, 2 }, on))
    assert.same({ { { 4, 0 }, { 0, 0 } } }, x.grad:totable())
  end)

  it("autocast gives half-precision results and float32 gradients", function()
    local conv, x = nn.Conv2d(3, 4, 3, on), neap.randn({ 2, 3, 6, 6 }, on)
    local y = neap.autocast("bfloat16", conv, x)
    assert.equal("bfloat16", y.dtype)
    compare.tensors("y", y, conv(x))
    local wanted = neap.gradients(conv(x):square():sum(), conv:parameters())
    for i, grad in ipairs(neap.gradients(y:square():sum(), conv:parameters())) do
      assert.equal("float32", grad.dtype)
      compare.tensors("a gradient", grad, wanted[i], 2 ^ -5)
    end
  end)
end)

describe("convolution layers", function()
  it("refuse sizes and groups that do not fit", function()
    assert.error_matches(function() nn.Conv2d(3, 4, 3, { groups = 2 }) end, "Conv2d: 3 inputs")
    assert.error_matches(function() nn.Conv1d(3, 4, { 3, 3 }) end, "Conv1d: size has 2 numbers")
    assert.error_matches(function() nn.MaxPool2d(0) end, "MaxPool2d: size must be")
  end)
end)
