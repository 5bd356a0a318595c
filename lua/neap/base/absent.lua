-- Tensors that have a shape and no memory, as sharded weights do. Whenever an op needs the values
-- of one, or of a view of it, the core asks its source. See src/ops/absent.h.
local check = require "neap.base.check"
local core = require "neap.core"
local dtypes = require "neap.base.dtype"

local absent = {
  ---The parameters of which this rank has a share, or a share of the gradient.
  ---@type table<Tensor, neap.Shard>
  shares = setmetatable({}, { __mode = "k" }),
  on_made = nil, ---@type fun(parameter: Tensor)? set while parameters are sharded as they are made
}

---It must not hold the tensor that it stands behind, or neither could be collected.
---@class neap.Source
---@field shape integer[]
---@field dtype string
---@field device string
---@field read fun(self: neap.Source, dtype: string, phase: string?): Tensor, boolean? all the values, contiguous, and whether they have changed since the last read
---@field store (fun(self: neap.Source, whole: Tensor))?

---A view that shows real numbers as complex ones, or the reverse, needs the same bytes, and no cast.
---@param source neap.Source
---@param seen string the dtype of a view
---@return string dtype to read
local function stored_as(source, seen)
  if dtypes.is_complex(seen) == dtypes.is_complex(source.dtype) then return seen end
  if dtypes.real(seen) ~= dtypes.real(source.dtype) then
    check.fail("autocast", "it cannot cast a view of a sharded complex tensor; clone that first")
  end
  return source.dtype
end

---@param source neap.Source
---@return function
function absent.keeper(source)
  return function(need, given, phase)
    if not need then return source end
    if need == "read" then return source:read(stored_as(source, given), phase) end
    if not source.store then check.fail("tensor", "this tensor cannot be written; clone it") end
    if need == "store" then return source:store(given) end
    if need == "edit" then return core.ops.clone((source:read(source.dtype))) end
    return core.ops.empty(source.dtype, source.device, unpack(source.shape))
  end
end

---@param source neap.Source
---@return Tensor
function absent.new(source)
  local stride, count = {}, 1
  for d = #source.shape, 1, -1 do
    stride[d], count = count, count * source.shape[d]
  end
  local layout = { dtype = source.dtype, shape = source.shape, stride = stride }
  return core.absent(absent.keeper(source), source.device, layout)
end

---@param x Tensor
---@return any source nil unless `x` is absent
function absent.source(x)
  local keeper = core.keeper(x)
  return keeper and keeper()
end

---@param x Tensor
---@return Tensor x or a copy that has memory
function absent.present(x) return core.keeper(x) and core.ops.clone(x) or x end

---`make()`, which is worked out from `x`. If that is absent, so is this, and each read calls `make`.
---@param x any
---@param dtype string of the result, which has the shape of `x`
---@param make fun(): Tensor
---@return Tensor
function absent.derive(x, dtype, make)
  if not (check.is_tensor(x) and core.keeper(x)) then return make() end
  local function read(_, wanted) return absent.present(make():to(wanted):contiguous()) end
  return absent.new { shape = x.shape, dtype = dtype, device = x.device, read = read }
end

---The leaf that holds as much of a parameter's gradient as this rank has.
---@param weight Tensor
---@return Tensor
function absent.holder(weight) return absent.shares[weight] and absent.shares[weight].part or weight end

---@param weight Tensor
---@return neap.Shard? if the weight itself is sharded, and not only its gradient
function absent.sharded(weight) return core.keeper(weight) and absent.shares[weight] or nil end

---@param weight Tensor
---@param x Tensor of its shape
---@return Tensor? part of `x` that this rank has, if the weight is sharded
function absent.part(weight, x)
  local share = absent.sharded(weight)
  return share and share:part_of(x)
end

---@param weight Tensor
---@param part Tensor like this rank's of it
---@param role string that it has for the weight
---@return Tensor? whole of the ranks' parts, which is absent, if the weight is sharded
function absent.whole(weight, part, role)
  local share = absent.sharded(weight)
  return share and share:around(part, role)
end

---@param weight Tensor
---@param part Tensor like this rank's of it
---@return Tensor? whole the same, gathered now
function absent.join(weight, part)
  local share = absent.sharded(weight)
  return share and share:gather(part.dtype, part)
end

---@param weight Tensor of which this rank has a share
---@return boolean whether a sum over all ranks should take that one, and not a replica's
function absent.counts(weight)
  local replicas = absent.shares[weight].layout.replicas
  return not replicas or replicas.rank == 1
end

---@param weight Tensor of which this rank has a share
---@param x Tensor which this changes
---@return Tensor sum of `x` over the ranks
function absent.total(weight, x) return absent.shares[weight].total(x) end

---@param parameters Tensor[]
---@return boolean
function absent.any(parameters)
  for _, parameter in ipairs(parameters) do
    if core.keeper(parameter) then return true end
  end
  return false
end

---@param tensors Tensor[]
---@return boolean whether one is the weight of a layer that is split across ranks
function absent.any_split(tensors)
  for _, x in ipairs(tensors) do
    if absent.shares[x] and absent.shares[x].layout.cut then return true end
  end
  return false
end

---Says that a parameter has been given its first values.
---@param parameter Tensor
function absent.note_made(parameter)
  if absent.on_made then absent.on_made(parameter) end
end

return absent
