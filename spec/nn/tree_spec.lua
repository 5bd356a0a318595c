local neap = require "neap"

local nn = neap.nn

describe("a module", function()
  it("prints as a tree, with runs of equal layers once", function()
    local model = nn.module "Net"()
    model.gain = nn.parameter(neap.ones(1))
    model.layers = { nn.Linear(40, 40), nn.Linear(40, 40), nn.Sequential(nn.ReLU()) }
    model.head = nn.Linear(40, 1, { bias = false })
    model.head.owner = model
    assert.matches(
      [[
Net (gain [1])  3,321 parameters
├─ layers.1-2, each: Linear (weight [40, 40], bias [40])  1,640 parameters
├─ layers.3: Sequential
│  └─ 1: ReLU
└─ head: Linear (weight [1, 40])]],
      tostring(model),
      1,
      true
    )
  end)
end)
