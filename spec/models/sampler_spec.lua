local Sequence = require "neap.models.sequence"
local expect = require "spec.support.expect"
local generator = require "neap.base.generator"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"
local sampler = require "neap.models.sampler"

local WIDE = 4500 -- more than is searched whole, and no multiple of a block
local wide = neap.models.Llama { vocab = WIDE, layers = 1, width = 8, heads = 2 }
local read = Sequence.reader "test"

local function sequence_of(options, count) return Sequence.new(read(wide, options), { 1 }, count) end

-- The chance of each id, by a sort in plain Lua.
local function chances_of(logits, options)
  local order, weights, total = {}, {}, 0
  for id in ipairs(logits) do
    order[id] = id
  end
  table.sort(
    order,
    function(a, b) return logits[a] > logits[b] or logits[a] == logits[b] and a < b end
  )
  for rank = 1, options.top_k or #logits do
    weights[rank] = math.exp((logits[order[rank]] - logits[order[1]]) / (options.temperature or 1))
    total = total + weights[rank]
  end
  local chances, kept = {}, 0
  for rank, weight in ipairs(weights) do
    if kept >= (options.top_p or 1) * total or weight < (options.min_p or 0) then break end
    chances[order[rank]], kept = weight, kept + weight
  end
  for id, weight in pairs(chances) do
    chances[id] = weight / kept
  end
  return chances
end

