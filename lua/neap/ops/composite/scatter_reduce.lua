-- Reducing the elements that ids send to one place.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops, need, full = core.ops, common.need, common.full
local where = ops.where

---@class neap.scatter_reduce
local M = {}

---`ids` and `source` have one shape.
---@class Scattering
---@field x Tensor
---@field dim integer
---@field ids Tensor
---@field source Tensor
---@field hits Tensor how many ids name each place; it broadcasts to `x`
---@field counts Tensor whether the element of `x` takes part, as it does where no id leads

---@type table<string, fun(s: Scattering): Tensor>
local REDUCTIONS = {}

function REDUCTIONS.sum(s)
  return s.x:masked_fill(s.counts:logical_not(), 0):scatter_add(s.dim, s.ids, s.source)
end

function REDUCTIONS.mean(s)
  local sums, terms = REDUCTIONS.sum(s), s.hits + s.counts
  return dtype.is_integer(sums.dtype) and sums:floor_divide(terms) or sums / terms
end

-- With equal ids together, each round doubles the run of factors in each element. The last of a run
-- ends with them all, and is the one that a scatter leaves. Nothing is divided, so zeros need no care.
function REDUCTIONS.prod(s)
  local ids, order = s.ids:sort(s.dim)
  local factors, gap = s.source:gather(s.dim, order), 1
  while gap < ids:size(s.dim) do
    local is_apart = ids:ne(ids:pad(s.dim, gap, -gap))
    factors, gap = factors * factors:pad(s.dim, gap, -gap):masked_fill(is_apart, 1), 2 * gap
  end
  return s.x:masked_fill(s.counts:logical_not(), 1)
    * full(1, s.x, s.x.shape):scatter(s.dim, ids, factors)
end

---The best are written last. Equal winners share the gradient.
---@param s Scattering
---@param keys Tensor of the source; the largest wins
---@param better fun(a: Tensor, b: Tensor): Tensor
---@return Tensor
local function extreme(s, keys, better)
  local x, dim, ids, source, order = s.x, s.dim, s.ids, s.source, keys:argsort(s.dim)
  local best = x:detach():scatter(dim, ids:gather(dim, order), source:detach():gather(dim, order))
  best = where(s.counts, better(best, x:detach()), best)
  if not dtype.is_float(x.dtype) then return best end
  local wins = source:eq(best:gather(dim, ids)):logical_or(source:isnan())
  local stays = x:eq(best):logical_or(x:isnan()):logical_and(s.counts)
  local sums = where(stays, x, 0):scatter_add(dim, ids, where(wins, source, 0))
  return ops.straight_through(
    best,
    sums / stays:to(x.dtype):scatter_add(dim, ids, wins:to(x.dtype))
  )
end

function REDUCTIONS.amax(s) return extreme(s, s.source, ops.maximum) end
function REDUCTIONS.amin(s) return extreme(s, common.opposed(s.source), ops.minimum) end

---@param x Tensor
---@param dim integer
---@param ids Tensor
---@param source Tensor
---@param hits Tensor
---@param reduction string
---@param include_self boolean
---@return Tensor
local function reduced(x, dim, ids, source, hits, reduction, include_self)
  common.need_choice("the reduction", reduction, "sum, prod, mean, amax, amin")
  need(
    source.dtype == x.dtype,
    "source is %s; it must be %s, like the tensor",
    source.dtype,
    x.dtype
  )
  need(x.dtype ~= "bool" or reduction ~= "mean", "booleans have no mean")
  local s = { dim = dim, ids = ids, hits = hits, counts = hits:eq(0):logical_or(include_self) }
  s.x, s.source = common.wide(common.as_lines(x)), common.wide(source)
  if reduction == "mean" and dtype.is_integer(x.dtype) then
    s.x, s.source = s.x:to "int64", source:to "int64"
  end
  return REDUCTIONS[reduction](s):to(x.dtype):reshape(x.shape)
end

---@alias ScatterReduce fun(x: Tensor, dim: integer, ids: Ids, source: Tensor, reduction: "sum"|"prod"|"mean"|"amax"|"amin", options: { include_self: boolean? }?): Tensor

local SIGNATURE, OPTIONS = "x dim:whole ids:ids source reduction:string", { include_self = true }

---Like `scatter_add`, with a choice of reduction.
---@type ScatterReduce, ScatterReduce
M.scatter_reduce, M.scatter_reduce_ = common.with_in_place(
  "scatter_reduce",
  SIGNATURE,
  OPTIONS,
  function(x, dim, ids, source, reduction, options)
    dim, ids, source =
      common.dimension(x, dim), common.as_lines(common.ids("ids", ids, x)), common.as_lines(source)
    local hits = full(0, x, common.as_lines(x).shape, "int64"):scatter_add(dim, ids, 1)
    for d, size in ipairs(ids.shape) do
      need(
        source.ndim == ids.ndim and size <= source:size(d),
        "ids has shape %s, which is no part of the source's %s",
        ids,
        source
      )
      source = source:narrow(d, 1, size)
    end
    return reduced(x, dim, ids, source, hits, reduction, options.include_self)
  end
)

---Like `index_add`, with a choice of reduction.
---@type ScatterReduce, ScatterReduce
M.index_reduce, M.index_reduce_ = common.with_in_place(
  "index_reduce",
  SIGNATURE,
  OPTIONS,
  function(x, dim, ids, source, reduction, options)
    dim, ids, source =
      common.dimension(x, dim), common.as_lines(common.ids("ids", ids, x)), common.as_lines(source)
    local shape = common.as_lines(x).shape
    local hits = common.along(full(0, x, { shape[dim] }, "int64"):index_add(1, ids, 1), dim, #shape)
    shape[dim] = #ids
    need(
      common.same_shape(source.shape, shape),
      "source has shape %s; it must be %s",
      source,
      shape
    )
    return reduced(
      x,
      dim,
      common.along(ids, dim, #shape):expand(shape),
      source,
      hits,
      reduction,
      options.include_self
    )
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
