-- Turns sound into Whisper's input, as a folder's preprocessor_config.json describes.
local blocks = require "neap.audio.blocks"
local check = require "neap.base.check"
local core = require "neap.core"
local load = require "neap.audio.load"
local mel = require "neap.audio.mel"
local ops = require "neap.ops"
local processor = require "neap.io.processor"
local resample = require "neap.audio.resample"

local NAME, KIND = "audio.preprocessor", "WhisperFeatureExtractor"
local SECTIONS = { "feature_extractor", "audio_processor" }

---Each whole number of the config: its default, least and most.
local SIZES = {
  feature_size = { 80, 1, 1024 },
  sampling_rate = { 16000, 1, 192000 },
  hop_length = { 160, 16, 4096 },
  chunk_length = { 30, 1, 600 },
  n_fft = { 400, 2, 4096 },
}
---Fields that would change the features, with the one value that is supported.
local FIXED = { dither = 0, do_normalize = false, padding_side = "right" }

---@class neap.SoundPreprocessor
---@field config table
---@field rate integer
---@field samples integer in one window
---@field package spectrogram table the options of `log_mel`
---@field package padding number
---@overload fun(sound: string|Tensor|(string|Tensor)[], rate: (integer|table)?, options: { whole: boolean? }?): Tensor

local Preprocessor = {}

---@param self neap.SoundPreprocessor
---@param sound any
---@param rate integer of a tensor
---@return Tensor [samples]
local function to_mono(self, sound, rate)
  if type(sound) == "string" then return load(sound, { rate = self.rate, mono = true })[1] end
  if not check.is_tensor(sound) then
    check.fail(NAME, "needs a path, a tensor or a list of those, not %s", check.describe(sound))
  end
  local x = blocks.with_channels(NAME, sound):to "float32"
  x = #x == 1 and x[1] or x:mean(1)
  return rate == self.rate and x or resample.tensor(x, rate, self.rate)
end

---Whisper drops the last frame, and keeps the 80 dB below the loudest value.
---@param self neap.SoundPreprocessor
---@param x Tensor [samples]
---@param length integer to pad it to
---@return Tensor [mels, frames]
local function features(self, x, length)
  if #x < length then x = x:pad(1, 0, length - #x, { value = self.padding }) end
  local all = core.keep(core.mark(), mel.log_mel(x, self.rate, self.spectrogram))
  local logs = all:narrow(2, 1, all:size(2) - 1)
  return ops.maximum(logs, logs:max() - 8):add_(4):div_(4)
end

local read_call = check.signature(NAME, "rate:size?", { whole = false })

---@param self neap.SoundPreprocessor
---@param sound any
---@param ... any rate, options
---@return Tensor [B, mels, frames]
local function prepare(self, sound, ...)
  local rate, options = read_call(...)
  local list = type(sound) == "table" and sound[1] ~= nil and sound or { sound or false }
  local sounds, length, device = {}, self.samples, "cpu"
  for i = 1, table.maxn(list) do
    local x = core.keep(core.mark(), to_mono(self, list[i], rate or self.rate))
    if #x > self.samples and not options.whole then
      local format = "%s lasts %.6g s, and a window %g s; cut it, or pass { whole = true }"
      local name = type(list[i]) == "string" and list[i] or "sound " .. i
      check.fail(NAME, format, name, #x / self.rate, self.samples / self.rate)
    end
    sounds[i], length = x, math.max(length, #x)
    if device == "cpu" then device = x.device end
  end
  for i, x in ipairs(sounds) do
    sounds[i] = core.keep(core.mark(), features(self, x:to(device), length))
  end
  return #sounds == 1 and sounds[1]:unsqueeze(1) or ops.stack(sounds)
end

function Preprocessor:__call(...) return core.keep(core.mark(), prepare(self, ...)) end
core.name_function(Preprocessor.__call, NAME)

---@param path string
---@param config table
---@return neap.SoundPreprocessor
local function from_config(path, config)
  local function fail(format, ...) check.fail(NAME, "%s: " .. format, path, ...) end
  local function field(name, default) return processor.field(config, name, default) end
  local kind = field("feature_extractor_type", field "image_processor_type")
  if kind == nil then fail("it has no feature_extractor_type; only %s is supported", KIND) end
  if kind ~= KIND then
    fail("the feature extractor %s is not supported, only %s", check.describe(kind), KIND)
  end
  for name, value in pairs(FIXED) do
    if field(name, value) ~= value then
      fail("%s = %s is not supported", name, check.describe(config[name]))
    end
  end
  local sizes, padding = {}, field("padding_value", 0)
  for name, rule in pairs(SIZES) do
    local size, least, most = field(name, rule[1]), rule[2], rule[3]
    if type(size) ~= "number" or size % 1 ~= 0 or size < least or size > most then
      fail(
        "%s must be a whole number from %d to %d, not %s",
        name,
        least,
        most,
        check.describe(size)
      )
    end
    sizes[name] = size
  end
  if type(padding) ~= "number" then fail "padding_value must be a number" end
  -- Transformers spaces the bins evenly up to half the rate, rounded down, which is true only then.
  if sizes.n_fft % 2 + sizes.sampling_rate % 2 > 0 then
    fail "n_fft and sampling_rate must be even"
  end
  local samples = sizes.chunk_length * sizes.sampling_rate
  if samples < sizes.n_fft + sizes.hop_length then
    fail "chunk_length is too short for two frames"
  end
  return setmetatable({
    config = config,
    rate = sizes.sampling_rate,
    samples = samples,
    padding = padding,
    spectrogram = {
      mels = sizes.feature_size,
      fft = sizes.n_fft,
      hop = sizes.hop_length,
      low = 0,
      high = 8000, -- at any rate
      scale = "slaney",
      floor = 1e-10,
    },
  }, Preprocessor)
end

---@param source string
---@param options { revision: string? }
---@return neap.SoundPreprocessor
return function(source, options)
  return processor.load(NAME, source, options.revision, SECTIONS, from_config)
end
