-- Reading and writing the diagonals of matrices, and matrices made of blocks.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local rule = require "neap.ops.rule"

local ops = core.ops

---@alias DiagonalOptions { offset: integer?, dim1: integer?, dim2: integer? }

---@class neap.diagonals
local M = {}

---@param ndim integer
---@param options { dim1: integer, dim2: integer }
---@return integer[] order of the dimensions, with those two last
---@return integer[] back the order that undoes it
local function orders(ndim, options)
  local first = check.position("neap", "dimension", options.dim1, ndim)
  local second = check.position("neap", "dimension", options.dim2, ndim)
  if first == second then check.fail("neap", "dim1 and dim2 are both dimension %d", first) end
  local order, back = {}, {}
  for d = 1, ndim do
    if d ~= first and d ~= second then order[#order + 1] = d end
  end
  order[ndim - 1], order[ndim] = first, second
  for place, d in ipairs(order) do
    back[d] = place
  end
  return order, back
end

---@param x Tensor
---@param offset integer
---@return Tensor view of a diagonal of the last two dimensions
local function diagonal(x, offset)
  local rows, columns = x:size(-2), x:size(-1)
  if offset == 0 and rows == columns then return ops.diagonal(x) end
  local down, right = math.min(math.max(-offset, 0), rows), math.min(math.max(offset, 0), columns)
  local count = math.min(rows - down, columns - right)
  return ops.diagonal(ops.narrow(ops.narrow(x, -2, down + 1, count, 1), -1, right + 1, count, 1))
end

---Matrices with `values` on a diagonal, and `rest` elsewhere.
---@param values Tensor
---@param offset integer
---@param rows integer
---@param columns integer
---@param rest Tensor?
---@return Tensor
local function embed(values, offset, rows, columns, rest)
  local device, right = values.device, math.min(math.max(offset, 0), columns)
  local row = ops.ramp(math.max(-rows, math.min(offset, columns)), 1, "int64", device, rows, 1)
  local spare = columns - values:size(-1)
  if spare > 0 then values = values:pad(-1, right, spare - right) end
  local is_on = row:eq(ops.ramp(0, 1, "int64", device, columns))
  return ops.where(is_on, values:unsqueeze(-2), rest or ops.full(0, values.dtype, device))
end

rule.each("diagonal", function(g) return embed(g, 0, g:size(-1), g:size(-1)) end)

---@param dim1 integer
---@param dim2 integer
---@return table<string, any>
local function placing(dim1, dim2)
  return { offset = { "whole", 0 }, dim1 = { "whole", dim1 }, dim2 = { "whole", dim2 } }
end

---@type fun(x: Tensor, options: DiagonalOptions?): Tensor
M.diagonal = define(
  "diagonal",
  "x",
  placing(1, 2),
  function(x, options) return diagonal(ops.permute(x, (orders(x.ndim, options))), options.offset) end
)

---@type fun(x: Tensor, options: DiagonalOptions?): Tensor
M.diag_embed = define("diag_embed", "x", placing(-2, -1), function(x, options)
  local size = x:size(-1) + math.abs(options.offset)
  local _, back = orders(x.ndim + 1, options)
  return ops.permute(embed(x, options.offset, size, size), back)
end)

---@type fun(x: Tensor, source: Tensor, options: DiagonalOptions?): Tensor
M.diagonal_scatter = define(
  "diagonal_scatter",
  "x source",
  placing(1, 2),
  function(x, source, options)
    local order, back = orders(x.ndim, options)
    x = ops.permute(x, order)
    local got, wanted =
      check.shape_text(source.shape), check.shape_text(diagonal(x, options.offset).shape)
    if got ~= wanted then
      check.fail("diagonal_scatter", "source has shape %s; the diagonal has %s", got, wanted)
    end
    return ops.permute(embed(source:to(x.dtype), options.offset, x:size(-2), x:size(-1), x), back)
  end
)

---@type fun(x: Tensor, options: { diagonal: integer? }?): Tensor
M.diag = define("diag", "x", { diagonal = { "whole", 0 } }, function(x, options)
  if x.ndim == 1 then return M.diag_embed(x, { offset = options.diagonal }) end
  if x.ndim == 2 then return ops.clone(diagonal(x, options.diagonal)) end
  return check.fail(
    "diag",
    "x has shape %s; it must be a vector or a matrix",
    check.shape_text(x.shape)
  )
end)

---@type fun(x: Tensor): Tensor
M.trace = define("trace", "x", {}, function(x)
  if x.ndim < 2 then
    check.fail("trace", "x has shape %s; it needs at least 2 dimensions", check.shape_text(x.shape))
  end
  return diagonal(x, 0):sum(-1)
end)

---@type fun(a: Tensor, b: Tensor): Tensor
M.kron = define("kron", "a b", {}, function(a, b)
  local ndim = math.max(a.ndim, b.ndim)
  local left, right, sides, shape = {}, {}, {}, {}
  for d = 1, ndim do
    local outer, inner = a.shape[d + a.ndim - ndim] or 1, b.shape[d + b.ndim - ndim] or 1
    shape[d] = outer * inner
    -- Neighbouring sizes of one operand share a dimension, of which a tensor has few.
    for side, size in ipairs { outer, inner } do
      local at = #sides
      if size ~= 1 and sides[at] ~= side then
        at = at + 1
        left[at], right[at], sides[at] = 1, 1, side
      end
      local own = side == 1 and left or right
      if size ~= 1 then own[at] = own[at] * size end
    end
  end
  if #sides == 0 then return ops.reshape(a * b, shape) end
  return ops.reshape(ops.reshape(a, left) * ops.reshape(b, right), shape)
end)

---@param ... Tensor
---@return Tensor
local function block_diag(...)
  local blocks, width, before = { ... }, 0, 0
  for i = 1, select("#", ...) do
    local block = check.argument("block_diag", "each block", "tensor", blocks[i])
    if block.ndim > 2 then
      local shape = check.shape_text(block.shape)
      check.fail("block_diag", "block %d has shape %s; it may have 2 dimensions at most", i, shape)
    end
    blocks[i] = block.ndim == 2 and block or ops.reshape(block, 1, block:numel())
    width = width + blocks[i]:size(2)
  end
  if #blocks == 0 then check.fail("block_diag", "needs at least one block") end
  for i, block in ipairs(blocks) do
    blocks[i], before = block:pad(2, before, width - before - block:size(2)), before + block:size(2)
  end
  return require("neap.ops.shape").cat(blocks, 1)
end

---@type fun(...: Tensor): Tensor
function M.block_diag(...) return core.keep(core.mark(), block_diag(...)) end
core.name_function(M.block_diag, "block_diag")

return M
