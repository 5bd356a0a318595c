-- The short-time Fourier transform, and its inverse.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local fft = require "neap.fft.transforms"
local parts = require "neap.ops.complex.parts"
local tracing = require "neap.base.tracing"

local ops = core.ops

---@class neap.stft
local M = {}

---@class FrameOptions
---@field hop_length integer?
---@field win_length integer?
---@field window Tensor?
---@field center boolean?
---@field normalized boolean?
---@field onesided boolean?

local LEAST_COVER = 1e-11 -- of the squared windows over a sample

---@param spec table<string, any>
---@return table<string, any>
local function frame_options(spec)
  spec.hop_length, spec.win_length, spec.window = { "size" }, { "size" }, { "tensor" }
  spec.center, spec.normalized, spec.onesided = true, false, { "boolean" }
  return spec
end

---@param x Tensor
---@param size integer of a frame
---@param options FrameOptions
---@return Tensor window with zeros on both sides, to fill a frame
---@return integer hop
local function read_frames(x, size, options)
  local window, length = options.window, options.win_length or size
  if length > size then
    check.fail("stft", "win_length is %d; it must be at most n_fft, %d", length, size)
  end
  if window and (window.ndim ~= 1 or #window ~= length) then
    check.fail(
      "stft",
      "the window has shape %s; it must be [%d], or win_length must say its size",
      check.shape_text(window.shape),
      length
    )
  end
  window = window or ops.full(1, dtype.real(dtype.compute(x.dtype)), x.device, length)
  local before = math.floor((size - length) / 2)
  if length < size then window = window:pad(1, before, size - length - before) end
  return window, options.hop_length or math.max(math.floor(size / 4), 1)
end

---As `pad` does, but with an index only for the samples that it adds.
---@param x Tensor
---@param count integer at each end
---@param mode string
---@return Tensor
function M.padded(x, count, mode)
  local length = x:size(-1)
  if mode ~= "reflect" or count >= length then return x:pad(-1, count, count, { mode = mode }) end
  if count == 0 then return x end
  local back = ops.ramp(count, -1, "int64", x.device, count)
  local function flipped(first) return ops.gather(back, ops.narrow(x, -1, first, count, 1), -1) end
  return ops.cat({ flipped(2), x, flipped(length - count) }, -1)
end

---[..., samples] gives [..., frequencies, frames].
---@type fun(x: Tensor, n_fft: integer, options: FrameOptions|{ pad_mode: string? }?): Tensor
M.stft = define(
  "stft",
  "x n_fft:size",
  frame_options { pad_mode = "reflect" },
  function(x, size, options)
    if x.ndim == 0 or not dtype.has_gradient(x.dtype) then
      check.fail(
        "stft",
        "needs floats with samples as the last dimension, not %s %s",
        x.dtype,
        check.shape_text(x.shape)
      )
    end
    local window, hop = read_frames(x, size, options)
    local is_complex = x:is_complex() or window:is_complex()
    if options.onesided and is_complex then
      check.fail("stft", "a complex x or window has no onesided transform")
    end
    if options.center then x = M.padded(x, math.floor(size / 2), options.pad_mode) end
    if x:size(-1) < size then
      check.fail("stft", "n_fft is %d, and there are only %d samples", size, x:size(-1))
    end
    local frames = ops.windows(x:to(dtype.compute(x.dtype)), size, hop) * window
    local transform = (is_complex or options.onesided == false) and fft.fft or fft.rfft
    return transform(frames, { norm = options.normalized and "ortho" or nil }):transpose(-1, -2)
  end
)

---Adds up frames that start `hop` apart: [..., frames, size] gives [..., samples].
---@param frames Tensor
---@param hop integer
---@return Tensor
local function overlapped(frames, hop)
  if frames:is_complex() then
    local re, im = parts.split(frames)
    return parts.join(overlapped(re, hop), overlapped(im, hop))
  end
  local shape = frames.shape
  local size, count = table.remove(shape), shape[#shape]
  shape[#shape] = size + (count - 1) * hop
  local window = { 1, 1, shape[#shape], 1, 1, size, 1, 1, hop, 0, 0, 0, 1, 1, 1 }
  return ops.view(ops.fold(ops.reshape(frames, -1, 1, 1, count, size), window), shape)
end

---@param x Tensor [..., frequencies, frames]
---@param size integer
---@param options FrameOptions|{ return_complex: boolean }
---@return Tensor [..., frames, size]
local function frames_of(x, size, options)
  if x.ndim < 2 or not x:is_complex() or x:size(-1) == 0 then
    check.fail(
      "istft",
      "needs a complex [..., frequencies, frames], not %s %s",
      x.dtype,
      check.shape_text(x.shape)
    )
  end
  local is_half = options.onesided or options.onesided == nil and x:size(-2) ~= size
  local wanted = is_half and math.floor(size / 2) + 1 or size
  if x:size(-2) ~= wanted then
    check.fail("istft", "x has %d frequencies; an n_fft of %d needs %d", x:size(-2), size, wanted)
  elseif options.return_complex and is_half then
    check.fail("istft", "a onesided spectrum has no complex result")
  elseif options.window and options.window:is_complex() and not options.return_complex then
    check.fail("istft", "a complex window needs return_complex")
  end
  local transform = options.return_complex and fft.ifft or fft.irfft
  return transform(x:transpose(-1, -2), { n = size, norm = options.normalized and "ortho" or nil })
end

---The samples whose `stft` is nearest to `x`.
---@type fun(x: Tensor, n_fft: integer, options: FrameOptions|{ length: integer?, return_complex: boolean? }?): Tensor
M.istft = define(
  "istft",
  "x n_fft:size",
  frame_options { length = { "count" }, return_complex = false },
  function(x, size, options)
    local frames, window, hop = frames_of(x, size, options), read_frames(x, size, options)
    if hop > size then
      check.fail("istft", "hop_length is %d; it must be at most n_fft, %d", hop, size)
    end
    local sums = overlapped(frames * window, hop)
    local cover = overlapped(window:square():expand(x:size(-1), size), hop)
    local skipped = options.center and math.floor(size / 2) or 0
    local length = options.length or #cover - 2 * skipped
    local kept = math.min(length, #cover - skipped)
    sums, cover = sums:narrow(-1, skipped + 1, kept), cover:narrow(1, skipped + 1, kept)
    local is_lost = cover:abs():lt(LEAST_COVER)
    if not tracing.current and is_lost:any():item() then
      check.fail("istft", "the windows leave some samples uncovered, which cannot be recovered")
    end
    local samples = sums / ops.where(is_lost, 0 / 0, cover)
    return kept < length and samples:pad(-1, 0, length - kept) or samples
  end
)

return M
