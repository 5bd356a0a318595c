local expect = require "spec.support.expect"
local neap = require "neap"

local nn = neap.nn

local function llama(options)
  local config = { vocab = 50, layers = 1, width = 64, heads = 2, kv_heads = 1, hidden = 96 }
  for key, value in pairs(options or {}) do
    config[key] = value
  end
  return neap.models.Llama(config):eval()
end

local function types_of(layer)
  local types = {}
  for i, part in ipairs(layer.weight.parts) do
    types[i] = part.type
  end
  return table.concat(types, " ")
end

local function is_near(wanted, got, share)
  return ((got - wanted):norm() / wanted:norm()):item() < share
end

describe("quantize", function()
  local ids = neap.arange(1, 12):unsqueeze(1)

  before_each(function() neap.seed(1) end)

  it("takes any module's Linear and Embedding layers, and keeps ties", function()
    local net = nn.Sequential {
      nn.Embedding(20, 64),
      nn.Linear(64, 40),
      nn.Linear(40, 64),
      nn.Linear(64, 20),
    }
    local tokens, _, narrow, head = unpack(net:modules(), 2)
    head.weight = tokens.weight
    local before = net(ids)
    assert.equal(net, neap.quantize(net, "q8_0"))
    assert.is_true(is_near(before, net(ids), 0.02))
    assert.is_true(head.weight == tokens.weight and neap.is_tensor(narrow.weight))
    assert.truthy(tostring(net):find("weight q8_0 [40, 64]", 1, true))
    assert.equal(4, #net:parameters())
    local expanded = head.weight:dequantize()
    assert.equal(6, #neap.dequantize(net):parameters())
    assert.is_true(head.weight == tokens.weight and head.weight.requires_grad)
    expect.close(expanded, head.weight, 0)
  end)

  it("mixes types as llama.cpp does, with shorter blocks where they must be", function()
    local model =
      neap.quantize(llama { layers = 8, width = 32, hidden = 256, tied = false }, "q4_k_m")
    local downs = {}
    for i, block in ipairs(model.blocks) do
      downs[i] = types_of(block.mlp.down)
    end
    assert.equal("q6_k q4_k q4_k q6_k q4_k q4_k q6_k q6_k", table.concat(downs, " "))
    assert.equal("q5_0 q5_0 q8_0", types_of(model.blocks[1].attention.qkv))
    assert.equal("q5_0 q5_0 q5_0", types_of(model.blocks[2].attention.qkv))
    assert.same({ "q5_0", "q8_0" }, { types_of(model.tokens), types_of(model.head) })
    local gpt2 = neap.models.GPT2 { vocab = 9, context = 8, layers = 1, width = 256, heads = 2 }
    neap.quantize(gpt2, "q5_k_m")
    assert.equal("q6_k", types_of(gpt2.blocks[1].attention.qkv))
    assert.equal("q5_k", types_of(gpt2.blocks[1].attention.out))
    assert.is_true(neap.is_tensor(gpt2.positions.weight))
  end)

  it("gives a model that compiles, scores and generates", function()
    local model = llama()
    local compiled, before = neap.compile(function(x) return model(x) end), model(ids)
    compiled(ids)
    model:generate(ids[1], { max_tokens = 2 })
    neap.scope(neap.quantize, model, "q8_0")
    local after = model(ids)
    assert.is_true(is_near(before, after, 0.02) and not is_near(before, after, 1e-4))
    expect.close(after, compiled(ids))
    expect.close(
      after:log_softmax():gather(3, ids:unsqueeze(3)):squeeze(3),
      model:log_probs(ids, ids)
    )
    local plain = model:generate(ids[1], { max_tokens = 4, cache = false })
    expect.close(plain, model:generate(ids[1], { max_tokens = 4 }), 0)
    assert.equal("bfloat16", neap.autocast("bfloat16", model, ids).dtype)
    assert.is_true(is_near(after, model:to "bfloat16"(ids), 0.03))
    assert.equal("bfloat16", compiled(ids).dtype)
  end)

  it("keeps its blocks in a state_dict, which fits only the same types", function()
    local model, other = neap.quantize(llama(), "q4_0"), neap.quantize(llama(), "q4_0")
    assert.equal("uint8", model:state_dict()["blocks.1.attention.qkv.weight.3.q4_0"].dtype)
    expect.close(model(ids), other:load_state_dict(model:state_dict())(ids), 0)
    expect.error(
      function() neap.quantize(other, "q5_0"):load_state_dict(model:state_dict()) end,
      "q4_0"
    )
  end)

  it("lets LoRA train, and merges into floats", function()
    local model = neap.quantize(llama(), "q4_0")
    neap.lora.attach(model, { rank = 4 })
    local opt, losses = neap.optim.Adam(model:parameters(), { lr = 0.01 }), {}
    local step = neap.compile(function()
      local loss = -model:log_probs(ids, ids + 7):mean()
      opt:zero_grad()
      loss:backward()
      opt:step()
      return loss:detach()
    end)
    for i = 1, 15 do
      losses[i] = step():item()
    end
    assert.is_true(losses[15] < losses[1] - 0.5)
    local tuned = model(ids)
    neap.lora.merge(model)
    assert.is_true(
      neap.is_tensor(model.blocks[1].mlp.up.weight) and is_near(tuned, model(ids), 0.02)
    )
  end)

  it("skips the layers that it is told to, and routers", function()
    local model = llama()
    model.blocks[1].mlp = nn.MoE(64, 32, 2)
    neap.quantize(model, "q8_0", { skip = { "tokens", "attention.out" } })
    local block = model.blocks[1]
    for _, layer in ipairs { model.tokens, block.attention.out, block.mlp.router } do
      assert.is_true(neap.is_tensor(layer.weight))
    end
    assert.equal("q8_0", block.attention.qkv.weight.type)
  end)

  it("changes nothing if it fails", function()
    local model = llama()
    expect.error(function() neap.quantize(model, "q3_k") end, "'q3_k'", "q4_k_m")
    expect.error(function() neap.quantize(model, "q8_0", { skip = { "heda" } }) end, "heda")
    expect.error(function() neap.quantize(nn.Linear(5, 5), "q8_0") end, "32 divides")
    expect.error(function() neap.quantize({}, "q8_0") end, "module")
    model.blocks[1].mlp.down.weight:detach():fill_(0 / 0)
    expect.error(function() neap.quantize(model, "q8_0") end, "NaN")
    assert.is_true(neap.is_tensor(model.tokens.weight))
    model = neap.quantize(llama(), "q8_0")
    expect.error(function() model:to "float64" end, "neap.dequantize")
    assert.equal("float32", model(ids).dtype)
  end)
end)
