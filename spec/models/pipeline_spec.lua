local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"
local small = require "spec.support.small_encoder"
local small_model = require "spec.support.small_model"

local models, WITH_TOK = neap.models, { tokenizer = small.tok }
local TEXTS = { "to be", "that is the question", "", "or not", "questions" }

describe("models.embedder", function()
  it("gives each text the vector that it has alone, in the caller's order", function()
    local model = small.model("Roberta", { dropout = 0.5 })
    for _, batch_tokens in ipairs { 1, 9, 2048 } do
      local embed =
        models.embedder(model:train(), { tokenizer = small.tok, batch_tokens = batch_tokens })
      local vectors = embed(TEXTS)
      assert.same({ true, false }, { model.training, vectors.requires_grad })
      model:eval()
      for i, text in ipairs(TEXTS) do
        expect.close(model:embed(small.ids(text))[1], vectors[i])
      end
      expect.close(vectors[2], embed(TEXTS[2]))
      assert.same({ 0, 32 }, embed({}).shape)
    end
  end)

  it("follows the pooling's length, prompts and case", function()
    local model = small.pooled()
    local embed = models.embedder(model, WITH_TOK)
    expect.close(embed(("to be "):rep(3)), embed(("to be "):rep(99)))
    expect.close(embed "that is : to be", embed("to be", { prompt_name = "query" }))
    local cut = embed("to be"):narrow(1, 1, 4)
    expect.close(cut / cut:norm(), embed("to be", { dimensions = 4 }))
    model.pooling.lowercase = true
    expect.close(embed "to é", embed "To É")
    model.pooling = models.Pooling { include_prompt = false }
    expect.close(
      model(small.ids "or not be")[{ 1, { 4, 5 } }]:mean(1),
      embed("be", { prompt = "or not " })
    )
  end)

  it("runs a T5 with no decoder, whose pooling is saved and loaded", function()
    local model =
      models.T5 { vocab = 24, width = 8, hidden = 8, layers = 1, task = "feature-extraction" }
    model.pooling = models.Pooling { modes = "max" }
    files.with_folder(function(folder)
      models.save(folder, model, WITH_TOK)
      expect.close(model(small.ids(TEXTS[1]))[1]:max(1), models.embedder(folder)(TEXTS)[1])
    end)
  end)

  it("says once that a folder has no tokenizer", function()
    files.with_folder(function(folder)
      models.save(folder, small.model "Bert")
      local _, problem = pcall(models.embedder, folder)
      assert.matches("has no tokenizer.json", problem)
      assert.is_nil(problem:find "embedder: .*embedder: ")
    end)
  end)

  it("holds no more for many texts than their vectors", function()
    local embed = models.embedder(small.model("Bert", { layers = 1 }), WITH_TOK)
    local texts = {}
    for i = 1, 2100 do
      texts[i] = TEXTS[i % 5 + 1]
    end
    collectgarbage()
    collectgarbage "stop"
    local before = neap.memory().live
    local vectors = embed(texts)
    local grown = neap.memory().live - before
    collectgarbage "restart"
    assert.is_true(grown < 1.1 * 4 * vectors:numel(), grown)
    expect.close(vectors:narrow(1, 1, 5), vectors:narrow(1, 2096, 5))
  end)

  it("names what is wrong", function()
    local model = small.model "Bert"
    local embed = models.embedder(model, WITH_TOK)
    expect.error(function() embed { "a", 5 } end, "pipeline_spec.lua", "embed: text 2 must be")
    expect.error(function() embed { "a", "\255" } end, "text 2 is not UTF-8")
    expect.error(function() embed { "a", [3] = "b" } end, "no gaps")
    expect.error(function() embed("a", "b") end, "one list")
    expect.error(function() embed("a", { dimensions = 33 }) end, "have 32")
    expect.error(function() embed("a", { prompt_name = "x" }) end, "no prompt named 'x'")
    expect.error(function() models.embedder(model) end, "tokenizer")
    expect.error(
      function() models.embedder(model, { tokenizer = small.tok, max_length = 17 }) end,
      "16"
    )
    expect.error(function() models.embedder(small_model "Llama", WITH_TOK) end, "neap generate")
    expect.error(function() models.classifier(model, WITH_TOK) end, "models.embedder")
  end)

  it("keeps subfolders in the hub's cache, and never guesses at a file that it lacks", function()
    files.with_folder(function(top)
      local served, model = top .. "served/", small.pooled()
      models.save(served, model, WITH_TOK)
      files.write(served .. "commit", ("c0ffee12"):rep(5))
      local pipe = assert(io.popen("exec luajit spec/support/hub_server.lua " .. served))
      local port, id = pipe:read():match "(%d+)\t(%d+)"
      finally(function()
        process.shell('kill "$1"', id)
        pipe:close()
      end)
      local function run(offline, script)
        script = script or 'print(require("neap").models.embedder "owner/model" "to be":item(1))'
        return (
          process.run({ "-e", script }, {
            HF_ENDPOINT = "http://127.0.0.1:" .. port,
            HF_HOME = top,
            HF_HUB_CACHE = top .. "hub",
            HF_HUB_DISABLE_IMPLICIT_TOKEN = "1",
            HF_HUB_OFFLINE = offline,
            no_proxy = "*",
          })
        )
      end
      local wanted = model:embed(small.ids "to be"):item(1, 1)
      assert.near(wanted, tonumber(run "0"), 1e-6)
      files.write(served .. "commit", ("decaf345"):rep(5))
      run("0", 'require("neap").tokenizer.load "owner/model"') -- which moves the cache to that commit
      assert.near(wanted, tonumber(run "1"), 1e-6)
      local snapshot = top .. "hub/models--owner--model/snapshots/" .. ("decaf345"):rep(5)
      for _, name in ipairs { "sentence_bert_config.json", "modules.json" } do
        assert(os.remove(snapshot .. "/" .. name))
        assert.matches(name .. ".* is not in the cache", run "1")
      end
    end)
  end)
end)

