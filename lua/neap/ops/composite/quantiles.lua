-- Statistics that are read from sorted lines, in which NaN comes last.
local check = require "neap.base.check"
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops, need, KEEP = core.ops, common.need, common.KEEP
local where = ops.where

---@class neap.quantiles
local M = {}

---@alias Choice fun(x: Tensor, dim: integer|KeepOptions?, options: KeepOptions?): Tensor, Tensor

---One element of each line, and its position.
---@param x Tensor
---@param given integer the dimension
---@param keepdim boolean
---@param choose fun(lines: Tensor, dim: integer): Tensor gives the positions
---@return Tensor values
---@return Tensor ids
local function chosen(x, given, keepdim, choose)
  local lines, dim = common.as_lines(x), common.dimension(x, given)
  need(lines:size(dim) > 0, "dimension %d of %s is empty", dim, x)
  local ids = choose(lines:detach(), dim)
  local values = lines:gather(dim, ids)
  if keepdim and x.ndim > 0 then return values, ids end
  return values:squeeze(dim), ids:squeeze(dim)
end

---@param name string
---@param skips_nan boolean
---@return Choice
local function median(name, skips_nan)
  local function middle(lines, dim)
    local numbers = lines:eq(lines):sum(dim, KEEP)
    local rank = (numbers + 1):floor_divide(2):clamp(1)
    if not skips_nan then rank = where(numbers:lt(lines:size(dim)), numbers + 1, rank) end
    return lines:argsort(dim):gather(dim, rank)
  end
  return define(name, "x dim:whole?", { keepdim = false }, function(x, dim, options)
    if dim then return chosen(x, dim, options.keepdim, middle) end
    need(not options.keepdim, "keepdim needs a dimension")
    local is_float = dtype.is_float(x.dtype)
    if x:numel() == 0 and is_float then return x:mean() end
    local value = chosen(x:detach():flatten(), 1, false, middle)
    if not is_float then return value end
    local ties = x:eq(value):logical_or(x:isnan():logical_and(value:isnan()))
    return ops.straight_through(
      value,
      (where(ties, common.wide(x), 0):sum() / ties:sum()):to(x.dtype)
    )
  end)
end

---The lower of the middle elements. Along a dimension, also its position.
M.median, M.nanmedian = median("median", false), median("nanmedian", true)

---The `k`th smallest along a dimension (-1), and its position.
---@type fun(x: Tensor, k: integer, dim: integer|KeepOptions?, options: KeepOptions?): Tensor, Tensor
M.kthvalue = define(
  "kthvalue",
  "x k:size dim:whole?",
  { keepdim = false },
  function(x, k, given, options)
    return chosen(
      x,
      given or -1,
      options.keepdim,
      function(lines, dim) return ops.argsort(lines, dim, false, k):narrow(dim, k, 1):clone() end
    )
  end
)

---@param lines Tensor
---@param dim integer
---@return Tensor
local function commonest(lines, dim)
  local sorted, order = lines:transpose(dim, -1):sort()
  local earlier = common.positions(sorted:size(-1), lines) - sorted:searchsorted(sorted)
  local last = where(sorted:isnan(), 0, earlier):argmax(-1, KEEP)
  return order:gather(-1, last):transpose(dim, -1)
end

---The least of the commonest values along a dimension (-1), and its last position.
---@type Choice
M.mode = define(
  "mode",
  "x dim:whole?",
  { keepdim = false },
  function(x, dim, options) return chosen(x, dim or -1, options.keepdim, commonest) end
)

---@param given Tensor|number|number[]
---@param x Tensor
---@return Tensor
local function read_shares(given, x)
  if not check.is_tensor(given) then
    for _, share in ipairs(type(given) == "table" and given or { given }) do
      check.argument("quantile", "each q", "share", share)
    end
  end
  local q = common.tensor(given, x, "float64")
  need(q.ndim <= 1, "q has shape %s; it must be a number or a vector", q)
  common.need_float("q", q)
  return common.wide(q)
end

local ROUNDINGS = { lower = ops.floor, higher = ops.ceil, nearest = ops.round }

---@param sorted Tensor [..., N]
---@param ranks Tensor [..., Q], from 0
---@param interpolation string
---@return Tensor [..., Q]
local function at_ranks(sorted, ranks, interpolation)
  local function at(rounding) return sorted:gather(-1, rounding(ranks:detach()):to "int64" + 1) end
  if ROUNDINGS[interpolation] then return at(ROUNDINGS[interpolation]) end
  local low, high = common.wide(at(ops.floor)), common.wide(at(ops.ceil))
  local share = interpolation == "midpoint" and 0.5
    or (ranks - ranks:detach():floor()):to(low.dtype)
  return where(low:isinf():logical_and(low:eq(high)), low, low:lerp(high, share))
end

---@param name string
---@param skips_nan boolean
---@return fun(x: Tensor, q: Tensor|number|number[], dim: integer|table?, options: { keepdim: boolean?, interpolation: string? }?): Tensor
local function quantile(name, skips_nan)
  local spec = { keepdim = false, interpolation = "linear" }
  return define(name, "x q:several dim:whole?", spec, function(x, given, dim, options)
    common.need_float("x", x)
    common.need_choice(
      "interpolation",
      options.interpolation,
      "linear, lower, higher, midpoint, nearest"
    )
    local q, shape = read_shares(given, x), {}
    dim = dim and common.dimension(x, dim)
    for d, size in ipairs(x.shape) do
      shape[#shape + 1] = dim and d ~= dim and size or options.keepdim and 1 or nil
    end
    local lines = dim and x.ndim > 0 and x:movedim(dim, -1) or x:flatten()
    local length = lines:size(-1)
    need(length > 0, "x has shape %s, and so no quantiles", x)
    if length > 2 ^ 24 then q = q:to "float64" end -- float32 would miss ranks
    local numbers = lines:eq(lines):sum(-1, KEEP)
    local is_known = q:ge(0):logical_and(q:le(1)):logical_and(numbers:ge(skips_nan and 1 or length))
    local ranks = where(is_known, q * (numbers - 1):to(q.dtype), 0)
    local values =
      where(is_known, at_ranks((lines:sort()), ranks, options.interpolation), common.NAN)
    return values:to(x.dtype):movedim(-1, 1):reshape(common.join(q.shape, shape))
  end)
end

---The values below which the shares `q` of the elements lie. Several make a new first dimension.
M.quantile, M.nanquantile = quantile("quantile", false), quantile("nanquantile", true)

return M
