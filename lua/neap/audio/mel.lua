-- Mel filters and the log-mel spectrogram, made of ordinary ops.
--
-- The work is in float64: a transform in float32 leaves noise in bands 80 dB below the loudest,
-- which the logarithm would show.
local blocks = require "neap.audio.blocks"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local ops = require "neap.ops"
local signal = require "neap.fft.signal"
local stft = require "neap.fft.stft"

local mel = {}

local MOST_FFT, MOST_MELS = 4096, 1024
local BLOCK_VALUES = 2 ^ 19 -- of the spectrum that exist at once

---@class neap.MelOptions: MakeOptions
---@field mels integer?
---@field fft integer?
---@field low number?
---@field high number?
---@field scale "slaney"|"htk"?
---@field hop integer?
---@field floor number?

-- Slaney's scale is linear up to 1000 Hz, which is 15 mels, and then takes 27 mels to grow 6.4 times.
local GROWTH = math.log(6.4) / 27

---From hertz to mels, and back.
local SCALES = {
  slaney = {
    function(hertz) return hertz < 1000 and hertz * 0.015 or 15 + math.log(hertz / 1000) / GROWTH end,
    function(mels) return mels < 15 and mels / 0.015 or 1000 * math.exp((mels - 15) * GROWTH) end,
  },
  htk = {
    function(hertz) return 2595 * math.log10(1 + hertz / 700) end,
    function(mels) return 700 * (10 ^ (mels / 2595) - 1) end,
  },
}

---@param name string the public function at work
---@param rate integer
---@param options table
---@param device string
---@return Tensor float64 [mels, bins]
local function triangles(name, rate, options, device)
  local count, fft, high = options.mels, options.fft, options.high or rate / 2
  if not SCALES[options.scale] then
    check.fail(name, "scale must be 'slaney' or 'htk', not %s", check.describe(options.scale))
  elseif fft < 2 or fft > MOST_FFT or count > MOST_MELS then
    check.fail(name, "fft must be 2 to %d, and mels at most %d", MOST_FFT, MOST_MELS)
  elseif not (options.low < high and high < math.huge) then
    check.fail(name, "low (%g) must be below high (%g), which is finite", options.low, high)
  end
  local to_mels, to_hertz = unpack(SCALES[options.scale])
  local first, last, edges = to_mels(options.low), to_mels(high), {}
  for i = 0, count + 1 do
    edges[i + 1] = { to_hertz(first + (last - first) * i / (count + 1)) }
  end
  local exact = { dtype = "float64", device = device }
  local all, hertz =
    ops.tensor(edges, exact), ops.arange(0, math.floor(fft / 2), exact) * (rate / fft)
  local left, peak, right =
    all:narrow(1, 1, count), all:narrow(1, 2, count), all:narrow(1, 3, count)
  local heights =
    ops.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak)):clamp(0)
  return options.scale == "slaney" and heights * 2 / (right - left) or heights
end

---@param rate integer
---@param options table
---@return Tensor
function mel.filters(rate, options)
  local filters = triangles("audio.mel_filters", rate, options, options.device):to(options.dtype)
  if not dtype.is_float(filters.dtype) then
    check.fail("audio.mel_filters", "dtype must be a float, not %s", options.dtype)
  end
  if options.requires_grad then filters.requires_grad = true end
  return filters
end

---@param x Tensor [..., samples]
---@param rate integer
---@param options table
---@return Tensor [..., mels, frames]
function mel.log_mel(x, rate, options)
  local name, fft, hop = "audio.log_mel", options.fft, options.hop
  blocks.check_float(name, x)
  local filters, half = triangles(name, rate, options, x.device), math.floor(fft / 2)
  if x:size(-1) <= half then
    check.fail(name, "needs over %d samples, which is half of fft, not %d", half, x:size(-1))
  end
  local rows, kind = x:numel() / x:size(-1), x.dtype == "float64" and "float64" or "float32"
  local window = signal.hann_window(fft, { dtype = "float64", device = x.device })
  local padded = stft.padded(x:reshape(rows, x:size(-1)), half, "reflect")
  local frames = math.floor((padded:size(2) - fft) / hop) + 1
  local step, parts = math.ceil(BLOCK_VALUES / (math.max(rows, 1) * math.max(fft, hop))), {}
  for done = 0, frames - 1, step do
    local mark, count = core.mark(), math.min(step, frames - done)
    local piece = padded:narrow(2, done * hop + 1, (count - 1) * hop + fft):to "float64"
    local spectrum = signal.stft(piece, fft, { hop_length = hop, window = window, center = false })
    local squares = spectrum:view_as_real():square()
    local power = filters:matmul(squares:select(-1, 1) + squares:select(-1, 2)):to(kind)
    parts[#parts + 1] = core.keep(mark, power:clamp(options.floor):log10())
  end
  local shape = { unpack(x.shape) }
  shape[x.ndim], shape[x.ndim + 1] = options.mels, frames
  return ops.cat(parts, 3):view(shape)
end

return mel
