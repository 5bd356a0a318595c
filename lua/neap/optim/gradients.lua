-- Clipping and accumulating gradients.
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"
local tape = require "neap.ops.tape"

local ops = core.ops

local M = {}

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
      batch[#batch + 1] = grad:is_complex() and grad:view_as_real() or grad
    end
  end
  return batches
end

---@param batches Tensor[][]
---@return Tensor norm in the widest float of its device
local function joint_norm(batches)
  local device, total, norms = batches[1][1].device, nil, {}
  for _, batch in ipairs(batches) do
    local narrow = {} -- float64 holds their squares, but not its own
    for _, grad in ipairs(batch) do
      if grad.dtype == "float64" then
        norms[#norms + 1] = grad:norm():to(device)
      else
        narrow[#narrow + 1] = grad
      end
    end
    local squares = narrow[1] and ops.sum_squares(narrow):to(device):to(dtype.widest(device))
    total = total and squares and total + squares or total or squares
  end
  if #norms == 0 then return assert(total):sqrt() end
  norms[#norms + 1] = total and total:sqrt()
  return neap.stack(norms):norm()
end

---@param parameters Tensor[]
---@return Tensor[] holders of all the gradients that this rank has
---@return Tensor? norm of them over all ranks, if any is sharded
local function holders_of(parameters)
  local holders, whole, counted, sharded = {}, {}, {}, nil
  for i, parameter in ipairs(parameters) do
    holders[i] = absent.holder(parameter)
    local is_whole = rawequal(holders[i], parameter)
    if is_whole or absent.counts(parameter) then
      table.insert(is_whole and whole or counted, holders[i])
    end
    sharded = sharded or not is_whole and parameter
  end
  if not sharded then return holders end
  local function squares_of(list)
    local batches = gradient_batches(list)
    if not batches[1] then return ops.full(0, dtype.widest(sharded.device), sharded.device) end
    return joint_norm(batches):to(sharded.device):square()
  end
  return holders, (absent.total(sharded, squares_of(counted)) + squares_of(whole)):sqrt()
end

---Scales the gradients down so that their joint norm is at most `limit`. Returns the norm that
---they had.
---@type fun(parameters: Tensor[], limit: number): Tensor
M.clip_grad_norm = define(
  "clip_grad_norm",
  "parameters:tensors limit:amount",
  {},
  function(parameters, limit)
    local holders, norm = holders_of(parameters)
    local batches, kind = gradient_batches(holders), "float32"
    if #batches == 0 then return ops.full(0, "float32", parameters[1] and parameters[1].device) end
    norm = norm or joint_norm(batches)
    for _, batch in ipairs(batches) do
      for _, grad in ipairs(batch) do
        kind = grad.dtype == "float64" and "float64" or kind
      end
      ops.clip(norm:to(batch[1].device):to "float64", batch, limit)
    end
    return norm:to(kind)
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
    tape.backward(share, nil, false, i < count)
    mean = share:detach() + mean
  end
  return mean --[[@as Tensor]]
end

return M
