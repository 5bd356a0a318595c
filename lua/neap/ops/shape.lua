-- Views, and joining and cutting tensors.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local levels = require "neap.base.levels"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.shape
local M = {}

local MOST_PARTS = 64 -- of one call of the primitives `cat` and `split`

---@param like Tensor
---@param shape integer[]
---@return Tensor
local function zeros(like, shape)
  return levels.fit_for(ops.full(0, like.dtype, like.device, shape), like)
end

---@param x Tensor
---@param dim integer
---@return integer
local function dimension(x, dim) return check.position("neap", "dimension", dim, x.ndim) end

---The same elements in another shape, sharing memory. One size may be -1.
---@type fun(x: Tensor, shape: integer[]|integer, ...: integer): Tensor
M.view = define("view", "x shape:shape", {}, function(x, shape) return ops.view(x, shape) end)

---Like `view`, but copies if the strides allow no view.
---@type fun(x: Tensor, shape: integer[]|integer, ...: integer): Tensor
M.reshape = define(
  "reshape",
  "x shape:shape",
  {},
  function(x, shape) return ops.reshape(x, shape) end
)

rule.each("view", function(g, x_shape) return ops.reshape(g, x_shape) end)
rule.each("reshape", function(g, x_shape) return ops.reshape(g, x_shape) end)

---A view that repeats dimensions of size 1. A size of -1 is kept.
---@type fun(x: Tensor, shape: integer[]|integer, ...: integer): Tensor
M.expand = define("expand", "x shape:shape", {}, function(x, shape) return ops.expand(x, shape) end)

rule.each("expand", function(g) return g end)

---@type fun(x: Tensor, dims: integer[]|integer, ...: integer): Tensor
M.permute = ops.permute

rule.each("permute", function(g, dims)
  local inverse = {}
  for place, dim in ipairs(dims) do
    inverse[dim] = place
  end
  return ops.permute(g, inverse)
end)

---@type fun(x: Tensor, first: integer, second: integer): Tensor
M.transpose = ops.transpose

rule.each("transpose", function(g, first, second) return ops.transpose(g, first, second) end)

---The transpose of a matrix.
---@type fun(x: Tensor): Tensor
M.t = define("t", "x", {}, function(x)
  if x.ndim > 2 then
    check.fail(
      "t",
      "the tensor has shape %s; use transpose(first, second)",
      check.shape_text(x.shape)
    )
  end
  return x.ndim == 2 and ops.transpose(x, 1, 2) or ops.view(x, x.shape)
end)

---The slice at one position of a dimension, without that dimension.
---@type fun(x: Tensor, dim: integer, position: integer): Tensor
M.select = ops.select

rule.each("select", function(g, x_shape, dim, position)
  local whole = zeros(g, x_shape)
  ops.select(whole, dim, position):copy_(g)
  return whole
end)

---`count` slices of a dimension, from `first` on.
---@type fun(x: Tensor, dim: integer, first: integer, count: integer): Tensor
M.narrow = define(
  "narrow",
  "x dim:number first:number count:number",
  {},
  function(x, dim, first, count) return ops.narrow(x, dim, first, count, 1) end
)

rule.each("narrow", function(g, x_shape, dim, first, count, step)
  local whole = zeros(g, x_shape)
  ops.narrow(whole, dim, first, count, step):copy_(g)
  return whole
end)

