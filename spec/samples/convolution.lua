local Array = require "spec.support.array"
local input = require "spec.support.input"

local x, exactly = input.values, input.exactly

local NAN, INF = 0 / 0, math.huge

local function side(setting, d) return type(setting) == "table" and setting[d] or setting end

-- Slides a window over the last #sizes dimensions of `a`. Each result is fn(channel, seen), where
-- seen(c) lists the window's elements in input channel c, with false for the padding.
local function slide(a, channels, sizes, options, fn)
  local lead, shape, before = #a.shape - #sizes, { unpack(a.shape) }, {}
  local stride, dilation, padding = options.stride or 1, options.dilation or 1, options.padding or 0
  shape[lead] = channels
  for d, size in ipairs(sizes) do
    local reach = side(dilation, d) * (size - 1)
    local total = padding == "same" and reach or padding == "valid" and 0 or 2 * side(padding, d)
    before[d] = math.floor(total / 2)
    shape[lead + d] = math.floor((shape[lead + d] + total - reach - 1) / side(stride, d)) + 1
  end
  return Array.build(shape, function(index)
    return fn(index[lead], function(channel)
      local seen = {}
      Array.build(sizes, function(tap, t)
        local at, is_inside = { unpack(index) }, true
        at[lead] = channel
        for d = 1, #sizes do
          local place = (index[lead + d] - 1) * side(stride, d) + (tap[d] - 1) * side(dilation, d)
          at[lead + d] = place - before[d] + 1
          is_inside = is_inside and at[lead + d] >= 1 and at[lead + d] <= a.shape[lead + d]
        end
        seen[t] = is_inside and a:at(at)
        return 0
      end)
      return seen
    end)
  end)
end

