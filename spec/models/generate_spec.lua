local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local small_model = require "spec.support.small_model"

local PROMPTS = { { 3, 1, 4, 1, 5 }, { 9 }, { 2, 6, 5, 3, 5, 8, 9, 7 } }
local SCALING = {
  factor = 8,
  low_freq_factor = 1,
  high_freq_factor = 4,
  original_max_position_embeddings = 16,
}

local function logits_of(model, ids)
  local input = neap.tensor(ids, { dtype = "int64", device = model.tokens.weight.device })
  return neap.no_grad(model, input:unsqueeze(1))[1]:to("cpu"):to "float32"
end

-- Each new token must be the likeliest, or within `slack` of it, in a pass with no cache.
local function expect_greedy(model, prompt, new, slack)
  local ids = neap.cat { neap.tensor(prompt, { dtype = "int64" }), new }
  local logits = logits_of(model, ids:totable()):narrow(1, #prompt, #new)
  local shortfall = logits:max(-1) - logits:gather(2, new:unsqueeze(2)):squeeze(2)
  assert.is_true(shortfall:max():item() <= slack * logits:abs():max():item())
end

-- Greedy tokens under penalties and bans, worked out in plain Lua.
local function constrained(model, prompt, options)
  local ids, size = { unpack(prompt) }, options.no_repeat_ngram_size or math.huge
  for made = 1, options.max_tokens do
    local logits = logits_of(model, ids)[-1]:totable()
    local scores, penalty = { unpack(logits) }, options.repetition_penalty or 1
    for _, id in ipairs(ids) do
      scores[id] = logits[id] < 0 and logits[id] * penalty or logits[id] / penalty
    end
    for last = size, #ids do
      local before = table.concat(ids, " ", last - size + 1, last - 1)
      if before == table.concat(ids, " ", #ids - size + 2) then scores[ids[last]] = -math.huge end
    end
    for _, id in ipairs(options.suppress_tokens or {}) do
      scores[id] = -math.huge
    end
    if made <= (options.min_tokens or 0) then scores[model.config.stop] = -math.huge end
    local best = neap.tensor(scores):argmax():item()
    if best == model.config.stop then break end
    ids[#ids + 1] = best
  end
  return { unpack(ids, #prompt + 1) }
end

on_devices("generate", function(device)
  for name, make in pairs {
    GPT2 = { "GPT2" },
    Qwen2 = { "Qwen2", { tied = false } },
    Qwen3 = { "Qwen3", { head_dim = 32 } },
    ["Llama 3"] = { "Llama", { rope_scaling = SCALING } },
  } do
    for dtype, slack in pairs { float32 = 1e-5, bfloat16 = 0.08 } do
      it(
        ("follows the whole pass of %s in %s, alone and in a batch"):format(name, dtype),
        function()
          local model = small_model(unpack(make)):to(device, dtype)
          local alone = model:generate(PROMPTS[1], { max_tokens = 70 })
          assert.same({ { 70 }, "int64", "cpu" }, { alone.shape, alone.dtype, alone.device })
          expect_greedy(model, PROMPTS[1], alone, slack)
          local batch = model:generate(PROMPTS, { max_tokens = 20 })
          for row, prompt in ipairs(PROMPTS) do
            assert.equal(20, #batch[row])
            expect_greedy(model, prompt, batch[row], slack)
          end
        end
      )
    end
  end

  it(
    "records its step once, and follows changes to the weights, a field and the prompts",
    function()
      local model, calls = small_model("Llama"):to(device), 0
      local Scaled = neap.nn.module "Scaled"
      function Scaled:forward(x)
        calls = calls + 1
        return self.inner(x) * self.scale
      end
      local scaled = Scaled()
      scaled.inner, scaled.scale, model.blocks[1].mlp = model.blocks[1].mlp, 1, scaled
      local function check(prompts)
        calls = 0
        local batch = neap.scope(model.generate, model, prompts, { max_tokens = 12 })
        local recordings = calls - #prompts
        for row, prompt in ipairs(prompts) do
          expect_greedy(model, prompt, batch[row], 1e-5)
        end
        return recordings
      end
      assert.is_true(check(PROMPTS) > 0)
      model.norm.weight:detach():neg_()
      assert.equal(0, check { PROMPTS[2], PROMPTS[1], { 4, 4 } })
      scaled.scale = -3
      assert.is_true(check(PROMPTS) > 0)
    end
  )

  it("can be called again from on_token", function()
    local model = small_model("GPT2"):to(device)
    local wanted = model:generate({ 1, 2 }, { max_tokens = 6 }):totable()
    local function on_token() model:generate({ 3, 4 }, { max_tokens = 6 }) end
    assert.same(wanted, model:generate({ 1, 2 }, { max_tokens = 6, on_token = on_token }):totable())
  end)

  it("takes a matrix of prompts, and runs under autocast", function()
    local model, prompts = small_model("Llama"):to(device), neap.randint(1, 40, { 2, 4 })
    local batch = neap.autocast("bfloat16", model.generate, model, prompts:to(device))
    assert.equal(64, #batch[2])
    expect_greedy(model, prompts[2]:totable(), batch[2], 0.08)
  end)

  it("draws with the chances that temperature, top_k and top_p leave", function()
    local model, rows = small_model("Llama", { layers = 1 }):to(device), 4000
    local logits = logits_of(model, { 7 })[1]
    for _, options in ipairs {
      { temperature = 2 },
      { top_k = 3 },
      { top_p = 0.7 },
      { temperature = 1.5, top_k = 10, top_p = 0.8 },
      { top_p = 0, top_k = 1000 },
      { min_p = 0.3 },
    } do
      local chances, order = (logits / (options.temperature or 1))
        :softmax()
        :sort { descending = true }
      local kept = math.min(options.top_k or 40, 40)
      local totals = chances:cumsum(1) / chances:narrow(1, 1, kept):sum()
      kept = options.top_p and totals:lt(options.top_p):sum():item() + 1 or kept
      chances = chances * neap.arange(1, 40):le(kept)
      chances = chances * chances:ge(chances:max() * (options.min_p or 0))
      options.max_tokens = 1
      local drawn = neap.cat(model:generate(neap.full({ 200, 1 }, 7, { dtype = "int64" }), options))
      for _ = 2, rows / 200 do
        local more = model:generate(neap.full({ 200, 1 }, 7, { dtype = "int64" }), options)
        drawn = neap.cat { drawn, neap.cat(more) }
      end
      local shares = (drawn:one_hot(40):sum(1) / rows)[order]
      assert.equal(0, (shares * chances:eq(0)):sum():item())
      assert.is_true((shares - chances / chances:sum()):abs():max():item() < 0.03)
    end
  end)

  for _, cache in ipairs { true, false } do
    it(
      "applies penalties and bans to each row's own tokens, with cache = " .. tostring(cache),
      function()
        local model = small_model("Llama"):to(device)
        model.config.stop = model:generate(PROMPTS[1], { max_tokens = 2 }):item(2)
        for _, options in ipairs {
          { repetition_penalty = 1.8 },
          { no_repeat_ngram_size = 1 },
          { no_repeat_ngram_size = 3, suppress_tokens = { 2, 7, 30 } },
          { min_tokens = 6, repetition_penalty = 0.7, no_repeat_ngram_size = 2 },
        } do
          options.max_tokens, options.cache = 25, cache
          for row, ids in ipairs(model:generate(PROMPTS, options)) do
            assert.same(constrained(model, PROMPTS[row], options), ids:totable())
          end
        end
      end
    )
  end

  it("draws afresh at each step, and the same from the same seed", function()
    local model = small_model("Qwen3"):to(device)
    local function sample(seed)
      neap.seed(seed)
      return model:generate({ 1 }, { temperature = 100, top_k = 39, top_p = 0.99 })
    end
    assert.same(sample(1):totable(), sample(1):totable())
    assert.are_not.same(sample(1):totable(), sample(2):totable())
    assert.is_true(sample(1):one_hot(40):sum(1):gt(0):sum():item() > 20)
  end)

  it("ends each row at its own stop token, or when on_token says so", function()
    local model = small_model("GPT2"):to(device)
    local function generate(options)
      neap.seed(3)
      options.max_tokens, options.temperature = 30, 3
      return model:generate(PROMPTS, options)
    end
    local free = generate {}
    model.config.stop = free[1]:item(11)
    local stopped, streamed = generate {}, { {}, {}, {} }
    generate { on_token = function(id, row) table.insert(streamed[row], id) end }
    for row, ids in ipairs(free) do
      local before = ids:eq(model.config.stop):cumsum(1):eq(0)
      assert.same(ids[before]:totable(), stopped[row]:totable())
      assert.same(streamed[row], stopped[row]:totable())
    end
    local cut = generate { stop = {}, on_token = function(_, row) return row ~= 2 end }
    assert.same({ 30, 1, 30 }, { #cut[1], #cut[2], #cut[3] })
  end)
end)

describe("generate", function()
  it("has no dropout, and leaves the model's mode as it was, even after an error", function()
    local model = small_model("GPT2", { dropout = 0.5 })
    local ids = model:generate { 1, 2 }
    expect.error(function() model:generate({ 1 }, { on_token = error }) end)
    assert.is_true(model.blocks[1].dropout.training)
    expect_greedy(model:eval(), { 1, 2 }, ids, 1e-5)
  end)

  it("leaves nothing changed while its coroutine is suspended", function()
    local model = small_model("Llama", { dropout = 0.5 })
    model.blocks[2]:eval()
    coroutine.wrap(model.generate)(model, { 1, 2 }, { on_token = coroutine.yield })
    assert.same({ true, false }, { model.blocks[1].dropout.training, model.blocks[2].training })
    assert.is_true(model(neap.arange(1, 3)).requires_grad)
  end)

  it("overlaps other calls on the model, and changes of its mode", function()
    local model, runs, got = small_model("GPT2", { dropout = 0.5 }), {}, { {}, {}, {} }
    model:generate { 1 } -- a decoder to compete for
    for row, prompt in ipairs(PROMPTS) do
      local options = { max_tokens = 4 * row, on_token = coroutine.yield }
      runs[row] = coroutine.wrap(function() model:generate(prompt, options) end)
    end
    for turn = 1, 13 do
      model:train(turn % 2 == 0)
      for row, run in ipairs(runs) do
        if turn <= 4 * row + 1 then got[row][turn] = run() end
      end
      assert.equal(turn % 2 == 0, model.dropout.training)
    end
    for row, prompt in ipairs(PROMPTS) do
      assert.same(model:generate(prompt, { max_tokens = 4 * row }):totable(), got[row])
    end
  end)

  it("takes its defaults from the model's config, under the call's own options", function()
    local model = small_model("Llama", { context = 12 })
    local greedy = model:generate({ 1, 2 }):totable()
    model.config.generation = { temperature = 50, max_tokens = 100 }
    assert.are_not.same(greedy, model:generate({ 1, 2 }):totable())
    assert.same(greedy, model:generate({ 1, 2 }, { temperature = 0 }):totable())
    assert.equal(3, #model:generate({ 1, 2 }, { max_length = 5 }))
    expect.error(function() model:generate({ 1, 2 }, { max_length = 2 }) end, "max_length")
    model.config.generation.temprature = 1
    expect.error(function() model:generate { 1 } end, "unknown option 'temprature'")
  end)

  it("fills the context by default, and refuses more", function()
    local model = small_model("GPT2", { context = 8 })
    assert.equal(5, #model:generate { 1, 2, 3 })
    assert.equal(0, #model:generate({ 1 }, { max_tokens = 0 }))
    expect.error(function() model:generate({ 1 }, { max_tokens = 8 }) end, "context of 8")
  end)

  it("refuses bad prompts and options", function()
    local model = small_model "Llama"
    expect.error(function() model:generate "text" end, "generate_spec.lua", "tok:encode")
    expect.error(function() model:generate {} end, "one id or more")
    expect.error(function() model:generate { 0 } end, "add 1")
    expect.error(function() model:generate { { 1 }, { 41 } } end, "outside 1..40")
    expect.error(function() model:generate(neap.ones(2)) end, "float32")
    expect.error(function() model:generate({ 1 }, { stop = 0 }) end, "add 1")
    expect.error(function() model:generate({ 1 }, { top_p = 2 }) end, "top_p")
    expect.error(function() model:generate({ 1 }, { temperature = -1 }) end, "temperature")
    expect.error(function() model.generate { 1 } end, "colon")
  end)
end)
