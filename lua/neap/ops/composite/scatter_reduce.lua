-- Reducing the elements that ids send to one place.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops, need, full = core.ops, common.need, common.full
local where = ops.where

---@class neap.scatter_reduce
local M = {}

---The operands of a scatter, as its primitives take them.
---@class Scattering
---@field x Tensor
---@field dim integer
---@field ids Tensor a vector, or one for each element of the source
---@field source Tensor
---@field hits Tensor how many ids name each place; it broadcasts to `x`
---@field counts Tensor whether the element of `x` takes part, as it does where no id leads

---@type table<string, fun(s: Scattering): Tensor>
local REDUCTIONS = {}

---@param s Scattering
---@param neutral number
---@return Tensor
local function start_of(s, neutral) return s.x:masked_fill(s.counts:logical_not(), neutral) end

function REDUCTIONS.sum(s) return ops.scatter_add(s.ids, s.source, start_of(s, 0), s.dim) end
function REDUCTIONS.prod(s) return ops.scatter_mul(s.ids, s.source, start_of(s, 1), s.dim) end

function REDUCTIONS.mean(s)
  local sums, terms = REDUCTIONS.sum(s), s.hits + s.counts
  return dtype.is_integer(sums.dtype) and sums:floor_divide(terms) or sums / terms
end

---Equal winners share the gradient.
---@param s Scattering
---@param key fun(x: Tensor): Tensor constants whose largest wins; it is its own inverse
---@return Tensor
local function extreme(s, key)
  local x, dim, ids, source = s.x, s.dim, s.ids, s.source
  local own, keys = key(x), key(source)
  local start = where(s.counts, own, ops.scatter(ids, keys, own, dim))
  local best = key(ops.scatter_max(ids, keys, start, dim))
  if not dtype.is_float(x.dtype) then return best end
  local wins = source:eq(ops.gather(ids, best, dim)):logical_or(source:isnan())
  local stays = x:eq(best):logical_or(x:isnan()):logical_and(s.counts)
  local sums = ops.scatter_add(ids, where(wins, source, 0), where(stays, x, 0), dim)
  local winners = ops.scatter_add(ids, wins:to(x.dtype), stays:to(x.dtype), dim)
  return ops.straight_through(best, sums / winners)
end

function REDUCTIONS.amax(s) return extreme(s, core.detach) end
function REDUCTIONS.amin(s) return extreme(s, common.opposed) end

---@param x Tensor
---@param shape integer[]
---@param whole integer? a dimension that is not cut
---@return Tensor
local function corner(x, shape, whole)
  for d, size in ipairs(shape) do
    if d ~= whole and size < x:size(d) then x = x:narrow(d, 1, size) end
  end
  return x
end

---@alias ScatterReduce fun(x: Tensor, dim: integer, ids: Ids, source: Tensor, reduction: "sum"|"prod"|"mean"|"amax"|"amin", options: { include_self: boolean? }?): Tensor

---Defines `name` and `name_`.
---@param name string
---@param arrange fun(s: Scattering): Tensor checks and cuts the operands, and gives the hits
---@return ScatterReduce
---@return ScatterReduce
local function reducing(name, arrange)
  local function body(x, dim, ids, source, reduction, options)
    common.need_choice("the reduction", reduction, "sum, prod, mean, amax, amin")
    need(
      source.dtype == x.dtype,
      "source is %s; it must be %s, like the tensor",
      source.dtype,
      x.dtype
    )
    need(x.dtype ~= "bool" or reduction ~= "mean", "bool has no mean")
    local function widened(y)
      return common.as_lines(dtype.is_integer(y.dtype) and y:to "int64" or common.wide(y))
    end
    local s = { x = widened(x), source = widened(source), dim = common.dimension(x, dim) }
    s.ids = common.as_lines(common.ids("ids", ids, x))
    s.hits = arrange(s)
    s.counts = s.hits:eq(0):logical_or(options.include_self)
    local y = REDUCTIONS[reduction](s)
    for d, size in ipairs(x.shape) do -- what lies beyond the ids stays
      if y:size(d) < size then
        local rest = widened(x):narrow(d, y:size(d) + 1, size - y:size(d))
        y = ops.cat({ y, corner(rest, y.shape, d) }, d)
      end
    end
    return y:to(x.dtype):reshape(x.shape)
  end
  return common.with_in_place(
    name,
    "x dim:whole ids:ids source reduction:string",
    { include_self = true },
    body
  )
