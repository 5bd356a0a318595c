local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local small_model = require "spec.support.small_model"

local IDS = neap.arange(1, 12):unsqueeze(1)
local LONG = {
  factors = { 1, 2 },
  long_factors = { 3, 9 },
  original_max_position_embeddings = 16,
  attention_factor = 1.25,
}
local FAMILIES = {
  Mistral = { window = 4 },
  Gemma2 = { window = 4, softcap = 2, logit_softcap = 3 },
  Gemma3 = { window = 4, full_layers = { 1 }, rope_scaling = { linear = 4 } },
  Phi3 = { window = 6, rope_dim = 4, rope_scaling = LONG, tied = false },
  Qwen3MoE = { experts = 4, expert_hidden = 16 },
}

local function greedy(model, prompts, cache)
  local rows = model:generate(prompts, { max_tokens = 14, cache = cache })
  for i, ids in ipairs(rows) do
    rows[i] = ids:totable()
  end
  return rows
end

for class, options in pairs(FAMILIES) do
  describe("models." .. class, function()
    local model

    before_each(function()
      neap.seed(1)
      model = small_model(class, options)
    end)

    it("generates past its window as it does with no cache", function()
      local prompts = { { 1, 2, 3, 4, 5, 6 }, { 7, 8, 9, 1, 2, 3 } }
      local wanted = greedy(model, prompts, false)
      assert.same(wanted, greedy(model, prompts))
      assert.same(wanted, greedy(model, prompts))
      assert.same(wanted[2], greedy(model, { { 5 }, prompts[2] })[2])
      assert.same(
        { unpack(wanted[1], 1, 9) },
        model:session():generate(prompts[1], { max_tokens = 9 }):totable()
      )
    end)

    it("gives a packed sequence the log-probabilities that it has alone", function()
      local own, targets = IDS:narrow(2, 4, 9), IDS:flip(2)
      local wanted = model(own):log_softmax(-1):gather(3, targets:narrow(2, 4, 9):unsqueeze(3))
      local found = model:log_probs(IDS, targets, { documents = IDS:gt(3):to "int64" })
      expect.close(wanted:squeeze(3), found:narrow(2, 4, 9), 1e-4)
    end)

    it("has the same gradients when it is compiled", function()
      local function gradients()
        model:zero_grad()
        model:log_probs(IDS, IDS:flip(2)):mean():backward()
        local all = {}
        for i, parameter in ipairs(model:parameters()) do
          all[i] = parameter.grad:flatten()
        end
        return neap.cat(all)
      end
      expect.close(gradients(), neap.compile(gradients)(), 1e-4)
    end)

    it("is saved in a folder and in a GGUF file", function()
      if class == "Mistral" then model.config.window = model.config.context end
      files.with_folder(function(folder)
        for _, path in ipairs { folder, folder .. "model.gguf" } do
          neap.models.save(path, model)
          local loaded, ids = neap.models.load(path), neap.arange(1, 20):unsqueeze(1)
          expect.close(model(ids), loaded(ids), 1e-4)
          expect.close(model(IDS), loaded(IDS), 1e-4)
        end
      end)
    end)

    it("runs in bfloat16, and trains LoRA on quantised weights", function()
      assert.equal("bfloat16", small_model(class, options):to "bfloat16"(IDS).dtype)
      local wanted = model(IDS)
      neap.lora.attach(neap.quantize(model, "q8_0"))
      assert.is_true((model(IDS) - wanted):abs():mean():item() < 0.1 * wanted:abs():mean():item())
      model:log_probs(IDS, IDS):sum():backward()
      assert.is_true(model.blocks[1].attention.out.up.weight.grad:abs():sum():item() > 0)
    end)
  end)
end

describe("a model with local and full layers", function()
  it("hands a changed option to the layers that it is for", function()
    local model = small_model("Gemma3", FAMILIES.Gemma3)
    model.config.window, model.config.rope_base, model.config.local_rope_base = 3, 70, 20
    model(IDS)
    local full, near = model.blocks[1].attention, model.blocks[2].attention
    assert.same({ nil, 70, 3, 20 }, { full.window, full.rope_base, near.window, near.rope_base })
  end)

  it("refuses a layer that it lacks", function()
    expect.error(function() small_model("Gemma2", { full_layers = { 3 } }) end, "full_layers has 3")
  end)
end)

describe("what a format cannot hold", function()
  for _, case in ipairs {
    { "gemma2", "hidden_activation", "relu" },
    { "gemma2", "layer_types", { "chunked_attention", "full_attention" } },
    { "gemma3", "use_bidirectional_attention", true },
    { "gemma3", "attn_logit_softcapping", 50 },
    { "mistral", "rope_scaling", { rope_type = "yarn" } },
    {
      "phi3",
      "rope_scaling",
      { type = "longrope", short_factor = { 1 }, long_factor = { 1 } },
      "short_factor",
    },
    { "qwen3_moe", "use_sliding_window", true },
    { "qwen3_moe", "num_local_experts", 2 ^ 30, "experts" },
  } do
    it(("is refused on loading: %s of %s"):format(case[2], case[1]), function()
      files.with_folder(function(folder)
        local fixture = "spec/fixtures/" .. case[1] .. "/"
        local config = json.read("spec", fixture .. "config.json")
        config[case[2]] = case[3]
        json.write("spec", folder .. "config.json", config)
        files.write(folder .. "model.safetensors", files.read(fixture .. "model.safetensors"))
        expect.error(function() neap.models.load(folder) end, case[4] or case[2])
      end)
    end)
  end

  it("is refused on saving", function()
    files.with_folder(function(folder)
      local function refuses(name, class, options, words)
        expect.error(
          function() neap.models.save(folder .. name, small_model(class, options)) end,
          words
        )
      end
      refuses("", "Gemma2", { scale = 0.3 }, "scale")
      refuses("a.gguf", "Gemma2", { scale = 0.5 }, "scale")
      refuses("a.gguf", "Mistral", { window = 4 }, "window")
      refuses("a.gguf", "Qwen3MoE", { dense_layers = { 1 } }, "every layer")
    end)
  end)
end)
