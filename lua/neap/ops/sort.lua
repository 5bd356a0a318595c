-- Sorting and searching. Equal elements keep their order, and NaN is above every number.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.define"
local rule = require "neap.rule"

local ops = core.ops

---@class neap.sort
local M = {}

rule.constant "argsort searchsorted"

---The positions of the first `count` elements in order, or of all.
---@param x Tensor
---@param dim integer
---@param descending boolean
---@param count integer?
---@return Tensor
local function ranking(x, dim, descending, count)
  if x.ndim > 0 then return ops.argsort(x, dim, descending, count or x:size(dim)) end
  local ids = ranking(ops.view(x, 1), dim, descending, count)
  return count == 0 and ids or ops.view(ids)
end

---@param x Tensor
---@param dim integer
---@param descending boolean
---@param count integer?
---@return Tensor values
---@return Tensor ids
local function in_order(x, dim, descending, count)
  local ids = ranking(x, dim, descending, count)
  if x.ndim > 0 then return ops.gather(ids, x, dim), ids end
  return ops.view(ops.gather(ids:flatten(), x:flatten(), 1), ids.shape), ids
end

---The elements in order along a dimension (-1), and the positions that they came from.
---@type fun(x: Tensor, dim: integer|table?, options: { descending: boolean? }?): Tensor, Tensor
M.sort = define(
  "sort",
  "x dim:whole?",
  { descending = false },
  function(x, dim, options) return in_order(x, dim or -1, options.descending) end
)

---@type fun(x: Tensor, dim: integer|table?, options: { descending: boolean? }?): Tensor
M.argsort = define(
  "argsort",
  "x dim:whole?",
  { descending = false },
  function(x, dim, options) return ranking(x, dim or -1, options.descending) end
)

---The `k` largest or smallest along a dimension (-1), best first, and their positions.
---@type fun(x: Tensor, k: integer, dim: integer|table?, options: { largest: boolean? }?): Tensor, Tensor
M.topk = define(
  "topk",
  "x k:count dim:whole?",
  { largest = true },
  function(x, k, dim, options) return in_order(x, dim or -1, options.largest, k) end
)

---The position at which each value would go into the last dimension of `sorted`: before the
---elements that equal it, or with `right`, after them.
---@type fun(sorted: Tensor, values: Tensor|number, options: { right: boolean? }?): Tensor
M.searchsorted = define(
  "searchsorted",
  "sorted values:value",
  { right = false },
  function(sorted, values, options)
    if not check.is_tensor(values) then
      local exact = sorted.dtype:find "float" and sorted.dtype or "float64"
      values = ops.full(values, exact, sorted.device)
    end
    return ops.searchsorted(sorted, values, options.right)
  end
)

return M
