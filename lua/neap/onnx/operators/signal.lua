-- Windows and Fourier transforms. A transform is a product with its matrix, in float64.
local common = require "neap.onnx.operators.common"
local neap = require "neap.ops"

local op = common.op

local LONGEST = 4096 -- as the matrix grows with its square

---Declares a window that is alpha - beta · cos(t) + gamma · cos(2t).
---@param name string
---@param since integer
---@param terms number[] alpha, beta and gamma
---@param attributes table
local function window_of(name, since, terms, attributes)
  attributes.output_datatype, attributes.periodic = "dtype?", 1
  op(name, since, "size:read", attributes, function(a, size)
    local count = size:item()
    local period = count - (a.periodic == 0 and 1 or 0)
    local t = common.iota(count, size, "float64") * (2 * math.pi / period)
    local y = (a.alpha or terms[1]) - (a.beta or terms[2]) * t:cos() + terms[3] * (2 * t):cos()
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
  local length, wide = x:size(-2), x:to "float64"
  if length > LONGEST then common.fail("a length over %d is not supported", LONGEST) end
  local bins = is_one_sided and math.floor(length / 2) + 1 or length
  local turns = common.iota(length, x, "float64"):outer(common.iota(bins, x, "float64")) % length
  local angle = turns * ((is_inverse and 2 or -2) * math.pi / length)
  local cos, sin, real = angle:cos(), angle:sin(), wide:select(-1, 1)
  local parts = { real:matmul(cos), real:matmul(sin) }
  if x:size(-1) == 2 then
    local imaginary = wide:select(-1, 2)
    parts = { parts[1] - imaginary:matmul(sin), parts[2] + imaginary:matmul(cos) }
  end
  return (neap.stack(parts, -1) / (is_inverse and length or 1)):to(x.dtype)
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
    local count = math.floor((x:size(2) - length) / step) + 1
    local ids = common.iota(count, x):unsqueeze(2) * step + common.iota(length, x) + 1
    local frames = x:index_select(2, ids:flatten()):unflatten(2, { count, length })
    return transform(window and frames * window:unsqueeze(2) or frames, a.onesided ~= 0)
  end
)