describe("models.classifier", function()
  local function by_label(labels, names)
    local scores = {}
    for i, entry in ipairs(labels) do
      assert.is_true(i == 1 or entry.score <= labels[i - 1].score)
      scores[names:find(entry.label)] = entry.score
    end
    return scores
  end

  it("scores as the kind of problem needs, with the best first", function()
    local model = small.model("Bert", { labels = { "a", "b", "c" } })
    local classify, logits = models.classifier(model, WITH_TOK), model(small.ids(TEXTS[2]))[1]
    expect.close(by_label(classify(TEXTS)[2], "abc"), logits:softmax())
    expect.close(by_label(classify(TEXTS[2], { scores = "raw" }), "abc"), logits)
    assert.same({ classify(TEXTS[2])[1] }, classify(TEXTS[2], { top = 1 }))
    model.config.problem_type = "multi_label_classification"
    expect.close(by_label(classify(TEXTS[2]), "abc"), logits:sigmoid())
    model.config.problem_type = "regression"
    expect.close(by_label(classify(TEXTS[2]), "abc"), logits)
    model.head.bias:detach():fill_(0 / 0)
    expect.error(function() classify "to be" end, "NaN")
  end)

  it("refuses labels from 0, and a problem_type that it does not know", function()
    assert.error_matches(
      function() small.model("Bert", { labels = { [0] = "no", "yes" } }) end,
      "has the key 0"
    )
    local model = small.model("Bert", { labels = 3, problem_type = "multi_label" })
    assert.error_matches(
      function() models.classifier(model, WITH_TOK) "to be" end,
      "problem_type must be one of"
    )
  end)

  it("takes pairs, and one text against many", function()
    local model = small.model("Bert", { labels = 1 })
    local classify = models.classifier(model, WITH_TOK)
    local batch = small.tok:batch({ "to be" }, { pairs = { "or not" } })
    local wanted = model(batch.ids, { types = batch.types }):sigmoid():item()
    assert.near(wanted, classify("to be", { pairs = "or not" })[1].score, 1e-6)
    assert.near(wanted, classify("to be", { pairs = TEXTS })[4][1].score, 1e-6)
    assert.near(wanted, classify({ "to be", "is" }, { pairs = { "or not", "" } })[1][1].score, 1e-6)
    expect.error(function() classify({ "a", "b" }, { pairs = { "c" } }) end, "2 texts, and 1 pairs")
  end)

  it("joins a token classifier's labels into spans, and cuts no text", function()
    local model =
      small.model("Bert", { task = "token-classification", labels = { "O", "B-X", "I-X" } })
    local classify, chosen = models.classifier(model, WITH_TOK), { { 2, 1, 2, 3, 2, 1, 3, 3 } }
    function model.head() return neap.tensor(chosen, { dtype = "int64" }):one_hot(3) * 99.5 end
    assert.same({
      { label = "X", score = 1, first = 4, last = 12, text = "questions" },
      { label = "X", score = 1, first = 14, last = 15, text = "to" },
      { label = "X", score = 1, first = 20, last = 21, text = "or" },
    }, classify "é questions to be or")
    expect.error(function() classify(("to "):rep(15)) end, "over 16 tokens")
  end)

  it("takes pictures as paths and as tensors", function()
    files.with_folder(function(folder)
      local model = small.model("ViT", { labels = { "a", "b", "c" } })
      models.save(folder, model)
      files.write(folder .. "preprocessor_config.json", '{"size": 8}')
      local pictures = neap.randint(0, 255, { 3, 3, 9, 11 }):to "uint8"
      neap.image.save(folder .. "x.png", pictures[3])
      local classify = models.classifier(folder, { batch_tokens = 512 })
      local wanted = model(classify.preprocessor(pictures[3]))[1]:softmax()
      for _, labels in ipairs {
        classify(pictures)[3],
        classify(pictures[3]),
        classify(folder .. "x.png"),
      } do
        expect.close(by_label(labels, "abc"), wanted)
      end
    end)
  end)
end)
