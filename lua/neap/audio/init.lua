-- Sound: float32 [channels, samples], from -1 to 1. The working parts are read on first use.
local define = require "neap.base.define"

---@class neap.audio
local audio = {}

---The sound in a WAV or FLAC file, and its rate.
---@type fun(path: string, options: { rate: integer?, mono: boolean? }?): Tensor, integer
audio.load = define(
  "audio.load",
  "path:string",
  { rate = { "size" }, mono = false },
  function(...) return require "neap.audio.load"(...) end
)

---Replaces a .wav or .flac file, whole or not at all.
---@type fun(path: string, x: Tensor, rate: integer, options: { encoding: string? }?)
audio.save = define(
  "audio.save",
  "path:string x rate:size",
  { encoding = "int16" },
  function(...) return require "neap.audio.save"(...) end
)

---The same sound at another rate. Samples are the last dimension.
---@type fun(x: Tensor, from: integer, to: integer): Tensor
audio.resample = define(
  "audio.resample",
  "x from:size to:size",
  {},
  function(...) return require("neap.audio.resample").tensor(...) end
)

---Triangular filters on the mel scale, as [mels, fft / 2 + 1].
---@type fun(rate: integer, options: neap.MelOptions?): Tensor
audio.mel_filters = define("audio.mel_filters", "rate:size", {
  mels = { "size", 80 },
  fft = { "size", 400 },
  low = { "amount", 0 },
  high = { "amount" },
  scale = "slaney",
  dtype = "float32",
  device = "cpu",
  requires_grad = false,
}, function(...) return require("neap.audio.mel").filters(...) end)

---log10 of the power in each mel band: [..., samples] gives [..., mels, frames].
---@type fun(x: Tensor, rate: integer, options: neap.MelOptions?): Tensor
audio.log_mel = define("audio.log_mel", "x rate:size", {
  mels = { "size", 80 },
  fft = { "size", 400 },
  low = { "amount", 0 },
  high = { "amount" },
  scale = "slaney",
  hop = { "size", 160 },
  floor = { "amount", 1e-10 },
}, function(...) return require("neap.audio.mel").log_mel(...) end)

---What turns sound into a model's input, from a folder or a name on the hub.
---@type fun(source: string, options: { revision: string? }?): neap.SoundPreprocessor
audio.preprocessor = define(
  "audio.preprocessor",
  "source:string",
  { revision = { "string" } },
  function(...) return require "neap.audio.preprocessor"(...) end
)

return audio
