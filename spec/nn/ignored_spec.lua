-- Arguments and fields that a layer would not use.
local expect = require "spec.support.expect"
local neap = require "neap"

local nn = neap.nn

describe("arguments after a layer's input", function()
  local x, mask
  before_each(function()
    neap.seed(1)
    x, mask = neap.randn(2, 3, 4), neap.tensor { true, true, false }
  end)

  it("go to the steps of a Sequential that take them", function()
    local Block = nn.module "Block"
    function Block:init() self.attention = nn.SelfAttention(4, 2) end
    function Block:forward(y, visible) return y + self.attention(y, visible) end
    local linear, attention, block = nn.Linear(4, 4), nn.SelfAttention(4, 1), Block()
    local function negate(y) return -y end
    local model =
      nn.Sequential(linear, neap.softmax, attention, negate, nn.Sequential(nn.ReLU(), block))
    for _, given in ipairs { mask, neap.tensor { 0, -1, -math.huge } } do
      local wanted = block((-attention(linear(x):softmax(), given)):relu(), given)
      expect.close(wanted, model(x, given))
      expect.close(wanted, neap.no_grad(neap.compile(model), x, given))
    end
  end)

  it("are an error if no step takes them", function()
    local model = nn.Sequential(nn.Linear(4, 4), neap.relu, nn.Sequential(nn.Tanh()))
    for _, given in ipairs { mask, mask:to "float32", { mask = mask }, false } do
      expect.error(function() model(x, given) end, "ignored_spec", "Sequential", "argument 2")
    end
    local masked = nn.Sequential(function(y, visible) return y * visible:sum() end)
    expect.error(function() masked(x, mask, 2) end, "argument 3")
    expect.close(model(x), model(x, nil))
  end)

  it("are an error for a layer with one input, if they are a mask or an option", function()
    for _, layer in ipairs {
      nn.Linear(4, 4),
      nn.LayerNorm(4),
      nn.Dropout(),
      nn.Softmax(),
      nn.BatchNorm1d(3),
      nn.Conv1d(3, 3, 1),
      nn.MaxPool1d(2),
    } do
      for _, given in ipairs { mask, { training = false }, false, 2 } do
        expect.error(function() layer(x, given) end, "ignored_spec", "argument 2")
      end
    end
  end)

  it("are dropped if they are the further results of a call", function()
    local Scored = nn.module "Scored"
    function Scored.forward(_, y) return y * 2, 0.5 end
    for _, body in ipairs { nn.LSTM(4, 4), nn.GRU(4, 4), Scored() } do
      for _, head in ipairs {
        nn.Linear(4, 2),
        nn.Sequential(nn.Linear(4, 2)),
        nn.Sequential(nn.SelfAttention(4, 1)),
      } do
        expect.close(head((body(x))), head(body(x)))
      end
    end
    expect.close(x:sort(-1):relu(), nn.ReLU()(x:sort(-1)))
  end)

  it("give a recurrent step its state", function()
    local gru = nn.GRU(4, 4)
    local _, state = gru(x)
    expect.close(gru(x, state), nn.Sequential(gru)(x, state))
  end)
end)

describe("a layer's fields", function()
  it("refuse a slip for a setting, and name the setting", function()
    for _, case in ipairs {
      { nn.Dropout(), "rate", "p" },
      { nn.Dropout(), "train", "training" },
      { nn.LayerNorm(2), "epsilon", "eps" },
      { nn.BatchNorm1d(2), "momentun", "momentum" },
      { nn.Conv1d(1, 1, 1), "strides", "stride" },
      { nn.AvgPool2d(2), "kernel_size", "size" },
      { nn.SelfAttention(4, 1), "is_causal", "causal" },
      { nn.SelfAttention(4, 1), "rope_theta", "rope_base" },
      { nn.LSTM(1, 1), "batchFirst", "batch_first" },
      { nn.Linear(1, 1), "weights", "weight" },
    } do
      local layer, wrong, right = unpack(case)
      expect.error(function() layer[wrong] = 1 end, "ignored_spec", wrong, "'" .. right .. "'")
    end
  end)

  it("refuse an option that is read only when the layer is made", function()
    expect.error(function() nn.GELU().approximate = "tanh" end, "approximate", "arguments")
    expect.error(function() nn.GRU(1, 1).bidirectional = true end, "bidirectional")
    expect.error(function() nn.Sequential { nn.ReLU(), head = nn.Tanh() } end, "head")
    expect.error(function() nn.Flatten(1, 2, 3)(neap.ones(2, 2)) end, "one too many")
  end)

  it("hold the user's own", function()
    local linear = nn.Linear(1, 1)
    for key in ("weight_g weight2 alpha name dropout scale"):gmatch "%S+" do
      linear[key] = neap.ones(1)
      assert.equal(1, linear[key]:item())
    end
    function linear:forward(x) return x * self.gamma end
    linear.gamma = 3
    assert.equal(3, linear(neap.ones(1)):item())
  end)
end)
