-- Distinct elements, and membership. NaN equals nothing, so each one is distinct.
local common = require "neap.ops.composite.common"
local define = require "neap.base.define"
local places = require "neap.ops.places"

---@class neap.sets
local M = {}

---A vector that sorts as the rows do, by their first difference. Each round makes one key of the
---ranks in two neighbouring columns.
---@param rows Tensor [N, M]
---@return Tensor [N]
local function row_keys(rows)
  local count, keys = #rows, rows:t()
  if #keys == 0 then return common.full(0, rows, { count }) end
  while #keys > 1 do
    local ranks = keys:sort():searchsorted(keys):pad(1, 0, #keys % 2):unflatten(1, -1, 2)
    keys = ranks:select(2, 1) * count + ranks:select(2, 2)
  end
  return keys[1]
end

---@param name string
---@param sorts boolean
---@return fun(x: Tensor, dim: integer|table?, options: { return_inverse: boolean?, return_counts: boolean? }?): Tensor, Tensor, Tensor
local function distinct(name, sorts)
  local spec = { return_inverse = false, return_counts = false }
  return define(name, "x dim:whole?", spec, function(x, given, options)
    local lines = given and common.as_lines(x) or x:flatten()
    local dim = common.dimension(lines, given or 1)
    local rows = lines:detach():movedim(dim, 1)
    local count = #rows
    rows = rows:reshape(count, common.product(rows.shape, 2))
    local order = sorts and row_keys(rows):argsort() or common.positions(count, x)
    if sorts then rows = rows[order] end
    local is_first = rows:ne(rows:roll(1, 1)):any(2):logical_or(common.positions(count, x):eq(1))
    local firsts = places.where_true(is_first)
    local results = { lines:detach():index_select(dim, order[firsts]) }
    if options.return_inverse then
      local inverse = order:index_copy(1, order, is_first:cumsum(1))
      results[2] = given and inverse or inverse:view(x.shape)
    end
    if options.return_counts then
      table.insert(results, firsts:pad(1, 0, 1, { value = count + 1 }):diff())
    end
    return unpack(results)
  end)
end

---The distinct elements in order, or with a dimension, its distinct slices.
M.unique = distinct("unique", true)

---The first of each run of equal elements or slices.
M.unique_consecutive = distinct("unique_consecutive", false)

---Whether each element is among `members`.
---@type fun(x: Tensor, members: Tensor|number|number[], options: { invert: boolean? }?): Tensor
M.isin = define("isin", "x members:several", { invert = false }, function(x, members, options)
  local sorted = common
    .tensor(members, x, x.dtype:find "float" and x.dtype or "float64")
    :detach()
    :flatten()
    :sort()
  if #sorted == 0 then return common.full(options.invert, x, x.shape, "bool") end
  local nearest = sorted[sorted:searchsorted(x):clamp(nil, #sorted)]
  return options.invert and nearest:ne(x) or nearest:eq(x)
end)

return M
