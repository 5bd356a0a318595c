-- Grids, and lists of the ways to choose from vectors.
local common = require "neap.ops.composite.common"
local core = require "neap.core"
local create = require "neap.ops.create"
local define = require "neap.base.define"
local shapes = require "neap.ops.shape"

local ops, need = core.ops, common.need

---@class neap.grids
local M = {}

---@param vectors Tensor[]
---@param swaps boolean the first two dimensions
---@return Tensor[]
local function grid(vectors, swaps)
  local shape, dims, grids = {}, {}, {}
  for i, x in ipairs(vectors) do
    need(x.ndim <= 1, "tensor %d has shape %s; it must be a vector", i, x)
    dims[i] = swaps and i <= 2 and #vectors > 1 and 3 - i or i
    shape[dims[i]] = x:numel()
  end
  for i, x in ipairs(vectors) do
    grids[i] = common.along(x:flatten(), dims[i], #vectors):expand(shape)
  end
  return grids
end

---Views of the vectors, each along its own dimension of one shape. "xy" swaps the first two.
---@type fun(...: Tensor|Tensor[]|{ indexing: "ij"|"xy"? }): Tensor, Tensor, Tensor, Tensor
M.meshgrid = common.listed("meshgrid", { indexing = "ij" }, function(vectors, options)
  common.need_choice("indexing", options.indexing, "ij, xy")
  return unpack(grid(vectors, options.indexing == "xy"))
end)

---A row for each way to take one element of each vector. The last changes fastest.
---@type fun(...: Tensor|Tensor[]): Tensor
M.cartesian_prod = common.listed("cartesian_prod", {}, function(vectors)
  local columns = grid(vectors, false)
  for i, column in ipairs(columns) do
    columns[i] = column:flatten()
  end
  return #columns == 1 and columns[1] or shapes.stack(columns, 2)
end)

---Lays runs of these lengths end to end.
---@param lengths Tensor
---@param total integer their sum
---@return Tensor runs the one that each place is in
---@return Tensor left how many places follow it in that run
local function runs_of(lengths, total)
  local ends, at = lengths:cumsum(1), common.positions(total, lengths)
  local runs = ends:searchsorted(at)
  return runs, ends[runs] - at
end

---The rising lists of `count` positions up to `count + slack`, in order, with 0, 1, ... taken from their
---entries. Only prefixes that can be completed are made, so no step is larger than the result.
---@param count integer
---@param slack integer
---@param like Tensor
---@return Tensor[] columns
local function choices(count, slack, like)
  local columns, prefixes, total = { common.positions(slack + 1, like) }, {}, slack + 1
  for k = 2, count do
    total = math.floor(total * (slack + k) / k + 0.5)
    local runs, left = runs_of(slack + 2 - columns[k - 1], total)
    prefixes[k], columns[k] = runs, slack + 1 - left
  end
  local rows = prefixes[count]
  for k = count - 1, 1, -1 do
    columns[k], rows = columns[k][rows], k > 1 and prefixes[k][rows] or rows
  end
  return columns
end

local MOST_CHOSEN = 2 ^ 16

---A row for each way to take `count` (2) elements of a vector, in their order.
---@type fun(x: Tensor, count: integer|table?, options: { with_replacement: boolean? }?): Tensor
M.combinations = define(
  "combinations",
  "x count:count?",
  { with_replacement = false },
  function(x, count, options)
    count = count or 2
    need(x.ndim == 1, "x has shape %s; it must be a vector", x)
    need(count <= MOST_CHOSEN, "cannot choose %.14g elements; the limit is %d", count, MOST_CHOSEN)
    if count == 0 then return x:narrow(1, 1, 0):clone() end
    local slack, rows = #x - (options.with_replacement and 1 or count), 1
    if slack < 0 then return x:narrow(1, 1, 0):clone():view(0, count) end
    for k = 1, count do
      rows = rows * (slack + k) / k
    end
    need(rows * count < 2 ^ 40, "%.3g combinations are too many", rows)
    local ids = shapes.stack(choices(count, slack, x), 2)
    return x[options.with_replacement and ids or ids + (common.positions(count, x) - 1)]
  end
)

---`count` powers of `base`, whose exponents are evenly spaced from `first` to `last`.
---@type fun(first: number, last: number, count: integer, options: MakeOptions|{ base: number? }?): Tensor
M.logspace = define(
  "logspace",
  "first:number last:number count:count",
  { base = 10, dtype = "float32", device = { "string" }, requires_grad = false },
  function(first, last, count, options)
    local exponents =
      create.linspace(first, last, count, { dtype = "float64", device = options.device })
    local x = ops.pow(options.base, exponents):to(options.dtype)
    if options.requires_grad then x.requires_grad = true end
    return x
  end
)

---@param name string
---@param is_lower boolean
---@return fun(rows: integer, columns: integer, options: { offset: integer?, dtype: string?, device: string? }?): Tensor
local function triangle(name, is_lower)
  local spec = { offset = { "whole", 0 }, dtype = "int64", device = { "string" } }
  return define(name, "rows:count columns:count", spec, function(rows, columns, options)
    need(options.dtype == "int64" or options.dtype == "int32", "dtype must be int64 or int32")
    need(math.max(rows, columns) < 2 ^ 31, "each side must be under 2^31")
    local offset = math.max(-rows, math.min(options.offset, columns))
    local first, step = is_lower and offset + 1 or columns - offset, is_lower and 1 or -1
    local lengths, total = ops.ramp(first, step, "int64", options.device, rows):clamp(0, columns), 0
    for row = 0, rows - 1 do
      total = total + math.max(0, math.min(first + row * step, columns))
    end
    local row, left = runs_of(lengths, total)
    return shapes.stack({ row, (is_lower and lengths[row] or columns) - left }):to(options.dtype)
  end)
end

---[2, N]: the rows and columns of the elements that `tril` or `triu` would keep, in row-major order.
M.tril_indices, M.triu_indices = triangle("tril_indices", true), triangle("triu_indices", false)

return M
