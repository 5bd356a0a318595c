-- Finding and replacing a module's parts by name.
local expect = require "spec.support.expect"
local neap = require "neap"
local small_model = require "spec.support.small_model"

local nn = neap.nn

local function names(entries)
  local list = {}
  for i, entry in ipairs(entries) do
    list[i] = entry[1]
  end
  return list
end

describe("the names of modules", function()
  before_each(function() neap.seed(1) end)

  it("go in the order of assignment, with shared ones once, and each finds its module", function()
    local net, shared = nn.module "Net"(), nn.Linear(2, 2)
    net.last = nn.ReLU()
    net.steps = nn.Sequential(shared, nn.Tanh(), shared)
    net.heads = { ["a.b"] = nn.Linear(2, 1), ["7"] = nn.Linear(2, 1), a = { c = nn.ReLU() } }
    assert.same(
      { "", "last", "steps", "steps.1", "steps.2", "heads.7", "heads.a.c", "heads.a.b" },
      names(net:named_modules())
    )
    for _, entry in ipairs(net:named_modules()) do
      assert.equal(entry[2], net:get_submodule(entry[1]))
    end
    assert.equal(shared, net:get_submodule "steps.3")
  end)

  it("replace a layer where it stood, also for a compiled function", function()
    local model, ids = small_model "Llama", neap.arange(1, 4):unsqueeze(1)
    local compiled, order = neap.compile(model), names(model:named_parameters())
    local before = compiled(ids)
    model:set_submodule("blocks.2.mlp.down", nn.Linear(96, 32, { bias = false }))
    assert.same(order, names(model:named_parameters()))
    assert.is_false(model(ids):allclose(before))
    expect.close(model(ids), compiled(ids), 1e-4)
  end)

  it("add a module unless strict", function()
    local model = small_model("Llama", { tied = true })
    local head = nn.Linear(32, 7)
    expect.error(function() model:set_submodule("head", head, { strict = true }) end, "not exist")
    model:set_submodule("head", head)
    model:set_submodule("blocks.3", nn.Identity())
    assert.same({ 1, 4, 7 }, model(neap.arange(1, 4):unsqueeze(1)).shape)
  end)

  it("are refused when they name no module", function()
    local model, new = small_model "Llama", nn.Identity()
    for _, name in ipairs { "", "blocks.0", "blocks.4", "blocks.3.mlp", "block.1", "norm." } do
      expect.error(function() model:set_submodule(name, new) end, "paths_spec.lua", "not exist")
    end
    expect.error(function() model:set_submodule("norm.weight", new) end, "is a tensor")
    expect.error(function() model:set_submodule("blocks", new) end, "is a table")
    expect.error(function() model:set_submodule("norm", neap.ones(1)) end, "not a tensor")
    expect.error(function() model:set_submodule("lm_head", new) end, "'head'")
    expect.error(function() model:get_submodule "blocks.1.attn" end, "'blocks.1.attn' does not")
    expect.error(function() model:get_submodule "norm.weight" end, "is a tensor")
    expect.error(function() model.get_submodule "norm" end, "colon")
  end)
end)
