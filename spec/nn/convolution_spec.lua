local capabilities = require "neap.base.capabilities"
local compare = require "spec.support.compare"
local libraries = require "neap.base.libraries"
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

  it(
    "ConvTranspose2d undoes Conv2d's change of shape, with its weight the other way round",
    function()
      local options = { stride = 2, padding = 1, output_padding = { 1, 0 }, groups = 2 }
      local up, x = nn.ConvTranspose2d(4, 6, 3, options):to(device), neap.randn({ 2, 4, 3, 5 }, on)
      assert.same(
        { { 4, 3, 3, 3 }, { 6 }, { 2, 6, 6, 9 } },
        { up.weight.shape, up.bias.shape, up(x).shape }
      )
      compare.tensors("y", up(x), neap.conv_transpose2d(x, up.weight, up.bias, options))
    end
  )

  it("the layers for volumes give contiguous results", function()
    local net = nn.Sequential(
      nn.Conv3d(2, 4, 3),
      nn.BatchNorm3d(4),
      nn.ConvTranspose3d(4, 3, { 1, 2, 3 }),
      nn.MaxPool3d(2),
      nn.AvgPool3d { 1, 1, 2 }
    )
    local y = net:to(device)(neap.randn({ 2, 2, 6, 7, 8 }, on))
    assert.same({ { 2, 3, 2, 3, 2 }, true }, { y.shape, y:is_contiguous() })
  end)

  it("has kernels that give what GEMMs on an unfolded copy do", function()
    local can, find = capabilities(neap.ones(1, on).device), libraries.find
    local needed, plain = can.needs_cudnn, dofile "lua/neap/ops/convolution.lua"
    local settings = neap.cuda.set_matmul { tf32 = true } -- or float32 would not go to cuDNN
    finally(function()
      can.needs_cudnn, libraries.find = needed, find
      neap.cuda.set_matmul(settings)
    end)
    for name, groups in pairs { conv2d = 2, conv_transpose2d = 1 } do
      local leaf = { device = device, requires_grad = true }
      local x, weight = neap.randn({ 3, 16, 9, 7 }, leaf), neap.randn({ 16, 8, 3, 2 }, leaf)
      local options = { stride = { 2, 1 }, padding = 1, dilation = { 1, 2 }, groups = groups }
      local function run(op)
        local y = op(x, weight, nil, options)
        return { y, unpack(neap.gradients(y:square():sum(), { x, weight })) }
      end
      can.needs_cudnn, libraries.find = true, function() end
      local wanted = run(plain[name])
      can.needs_cudnn, libraries.find = needed, find
      for i, got in ipairs(run(neap[name])) do
        compare.tensors(name, got, wanted[i], 2 ^ -8)
      end
    end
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
