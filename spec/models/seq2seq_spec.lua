local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local timestamps = require "neap.models.seq2seq.timestamps"

local GREEDY = { max_tokens = 8, repetition_penalty = 3, log_probs = 0 }
local VOCAB, STOP, START, NO_TIMES = 321, 261, 262, 270 -- 51 times follow: a second of sound

local function with(options, more)
  local all = {}
  for _, each in ipairs { options, more } do
    for key, value in pairs(each) do
      all[key] = value
    end
  end
  return all
end

local function stirred(model)
  for _, entry in ipairs(model:named_parameters()) do
    if entry[2].ndim > 1 then entry[2]:detach():add_(neap.randn(entry[2].shape) / 8) end
  end
  return model:eval()
end

local function t5(options)
  local small = { vocab = VOCAB, width = 32, hidden = 32, heads = 2, head_dim = 16, layers = 1 }
  return stirred(neap.models.T5(with(small, options or {})))
end

local function whisper(options)
  local small = { vocab = VOCAB, width = 32, mels = 8, source_context = 50, context = 24 }
  small = with(small, { layers = 1, heads = 2, hidden = 32, start = START, stop = STOP })
  small = with(small, { decoder_layers = 1, decoder_heads = 4, decoder_hidden = 32 })
  small.speech = {
    languages = { en = 263, fr = 264 },
    tasks = { transcribe = 265, translate = 266 },
    forced = { false, 265 },
    no_timestamps = NO_TIMES,
    max_initial_timestamp = 5,
  }
  return stirred(neap.models.Whisper(with(small, options or {})))
end

local function ids(rows, count) return neap.randint(1, VOCAB, { rows, count }) end

