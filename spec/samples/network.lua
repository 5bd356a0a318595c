local Array = require "spec.support.array"
local input = require "spec.support.input"
local widths = require "spec.support.widths"

local x, ids, exactly = input.values, input.ids, input.exactly

local INF = math.huge
local WIDE, OFF_CENTRE = { low = -6, high = 6 }, { low = -1, high = 3 }
local FLOAT32, HALVES = { dtype = "float32" }, "bfloat16 float16"

local function each(line, fn)
  local result = {}
  for i, value in ipairs(line) do
    result[i] = fn(value, i)
  end
  return result
end

local function mean(line, fn)
  return Array.total(#line, function(i) return fn(line[i]) end) / #line
end

local function log_softmax(line)
  local top = math.max(unpack(line))
  local log_sum = math.log(#line * mean(line, function(v) return math.exp(v - top) end))
  return each(line, function(v) return v - top - log_sum end)
end

local function softmax(finish)
  local large =
    { { x({ 100, 67 }, WIDE), 1 }, { x({ 33, 64 }, WIDE), layouts = { "padded", "shifted" } } }
  for _, shape in ipairs(widths) do
    table.insert(large, { x(shape, WIDE) })
  end
  return {
    reference = function(a, dim)
      return a:along(dim or -1, function(line) return each(log_softmax(line), finish) end)
    end,
    samples = {
      { x { 2, 5 } },
      { x { 2, 3, 2 }, 2 },
      { x { 3, 1 } },
      { x { 0, 3 } },
      { exactly { { 1000, 1000, 992 }, { -INF, 0, 1 }, { -1000, -1000, -1000 } }, derivatives = 0 },
    },
    large = large,
  }
end

local function normalised(a, weight, bias, eps, centres)
  return a:along(-1, function(line)
    local centre = centres and mean(line, function(v) return v end) or 0
    local deviation = math.sqrt(mean(line, function(v) return (v - centre) ^ 2 end) + eps)
    return each(
      line,
      function(v, i)
        return (v - centre) / deviation * (weight and weight[i] or 1) + (bias and bias[i] or 0)
      end
    )
  end)
end

-- `sample(x, vector, options)` lists the arguments of one norm.
local function norm_samples(sample)
  local function case(shape, vector, options, dtypes)
    local arguments = sample(x(shape, OFF_CENTRE), vector and x({ shape[#shape] }, vector), options)
    arguments.dtypes = dtypes
    return arguments
  end
  local small = {
    case({ 2, 5 }, {}),
    case({ 2, 2, 4 }, nil, { eps = 0.1 }),
    case({ 4 }, FLOAT32, nil, HALVES),
    case({ 0, 4 }, {}),
  }
  local large = {
    case { 67, 768 },
    case({ 67, 768 }, FLOAT32, nil, HALVES),
    case({ 13, 1001 }, FLOAT32, nil, HALVES),
    case({ 4099, 64 }, {}, nil, "float32 bfloat16"),
    case({ 2, 33, 4, 128 }, {}),
  }
  large[#large].layouts = { "heads", "padded", "shifted" }
  for _, shape in ipairs(widths) do
    -- With a small eps, the gradient of a very short row is all cancellation.
    table.insert(large, case(shape, {}, shape[#shape] < 8 and { eps = 0.5 } or nil))
  end
  return small, large
end

local function norm(sample, reference)
  local small, large = norm_samples(sample)
  return { samples = small, large = large, reference = reference }
end

local function cross_entropy(logits, targets, options)
  options = options or {}
  local logs, classes = logits:along(-1, log_softmax), logits:size(-1)
  local smoothing, counted, is_soft = options.smoothing or 0, 0, #targets.shape == #logits.shape
  local function weight(class) return options.weight and options.weight[class] or 1 end
  local losses = Array.build({ unpack(logits.shape, 1, #logits.shape - 1) }, function(_, row)
    if not is_soft and targets[row] == (options.ignore or -100) then return 0 end
    local first = (row - 1) * classes
    local function loss(class) return -weight(class) * logs[first + class] end
    local own = is_soft
        and Array.total(classes, function(i) return targets[first + i] * loss(i) end)
      or loss(targets[row])
    counted = counted + (is_soft and 1 or weight(targets[row]))
    return (1 - smoothing) * own
      + (smoothing > 0 and smoothing * Array.total(classes, loss) / classes or 0)
  end)
  if options.reduction == "none" then return losses end
  local sum = Array.total(#losses, function(i) return losses[i] end)
  return Array.new({}, { (options.reduction == "sum" or counted == 0) and sum or sum / counted })
end

local function linear_log_probs(a, weight, targets)
  local classes, width = weight:size(1), weight:size(2)
  local logs = Array.build({ #targets, classes }, function(at)
    return Array.total(
      width,
      function(c) return a[(at[1] - 1) * width + c] * weight:at { at[2], c } end
    )
  end):along(-1, log_softmax)
  return Array.build(
    targets.shape,
    function(_, row) return targets[row] == -100 and 0 or logs:at { row, targets[row] } end
  )
end

local function loss_dtype(dtype) return dtype == "float64" and dtype or "float32" end

local function loss_samples()
  local function ignoring(targets) targets[{ { 1, -1, 3 } }] = -100 end
  local large = {
    { x { 4099, 65 }, ids({ 4099 }, 65, { dtype = "int32" }) },
    { x { 67, 768 }, ids({ 67 }, 768, { edit = ignoring }), { smoothing = 0.1 } },
    { x { 13, 5000 }, ids({ 13 }, 5000, { edit = ignoring }), { reduction = "none" } },
    { x { 3, 50257 }, ids({ 3 }, 50257), { reduction = "sum", smoothing = 0.1 } },
  }
  for _, shape in ipairs(widths) do
    local targets = ids({ unpack(shape, 1, #shape - 1) }, shape[#shape])
    table.insert(large, { x(shape, WIDE), targets })
  end
  return large
end

local function targets(list) return exactly(list, { dtype = "int64" }) end

local function verify_dropout(results, a, p)
  local dropped = 0
  for i, value in ipairs(results[1]) do
    dropped = dropped + (value == 0 and 1 or 0)
    assert(value == 0 or math.abs(value * (1 - p) / a[i] - 1) < 0.01, "a kept element is wrong")
  end
  assert(math.abs(dropped - p * #a) <= 3 * math.sqrt(#a * p * (1 - p)), dropped .. " were dropped")
end

local NONZERO = { low = 1, high = 2 }

return {
  softmax = softmax(function(log) return math.exp(log) end),
  log_softmax = softmax(function(log) return log end),
  rms_norm = norm(
    function(a, weight, options) return { a, weight, options } end,
    function(a, weight, options) return normalised(a, weight, nil, options and options.eps or 1e-6) end
  ),
  layer_norm = norm(
    function(a, vector, options) return { a, vector, vector, options } end,
    function(a, weight, bias, options)
      return normalised(a, weight, bias, options and options.eps or 1e-5, true)
    end
  ),
  cross_entropy = {
    result = loss_dtype,
    reference = cross_entropy,
    samples = {
      { x { 3, 4 }, ids({ 3 }, 4) },
      { x { 4 }, ids({}, 4, { dtype = "int32" }) },
      { x { 2, 2, 3 }, ids({ 2, 2 }, 3, { dtype = "uint8" }), { reduction = "none" } },
      { x { 3, 4 }, targets { 2, -100, 4 }, { smoothing = 0.2 } },
      { x { 3, 4 }, targets { 2, 1, 4 }, { ignore = 1, reduction = "sum" } },
      { x { 2, 3 }, targets { -100, -100 } },
      { x { 2, 3 }, targets { -100, -100 }, { weight = { 1, 2, 3 } } },
      { x { 3, 3 }, targets { 2, -100, 3 }, { weight = { 1, 0.25, 0.5 }, smoothing = 0.2 } },
      { x { 2, 2, 3 }, ids({ 2, 2 }, 3), { weight = { 0, 2, 3 }, reduction = "none" } },
      { x { 3 }, ids({}, 3), { weight = { 1, 2, 3 }, reduction = "sum" } },
      { x { 2, 2, 3 }, x({ 2, 2, 3 }, { low = 0, high = 1 }) },
      { x { 2, 3 }, x({ 2, 3 }, { low = 0, high = 1 }), { weight = { 1, 2, 3 }, smoothing = 0.2 } },
      { exactly { { 1000, 992, -INF }, { -1000, 0, 1 } }, targets { 2, 1 }, derivatives = 0 },
    },
    large = loss_samples(),
  },
  linear_log_probs = {
    result = loss_dtype,
    reference = linear_log_probs,
    dtypes = "float32 float64", -- half-precision logits are rounded, which the result's dtype hides
    samples = {
      { x { 2, 2, 3 }, x { 4, 3 }, ids({ 2, 2 }, 4, { dtype = "int32" }) },
      { x { 3, 2 }, x { 4, 2 }, targets { 2, -100, 4 } },
      { x { 2 }, x { 3, 2 }, ids({}, 3) },
    },
  },
  embedding = {
    reference = function(chosen, weight)
      local shape, width = { unpack(chosen.shape) }, weight:size(2)
      table.insert(shape, width)
      return Array.build(
        shape,
        function(index, i) return weight:at { chosen[math.ceil(i / width)], index[#index] } end
      )
    end,
    samples = {
      { ids({ 2, 4 }, 3), x { 4, 3 }, dtypes = "all" },
      { ids({}, 3, { dtype = "int32" }), x { 3, 2 } },
      { ids({ 0 }, 3), x { 3, 2 } },
    },
    large = {
      { ids({ 8, 129 }, 65), x { 65, 384 } },
      { ids({ 5001 }, 3, { dtype = "int32" }), x { 5, 33 } },
      { ids({ 1001 }, 1), x { 2, 768 }, layouts = { "contiguous" } },
      { ids({ 20011 }, 50257), x { 50257, 8 }, layouts = { "contiguous" } },
      { ids({ 301 }, 200, { dtype = "uint8" }), x { 200, 1 } },
      { ids({ 33 }, 7, { dtype = "int16" }), x { 7, 5000 } },
    },
  },
  dropout = {
    verify = verify_dropout,
    samples = {
      { x({ 5, 8 }, NONZERO), 0.25 },
      { x({ 2, 3 }, NONZERO), 0 },
      { x({ 2, 3 }, NONZERO), 1 },
      { x({ 100, 100 }, NONZERO), 0.1, dtypes = "float32" },
    },
    large = {
      { x { 70001 }, 0.2, layouts = { "contiguous", "shifted" } },
      { x { 65, 768 }, 0.5, layouts = { "contiguous", "transposed" } },
    },
  },
}