rule.each("windows", function(g, x_shape, size, step)
  if g:numel() == 0 then return zeros(g, x_shape) end
  local length = x_shape[#x_shape]
  local window = { 1, 1, length, 1, 1, size, 1, 1, math.min(step, length), 0, 0, 0, 1, 1, 1 }
  return ops.view(ops.fold(ops.reshape(g, -1, 1, 1, g:size(-2), size), window), x_shape)
end)

---Drops a dimension if its size is 1, or with none given, every such dimension.
---@type fun(x: Tensor, dim: integer?): Tensor
M.squeeze = define("squeeze", "x dim:number?", {}, function(x, dim)
  local shape = {}
  dim = dim and check.position("squeeze", "dimension", dim, math.max(x.ndim, 1))
  for d, size in ipairs(x.shape) do
    if size ~= 1 or (dim and d ~= dim) then shape[#shape + 1] = size end
  end
  return ops.view(x, shape)
end)

---Inserts a dimension of size 1, which becomes dimension `dim`.
---@type fun(x: Tensor, dim: integer): Tensor
M.unsqueeze = define("unsqueeze", "x dim:number", {}, function(x, dim)
  local shape = x.shape
  table.insert(shape, check.position("unsqueeze", "dimension", dim, #shape + 1), 1)
  return ops.view(x, shape)
end)

---Merges the dimensions from `first` (1) to `last` (-1).
---@type fun(x: Tensor, first: integer?, last: integer?): Tensor
M.flatten = define("flatten", "x first:number? last:number?", {}, function(x, first, last)
  local shape = x.ndim > 0 and x.shape or { 1 }
  first = check.position("flatten", "dimension", first or 1, #shape)
  last = check.position("flatten", "dimension", last or -1, #shape)
  if first > last then check.fail("flatten", "dimension %d comes after %d", first, last) end
  for _ = first + 1, last do
    shape[first] = shape[first] * table.remove(shape, first + 1)
  end
  return ops.reshape(x, shape)
end)

---Cuts one dimension into several, of these sizes. One may be -1.
---@type fun(x: Tensor, dim: integer, sizes: integer[]|integer, ...: integer): Tensor
M.unflatten = define("unflatten", "x dim:number sizes:shape", {}, function(x, dim, sizes)
  local shape = x.shape
  dim = dimension(x, dim)
  sizes = ops.view(ops.expand(ops.empty(nil, nil), shape[dim]), sizes).shape -- settles the -1
  table.remove(shape, dim)
  for i, size in ipairs(sizes) do
    table.insert(shape, dim + i - 1, size)
  end
  return ops.view(x, shape)
end)

---@param list any[]
---@return any[][]
local function in_batches(list)
  local batches, size = {}, math.ceil(#list / MOST_PARTS)
  for i, entry in ipairs(list) do
    local at = math.ceil(i / size)
    batches[at] = batches[at] or {}
    table.insert(batches[at], entry)
  end
  return batches
end

---@param parts Tensor[]
---@param dim integer
---@return Tensor
local function join(parts, dim)
  if #parts <= MOST_PARTS then return ops.cat(parts, dim) end
  local joined = {}
  for i, batch in ipairs(in_batches(parts)) do
    joined[i] = join(batch, dim)
  end
  return ops.cat(joined, dim)
end

---@param x Tensor
---@param dim integer
---@param sizes integer[]
---@param parts Tensor[] receives them
---@return Tensor[]
local function cut(x, dim, sizes, parts)
  if #sizes <= MOST_PARTS then
    for _, part in ipairs { ops.split(x, dim, sizes) } do
      parts[#parts + 1] = part
    end
    return parts
  end
  local batches, totals = in_batches(sizes), {}
  for i, batch in ipairs(batches) do
    totals[i] = 0
    for _, size in ipairs(batch) do
      totals[i] = totals[i] + size
    end
  end
  for i, piece in ipairs { ops.split(x, dim, totals) } do
    cut(piece, dim, batches[i], parts)
  end
  return parts
end

---Joins tensors along a dimension (1).
---@type fun(parts: Tensor[], dim: integer?): Tensor
M.cat = define(
  "cat",
  "parts:tensors dim:number?",
  {},
  function(parts, dim) return join(parts, dim or 1) end
)

rule.all("cat", function(g, parts_shape, dim)
  local sizes = {}
  for i, shape in ipairs(parts_shape) do
    sizes[i] = shape[dim]
  end
  return ops.split(g, dim, sizes)
end)

---Joins tensors of one shape along a new dimension (1).
---@type fun(parts: Tensor[], dim: integer?): Tensor
M.stack = define("stack", "parts:tensors dim:number?", {}, function(parts, dim)
  local slices = {}
  for i, part in ipairs(parts) do
    local first, this = check.shape_text(parts[1].shape), check.shape_text(part.shape)
    if this ~= first then check.fail("stack", "shapes %s and %s differ", first, this) end
    slices[i] = part:unsqueeze(dim or 1)
  end
  return join(slices, dim or 1)
end)

local MOST_RESULTS = 7000 -- LuaJIT passes at most 8000 values to a C function

---@param x Tensor
---@param dim integer
---@param sizes integer[]|integer a list, or the size of each part but perhaps the last
---@return Tensor ...
local function split(x, dim, sizes)
  local total = x.shape[dim]
  if type(sizes) == "number" and sizes < 1 and total > 0 then
    check.fail("split", "the size must be above 0, not %d", sizes)
  end
  local count = type(sizes) == "table" and #sizes or total > 0 and math.ceil(total / sizes) or 1
  if count > MOST_RESULTS then
    check.fail("split", "%.14g parts are too many; the limit is %d", count, MOST_RESULTS)
  end
  if type(sizes) == "number" then
    local each = math.max(sizes, 0)
    sizes = {}
    for i = 1, count do
      sizes[i] = math.min(each, total - (i - 1) * each)
    end
  end
  return unpack(cut(x, dim, sizes --[=[@as integer[] ]=], {}))
end

---Views of these sizes along a dimension (1). One number is the size of each part.
---@type fun(x: Tensor, sizes: integer[]|integer, dim: integer?): Tensor, Tensor, Tensor, Tensor
M.split = define(
  "split",
  "x sizes:wholes dim:number?",
  {},
  function(x, sizes, dim) return split(x, dimension(x, dim or 1), sizes) end
)

---At most `count` views of equal size along a dimension (1); the last may be smaller.
---@type fun(x: Tensor, count: integer, dim: integer?): Tensor, Tensor, Tensor, Tensor
M.chunk = define("chunk", "x count:size dim:number?", {}, function(x, count, dim)
  dim = dimension(x, dim or 1)
  return split(x, dim, math.ceil(x.shape[dim] / count))
end)

---A list of the slices along a dimension (1). Their gradients are joined in one pass.
---@type fun(x: Tensor, dim: integer?): Tensor[]
M.unbind = define("unbind", "x dim:number?", {}, function(x, dim)
  dim = dimension(x, dim or 1)
  local ones = {}
  for i = 1, x.shape[dim] do
    ones[i] = 1
  end
  local slices = cut(x, dim, ones, {})
  for i, slice in ipairs(slices) do
    slices[i] = slice:squeeze(dim)
  end
  return slices
end)

rule.each("split", function(gs, x_shape, x_dtype, x_device, dim, sizes)
  for i, size in ipairs(sizes) do
    x_shape[dim] = size
    gs[i] = gs[i] or ops.expand(ops.full(0, x_dtype, x_device), x_shape)
  end
  return ops.cat(gs, dim)
end)

return M