local function chances(model, input, options)
  local found, _, details = {}, model:generate(input, with(GREEDY, options or {}))
  for row, reply in ipairs(details[1] and details or { details }) do
    for _, entry in ipairs(reply.log_probs) do
      found[#found + 1] = { row, entry.id, entry.log_prob }
    end
  end
  return neap.tensor(found)
end

for name, case in pairs {
  T5 = { t5, function() return ids(2, 9) end },
  ["a gated T5"] = {
    function(options) return t5(with({ gated = true, tied = false, layers = 2 }, options or {})) end,
    function() return ids(2, 9) end,
  },
  Whisper = { whisper, function() return neap.randn(2, 8, 100) end },
} do
  describe(name, function()
    local model, input, targets

    before_each(function()
      neap.seed(1)
      model, input, targets = case[1](), case[2](), ids(2, 6)
    end)

    it("generates with its caches as without, call after call", function()
      for _, each in ipairs { input, case[2]() } do
        local options = { prefix = { 5, 6, 7 } }
        local plain = chances(model, each, with(options, { cache = false }))
        expect.close(plain, chances(model, each, options), 1e-4)
      end
    end)

    it("generates through its layers as they are now", function()
      local before = chances(model, input)
      local block = model.decoder.blocks[1]
      block.cross.kv = neap.nn.Linear(32, 64)
      expect.close(chances(model, input, { cache = false }), chances(model, input), 1e-4)
      local mlp = block.mlp
      block.mlp = function(x) return mlp(x:cumsum(2)) end
      local after = chances(model, input)
      expect.close(chances(model, input, { cache = false }), after, 1e-4)
      assert.are_not.same(before:totable(), after:totable())
      function model.forward(_, _, so_far) return so_far:one_hot(VOCAB):roll(1, -1):to "float32" end
      local replies = model:generate(input, { prefix = { 4 }, max_tokens = 3 })
      assert.same({ 5, 6, 7 }, replies[2]:totable())
    end)

    it("leaves no NaN in its caches for the next call", function()
      local before, weight = chances(model, input), model.tokens.weight:detach()
      local kept = weight:clone()
      weight:fill_(0 / 0)
      local long = { prefix = ids(1, 12)[1] }
      expect.error(function() chances(model, input, long) end, "NaN")
      weight:copy_(kept)
      expect.close(before, chances(model, input))
    end)

    it("has the same gradients compiled and recomputed", function()
      local function gradients()
        local loss = neap.cross_entropy(model(input, targets), targets:flip(2))
        local all = neap.gradients(loss, model:parameters())
        for i, x in ipairs(all) do
          all[i] = x:flatten()
        end
        return neap.cat(all)
      end
      local wanted = gradients()
      expect.close(wanted, neap.compile(gradients)(), 1e-4)
      model.config.recompute = true
      model:zero_grad()
      neap.cross_entropy(model(input, targets), targets:flip(2)):backward()
      local all = {}
      for i, x in ipairs(model:parameters()) do
        all[i] = x.grad:flatten()
      end
      expect.close(wanted, neap.cat(all), 1e-4)
    end)

    it("comes back from a folder with its settings", function()
      model.config.generation = { begin_suppress_tokens = { 3, 4 }, max_length = 5 }
      files.with_folder(function(folder)
        neap.models.save(folder, model)
        local loaded = neap.models.load(folder)
        expect.close(model(input, targets), loaded(input, targets))
        assert.same(model.config.generation, loaded.config.generation)
        assert.same(model.config.speech, loaded.config.speech)
        local path = folder .. "generation_config.json"
        json.write("test", path, with(json.read("test", path), { num_beams = 4 }))
        expect.error(function() neap.models.load(folder):generate(input) end, "num_beams")
      end)
    end)

    it("runs quantised, as its rounded weights would", function()
      chances(model, input)
      neap.quantize(model, "q8_0")
      local logits, cached = model(input, targets), chances(model, input, { max_tokens = 2 })
      expect.close(chances(model, input, { max_tokens = 2, cache = false }), cached, 0.02)
      neap.dequantize(model)
      local exact = model(input, targets)
      assert.is_true((logits - exact):norm():item() < 0.1 * exact:norm():item())
    end)

    it("bans begin_suppress_tokens only at first", function()
      local options = { max_tokens = 2, logit_bias = { [9] = 100, [8] = 50 } }
      options.begin_suppress_tokens = { 9 }
      assert.same({ 8, 9 }, model:generate(input, options)[1]:totable())
    end)
  end)
end

describe("T5's inputs", function()
  before_each(function() neap.seed(2) end)

  it("give in a padded batch what they give alone", function()
    local model, rows = t5(), { { 4, 5, 6, 7, 8 }, { 9, 10 } }
    local both, alone = chances(model, rows), chances(model, rows[2])
    expect.close(alone:narrow(2, 2, 2), both[{ { 9, 16 }, { 2, 3 } }], 1e-4)
    local padded = neap.tensor({ rows[1], { 3, 3, 3, 9, 10 } }, { dtype = "int64" })
    expect.close(both, chances(model, padded, { mask = padded:ne(3) }), 1e-4)
    expect.error(function() model:generate(rows, { mask = padded:ne(3) }) end, "take no mask")
  end)

  it("fall in the buckets of Transformers", function()
    local relative = t5({ heads = 1 }).encoder.relative
    relative.weight = neap.arange(0, 31):unsqueeze(2)
    local row, found = relative(neap.tensor({ 201 }, { dtype = "int64" }), 401):view(-1), {}
    for i, offset in ipairs { -200, -64, -63, -16, -15, -7, 0, 1, 8, 31, 32, 90, 91 } do
      found[i] = row:item(201 + offset)
    end
    assert.same({ 15, 14, 13, 10, 9, 7, 0, 17, 24, 27, 28, 30, 31 }, found)
  end)

  it("give hidden states where there is no decoder", function()
    local model, input = t5(), ids(2, 5)
    files.with_folder(function(folder)
      neap.models.save(folder, model)
      local encoder = neap.models.load(folder, { task = "feature-extraction" })
      expect.close(model:encode(input), encoder(input))
      expect.error(function() encoder:generate(input) end, "no decoder")
    end)
  end)

  it("are checked", function()
    local model, input = t5(), ids(2, 5)
    expect.error(function() model(input) end, "the decoder's ids", "model:encode")
    expect.error(function() model(input, ids(3, 5)) end, "[3, 5]", "[2, 5, 32]")
    expect.error(function() model(input, input, { mask = input }) end, "bool")
    expect.error(function() model(input, input, { masks = input }) end, "masks")
    expect.error(function() model:generate { 0, 1 } end, "add 1")
  end)
end)

describe("Whisper's timestamps", function()
  local ZERO = 11

  local function allowed(reply, text_logit)
    local logits = neap.zeros(16)
    logits[1] = text_logit
    timestamps.rule(ZERO, 8, 2)(logits, reply)
    return logits:gt(-math.huge):nonzero():view(-1):totable()
  end

  it("come first, in pairs and in order", function()
    assert.same({ 11, 12, 13 }, allowed({}, 9))
    assert.same({ 1, 2, 3, 4, 5, 6, 7, 8, 9 }, allowed({ 13 }, 9))
    assert.same({ 1, 2, 3, 4, 5, 6, 7, 8, 9, 14, 15, 16 }, allowed({ 13, 1 }, 9))
    assert.same({ 14, 15, 16 }, allowed({ 13, 1 }, 1)) -- e is less than their sum, 3
    assert.same({ 15, 16 }, allowed({ 13, 1, 15 }, 9))
  end)

  it("split a reply, and say where to go on", function()
    local one = { first = 1, last = 3, ids = { 1, 2 } }
    assert.same({ { one }, 3 }, { timestamps.split({ 12, 1, 2, 14, 14, 3 }, ZERO, 5) })
    local two = { first = 3, last = 4, ids = { 3 } }
    assert.same({ { one, two } }, { timestamps.split({ 12, 1, 2, 14, 14, 3, 15 }, ZERO, 5) })
    assert.same({ { { first = 0, last = 5, ids = { 1 } } } }, { timestamps.split({ 1 }, ZERO, 5) })
  end)
end)

describe("transcribe", function()
  local model, options, heard, prefixes

  -- Gives the model a reply for each window, and notes what it is given.
  local function script(replies)
    heard, prefixes = {}, {}
    local window, length = 0, nil
    function model.forward(_, features, so_far)
      local logits, count = neap.zeros(1, so_far:size(2), VOCAB), so_far:size(2)
      if count == 1 then
        logits[{ 1, 1, 5 }], logits[{ 1, 1, 264 }] = 60, 50
        return logits
      elseif not length or count == length then
        window, length = window + 1, count
        heard[window], prefixes[window] = features[1]:clone():totable(), so_far[1]:totable()
      end
      logits[{ 1, count, replies[window][count - length + 1] or STOP }] = 50
      return logits
    end
  end

  local function time(position) return NO_TIMES + 1 + position end
  local function letter(text) return options.tokenizer:encode(text):item() end

  before_each(function()
    neap.seed(3)
    model, options = whisper(), { tokenizer = neap.tokenizer.train("abab", 257) }
    files.with_folder(function(folder)
      local config = { feature_extractor_type = "WhisperFeatureExtractor", feature_size = 8 }
      json.write("test", folder .. "preprocessor_config.json", with(config, { chunk_length = 1 }))
      options.preprocessor = neap.audio.preprocessor(folder)
    end)
  end)

  it("detects the language, unless it is given", function()
    script { { letter "a" } }
    local text, details = model:transcribe(neap.randn(800), options)
    assert.same({ "a", "fr", "stop" }, { text, details.language, details.finish_reason })
    assert.same({ { START, 264, 265, NO_TIMES } }, prefixes)
    script { {} }
    model:transcribe(neap.randn(800), with(options, { language = "English", task = "translate" }))
    assert.same({ { START, 263, 266, NO_TIMES } }, prefixes)
  end)

  it("hears all of a long sound, going on from the last whole segment", function()
    local a, b, sound = letter "a", letter "b", neap.randn(24000)
    script { { time(0), a, time(30), time(30), a }, { time(2), b, time(40) }, { time(0), a } }
    local text, details = model:transcribe(sound, options)
    assert.equal("ab", text)
    local segments =
      { { start = 0, finish = 0.6, text = "a" }, { start = 0.6, finish = 1.4, text = "b" } }
    assert.same(segments, details.segments)
    local all = options.preprocessor(sound, { whole = true })[1]
    expect.close(all:narrow(2, 61, 90):pad(2, 0, 10), neap.tensor(heard[2]))
    assert.same({ { START, 264, 265 }, { START, 264, 265 } }, prefixes)
  end)

  it("says when a window ran out of tokens", function()
    model.config.generation = { max_tokens = 2 }
    script { { 1, 2, 3 } }
    assert.equal("length", select(2, model:transcribe(neap.randn(800), options)).finish_reason)
  end)

  it("gives the same with its caches as through a hook", function()
    local sound = neap.randn(40000)
    local _, cached = model:transcribe(sound, options)
    model.decoder:register_forward_hook(function() end)
    assert.same(cached, (select(2, model:transcribe(sound, options))))
    assert.is_true(#cached.segments > 2)
  end)

  it("refuses what it cannot do, by name", function()
    local function refuses(more, ...)
      expect.error(function() model:transcribe(neap.randn(800), with(options, more)) end, ...)
    end
    refuses({ language = "de" }, "no language 'de'", "en, fr")
    refuses({ task = "sing" }, "no task 'sing'")
    expect.error(function() model:transcribe(neap.randn(800)) end, "give the option tokenizer")
    expect.error(function() model:generate(neap.randn(8, 101)) end, "[B, 8, 100]")
    model.config.speech = {}
    refuses({ task = "translate" }, "no task 'translate'")
    refuses({ timestamps = true }, "no_timestamps_token_id")
    model.config.speech = { no_speech_threshold = 0.6 }
    refuses({}, "no_speech_threshold")
  end)
end)
