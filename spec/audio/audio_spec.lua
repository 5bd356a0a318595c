local binary = require "neap.io.binary"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local json = require "neap.io.json"
local neap = require "neap"

local audio = neap.audio

local function tone(hertz, rate, samples)
  local times = neap.arange(0, samples - 1, { dtype = "float64" })
  return ((times * (2 * math.pi * hertz / rate)):sin() / 2):to "float32"
end

-- Stereo at 8000 Hz, unless `given` says otherwise.
local function wav(data, given)
  given = given or {}
  local bits, channels, tag = given.bits or 16, given.channels or 2, given.tag or 1
  local frame, first = channels * bits / 8, given.extensible and 0xFFFE or tag
  local format = binary.pack("224422", first, channels, 8000, 8000 * frame, frame, bits)
  if given.extensible then
    format = format .. binary.pack("2244", 22, bits, 0, tag) .. "\0\0\16\0\128\0\0\170\0\56\155\113"
  end
  local body = ("WAVEfmt %s%s%sdata"):format(binary.pack("4", #format), format, given.before or "")
  body = body .. binary.pack("4", given.size or #data) .. data .. (given.after or "")
  return "RIFF" .. binary.pack("4", given.size or #body) .. body
end

describe("audio", function()
  local folder
  before_each(function()
    folder = files.make_folder()
    neap.seed(1)
  end)
  after_each(function() files.remove_folder(folder) end)

  local function load(bytes, options) return audio.load(files.write(folder .. "x", bytes), options) end
  local function refuses(bytes, ...)
    expect.error(function() load(bytes) end, "audio_spec.lua", "audio.load", folder .. "x", ...)
  end

  describe("load", function()
    local VALUES, SHORTS = { { 0.5, -1 }, { -0.25, 0 } }, "\0\64\0\224\0\128\0\0"

    it("reads every width, plain and extensible", function()
      local interleaved = neap.tensor(VALUES):t()
      for _, case in ipairs {
        { "\192\96\0\128", bits = 8 },
        { SHORTS },
        { SHORTS:gsub("..", "\0%0"), bits = 24 },
        { SHORTS:gsub("..", "\0\0%0"), bits = 32 },
        { interleaved:to_bytes(), bits = 32, tag = 3 },
        { interleaved:to("float64"):to_bytes(), bits = 64, tag = 3 },
      } do
        for _, extensible in ipairs { false, true } do
          case.extensible = extensible
          local x, rate = load(wav(case[1], case))
          assert.same({ VALUES, "float32", 8000 }, { x:totable(), x.dtype, rate })
        end
      end
    end)

    it("skips other chunks, and reads no samples as an empty tensor", function()
      local other = "JUNK\3\0\0\0abc\0"
      assert.same(VALUES, load(wav(SHORTS, { before = other, after = other })):totable())
      assert.same({ 2, 0 }, load(wav("", { after = other })).shape)
      assert.same({ 1, 0 }, load(wav "", { mono = true, rate = 16000 }).shape)
    end)

    it("reads what was written to a pipe", function()
      for _, size in ipairs { 0, 2 ^ 32 - 1, 2 ^ 31, 0x7FFFF000 } do
        assert.same(VALUES, load(wav(SHORTS, { size = size })):totable())
        refuses(wav(SHORTS:sub(1, -2), { size = size }), "cut short")
      end
    end)

    it("mixes and resamples as the separate steps do", function()
      local x = neap.rand(2, 300000) - 0.5
      audio.save(folder .. "x.wav", x, 44100, { encoding = "float32" })
      local y, rate = audio.load(folder .. "x.wav", { mono = true, rate = 16000 })
      assert.equal(16000, rate)
      expect.close(audio.resample(x:mean(1, { keepdim = true }), 44100, 16000), y)
      expect.close(
        audio.resample(x, 44100, 48000),
        (audio.load(folder .. "x.wav", { rate = 48000 }))
      )
    end)

    it("refuses a file that is cut anywhere", function()
      for _, name in ipairs { "y.wav", "y.flac" } do
        audio.save(folder .. name, neap.rand(2, 9000) - 0.5, 8000)
        local bytes = files.read(folder .. name)
        for length = 0, #bytes - 1 do
          if length < 100 or length % 499 == 0 or length > #bytes - 4 then
            refuses(bytes:sub(1, length))
          end
        end
        refuses(bytes:sub(1, -100), "cut short")
      end
    end)

    it("reads FLAC with tags or no length, and refuses damage and false lengths", function()
      audio.save(folder .. "y.flac", neap.rand(9000) - 0.5, 8000)
      local bytes, x = files.read(folder .. "y.flac"), audio.load(folder .. "y.flac")
      local function with_length(text) return bytes:sub(1, 22) .. text .. bytes:sub(27) end
      expect.close(
        x,
        (load("ID3\3\0\0\0\0\0\20" .. ("\0"):rep(20) .. bytes .. "TAG" .. (" "):rep(125))),
        0
      )
      expect.close(x, (load(with_length "\0\0\0\0")), 0)
      refuses(with_length("\0\0\0\0"):sub(1, -100), "cut short")
      refuses(with_length "\16\0\0\0", "cut short")
      refuses(with_length "\255\0\0\0", "limit of 2^30")
      refuses(bytes:sub(1, 5000) .. "damage" .. bytes:sub(5007), "damaged")
    end)

    it("names other formats, and its limits", function()
      refuses("OggS and so on", "it is Ogg")
      refuses("ID3\3\0\0\0\0\0\0\255\251\144\0", "it is MP3")
      refuses("some text", "not WAV or FLAC")
      refuses(wav(SHORTS, { before = ("JUNK\0\0\0\0"):rep(5000) }), "4096 chunks")
      expect.error(function() load(wav(SHORTS), { rate = 8 }) end, "256 times apart")
    end)
  end)

  describe("save", function()
    it("keeps what each encoding can hold, and clips the rest", function()
      local x = neap.randint(-32768, 32767, { 3, 100000 }) / 32768
      for name, encodings in pairs { wav = "int16 int24 int32 float32", FLAC = "int16 int24" } do
        for encoding in encodings:gmatch "%S+" do
          local path = folder .. "x." .. name
          audio.save(path, x, 22050, { encoding = encoding })
          local y, rate = audio.load(path)
          assert.is_true(rate == 22050 and y:eq(x):all():item())
          audio.save(path, neap.tensor { 2, -2 }, 8000, { encoding = encoding })
          expect.close(
            encoding == "float32" and { { 2, -2 } } or { { 1, -1 } },
            (audio.load(path)),
            1e-4
          )
        end
      end
    end)

    it("refuses what it cannot write, and keeps the old file", function()
      local path, x = files.write(folder .. "x.flac", "old"), neap.zeros(5)
      expect.error(function() audio.save(path, x / 0, 8000) end, "audio.save", path, "NaN")
      expect.error(
        function() audio.save(path, x, 8000, { encoding = "float32" }) end,
        "int16, int24"
      )
      expect.error(function() audio.save(path, neap.zeros(9, 5), 8000) end, "8 channels")
      expect.error(
        function() audio.save(path, neap.zeros(2000, 2), 8000) end,
        "[channels, samples]"
      )
      expect.error(function() audio.save(path, x:to "int16", 8000) end, "needs floats")
      expect.error(function() audio.save(folder .. "x.mp3", x, 8000) end, ".wav or .flac")
      assert.same({ "old", { "x.flac" } }, { files.read(path), files.list(folder) })
    end)
  end)

  describe("resample", function()
    it("keeps a tone, and removes one that the new rate cannot hold", function()
      for _, rates in ipairs { { 44100, 16000 }, { 8000, 22050 } } do
        local from, to = unpack(rates)
        local y, middle = audio.resample(tone(440, from, from), from, to), { { 500, -500 } }
        assert.same({ to }, y.shape)
        expect.close(tone(440, to, to)[middle], y[middle], 1e-4)
      end
      local high = audio.resample(tone(10000, 48000, 48000), 48000, 16000)
      assert.is_true(high[{ { 500, -500 } }]:abs():max():item() < 1e-5)
    end)

    it("keeps leading dimensions, and rounds the length", function()
      for samples, wanted in pairs { [0] = 0, 0, 1, 1, [100] = 33, [101] = 34 } do
        assert.same({ 2, 3, wanted }, audio.resample(neap.ones(2, 3, samples), 3, 1).shape)
      end
      local x = neap.ones(9, { requires_grad = true })
      expect.error(function() audio.resample(x, 2, 1) end, "audio.resample", "no gradient")
    end)
  end)

  describe("log_mel", function()
    it("has filters that peak on the mel scale", function()
      -- Below 1000 Hz Slaney's edges are evenly spaced, and each area is 1.
      local filters = audio.mel_filters(800, { mels = 3, fft = 16 }) * 100
      expect.close({ 0, 0, 0, 0.5, 1, 0.5, 0, 0, 0 }, filters[2])
      local htk = audio.mel_filters(4200, { mels = 1, fft = 6, scale = "htk" })
      expect.close({ { 0, 1, 0.5, 0 } }, htk)
    end)

    it("is the definition, on both sides of a block's edge", function()
      local options, x = { mels = 5, fft = 64, hop = 512 }, neap.randn(2, 300000)
      local logs, filters =
        audio.log_mel(x, 8000, options), audio.mel_filters(8000, { mels = 5, fft = 64 })
      assert.same({ 2, 5, 586 }, logs.shape)
      for _, frame in ipairs { 1, 512, 513, 586 } do
        local power = {}
        for bin = 0, 32 do
          local real, imaginary = 0, 0
          for n = 0, 63 do
            local sample = x:item(2, math.abs((frame - 1) * 512 + n - 32) + 1)
            local value, angle = sample * math.sin(math.pi * n / 64) ^ 2, math.pi * bin * n / 32
            real, imaginary = real + value * math.cos(angle), imaginary + value * math.sin(angle)
          end
          power[bin + 1] = real ^ 2 + imaginary ^ 2
        end
        expect.close(filters:matmul(neap.tensor(power)):log10(), logs[{ 2, {}, frame }])
      end
    end)

    it("differentiates and compiles", function()
      local function logs(x) return audio.log_mel(x, 8000, { mels = 3, fft = 16, hop = 8 }) end
      local x = neap.randn({ 30 }, { dtype = "float64", requires_grad = true })
      assert.is_true(neap.gradcheck(logs, { x }))
      expect.close(logs(x:detach()), neap.compile(logs)(x:detach()))
      expect.error(function() logs(neap.ones(8)) end, "audio.log_mel", "over 8 samples")
    end)
  end)

  describe("preprocessor", function()
    local function open(config)
      config.feature_extractor_type = config.feature_extractor_type or "WhisperFeatureExtractor"
      files.write(folder .. "preprocessor_config.json", json.encode(config))
      return audio.preprocessor(folder)
    end

    it("pads to a window, and scales each sound by its own peak", function()
      local p, x = open { chunk_length = 1, feature_size = 128 }, tone(440, 16000, 8000)
      assert.same({ 16000, 16000, 128 }, { p.rate, p.samples, p.config.feature_size })
      local both = p { x, x / 10 }
      assert.same({ 2, 128, 100 }, both.shape)
      local logs = audio.log_mel(x:pad(1, 0, 8000), 16000, { mels = 128 }):narrow(2, 1, 100)
      expect.close((logs:clamp(logs:max():item() - 8) + 4) / 4, both[1])
      expect.close(both[1] - 0.5, both[2], 1e-3)
    end)

    it("takes a path, or channels at another rate", function()
      local p, x = open { chunk_length = 1 }, neap.rand(2, 4000) - 0.5
      audio.save(folder .. "x.wav", x, 22050, { encoding = "float32" })
      local wanted = p(audio.resample(x:mean(1), 22050, 16000))
      expect.close(wanted, p(x, 22050))
      expect.close(wanted, p(folder .. "x.wav"))
    end)

    it("takes more than a window only when asked", function()
      local p, x = open { chunk_length = 1 }, neap.rand(24100)
      expect.error(function() p(x) end, "audio_spec.lua", "audio.preprocessor", "whole = true")
      assert.same({ 2, 80, 150 }, p({ x[{ { 1, 9 } }], x }, { whole = true }).shape)
      assert.same({ 1, 80, 100 }, p(neap.zeros(0), nil, { whole = true }).shape)
      expect.error(function() p {} end, "a path, a tensor or a list")
    end)

    it("reads a whole processor's file, and refuses other settings by name", function()
      local inner = { feature_extractor_type = "WhisperFeatureExtractor" }
      files.write(folder .. "processor_config.json", json.encode { feature_extractor = inner })
      assert.equal(480000, audio.preprocessor(folder).samples)
      assert.equal(480000, open({ chunk_length = 1 }).samples)
      files.write(folder .. "processor_config.json", '{"processor_class": "WhisperProcessor"}')
      expect.error(function() open { n_fft = 401 } end, "must be even")
      local other = { feature_extractor_type = "Wav2Vec2FeatureExtractor" }
      expect.error(function() open(other) end, folder, "Wav2Vec2FeatureExtractor")
      for name, value in pairs {
        dither = 0.1,
        do_normalize = true,
        padding_side = "left",
        n_fft = 1e9,
      } do
        expect.error(function() open { [name] = value } end, folder, name)
      end
    end)
  end)
end)
