-- Convolutions and their transposes.
local common = require "neap.onnx.operators.common"
local neap = require "neap.ops"
local window = require "neap.onnx.operators.window"

local op = common.op

local convolution = {}

---@param a table
---@param x Tensor
---@param weight Tensor
---@param bias Tensor?
---@return Tensor
function convolution.apply(a, x, weight, bias)
  local w = window.read(a, x, { unpack(weight.shape, 3) })
  local even, before, after = {}, {}, {}
  for i = 1, #w.size do
    even[i] = math.min(w.before[i], w.after[i])
    before[i], after[i] = w.before[i] - even[i], w.after[i] - even[i]
  end
  local options = { stride = w.stride, padding = even, dilation = w.dilation, groups = a.group }
  return neap[("conv%dd"):format(#w.size)](window.padded(x, before, after), weight, bias, options)
end

op("Conv", 1, "x weight bias?", window.attributes { group = 1 }, convolution.apply)

local TRANSPOSED = window.attributes { group = 1, output_padding = "list?", output_shape = "list?" }

op("ConvTranspose", 1, "x weight bias?", TRANSPOSED, function(a, x, weight, bias)
  local w = window.read(a, x, { unpack(weight.shape, 3) })
  local count, extra, before, after, is_even = #w.size, {}, {}, {}, true
  for i = 1, count do
    local side, added = x:size(i + 2), a.output_padding and a.output_padding[i] or 0
    local wanted = a.output_shape and a.output_shape[#a.output_shape - count + i]
      or a.auto_pad:find "SAME" and side * w.stride[i]
    if wanted then
      local total = (side - 1) * w.stride[i] + w.reach[i] + added - wanted
      w.before[i], w.after[i] = window.share_padding(a, total)
    end
    before[i], after[i] = -w.before[i], added - w.after[i]
    extra[i] = after[i] - before[i]
    is_even = is_even and extra[i] >= 0 and extra[i] < w.stride[i]
  end
  local transposed = neap[("conv_transpose%dd"):format(count)]
  local options = { stride = w.stride, dilation = w.dilation, groups = a.group }
  if is_even then
    options.padding, options.output_padding = w.before, extra
    return transposed(x, weight, bias, options)
  end
  local y = window.padded(transposed(x, weight, nil, options), before, after)
  return bias and y + common.along(bias, 2, y.ndim) or y
end)

return convolution
