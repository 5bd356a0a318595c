-- Reading and writing the elements that ids or a mask pick. See src/ops/select.c.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local levels = require "neap.base.levels"
local places = require "neap.ops.places"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.select
local M = {}

---@alias Ids Tensor|integer[]|Ids[]
---@alias Scatter fun(x: Tensor, dim: integer, ids: Ids, source: Tensor|number|boolean): Tensor

rule.each(
  "gather",
  false,
  function(g, ids, x_shape, dim) return ops.gather_backward(ids, g, dim, x_shape[dim]) end
)

---@param g Tensor
---@param ids Tensor
---@param dim integer
---@return Tensor
local function gathered(g, ids, dim) return ops.gather(ids, g, dim) end

rule.each("gather_backward", false, gathered)
rule.each("bincount", false, gathered)
rule.each("scatter_add", false, gathered, function(g) return g end)

-- The product of the others, with zeros factored out as in the rule of `prod`.
rule.each("scatter_mul", false, function(g, ids, source, x, dim)
  local is_zero = source:eq(0)
  local function of_others(terms)
    return gathered(ops.gather_backward(ids, terms, dim, x:size(dim)), ids, dim) - terms
  end
  local rest, other_zeros = ops.where(is_zero, 1, source), of_others(is_zero:to "int64")
  local lone_zero = ops.where(other_zeros:eq(1), of_others(ops.where(is_zero, source, 0)), 0)
  local product = gathered(g * ops.scatter_mul(ids, rest, x, dim), ids, dim)
  return product / rest * ops.where(other_zeros:eq(0), 1, lone_zero)
end, function(g, ids, source, dim) return ops.scatter_mul(ids, source, g, dim) end)

---Marks the ids that no later one in their line repeats. The mask broadcasts to the source.
---@param ids Tensor
---@param shape integer[] of the tensor that they write to
---@param dim integer
---@return Tensor
local function is_last(ids, shape, dim)
  local along, line = ids.ndim == 1 and 1 or dim, {}
  for d = 1, #shape do
    line[d] = d == dim and ids:size(along) or 1
  end
  local turns = ops.ramp(1, 1, "int64", ids.device, line)
  if ids.ndim == 1 then shape = { shape[dim] } end
  local each = ids.ndim == 1 and turns:flatten() or ops.expand(turns, ids.shape)
  local last = ops.scatter(ids, each, ops.full(0, "int64", ids.device, shape), along)
  return ops.view(ops.gather(ids, last, along), ids.ndim == 1 and line or ids.shape):eq(turns)
end

-- An element that a later one overwrote has no effect, and so no gradient.
rule.each(
  "scatter",
  false,
  function(g, ids, dim) return ops.where(is_last(ids, g.shape, dim), gathered(g, ids, dim), 0) end,
  function(g, ids, source_shape, dim)
    return ops.scatter(ids, places.filled(0, g, source_shape), g, dim)
  end
)

---@param ids Ids
---@param x Tensor
---@return Tensor
local function as_tensor(ids, x)
  return check.is_tensor(ids) and ids or core.from_table(ids, "int64"):to(x.device) --[[@as Tensor]]
end

---@param ids Ids
---@param x Tensor
---@return Tensor
local function as_vector(ids, x)
  ids = as_tensor(ids, x)
  if ids.ndim > 1 then
    check.fail("neap", "ids has shape %s; it must be a vector", check.shape_text(ids.shape))
  end
  return ids.ndim == 0 and ops.view(ids, 1) or ids
end

---The corner of `x` that `ids` covers, with the whole of dimension `whole`.
---@param what string
---@param x Tensor
---@param ids Tensor
---@param whole integer?
---@return Tensor
local function corner(what, x, ids, whole)
  local shape, wanted = x.shape, ids.shape
  local fits = #shape == #wanted
  for d, size in ipairs(wanted) do
    fits = fits and (d == whole or size <= shape[d])
    if fits and d ~= whole and size < shape[d] then x = ops.narrow(x, d, 1, size, 1) end
  end
  if not fits then
    check.fail(
      "neap",
      "ids has shape %s and %s has %s; the ids need as many dimensions, and may not be larger%s",
      check.shape_text(wanted),
      what,
      check.shape_text(shape),
      whole and (" outside dimension %d"):format(whole) or ""
    )
  end
  return x
end

---@param x Tensor
---@param dim integer
---@return integer
local function dimension(x, dim) return check.position("neap", "dimension", dim, x.ndim) end

---One element for each id: along `dim` the id gives its position, and elsewhere the id's own does.
---@type fun(x: Tensor, dim: integer, ids: Ids): Tensor
M.gather = define("gather", "x dim:whole ids:ids", {}, function(x, dim, ids)
  dim, ids = dimension(x, dim), as_tensor(ids, x)
  return ops.gather(ids, corner("the tensor", x, ids, dim), dim)
end)

