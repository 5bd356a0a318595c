-- Batching rules for matrix products, convolutions and pools.
local Batch = require "neap.transforms.batch"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local ops = core.ops

---@type table<string, BatchRule>
local rules = {}

-- A matrix that the examples share takes part in one tall GEMM, and so does its gradient.
for name in ("matmul linear"):gmatch "%S+" do
  rules[name] = function(b, x, y, bias, scale, kind)
    if y.ndim == 2 and not b:has(y) and not b:has(bias) then
      return ops[name](b:all(x), y, bias, scale, kind)
    end
    if bias then return b:all(ops[name](x, y, nil, scale, "float32") + bias) end
    if x.ndim == 1 then x = x:unsqueeze(1) end
    if name == "linear" then y = ops.transpose(y, -1, -2) end
    if x:size(-1) == 1 and dtype.is_float(kind) then -- an outer product, which `compile` can fuse
      return b:all((scale == 1 and x:to(kind) or x:to(b.compute) * scale) * y)
    end
    if x.ndim == 2 and y.ndim == 2 and not b:has(x) then
      return ops.transpose(ops.linear(ops.transpose(b:all(y), 2, 3), x, nil, scale, kind), 2, 3)
    end
    local ndim = math.max(x.ndim, y.ndim)
    return ops.matmul(b:aligned(x, ndim), b:aligned(y, ndim), nil, scale, kind)
  end
end

function rules.quantized_linear(b, x, bias, parts, layouts)
  for _, part in ipairs(parts) do
    if b:has(part) then check.fail("vmap", "vmap cannot map a quantised weight") end
  end
  if b:has(bias) then return b:all(ops.quantized_linear(x, nil, parts, layouts) + bias) end
  return ops.quantized_linear(b:all(x), bias, parts, layouts)
end

---Each example's counts. One whose total is wrong gets negative ones, which the kernel reports: it
---would see only the total of all.
---@param b BatchedCall
---@param counts Tensor
---@param rows integer
---@return Tensor [examples, groups]
local function checked_counts(b, counts, rows)
  counts = b:all(counts):to "int64"
  local is_sound = counts:sum(2, { keepdim = true }):eq(rows):logical_and(counts:ge(0))
  return ops.where(is_sound, counts, -b.size * rows - 1)
end

-- Rows are put in the order of their groups, unless each example has its own weights.
function rules.grouped_matmul(b, x, weights, counts)
  local rows, all_rows = #x, b:joined(x)
  counts = checked_counts(b, counts, rows)
  if b:has(weights) then
    return ops.grouped_matmul(all_rows, b:joined(weights), counts:flatten())
  end
  local places = ops.expand(ops.ramp(1, 1, "int64", x.device, rows), b.size, rows)
  local order = ops.searchsorted(counts:cumsum(2), places, false):flatten():argsort()
  return ops.grouped_matmul(all_rows[order], weights, counts:sum(1))[order:argsort()]
end

function rules.grouped_outer(b, x, y, counts, kind)
  return ops.grouped_outer(b:joined(x), b:joined(y), checked_counts(b, counts, #x):flatten(), kind)
end

for name in ("unfold fold max_pool avg_pool avg_pool_backward"):gmatch "%S+" do
  rules[name] = function(b, x, window) return ops[name](b:joined(x), window) end
end

function rules.max_pool_backward(b, upstream, taps, window)
  return ops.max_pool_backward(b:joined(upstream), b:joined(taps), window)
end

---@param b BatchedCall
---@param x Tensor [N, D, H, W, C]
---@return Tensor [N, D, H, W, examples · C]
local function in_channels(b, x) return Batch.moved(b:all(x), 1, 5):flatten(5, 6) end

---@param b BatchedCall
---@param window integer[] which ends with the number of groups
---@return integer[] window in which each example has its own groups
local function regrouped(b, window)
  window[#window] = window[#window] * b.size
  return window
end

for name in ("convolve convolve_input"):gmatch "%S+" do
  rules[name] = function(b, x, weight, window)
    if not b:has(weight) then return ops[name](b:joined(x), weight, window) end
    local y = ops[name](in_channels(b, x), b:joined(weight), regrouped(b, window))
    return Batch.moved(y:unflatten(5, b.size, b.results[1].shape[5]), 5, 1)
  end
end

function rules.convolve_weight(b, y, x, window)
  return ops.convolve_weight(in_channels(b, y), in_channels(b, x), regrouped(b, window))
end

return rules
