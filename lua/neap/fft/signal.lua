-- Windows and short-time transforms, which are at the top of `neap`. They are read on first use.
local later = require "neap.base.later"
local methods = require "neap.ops.tensor"

---@class neap.signal: neap.windows, neap.stft
local M = later({}, "neap.fft.stft", "stft istft")

methods.stft, methods.istft = M.stft, M.istft

return later(
  M,
  "neap.fft.windows",
  [[hann_window hamming_window blackman_window nuttall_window general_cosine_window
  bartlett_window cosine_window exponential_window gaussian_window kaiser_window]]
)
