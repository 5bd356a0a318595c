local expect = require "spec.support.expect"
local neap = require "neap"
local small_model = require "spec.support.small_model"

local lora = dofile "examples/lora.lua"

describe("examples/lora.lua", function()
  it("merges into a model with the same logits, and as trainable as it was", function()
    local model, ids = small_model "Llama", neap.arange(1, 6):unsqueeze(1)
    model.blocks[3], model.norm.weight.requires_grad = model.blocks[1], false
    lora.attach(model, 2)
    expect.error(function() lora.attach(model, 2) end, "merge")
    assert.is_false(model.tokens.weight.requires_grad)
    neap.nn.init.normal_(model.blocks[1].mlp.up.up.weight)
    local logits, tokens = model(ids), model:generate { 1, 2 }
    lora.merge(model)
    expect.close(logits, model(ids), 1e-4)
    assert.same(tokens:totable(), model:generate({ 1, 2 }):totable())
    for _, entry in ipairs(model:named_parameters()) do
      assert.equal(entry[1] ~= "norm.weight", entry[2].requires_grad, entry[1])
    end
    expect.error(function() lora.merge(model) end, "no changes")
  end)

  it("reaches a wrapped block, and changes a tied matrix once", function()
    local model, ids = small_model("Llama"):to "float64", neap.arange(1, 6):unsqueeze(1)
    local first, second = model.blocks[1].mlp, model.blocks[2].mlp
    second.up.weight, model.blocks[3] = first.up.weight, model.blocks[1]
    model.blocks[1], model.blocks[4] = neap.nn.Sequential(model.blocks[1]), neap.tanh
    lora.attach(model, 2)
    assert.is_nil(first.up.up.base)
    neap.nn.init.normal_(first.up.up.weight)
    local logits = model(ids)
    lora.merge(model)
    expect.close(logits, model(ids), 1e-9)
  end)
end)
