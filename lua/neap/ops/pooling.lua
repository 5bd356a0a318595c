-- Pooling.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"
local sliding = require "neap.ops.window"

local ops = core.ops

---@class neap.pooling
local M = {}

rule.each("avg_pool", function(g, window) return ops.avg_pool_backward(g, window) end)
rule.each("avg_pool_backward", function(g, window) return ops.avg_pool(g, window) end)
rule.each("max_pool", function(g, taps, window) return ops.max_pool_backward(g, taps, window) end)
rule.each("max_pool_backward", function(g, taps, window)
  local seen = ops.unfold(g, window):unflatten(5, window[4] * window[5] * window[6], taps:size(5))
  return seen:gather(5, taps:to("int64"):unsqueeze(5) + 1):squeeze(5)
end)

---Where each winning tap lies in its flattened volume.
---@param taps Tensor [N, Z, Y, X, C], from 0
---@param window integer[] the attributes
---@return Tensor
local function winners(taps, window)
  local rest, ids, below = taps:to "int64", 1, 1
  for axis = 3, 1, -1 do
    local size, stride, padding, line =
      window[3 + axis], window[6 + axis], window[9 + axis], { 1, 1, 1, 1 }
    line[axis] = taps:size(1 + axis)
    ids = (ops.ramp(-padding, stride, "int64", taps.device, line) + rest % size) * below + ids
    rest, below = rest:floor_divide(size), below * window[axis]
  end
  return ids --[[@as Tensor]]
end

---@param kind string
---@param directions integer
---@return fun(x: Tensor, size: Sides, options: { stride: Sides?, padding: Sides?, return_indices: boolean? }?): Tensor, Tensor
local function pool(kind, directions)
  local name = ("%s_pool%dd"):format(kind, directions)
  local spec = { stride = { "wholes" }, padding = { "wholes", 0 } }
  if kind == "max" then spec.return_indices = false end
  return define(name, "x size:wholes", spec, function(x, sides, options)
    local volumes = sliding.as_volumes(x, directions)
    local size = sliding.triple("size", sides, directions, 1)
    local stride = sliding.triple("stride", options.stride or sides, directions, 1)
    local padding = sliding.triple("padding", options.padding, directions, 0)
    for i = 1, #size do
      if size[i] > 0 and 2 * padding[i] > size[i] then
        check.fail(name, "padding %.14g is over half the window's size, %.14g", padding[i], size[i])
      end
    end
    if kind == "avg" and not dtype.is_float(x.dtype) then
      check.fail(name, "x is %s; it must be a float", x.dtype)
    end
    local window = sliding.attributes(
      { unpack(volumes.shape, 3) },
      size,
      stride,
      padding,
      { 1, 1, 1 }
    )
    local y, taps = ops[kind .. "_pool"](sliding.channels_last(volumes), window)
    if not options.return_indices then return sliding.result(y, x, directions) end
    local ids = winners(taps, window)
    return sliding.result(y, x, directions), sliding.result(ids, x, directions)
  end)
end

---The largest of each window; the first of equals takes the gradient. Padding never wins.
M.max_pool1d, M.max_pool2d, M.max_pool3d = pool("max", 1), pool("max", 2), pool("max", 3)

---The mean of each window, in which padding counts as zeros.
M.avg_pool1d, M.avg_pool2d, M.avg_pool3d = pool("avg", 1), pool("avg", 2), pool("avg", 3)

return M
