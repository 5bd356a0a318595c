-- Products that come down to one matrix product.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local need = common.need

---@class neap.products
local M = {}

---@param x Tensor
---@param given integer[] the dimensions to sum over
---@return Tensor matrix with those as its columns
---@return integer[] kept the sizes of the others
---@return integer[] summed their own sizes
local function as_matrix(x, given)
  need(#given <= x.ndim, "cannot sum over %d dimensions of %s", #given, x)
  local dims, is_summed = common.dimensions(x, given)
  local order, kept, summed = {}, {}, {}
  for d, size in ipairs(x.shape) do
    if not is_summed[d] then
      order[#order + 1], kept[#kept + 1] = d, size
    end
  end
  for i, dim in ipairs(dims) do
    order[#order + 1], summed[i] = dim, x:size(dim)
  end
  return x:permute(order):reshape(common.product(kept), common.product(summed)), kept, summed
end

---@param a Tensor
---@param b Tensor
---@param a_dims integer[]
---@param b_dims integer[]
---@return Tensor
local function contracted(a, b, a_dims, b_dims)
  local left, rows, depth = as_matrix(a, a_dims)
  local right, columns, other = as_matrix(b, b_dims)
  need(common.same_shape(depth, other), "the summed dimensions have sizes %s and %s", depth, other)
  return left:matmul_bt(right):view(common.join(rows, columns))
end

---Sums products over the last `dims` (2) dimensions of `a` and the first of `b`, or over two lists of them.
---@type fun(a: Tensor, b: Tensor, dims: integer|integer[][]?): Tensor
M.tensordot = define("tensordot", "a b dims:data?", {}, function(a, b, dims)
  if type(dims) == "table" then
    need(#dims == 2, "dims must be a number, or two lists of dimensions")
    local function list(i)
      return check.argument("tensordot", "each list of dimensions", "shape", dims[i])
    end
    return contracted(a, b, list(1), list(2))
  end
  local count, last, first = check.argument("tensordot", "dims", "count", dims or 2), {}, {}
  need(
    count <= math.min(a.ndim, b.ndim),
    "cannot sum over %.14g dimensions of %s and %s",
    count,
    a,
    b
  )
  for i = 1, count do
    last[i], first[i] = a.ndim - count + i, i
  end
  return contracted(a, b, last, first)
end)

---Sums products over the last dimension of each.
---@type fun(a: Tensor, b: Tensor): Tensor
M.inner = define(
  "inner",
  "a b",
  {},
  function(a, b) return (a.ndim == 0 or b.ndim == 0) and a * b or contracted(a, b, { -1 }, { -1 }) end
)

---aᵀ·weight[o]·b + bias[o] for each output o, over the last dimensions.
---@type fun(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor?): Tensor
M.bilinear = define("bilinear", "a b weight bias?", {}, function(a, b, weight, bias)
  local front = a.shape
  local fits = table.remove(front) == weight.shape[2] and weight.ndim == 3
  fits = fits and common.same_shape(b.shape, common.join(front, { weight:size(3) }))
  need(fits, "got %s, %s and %s; they must be [..., I], [..., J] and [O, I, J]", a, b, weight)
  need(
    not bias or common.same_shape(bias.shape, { #weight }),
    "bias has shape %s; it must be [%d]",
    bias,
    #weight
  )
  local halfway = contracted(a, weight, { -1 }, { 2 })
  local y = (common.wide(halfway) * b:unsqueeze(-2)):sum(-1)
  return (bias and y + bias or y):to(halfway.dtype)
end)

---@param value number|Complex
---@return boolean
local function is_whole(value) return type(value) == "number" and value % 1 == 0 end

---Defines beta · x + alpha · product(a, b). With a beta of 0, NaN in `x` has no effect.
---@param name string
---@param a_ndim integer
---@param b_ndim integer
---@param product fun(a: Tensor, b: Tensor): Tensor
---@return fun(x: Tensor, a: Tensor, b: Tensor, options: { beta: number?, alpha: number? }?): Tensor
local function adding(name, a_ndim, b_ndim, product)
  local spec = { beta = { "scalar", 1 }, alpha = { "scalar", 1 } }
  return define(name, "x a b", spec, function(x, a, b, options)
    local fits = a.ndim == a_ndim and b.ndim == b_ndim and (a_ndim < 3 or #a == #b)
    need(
      fits,
      "got shapes %s and %s; they need %d and %d dimensions, and any batch the same",
      a,
      b,
      a_ndim,
      b_ndim
    )
    local y, beta, alpha = product(a, b), options.beta, options.alpha
    need(
      not dtype.is_integer(y.dtype) or is_whole(beta) and is_whole(alpha),
      "%s needs a whole alpha and beta",
      y.dtype
    )
    need(y.dtype ~= "bool", "not defined for bool")
    x = common.wide(x):expand(y.shape)
    if beta == 0 then x = x:masked_fill(common.full(true, x, {}, "bool"), 0) end
    local sum = (beta == 1 and x or x * beta) + (alpha == 1 and y or common.wide(y) * alpha)
    return dtype.is_half[y.dtype] and sum:to(y.dtype) or sum
  end)
end

---@param a Tensor
---@param b Tensor
---@return Tensor
local function matmul(a, b) return a:matmul(b) end

M.addmm, M.addmv = adding("addmm", 2, 2, matmul), adding("addmv", 2, 1, matmul)
M.baddbmm = adding("baddbmm", 3, 3, matmul)
M.addr = adding("addr", 1, 1, function(a, b) return a:outer(b) end)
M.addbmm = adding("addbmm", 3, 3, function(a, b) return contracted(a, b, { 1, 3 }, { 1, 2 }) end)

return M