on_devices("the sampler", function(device)
  it("draws from just the right chances, with ties at the edge and a heavy tail", function()
    local list = {}
    for id = 1, WIDE do
      list[id] = -4 - id % 3
    end
    for id, logit in pairs { [1] = 2, [256] = 3, [257] = 2, [900] = 2, [4400] = 2, [WIDE] = 2.5 } do
      list[id] = logit
    end
    local rows, rounds = 40, 50
    local logits = neap.tensor(list, { device = device }):expand(rows, WIDE)
    for _, options in ipairs {
      { temperature = 0.7 },
      { top_p = 0.48 },
      { top_p = 0.15, temperature = 1.3 },
      { min_p = 0.5 },
      { min_p = 0.1, top_p = 0.4 },
      { top_k = 4 },
      { top_k = 5, top_p = 0.8 },
    } do
      local chances, counts, sequences = chances_of(list, options), {}, {}
      for row = 1, rows do
        sequences[row] = sequence_of(options, rounds)
      end
      for _ = 1, rounds do
        for _, id in ipairs(sampler.draw(sequences, logits)) do
          if not chances[id] then error(id .. " has no chance") end
          counts[id] = (counts[id] or 0) + 1
        end
      end
      for id, chance in pairs(chances) do
        local mean = chance * rows * rounds
        if mean > 20 then
          assert.near(mean, counts[id], 4.5 * math.sqrt(mean * (1 - chance)) + 1e-6)
        end
      end
    end
  end)

  it(
    "gives a seed the same draws alone and in any batch, and leaves the generator alone",
    function()
      local logits = neap.randn({ 5, WIDE }, { device = device }) * 2
      local before, sequences, all =
        generator.save(), {}, {
          { seed = 1, top_p = 0.3 },
          { seed = -2, temperature = 2, frequency_penalty = 1 },
          { seed = 1, top_k = 7, log_probs = 3 },
          { repetition_penalty = 3 },
          { seed = 5, top_p = 0.6, min_p = 0.01, logit_bias = { [9] = 7 } },
        }
      for row, options in ipairs(all) do
        sequences[row] = sequence_of(options, 10 + row)
      end
      for _ = 1, 15 do
        sampler.draw(sequences, logits)
      end
      for row, options in ipairs(all) do
        local alone = sequence_of(options, 10 + row)
        repeat
          sampler.draw({ alone }, logits:narrow(1, row, 1))
        until alone.finish_reason
        assert.same(alone.ids, sequences[row].ids)
      end
      assert.same(before, generator.save())
    end
  )

  it("applies a bias and the penalties on a reply's own tokens", function()
    local logits = neap.tensor({ { 5, 4.2, 0, 9 } }, { device = device, dtype = "bfloat16" })
    local bias = { [3] = 2.4, [4] = -math.huge }
    local sequence =
      sequence_of({ presence_penalty = 1, frequency_penalty = 0.5, logit_bias = bias }, 7)
    for _ = 1, 7 do
      sampler.draw({ sequence }, logits)
    end
    assert.same({ 1, 2, 1, 1, 2, 1, 3 }, sequence.ids)
  end)

  it("gives the model's own log-probabilities", function()
    local logits = neap.randn({ 1, WIDE }, { device = device })
    local sequence = sequence_of({ temperature = 3, log_probs = 4, logit_bias = { [7] = 99 } }, 1)
    sampler.draw({ sequence }, logits)
    local all, entry = logits[1]:log_softmax(), sequence.log_probs[1]
    assert.same({ 7, 4 }, { entry.id, #entry.top })
    assert.near(all:item(7), entry.log_prob, 1e-5)
    for rank, id in ipairs(select(2, all:topk(4)):totable()) do
      assert.equal(id, entry.top[rank].id)
      assert.near(all:item(id), entry.top[rank].log_prob, 1e-5)
    end
  end)

  it("fails only the rows that have nothing to draw", function()
    local logits = neap.tensor({ { 1, 0 / 0 }, { 1, 2 }, { -math.huge, 1 } }, { device = device })
    local sequences = {}
    for row, options in ipairs { { top_p = 0.5 }, { top_p = 0.5 }, { suppress_tokens = { 2 } } } do
      sequences[row] = sequence_of(options, 5)
    end
    assert.same({ 1, 2, 1 }, sampler.draw(sequences, logits))
    assert.matches("NaN", sequences[1].failure)
    assert.same({ nil, "error" }, { sequences[2].finish_reason, sequences[3].finish_reason })
  end)
end)

describe("a sequence", function()
  local tok = neap.tokenizer.train("to be, or not to be", 262, { special_tokens = { "<|x|>" } })

  local function pieces_of(text, stops)
    local ids, pieces = tok:encode(text):totable(), {}
    local sequence = sequence_of({ tokenizer = tok, stop_strings = stops }, #ids)
    for _, id in ipairs(ids) do
      sequence:push(id)
      pieces[#pieces + 1] = sequence:take_text():match ".+"
    end
    return table.concat(pieces, "|"), sequence.finish_reason
  end

  it("holds back what may begin a stop string, and splits no character", function()
    assert.same({ "x|東杯|東", "stop" }, { pieces_of("x東杯東東京y", { "東京", "y" }) })
    assert.same({ "xy|xy", "length" }, { pieces_of("xy<|x|>xy", { "xz", "xyz" }) })
    assert.same({ "to| b", "stop" }, { pieces_of("to be, or", "e, ") })
  end)
end)

on_devices("generate", function(device)
  local function small_model(...) return require "spec.support.small_model"(...):to(device) end
  local tok = neap.tokenizer.characters "abcdefghijklmnopqrstuvwxyz0123456789é東.!"

  it("streams text up to a stop string, and says why each row ended", function()
    local model, streamed = small_model("Llama", { layers = 1 }), {}
    local options = { seed = 4, temperature = 2, max_tokens = 20, tokenizer = tok, log_probs = 0 }
    local free, details = model:generate({ 1 }, options)
    assert.same({ tok:decode(free), "length" }, { details.text, details.finish_reason })
    options.stop_strings = tok:decode(free:narrow(1, 9, 3))
    function options.on_text(text, row) streamed[row] = (streamed[row] or "") .. text end
    local ids, all = model:generate({ { 5, 6 }, { 1 } }, options)
    assert.same(free:narrow(1, 1, 11):totable(), ids[2]:totable())
    assert.same({ tok:decode(free:narrow(1, 1, 8)), "stop" }, { streamed[2], all[2].finish_reason })
    assert.same({ streamed[1], 11 }, { all[1].text, #all[2].log_probs })
  end)

  it("records nothing new for a changed option", function()
    local model, calls = small_model("Llama", { layers = 1 }), 0
    local forward = model.norm.forward
    local function count() calls = calls + 1 end
    function model.norm.forward(self, x) return forward(self, x), count() end
    model:generate({ 1 }, { max_tokens = 4 })
    for _, options in ipairs {
      { top_p = 0.5 },
      { top_k = 2, repetition_penalty = 2 },
      { log_probs = 1 },
    } do
      calls, options.max_tokens = 0, 4
      model:generate({ 1 }, options)
      assert.equal(1, calls) -- for the prompt
    end
  end)

  it("gives the same rows where the device runs ahead of the host", function()
    local model, prompts = small_model("Llama", { layers = 1 }), { { 1, 2 }, { 3 } }
    local function require_with_streams(name)
      if name ~= "neap.base.capabilities" then return require(name) end
      return function() return { has_streams = true } end
    end
    local chunk = assert(loadfile "lua/neap/models/generate.lua")
    local ahead =
      setfenv(chunk, setmetatable({ require = require_with_streams }, { __index = _G }))()
    for _, options in ipairs {
      {},
      { seed = 1, top_p = 0.9, top_k = 20 },
      { seed = 2, min_p = 0.01, presence_penalty = 2, no_repeat_ngram_size = 2, log_probs = 1 },
    } do
      options.max_tokens, options.details = 19, true
      options.stop = model:generate(prompts[1], options):item(10)
      local rows, details = ahead(model, prompts, options)
      function options.on_token() end
      local wanted, their_details = model:generate(prompts, options)
      for row, ids in ipairs(rows) do
        assert.same(wanted[row]:totable(), ids:totable())
      end
      assert.same(their_details, details)
    end
  end)

  it("refuses bad options", function()
    for message, options in pairs {
      ["needs the option tokenizer"] = { stop_strings = "a" },
      ["1 to 1024 bytes"] = { tokenizer = tok, stop_strings = { "a", "\200" } },
      ["add 1"] = { logit_bias = { [0] = 1 } },
      ["at most 1e30"] = { logit_bias = { math.huge } },
      ["presence_penalty"] = { presence_penalty = 0 / 0 },
      ["at most 20"] = { log_probs = 21 },
      ["2^53"] = { seed = 2 ^ 60 },
      ["one of neap.tokenizer's"] = { tokenizer = {} },
    } do
      expect.error(function() wide:generate({ 1 }, options) end, "sampler_spec.lua", message)
    end
  end)
end)
