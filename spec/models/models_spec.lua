local expect = require "spec.support.expect"
local neap = require "neap"

local function make(name, extra)
  local config = { vocab = 11, layers = 2, width = 16, heads = 4 }
  config[name == "GPT2" and "context" or "kv_heads"] = name == "GPT2" and 8 or 2
  for key, value in pairs(extra or {}) do
    config[key] = value
  end
  neap.seed(1)
  return neap.models[name](config)
end

local function size_of(model)
  local size = 0
  for _, weight in ipairs(model:parameters()) do
    size = size + weight:numel()
  end
  return size
end

neap.seed(1)
local tokens = neap.randint(1, 11, { 3, 9 })
local ids, targets = tokens:narrow(2, 1, 8), tokens:narrow(2, 2, 8)

local function loss_of(model) return neap.cross_entropy(model(ids), targets) end

local function trainer(model, precision)
  local opt = neap.optim.AdamW(model:parameters(), { lr = 0.01 })
  return function()
    local loss = neap.autocast(precision, loss_of, model)
    opt:zero_grad()
    loss:backward()
    opt:step()
    return loss:item()
  end
end

for _, name in ipairs { "GPT2", "Llama", "Qwen3" } do
  describe(name, function()
    it("starts out close to a uniform guess", function()
      local model = make(name)
      assert.same({ 3, 8, 11 }, model(ids).shape)
      assert.near(math.log(11), loss_of(model):item(), 0.1)
    end)

    for _, mode in ipairs {
      { "float32", "float32" },
      { "float32", "bfloat16" },
      { "bfloat16", "float32" },
    } do
      it(("learns with %s weights under autocast to %s"):format(unpack(mode)), function()
        local step, loss = trainer(make(name, { dtype = mode[1] }), mode[2]), nil
        for _ = 1, 40 do
          loss = step()
        end
        assert.is_true(loss < 0.6, "the loss is " .. loss)
      end)
    end

    it("sees nothing of later tokens", function()
      local model = make(name)
      expect.close(model(ids):narrow(2, 1, 5), model(ids:narrow(2, 1, 5)))
    end)

    it("has the gradient of finite differences along a random direction", function()
      local model = make(name, { dtype = "float64" })
      loss_of(model):backward()
      for _, entry in ipairs(model:named_parameters()) do
        local weight, direction = entry[2]:detach(), entry[2]:randn_like() * 1e-7
        local function loss_after(steps)
          weight:add_(direction * steps)
          return loss_of(model):item()
        end
        local rise = (entry[2].grad * direction):sum():item()
        assert.near(rise, (loss_after(1) - loss_after(-2)) / 2, 1e-14, entry[1])
        loss_after(1)
      end
    end)

    it("trains to the same bits with recompute", function()
      local function losses(recompute)
        local step = trainer(make(name, { recompute = recompute, dropout = 0.1 }), "float32")
        return { step(), step(), step() }
      end
      assert.same(losses(false), losses(true))
    end)

    it("drops only in training", function()
      local model = make(name, { dropout = 0.5 })
      assert.are_not.equal(loss_of(model):item(), loss_of(model):item())
      assert.equal(loss_of(make(name)):item(), loss_of(model:eval()):item())
    end)

    it("holds no more memory as training goes on", function()
      local step = trainer(make(name), "bfloat16")
      local function live_after(count)
        for _ = 1, count do
          step()
        end
        collectgarbage()
        collectgarbage()
        return neap.memory().live
      end
      local early = live_after(2)
      assert.is_true(live_after(20) <= early + 1024)
    end)
  end)
end

describe("models", function()
  it("have the parameters of their papers", function()
    local V, C, L, shared = 11, 16, 2, 8
    assert.equal((V + 8) * C + L * (12 * C * C + 13 * C) + 2 * C, size_of(make "GPT2"))
    local llama = V * C + L * (2 * C * C + 2 * C * shared + 9 * C * C + 2 * C) + C
    assert.equal(llama, size_of(make "Llama"))
    assert.equal(llama + V * C, size_of(make("Llama", { tied = false })))
    assert.equal(llama + L * 2 * 4, size_of(make "Qwen3"))
  end)

  it("refuse a missing option, too many tokens and an unknown token", function()
    expect.error(function() neap.models.Llama { vocab = 5 } end, "Llama", "layers")
    expect.error(function() make "GPT2"(tokens) end, "9 tokens", "context of 8")
    expect.error(function() make "Llama"(ids + 11) end, "outside 1..11")
  end)
end)
