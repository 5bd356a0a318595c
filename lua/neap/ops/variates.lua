-- Standard draws in float64, with the shape and device of their first argument. An element whose
-- parameter is out of range is NaN.
local core = require "neap.core"
local generator = require "neap.base.generator"

local ops = core.ops

local variates = {}

---@param op function
---@return fun(...: Tensor): Tensor
local function with_key(op)
  return function(a, b)
    local key, draw = generator.next(a.device)
    if b then return op(key, a, b, draw) end
    return op(key, a, draw)
  end
end

variates.poisson = with_key(ops.rand_poisson)
variates.binomial = with_key(ops.rand_binomial)

---The logarithm of a gamma draw, which has a gradient in its shape.
variates.log_gamma = with_key(ops.rand_log_gamma)

---Inside (0, 1), with neither end.
---@param like Tensor
---@return Tensor
function variates.uniform(like)
  local key, draw = generator.next(like.device)
  return ops.rand(key, draw, 0, 1, "float64", like.shape):clamp(2 ^ -54, nil)
end

---@param like Tensor
---@return Tensor
function variates.normal(like)
  local key, draw = generator.next(like.device)
  return ops.randn(key, draw, 0, 1, "float64", like.shape)
end

---@param like Tensor
---@return Tensor
function variates.exponential(like) return variates.uniform(like):log():neg() end

---@param like Tensor
---@return Tensor
function variates.cauchy(like) return ((variates.uniform(like) - 0.5) * math.pi):tan() end

---@param p Tensor
---@return Tensor
function variates.bernoulli(p)
  return ops.where(p:ge(0):logical_and(p:le(1)), variates.uniform(p):lt(p):to "float64", 0 / 0)
end

return variates
