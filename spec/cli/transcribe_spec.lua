local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"
local process = require "spec.support.process"

describe("neap transcribe", function()
  local top, model, options

  setup(function()
    neap.seed(1)
    top = files.make_folder()
    local config =
      { feature_extractor_type = "WhisperFeatureExtractor", feature_size = 8, chunk_length = 1 }
    json.write("test", top .. "preprocessor_config.json", config)
    options =
      { tokenizer = neap.tokenizer.train("abab", 257), preprocessor = neap.audio.preprocessor(top) }
    model = neap.models.Whisper {
      vocab = 321,
      width = 8,
      mels = 8,
      source_context = 50,
      context = 12,
      start = 262,
      stop = 261,
      layers = 1,
      heads = 1,
      hidden = 8,
      decoder_layers = 1,
      decoder_heads = 1,
      decoder_hidden = 8,
      speech = {
        languages = { en = 263, fr = 264 },
        tasks = { transcribe = 265, translate = 266 },
        no_timestamps = 270,
      },
    }
    -- It says "a" whatever it hears, and never stops.
    model.decoder.norm.weight:detach():zero_()
    model.decoder.norm.bias:detach():fill_(1)
    model.tokens.weight:detach()[options.tokenizer:encode("a"):item()]:fill_(9)
    neap.models.save(top .. "model", model, options)
    neap.audio.save(top .. "x.wav", neap.rand(2, 4000) - 0.5, 22050)
  end)
  teardown(function() files.remove_folder(top) end)

  local function run(words)
    return process.shell('bin/neap transcribe --device cpu --model "$1model" ' .. words, top)
  end

  it("prints a line for each file, and warns of text that is cut", function()
    local line = ("%sx.wav: %s\n"):format(top, (model:eval():transcribe(top .. "x.wav", options)))
    local warning = top
      .. "x.wav: the model ran out of tokens, so some of the speech may be missing\n"
    assert.matches(": a+\n$", line)
    assert.same({ (line .. warning):rep(2), 0 }, { run '"$1x.wav" "$1x.wav"' })
  end)

  it(
    "prints the times of segments",
    function()
      assert.matches(
        "^%[%d%.%d%d %d%.%d%d%] a+\n",
        (run '--timestamps --language french "$1x.wav"')
      )
    end
  )

  it("refuses a bad file before it hears the first", function()
    files.write(top .. "y.wav", "OggS")
    local wanted = ("neap transcribe: %sy.wav: it is Ogg; convert it to WAV or FLAC\n"):format(top)
    assert.same({ wanted, 1 }, { run '"$1x.wav" "$1y.wav"' })
  end)
end)
