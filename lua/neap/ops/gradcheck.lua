-- Holds analytic gradients to finite differences.
local autograd = require "neap.ops.autograd"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local generator = require "neap.base.generator"

local read =
  check.signature("gradcheck", "fn:callable inputs:tensors", { eps = 1e-6, tolerance = 1e-6 })

---@param x Tensor
---@return Tensor
local function as_real(x) return dtype.is_complex(x.dtype) and x:view_as_real() or x end

---@param loss fun(): Tensor
---@param x Tensor a contiguous input of `loss`
---@param eps number
---@return number[]
local function differences(loss, x, eps)
  local flat, derivatives = as_real(x:detach()):view(-1), {}
  for i, value in ipairs(flat:totable()) do
    local step = eps * math.max(1, math.abs(value))
    flat[i] = value + step
    local above = loss():item()
    flat[i] = value - step
    derivatives[i] = (above - loss():item()) / (2 * step)
    flat[i] = value
  end
  return derivatives
end

---@param position integer of the input
---@param analytic number[]
---@param numeric number[]
---@param allowed fun(largest: number): number
local function compare(position, analytic, numeric, allowed)
  local largest = 0
  for _, derivative in ipairs(numeric) do
    largest = math.max(largest, math.abs(derivative))
  end
  for i, derivative in ipairs(numeric) do
    local agrees = math.abs(analytic[i] - derivative) <= allowed(largest)
    if not agrees then
      check.fail(
        "gradcheck",
        "input %d, element %d: backward gives %.9g and finite differences give %.9g",
        position,
        i,
        analytic[i],
        derivative
      )
    end
  end
end

---Checks the gradients of sum(W · fn(...)), for a fixed random W, and raises if one is wrong. It
---checks the inputs that require a gradient, or if none does, all the float64 ones. Every call of
---`fn` gets the same random numbers.
---@param ... function|Tensor[]|{ eps: number?, tolerance: number? }
---@return true
return function(...)
  local fn, inputs, options = read(...)
  local any_marked, arguments, leaves, positions = false, {}, {}, {}
  for _, x in ipairs(inputs) do
    any_marked = any_marked or x.requires_grad
  end
  for i, x in ipairs(inputs) do
    arguments[i] = x
    if x.requires_grad or (not any_marked and dtype.has_gradient(x.dtype)) then
      if dtype.real(x.dtype) ~= "float64" then
        check.fail(
          "gradcheck",
          "input %d is %s; finite differences need float64 or complex128",
          i,
          x.dtype
        )
      end
      arguments[i] = x:detach():clone()
      arguments[i].requires_grad = true
      leaves[#leaves + 1], positions[#leaves + 1] = arguments[i], i
    end
  end
  if #leaves == 0 then check.fail("gradcheck", "needs at least one float64 input") end

  local random, weights, size = generator.save(), nil, 0
  local function loss()
    generator.restore(random)
    local y = check.argument("gradcheck", "the result of fn", "tensor", (fn(unpack(arguments))))
    y = as_real(y)
    if not weights then
      weights =
        core.ops.randn(core.from_table({ 1, 0 }, "int64"):to(y.device), 0, 0, 1, "float64", y.shape)
      size = (y:detach() * weights):abs():sum():item()
    end
    return (y * weights):sum()
  end
  local function allowed(largest) -- the second term is the rounding of the differences themselves
    return options.tolerance * largest + 2 ^ -50 * size / options.eps
  end
  for i, grad in ipairs(autograd.gradients(loss(), leaves)) do
    compare(
      positions[i],
      as_real(grad):reshape(-1):totable(),
      differences(loss, leaves[i], options.eps),
      allowed
    )
  end
  return true
end
