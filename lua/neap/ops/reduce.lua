-- Reductions. Each takes a dimension, a list of them, or none for all.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.reduce
local M = {}

---@alias Dims integer|integer[]
---@alias Reduction fun(x: Tensor, dims: Dims|{ keepdim: boolean? }?, options: { keepdim: boolean? }?): Tensor

---The result of a reduction, with its reduced dimensions back as size 1.
---@param y Tensor
---@param shape integer[] of the input
---@param dims integer[]
---@return Tensor
local function kept(y, shape, dims)
  local sizes = { unpack(shape) }
  for _, dim in ipairs(dims) do
    sizes[dim] = 1
  end
  return ops.reshape(y, sizes)
end

---How many elements go into each result.
---@param shape integer[]
---@param dims Dims?
---@return integer
local function count_of(shape, dims)
  local count = 1
  local listed = type(dims) == "table" and dims or { dims }
  for _, entry in ipairs(dims and listed or shape) do
    count = count * (not dims and entry or shape[entry > 0 and entry or #shape + entry + 1] or 1)
  end
  return count
end

---@param name string
---@return Reduction
local function accumulation(name)
  return define(
    name,
    "x dims:wholes?",
    { keepdim = false, dtype = { "string" } },
    function(x, dims, options)
      local wanted = options.dtype
      if
        wanted and (dtype.is_float(wanted) ~= dtype.is_float(x.dtype) or dtype.is_complex(x.dtype))
      then
        x = x:to(wanted)
      end
      return ops[name](x, options.keepdim, wanted, dims)
    end
  )
end

---@param name string
---@param kind string of its dimensions
---@return Reduction
local function selection(name, kind)
  return define(
    name,
    "x dims:" .. kind,
    { keepdim = false },
    function(x, dims, options) return ops[name](x, options.keepdim, nil, dims) end
  )
end

M.sum, M.mean, M.prod = accumulation "sum", accumulation "mean", accumulation "prod"
M.max, M.min = selection("max", "wholes?"), selection("min", "wholes?")

---The position of the first of the largest or smallest; with no dimension, in the flattened tensor.
M.argmax, M.argmin = selection("argmax", "whole?"), selection("argmin", "whole?")

rule.each(
  "sum",
  function(g, x_shape, x_dtype, dims) return ops.expand(kept(g:to(x_dtype), x_shape, dims), x_shape) end
)

rule.each(
  "mean",
  function(g, x_shape, x_dtype, dims)
    return ops.expand(kept((g / count_of(x_shape, dims)):to(x_dtype), x_shape, dims), x_shape)
  end
)

-- The product of the others, with no division by zero. Zeros are factored out as a polynomial,
-- so that the second derivative is right at them too.
rule.each("prod", function(g, x, x_shape, dims)
  local is_zero = x:eq(0)
  local rest, zeros = ops.where(is_zero, 1, x), ops.where(is_zero, x, 0)
  local other_zeros = ops.sum(is_zero, true, nil, dims) - is_zero
  local lone_zero = ops.where(other_zeros:eq(1), ops.sum(zeros, true, nil, dims) - zeros, 0)
  local factor = ops.where(other_zeros:eq(0), 1, lone_zero)
  return kept(g, x_shape, dims) * ops.prod(rest, true, nil, dims) / rest * factor
end)

---Equal winners share the gradient.
---@param g Tensor
---@param x Tensor
---@param out Tensor
---@param x_shape integer[]
---@param dims integer[]
---@return Tensor
local function to_winners(g, x, out, x_shape, dims)
  local wins = x:eq(kept(out, x_shape, dims)):logical_or(x:isnan())
  return ops.where(wins, kept(g, x_shape, dims) / ops.sum(wins, true, nil, dims), 0)
end

rule.each("max", to_winners)
rule.each("min", to_winners)

---@type Reduction
M.any = define(
  "any",
  "x dims:wholes?",
  { keepdim = false },
  function(x, dims, options) return ops.sum(x:ne(0), options.keepdim, nil, dims):gt(0) end
)

---@type Reduction
M.all = define(
  "all",
  "x dims:wholes?",
  { keepdim = false },
  function(x, dims, options) return ops.sum(x:eq(0), options.keepdim, nil, dims):eq(0) end
)

---Defines a reduction of several steps, which is rounded to the dtype of `x` only at the end.
---@param name string
---@param options table<string, any>
---@param formula fun(x: Tensor, dims: Dims?, options: table<string, any>): Tensor
---@return function
local function composite(name, options, formula)
  options.keepdim = false
  return define(name, "x dims:wholes?", options, function(x, dims, given)
    if dtype.is_complex(x.dtype) then
      return require("neap.ops.complex.reductions").composites[name](x, dims, given)
    end
    if not dtype.is_float(x.dtype) then check.fail(name, "x is %s; it must be a float", x.dtype) end
    return formula(x:to(dtype.compute(x.dtype)), dims, given):to(x.dtype)
  end)
end

---log(sum(exp(x))), without overflow.
---@type Reduction
M.logsumexp = composite("logsumexp", {}, function(x, dims, options)
  if x:numel() == 0 then return ops.sum(x, options.keepdim, nil, dims):log() end
  local top = ops.max(x:detach(), true, nil, dims)
  local sum = ops.sum((x - ops.where(top:isfinite(), top, 0)):exp(), options.keepdim, nil, dims)
  -- A row of -inf adds up to 0, where the logarithm has no gradient.
  return ops.add(sum, sum:eq(0)):log() + ops.reshape(top, sum.shape)
end)

rule.each(
  "squares",
  function(g, x, x_shape, x_dtype, dims)
    return x * kept((2 * g):to(dtype.compute(x_dtype)), x_shape, dims)
  end
)

-- In this order no step leaves the range of floats. The gradient at 0 is 0.
rule.each("norm", function(g, x, out, x_shape, x_dtype, dims)
  local wide = dtype.compute(x_dtype)
  local length = kept(ops.where(out:eq(0), math.huge, out):to(wide), x_shape, dims)
  return x / length * kept(g:to(wide), x_shape, dims)
end)

---The largest magnitudes, as constants.
---@param x Tensor
---@param dims Dims?
---@return Tensor
local function largest(x, dims)
  x = x:detach()
  return ops.maximum(ops.max(x, true, nil, dims), -ops.min(x, true, nil, dims))
end

---Divides float64 values by a power of 2 that brings their squares into range. The squares of narrower
---floats are found in float64, so those stay as they are.
---@param x Tensor
---@param dims Dims?
---@param shift integer? the power (600)
---@return Tensor
---@return Tensor? unit the divisor
local function in_range(x, dims, shift)
  if x.dtype ~= "float64" or x:numel() == 0 then return x end
  local top = largest(x, dims)
  local side = top:gt(2 ^ 400):to "float64" - top:lt(2 ^ -400):to "float64"
  local unit = side:mul_(shift or 600):exp2_()
  return x / unit, unit
end

---@param y Tensor a reduction of what `in_range` gave
---@param unit Tensor?
---@return Tensor
local function times(y, unit) return unit and y * ops.reshape(unit, y.shape) or y end

---@param x Tensor
---@param dims Dims?
---@param correction number
---@param shift integer? see `in_range`
---@return Tensor centred in float64, as float32 may hold neither the mean nor a distance from it
---@return number freedom
---@return Tensor? unit see `in_range`
local function deviations(x, dims, correction, shift)
  local scaled, unit = in_range(x, dims, shift)
  local centred = scaled - ops.mean(scaled, true, dtype.widest(x.device), dims)
  return centred, math.max(0, count_of(x.shape, dims) - correction), unit
end

---@type fun(x: Tensor, dims: Dims|table?, options: { keepdim: boolean?, correction: number? }?): Tensor
M.var = composite("var", { correction = 1 }, function(x, dims, options)
  -- Only the sum needs room, and the gradient passes through the square of the unit.
  local centred, freedom, unit = deviations(x, dims, options.correction, 50)
  return times(times(ops.squares(centred, options.keepdim, nil, dims) / freedom, unit), unit)
end)

---@type fun(x: Tensor, dims: Dims|table?, options: { keepdim: boolean?, correction: number? }?): Tensor
M.std = composite("std", { correction = 1 }, function(x, dims, options)
  local centred, freedom, unit = deviations(x, dims, options.correction)
  return times(ops.norm(centred, options.keepdim, nil, dims) / math.sqrt(freedom), unit)
end)

---x ^ power, with a gradient of 0 and not infinity at 0.
---@param x Tensor
---@param power number
---@return Tensor
local function root(x, power)
  local is_zero = x:eq(0)
  return ops.where(is_zero, 0 ^ power, ops.where(is_zero, 1, x) ^ power)
end

---The p-norm of the elements (2); `p` may be `math.huge`.
---@type fun(x: Tensor, dims: Dims|table?, options: { keepdim: boolean?, p: number? }?): Tensor
M.norm = composite("norm", { p = 2 }, function(x, dims, options)
  local p, keepdim = options.p, options.keepdim
  if p == 2 then
    local scaled, unit = in_range(x, dims)
    return times(ops.norm(scaled, keepdim, nil, dims), unit)
  end
  if p == 0 then return ops.sum(x:ne(0), keepdim, nil, dims) end
  local sizes, extreme = x:abs(), p > 0 and ops.max or ops.min
  if p == 1 then return ops.sum(sizes, keepdim, nil, dims) end
  if math.abs(p) == math.huge then return extreme(sizes, keepdim, nil, dims) end
  local unit -- the element that counts most, which makes the largest power 1
  if x:numel() > 0 then
    unit = extreme(sizes:detach(), true, nil, dims)
    unit = ops.where(unit:gt(0):logical_and(unit:isfinite()), unit, 1)
    sizes = sizes / unit
  end
  return times(root(ops.sum(root(sizes, p), keepdim, nil, dims), 1 / p), unit)
end)

return M
