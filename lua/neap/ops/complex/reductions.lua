-- Reductions and scans of complex tensors.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local parts = require "neap.ops.complex.parts"

local ops = core.ops
local join, split = parts.join, parts.split

---@type table<string, fun(x: Tensor, ...: any): Tensor>
local primitives = {}

for _, name in ipairs { "sum", "mean" } do
  primitives[name] = function(x, keepdim, wanted, dims)
    local re, im = split(x:to(wanted or x.dtype))
    return join(ops[name](re, keepdim, nil, dims), ops[name](im, keepdim, nil, dims))
  end
end

---Multiplies one half of a dimension by the other, until one slice is left.
---@param x Tensor
---@param dim integer
---@return Tensor
local function folded(x, dim)
  local size = x:size(dim)
  if size == 1 then return x end
  if size == 0 then return x:sum(dim, { keepdim = true }) + 1 end
  local half = math.floor(size / 2)
  local first, second, odd = ops.split(x, dim, half, half, size % 2)
  return folded(size % 2 == 1 and ops.cat({ first * second, odd }, dim) or first * second, dim)
end

function primitives.prod(x, keepdim, wanted, dims)
  local y = x:to(wanted or x.dtype)
  local shape = ops.sum(y:detach():real(), keepdim, nil, dims).shape -- checks the dimensions
  if #dims == 0 or x.ndim == 0 then
    y, dims = y:flatten(), { 1 }
  end
  for _, dim in ipairs(dims) do
    y = folded(y, dim)
  end
  return ops.reshape(y:clone(), shape)
end

function primitives.cumsum(x, dim, reverse)
  local re, im = split(x)
  return join(ops.cumsum(re, dim, reverse), ops.cumsum(im, dim, reverse))
end

-- Each round doubles the run of elements that a place has the product of.
function primitives.cumprod(x, dim)
  dim = check.position("cumprod", "dimension", dim, math.max(x.ndim, 1))
  local size, run = x.shape[dim] or 1, 1
  while run < size do
    local done, rest = ops.split(x, dim, run, size - run)
    x, run = ops.cat({ done, rest * x:narrow(dim, 1, size - run) }, dim), 2 * run
  end
  return run == 1 and x:clone() or x
end

for _, name in ipairs { "squares", "norm" } do
  primitives[name] = function(x, keepdim, wanted, dims)
    return ops[name](x:abs(), keepdim, wanted and dtype.real(wanted), dims)
  end
end

---The public reductions of several steps.
---@type table<string, fun(x: Tensor, dims: Dims?, options: table<string, any>): Tensor>
local composites = {}

function composites.norm(x, dims, options) return x:abs():norm(dims, options) end

for name, combine in pairs { var = ops.add, std = ops.hypot } do
  composites[name] = function(x, dims, options)
    local re, im = split(x)
    return combine(re[name](re, dims, options), im[name](im, dims, options))
  end
end

function composites.logsumexp(x, dims, options)
  if x:numel() == 0 then return ops.sum(x, options.keepdim, nil, dims):log() end
  local top = ops.max(x:detach():real(), true, nil, dims)
  top = ops.where(top:isfinite(), top, 0)
  local sum = ops.sum((x - top):exp(), options.keepdim, nil, dims)
  return sum:log() + ops.reshape(top, sum.shape)
end

return { primitives = primitives, composites = composites }
