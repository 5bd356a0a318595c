local on_devices = require "spec.support.on_devices"
local process = require "spec.support.process"

on_devices("examples/custom_op.lua", function(device)
  it("solves, checks its gradient and learns", function()
    local output, status = process.run { "examples/custom_op.lua", "--device", device }
    assert.equal(0, status, output)
    assert.matches("solve(10) = 2.0000", output, 1, true)
    assert.matches("learned gain 3.0000", output, 1, true)
  end)
end)
