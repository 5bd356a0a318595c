-- Clipping and accumulating gradients.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.define"
local hooks = require "neap.distributed.hooks"
local rule = require "neap.rule"

local ops = core.ops

local M = {}

rule.constant "sum_squares clip"

local MOST_TENSORS = 128 -- of one launch

---The gradients in batches, each on one device.
---@param parameters Tensor[]
---@return Tensor[][]
local function gradient_batches(parameters)
  local batches, batch, device, seen = {}, {}, nil, {}
  for _, parameter in ipairs(parameters) do
    local grad = not seen[parameter] and parameter.grad
    seen[parameter] = true
    if grad then
      if not core.is_contiguous(grad) then
        grad = grad:clone()
        parameter.grad = grad
      end
      if grad.device ~= device or #batch == MOST_TENSORS then
        batch, device = {}, grad.device
        batches[#batches + 1] = batch
      end
      batch[#batch + 1] = grad
    end
  end
  return batches
end

---Scales the gradients down so that their joint norm is at most `limit`. Returns the norm that
---they had.
---@type fun(parameters: Tensor[], limit: number): Tensor
M.clip_grad_norm = define(
  "clip_grad_norm",
  "parameters:tensors limit:amount",
  {},
  function(parameters, limit)
    local batches, total, dtype = gradient_batches(parameters), nil, "float32"
    for _, batch in ipairs(batches) do
      local squares = ops.sum_squares(batch)
      total = total and total + squares:to(total.device) or squares
      if batch[1].dtype == "float64" then dtype = "float64" end
    end
    if not total then return ops.full(0, dtype, parameters[1] and parameters[1].device) end
    local norm = total:sqrt()
    for _, batch in ipairs(batches) do
      ops.clip(norm:to(batch[1].device), batch, limit)
    end
    return norm:to(dtype)
  end
)

local read_accumulate = check.signature("accumulate", "count:size loss_of:callable", {})

---Adds up the gradients of the mean of `loss_of(1)` to `loss_of(count)`, one at a time, so that a
---large batch needs only the memory of a small one. Returns that mean.
---@param ... integer|fun(i: integer): Tensor
---@return Tensor
function M.accumulate(...)
  local count, loss_of = read_accumulate(...)
  local mean = 0
  for i = 1, count do
    local share = check.argument("accumulate", "the loss", "tensor", (loss_of(i))) / count
    if hooks.backward then
      hooks.backward(share, nil, false, i < count)
    else
      share:backward()
    end
    mean = share:detach() + mean
  end
  return mean --[[@as Tensor]]
end

return M
