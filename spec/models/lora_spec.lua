local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local small_model = require "spec.support.small_model"

local lora, nn = neap.lora, neap.nn

local function trained(model)
  local list = {}
  for _, parameter in ipairs(model:parameters()) do
    list[#list + 1] = parameter.requires_grad and parameter or nil
  end
  return list
end

local function stir(model)
  for _, parameter in ipairs(trained(model)) do
    nn.init.normal_(parameter, { std = 0.2 })
  end
  return model
end

describe("lora", function()
  local ids = neap.arange(1, 6):unsqueeze(1)

  before_each(function() neap.seed(1) end)

  it("adds alpha / rank times B A x to any module, and trains nothing else", function()
    local net, x = nn.Sequential { nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3) }, neap.randn(4, 5)
    local before = net(x)
    lora.attach(net, { rank = 2, alpha = 6 })
    expect.close(before, net(x), 0)
    assert.equal(4, #trained(stir(net)))
    local layer = net:modules()[2]
    local change = x:matmul(layer.down.weight:t()):matmul(layer.up.weight:t()) * 3
    expect.close(layer.base(x) + change, layer(x), 1e-5)
    net(x):sum():backward()
    assert.is_true(layer.down.weight.grad ~= nil and layer.base.weight.grad == nil)
    expect.close(before, lora.without(net, net, x), 0)
    expect.error(function() lora.without(net, error, "inside") end, "inside")
    local after = net(x)
    assert.is_true((after - before):abs():max():item() > 0.01)
    expect.close(after, lora.merge(net)(x), 1e-5)
    assert.equal(4, #trained(net))
  end)

  it("takes targets by neap's names or by Transformers'", function()
    local model = small_model "Llama"
    expect.error(function() lora.attach(model, { targets = { "q_proj", "wq" } }) end, "'wq'")
    assert.is_true(model.tokens.weight.requires_grad)
    local old = model.blocks[1].attention.qkv.weight:detach():clone()
    stir(lora.attach(model, { rank = 1, targets = { "q_proj", "v_proj", "blocks.2.mlp.down" } }))
    assert.equal(6, #trained(model))
    local logits = model(ids)
    expect.close(logits, lora.merge(model)(ids), 1e-4)
    local q, k, v = (model.blocks[1].attention.qkv.weight - old):abs():split({ 32, 16, 16 }, 1)
    assert.is_true(q:min():item() > 0 and k:max():item() == 0 and v:min():item() > 0)
  end)

  it("drops only the changes' input, and only in training", function()
    local net, x = nn.Sequential { nn.Linear(16, 4) }, neap.randn(3, 16)
    local before = net(x)
    stir(lora.attach(net, { dropout = 1 }))
    expect.close(before, net(x), 0)
    assert.is_true(net:eval()(x):ne(before):all():item())
  end)

  it("leaves an embedding alone when its tied head is merged", function()
    local model = small_model("Llama", { tied = false })
    model.head.weight = model.tokens.weight
    local logits = stir(lora.attach(model, { targets = { "head" } }))(ids)
    expect.close(logits, lora.merge(model)(ids), 1e-4)
  end)

  it("switches off inside a compiled function, and trains in float32 over a half base", function()
    local model = small_model("Qwen2"):to "bfloat16"
    local before = model(ids)
    stir(lora.attach(model))
    assert.equal("float32", trained(model)[1].dtype)
    local both = neap.compile(function(x) return model(x), lora.without(model, model, x) end)
    for _ = 1, 2 do
      local on, off = neap.no_grad(both, ids)
      expect.close(before, off, 0.1)
      expect.close(model(ids), on, 0.1)
    end
  end)

  describe("files", function()
    local base, out

    before_each(function()
      base, out = files.make_folder(), files.make_folder()
    end)

    after_each(function()
      files.remove_folder(base)
      files.remove_folder(out)
    end)

    local function save(class, options)
      local tok = neap.tokenizer.train("to be or not to be", 260)
      neap.models.save(base, small_model(class, { vocab = 260 }), { tokenizer = tok })
      local model = stir(lora.attach(neap.models.load(base), options))
      lora.save(out, model)
      return model
    end

    local function edit(changed)
      local config = json.read("spec", out .. "adapter_config.json")
      for name, value in pairs(changed) do
        config[name] = value
      end
      json.write("spec", out .. "adapter_config.json", config)
    end

    for _, class in ipairs { "GPT2", "Qwen3" } do
      it("load as a model, and onto one: " .. class, function()
        local logits = save(class, { rank = 3, alpha = 5 })(ids)
        expect.close(logits, neap.models.load(out)(ids), 1e-4)
        expect.close(logits, lora.load(out, neap.models.load(base))(ids), 1e-6)
        assert.equal(neap.tokenizer.load(base).size, neap.tokenizer.load(out).size)
      end)
    end

    it("have PEFT's names and shapes, and follow use_rslora", function()
      local logits = save("Llama", { rank = 4, alpha = 8, targets = { "v_proj", "up" } })(ids)
      local tensors = neap.load(out .. "adapter_model.safetensors")
      local name = "base_model.model.model.layers.1.self_attn.v_proj.lora_%s.weight"
      assert.same({ 4, 32, 16, 4 }, {
        tensors[name:format "A"]:size(1),
        tensors[name:format "A"]:size(2),
        unpack(tensors[name:format "B"].shape),
      })
      local config = json.read("spec", out .. "adapter_config.json")
      assert.same({ "gate_proj", "up_proj", "v_proj" }, { unpack(config.target_modules) })
      edit { use_rslora = true, lora_alpha = 4 }
      expect.close(logits, neap.models.load(out)(ids), 1e-4)
    end)

    it("are refused by name for what is not supported, and change nothing", function()
      for name, value in pairs {
        use_dora = true,
        bias = "all",
        peft_type = "IA3",
        modules_to_save = { "lm_head" },
        alpha_pattern = { q_proj = 2 },
        init_lora_weights = "pissa",
        a_later_variant = 3,
      } do
        save "Llama"
        edit { [name] = value }
        expect.error(function() neap.models.load(out) end, name, "not supported")
      end
      local model = save "Llama"
      expect.error(function() lora.save(base, model) end, "whole model")
      local shallow = small_model("Llama", { layers = 1 })
      expect.error(function() lora.load(out, shallow) end, "no Linear for", "layers.1.")
      assert.is_true(shallow.tokens.weight.requires_grad)
      expect.error(function() lora.load(out, small_model("Llama", { width = 16 })) end, "needs")
      edit { r = 2 ^ 40 }
      expect.error(function() neap.models.load(out) end, "r is")
      edit { base_model_name_or_path = base .. "gone" }
      expect.error(function() neap.models.load(out) end, "base model of", "gone")
    end)
  end)
end)
