-- Convolutions and their transposes. C channels become O in G groups, and a window of T taps makes
-- M stops in all; see src/ops/window.h.
local as_autocast = require "neap.ops.as_autocast"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local levels = require "neap.base.levels"
local libraries = require "neap.base.libraries"
local rule = require "neap.ops.rule"
local sliding = require "neap.ops.window"

local ops, triple = core.ops, sliding.triple

---@class neap.convolution
local M = {}

---@class ConvolutionOptions
---@field stride Sides?
---@field padding Sides|"same"|"valid"|nil
---@field dilation Sides?
---@field groups integer?

---@class TransposedOptions: ConvolutionOptions
---@field output_padding Sides?

---How a weight slides. Each list is a triple.
---@class Sliding
---@field sides integer[] of the input, or of a transposed convolution's result
---@field size integer[]
---@field stride integer[]
---@field padding integer[]
---@field dilation integer[]
---@field groups integer

local PACK = 8 -- channels, of which tensor cores need a multiple
local LARGEST_COPY = 2 ^ 30 -- bytes
local ALLOW_TF32 = 1 -- see src/core/backend.h

rule.each("unfold", function(g, window) return ops.fold(g, window) end)
rule.each("fold", function(g, window) return ops.unfold(g, window) end)
rule.each(
  "convolve",
  function(g, weight, window) return ops.convolve_input(g:to(weight.dtype), weight, window) end,
  function(g, x, window) return ops.convolve_weight(g:to(x.dtype), x, window) end
)
rule.each(
  "convolve_input",
  function(g, weight, window) return ops.convolve(g:to(weight.dtype), weight, window) end,
  function(g, y, window) return ops.convolve_weight(y, g:to(y.dtype), window) end
)
rule.each(
  "convolve_weight",
  function(g, x, window) return ops.convolve(x, g:to(x.dtype), window) end,
  function(g, y, window) return ops.convolve_input(y, g:to(y.dtype), window) end
)

---@param s Sliding
---@param groups integer?
---@return integer[]
local function attributes(s, groups)
  return sliding.attributes(s.sides, s.size, s.stride, s.padding, s.dilation, { groups })
end

---@type boolean?
local has_cudnn

---Without tensor cores, cuDNN is slower than GEMMs on an unfolded copy, and only saves its memory.
---@param x Tensor
---@param weight Tensor
---@param s Sliding
---@return boolean
local function suits_cudnn(x, weight, s)
  local has_tf32 = x.dtype == "float32" and bit.band(core.matmul_mode(), ALLOW_TF32) ~= 0
  local bytes = #x * s.groups * weight:size(5) * dtype.size[x.dtype]
  for i, side in ipairs(s.sides) do
    bytes = bytes * side * s.size[i] / s.stride[i]
  end
  return dtype.is_half[x.dtype] or has_tf32 or bytes > LARGEST_COPY
end

---Whether to use the device's kernels for convolutions, which need no unfolded copy.
---@param x Tensor
---@param weight Tensor
---@param s Sliding
---@return boolean
local function has_kernels(x, weight, s)
  if not dtype.is_float(x.dtype) or x.dtype:find "^float8" or weight.dtype:find "^float8" then
    return false
  end
  if x:numel() == 0 or weight:numel() == 0 then return false end
  if #weight == s.groups and weight:size(5) == 1 or not capabilities(x.device).needs_cudnn then
    return true
  end
  if not suits_cudnn(x, weight, s) then return false end
  if has_cudnn == nil then has_cudnn = libraries.find "cuDNN" ~= nil end
  return has_cudnn
end

