-- What the selecting ops and the brackets share.
local core = require "neap.core"

local ops = core.ops

local places = {}

---One value, broadcast to a shape.
---@param value number|boolean
---@param like Tensor gives the dtype and device
---@param shape integer[]
---@return Tensor
function places.filled(value, like, shape)
  return ops.expand(ops.full(value, like.dtype, like.device), shape)
end

---The positions at which the flattened mask is true. Their number is read on the host.
---@param mask Tensor
---@return Tensor
function places.where_true(mask)
  local counts = ops.cumsum(mask:flatten(), 1, false)
  return ops.true_places(counts, #counts > 0 and counts:item(-1) or 0)
end

---Scatters into `x`. Only the chosen elements are touched, unless `x` has gaps or gradients flow.
---@param op "scatter"|"scatter_add"
---@param ids Tensor
---@param source Tensor
---@param x Tensor
---@param dim integer
function places.write(op, ids, source, x, dim)
  local flows = core.modes() and (x.requires_grad or source.requires_grad)
  if flows or not core.is_contiguous(x) then
    core.in_place.copy(x, ops[op](ids, source, x, dim))
  else
    ops[op .. "_"](ids, source, x, dim)
  end
end

return places