local function convolve(a, weight, bias, options)
  options = options or {}
  local outputs, inputs = unpack(weight.shape)
  return slide(a, outputs, { unpack(weight.shape, 3) }, options, function(output, seen)
    local group = math.floor((output - 1) / (outputs / (options.groups or 1)))
    local sum = bias and bias[output] or 0
    for c = 1, inputs do
      local values = seen(group * inputs + c)
      for t, value in ipairs(values) do
        sum = sum + (value or 0) * weight[((output - 1) * inputs + c - 1) * #values + t]
      end
    end
    return sum
  end)
end

-- Each element of `a` adds its share to every place that its window covers.
local function transposed(a, weight, bias, options)
  options = options or {}
  local sizes, groups = { unpack(weight.shape, 3) }, options.groups or 1
  local lead, shape = #a.shape - #sizes, { unpack(a.shape) }
  local inputs, outputs = weight.shape[1] / groups, weight.shape[2]
  local function setting(name, d, default) return side(options[name] or default, d) end
  shape[lead] = outputs * groups
  for d, size in ipairs(sizes) do
    shape[lead + d] = (shape[lead + d] - 1) * setting("stride", d, 1)
      + (size - 1) * setting("dilation", d, 1)
      - 2 * setting("padding", d, 0)
      + setting("output_padding", d, 0)
      + 1
  end
  return Array.build(shape, function(index)
    local group, sum = math.floor((index[lead] - 1) / outputs), bias and bias[index[lead]] or 0
    Array.build({ inputs, unpack(sizes) }, function(tap)
      local at, is_inside = { unpack(index) }, true
      at[lead] = group * inputs + tap[1]
      for d = 1, #sizes do
        local span = index[lead + d] - 1 + setting("padding", d, 0)
        local stop = (span - (tap[d + 1] - 1) * setting("dilation", d, 1)) / setting("stride", d, 1)
        at[lead + d] = stop + 1
        is_inside = is_inside and stop % 1 == 0 and stop >= 0 and stop < a.shape[lead + d]
      end
      local share = weight:at { at[lead], index[lead] - group * outputs, unpack(tap, 2) }
      sum = sum + (is_inside and a:at(at) * share or 0)
      return 0
    end)
    return sum
  end)
end

local function pooling(directions, fold)
  return function(a, size, options)
    local sizes = { unpack({ side(size, 1), side(size, 2), side(size, 3) }, 1, directions) }
    options = { stride = options and options.stride or size, padding = options and options.padding }
    local channels = a:size(-directions - 1)
    return slide(a, channels, sizes, options, function(c, seen) return fold(seen(c)) end)
  end
end

local function largest(values)
  local top = -INF
  for _, value in ipairs(values) do
    if value and (value > top or value ~= value) then top = value end
  end
  return top
end

local function mean(values)
  return Array.total(#values, function(i) return values[i] or 0 end) / #values
end

local LINES = { { x { 2, 2, 7 }, 2 }, { x { 2, 8 }, 3, { stride = 2, padding = 1 } } }
local LONG_LINES = { { x { 3, 5, 4099 }, 5, { stride = 3, padding = 2 } } }
local PLANES = {
  { x { 2, 2, 4, 5 }, 2 },
  { x { 1, 2, 5, 4 }, 3, { stride = 2, padding = 1 } },
  { x { 2, 4, 5 }, { 2, 3 }, { stride = 1, padding = { 1, 0 } } },
  { x { 1, 1, 6, 7 }, { 1, 2 }, { stride = { 2, 3 } } },
  { x { 0, 2, 4, 4 }, 2 },
}
local LARGE_PLANES = {
  { x { 5, 7, 37, 41 }, 2 },
  { x { 3, 5, 65, 33 }, 3, { stride = 2, padding = 1 } },
  { x { 3, 24, 17, 14 }, 3, { stride = 2, padding = 1 } },
  { x { 1, 8, 19, 40 }, 17, { stride = 3, padding = 5 } },
  { x { 1, 1032, 4, 5 }, 2 },
}
local VOLUMES = {
  { x { 1, 2, 4, 3, 3 }, 2 },
  { x { 2, 3, 2, 4 }, { 3, 1, 2 }, { stride = 1, padding = { 1, 0, 1 } } },
}
local LARGE_VOLUMES = { { x { 2, 8, 9, 10, 11 }, 3, { stride = 2, padding = 1 } } }

local function depthwise(channels, size, stride, padding)
  local options = { groups = channels, stride = stride, padding = padding }
  return { x { 3, channels, 13, 18 }, x { channels, 1, size, size }, nil, options }
end

return {
  conv1d = {
    samples = {
      { x { 2, 2, 6 }, x { 3, 2, 3 }, x { 3 } },
      { x { 2, 9 }, x { 2, 2, 3 }, nil, { dilation = 2, stride = 2, padding = 3 } },
      { x { 1, 4, 5 }, x { 2, 2, 2 }, x { 2 }, { groups = 2, padding = "same" } },
    },
    large = { { x { 3, 8, 1001 }, x { 12, 8, 5 }, x { 12 }, { padding = 2, dilation = 3 } } },
    reference = convolve,
  },
  conv2d = {
    samples = {
      { x { 2, 2, 3, 4 }, x { 3, 2, 2, 3 }, x { 3 }, dtypes = "float int64" },
      { x { 2, 2, 4, 3 }, x { 4, 1, 3, 3 }, x { 4 }, { stride = 2, padding = 1, groups = 2 } },
      {
        x { 1, 5, 6 },
        x { 2, 1, 2, 2 },
        nil,
        { stride = { 1, 3 }, padding = { 2, 0 }, dilation = { 3, 2 } },
      },
      { x { 1, 1, 3, 4 }, x { 1, 1, 2, 3 }, nil, { padding = "same", dilation = { 1, 2 } } },
      { x { 2, 3, 2, 2 }, x { 2, 3, 1, 1 }, nil, { padding = "valid" } },
      { x { 1, 1, 1, 2 }, x { 1, 1, 5, 2 }, nil, { padding = 3 } },
      { x { 0, 2, 3, 3 }, x { 2, 2, 2, 2 }, x { 2 } },
      { x { 2, 2, 5, 4 }, x { 3, 2, 2, 2 }, x { 3 }, { stride = 2 }, dtypes = "float int64" },
      { x { 1, 2, 4, 3 }, x { 2, 1, 3, 2 }, x { 2 }, { stride = 2, padding = 1, groups = 2 } },
      { x { 1, 4, 3, 3 }, x { 2, 2, 2, 2 }, nil, { groups = 2 }, dtypes = "int64" },
    },
    large = {
      { x { 5, 6, 29, 31 }, x { 16, 6, 3, 3 }, x { 16 }, { padding = 1 } },
      {
        x { 3, 8, 40, 33 },
        x { 8, 1, 5, 4 },
        nil,
        { groups = 8, stride = { 2, 3 }, dilation = 2 },
      },
      { x { 1, 136, 9, 7 }, x { 24, 136, 3, 3 }, nil, { padding = 1, stride = 2 } },
      { x { 3, 16, 9, 7 }, x { 24, 16, 1, 1 }, nil, { stride = 2 } },
      { x { 2, 3, 23, 21 }, x { 16, 3, 7, 7 }, nil, { padding = 3, stride = 2 } },
      { x { 2, 16, 9, 11 }, x { 32, 4, 3, 3 }, x { 32 }, { padding = 1, groups = 4 } },
      depthwise(24, 3, 1, 1),
      depthwise(24, 3, 2, 1),
      depthwise(8, 3, 2, 0),
      depthwise(16, 5, 1, 4),
      depthwise(16, 5, 2, 2),
      depthwise(8, 7, 1, 3),
      depthwise(12, 3, 2, 3),
      depthwise(8, 4, 3, 1),
      depthwise(19, 3, 1, 1),
      { x { 9, 8, 45, 47 }, x { 8, 1, 3, 3 }, nil, { padding = 1, groups = 8 } },
      {
        x { 2, 5, 17, 20 },
        x { 8, 5, 4, 3 },
        nil,
        { stride = 3, padding = 1, dilation = { 1, 2 } },
      },
    },
    reference = convolve,
  },
  conv3d = {
    samples = {
      { x { 1, 2, 3, 2, 3 }, x { 2, 2, 2, 1, 2 }, x { 2 }, dtypes = "float int64" },
      {
        x { 2, 3, 3, 2 },
        x { 2, 1, 2, 2, 2 },
        nil,
        { groups = 2, stride = { 2, 1, 2 }, padding = 1 },
      },
      {
        x { 1, 1, 3, 2, 2 },
        x { 2, 1, 2, 1, 2 },
        nil,
        { padding = "same", dilation = { 2, 1, 1 } },
      },
      { x { 1, 1, 4, 2, 5 }, x { 2, 1, 2, 1, 2 }, nil, { stride = { 2, 1, 2 } } },
    },
    large = {
      {
        x { 2, 8, 7, 9, 10 },
        x { 16, 8, 3, 3, 3 },
        x { 16 },
        { padding = 1, stride = { 2, 1, 2 } },
      },
      { x { 2, 8, 5, 6, 7 }, x { 8, 1, 3, 3, 3 }, nil, { padding = 1, groups = 8 } },
    },
    reference = convolve,
  },
  conv_transpose1d = {
    samples = {
      { x { 2, 2, 4 }, x { 2, 3, 3 }, x { 3 }, { stride = 2, padding = 1, output_padding = 1 } },
      { x { 2, 3 }, x { 2, 1, 2 }, nil, { dilation = 3, output_padding = 2, groups = 2 } },
    },
    large = { { x { 3, 16, 301 }, x { 16, 8, 8 }, x { 8 }, { stride = 4, padding = 2 } } },
    reference = transposed,
  },
  conv_transpose2d = {
    samples = {
      { x { 2, 2, 2, 3 }, x { 2, 3, 2, 2 }, x { 3 }, { stride = 2 }, dtypes = "float int64" },
      {
        x { 1, 4, 3, 2 },
        x { 4, 2, 3, 2 },
        x { 4 },
        { stride = { 1, 3 }, padding = { 1, 0 }, output_padding = { 0, 2 }, groups = 2 },
        dtypes = "float int64",
      },
      { x { 0, 2, 3, 3 }, x { 2, 2, 2, 2 }, x { 2 } },
    },
    large = {
      { x { 3, 16, 13, 11 }, x { 16, 24, 4, 4 }, x { 24 }, { stride = 2, padding = 1 } },
      { x { 2, 8, 9, 7 }, x { 8, 1, 3, 3 }, nil, { stride = 2, output_padding = 1, groups = 8 } },
    },
    reference = transposed,
  },
  conv_transpose3d = {
    samples = { { x { 1, 2, 2, 2, 2 }, x { 2, 2, 2, 1, 3 }, x { 2 }, { stride = { 2, 1, 2 } } } },
    large = { { x { 2, 8, 5, 6, 7 }, x { 8, 8, 3, 3, 3 }, nil, { stride = 2, padding = 1 } } },
    reference = transposed,
  },
  max_pool1d = {
    dtypes = "number",
    samples = LINES,
    large = LONG_LINES,
    reference = pooling(1, largest),
  },
  max_pool2d = {
    dtypes = "number",
    samples = {
      {
        exactly { { { 1, NAN, -INF, -INF }, { 3, 2, -INF, -INF } } },
        2,
        dtypes = "float",
        derivatives = 0,
      },
      unpack(PLANES),
    },
    large = LARGE_PLANES,
    reference = pooling(2, largest),
  },
  max_pool3d = { samples = VOLUMES, large = LARGE_VOLUMES, reference = pooling(3, largest) },
  avg_pool3d = { samples = VOLUMES, large = LARGE_VOLUMES, reference = pooling(3, mean) },
  avg_pool1d = { samples = LINES, large = LONG_LINES, reference = pooling(1, mean) },
  avg_pool2d = { samples = PLANES, large = LARGE_PLANES, reference = pooling(2, mean) },
}
