local compare = require "spec.support.compare"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local nn = neap.nn

on_devices("BatchNorm", function(device)
  local on = { device = device }
  local function check(got, wanted) compare.tensors("the tensor", got, neap.tensor(wanted)) end

  it("trains on the batch's statistics, and evaluates on their running means", function()
    local norm = nn.BatchNorm1d(2, { eps = 0, momentum = 0.5, device = device })
    norm.weight:detach():fill_(2)
    norm.bias:detach():fill_(1)
    check(norm(neap.tensor({ { 1, 10 }, { 3, 4 } }, on)), { { -1, 3 }, { 3, -1 } })
    check(norm.running_mean, { 1, 3.5 })
    check(norm.running_var, { 1.5, 9.5 })
    check(norm:eval()(neap.tensor({ { 4, 3.5 } }, on)), { { 6 / math.sqrt(1.5) + 1, 1 } })
    check(norm.running_mean, { 1, 3.5 })
    assert.equal(1, norm:state_dict().num_batches_tracked:item())
    assert.equal(2, #norm:parameters())
  end)

  it("normalises each channel of images that lie far from zero", function()
    local norm = nn.BatchNorm2d(3, { affine = false, track_running_stats = false }):eval()
    local y = norm(neap.randn({ 4, 3, 5, 6 }, on) * 3 + 1000)
    assert.same({}, norm:state_dict())
    assert.near(0, y:mean({ 1, 3, 4 }):abs():max():item(), 1e-3)
    check(y:var({ 1, 3, 4 }, { correction = 0 }), { 1, 1, 1 })
  end)

  it("has the gradients of finite differences in both modes", function()
    local wide = { dtype = "float64", device = device }
    local norm = nn.BatchNorm1d(2, { momentum = 0, dtype = "float64", device = device })
    local inputs =
      { neap.randn({ 3, 2, 2 }, wide), neap.randn({ 2 }, wide), neap.randn({ 2 }, wide) }
    local function run(x, weight, bias)
      norm.weight, norm.bias = weight, bias
      return norm(x)
    end
    assert.is_true(neap.gradcheck(run, inputs))
    norm:eval()
    assert.is_true(neap.gradcheck(run, inputs))
  end)

  it("keeps a half-precision input's dtype, with float32 statistics", function()
    local norm, x = nn.BatchNorm2d(2, on), neap.randn({ 4, 2, 3, 3 }, on):to "bfloat16"
    local y = norm(x)
    assert.same({ "bfloat16", "float32" }, { y.dtype, norm.running_var.dtype })
    compare.tensors("y", y, norm(x:to "float32"))
  end)

  it("refuses a bad batch, and leaves its statistics alone", function()
    local norm = nn.BatchNorm1d(2, on)
    assert.error_matches(function() norm(neap.ones({ 1, 2 }, on)) end, "over 1 value a channel")
    assert.error_matches(function() norm(neap.ones({ 4, 1 }, on)) end, "BatchNorm1d: x has shape")
    assert.error_matches(function() norm(neap.ones({ 4, 2 }, on):to "int64") end, "x is int64")
    assert.same({ 0, 0 }, norm.running_mean:totable())
  end)
end)
