-- Products, norms, softmax and losses.
local common = require "neap.onnx.operators.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local op, dim_of, along, widened = common.op, common.dim, common.along, common.widened

local KEEP = { keepdim = true }

op("MatMul", 1, "a b", {}, function(_, a, b) return a:matmul(b) end)

local function gemm(at, a, b, c)
  if b.ndim ~= 2 then common.fail "B must be a matrix" end
  a, b = at.transA ~= 0 and a.ndim > 1 and a:transpose(-2, -1) or a, at.transB ~= 0 and b:t() or b
  if at.beta == 0 then c = nil end
  if c and at.alpha == 1 and at.beta == 1 and c.ndim == 1 and #c == b:size(2) then
    return a:matmul_bias(b, c)
  end
  local y = at.alpha == 1 and a:matmul(b) or a:matmul(b) * at.alpha
  if c then y = y + (at.beta == 1 and c or c * at.beta) end
  return dtype.is_float(a.dtype) and y or y:to(a.dtype)
end
op("Gemm", 1, "a b c", { alpha = 1, beta = 1, transA = 0, transB = 0, broadcast = 0 }, gemm)
op("Gemm", 7, "a b c?", { alpha = 1, beta = 1, transA = 0, transB = 0 }, gemm)

op("Einsum", 12, "first rest*", { equation = "string" }, function(a, first, ...)
  local y = neap.einsum((a.equation:gsub(" ", "")), first, ...)
  return dtype.is_float(first.dtype) and y or y:to(first.dtype)
end)

---`x` with its dimensions from `dim` on made one.
---@param x Tensor
---@param dim integer
---@return Tensor
local function rows_from(x, dim) return dim == x.ndim and x or x:flatten(dim) end

---@param x Tensor
---@param dim integer
---@return Tensor
local function hardmax(x, dim)
  local at = along(common.iota(x:size(dim), x) + 1, dim, x.ndim)
  return x:argmax(dim, KEEP):eq(at):to(x.dtype)
end

for name, fn in pairs { Softmax = neap.softmax, LogSoftmax = neap.log_softmax, Hardmax = hardmax } do
  op(name, 1, "x", { axis = 1 }, function(a, x)
    local dim = dim_of(a.axis, x.ndim)
    return fn(rows_from(x, dim), dim):reshape(x.shape)
  end)
  op(name, 13, "x", { axis = -1 }, function(a, x) return fn(x, dim_of(a.axis, x.ndim)) end)
end

---@param weight Tensor?
---@param x Tensor
---@return boolean
local function fits_rows(weight, x) return not weight or weight.ndim == 1 and #weight == x:size(-1) end

local ROW_NORM = { axis = -1, epsilon = 1e-5, stash_type = { 1 } }

op("LayerNormalization", 17, "x scale bias? -> 3", ROW_NORM, function(a, x, scale, bias)
  local dim, options = dim_of(a.axis, x.ndim), { eps = a.epsilon }
  local y
  if dim == x.ndim and fits_rows(scale, x) and fits_rows(bias, x) then
    y = x:layer_norm(scale, bias, options)
  else
    y = rows_from(x, dim):layer_norm(options):reshape(x.shape) * scale + (bias or 0)
  end
  if a.outputs == 1 then return y end
  local wide, dims = x:to "float32", { unpack(common.dims(nil, x.ndim), dim) }
  local mean = wide:mean(dims, KEEP)
  return y, mean, ((wide - mean):square():mean(dims, KEEP) + a.epsilon):rsqrt()
end)

op("RMSNormalization", 23, "x scale", ROW_NORM, function(a, x, scale)
  local rows = rows_from(x, dim_of(a.axis, x.ndim))
  return rows:rms_norm({ eps = a.epsilon }):reshape(x.shape):to(scale.dtype) * scale
end)

---@param x Tensor [N, C, ...]
---@param groups integer
---@param epsilon number
---@param scale Tensor one for each group or each channel
---@param bias Tensor
---@return Tensor
local function group_norm(x, groups, epsilon, scale, bias)
  local each = x:size(2) / #scale
  if each ~= 1 then
    scale, bias = scale:repeat_interleave(each), bias:repeat_interleave(each)
  end
  return x:group_norm(groups, scale, bias, { eps = epsilon })
end

op(
  "InstanceNormalization",
  6,
  "x scale bias",
  { epsilon = 1e-5 },
  function(a, x, ...) return group_norm(x, x:size(2), a.epsilon, ...) end
)

