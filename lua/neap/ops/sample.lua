-- Random draws whose chances are given by a tensor.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local generator = require "neap.base.generator"
local later = require "neap.base.later"

local ops = core.ops

---@class neap.sample: neap.draws
local M = {}

---@param device string
---@param shape integer[]
---@return Tensor
local function uniform(device, shape)
  local key, draw = generator.next(device)
  return ops.rand(key, draw, 0, 1, "float64", shape)
end

---Finds uniform draws among the running shares of the total, the last of which is exactly 1.
---@param weights Tensor
---@param count integer
---@return Tensor
local function with_replacement(weights, count)
  local totals, shape = ops.cumsum(weights, -1, false), weights.shape
  shape[#shape] = count
  local shares = totals / ops.narrow(totals, -1, weights:size(-1), 1, 1)
  return ops.searchsorted(shares, uniform(weights.device, shape), true)
end

---A race: each class arrives after an exponential time whose rate is its weight, and the first
---`count` are taken. Times are compared by their logarithms, which cannot overflow.
---@param weights Tensor
---@param count integer
---@return Tensor
local function without_replacement(weights, count)
  local waits = -ops.log1p(-uniform(weights.device, weights.shape))
  local times =
    ops.where(ops.gt(weights, 0), ops.log(waits + 2 ^ -60) - ops.log(weights), math.huge)
  return ops.argsort(times, -1, false, count)
end

---Draws `count` positions from the last dimension, with chances in proportion to its weights.
---@type fun(weights: Tensor, count: integer, options: { replacement: boolean? }?): Tensor
M.multinomial = define(
  "multinomial",
  "weights count:size",
  { replacement = false },
  function(weights, count, options)
    local shape, needed = weights.shape, options.replacement and 1 or count
    if not dtype.is_float(weights.dtype) then
      check.fail("multinomial", "the weights are %s; they must be floats", weights.dtype)
    elseif (shape[#shape] or 0) < needed then
      check.fail(
        "multinomial",
        "cannot draw %.14g from weights of shape %s%s",
        count,
        check.shape_text(shape),
        needed > 1 and " without { replacement = true }" or ""
      )
    end
    weights = weights:detach():to "float64"
    local top = ops.max(weights, true, nil, -1)
    local enough = ops.ge(ops.sum(ops.gt(weights, 0), true, nil, -1), needed)
    local in_range = ops.logical_and(ops.ge(ops.min(weights, true, nil, -1), 0), ops.isfinite(top))
    ops.multinomial(ops.logical_and(enough, in_range), needed) -- only checks
    if needed > 1 then return without_replacement(weights, count) end
    return with_replacement(weights / top, count) -- scaled so that the total is finite
  end
)

local DRAWS = [[
  bernoulli binomial normal poisson
  bernoulli_ cauchy_ exponential_ geometric_ log_normal_ normal_ uniform_
]]

return later(M, "neap.ops.draws", DRAWS)
