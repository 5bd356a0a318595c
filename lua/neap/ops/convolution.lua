-- Convolution and pooling. Inputs are [N, C, H, W] or [N, C, W], and N may be left out. A window of
-- T taps makes Y by X stops; see src/ops/window.c.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.rule"

local ops = core.ops

---@class neap.convolution
local M = {}

---@alias Sides integer|integer[] one number for every direction, or one for each

---@class ConvolutionOptions
---@field stride Sides?
---@field padding Sides|"same"|"valid"|nil
---@field dilation Sides?
---@field groups integer?

rule.each("unfold", function(g, window) return ops.fold(g, window) end)
rule.each("fold", function(g, window) return ops.unfold(g, window) end)
rule.each(
  "max_pool",
  function(g, places, window) return ops.max_pool_backward(g, places, window) end
)
rule.each(
  "max_pool_backward",
  function(g, places) return g:flatten(3):gather(3, places:flatten(3)):reshape(places.shape) end
)

---A setting for rows and for columns. With one direction, the rows get `neutral`.
---@param what string
---@param value Sides
---@param directions integer
---@param neutral integer
---@return integer[]
local function pair(what, value, directions, neutral)
  if type(value) == "number" then value = { value } end
  if #value ~= 1 and #value ~= directions then
    check.fail("window", "%s has %d numbers, for %d directions", what, #value, directions)
  end
  return { directions == 2 and value[1] or neutral, value[#value] }
end

---`x` as [N, C, H, W].
---@param x Tensor
---@param directions integer
---@return Tensor
local function as_planes(x, directions)
  local shape, sides = x.shape, directions == 2 and "H, W" or "W"
  if #shape == directions + 1 then table.insert(shape, 1, 1) end
  if #shape ~= directions + 2 then
    local text = check.shape_text(x.shape)
    check.fail("window", "x has shape %s; it must be [N, C, %s] or [C, %s]", text, sides, sides)
  end
  if directions == 1 then table.insert(shape, 3, 1) end
  return ops.view(x, shape)
end

---Drops the dimensions of `y` that `as_planes` added to `x`.
---@param y Tensor
---@param x Tensor
---@param directions integer
---@return Tensor
local function shaped_as(y, x, directions)
  if directions == 1 then y = y:squeeze(3) end
  return y.ndim > x.ndim and y:squeeze(1) or y
end

---@param planes Tensor
---@param ... integer[] the size, stride, padding and dilation
---@return integer[] window
local function window_on(planes, ...)
  local window = { planes:size(3), planes:size(4) }
  for _, setting in ipairs { ... } do
    window[#window + 1], window[#window + 2] = setting[1], setting[2]
  end
  return window
end

---The padding that keeps the size of the planes. Where it is uneven, they get the extra zeros.
---@param planes Tensor
---@param size integer[]
---@param stride integer[]
---@param dilation integer[]
---@return Tensor planes
---@return integer[] padding
local function pad_to_same(planes, size, stride, dilation)
  local padding = {}
  for i = 1, 2 do
    if stride[i] ~= 1 then
      check.fail("conv", "padding 'same' needs a stride of 1, not %.14g", stride[i])
    end
    local total = dilation[i] * (size[i] - 1)
    if total % 2 == 1 then planes = planes:pad(2 + i, 0, 1) end
    padding[i] = math.floor(total / 2)
  end
  return planes, padding
end

---@param planes Tensor
---@param weight Tensor
---@param bias Tensor?
---@param groups integer
---@param directions integer
local function check_filters(planes, weight, bias, groups, directions)
  local shape, channels = weight.shape, planes:size(2)
  local text = check.shape_text(shape)
  if #shape ~= directions + 2 then
    local sides = directions == 2 and "height, width" or "width"
    check.fail("conv", "weight has shape %s; it must be [out, in / groups, %s]", text, sides)
  elseif shape[2] * groups ~= channels then
    local format = "x has %d channels, but a weight of shape %s with groups = %d needs %d"
    check.fail("conv", format, channels, text, groups, shape[2] * groups)
  elseif shape[1] % groups ~= 0 then
    check.fail("conv", "%d output channels do not divide among %d groups", shape[1], groups)
  elseif bias and (bias.ndim ~= 1 or #bias ~= shape[1]) then
    check.fail("conv", "bias has shape %s; it must be [%d]", check.shape_text(bias.shape), shape[1])
  end
end

---`x` as autocast would pass it to a matrix product.
---@param x Tensor
---@return Tensor
local function lowered(x)
  local _, autocast = core.modes()
  return autocast and (x.dtype == "float32" or dtype.is_half[x.dtype]) and x:to(autocast) or x
end

---One matrix product for each of G groups: [O / G, C / G · T] by [C / G · T, N · Y · X].
---@param planes Tensor
---@param weight Tensor
---@param bias Tensor?
---@param groups integer
---@param window integer[]
---@return Tensor [N, O, Y, X]
local function convolve(planes, weight, bias, groups, window)
  local seen = ops.unfold(lowered(planes), window)
  local channels, taps, samples, rows, columns = unpack(seen.shape)
  local outputs, depth = #weight, channels / groups * taps
  local y = weight
    :reshape(groups, outputs / groups, depth)
    :matmul(seen:view(groups, depth, samples * rows * columns))
  y = y:view(outputs, samples, rows, columns):transpose(1, 2):clone()
  if not bias then return y end
  if lowered(bias).dtype ~= y.dtype and bias.dtype ~= planes.dtype then
    check.fail("conv", "x is %s and bias is %s; they must have one dtype", planes.dtype, bias.dtype)
  end
  return y:add_(bias:to(dtype.is_half[y.dtype] and "float32" or y.dtype):view(outputs, 1, 1))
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
    local planes, padding = as_planes(x, directions), options.padding
    check_filters(planes, weight, bias, options.groups, directions)
    local size = pair("the window", { unpack(weight.shape, 3) }, directions, 1)
    local stride = pair("stride", options.stride, directions, 1)
    local dilation = pair("dilation", options.dilation, directions, 1)
    if padding == "same" then
      planes, padding = pad_to_same(planes, size, stride, dilation)
    else
      padding = pair("padding", padding == "valid" and 0 or padding, directions, 0)
    end
    local window = window_on(planes, size, stride, padding, dilation)
    return shaped_as(convolve(planes, weight, bias, options.groups, window), x, directions)
  end)
end

---The weight is [out, in / groups, ...], and is not flipped.
M.conv1d, M.conv2d = convolution(1), convolution(2)

---@param kind string
---@param directions integer
---@param reduce fun(planes: Tensor, window: integer[]): Tensor
---@return fun(x: Tensor, size: Sides, options: { stride: Sides?, padding: Sides? }?): Tensor
local function pool(kind, directions, reduce)
  local name = ("%s_pool%dd"):format(kind, directions)
  local spec = { stride = { "wholes" }, padding = { "wholes", 0 } }
  return define(name, "x size:wholes", spec, function(x, sides, options)
    local planes, size = as_planes(x, directions), pair("size", sides, directions, 1)
    local stride = pair("stride", options.stride or sides, directions, 1)
    local padding = pair("padding", options.padding, directions, 0)
    for i = 1, 2 do
      if size[i] > 0 and 2 * padding[i] > size[i] then
        check.fail(name, "padding %.14g is over half the window's size, %.14g", padding[i], size[i])
      end
    end
    local window = window_on(planes, size, stride, padding, { 1, 1 })
    return shaped_as(reduce(planes, window), x, directions)
  end)
end

---@param planes Tensor
---@param window integer[]
---@return Tensor
local function largest(planes, window) return (ops.max_pool(planes, window)) end

---@param planes Tensor
---@param window integer[]
---@return Tensor
local function average(planes, window)
  if not dtype.is_float(planes.dtype) then
    check.fail("avg_pool", "x is %s; it must be a float", planes.dtype)
  end
  local samples, channels, height, width = unpack(planes.shape)
  local seen = ops.unfold(planes:reshape(samples * channels, 1, height, width), window)
  return seen:mean(2):view(samples, channels, seen:size(4), seen:size(5))
end

---The largest of each window; the first of equals takes the gradient. Padding never wins.
M.max_pool1d, M.max_pool2d = pool("max", 1, largest), pool("max", 2, largest)

---The mean of each window, in which padding counts as zeros.
M.avg_pool1d, M.avg_pool2d = pool("avg", 1, average), pool("avg", 2, average)

return M
