local expect = require "spec.support.expect"
local files = require "spec.support.files"
local neap = require "neap"
local process = require "spec.support.process"
local small_model = require "spec.support.small_model"

local FIXTURE = "spec/fixtures/llama.gguf"
local TEXT = "the quick brown fox <|im_end|> jumps 1234 times, don't é"
local TEMPLATE = "{% for m in messages %}{{ m.content + '<|im_end|>' }}{% endfor %}"
local LLAMA3 = { factor = 8, low_freq_factor = 1, high_freq_factor = 4 }
LLAMA3.original_max_position_embeddings = 8192

describe("a model in a GGUF file", function()
  local folder, path, ids

  before_each(function()
    neap.seed(1)
    folder = files.make_folder()
    path, ids = folder .. "model.gguf", neap.randint(1, 40, { 2, 12 })
  end)

  after_each(function() files.remove_folder(folder) end)

  -- Writes the fixture with a change.
  local function edited(change)
    local tensors, metadata = neap.load(FIXTURE)
    change(metadata, tensors)
    neap.save(path, tensors, { metadata = metadata })
    return path
  end

  for _, class in ipairs { "GPT2", "Llama", "Qwen2", "Qwen3" } do
    it("is the same " .. class .. " in floats, in blocks and expanded", function()
      local model =
        small_model(class, { tied = class ~= "Qwen2", eps = 1e-3, stop = { 3, 9 } }):eval()
      neap.models.save(path, model)
      local loaded = neap.models.load(path)
      expect.close(model(ids), loaded(ids), 1e-4)
      assert.same({ 1e-3, { 3, 9 } }, { loaded.config.eps, loaded.config.stop })

      neap.models.save(path, neap.quantize(loaded, "q4_0"))
      local blocks, bytes = neap.models.load(path), files.read(path)
      expect.close(loaded(ids), blocks(ids), 1e-4)
      neap.models.save(path, blocks)
      assert.equal(bytes, files.read(path))
      neap.models.save(folder .. "plain", blocks)
      local exact = neap.dequantize(loaded)(ids)
      expect.close(exact, neap.models.load(path, { dtype = "float32" })(ids), 0)
      expect.close(exact, neap.models.load(folder .. "plain")(ids), 0)
    end)
  end

  it("has Llama's queries in llama.cpp's order, and its vectors in float32", function()
    local model = small_model "Llama"
    neap.models.save(path, model, { dtype = "bfloat16" })
    local tensors, metadata = neap.load(path)
    local wanted = model.blocks[1].attention.qkv.weight:index_select(1, { 1, 5, 2, 6, 3, 7, 4, 8 })
    expect.close(wanted:to "bfloat16", tensors["blk.0.attn_q.weight"]:narrow(1, 1, 8), 0)
    assert.same(
      { "float32", 32 },
      { tensors["output_norm.weight"].dtype, metadata["general.file_type"] }
    )
  end)

  it("keeps stretched positions", function()
    for _, scaling in ipairs { LLAMA3, { factors = { 1, 2, 3, 4 } }, { factors = { 2, 2, 2, 2 } } } do
      local model = small_model("Llama", { rope_scaling = scaling, rope_base = 5e5 }):eval()
      neap.models.save(path, model)
      local loaded = neap.models.load(path)
      assert.same(scaling, loaded.config.rope_scaling)
      expect.close(model(ids), loaded(ids), 1e-4)
    end
    local qwen = small_model("Qwen2", { rope_scaling = LLAMA3 })
    expect.error(function() neap.models.save(path, qwen) end, "rope_scaling of a Qwen2")
  end)

  it("comes with its tokenizer and settings, which outlast a save without them", function()
    local tok = neap.tokenizer.train(TEXT:rep(3), 280, { special_tokens = { "<|im_end|>" } })
    tok.chat_template = TEMPLATE
    local sampling = { temperature = 0.6, top_k = 20, top_p = 0.95 }
    neap.models.save(
      path,
      small_model("Qwen3", { vocab = 288, generation = sampling }),
      { tokenizer = tok }
    )
    local model = neap.models.load(path)
    neap.models.save(path, model)
    neap.models.save(folder .. "plain", model, { tokenizer = neap.tokenizer.load(path) })
    for _, source in ipairs { path, folder .. "plain" } do
      local loaded = neap.tokenizer.load(source)
      assert.same({ tok.size, TEMPLATE }, { loaded.size, loaded.chat_template })
      assert.same(tok:encode(TEXT):totable(), loaded:encode(TEXT):totable())
      assert.equal(
        "a",
        loaded:decode(
          loaded:chat { { role = "user", content = "a" } },
          { skip_special_tokens = true }
        )
      )
      assert.same(sampling, neap.models.load(source).config.generation)
    end
    expect.error(
      function() neap.models.save(path, small_model "Llama", { tokenizer = tok }) end,
      "only 40"
    )
  end)

  it("gives the tokens that llama.cpp gives for the fixture", function()
    local model, tok = neap.models.load(FIXTURE), neap.tokenizer.load(FIXTURE)
    local new = model:generate(tok:encode "the quick", { max_tokens = 40 })
    assert.equal(" brown fox jumps over the lazy dog.", tok:decode(new)) -- it stops at <|im_end|>
  end)

  it("follows the file's keys for splitting, framing and stopping", function()
    local function encode(change)
      return neap.tokenizer
        .load(edited(change))
        :encode("e\204\129", { add_special_tokens = true })
        :totable()
    end
    assert.equal(3, #encode(function() end))
    assert.equal(2, #encode(function(metadata)
      metadata["tokenizer.ggml.pre"], metadata["tokenizer.ggml.normalizer.nfc"] = "qwen2", nil
    end))
    assert.equal(
      1,
      encode(function(metadata)
        metadata["tokenizer.ggml.pre"], metadata["tokenizer.ggml.add_bos_token"] = "llama-bpe", nil
        metadata["tokenizer.ggml.bos_token_id"] = 0
      end)[1]
    )
    edited(function(metadata)
      metadata["neap.stop_token_ids"], metadata["tokenizer.ggml.eos_token_id"] = nil, 7
    end)
    assert.same({ 8, 1 }, neap.models.load(path).config.stop)
  end)

  it("is refused by name where neap would compute something else", function()
    for key, case in pairs {
      ["general.architecture"] = { "mamba", "architecture 'mamba'" },
      ["llama.expert_count"] = { 8, "expert_count = 8" },
      ["llama.rope.dimension_count"] = { 2, "dimension_count = 2" },
      ["llama.rope.scaling.type"] = { "yarn", "'yarn'" },
      ["llama.feed_forward_length"] = { 2 ^ 30, "ffn_gate.weight has shape" },
      ["llama.block_count"] = { 2 ^ 30, "too few tensors" },
      ["llama.attention.head_count"] = { { 2, 2 }, "a list for llama.attention.head_count" },
      ["tokenizer.ggml.pre"] = { "viking", "pre-tokenizer 'viking'", neap.tokenizer.load },
      ["tokenizer.ggml.model"] = { "rwkv", "tokenizer 'rwkv'", neap.tokenizer.load },
      ["tokenizer.ggml.token_type"] = { { 1 }, "have 1 types", neap.tokenizer.load },
    } do
      edited(function(metadata) metadata[key] = case[1] end)
      expect.error(function() (case[3] or neap.models.load)(path) end, path, case[2])
    end
    edited(function(_, tensors) tensors["blk.0.attn_q.bias"] = neap.ones(32) end)
    expect.error(function() neap.models.load(path) end, "no place for blk.0.attn_q.bias")
    edited(function(_, tensors) tensors["output_norm.weight"] = nil end)
    expect.error(function() neap.models.load(path) end, "lacks output_norm.weight")
  end)

  it("goes through the commands", function()
    local function run(...)
      local output, status = process.run { "bin/neap", ... }
      assert.equal(0, status, output)
      return output
    end
    local data = files.write(folder .. "data.txt", ("the lazy fox jumps. "):rep(40))
    local out, prompt =
      folder .. "tuned", { "--prompt", "the quick", "--temperature", "0", "--format", "plain" }
    assert.matches("^saved ", run("quantize", "--model", FIXTURE, "--out", path, "--type", "Q5_1"))
    assert.equal("q5_1", neap.load(path)["blk.0.ffn_up.weight"].type)
    assert.matches("^the quick brown fox", run("generate", "--model", path, unpack(prompt)))
    local function loss(model)
      return tonumber(run("eval", "--model", model, "--data", data):match "loss +(%S+)")
    end
    run(
      "finetune",
      "--model",
      path,
      "--data",
      data,
      "--out",
      out,
      "--lora",
      4,
      "--steps",
      10,
      "--lr",
      0.02
    )
    local tuned = loss(out)
    assert.is_true(tuned < 0.8 * loss(path))
    run("quantize", "--model", out, "--out", folder .. "merged.gguf", "--type", "f32")
    assert.near(tuned, loss(folder .. "merged.gguf"), 0.05)
    local output, status =
      process.run { "bin/neap", "quantize", "--model", "none", "--out", path, "--type", "q2_k" }
    assert.same({ 1, "q2_k" }, { status, output:match "not '(.*)'" })
  end)
end)
