local Engine = require "neap.models.engine"
local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local small_model = require "spec.support.small_model"

local function random_ids(count) return neap.randint(1, 40, { count }) end

local function drain(engine)
  repeat
  until not engine:step()
  local stats = engine:stats()
  assert.same({ stats.pages, 0, 0 }, { stats.free_pages, stats.running, stats.waiting })
end

-- Each token must be the likeliest in a pass over the whole sequence, with no cache.
local function expect_alone(model, prompt, request, count)
  local reply = request.sequence.ids
  assert.equal(count, #reply, request.sequence.failure)
  local ids = neap.cat { prompt, neap.tensor(reply, { dtype = "int64" }) }
  local logits = neap.no_grad(model, ids:unsqueeze(1):to(model.tokens.weight.device))[1]
  assert.same(logits:narrow(1, #prompt, count):argmax(2):totable(), reply)
end

-- More requests than fit, with prefixes in common. Some leave, and some are sent back to wait.
local function crowd(model, engine)
  local opening, prompts, requests, ends, was_sent_back = random_ids(70), {}, {}, 0, false
  for i = 1, 12 do
    prompts[i] = neap.cat { opening:narrow(1, 1, i * 37 % 70), random_ids(i % 3 + 1) }
    requests[i] = engine:add(prompts[i], {
      max_tokens = 10 + 3 * i,
      on_token = function(_, own)
        return i % 4 == 0 and #own.sequence.ids == 7 and own:cancel() or nil
      end,
      on_finish = function() ends = ends + 1 end,
    })
  end
  while engine:step() do
    was_sent_back = was_sent_back or engine.waiting[1] and engine.waiting[1].told > 0
  end
  drain(engine)
  assert.same({ 12, true }, { ends, was_sent_back })
  for i, request in ipairs(requests) do
    assert.equal(i % 4 == 0 and "cancelled" or "length", request.finish_reason)
    expect_alone(model, prompts[i], request, i % 4 == 0 and 7 or 10 + 3 * i)
  end
end

local function varied_model()
  local model = small_model("Qwen3", { context = 128 })
  local layer = model.blocks[1].attention
  layer.window, layer.softcap, layer.scale = 37, 2, 0.7
  return model
end

on_devices("the engine", function(device)
  it("gives each of a crowd what it would get alone", function()
    neap.seed(1)
    local odd = device ~= "cpu" and small_model("Llama", { context = 128, head_dim = 12 }) or nil
    for _, model in ipairs { varied_model(), small_model("GPT2", { context = 128 }), odd } do
      crowd(model, Engine.new(model:to(device), { capacity = 256, rows = 6, chunk = 24 }))
    end
  end)
end)

describe("the engine", function()
  before_each(function() neap.seed(1) end)

  it("does the same as a GPU does it, with and without a kernel for its heads", function()
    for _, can_append in ipairs { true, false } do
      local model = varied_model()
      local engine = Engine.new(model, { capacity = 256, rows = 6, chunk = 24 })
      local cache, used = engine.reader.cache, 0
      cache.can, cache.steps = { has_graphs = true, has_streams = true }, {}
      cache.slots[1].can_append = can_append
      function cache.advance(self, histories, ids)
        used = used + (neap.is_tensor(ids) and 1 or 0)
        return getmetatable(self).advance(self, histories, ids)
      end
      crowd(model, engine)
      assert.is_true(used > 20 and #require("neap.base.check").sorted_keys(cache.steps) <= 4)
    end
  end)

  it("batches rows on both sides of the length at which rope changes", function()
    local model = small_model("Llama", {
      rope_scaling = {
        factors = { 1, 1, 1, 1 },
        long_factors = { 9, 7, 5, 3 },
        original_max_position_embeddings = 40,
      },
    })
    local engine, ids, requests = Engine.new(model), random_ids(50), {}
    for _, length in ipairs { 33, 38, 50 } do
      requests[length] = engine:add(ids:narrow(1, 1, length), { max_tokens = 6 })
    end
    drain(engine)
    for length, request in pairs(requests) do
      local wanted = model:generate(ids:narrow(1, 1, length), { max_tokens = 6, cache = false })
      assert.same(wanted:totable(), request.sequence.ids)
    end
  end)

  it("reads a bounded chunk in each step, and a shared prefix once", function()
    local engine, opening = Engine.new(small_model "Llama", { chunk = 20 }), random_ids(70)
    local first, second =
      engine:add(opening, { max_tokens = 9 }), engine:add(opening, { max_tokens = 9 })
    for step = 1, 3 do
      engine:step()
      assert.equal(20 * step, first.read + second.read)
    end
    engine:step()
    engine:step()
    assert.same(
      { 6, 64, 4 },
      { second.read, second.reused, engine:stats().pages - engine:stats().free_pages }
    )
    drain(engine)
    assert.same(first.sequence.ids, second.sequence.ids)
    local later = engine:add(opening)
    drain(engine)
    assert.same({ 64, 96 - 70 }, { later.reused, #later.sequence.ids })
  end)

  it("refuses what can never fit, and survives errors of the model and of callbacks", function()
    local model, prompt = small_model "Llama", random_ids(5)
    local engine = Engine.new(model, { capacity = 64, rows = 2 })
    expect.error(function() engine:add(prompt, { max_tokens = 60 }) end, "the context of 64")
    local rude = engine:add(prompt, { max_tokens = 3, on_token = function() error "mine" end })
    local other, waiting = engine:add(prompt, { max_tokens = 3 }), engine:add(prompt)
    expect.error(function() engine:step() end, "mine")
    rude:cancel()
    waiting:cancel()
    drain(engine)
    expect_alone(model, prompt, other, 3)

    local norm, failed = model.norm, engine:add(prompt)
    model.norm = function() error "broken" end
    drain(engine)
    assert.equal("error", failed.finish_reason)
    assert.matches("broken", failed.sequence.failure)
    model.norm = norm
    other = engine:add(prompt, { max_tokens = 3 })
    drain(engine)
    expect_alone(model, prompt, other, 3)
  end)
end)
