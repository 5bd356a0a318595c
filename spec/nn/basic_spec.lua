local expect = require "spec.support.expect"
local neap = require "neap"

local nn = neap.nn

describe("layers:", function()
  neap.seed(1)
  local x = neap.randn(2, 5, 8)

  it("Linear is x·weightᵀ + bias, and starts within 1 / sqrt(inputs)", function()
    local layer = nn.Linear(8, 30)
    expect.close(x:matmul(layer.weight:t()) + layer.bias, layer(x))
    assert.near(8 ^ -0.5, layer.weight:abs():max():item(), 0.02)
    assert.is_nil(nn.Linear(8, 3, { bias = false }).bias)
    assert.equal("bfloat16", nn.Linear(8, 3, { dtype = "bfloat16" }).bias.dtype)
  end)

  it("an uninitialised one has its shapes, and takes no memory and no draws", function()
    neap.seed(1)
    local live = neap.memory().live
    local layer = nn.SelfAttention(4096, 32, { uninitialised = true, qk_norm = true })
    assert.is_true(neap.memory().live <= live)
    assert.same({ 3 * 4096, 4096 }, layer.qkv.weight.shape)
    expect.close(x, neap.randn(2, 5, 8))
  end)

  it("a forward that replaces a layer's own may keep a tensor", function()
    local layer, kept = nn.Linear(8, 3), nil
    function layer:forward(input)
      kept = input * 2
      return nn.Linear.forward(self, kept)
    end
    layer(x)
    expect.close(x * 2, kept)
  end)

  it("Embedding looks up rows", function()
    local layer = nn.Embedding(5, 3)
    expect.close(layer.weight[{ { 1, 5, 2 } }], layer(neap.arange(1, 5, { step = 2 })))
  end)

  it("the norms start as the plain ops, with their eps", function()
    expect.close(x:layer_norm { eps = 0.5 }, nn.LayerNorm(8, { eps = 0.5 })(x))
    expect.close(x:rms_norm { eps = 0.5 }, nn.RMSNorm(8, { eps = 0.5 })(x))
    assert.equal(1, #nn.LayerNorm(8, { bias = false }):parameters())
  end)

  it("Dropout drops only in training, and anew at each call", function()
    local layer, ones = nn.Dropout(0.25), neap.ones(4000)
    assert.near(0.25, layer(ones):eq(0):sum():item() / 4000, 0.03)
    assert.are_not.same(layer(ones):totable(), layer(ones):totable())
    expect.close(ones, layer:eval()(ones), 0)
  end)

  it("activations apply their op, with its arguments", function()
    for _, pair in ipairs {
      { nn.Identity(), x },
      { nn.ReLU(), x:relu() },
      { nn.LeakyReLU { slope = 0.3 }, x:leaky_relu { slope = 0.3 } },
      { nn.GELU { approximate = "tanh" }, x:gelu { approximate = "tanh" } },
      { nn.SiLU(), x:silu() },
      { nn.Tanh(), x:tanh() },
      { nn.Sigmoid(), x:sigmoid() },
      { nn.Softmax(2), x:softmax(2) },
      { nn.LogSoftmax(2), x:log_softmax(2) },
      { nn.ELU { alpha = 0.5 }, x:elu { alpha = 0.5 } },
      { nn.Mish(), x:mish() },
      { nn.Softplus(), x:softplus() },
      { nn.Unflatten(3, 2, 2, 2), x:view(2, 5, 2, 2, 2) },
      { nn.Flatten(), x:view(2, 40) },
    } do
      expect.close(pair[2], pair[1](x), 0)
    end
  end)

  it("Sequential runs modules and functions in turn", function()
    local first = nn.Linear(8, 3)
    for _, model in ipairs { nn.Sequential(first, neap.tanh), nn.Sequential { first, neap.tanh } } do
      expect.close(first(x):tanh(), model(x), 0)
      assert.equal("1.weight", model:named_parameters()[1][1])
    end
  end)

  it("bad arguments are refused", function()
    expect.error(function() nn.Linear(0, 3) end, "Linear", "inputs", "0")
    expect.error(function() nn.Linear(2, 3, { biased = true }) end, "Linear", "biased")
    expect.error(function() nn.Dropout(1.5) end, "Dropout", "1.5")
    expect.error(function() nn.Sequential(nn.ReLU(), nil, nn.ReLU()) end, "step 2")
    expect.error(function() nn.SelfAttention(8, 3) end, "8", "3 heads")
    expect.error(function() nn.SelfAttention(8, 4, { kv_heads = 3 }) end, "3 kv_heads")
  end)

  it("SelfAttention is its formula, a head at a time", function()
    local options = { kv_heads = 2, head_dim = 6, causal = true, rope_base = 50, qk_norm = true }
    local layer, heads = nn.SelfAttention(8, 4, options), {}
    local parts = { layer.qkv(x):split(6, -1) } -- four of q, two of k, two of v
    local hidden = neap.arange(1, 5):gt(neap.arange(1, 5):view(5, 1))
    for h = 1, 4 do
      local group = math.ceil(h / 2)
      local q = parts[h]:rms_norm():rope { base = 50 }
      local k = parts[4 + group]:rms_norm():rope { base = 50 }
      local scores = (q:matmul_bt(k) / math.sqrt(6)):masked_fill(hidden, -math.huge)
      heads[h] = scores:softmax():matmul(parts[6 + group])
    end
    expect.close(layer.out(neap.cat(heads, -1)), layer(x))
  end)

  it("SelfAttention takes a mask, and drops only in training", function()
    local layer = nn.SelfAttention(8, 2, { dropout = 0.5 })
    assert.are_not.same(layer(x):totable(), layer(x):totable())
    local seen = layer:eval()(x, neap.arange(1, 5):le(3))
    expect.close(layer(x:narrow(2, 1, 3)), seen:narrow(2, 1, 3))
  end)
end)

describe("initialisers:", function()
  local init = nn.init

  -- For a weight with fans of 200 in and 400 out.
  for _, case in ipairs {
    { "normal_", { mean = 3, std = 0.5 }, 3, 0.5 },
    { "uniform_", { a = -1, b = 3 }, 1, 4 / math.sqrt(12) },
    { "xavier_normal_", { gain = 2 }, 0, 2 * math.sqrt(2 / 600) },
    { "xavier_uniform_", {}, 0, math.sqrt(2 / 600) },
    { "kaiming_normal_", { a = 1 }, 0, math.sqrt(1 / 200) },
    { "kaiming_uniform_", { mode = "fan_out" }, 0, math.sqrt(2 / 400) },
  } do
    local name, options, mean, deviation = unpack(case)
    it(name .. " has its mean and deviation", function()
      neap.seed(1)
      local weight = nn.parameter(neap.empty(100, 50, 4))
      assert.equal(weight, init[name](weight, options))
      assert.near(mean, weight:mean():item(), 0.03 * deviation)
      assert.near(deviation, weight:std():item(), 0.03 * deviation)
      assert.equal(name:find "uniform" ~= nil, (weight - mean):abs():max():item() < 2 * deviation)
    end)
  end

  it("constants fill a parameter", function()
    local weight = nn.parameter(neap.empty(1))
    assert.equal(2.5, init.constant_(weight, 2.5):item())
    assert.equal(0, init.zeros_(weight):item())
    assert.equal(1, init.ones_(weight):item())
  end)

  it("fans need a matrix", function()
    expect.error(function() init.xavier_normal_(neap.ones(3)) end, "xavier_normal_", "[3]")
  end)
end)