end

---Like `scatter_add`, with a choice of reduction.
M.scatter_reduce, M.scatter_reduce_ = reducing("scatter_reduce", function(s)
  local format = "ids has shape %s, which does not fit the tensor's %s and the source's %s"
  need(s.ids.ndim == s.x.ndim and s.ids.ndim == s.source.ndim, format, s.ids, s.x, s.source)
  for d, size in ipairs(s.ids.shape) do
    need(
      size <= s.source:size(d) and (d == s.dim or size <= s.x:size(d)),
      format,
      s.ids,
      s.x,
      s.source
    )
  end
  s.x, s.source = corner(s.x, s.ids.shape, s.dim), corner(s.source, s.ids.shape)
  return full(0, s.ids, s.x.shape):scatter_add(s.dim, s.ids, 1)
end)

---Like `index_add`, with a choice of reduction.
M.index_reduce, M.index_reduce_ = reducing(
  "index_reduce",
  function(s)
    return common.along(full(0, s.ids, { s.x:size(s.dim) }):index_add(1, s.ids, 1), s.dim, s.x.ndim)
  end
)

---@class BagOptions
---@field mode "mean"|"sum"|"max"?
---@field per_sample_weights Tensor? one for each id
---@field padding_idx integer? an id that is left out
---@field include_last_offset boolean? the last offset starts no bag, and only ends one

---@param ids Tensor
---@param offsets Ids?
---@param has_end boolean
---@return Tensor bags that of each id; one past the last for an id in none
---@return integer count
local function bags_of(ids, offsets, has_end)
  local total = ids:numel()
  if not offsets then
    need(ids.ndim == 2, "ids has shape %s; with no offsets it must be [bags, N]", ids)
    return common.positions(#ids, ids):repeat_interleave(ids:size(2)), #ids
  end
  offsets = common.ids("offsets", offsets, ids)
  need(
    ids.ndim == 1 and offsets.ndim == 1,
    "ids and offsets have shapes %s and %s; they must be vectors",
    ids,
    offsets
  )
  local bounds = offsets:pad(1, 0, 1, { value = total + 1 })
  -- The ends are made of checked parts, so offsets that fall, or do not start at 1, are an error.
  local lengths = common.checked(bounds:diff() + 1, total + 1) - 1
  local ends = lengths:cumsum(1) + (common.checked(bounds[1], 1) - 1)
  return ends:searchsorted(common.positions(total, ids)),
    math.max(#offsets - (has_end and 1 or 0), 0)
end

---Reduces the rows of `weight` in each bag of ids: a row of a matrix, or a run that an offset starts.
---@type fun(ids: Ids, weight: Tensor, offsets: Ids|BagOptions?, options: BagOptions?): Tensor
M.embedding_bag = define("embedding_bag", "ids:ids weight offsets:ids?", {
  mode = "mean",
  per_sample_weights = { "tensor" },
  padding_idx = { "size" },
  include_last_offset = false,
}, function(ids, weight, offsets, options)
  common.need_float("weight", weight)
  common.need_choice("mode", options.mode, "mean, sum, max")
  ids = common.ids("ids", ids, weight)
  local bags, count = bags_of(ids, offsets, options.include_last_offset)
  local rows, shares = common.wide(ops.embedding(ids:flatten(), weight)), options.per_sample_weights
  if options.padding_idx then
    bags = bags:masked_fill(ids:flatten():eq(options.padding_idx), count + 1)
  end
  if shares then
    need(options.mode == "sum", "per_sample_weights needs the mode 'sum'")
    need(
      common.same_shape(shares.shape, ids.shape),
      "per_sample_weights has shape %s; it must be %s",
      shares,
      ids
    )
    rows = rows * shares:reshape(#rows, 1):to(rows.dtype)
  end
  local out = full(0, rows, { count + 1, rows:size(2) })
  out = options.mode == "max"
      and M.index_reduce(out, 1, bags, rows, "amax", { include_self = false })
    or out:index_add(1, bags, rows)
  if options.mode == "mean" then
    out = out / full(0, bags, { count + 1, 1 }):index_add(1, bags, 1):clamp(1)
  end
  return out:narrow(1, 1, count):to(weight.dtype)
end)

return M
