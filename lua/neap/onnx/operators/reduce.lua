-- Reductions, running sums and ordering.
local common = require "neap.onnx.operators.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local op, dim_of = common.op, common.dim

local KEEP = { keepdim = true }

---@param fn fun(x: Tensor, dims: integer[], options: table): Tensor
---@param sign 1|-1 of the value that it gives for no elements
---@return function
local function extremum(fn, sign)
  return function(x, dims)
    if x:numel() > 0 then return fn(x, dims, KEEP) end
    return common.extreme(x, x:sum(dims, KEEP).shape, sign)
  end
end

---@param x Tensor
---@return Tensor
local function as_float(x) return dtype.is_float(x.dtype) and x or x:to "float64" end

---Each keeps its dimensions. The result is then cast to the dtype of `x`.
---@type table<string, fun(x: Tensor, dims: integer[]): Tensor>
local REDUCTIONS = {
  Sum = function(x, dims) return x:sum(dims, KEEP) end,
  Prod = function(x, dims) return x:prod(dims, KEEP) end,
  Mean = function(x, dims) return as_float(x):mean(dims, KEEP) end,
  Max = extremum(neap.max, -1),
  Min = extremum(neap.min, 1),
  L1 = function(x, dims) return x:abs():sum(dims, KEEP) end,
  L2 = function(x, dims) return as_float(x):norm(dims, KEEP) end,
  SumSquare = function(x, dims) return x:square():sum(dims, KEEP) end,
  LogSum = function(x, dims) return as_float(x):sum(dims, KEEP):log() end,
  LogSumExp = function(x, dims) return as_float(x):logsumexp(dims, KEEP) end,
}

for name, reduce in pairs(REDUCTIONS) do
  local signature = "x axes:list?@" .. (name == "Sum" and 13 or 18)
  op(
    "Reduce" .. name,
    1,
    signature,
    { keepdims = 1, noop_with_empty_axes = 0 },
    function(a, x, axes)
      local has_axes = axes and #axes > 0
      if x.ndim == 0 or not has_axes and a.noop_with_empty_axes ~= 0 then
        return reduce(x:reshape(x:numel(), 1), { 2 }):reshape(x.shape):to(x.dtype)
      end
      local dims = common.dims(has_axes and axes or nil, x.ndim)
      local y = reduce(x, dims):to(x.dtype)
      table.sort(dims)
      for i = a.keepdims == 0 and #dims or 0, 1, -1 do
        y = y:squeeze(dims[i])
      end
      return y
    end
  )
end

for name, fn in pairs { ArgMax = neap.argmax, ArgMin = neap.argmin } do
  op(name, 1, "x", { axis = 0, keepdims = 1, select_last_index = 0 }, function(a, x)
    local dim, options = dim_of(a.axis, x.ndim), { keepdim = a.keepdims ~= 0 }
    if a.select_last_index == 0 then return fn(x, dim, options) - 1 end
    return x:size(dim) - fn(x:flip(dim), dim, options)
  end)
end

for name, row in pairs { CumSum = { 11, neap.cumsum, 0 }, CumProd = { 26, neap.cumprod, 1 } } do
  local since, scan, neutral = row[1], row[2], row[3]
  op(name, since, "x axis:number", { exclusive = 0, reverse = 0 }, function(a, x, axis)
    local dim = dim_of(axis, x.ndim)
    local y = a.reverse ~= 0 and x:flip(dim) or x
    if a.exclusive ~= 0 then
      y = y:pad(dim, 1, 0, { value = neutral }):narrow(dim, 1, x:size(dim))
    end
    y = scan(y, dim):to(x.dtype)
    return a.reverse ~= 0 and y:flip(dim) or y
  end)
end

op("TopK", 1, "x k:number@10 -> 2", { axis = -1, largest = 1, sorted = 1 }, function(a, x, k)
  local values, ids = x:topk(k, dim_of(a.axis, x.ndim), { largest = a.largest ~= 0 })
  return values, ids - 1
end)

op("Unique", 11, "x -> 4", { axis = "number?", sorted = 1 }, function(a, x)
  x = a.axis and x or x:reshape(x:numel())
  local dim = dim_of(a.axis or 0, x.ndim)
  if x:isnan():any():item() then common.fail "an input with NaN is not supported" end
  local _, inverse, counts = x:unique(dim, { return_inverse = true, return_counts = true })
  local firsts = inverse:argsort()[counts:cumsum(1) - counts + 1]
  if a.sorted == 0 then
    local order = firsts:argsort()
    firsts, inverse, counts = firsts[order], order:argsort()[inverse], counts[order]
  end
  return x:index_select(dim, firsts), firsts - 1, inverse - 1, counts
end)
