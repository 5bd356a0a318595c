-- Counts, means and covariances.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"

local need, where = common.need, core.ops.where

---@class neap.moments
local M = {}

---@param x Tensor
---@return Tensor
local function without_nan(x) return x:masked_fill(x:isnan(), 0) end

---@type Reduction
M.nansum = define(
  "nansum",
  "x dims:wholes?",
  { keepdim = false, dtype = { "string" } },
  function(x, dims, options) return without_nan(x):sum(dims, options) end
)

---@type Reduction
M.nanmean = define("nanmean", "x dims:wholes?", { keepdim = false }, function(x, dims, options)
  common.need_float("x", x)
  return (without_nan(common.wide(x)):sum(dims, options) / x:eq(x):sum(dims, options)):to(x.dtype)
end)

---@type Reduction
M.count_nonzero = define(
  "count_nonzero",
  "x dims:wholes?",
  { keepdim = false },
  function(x, dims, options) return x:ne(0):sum(dims, options) end
)

---@type fun(x: Tensor, dims: Dims|KeepOptions?, options: KeepOptions?): Tensor, Tensor
M.aminmax = define(
  "aminmax",
  "x dims:wholes?",
  { keepdim = false },
  function(x, dims, options) return x:min(dims, options), x:max(dims, options) end
)

---@param spread "var"|"std"
---@return fun(x: Tensor, dims: Dims|table?, options: { keepdim: boolean?, correction: number? }?): Tensor, Tensor
local function with_mean(spread)
  return define(
    spread .. "_mean",
    "x dims:wholes?",
    { keepdim = false, correction = 1 },
    function(x, dims, options)
      return x[spread](x, dims, options), x:mean(dims, { keepdim = options.keepdim })
    end
  )
end

M.var_mean, M.std_mean = with_mean "var", with_mean "std"

---@class CovarianceOptions
---@field correction number?
---@field fweights Ids? how often each observation was made
---@field aweights Tensor|number[]? how much each counts

---@param what string
---@param weights Tensor
---@param rows Tensor
---@return Tensor weights in float64, with NaN for a negative one
local function observed(what, weights, rows)
  local format = "%s has shape %s; it needs one weight for each of %d observations"
  need(weights.ndim == 1 and #weights == rows:size(2), format, what, weights, rows:size(2))
  return where(weights:lt(0), common.NAN, weights:to "float64")
end

---In float64, where no product of float32 values overflows or cancels.
---@param x Tensor
---@param options CovarianceOptions
---@return Tensor [V, V]
local function covariance(x, options)
  need(x.ndim <= 2, "x has shape %s; it must be [variables, observations], or a vector", x)
  common.need_float("x", common.fractional(x))
  local rows, times, shares = x:atleast_2d():to "float64", options.fweights, options.aweights
  times = times and observed("fweights", common.ids("fweights", times, x), rows)
  shares = shares and observed("aweights", common.tensor(shares, x, "float64"), rows)
  local weights = times and shares and times * shares or times or shares
  if not weights then
    local centred = rows - rows:mean(2, common.KEEP)
    return centred:matmul_bt(centred) / math.max(rows:size(2) - options.correction, 0)
  end
  local total = weights:sum()
  local centred = rows - (rows * weights):sum(2, common.KEEP) / total
  local freedom = total - options.correction * (shares and (weights * shares):sum() / total or 1)
  return centred:matmul_bt(centred * weights) / freedom:clamp(0)
end

---The covariances between the rows.
---@type fun(x: Tensor, options: CovarianceOptions?): Tensor
M.cov = define(
  "cov",
  "x",
  { correction = 1, fweights = { "ids" }, aweights = { "values" } },
  function(x, options) return covariance(x, options):squeeze():to(common.fractional(x).dtype) end
)

---Pearson's correlations between the rows.
---@type fun(x: Tensor): Tensor
M.corrcoef = define("corrcoef", "x", {}, function(x)
  local products = covariance(x, { correction = 1 })
  local spreads = products:gather(2, common.positions(#products, x):unsqueeze(2)):sqrt()
  local ratios = products / spreads / spreads:t()
  -- Only rounding takes a ratio past 1, so the bound must not stop its gradient.
  return core.ops
    .straight_through(ratios:detach():clamp(-1, 1), ratios)
    :squeeze()
    :to(common.fractional(x).dtype)
end)

return M
