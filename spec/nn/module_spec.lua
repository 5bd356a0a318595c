local expect = require "spec.support.expect"
local neap = require "neap"

local nn = neap.nn

local Net = nn.module "Net"

function Net:init()
  self.zeta = nn.Linear(2, 2)
  self.gain = nn.parameter(neap.ones(2))
  self.blocks = { nn.RMSNorm(2), nn.Dropout(0.5) }
  self.shift, self.count = neap.zeros(2), neap.arange(1, 1)
  self.again = self.zeta
  self.blocks[1].owner = self
end

function Net:forward(x, extra) return self.zeta(x) * self.gain + self.shift, extra end

local function sorted_keys(state)
  local keys = {}
  for key in pairs(state) do
    table.insert(keys, key)
  end
  table.sort(keys)
  return table.concat(keys, " ")
end

describe("a module", function()
  it("runs forward when called", function()
    local y, extra = Net()(neap.ones(3, 2), "extra")
    assert.same({ { 3, 2 }, "extra" }, { y.shape, extra })
  end)

  it("lists parameters in the order of assignment, shared ones once", function()
    local model, names = Net(), {}
    for i, entry in ipairs(model:named_parameters()) do
      names[i] = entry[1]
      assert.equal(entry[2], model:parameters()[i])
    end
    assert.same({ "zeta.weight", "zeta.bias", "gain", "blocks.1.weight" }, names)
    assert.equal(4, #model:modules())
  end)

  it("follows fields that are replaced or removed", function()
    local model = Net()
    model.zeta, model.again, model.blocks = nil, nil, nil
    model.gain = nn.parameter(neap.zeros(5))
    assert.equal(1, #model:parameters())
    assert.equal(model.gain, model:parameters()[1])
  end)

  it(
    "has buffers and every name of a shared tensor in its state",
    function()
      assert.equal(
        "again.bias again.weight blocks.1.weight count gain shift zeta.bias zeta.weight",
        sorted_keys(Net():state_dict())
      )
    end
  )

  it("loads a state by copying it", function()
    local source, target, x = Net(), Net(), neap.ones(2)
    source.shift:fill_(3)
    local wanted = source(x):totable()
    target:load_state_dict(source:state_dict())
    source.shift:zero_()
    assert.same(wanted, target(x):totable())
  end)

  it("is left unchanged by a state that does not fit", function()
    local model = Net()
    local before = model.zeta.weight:totable()
    local function loading(name, value)
      local state = Net():state_dict()
      state[name] = value
      return function() model:load_state_dict(state) end
    end
    expect.error(loading("gain", neap.ones(3)), "gain", "[3]", "[2]")
    expect.error(loading("gain", nil), "gain")
    expect.error(loading("stray", neap.ones(1)), "stray")
    assert.same(before, model.zeta.weight:totable())
  end)

  it("loads part of a state unless strict, and names what did not match", function()
    local model = Net()
    local state = { gain = neap.full({ 2 }, 5), stray = neap.ones(1), shift = neap.ones(3) }
    expect.error(function() model:load_state_dict(state, { strict = false }) end, "shift", "[3]")
    assert.not_same({ 5, 5 }, model.gain:totable())
    state.shift = nil
    local missing, unexpected = model:load_state_dict(state, { strict = false })
    assert.equal(
      "again.bias again.weight blocks.1.weight count shift zeta.bias zeta.weight",
      table.concat(missing, " ")
    )
    assert.same({ { "stray" }, { 5, 5 } }, { unexpected, model.gain:totable() })
    assert.equal(model, model:load_state_dict(model:state_dict()))
  end)

  it("casts its floats and their gradients in place", function()
    local model = Net()
    local gain = model.gain
    model(neap.ones(2)):sum():backward()
    assert.equal(model, model:to "float64")
    assert.equal(gain, model.gain)
    assert.same(
      { "float64", "float64", "float64", "int64" },
      { gain.dtype, gain.grad.dtype, model.shift.dtype, model.count.dtype }
    )
    expect.error(function() model:to "int32" end, "to", "int32")
  end)

  it("sets training all the way down", function()
    local model = Net()
    assert.is_true(model.blocks[2].training)
    assert.is_false(model:eval().blocks[2].training)
    assert.is_true(model:train().blocks[2].training)
  end)

  it("drops gradients", function()
    local model = Net()
    model(neap.ones(2)):sum():backward()
    assert.is_not_nil(model.gain.grad)
    model:zero_grad()
    assert.is_nil(model.gain.grad)
  end)

  it("may keep a tensor made while a built-in module runs it", function()
    local Probe, kept = nn.module "Probe", nil
    function Probe.forward(_, x)
      kept = x * 2
      return x
    end
    local model = neap.models.GPT2 { vocab = 3, context = 2, layers = 1, width = 4, heads = 1 }
    model.blocks[1].mlp = Probe()
    model(neap.arange(1, 2))
    assert.same({ 2, 4 }, (kept + 1).shape)
  end)

  it("explains a missing colon or forward", function()
    for method in ("parameters state_dict load_state_dict train eval zero_grad to"):gmatch "%S+" do
      expect.error(function() Net()[method]() end, "colon")
    end
    expect.error(function() nn.module "Idle"()() end, "Idle", "forward")
  end)
end)
