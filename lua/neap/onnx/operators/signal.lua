-- Windows and Fourier transforms.
local common = require "neap.onnx.operators.common"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local fft = require "neap.fft"
local signal = require "neap.fft.signal"

local op = common.op

---Declares a window that is alpha - beta · cos(t) + gamma · cos(2t).
---@param name string
---@param since integer
---@param terms number[] alpha, beta and gamma
---@param attributes table
local function window_of(name, since, terms, attributes)
  attributes.output_datatype, attributes.periodic = "dtype?", 1
  op(name, since, "size:read", attributes, function(a, size)
    local y = signal.general_cosine_window(
      size:item(),
      { a.alpha or terms[1], a.beta or terms[2], terms[3] },
      { periodic = a.periodic ~= 0, dtype = "float64", device = size.device }
    )
    return y:to(a.output_datatype or "float32")
  end)
end
window_of("HannWindow", 17, { 0.5, 0.5, 0 }, {})
window_of("BlackmanWindow", 17, { 0.42, 0.5, 0.08 }, {})
window_of("HammingWindow", 17, { 25 / 46, 21 / 46, 0 }, {})
window_of("HammingWindow", 29, { 0.54, 0.46, 0 }, { alpha = "number?", beta = "number?" })

---@param x Tensor [..., length, 1 or 2]
---@param is_one_sided boolean
---@param is_inverse boolean?
---@return Tensor [..., bins, 2]
local function transform(x, is_one_sided, is_inverse)
  local wide = x:to(dtype.compute(x.dtype))
  local values = x:size(-1) == 2 and core.ops.as_complex(wide) or wide:select(-1, 1)
  local y = (is_inverse and fft.ifft or fft.fft)(values)
  if is_one_sided then y = y:narrow(-1, 1, math.floor(y:size(-1) / 2) + 1) end
  return y:view_as_real():to(x.dtype)
end

op(
  "DFT",
  17,
  "x length:number? axis:number?@20",
  { inverse = 0, onesided = 0 },
  function(a, x, length, axis)
    local dim = common.dim(axis or a.opset < 20 and 1 or -2, x.ndim)
    x = x:transpose(dim, -2)
    if length then x = x:pad(-2, 0, length - x:size(-2)) end
    return transform(x, a.onesided ~= 0, a.inverse ~= 0):transpose(dim, -2)
  end,
  {
    refuse = function(a)
      return a.inverse * a.onesided ~= 0 and "onesided with inverse is not supported"
    end,
  }
)

op(
  "STFT",
  17,
  "x step:number window:frozen? length:number?",
  { onesided = 1 },
  function(a, x, step, window, length)
    length = length or window and #window or x:size(2)
    if x.ndim == 2 then x = x:unsqueeze(3) end
    local frames = x:unfold(2, length, step):transpose(-1, -2)
    return transform(window and frames * window:unsqueeze(2) or frames, a.onesided ~= 0)
  end
)
