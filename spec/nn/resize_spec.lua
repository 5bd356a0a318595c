-- What the samples of channel norms, resizing and padding cannot show.
local compare = require "spec.support.compare"
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local nn = neap.nn

local function layers()
  local function pad(mode)
    return function(x) return x:pad(3, 2, 1, { mode = mode }):pad(4, 0, 3, { mode = mode }) end
  end
  return {
    group = nn.GroupNorm(2, 6),
    instance = nn.InstanceNorm2d(6, { affine = true }),
    doubled = nn.Upsample { scale_factor = 2 },
    nearest = nn.Upsample { size = { 13, 5 } },
    bilinear = nn.Upsample { scale_factor = 1.5, mode = "bilinear" },
    bicubic = nn.Upsample { size = 11, mode = "bicubic", align_corners = true },
    global = nn.AdaptiveAvgPool2d(1),
    average = nn.AdaptiveAvgPool2d { 4, 5 },
    maximum = nn.AdaptiveMaxPool2d { 4, 8 },
    reflect = pad "reflect",
    replicate = pad "replicate",
    circular = pad "circular",
  }
end

on_devices("channel norms, resizing and padding", function(device)
  for name in pairs(layers()) do
    it(name .. " gives the same when compiled", function()
      local layer = layers()[name]
      if type(layer) == "table" then layer:to(device) end
      local function step(x)
        local y = layer(x)
        return y, neap.gradients(y:sin():sum(), { x })[1]
      end
      local x = neap.randn({ 2, 6, 9, 16 }, { device = device, requires_grad = true })
      local y, grad = step(x)
      for _, compiled in ipairs { neap.compile(step), device == "cpu" and interpret(step) or nil } do
        local got, got_grad = compiled(x)
        compare.tensors("the result", got, y, 1e-5)
        compare.tensors("the gradient", got_grad, grad, 1e-4)
      end
    end)
  end

  it("InstanceNorm tracks the mean of its samples' statistics", function()
    local norm = nn.InstanceNorm1d(1, { track_running_stats = true, momentum = 1, eps = 0 })
    norm:to(device)(neap.tensor({ { { 1, 3 } }, { { 0, 8 } } }, { device = device }))
    expect.close({ 3 }, norm.running_mean)
    expect.close({ 17 }, norm.running_var)
    expect.close({ { 0, 17 ^ 0.5 } }, norm:eval()(neap.tensor({ { 3, 20 } }, { device = device })))
  end)

  it("adaptive max pooling gives the gradient to the first of equals", function()
    local x = neap.ones({ 1, 2, 3 }, { device = device, requires_grad = true })
    x:adaptive_max_pool2d({ 1, 2 }):sum():backward()
    assert.same({ { { 1, 1, 0 }, { 0, 0, 0 } } }, x.grad:totable())
  end)
end)

describe("under compile", function()
  for name, most in pairs { group = 2, doubled = 1, nearest = 2, bilinear = 3, reflect = 2 } do
    it(("%s and an activation take at most %d launches"):format(name, most), function()
      local layer = layers()[name]
      local function forward(x) return layer(x):silu() end
      local x = neap.randn(8, 6, 32, 32)
      local plan = neap.explain(
        function() return neap.no_grad(forward, x) end,
        {},
        { target = "sm_90" }
      )
      assert(#plan <= most, tostring(plan))
    end)
  end
end)

describe("channel norms, resizing and padding refuse", function()
  local x = neap.ones(1, 3, 4)
  for _, case in ipairs {
    { "group_norm: 3 channels do not divide into 2", x.group_norm, x, 2 },
    { "group_norm: weight has shape [1]", x.group_norm, x, 3, neap.ones(1) },
    { "group_norm: x is int64", x.group_norm, x:to "int64", 3 },
    { "instance_norm: x has shape [1, 3, 1]", x.instance_norm, neap.ones(1, 3, 1) },
    { "GroupNorm: 3 channels", nn.GroupNorm, 2, 3 },
    { "InstanceNorm2d: x has shape [1, 3, 4]", nn.InstanceNorm2d(3), x },
    { "interpolate: needs either", x.interpolate, x, { size = 2, scale_factor = 2 } },
    { "interpolate: mode is 'cubic'", x.interpolate, x, { size = 2, mode = "cubic" } },
    { "'bilinear' needs N, C and 2", x.interpolate, x, { size = 2, mode = "bilinear" } },
    { "no corners", x.interpolate, x, { size = 2, align_corners = true } },
    { "2 entries for 1", x.interpolate, x, { size = { 2, 2 } } },
    { "the new size has 0", x.interpolate, x, { scale_factor = 0.1 } },
    { "x is int64", x.interpolate, x:to "int64", { size = 2, mode = "linear" } },
    { "Upsample: needs either", nn.Upsample },
    { "adaptive_avg_pool3d: x has shape", x.adaptive_avg_pool3d, x, 1 },
    { "an empty dimension", x.adaptive_max_pool1d, neap.ones(2, 0), 1 },
    { "pad: mode is 'wrap'", x.pad, x, 3, 1, 1, { mode = "wrap" } },
    { "cannot add 4 slices", x.pad, x, 3, 4, 0, { mode = "reflect" } },
    { "cannot add 5 slices", x.pad, x, 3, 0, 5, { mode = "circular" } },
    { "takes no value", x.pad, x, 3, 1, 1, { mode = "replicate", value = 2 } },
  } do
    it(case[1], function()
      expect.error(function() case[2](unpack(case, 3)) end, case[1])
    end)
  end
end)
