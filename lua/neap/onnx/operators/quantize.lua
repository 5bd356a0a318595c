-- Linear quantisation. Integer products are done in float64, which holds them exactly and has GEMMs.
local common = require "neap.onnx.operators.common"
local convolution = require "neap.onnx.operators.convolution"
local neap = require "neap.ops"
local window = require "neap.onnx.operators.window"

local op, along = common.op, common.along

local RANGES = { uint8 = { 0, 255 }, int8 = { -128, 127 }, int16 = { -32768, 32767 } }

---@param steps Tensor a value divided by its scale
---@param zero Tensor?
---@param kind string
---@return Tensor
local function saturated(steps, zero, kind)
  local range = RANGES[kind] or common.fail("the dtype %s is not supported", kind)
  return (common.widened(steps):round() + (zero or 0)):clamp(range[1], range[2]):to(kind)
end

---A scale or a zero point, shaped to broadcast with `x`.
---@param a table
---@param x Tensor
---@param value Tensor?
---@return Tensor?
local function spread(a, x, value)
  if not value or value:numel() == 1 then return value and value:reshape {} end
  local dim = common.dim(a.axis, x.ndim)
  if a.block_size == 0 then return along(value, dim, x.ndim) end
  return value:repeat_interleave(a.block_size, dim):narrow(dim, 1, x:size(dim))
end

local QUANTIZE =
  { axis = 1, block_size = 0, output_dtype = "dtype?", saturate = 1, precision = { 0 } }
op("QuantizeLinear", 10, "x scale:frozen zero?", QUANTIZE, function(a, x, scale, zero)
  local kind = zero and zero.dtype or a.output_dtype or "uint8"
  return saturated(x:to(scale.dtype) / spread(a, x, scale), spread(a, x, zero), kind)
end)

local DEQUANTIZE = { axis = 1, block_size = 0, output_dtype = "dtype?" }
op("DequantizeLinear", 10, "x scale:frozen zero?", DEQUANTIZE, function(a, x, scale, zero)
  local steps = x:to "int32" - (spread(a, x, zero) or 0)
  return (steps:to "float32" * spread(a, x, scale)):to(a.output_dtype or scale.dtype)
end)

op("DynamicQuantizeLinear", 11, "x -> 3", {}, function(_, x)
  local low, high = x:min():clamp(nil, 0), x:max():clamp(0, nil)
  local scale = neap.where(high:eq(low), 1, (high - low) / 255)
  local zero = saturated(-low / scale, nil, "uint8")
  return saturated(x / scale, zero, "uint8"), scale, zero
end)

---@param x Tensor
---@param zero Tensor? which broadcasts
---@return Tensor
local function centred(x, zero) return x:to "float64" - (zero or 0) end

---A value for the whole of a left operand, or one for each of its rows.
---@param value Tensor?
---@return Tensor?
local function by_row(value)
  return value and value.ndim == 1 and #value > 1 and value:unsqueeze(2) or value
end

---@return Tensor float64
local function product(a, b, a_zero, b_zero)
  return centred(a, by_row(a_zero)):matmul(centred(b, b_zero))
end

---@return Tensor float64
local function convolve(a, x, weight, x_zero, weight_zero, bias)
  weight = centred(weight, weight_zero and along(weight_zero, 1, weight.ndim))
  return convolution.apply(a, centred(x, x_zero), weight, bias and bias:to "float64")
end

op(
  "MatMulInteger",
  10,
  "a b a_zero? b_zero?",
  {},
  function(_, ...) return product(...):to "int32" end
)

op(
  "ConvInteger",
  10,
  "x weight x_zero? weight_zero?",
  window.attributes { group = 1 },
  function(...) return convolve(...):to "int32" end
)

local SCALED = "a a_scale:frozen a_zero b b_scale:frozen b_zero scale:frozen zero"

op("QLinearMatMul", 10, SCALED, {}, function(_, a, a_scale, a_zero, b, b_scale, b_zero, scale, zero)
  local factor = common.widened(by_row(a_scale) --[[@as Tensor]]) * b_scale / scale
  return saturated(product(a, b, a_zero, b_zero) * factor, zero, zero.dtype)
end)

op(
  "QLinearConv",
  10,
  SCALED .. " bias?",
  window.attributes { group = 1 },
  function(a, x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias)
    local factor = along(x_scale * w_scale / scale, 2, x.ndim)
    return saturated(convolve(a, x, w, x_zero, w_zero, bias) * factor, zero, zero.dtype)
  end
)