---One GEMM for each group: [M, T · C / G] by [T · C / G, O / G].
---@param x Tensor [N, D, H, W, C]
---@param weight Tensor [O, taps along each axis, C / G]
---@param s Sliding
---@return Tensor [N, Z, Y, X, O]
local function unfolded(x, weight, s)
  local seen, groups, inputs = ops.unfold(x, attributes(s)), s.groups, weight:size(5)
  local shape, taps = seen.shape, s.size[1] * s.size[2] * s.size[3]
  local stops = shape[1] * shape[2] * shape[3] * shape[4]
  seen = seen:view(stops, taps, groups, inputs):permute(3, 1, 2, 4)
  local filters = weight:reshape(groups, #weight / groups, taps * inputs)
  shape[5] = #weight
  return seen
    :reshape(groups, stops, taps * inputs)
    :matmul_bt(filters)
    :transpose(1, 2)
    :reshape(shape)
end

---The transpose of `unfolded`.
---@param y Tensor [N, Z, Y, X, O]
---@param weight Tensor
---@param s Sliding
---@return Tensor [N, D, H, W, C]
local function folded(y, weight, s)
  local shape, groups, inputs = y.shape, s.groups, weight:size(5)
  local stops, taps = shape[1] * shape[2] * shape[3] * shape[4], s.size[1] * s.size[2] * s.size[3]
  local filters = weight:reshape(groups, #weight / groups, taps * inputs)
  local shares = y:view(stops, groups, #weight / groups):transpose(1, 2):matmul(filters)
  shape[5] = taps * groups * inputs
  shares = shares:view(groups, stops, taps, inputs):permute(2, 3, 1, 4):reshape(shape)
  return ops.fold(shares, attributes(s))
end

---Whether the windows tile the input, so that a plain GEMM does best: they have one tap, or so few
---channels that a convolution's kernel would waste most of its work.
---@param s Sliding
---@param channels integer
---@return boolean
local function has_patches(s, channels)
  for i, size in ipairs(s.size) do
    local tiles = size == s.stride[i] and s.padding[i] == 0 and s.dilation[i] == 1
    if not tiles or size < 1 or size > s.sides[i] or size > 1 and channels % PACK == 0 then
      return false
    end
  end
  return s.groups == 1
end

---@param volumes Tensor [N, C, D, H, W]
---@param weight Tensor [O, C, taps along each axis]
---@param bias Tensor?
---@param s Sliding
---@return Tensor [N, Z, Y, X, O]
local function by_patches(volumes, weight, bias, s)
  local cut, shape, depth = { #volumes, volumes:size(2) }, { #volumes }, volumes:size(2)
  local outer, inner = { 1 }, { 2 } -- with no dimensions of size 1, as vmap needs room for its own
  for i, size in ipairs(s.size) do
    local stops = math.floor(s.sides[i] / size)
    if stops * size < s.sides[i] then volumes = volumes:narrow(2 + i, 1, stops * size) end
    if stops > 1 then
      cut[#cut + 1], outer[#outer + 1] = stops, #cut + 1
    end
    if size > 1 then
      cut[#cut + 1], inner[#inner + 1] = size, #cut + 1
    end
    shape[i + 1], depth = stops, depth * size
  end
  local order = table.move(inner, 1, #inner, #outer + 1, outer)
  local patches = sliding.reordered(volumes:reshape(cut), unpack(order))
  patches, shape[5] = patches:view(shape[1] * shape[2] * shape[3] * shape[4], depth), #weight
  return ops.linear(patches, weight:reshape(#weight, depth), bias, 1):view(shape)
end

---@param volumes Tensor
---@param weight Tensor
---@param bias Tensor?
---@param groups integer
---@param directions integer
---@param is_transposed boolean?
local function check_filters(volumes, weight, bias, groups, directions, is_transposed)
  local shape, channels = weight.shape, volumes:size(2)
  local text = check.shape_text(shape)
  if #shape ~= directions + 2 then
    local sides = ({ "width", "height, width", "depth, height, width" })[directions]
    local first = is_transposed and "in, out" or "out, in"
    check.fail("conv", "weight has shape %s; it must be [%s / groups, %s]", text, first, sides)
  end
  local inputs, outputs = shape[2] * groups, shape[1]
  if is_transposed then
    inputs, outputs = outputs, inputs
  end
  if inputs ~= channels then
    local format = "x has %d channels, but a weight of shape %s with groups = %d needs %d"
    check.fail("conv", format, channels, text, groups, inputs)
  elseif shape[1] % groups ~= 0 then
    local side = is_transposed and "input" or "output"
    check.fail("conv", "%d %s channels do not divide among %d groups", shape[1], side, groups)
  elseif bias and (bias.ndim ~= 1 or #bias ~= outputs) then
    check.fail("conv", "bias has shape %s; it must be [%d]", check.shape_text(bias.shape), outputs)
  elseif bias and bias.dtype ~= volumes.dtype then
    local widened = volumes.dtype:find "^float8" and "bfloat16" or as_autocast(volumes).dtype
    if as_autocast(bias).dtype == widened then return end
    check.fail(
      "conv",
      "x is %s and bias is %s; they must have one dtype",
      volumes.dtype,
      bias.dtype
    )
  end
end

---Has the padding keep the sides. Where it is uneven, the volumes get the extra zeros.
---@param volumes Tensor
---@param s Sliding
---@return Tensor volumes
local function pad_to_same(volumes, s)
  for i, size in ipairs(s.size) do
    if s.stride[i] ~= 1 then
      check.fail("conv", "padding 'same' needs a stride of 1, not %.14g", s.stride[i])
    end
    local total = s.dilation[i] * (size - 1)
    if total % 2 == 1 then volumes = volumes:pad(2 + i, 0, 1) end
    s.padding[i], s.sides[i] = math.floor(total / 2), volumes:size(2 + i)
  end
  return volumes
end

---@param volumes Tensor
---@param filters Tensor
---@param options table<string, any>
---@param directions integer
---@return Sliding
local function sliding_of(volumes, filters, options, directions)
  local padding = type(options.padding) == "string" and 0 or options.padding
  return {
    sides = { unpack(volumes.shape, 3) },
    size = { unpack(filters.shape, 3) },
    stride = triple("stride", options.stride, directions, 1),
    padding = triple("padding", padding, directions, 0),
    dilation = triple("dilation", options.dilation, directions, 1),
    groups = options.groups,
  }
end

---@param y Tensor with channels last
---@param bias Tensor?
---@return Tensor
local function with_bias(y, bias)
  if not bias then return y end
  return levels.fit_for(y, bias):add_(bias:to(dtype.is_half[y.dtype] and "float32" or y.dtype))
end

---@param directions integer
---@return fun(x: Tensor, weight: Tensor, bias: Tensor|ConvolutionOptions?, options: ConvolutionOptions?): Tensor
local function convolution(directions)
  return define("conv" .. directions .. "d", "x weight bias?", {
    stride = { "wholes", 1 },
    padding = { "padding", 0 },
    dilation = { "wholes", 1 },
    groups = { "size", 1 },
  }, function(x, weight, bias, options)
    local volumes = sliding.as_volumes(x, directions)
    check_filters(volumes, weight, bias, options.groups, directions)
    volumes, weight = as_autocast(volumes), sliding.as_volumes(weight, directions)
    local s = sliding_of(volumes, weight, options, directions)
    if options.padding == "same" then volumes = pad_to_same(volumes, s) end
    if has_patches(s, volumes:size(2)) then
      return sliding.result(by_patches(volumes, weight, bias, s), x, directions)
    end
    volumes, weight = sliding.channels_last(volumes), weight:permute(1, 3, 4, 5, 2)
    if weight:size(5) == 1 and s.groups > 1 and #weight > s.groups then -- this makes it depthwise
      volumes, s.groups = volumes:repeat_interleave(#weight / s.groups, 5), #weight
    end
    local y = has_kernels(volumes, weight, s)
        and ops.convolve(volumes, weight, attributes(s, s.groups))
      or unfolded(volumes, weight, s)
    return sliding.result(with_bias(y, bias), x, directions)
  end)
end

---The weight is [out, in / groups, ...], and is not flipped.
M.conv1d, M.conv2d, M.conv3d = convolution(1), convolution(2), convolution(3)

---Gives `s` the sides of a transposed convolution's result. If a window would make more stops on
---those than the volumes have, they get zeros.
---@param volumes Tensor
---@param s Sliding
---@param extra integer[]
---@return Tensor volumes
local function widen(volumes, s, extra)
  for i, stride in ipairs(s.stride) do
    local stops, dilation = s.sides[i], s.dilation[i]
    if stride < 1 or dilation < 1 then
      check.fail(
        "conv",
        "stride is %.14g and dilation %.14g; neither can be under 1",
        stride,
        dilation
      )
    elseif extra[i] < 0 or extra[i] >= math.max(stride, dilation) then
      local format =
        "output_padding is %.14g; it must be from 0 to under the stride or the dilation"
      check.fail("conv", format, extra[i])
    end
    s.sides[i] = (stops - 1) * stride - 2 * s.padding[i] + dilation * (s.size[i] - 1) + extra[i] + 1
    if s.sides[i] < 1 or stops < 1 then
      check.fail("conv", "a side of %d would give the result a side of %.14g", stops, s.sides[i])
    end
    if extra[i] >= stride then volumes = volumes:pad(2 + i, 0, math.floor(extra[i] / stride)) end
  end
  return volumes
end

---@param directions integer
---@return fun(x: Tensor, weight: Tensor, bias: Tensor|TransposedOptions?, options: TransposedOptions?): Tensor
local function transposed(directions)
  return define("conv_transpose" .. directions .. "d", "x weight bias?", {
    stride = { "wholes", 1 },
    padding = { "wholes", 0 },
    output_padding = { "wholes", 0 },
    dilation = { "wholes", 1 },
    groups = { "size", 1 },
  }, function(x, weight, bias, options)
    local volumes = sliding.as_volumes(x, directions)
    check_filters(volumes, weight, bias, options.groups, directions, true)
    volumes, weight = as_autocast(volumes), sliding.as_volumes(weight, directions)
    local s = sliding_of(volumes, weight, options, directions)
    volumes = widen(volumes, s, triple("output_padding", options.output_padding, directions, 0))
    volumes, weight = sliding.channels_last(volumes), weight:permute(1, 3, 4, 5, 2)
    local y = has_kernels(volumes, weight, s)
        and ops.convolve_input(volumes, weight, attributes(s, s.groups))
      or folded(volumes, weight, s)
    return sliding.result(with_bias(y, bias), x, directions)
  end)
end

---The gradient of a convolution's input, as an op. The weight is [in, out / groups, ...].
M.conv_transpose1d, M.conv_transpose2d, M.conv_transpose3d =
  transposed(1), transposed(2), transposed(3)

return M
