local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local small_model = require "spec.support.small_model"

local IDS = neap.arange(1, 12):unsqueeze(1)

on_devices("models.load", function(device)
  -- Transformers saved these folders, and its logits for IDS.
  for name in ("gpt2 llama qwen2 qwen3 mistral gemma2 gemma3 phi3 qwen3_moe"):gmatch "%S+" do
    it("gives the logits of Transformers for " .. name, function()
      local model = neap.models.load("spec/fixtures/" .. name, { device = device })
      expect.close(
        neap.load("spec/fixtures/" .. name .. "/logits.npy"),
        model(IDS:to(device)),
        1e-4
      )
      assert.same({ false, { 3 } }, { model.training, model.config.stop })
      assert.is_nil(model.config.uninitialised)
    end)
  end

  for class, options in pairs { GPT2 = { bias = false }, Qwen2 = { tied = false }, Qwen3 = {} } do
    it("reads what models.save wrote of " .. class .. ", ready to train", function()
      files.with_folder(function(folder)
        local model, ids = small_model(class, options):to(device), IDS:to(device)
        neap.models.save(folder, model)
        local loaded = neap.models.load(folder, { device = device })
        assert.equal(class, tostring(loaded):match "%w+")
        expect.close(model(ids), loaded(ids))
        loaded(ids):square():sum():backward()
        for _, parameter in ipairs(loaded:parameters()) do
          assert.same(parameter.shape, parameter.grad.shape)
        end
      end)
    end)
  end
end)

