local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local orthogonal_ = neap.nn.init.orthogonal_

on_devices("nn.init.orthogonal_", function(device)
  local function weight(...) return neap.nn.parameter(neap.zeros({ ... }, { device = device })) end

  it("makes the rows of a wide weight orthogonal, with the gain as their length", function()
    local rows = orthogonal_(weight(5, 2, 3), { gain = 3 }):flatten(2)
    expect.close(9 * neap.eye(5), rows:matmul_bt(rows))
  end)

  it("does so for the columns of a tall one", function()
    local tall = orthogonal_(weight(40, 33))
    expect.close(neap.eye(33), tall:t():matmul(tall))
  end)

  it("refuses a vector and integers", function()
    expect.error(function() orthogonal_(weight(4)) end, "orthogonal_", "2 dimensions")
    expect.error(function() orthogonal_(weight(2, 2):to "int32") end, "orthogonal_", "int32")
  end)
end)