---The slices of a dimension at a vector of ids.
---@type fun(x: Tensor, dim: integer, ids: Ids): Tensor
M.index_select = define(
  "index_select",
  "x dim:whole ids:ids",
  {},
  function(x, dim, ids) return ops.gather(as_vector(ids, x), x, dim) end
)

---Under `autocast` a source may be of another float dtype, since products give half precision.
---@param source any
---@param x Tensor
---@return any
local function cast_for(source, x)
  local _, autocast = core.modes()
  local are_floats = check.is_tensor(source)
    and dtype.is_float(source.dtype)
    and dtype.is_float(x.dtype)
  return autocast and are_floats and source:to(x.dtype) or source
end

---Defines `name` and `name_`.
---@param name string
---@param op "scatter"|"scatter_add"
---@param arrange fun(x: Tensor, dim: integer, ids: Ids, source: any): Tensor, Tensor, Tensor
---gives the op's ids and source, and the part of x that it works on
---@return Scatter
---@return Scatter
local function scattering(name, op, arrange)
  ---@type Scatter
  local function in_place(x, dim, given, value)
    local ids, source, part = arrange(x, dimension(x, dim), given, cast_for(value, x))
    places.write(op, ids, source, part, dim)
    return x
  end
  ---@type Scatter
  local function copying(x, dim, given, value)
    local ids, source, part = arrange(x, dimension(x, dim), given, cast_for(value, x))
    if part == x then return ops[op](ids, source, x, dim) end
    return in_place(levels.fit_for(levels.fit_for(ops.clone(x), ids), source), dim, ids, source)
  end
  local signature = "x dim:whole ids:ids source:value"
  return define(name, signature, {}, copying), define(name .. "_", signature, {}, in_place)
end

---@param x Tensor
---@param dim integer
---@param ids Ids
---@param source any a tensor, a number or a boolean
---@return Tensor ids
---@return Tensor source
---@return Tensor part
local function by_element(x, dim, ids, source)
  ids = as_tensor(ids, x)
  local part = corner("the tensor", x, ids, dim)
  if not check.is_tensor(source) then return ids, places.filled(source, x, ids.shape), part end
  return ids, corner("the source", source, ids), part
end

---@param x Tensor
---@param dim integer
---@param ids Ids
---@param source any a tensor, a number or a boolean
---@return Tensor ids
---@return Tensor source
---@return Tensor part
local function by_slice(x, dim, ids, source)
  local shape = x.shape
  ids = as_vector(ids, x)
  shape[dim] = #ids
  return ids, check.is_tensor(source) and source or places.filled(source, x, shape), x
end

M.scatter, M.scatter_ = scattering("scatter", "scatter", by_element)
M.scatter_add, M.scatter_add_ = scattering("scatter_add", "scatter_add", by_element)
M.index_copy, M.index_copy_ = scattering("index_copy", "scatter", by_slice)
M.index_add, M.index_add_ = scattering("index_add", "scatter_add", by_slice)

---Adds a last dimension of size `classes`, which is 1 at each id and 0 elsewhere.
---@type fun(ids: Ids, classes: integer, options: { dtype: string? }?): Tensor
M.one_hot = define(
  "one_hot",
  "ids:ids classes:size",
  { dtype = "int64" },
  function(ids, classes, options)
    if not check.is_tensor(ids) then ids = core.from_table(ids, "int64") end
    local shape, column = ids.shape, ids:unsqueeze(-1)
    shape[#shape + 1] = classes
    local hot = levels.fit_for(ops.full(0, options.dtype, ids.device, shape), ids)
    ops.scatter_(column, places.filled(1, hot, column.shape), hot, -1)
    return hot
  end
)

---The positions of the elements that are not 0, a row each, in row-major order.
---@type fun(x: Tensor): Tensor
M.nonzero = define("nonzero", "x", {}, function(x)
  local flat, shape, columns = places.where_true(x.dtype == "bool" and x or x:ne(0)), x.shape, {}
  if #shape == 0 then return ops.empty("int64", x.device, #flat, 0) end
  local rest = flat - 1
  for d = #shape, 2, -1 do
    local size = math.max(shape[d], 1)
    columns[d], rest = rest % size + 1, ops.floor_divide(rest, size)
  end
  columns[1] = rest + 1
  for d, column in ipairs(columns) do
    columns[d] = column:unsqueeze(2)
  end
  return ops.cat(columns, 2)
end)

---A vector of the elements where the mask is true. The two broadcast together.
---@type fun(x: Tensor, mask: Tensor): Tensor
M.masked_select = define("masked_select", "x mask", {}, function(x, mask)
  if mask.dtype ~= "bool" then
    check.fail("masked_select", "the mask is %s; it must be bool", mask.dtype)
  end
  mask = ops.logical_and(mask, ops.expand(ops.full(true, "bool", x.device), x.shape))
  return ops.gather(places.where_true(mask), ops.expand(x, mask.shape):flatten(), 1)
end)

return M