describe("a model's folder", function()
  local folder, config, tensors

  local function load()
    json.write("spec", folder .. "config.json", config)
    neap.save(folder .. "model.safetensors", tensors)
    return neap.models.load(folder)
  end

  before_each(function()
    folder = files.make_folder()
    config = json.read("spec", "spec/fixtures/qwen3/config.json")
    tensors = neap.load "spec/fixtures/qwen3/model.safetensors"
  end)
  after_each(function() files.remove_folder(folder) end)

  it("keeps its other fields and its tokenizer's files, in the dtype asked for", function()
    config.note = "kept"
    neap.tokenizer.train("abab", 257):save(folder .. "tokenizer.json")
    files.write(folder .. "chat_template.jinja", "{{ messages }}")
    local model, tok = load(), neap.tokenizer.load(folder)
    files.with_folder(function(out)
      neap.models.save(out, model, { tokenizer = tok, dtype = "float16" })
      assert.equal("kept", json.read("spec", out .. "config.json").note)
      assert.equal("{{ messages }}", files.read(out .. "chat_template.jinja"))
      assert.equal("float16", neap.load(out .. "model.safetensors")["model.norm.weight"].dtype)
      assert.equal("bfloat16", neap.models.load(out, { dtype = "bfloat16" }).norm.weight.dtype)
    end)
  end)

  it("ties a saved head only if it equals the embedding", function()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    assert.is_nil(load().head)
    tensors["lm_head.weight"] = tensors["lm_head.weight"] * 2
    expect.close(tensors["lm_head.weight"]:to "float32", load().head.weight)
  end)

  it("loads without drawing random numbers", function()
    neap.seed(1)
    local first = neap.rand(1):item()
    neap.seed(1)
    load()
    assert.equal(first, neap.rand(1):item())
  end)

  it("is refused, with the cause, for a config that neap cannot follow", function()
    for _, case in ipairs {
      { "model_type", "mamba", "'mamba' is not supported" },
      { "hidden_act", "gelu", "hidden_act = 'gelu'" },
      { "quantization_config", { bits = 4 }, "quantization_config" },
      { "rope_scaling", { type = "yarn" }, "'yarn'" },
      { "layer_types", { "sliding_attention" }, "sliding_attention" },
      {
        "rope_parameters",
        { full_attention = { rope_theta = 5 } },
        "rope_parameters.full_attention",
      },
      { "attention_chunk_size", 4, "attention_chunk_size = 4" },
      { "per_layer_config", { ["0"] = { rms_norm_eps = 1 } }, "per_layer_config" },
      { "transformers_weights", "other.safetensors", "transformers_weights" },
      { "configuration_files", { "config.4.0.0.json" }, "configuration_files" },
      { "is_causal", "no", "is_causal must be" },
      { "hidden_size", "wide", "hidden_size must be" },
      { "vocab_size", 1e12, "config.json needs" },
      { "num_hidden_layers", 1e9, "too few tensors" },
      { "num_hidden_layers", 1, "no place for layers.1" },
      { "num_key_value_heads", 3, "do not divide" },
      { "tie_word_embeddings", false, "lacks lm_head.weight" },
    } do
      local field, before = case[1], config[case[1]]
      config[field] = case[2]
      expect.error(load, folder, case[3])
      config[field] = before
    end
  end)

  it("reads rope from the field that Transformers takes", function()
    config.rope_scaling, config.rope_theta = {}, 7
    config.rope_parameters = { rope_type = "default", rope_theta = 30 }
    assert.equal(30, load().blocks[2].attention.rope_base)
    config.rope_scaling = { type = "llama3", factor = 2, low_freq_factor = 1, high_freq_factor = 3 }
    local c = load().config
    assert.same({ 7, c.context }, { c.rope_base, c.rope_scaling.original_max_position_embeddings })
    config.rope_scaling.original_max_position_embeddings = 20
    config.original_max_position_embeddings = 10
    assert.equal(10, load().config.rope_scaling.original_max_position_embeddings)
  end)

  it("lets tokens see later ones if is_causal is false", function()
    local wanted = load()
    for _, block in ipairs(wanted.blocks) do
      block.attention.causal = false
    end
    config.is_causal = false
    expect.close(wanted(IDS), load()(IDS))
  end)

  it("takes GPT-2's fields by their other names, and refuses a window on its cache", function()
    config = json.read("spec", "spec/fixtures/gpt2/config.json")
    tensors = neap.load "spec/fixtures/gpt2/model.safetensors"
    config.num_attention_heads, config.n_head = config.n_head, 1
    config.num_hidden_layers, config.n_layer = config.n_layer, nil
    expect.close(neap.load "spec/fixtures/gpt2/logits.npy", load()(IDS), 1e-4)
    config.sliding_window = 3
    expect.error(load, "sliding_window = 3")
  end)

  it("gives generate its settings, from config.json if it has no file for them", function()
    config.repetition_penalty, config.max_length = 1.5, 9
    assert.same({ repetition_penalty = 1.5, max_length = 9 }, load().config.generation)
    assert.equal(7, #load():generate({ 1, 2 }, { stop = {} }))
    for text, wanted in pairs {
      ['{"temperature": 0.5, "num_beams": 1, "suppress_tokens": [0]}'] = { suppress_tokens = { 1 } },
      ['{"do_sample": true, "min_p": 0.1}'] = { temperature = 1, top_k = 50, min_p = 0.1 },
      ['{"do_sample": true, "top_k": 0, "max_new_tokens": 5}'] = { temperature = 1, max_tokens = 5 },
    } do
      files.write(folder .. "generation_config.json", text)
      assert.same(wanted, load().config.generation)
    end
    files.write(folder .. "generation_config.json", '{"top_p": "high", "do_sample": true}')
    expect.error(load, "generation_config.json: top_p must be")
  end)

  it("loads with a way to generate that neap lacks, which generate refuses by name", function()
    files.write(folder .. "generation_config.json", '{"num_beams": 4}')
    local model = load()
    expect.error(function() model:generate { 1 } end, "num_beams")
    model.config.generation.num_beams = nil
    assert.equal(2, #model:generate({ 1 }, { max_tokens = 2, stop = {} }))
    files.write(folder .. "generation_config.json", '{"do_sample": true, "typical_p": 0.5}')
    expect.error(function() load():generate { 1 } end, "typical_p")
    assert.equal(2, #load():generate({ 1 }, { max_tokens = 2, stop = {}, temperature = 0 }))
  end)

  it("is refused when its files are missing or of another kind", function()
    local function open() neap.models.load(folder) end
    expect.error(open, "has no config.json")
    tensors["model.norm.weight"] = tensors["model.norm.weight"]:to "int8"
    expect.error(load, "norm.weight is int8")
    os.remove(folder .. "model.safetensors")
    expect.error(open, "has no model.safetensors")
    files.write(folder .. "pytorch_model.bin", "")
    expect.error(open, "pickle")
    expect.error(function() neap.models.load(folder .. "config.json") end, "give the folder")
    expect.error(function() neap.models.load(folder, { dtype = "int8" }) end, "dtype must be")
  end)

  it("is not written for a model that Transformers could not hold", function()
    local model = small_model "Llama"
    model.extra = neap.nn.Linear(2, 2)
    expect.error(function() neap.models.save(folder, model) end, "no place for extra")
    expect.error(function() neap.models.save(folder, model.extra) end, "neap.models")
    assert.same({}, files.list(folder))
  end)
end)
