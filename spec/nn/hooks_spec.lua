-- Hooks on modules.
local expect = require "spec.support.expect"
local neap = require "neap"
local small_model = require "spec.support.small_model"

local nn = neap.nn

describe("a module's hooks", function()
  before_each(function() neap.seed(1) end)

  local ids = neap.tensor({ { 3, 1, 4, 1, 5 } }, { dtype = "int64" })

  it("run in order, may replace arguments and results, and can be removed", function()
    local layer, x = nn.Identity(), neap.ones(1)
    local handles = {
      layer:register_forward_hook(function(_, _, y) return y * 10 end),
      layer:register_forward_hook(function(_, _, y) return y + 1 end, { prepend = true }),
      layer:register_forward_pre_hook(function(_, arguments) return arguments[1] * 2 end),
      layer:register_forward_pre_hook(function(_, arguments) return { arguments[1] + 1 } end),
    }
    layer:register_forward_hook(function(module, arguments)
      assert.equal(layer, module)
      assert.equal(1, #arguments)
    end)
    for i, wanted in ipairs { 40, 4, 3, 2 } do
      assert.equal(wanted, layer(x):item())
      handles[i]:remove()
      handles[i]:remove()
    end
    assert.equal(1, layer(x):item())
    assert.same({}, layer:state_dict())
  end)

  it("get every result, and may keep what they get", function()
    local model, lstm, seen = small_model "Llama", nn.LSTM(2, 3), {}
    local up = model:get_submodule "blocks.2.mlp.up"
    up:register_forward_hook(function(_, arguments, y)
      seen.x, seen.y = arguments[1], y
    end)
    model(ids)
    expect.close(seen.x:linear(up.weight), seen.y)
    lstm:register_forward_hook(function(_, _, ...) seen.count = select("#", ...) end)
    assert.equal(select("#", lstm(neap.randn(4, 1, 2))), seen.count)
  end)

  it("are followed by a compiled function as they come, change and go", function()
    local model, seen, gain = small_model "GPT2", {}, 2
    local compiled = neap.compile(function(x) return model(x) end)
    local before = compiled(ids)
    local handles = {
      model.positions:register_forward_hook(function(_, _, y) return y * gain end),
      model.norm:register_forward_pre_hook(function(_, given) seen.x = given[1]:detach() end),
    }
    for i = 1, 4 do
      gain = i + 1
      local got, x = compiled(ids), seen.x
      assert.is_false(got:allclose(before))
      expect.close(model(ids), got, 1e-4)
      expect.close(seen.x, x, 1e-4)
    end
    handles[1]:remove()
    handles[2]:remove()
    seen.x = nil
    expect.close(before, compiled(ids))
    assert.is_nil(seen.x)
  end)

  it("may be added and removed inside a compiled function", function()
    local layer = nn.Identity()
    local compiled = neap.compile(function(x)
      local handle = layer:register_forward_hook(function(_, _, y) return y * x end)
      local y = layer(x)
      handle:remove()
      return y + layer(x)
    end)
    for i = 2, 4 do
      assert.equal(i * i + i, compiled(neap.full({}, i)):item())
      assert.equal(5, layer(neap.full({}, 5)):item())
    end
  end)

  it("run again under recompute, even if removed before backward", function()
    local model = small_model "Llama"
    local function gradient(x)
      local handle = model.blocks[1].mlp.up:register_forward_hook(
        function(_, _, y) return y:tanh() end
      )
      local loss = model(x):square():mean()
      handle:remove()
      model:zero_grad()
      loss:backward()
      return model.tokens.weight.grad:clone()
    end
    local wanted = gradient(ids)
    model.config.recompute = true
    expect.close(wanted, gradient(ids), 1e-4)
    expect.close(wanted, neap.compile(gradient)(ids), 1e-4)
  end)

  for _, name in ipairs { "", "positions", "blocks.1.attention", "blocks.2.mlp", "norm" } do
    it(("on '%s' count in generate, with one call a token"):format(name), function()
      local model, calls = small_model("GPT2"):eval(), 0
      local before = model:generate(ids[1], { max_tokens = 8 }):totable()
      model:get_submodule(name):register_forward_hook(function(_, _, y)
        calls = calls + 1
        return y:cumsum(-2):flip(-1) * 3
      end)
      local got = model:generate(ids[1], { max_tokens = 8 })
      assert.equal(8, calls)
      assert.not_same(before, got:totable())
      local all = neap.cat { ids[1], got }:unsqueeze(1)
      assert.same(model(all)[1]:argmax(-1):narrow(1, 5, 8):totable(), got:totable())
      assert.same(got:totable(), model:generate(ids[1], { max_tokens = 8, cache = true }):totable())
    end)
  end

  it("leave a model that can be collected", function()
    local weak = setmetatable({}, { __mode = "v" })
    do
      local layer = nn.Linear(2, 2)
      layer:register_forward_hook(function(_, _, y) return y + layer.bias end)
      weak[1] = layer
    end
    collectgarbage()
    assert.is_nil(weak[1])
  end)
end)

describe("an error in a layer", function()
  it("gives its path and the caller's line, also compiled and in a hot loop", function()
    local model, ids = small_model("Llama", { recompute = true }), neap.arange(1, 4):unsqueeze(1)
    for _ = 1, 100 do
      neap.no_grad(model, ids)
    end
    model.blocks[2].mlp.up = nn.Linear(7, 192)
    local function scores(x) return (model:log_probs(x, x)) end
    for _, fn in ipairs { model, neap.compile(model), scores, neap.compile(scores) } do
      expect.error(function() fn(ids) end, "hooks_spec.lua:", "(in blocks.2.mlp.up)")
    end
    assert.is_nil(expect.error(function() nn.Linear(7, 1)(neap.ones(3)) end):find "%(in ")
  end)

  it("names a user's module for its own op, and a shared layer by the way taken", function()
    local Net, shared = nn.module "Net", nn.Linear(2, 3)
    function Net.forward(_, x) return x + neap.ones(7) end
    local model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared))
    expect.error(function() model(neap.ones(2)) end, "(in 2.1)")
    model[2] = Net()
    expect.error(function() model(neap.ones(2)) end, "(in 2)")
  end)
end)