op(
  "GroupNormalization",
  18,
  "x scale bias",
  { epsilon = 1e-5, num_groups = "number", stash_type = { 1 } },
  function(a, x, ...) return group_norm(x, a.num_groups, a.epsilon, ...) end
)

local function batch_norm(a, x, scale, bias, running_mean, running_variance)
  local wide = x.ndim == 1 and widened(x):unsqueeze(2) or widened(x)
  local function spread(vector) return along(vector:to(wide.dtype), 2, wide.ndim) end
  local mean, variance = spread(running_mean), spread(running_variance)
  if a.training_mode == 1 then
    local dims = common.dims(nil, wide.ndim)
    table.remove(dims, 2)
    mean = wide:mean(dims, KEEP)
    variance = (wide - mean):square():mean(dims, KEEP)
  end
  local factor = spread(scale) * (variance + a.epsilon):rsqrt()
  local y = ((wide - mean) * factor + spread(bias)):to(x.dtype):reshape(x.shape)
  if a.outputs == 1 then return y end
  local function followed(running, now)
    return now:flatten():to(running.dtype):lerp(running, a.momentum)
  end
  return y, followed(running_mean, mean), followed(running_variance, variance)
end

local BATCH = "x scale bias mean:frozen variance:frozen"
op(
  "BatchNormalization",
  6,
  BATCH,
  { epsilon = 1e-5, momentum = 0.9, spatial = { 1 }, is_test = "number" },
  batch_norm,
  {
    refuse = function(a) return a.is_test == 0 and "is_test = 0 is not supported" end,
  }
)
op("BatchNormalization", 7, BATCH, { epsilon = 1e-5, momentum = 0.9, spatial = { 1 } }, batch_norm)
op(
  "BatchNormalization",
  14,
  BATCH .. " -> 3",
  { epsilon = 1e-5, momentum = 0.9, training_mode = { 0, 1 } },
  batch_norm
)

op("LRN", 1, "x", { alpha = 1e-4, beta = 0.75, bias = 1, size = "number" }, function(a, x)
  local before, channels = math.floor((a.size - 1) / 2), x:size(2)
  local squares, sum = widened(x):square():pad(2, before, a.size - 1 - before), 0
  for i = 1, a.size do
    sum = squares:narrow(2, i, channels) + sum
  end
  return (x / (a.bias + a.alpha / a.size * sum) ^ a.beta):to(x.dtype)
end)

op("MeanVarianceNormalization", 9, "x", { axes = "list?", epsilon = 1e-9 }, function(a, x)
  local axes, wide = a.axes or { 0, 2, 3 }, widened(x)
  local dims = common.dims(axes[1] and axes, x.ndim)
  local centred = wide - wide:mean(dims, KEEP)
  return (centred / (centred:square():mean(dims, KEEP):sqrt() + a.epsilon)):to(x.dtype)
end)

op("LpNormalization", 1, "x", { axis = -1, p = { 2, 1 } }, function(a, x)
  local norm = x:norm(dim_of(a.axis, x.ndim), { p = a.p, keepdim = true })
  return x / neap.where(norm:eq(0), 1, norm)
end)

---@param a table
---@param log_probs Tensor [N, C, ...]
---@param targets Tensor [N, ...]
---@param weights Tensor?
---@return Tensor
local function likelihood_loss(a, log_probs, targets, weights)
  local is_used = a.ignore_index and targets:ne(a.ignore_index) or targets:eq(targets)
  local ids = neap.where(is_used, targets:to "int64" + 1, 1)
  local share =
    neap.where(is_used, weights and weights[ids] or log_probs:ones_like():select(2, 1), 0)
  local losses = neap.where(is_used, -log_probs:gather(2, ids:unsqueeze(2)):squeeze(2) * share, 0)
  if a.reduction == "none" then return losses end
  return a.reduction == "sum" and losses:sum() or losses:sum() / share:sum()
end

local LOSS = { ignore_index = "number?", reduction = { "mean", "sum", "none" } }
op("NegativeLogLikelihoodLoss", 12, "x targets weights:frozen?", LOSS, likelihood_loss)
op(
  "SoftmaxCrossEntropyLoss",
  12,
  "scores labels weights:frozen? -> 2",
  LOSS,
  function(a, scores, ...)
    local log_probs = scores:log_softmax(2)
    return likelihood_loss(a, log_probs, ...), log_probs
  end
)
