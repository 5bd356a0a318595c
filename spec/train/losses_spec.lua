local expect = require "spec.support.expect"
local neap = require "neap"

local train = neap.train

local function leaf(values) return neap.tensor(values, { dtype = "float64", requires_grad = true }) end

describe("the tuning objectives", function()
  it("DPO is -log sigmoid of the margin, and moves no reference", function()
    local chosen, old = leaf { -3, -900 }, leaf { -4, -5 }
    local loss, margins = train.dpo_loss(chosen, leaf { -6, -5 }, old, old, { beta = 2 })
    expect.close({ 6, -1790 }, margins)
    expect.close((math.log(1 + math.exp(-6)) + 1790) / 2, loss)
    loss:backward()
    expect.close({ -1 / (1 + math.exp(6)), -1 }, chosen.grad)
    assert.is_nil(old.grad)
    expect.error(function() train.dpo_loss(chosen, old:unsqueeze(1), old, old) end, "rejected has")
  end)

  it("advantages are standard scores within a group, and 0 where all are equal", function()
    local score = 1 / 1.0001
    local rewards = neap.tensor { { 1, 2, 3 }, { 1234.1, 1234.1, 1234.1 } }
    expect.close({ { -score, 0, score }, { 0, 0, 0 } }, train.advantages(rewards))
    expect.error(function() train.advantages(neap.ones(3, 1)) end, "two rewards")
  end)

  it("GRPO follows the advantage, until the ratio is clipped", function()
    local scores, mask =
      leaf { { -1, -2, 0 / 0 }, { -1, -2, -3 } }, neap.arange(1, 6):ne(3):view(2, 3)
    local advantages = leaf({ 2, -1 }):detach()
    train.grpo_loss(scores, advantages, mask):backward()
    expect.close({ { -0.4, -0.4, 0 }, { 0.2, 0.2, 0.2 } }, scores.grad)
    scores.grad = nil
    train.grpo_loss(scores, advantages, mask, { old = scores - 1, reduction = "sum" }):backward()
    expect.close({ { 0, 0, 0 }, { math.exp(1), math.exp(1), math.exp(1) } }, scores.grad)
    local loss, divergence =
      train.grpo_loss(scores, advantages, mask, { reference = scores + 1, beta = 0.5 })
    expect.close(math.exp(1) - 2, divergence)
    expect.close(-0.2 + (math.exp(1) - 2) / 2, loss)
    expect.error(
      function() train.grpo_loss(scores, advantages, mask, { beta = 1 }) end,
      "reference"
    )
  end)
end)
