-- `models.save` writes the model as it is now, and changes a folder whole or not at all.
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local lfs = require "lfs"
local neap = require "neap"
local process = require "spec.support.process"
local small_model = require "spec.support.small_model"

local models, nn = neap.models, neap.nn

local IDS = neap.arange(1, 12):unsqueeze(1)

local function grow(embedding)
  embedding.weight = nn.parameter(neap.cat { embedding.weight:detach(), neap.randn(7, 32) })
end

describe("models.save", function()
  local folder

  local function contents()
    local found = {}
    for _, name in ipairs(files.list(folder)) do
      found[name] = lfs.attributes(folder .. name, "mode") ~= "file" or files.read(folder .. name)
    end
    return found
  end

  local function reloaded(class)
    models.save(folder, small_model(class, { stop = 3 }))
    return models.load(folder)
  end

  before_each(function() folder = files.make_folder() end)
  after_each(function() files.remove_folder(folder) end)

  for name, case in pairs {
    ["a grown embedding"] = { "Llama", function(model) grow(model.tokens) end },
    ["more positions"] = { "GPT2", function(model) grow(model.positions) end },
    ["a block fewer"] = { "Qwen3", function(model) table.remove(model.blocks, 1) end },
    ["a block twice"] = { "GPT2", function(model) model.blocks[3] = model.blocks[1] end },
    ["an untied head"] = {
      "GPT2",
      function(model) model.head = nn.Linear(32, 40, { bias = false }) end,
    },
    ["a head tied by hand"] = {
      "Llama",
      function(model)
        model.head = nn.Linear(32, 40, { bias = false })
        model.head.weight = model.tokens.weight
      end,
    },
    ["an edited config"] = {
      "Qwen2",
      function(model)
        model.config.rope_base, model.config.eps, model.config.causal = 20, 0.1, false
      end,
    },
    ["edited layers"] = {
      "Llama",
      function(model)
        for _, block in ipairs(model.blocks) do
          block.attention.rope_base, block.norm1.eps, block.norm2.eps, model.norm.eps = 9, 1, 1, 1
          block.attention.qkv.bias = nn.parameter(neap.randn(64))
        end
      end,
    },
  } do
    it("writes a model that has " .. name, function()
      local model = reloaded(case[1])
      case[2](model)
      models.save(folder, model)
      local loaded = models.load(folder)
      expect.close(model(IDS), loaded(IDS))
      assert.equal(model.positions and #model.positions.weight or 96, loaded.config.context)
    end)
  end

  for piece, change in pairs {
    ["own forward"] = function(model)
      function model.forward() end
    end,
    ["blocks.2: it is Sequential"] = function(model)
      model.blocks[2] = nn.Sequential(model.blocks[2])
    end,
    ["blocks.2.mlp: it is a function"] = function(model) model.blocks[2].mlp = neap.tanh end,
    ["blocks.2.norm1: it is LayerNorm"] = function(model) model.blocks[2].norm1 = nn.LayerNorm(32) end,
    ["blocks.2.attention.rope_base"] = function(model) model.blocks[2].attention.rope_base = 5 end,
    ["blocks.1.norm2.eps"] = function(model) model.blocks[1].norm2.eps = 0.5 end,
    ["blocks.1.attention.out.bias"] = function(model)
      model.blocks[1].attention.out = nn.Linear(32, 32)
    end,
    ["head.bias"] = function(model) model.head = nn.Linear(32, 40) end,
    ["head.weight"] = function(model) model.head = nn.Linear(32, 2, { bias = false }) end,
    ["stop token 41"] = function(model) model.config.stop = 41 end,
  } do
    it("refuses what the format cannot hold: " .. piece, function()
      local model = reloaded "Llama"
      local before = contents()
      change(model)
      expect.error(function() models.save(folder, model) end, "save: ", piece)
      assert.same(before, contents())
    end)
  end

  it("writes the model's stop tokens to both files, and its settings for generate", function()
    local model = reloaded "Llama"
    model.config.stop = { 9, 4 }
    for _, settings in ipairs {
      { temperature = 0.5, suppress_tokens = { 1 }, max_tokens = 7, num_beams = 2 },
      { repetition_penalty = 2 },
    } do
      model.config.generation = settings
      models.save(folder, model)
      model = models.load(folder)
      assert.same(settings, model.config.generation)
    end
    assert.matches('"repetition_penalty": 2.0', contents()["generation_config.json"], 1, true)
    for _, name in ipairs { "config.json", "generation_config.json" } do
      assert.same({ 8, 3 }, json.read("spec", folder .. name).eos_token_id)
    end
  end)

  it("neither rounds the wider of two dtypes nor overflows float16", function()
    local model = small_model "Llama"
    model.tokens:to "bfloat16"
    models.save(folder, model)
    expect.close(model.norm.weight, models.load(folder).norm.weight, 0)
    model.norm.weight:detach():fill_(1e6)
    expect.error(function() models.save(folder, model, { dtype = "float16" }) end, "norm.weight")
  end)

  it("leaves a folder whose generation_config.json is read as Transformers reads it", function()
    reloaded "Llama"
    local function load_with(text)
      files.write(folder .. "generation_config.json", text)
      return models.load(folder)
    end
    assert.same({ 3 }, load_with("{}").config.stop)
    assert.is_nil(load_with('{"eos_token_id": null}').config.stop)
    local model = load_with '{"min_length": 9, "min_new_tokens": 0, "suppress_tokens": [0, 500]}'
    assert.same({ 1 }, model.config.generation.suppress_tokens)
    assert.equal(0, #model:generate({ 5 }, { stop = neap.arange(2, 40):totable() }))
    load_with('{"cache_implementation": "static"}'):generate { 5 }
    model = load_with '{"cache_implementation": "quantized"}'
    expect.error(function() model:generate { 5 } end, "cache_implementation")
  end)

  it("removes the older model's files, and no others", function()
    local index =
      '{"weight_map": {"a": "part-1.safetensors", "b": "../x.safetensors", "c": "notes"}}'
    files.write(folder .. "model.safetensors.index.json", index)
    for name in
      ("part-1.safetensors pytorch_model.bin merges.txt notes mine.safetensors"):gmatch "%S+"
    do
      files.write(folder .. name, "old")
    end
    models.save(folder, small_model "Llama")
    local kept =
      "config.json generation_config.json merges.txt mine.safetensors model.safetensors notes"
    assert.equal(kept, table.concat(files.list(folder), " "))
    models.save(folder, small_model "Llama", { tokenizer = neap.tokenizer.train("abab", 257) })
    assert.same({ nil, "old" }, { contents()["merges.txt"], contents().notes })
  end)

  it("changes nothing if one of its files cannot be replaced", function()
    reloaded "Llama"
    assert(lfs.mkdir(folder .. "tokenizer.json"))
    local before, options = contents(), { tokenizer = neap.tokenizer.train("abab", 257) }
    expect.error(function() models.save(folder, small_model "GPT2", options) end, "tokenizer.json")
    assert.same(before, contents())
  end)

  it("leaves the old model or the new one, wherever its process dies", function()
    local script = [[
      local neap, left = require "neap", %d
      for _, name in ipairs { "rename", "remove" } do
        local real = os[name]
        os[name] = function(...)
          left = left - 1
          if left == 0 then os.exit(3) end
          return real(...)
        end
      end
      local model = neap.models.Llama { vocab = 260, layers = 1, width = 4, heads = 1 }
      neap.models.save(%q, model, { tokenizer = neap.tokenizer.train("to be or not to be", 260) })
    ]]
    local seen = {}
    for steps = 1, math.huge do
      local old = small_model("GPT2", { vocab = 257 })
      models.save(folder, old, { tokenizer = neap.tokenizer.train("abab", 257) })
      local _, status = process.run { "-e", script:format(steps, folder) }
      local size = neap.tokenizer.load(folder).size
      assert.equal(size, models.load(folder).config.vocab)
      if status == 0 then break end
      seen[size] = true
    end
    assert.same({ [257] = true, [260] = true }, seen)
    assert.is_nil(table.concat(files.list(folder)):find "%.neap")
  end)
end)
