-- Pools. What neap's own cannot do is padded first, and a dilated window is a stack of views.
local common = require "neap.onnx.operators.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"
local window = require "neap.onnx.operators.window"

local op = common.op

local KEEP = { keepdim = true }

---@class neap.OnnxPool: neap.OnnxWindow
---@field count integer[] of windows
---@field whole integer[] the padding after, with what `ceil_mode` adds
---@field is_dilated boolean
---@field is_plain boolean neap's pools take it as it is

---@param a table
---@param x Tensor
---@return neap.OnnxPool
local function pool_of(a, x)
  local w = window.read(a, x, a.kernel_shape) --[[@as neap.OnnxPool]]
  w.count, w.whole, w.is_dilated, w.is_plain = {}, {}, false, true
  for i, stride in ipairs(w.stride) do
    local start = x:size(i + 2) + w.before[i]
    local steps = (start + w.after[i] - w.reach[i]) / stride
    local is_rounded_up = a.ceil_mode ~= 0 and a.auto_pad == "NOTSET"
    steps = is_rounded_up and math.ceil(steps) or math.floor(steps)
    if is_rounded_up and steps * stride >= start then steps = steps - 1 end -- it would see only padding
    if steps < 0 then common.fail "the window is larger than the padded input" end
    w.count[i], w.whole[i] = steps + 1, math.max(w.after[i], steps * stride + w.reach[i] - start)
    w.is_dilated = w.is_dilated or w.reach[i] ~= w.size[i]
    w.is_plain = w.is_plain
      and w.before[i] == w.whole[i]
      and w.before[i] == w.after[i]
      and 2 * w.before[i] <= w.size[i]
  end
  w.is_plain = w.is_plain and not w.is_dilated
  return w
end

---@param x Tensor which is padded
---@param w neap.OnnxPool
---@return Tensor [taps, N, C, ...] with the taps in row-major order
local function taps_of(x, w)
  local taps = { x }
  for i, size in ipairs(w.size) do
    local finer = {}
    for _, tap in ipairs(taps) do
      for k = 0, size - 1 do
        finer[#finer + 1] = common.strided(tap, i + 2, k * w.dilation[i], w.count[i], w.stride[i])
      end
    end
    taps = finer
  end
  return neap.stack(taps, 1)
end

---@param kind "max"|"avg"
---@param x Tensor
---@param w neap.OnnxPool
---@param value number of the padding
---@return Tensor
local function pool(kind, x, w, value)
  local fn = neap[("%s_pool%dd"):format(kind, #w.size)]
  if w.is_plain then return fn(x, w.size, { stride = w.stride, padding = w.before }) end
  x = window.padded(x, w.before, w.whole, value)
  if w.is_dilated then return (kind == "max" and neap.max or neap.mean)(taps_of(x, w), 1) end
  local y = fn(x, w.size, { stride = w.stride })
  for i, count in ipairs(w.count) do
    y = y:narrow(i + 2, 1, count)
  end
  return y
end

---The flat position of each window's largest element.
---@param a table
---@param x Tensor a float
---@param w neap.OnnxPool
---@return Tensor
local function winners(a, x, w)
  local shape, order = x.shape, common.dims(nil, x.ndim)
  for d = 3, a.storage_order == 1 and x.ndim or 0 do
    order[d] = x.ndim + 3 - d
    shape[d] = x:size(order[d])
  end
  local places = common.iota(x:numel(), x):reshape(shape):permute(order)
  local best = taps_of(window.padded(x, w.before, w.whole, -math.huge), w):argmax(1, KEEP)
  return taps_of(window.padded(places, w.before, w.whole, -1), w):gather(1, best):squeeze(1)
end

local MAX = window.attributes { kernel_shape = "list", ceil_mode = 0, storage_order = { 0, 1 } }
op("MaxPool", 1, "x -> 2", MAX, function(a, x)
  local w, floats = pool_of(a, x), dtype.is_float(x.dtype) and x or x:to "float32"
  return pool("max", floats, w, -math.huge):to(x.dtype),
    a.outputs > 1 and winners(a, floats, w) or nil
end)

local AVERAGE = window.attributes { kernel_shape = "list", ceil_mode = 0, count_include_pad = 0 }
op("AveragePool", 1, "x", AVERAGE, function(a, x)
  local w = pool_of(a, x)
  local y = pool("avg", x, w, 0)
  -- Each mean is divided by the share of its window that counts, which is a product over the sides.
  for i, count in ipairs(w.count) do
    local low, high = w.before[i], w.before[i] + x:size(i + 2)
    if a.count_include_pad ~= 0 then
      low, high = 0, high + w.after[i]
    end
    local overhangs = (count - 1) * w.stride[i] + w.reach[i] > high
    if overhangs and w.is_dilated and a.count_include_pad ~= 0 then
      -- ONNX's tests count what lies beyond the padding here, and nowhere else.
      common.fail "ceil_mode with count_include_pad and dilations is not supported"
    elseif overhangs or low > 0 then
      local at = common.iota(count, x):unsqueeze(2) * w.stride[i]
        + common.iota(w.size[i], x) * w.dilation[i]
      local share = at:ge(low):logical_and(at:lt(high)):to(dtype.compute(x.dtype)):mean(2)
      y = y / common.along(share, i + 2, y.ndim)
    end
  end
  return y:to(x.dtype)
end)

op(
  "LpPool",
  2,
  "x",
  window.attributes { kernel_shape = "list", ceil_mode = 0, p = 2 },
  function(a, x)
    local w = pool_of(a, x)
    local means = pool("avg", common.widened(x):abs() ^ a.p, w, 0)
    return ((means * common.product(w.size)) ^ (1 / a.p)):to(x.dtype)
  end
)

---@param x Tensor
---@return integer[]
local function sides_of(x) return { unpack(common.dims(nil, x.ndim), 3) } end

op(
  "GlobalAveragePool",
  1,
  "x",
  {},
  function(_, x) return x.ndim > 2 and x:mean(sides_of(x), KEEP) or x end
)
op(
  "GlobalMaxPool",
  1,
  "x",
  {},
  function(_, x) return x.ndim > 2 and x:max(sides_of(x), KEEP) or x end
)
op(
  "GlobalLpPool",
  2,
  "x",
  { p = 2 },
  function(a, x) return x.ndim > 2 and x:norm(sides_of(x), { p = a.p, keepdim = true }) or x:abs() end
)
