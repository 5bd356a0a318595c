-- What operators of several subjects share.
local check = require "neap.base.check"
local composite = require "neap.ops.composite.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local common = { op = require("neap.onnx.operators.row").op }

---@param format string
---@param ... any
---@return any ... never
function common.fail(format, ...) return check.fail("onnx", format, ...) end

---neap's dimension for an axis.
---@param axis integer
---@param ndim integer
---@return integer
function common.dim(axis, ndim)
  if axis < -ndim or axis >= ndim or axis % 1 ~= 0 then
    common.fail("there is no axis %.14g among %d", axis, ndim)
  end
  return axis % ndim + 1
end

---@param axes integer[]? nil for all
---@param ndim integer
---@return integer[]
function common.dims(axes, ndim)
  local dims = {}
  for i = 1, axes and #axes or ndim do
    dims[i] = common.dim(axes and axes[i] or i - 1, ndim)
  end
  return dims
end

common.product, common.join = composite.product, composite.join

---Options for making a tensor beside `x`.
---@param x Tensor
---@param kind string? a dtype, if not that of `x`
---@return MakeOptions
function common.beside(x, kind) return { dtype = kind or x.dtype, device = x.device } end

---0 to count - 1.
---@param count integer
---@param x Tensor whose device it is on
---@param kind string? a dtype, if not int64
---@return Tensor
function common.iota(count, x, kind)
  return neap.arange(0, count - 1, common.beside(x, kind or "int64"))
end

---`x` in the dtype for several steps of arithmetic.
---@param x Tensor
---@return Tensor
function common.widened(x) return x:to(dtype.compute(x.dtype)) end

---A vector shaped to broadcast along one dimension.
---@param vector Tensor
---@param dim integer
---@param ndim integer
---@return Tensor
function common.along(vector, dim, ndim)
  local shape = {}
  for d = 1, ndim do
    shape[d] = d == dim and vector:numel() or 1
  end
  return vector:reshape(shape)
end

---neap's ids for ONNX's, which count from 0, or from the end. One out of range stays so.
---@param ids Tensor
---@param size integer
---@return Tensor
function common.ids(ids, size)
  ids = ids:to "int64"
  return neap.where(ids:lt(0), ids + (size + 1), ids + 1)
end

---`count` slices, `step` apart.
---@param x Tensor
---@param dim integer
---@param start integer from 0
---@param count integer
---@param step integer above 0
---@return Tensor
function common.strided(x, dim, start, count, step)
  if count == 0 then return x:narrow(dim, 1, 0) end
  local key = {}
  for d = 1, dim do
    key[d] = d < dim and {}
      or { start + 1, start + 1 + (count - 1) * step, count > 1 and step or 1 }
  end
  return x[key]
end

---`x` with the lowest or the highest value of its dtype everywhere.
---@param x Tensor
---@param shape integer[]
---@param sign 1|-1
---@return Tensor
function common.extreme(x, shape, sign)
  local options, bits = common.beside(x), 8 * dtype.size[x.dtype]
  if x.dtype == "bool" then return neap.full(shape, sign > 0, options) end
  if dtype.is_float(x.dtype) then return neap.full(shape, sign * math.huge, options) end
  local lowest = neap.full(shape, x.dtype == "uint8" and 0 or -2 ^ (bits - 1), options)
  return sign < 0 and lowest or lowest - 1 -- which wraps
end

return common
