-- Copies of a tensor with its elements reordered, repeated, padded or zeroed.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"

local ops = core.ops

---@class neap.rearrange
local M = {}

---@param x Tensor
---@param dim integer
---@return integer
local function dimension(x, dim) return check.position("neap", "dimension", dim, x.ndim) end

---@param value integer|integer[]
---@return integer[]
local function as_list(value) return type(value) == "table" and value or { value } end

---Reverses these dimensions.
---@type fun(x: Tensor, dims: integer[]|integer, ...: integer): Tensor
M.flip = define("flip", "x dims:shape", {}, function(x, dims)
  local y, seen = x.ndim == 0 and x:view(1) or x, {}
  for _, given in ipairs(dims) do
    local dim = dimension(y, given)
    if seen[dim] then check.fail("flip", "dimension %d is listed twice", dim) end
    local size = y:size(dim)
    y, seen[dim] = y:index_select(dim, ops.ramp(size, -1, "int64", x.device, size)), true
  end
  return #dims == 0 and x:clone() or y:view(x.shape)
end)

---Moves each element `shift` places on along a dimension, and those that fall off round to the
---start. With no dimension, rolls the elements in row-major order.
---@type fun(x: Tensor, shifts: integer|integer[], dims: integer|integer[]?): Tensor
M.roll = define("roll", "x shifts:wholes dims:wholes?", {}, function(x, shifts, dims)
  local y = dims and x or x:flatten()
  shifts, dims = as_list(shifts), as_list(dims or 1)
  if #shifts ~= #dims then check.fail("roll", "got %d shifts for %d dimensions", #shifts, #dims) end
  for i, dim in ipairs(dims) do
    local size = y:size(dim)
    local shift = size > 0 and math.fmod(shifts[i], size) % size or 0 -- % alone rounds
    local head, tail = ops.split(y, dim, size - shift, shift)
    y = ops.cat({ tail, head }, dim)
  end
  return y:view(x.shape)
end)

---Repeats, `count` times over, each block of the dimensions from `first` on.
---@param x Tensor
---@param first integer
---@param count integer
---@param grown integer the dimension that takes up the repeats
---@return Tensor
local function repeat_blocks(x, first, count, grown)
  local shape, blocks, length = x.shape, 1, 1
  for d, size in ipairs(shape) do
    blocks, length = blocks * (d < first and size or 1), length * (d < first and 1 or size)
  end
  shape[grown] = shape[grown] * count
  return x:reshape(blocks, 1, length):expand(blocks, count, length):clone():view(shape)
end

---Repeats the whole tensor. The counts line up with its last dimensions, and may add new ones.
---@type fun(x: Tensor, counts: integer[]|integer, ...: integer): Tensor
M.tile = define("tile", "x counts:shape", {}, function(x, counts)
  local y, is_copy = x, false
  for _ = x.ndim + 1, #counts do
    y = y:unsqueeze(1)
  end
  for i = #counts, 1, -1 do
    local dim = y.ndim - #counts + i
    if check.argument("tile", "each count", "count", counts[i]) ~= 1 then
      y, is_copy = repeat_blocks(y, dim, counts[i], dim), true
    end
  end
  return is_copy and y or y:clone()
end)

---Repeats each slice of a dimension `count` times; with no dimension, each element, in a vector.
---@type fun(x: Tensor, count: integer, dim: integer?): Tensor
M.repeat_interleave = define(
  "repeat_interleave",
  "x count:count dim:number?",
  {},
  function(x, count, dim)
    if not dim then x = x:flatten() end
    dim = dimension(x, dim or 1)
    return repeat_blocks(x, dim + 1, count, dim)
  end
)

---For each mode of `pad` that copies slices: the most that it can add at an end of a dimension of
---`size`, and the position that each place copies, both from 0.
---@type table<string, { most: (fun(size: integer): number), source: fun(at: Tensor, size: integer): Tensor }>
local COPYING = {
  reflect = {
    most = function(size) return size - 1 end,
    source = function(at, size) return size - 1 - (size - 1 - at:abs()):abs() end,
  },
  replicate = {
    most = function(size) return size > 0 and math.huge or 0 end,
    source = function(at, size) return at:clamp(0, size - 1) end,
  },
  circular = {
    most = function(size) return size end,
    source = function(at, size) return at % size end,
  },
}

