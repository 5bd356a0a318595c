local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local lfs = require "lfs"
local neap = require "neap"
local small = require "spec.support.small_encoder"

local models, folder = neap.models, nil
local IDS = neap.tensor({ { 3, 6, 7, 8, 9, 4 }, { 3, 10, 11, 4, 2, 2 } }, { dtype = "int64" })
local MASK = IDS:ne(2)
local PIXELS = neap.linspace(0, 99, 2 * 3 * 64):sin():view(2, 3, 8, 8)

local TEXT_TASKS =
  "feature-extraction text-classification token-classification question-answering fill-mask"
local IMAGE_TASKS = "image-feature-extraction image-classification"

local function call(model) return model.tokens and model(IDS, MASK) or model(PIXELS) end

local function edit(name, fields)
  local settings = json.read("spec", folder .. name)
  for field, value in pairs(fields) do
    settings[field] = value
  end
  json.write("spec", folder .. name, settings)
end

local function refused(...)
  expect.error(function() models.load(folder) end, folder, ...)
end

describe("encoders", function()
  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  for class in ("Bert DistilBert Roberta XLMRoberta ViT ResNet"):gmatch "%S+" do
    local tasks = class:find "[Bb]ert" and TEXT_TASKS or IMAGE_TASKS
    local classifying = tasks:match "%S+ (%S+)"

    it("save and load " .. class .. " in every task", function()
      for task in tasks:gmatch "%S+" do
        local model = small.model(class, { task = task })
        models.save(folder, model)
        local loaded = models.load(folder, { task = task == "fill-mask" and task or nil })
        assert.equal(task, loaded.config.task)
        expect.close(call(model), call(loaded), 0)
      end
    end)

    it("give " .. class .. " a new head, with the same gradients in every way", function()
      models.save(folder, small.model(class))
      expect.error(function() models.load(folder, { task = classifying }) end, "give labels")
      local function gradients(recompute, wrap)
        neap.seed(2)
        local model = models.load(folder, { labels = { "a", "b", "c" }, recompute = recompute })
        wrap(function() neap.cross_entropy(call(model:train()), { 3, 1 }):backward() end)()
        local all = {}
        for i, parameter in ipairs(model:parameters()) do
          all[i] = parameter.grad:reshape(-1)
        end
        return neap.cat(all)
      end
      local wanted = gradients(false, assert)
      expect.close(wanted, gradients(true, assert), 1e-4)
      expect.close(wanted, gradients(false, neap.compile), 1e-3)
    end)

    it("run " .. class .. " in half precision, quantised, and with an adapter", function()
      local model = small.model(class, { labels = 3 })
      local wanted = call(model)
      models.save(folder, model)
      expect.close(wanted, call(models.load(folder, { dtype = "bfloat16" })):to "float32", 0.1)
      expect.close(wanted, call(neap.quantize(model, "q8_0")), 0.1)
      if class == "ResNet" then return end
      model = neap.lora.attach(models.load(folder))
      model.blocks[1].attention.qkv.up.weight:detach():fill_(0.3)
      neap.lora.save(folder .. "adapter", model)
      assert.is_false(call(model):allclose(wanted))
      expect.close(call(model), call(models.load(folder .. "adapter")), 1e-4)
    end)
  end

  it("give a padded text the states that it has alone", function()
    local alone = IDS[{ { 2, 2 }, { 1, 4 } }]
    for _, class in ipairs { "Bert", "DistilBert", "Roberta" } do
      local model = small.model(class)
      expect.close(model(alone)[1], model(IDS, MASK)[{ 2, { 1, 4 } }])
    end
    local model, left = small.model "Roberta", IDS:roll(2, 2)
    expect.close(model(alone)[1], model(left, left:ne(2))[{ 2, { 3, 6 } }])
    model = small.model "Bert"
    local types = neap.ones_like(IDS)
    expect.close(model(IDS), model(IDS, { types = types }))
    assert.is_false(model(IDS):allclose(model(IDS, { types = types + 1 })))
    expect.error(function() model(IDS:tile { 1, 3 }) end, "18 tokens", "context of 16")
  end)

  it("keep a head for its own labels, and forget its problem_type with it", function()
    local model = small.model("Bert", { labels = { "x", "y" }, problem_type = "regression" })
    models.save(folder, model)
    expect.close(call(model), call(models.load(folder, { labels = { "x", "y" } })), 0)
    local other = models.load(folder, { labels = 2 })
    assert.is_false(call(model):allclose(call(other)))
    models.save(folder, other)
    assert.is_nil(json.read("spec", folder .. "config.json").problem_type)
    local finder = models.load(folder, { task = "question-answering", labels = 2 })
    assert.same({ 2, 6, 2 }, call(finder).shape)
  end)

  it("train a new head beside an adapter, which then brings it", function()
    for _, class in ipairs { "Bert", "DistilBert", "Roberta", "ViT" } do
      models.save(folder, small.model(class))
      local model = neap.lora.attach(models.load(folder, { labels = { "x", "y", "z" } }))
      neap.cross_entropy(call(model), { 1, 2 }):backward()
      neap.optim.SGD(model:parameters(), { lr = 1 }):step()
      assert.is_true(model.head.bias:ne(0):all():item())
      neap.lora.save(folder .. "adapter", model)
      local loaded = models.load(folder .. "adapter")
      assert.same({ "x", "y", "z" }, loaded.config.labels)
      expect.close(call(model), call(loaded), 1e-4)
    end
    files.write(folder .. "preprocessor_config.json", '{"size": 8}')
    assert.equal(3, #models.classifier(folder .. "adapter")(neap.ones(3, 8, 8):to "uint8"))
    local path, older = folder .. "adapter/adapter_model.safetensors", {}
    local wanted = call(models.load(folder .. "adapter"))
    for name, x in pairs((neap.load(path))) do
      older[name:gsub("layers(.%d.)attention.q_proj", "encoder.layer%1attention.attention.query")] =
        x
    end
    neap.save(path, older)
    expect.close(wanted, call(models.load(folder .. "adapter")))
  end)

  it("leave a pooling's dense steps out of an adapter", function()
    models.save(folder, small.pooled())
    local model, ids = neap.lora.attach(models.load(folder)), small.ids "to be"
    model.blocks[1].mlp.up.up.weight:detach():fill_(0.1)
    neap.lora.save(folder .. "adapter", model)
    expect.close(model:embed(ids), models.load(folder .. "adapter"):embed(ids), 1e-4)
  end)

  it(
    "follow a pooling's one mode, and refuse sentence-transformers' names for its fields",
    function()
      local model, ids = small.model "Bert", small.ids "to be"
      model.pooling = models.Pooling()
      model.pooling.modes = "cls"
      models.save(folder, model)
      for _, each in ipairs { model, models.load(folder) } do
        expect.close(model(ids):select(2, 1), each:embed(ids))
      end
      expect.error(function() model.pooling.mode = "max" end, "no effect", "modes")
      expect.error(function() model.pooling.max_seq_length = 4 end, "no effect", "max_length")
    end
  )

  it("save edited models, and name the part that cannot be saved", function()
    local model = small.model("Roberta", { labels = 2 })
    table.remove(model.blocks)
    model.head, model.config.labels = neap.nn.Linear(32, 3), { "a", "b", "c" }
    models.save(folder, model)
    model.blocks[1].norm2 = neap.nn.RMSNorm(32)
    expect.error(function() models.save(folder, model) end, "blocks.1.norm2")
    assert.same({ 2, 3 }, call(models.load(folder)).shape)
  end)

  it("refuse by name the fields that they do not follow", function()
    for _, case in ipairs {
      { "Bert", { position_embedding_type = "relative_key" }, "position_embedding_type" },
      { "Bert", { is_decoder = true }, "is_decoder" },
      { "Bert", { hidden_act = "mish" }, "mish" },
      { "Bert", { num_hidden_layers = 1e9 }, "too few tensors" },
      { "Bert", { num_hidden_layers = 1 }, "no place for encoder.layer.1" },
      { "Bert", { architectures = { "BertForMultipleChoice" } }, "BertForMultipleChoice" },
      { "ViT", { image_size = 12 }, "position_embeddings" },
      { "ResNet", { hidden_act = "gelu" }, "hidden_act" },
    } do
      models.save(folder, small.model(case[1]))
      edit("config.json", case[2])
      refused(case[3])
    end
  end)

  it("pool in each mode, whichever side the padding is on", function()
    local states =
      neap.tensor { { { 1 }, { 5 }, { 3 }, { 0 / 0 } }, { { 9 }, { 1 }, { 5 }, { 3 } } }
    local mask = neap.tensor { { true, true, true, false }, { false, true, true, true } }
    local pool = models.Pooling {
      modes = { "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken" },
    }
    local wanted = { 1, 5, 3, 9 / math.sqrt(3), 20 / 6, 3 }
    expect.close({ wanted, wanted }, pool(states, mask))
    wanted = { 5, 5, 4, 8 / math.sqrt(2), 19 / 5, 3 }
    expect.close({ wanted, wanted }, pool(states, mask, states:select(3, 1):ne(1)))
    expect.error(function() pool(states, mask:narrow(2, 1, 1)) end, "must be bool [2, 4]")
  end)

  it("save and load a pooling, and remove one that is outdated", function()
    local model = small.pooled()
    models.save(folder, model)
    local loaded = models.load(folder)
    expect.close(model:embed(IDS, MASK), loaded:embed(IDS, MASK), 0)
    local own = loaded.pooling
    assert.same({ 8, "that is : ", "dot" }, { own.max_length, own.prompts.query, own.similarity })
    models.save(folder, small.model "Bert")
    loaded = models.load(folder)
    expect.close(loaded(IDS):mean(2), loaded:embed(IDS))
  end)

  it("read older files of sentence-transformers, and refuse what they do not follow", function()
    local model = small.model "Bert"
    model.pooling = models.Pooling()
    models.save(folder, model)
    files.write(folder .. "1_Pooling/config.json", '{"pooling_mode_cls_token": true}')
    os.remove(folder .. "sentence_bert_config.json")
    files.write(folder .. "sentence_roberta_config.json", '{"max_seq_length": 5}')
    local own = models.load(folder).pooling
    assert.same({ { "cls" }, 5 }, { own.modes, own.max_length })
    model = small.pooled()
    for _, case in ipairs {
      { "sentence_bert_config.json", "query_length", 4 },
      { "sentence_bert_config.json", "max_seq_length", "long" },
      { "config_sentence_transformers.json", "default_prompt_name", "other" },
      { "2_Dense/config.json", "in_features", 32 },
      { "2_Dense/config.json", "module_input_name", "token_embeddings" },
      { "2_Dense/config.json", "activation_function", "os.system" },
    } do
      models.save(folder, model)
      edit(case[1], { [case[2]] = case[3] })
      refused(case[1], case[2])
    end
    edit("modules.json", { [2] = { type = "sentence_transformers.models.Pooling", path = ".." } })
    refused "the path '..'"
  end)

  it("save subfolders whole or not at all", function()
    local before, model = small.model "Bert", small.pooled()
    models.save(folder, before)
    for _, block in ipairs { files.write, function(path) lfs.link("nowhere", path, true) end } do
      block(folder .. "2_Dense", "")
      expect.error(function() models.save(folder, model) end, "2_Dense")
      assert.same({ "2_Dense", "config.json", "model.safetensors" }, files.list(folder))
      os.remove(folder .. "2_Dense")
    end
    local rename = os.rename
    local stand_in = stub(os, "rename", function(from, to)
      if to == folder .. "2_Dense/model.safetensors" then error "the process dies" end
      return rename(from, to)
    end)
    local ok = pcall(models.save, folder, model)
    stand_in:revert()
    assert.same({ false }, { ok, (io.open(folder .. "config.json")) })
    expect.close(model:embed(IDS), models.load(folder):embed(IDS), 0)
    assert.is_nil(lfs.attributes(folder .. ".neap-ready"))
  end)
end)
