-- The geometry that convolutions and pools share.
local common = require "neap.onnx.operators.common"

local window = {}

---Each list has an entry for each side, which are the dimensions after N and C.
---@class neap.OnnxWindow
---@field size integer[]
---@field stride integer[]
---@field dilation integer[]
---@field reach integer[] from the first element of a window to its last
---@field before integer[] padding
---@field after integer[]

---The attributes that they all have, and `extra`.
---@param extra table
---@return table
function window.attributes(extra)
  extra.auto_pad = { "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID" }
  extra.dilations, extra.pads, extra.strides = "list?", "list?", "list?"
  extra.kernel_shape = extra.kernel_shape or "list?"
  return extra
end

---@param a table
---@param total integer
---@return integer before
---@return integer after
function window.share_padding(a, total)
  local before = (a.auto_pad == "SAME_UPPER" and math.floor or math.ceil)(math.max(total, 0) / 2)
  return before, total - before
end

---@param a table
---@param x Tensor
---@param size integer[]
---@return neap.OnnxWindow
function window.read(a, x, size)
  local count = x.ndim - 2
  if count < 1 or count > 3 then common.fail("%d spatial axes are not supported", count) end
  for name, list in pairs {
    kernel_shape = size,
    strides = a.strides,
    dilations = a.dilations,
    pads = a.pads,
  } do
    if #list ~= (name == "pads" and 2 or 1) * count then
      common.fail("%s has %d numbers, for %d spatial axes", name, #list, count)
    elseif math.min(unpack(list)) < (name == "pads" and 0 or 1) then
      common.fail("%s has a value of %.0f", name, math.min(unpack(list)))
    end
  end
  local w = { size = size, stride = {}, dilation = {}, reach = {}, before = {}, after = {} }
  for i = 1, count do
    w.stride[i], w.dilation[i] =
      a.strides and a.strides[i] or 1, a.dilations and a.dilations[i] or 1
    w.reach[i], w.before[i], w.after[i] = (size[i] - 1) * w.dilation[i] + 1, 0, 0
    if a.auto_pad:find "SAME" then
      local side = x:size(i + 2)
      local total = (math.ceil(side / w.stride[i]) - 1) * w.stride[i] + w.reach[i] - side
      w.before[i], w.after[i] = window.share_padding(a, math.max(total, 0))
    elseif a.pads and a.auto_pad == "NOTSET" then
      w.before[i], w.after[i] = a.pads[i], a.pads[count + i]
    end
  end
  return w
end

---@param x Tensor
---@param before integer[]
---@param after integer[]
---@param value number?
---@return Tensor
function window.padded(x, before, after, value)
  for i = 1, #before do
    if before[i] ~= 0 or after[i] ~= 0 then
      x = x:pad(i + 2, before[i], after[i], { value = value })
    end
  end
  return x
end

return window
