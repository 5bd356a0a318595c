local expect = require "spec.support.expect"
local optim = require("neap").optim

describe("schedules:", function()
  it("trapezoid_schedule rises, holds, and falls so that the last step still counts", function()
    local rate, rates = optim.trapezoid_schedule(4, 8, { warmup = 2, decay = 3 }), {}
    for step = 1, 10 do
      rates[step] = rate(step)
    end
    assert.same({ 2, 4, 4, 4, 4, 3, 2, 1, 0, 0 }, rates)
    assert.equal(2, optim.trapezoid_schedule(3, 2, { final = 1 })(2))
  end)

  it("a warm-up rises in a line, and stays", function()
    local rate = optim.warmup_schedule(2, 4)
    assert.same({ 0.5, 1, 2, 2 }, { rate(1), rate(2), rate(4), rate(100) })
    assert.equal(2, optim.warmup_schedule(2, 0)(1))
  end)

  it("a cosine warms up, falls to its final rate, and stays", function()
    local rate = optim.cosine_schedule(3, 40, { warmup = 10, final = 1 })
    for step, wanted in pairs { [5] = 1.5, [10] = 3, [20] = 2.5, [25] = 2, [40] = 1, [99] = 1 } do
      assert.near(wanted, rate(step), 1e-12)
    end
  end)

  it("a cosine with no warm-up starts at its peak", function()
    local rate = optim.cosine_schedule(3, 5)
    assert.same({ 3, 0 }, { rate(1), rate(5) })
  end)

  it("steps count from 1", function()
    expect.error(function() optim.cosine_schedule(1, 10)(0) end, "step", "above 0")
  end)
end)