---@param x Tensor
---@param dim integer
---@param before integer
---@param after integer
---@param options { mode: string, value: number|boolean }
---@return Tensor
local function pad_with_copies(x, dim, before, after, options)
  local mode, size, added = COPYING[options.mode], x:size(dim), math.max(before, after, 0)
  if not mode then
    local format = "mode is %s; it must be constant, %s"
    check.fail("pad", format, check.describe(options.mode), check.key_list(COPYING))
  elseif options.value ~= 0 then
    check.fail("pad", "mode '%s' takes no value", options.mode)
  end
  if options.mode == "circular" then -- it wraps what is left after the cuts
    size = size + math.min(before, 0) + math.min(after, 0)
    x = x:narrow(dim, 1 - math.min(before, 0), size)
    before, after = math.max(before, 0), math.max(after, 0)
  end
  if added > math.max(mode.most(size), 0) then
    local format = "mode '%s' cannot add %.14g slices to a dimension of %.14g"
    check.fail("pad", format, options.mode, added, size)
  end
  local at = ops.ramp(-before, 1, "int64", x.device, size + before + after)
  return ops.gather(#at > 0 and mode.source(at, size) + 1 or at, x, dim)
end

---Adds slices at both ends of a dimension: of one value, or copies. A negative count cuts slices off.
---@type fun(x: Tensor, dim: integer, before: integer, after: integer, options: { value: number|boolean?, mode: string? }?): Tensor
M.pad = define(
  "pad",
  "x dim:number before:whole after:whole",
  { value = { "value", 0 }, mode = "constant" },
  function(x, dim, before, after, options)
    if check.is_tensor(options.value) then
      check.fail("pad", "value must be a number or a boolean, not a tensor")
    end
    dim = dimension(x, dim)
    local shape, filler = x.shape, ops.full(options.value, x.dtype, x.device)
    local size, cut = shape[dim], -math.min(before, 0) - math.min(after, 0)
    if cut > size then
      check.fail("pad", "cannot cut %.14g slices from a dimension of %.14g", cut, size)
    end
    if options.mode ~= "constant" then return pad_with_copies(x, dim, before, after, options) end
    local function border(count)
      shape[dim] = math.max(count, 0)
      return ops.expand(filler, shape)
    end
    local kept = cut > 0 and x:narrow(dim, 1 - math.min(before, 0), size - cut) or x
    return ops.cat({ border(before), kept, border(after) }, dim)
  end
)

---Defines `name` and `name_`, which keep the elements where `keeps(column, row + diagonal)`.
---@param name string
---@param keeps fun(a: Tensor, b: Tensor): Tensor
---@return fun(x: Tensor, options: { diagonal: integer? }?): Tensor
---@return fun(x: Tensor, options: { diagonal: integer? }?): Tensor
local function triangle(name, keeps)
  local function body(x, options)
    if x.ndim < 2 then
      check.fail(name, "x has shape %s; it needs at least 2 dimensions", check.shape_text(x.shape))
    end
    local rows, columns = x:size(-2), x:size(-1)
    local diagonal = math.max(-rows, math.min(options.diagonal, columns))
    local mask = keeps(
      ops.ramp(0, 1, "int64", x.device, columns),
      ops.ramp(diagonal, 1, "int64", x.device, rows, 1)
    )
    return ops.where(mask, x, ops.full(0, x.dtype, x.device))
  end
  local spec = { diagonal = { "whole", 0 } }
  return define(name, "x", spec, body),
    define(name .. "_", "x", spec, function(x, options) return x:copy_(body(x, options)) end)
end

---Zeroes what lies above a diagonal of the last two dimensions. 0 is the main one, 1 the next up.
M.tril, M.tril_ = triangle("tril", ops.le)

---Zeroes what lies below a diagonal.
M.triu, M.triu_ = triangle("triu", ops.ge)

return M
