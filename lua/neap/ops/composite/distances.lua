-- Distances between vectors, and scaling them to a length.
local autograd = require "neap.ops.autograd"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local floats = require "neap.ops.floats"
local grids = require "neap.ops.composite.grids"
local shapes = require "neap.ops.shape"

local ops, need, widened = core.ops, common.need, floats.widened
local where = ops.where

---@class neap.distances
local M = {}

local PIECE = 2 ^ 20 -- the differences that may always be held at once

---@param a Tensor [..., P, D]
---@param b Tensor [..., R, D]
---@param p number
---@return Tensor [..., P, R]
local function by_differences(a, b, p)
  local mark = core.mark()
  local gaps = a:unsqueeze(-2) - b:unsqueeze(-3)
  return core.keep(mark, gaps:size(-1) == 0 and gaps:sum(-1) or gaps:norm(-1, { p = p }))
end

---|a|² + |b|² - 2 a·b cancels, so it is found in float64, and what is left of rounding becomes 0.
---@param a Tensor
---@param b Tensor
---@return Tensor
local function by_products(a, b)
  a, b = a:to "float64", b:to "float64"
  local sizes = a:square():sum(-1):unsqueeze(-1) + b:square():sum(-1):unsqueeze(-2)
  local squares = sizes + (a * -2):matmul_bt(b)
  local is_zero = squares:le(sizes:detach() * 2 ^ -49):logical_and(sizes:isfinite())
  return where(is_zero, 0, where(is_zero, 1, squares):sqrt())
end

---In memory of the order of the result's: rows go in pieces, which backward computes again.
---@param a Tensor
---@param b Tensor
---@param p number
---@return Tensor
local function distances(a, b, p)
  local batch =
    common.broadcast { { unpack(a.shape, 1, a.ndim - 2) }, { unpack(b.shape, 1, b.ndim - 2) } }
  local rows, row = a:size(-2), common.product(batch) * b:size(-2)
  if rows * row * a:size(-1) <= PIECE then return by_differences(a, b, p) end
  if p == 2 and a.dtype == "float32" then return by_products(a, b) end
  local each, pieces = math.ceil(math.max(PIECE / row, rows) / a:size(-1)), {}
  for i, piece in ipairs { a:split(math.max(each, math.ceil(rows / 4096)), -2) } do
    pieces[i] = autograd.recompute(by_differences, piece, b, p)
  end
  return shapes.cat(pieces, -2)
end

---The distance from each row of `a` to each row of `b`.
---@type fun(a: Tensor, b: Tensor, options: { p: number? }?): Tensor
M.cdist = widened("cdist", "a b", { p = { "amount", 2 } }, function(a, b, options)
  local fits = a.ndim >= 2 and b.ndim >= 2 and a:size(-1) == b:size(-1)
  need(fits, "got shapes %s and %s; they must be [..., P, D] and [..., R, D]", a, b)
  return distances(a, b, options.p)
end)

---The distance from each row to each later one.
---@type fun(x: Tensor, options: { p: number? }?): Tensor
M.pdist = widened("pdist", "x", { p = { "amount", 2 } }, function(x, options)
  need(x.ndim == 2, "x has shape %s; it must be [N, D]", x)
  local ends = grids.triu_indices(#x, #x, { offset = 1, device = x.device })
  return distances(x, x, options.p):flatten()[(ends[1] - 1) * #x + ends[2]]
end)

---The norm of a - b + eps over the last dimension.
---@type fun(a: Tensor, b: Tensor, options: { p: number?, eps: number?, keepdim: boolean? }?): Tensor
M.pairwise_distance = widened(
  "pairwise_distance",
  "a b",
  { p = 2, eps = 1e-6, keepdim = false },
  function(a, b, options)
    return (a - b + options.eps):norm(-1, { p = options.p, keepdim = options.keepdim })
  end
)

---@param x Tensor
---@param dim integer
---@param p number
---@param eps number
---@return Tensor
local function normalized(x, dim, p, eps)
  return x / x:norm(dim, { p = p, keepdim = true }):clamp(eps)
end

---Divides by the norm along a dimension (2), or by `eps` if that is more.
---@type fun(x: Tensor, dim: integer|table?, options: { p: number?, eps: number? }?): Tensor
M.normalize = define("normalize", "x dim:whole?", { p = 2, eps = 1e-12 }, function(x, dim, options)
  common.need_float("x", x)
  return normalized(common.wide(x), dim or 2, options.p, options.eps):to(x.dtype)
end)

---The cosine of the angle between the vectors along a dimension (2).
---@type fun(a: Tensor, b: Tensor, dim: integer|table?, options: { eps: number? }?): Tensor
M.cosine_similarity = define(
  "cosine_similarity",
  "a b dim:whole?",
  { eps = { "amount", 1e-8 } },
  function(a, b, dim, options)
    common.need_float("a", a)
    common.need_float("b", b)
    local shape = common.broadcast { a.shape, b.shape }
    local function unit(x) return normalized(common.wide(x):expand(shape), dim or 2, 2, options.eps) end
    return (unit(a) * unit(b)):sum(dim or 2):to(floats.promoted { a, b })
  end
)

---Shrinks each slice of a dimension whose p-norm is above `limit` to that norm.
---@type fun(x: Tensor, p: number, dim: integer, limit: number): Tensor
M.renorm = widened("renorm", "x p:amount dim:whole limit:amount", {}, function(x, p, dim, limit)
  need(x.ndim >= 2 and p > 0, "needs at least 2 dimensions and a p above 0, not %s and %.14g", x, p)
  dim = common.dimension(x, dim)
  local norms = x:movedim(dim, 1):flatten(2):norm(2, { p = p })
  local is_long = norms:gt(limit)
  local factors = where(is_long, limit / (where(is_long, norms, 1) + 1e-7), 1)
  return x * common.along(factors, dim, x.ndim)
end)

return M
