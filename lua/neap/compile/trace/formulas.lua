-- Primitives whose attributes are fixed in a launch, written with ops that can take them as inputs.
-- Each stands in for its primitive when one of its numbers varies.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"

local ops = core.ops
local where = ops.where

local formulas = {}

---See src/ops/adam.h.
---@param lr Tensor
---@param tensors (Tensor|false)[]
---@param beta1 number
---@param beta2 number
---@param eps number
---@param decay number
---@param decoupled boolean
function formulas.adam(lr, tensors, beta1, beta2, eps, decay, decoupled)
  for first = 1, #tensors, 6 do
    local weight, grad, mean, square, count, master =
      unpack(tensors --[[@as any[] ]], first, first + 5)
    local wide, device = mean.dtype, mean.device
    local is_sound = capabilities(device).has_streams and ops.is_sound(grad)
      or ops.full(1, "bool", device)
    count:add_(is_sound)
    local rate = (lr / (1 - ops.pow(beta1, count))):to(wide)
    local root = (1 - ops.pow(beta2, count)):rsqrt():to(wide)
    local old = master and where(master:to(weight.dtype):eq(weight), master, weight) or weight
    grad = decoupled and grad:to(wide) or grad:to(wide) + old * decay
    local new_mean = mean * beta1 + grad * (1 - beta1)
    local new_square = square * beta2 + grad * (1 - beta2) * grad
    local new = decoupled and old * (1 - lr * decay):to(wide) or old
    new = where(is_sound, new - rate * new_mean / (new_square:sqrt() * root + eps), old)
    mean:copy_(where(is_sound, new_mean, mean))
    square:copy_(where(is_sound, new_square, square))
    if master then master:copy_(new) end
    weight:copy_(new)
  end
end

---@param norm Tensor
---@param tensors Tensor[]
---@param limit number
function formulas.clip(norm, tensors, limit)
  local factor = ops.minimum(limit / (norm + 1e-6), 1)
  for _, x in ipairs(tensors) do
    x:mul_(factor)
  end
end

return formulas
