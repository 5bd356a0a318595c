-- Shapes, views, and the joining and cutting of tensors.
local check = require "neap.base.check"
local common = require "neap.onnx.operators.common"
local neap = require "neap.ops"

local op, dim_of, fail = common.op, common.dim, common.fail

local INT64 = { dtype = "int64" }

---A position that may count from the end, kept between two bounds.
---@param position number
---@param size integer
---@param low integer
---@param high integer
---@return integer
local function clamped(position, size, low, high)
  return math.min(math.max(position < 0 and position + size or position, low), high)
end

op("Identity", 1, "x", {}, function(_, x) return x end)

op("Shape", 1, "x:shape", { start = 0, ["end"] = math.huge }, function(a, shape)
  local first, last = clamped(a.start, #shape, 0, #shape), clamped(a["end"], #shape, 0, #shape)
  return neap.tensor({ unpack(shape, first + 1, last) }, INT64)
end)

op(
  "Size",
  1,
  "x:shape",
  {},
  function(_, shape) return neap.tensor(common.product(shape), INT64) end
)

op("Reshape", 5, "x shape:list", { allowzero = 0 }, function(a, x, wanted)
  local shape = {}
  for d, size in ipairs(wanted) do
    shape[d] = size == 0 and a.allowzero == 0 and x:size(d) or size
  end
  return x:reshape(shape)
end)

op("Flatten", 1, "x", { axis = 1 }, function(a, x)
  local shape = x.shape
  local dim = a.axis == #shape and #shape + 1 or dim_of(a.axis, #shape)
  return x:reshape(common.product(shape, 1, dim - 1), common.product(shape, dim))
end)

op("Squeeze", 1, "x axes:list?@13", {}, function(_, x, axes)
  if not axes then return x:squeeze() end
  if #axes == 0 and x:squeeze().ndim < x.ndim then
    fail "an empty list of axes is not supported" -- ONNX drops none, and ONNX Runtime all
  end
  local shape, is_dropped, kept = x.shape, {}, {}
  for i, dim in ipairs(common.dims(axes, #shape)) do
    if shape[dim] ~= 1 then fail("axis %d of %s is not 1", axes[i], check.shape_text(shape)) end
    is_dropped[dim] = true
  end
  for d, size in ipairs(shape) do
    kept[#kept + 1] = not is_dropped[d] and size or nil
  end
  return x:reshape(kept)
end)

op("Unsqueeze", 1, "x axes:list@13", {}, function(_, x, axes)
  local dims = common.dims(axes, x.ndim + #axes)
  table.sort(dims)
  for _, dim in ipairs(dims) do
    x = x:unsqueeze(dim)
  end
  return x
end)

op("Transpose", 1, "x", { perm = "list?" }, function(a, x)
  local dims = common.dims(a.perm, x.ndim)
  if not a.perm then table.sort(dims, function(d, e) return d > e end) end
  return x:permute(dims)
end)

op("Expand", 8, "x shape:list", {}, function(_, x, wanted)
  local own, shape = x.shape, {}
  local ndim = math.max(#own, #wanted)
  for d = 1, ndim do
    local size = wanted[d - ndim + #wanted] or 1
    if size < 0 then fail("the shape %s has a negative size", check.shape_text(wanted)) end
    shape[d] = size == 1 and own[d - ndim + #own] or size
  end
  return x:expand(shape)
end)

op("Tile", 6, "x repeats:list", {}, function(_, x, repeats)
  if #repeats ~= x.ndim then fail("it got %d repeats for %d axes", #repeats, x.ndim) end
  return x:tile(repeats)
end)

op("Concat", 4, "first rest*", { axis = "number" }, function(a, first, ...)
  local dim, parts = dim_of(a.axis, first.ndim), {}
  for _, x in ipairs { first, ... } do
    -- Exporters join an empty cache of any shape.
    if x.ndim ~= first.ndim or x:size(dim) > 0 then parts[#parts + 1] = x end
  end
  return #parts > 0 and neap.cat(parts, dim) or first
end)

op("Split", 2, "x split:list?@13 -> *", { axis = 0, num_outputs = "number?" }, function(a, x, given)
  local dim, count = dim_of(a.axis, x.ndim), a.num_outputs or a.outputs
  local size, sizes = x:size(dim), given and #given > 0 and given or {}
  if count ~= a.outputs or #sizes > 0 and #sizes ~= count then
    fail("it has %d outputs for %d parts", a.outputs, #sizes > 0 and #sizes or count)
  end
  local most = math.ceil(size / count)
  for i = #sizes + 1, count do
    sizes[i] = math.max(0, math.min(most, size - (i - 1) * most))
  end
  return x:split(sizes, dim)
end)

op(
  "Slice",
  1,
  "x starts:list@10 ends:list@10 axes:list?@10 steps:list?",
  {},
  function(_, x, starts, ends, axes, steps)
    if #ends ~= #starts or #(axes or ends) ~= #ends or #(steps or ends) ~= #ends then
      fail "its starts, ends, axes and steps differ in length"
    end
    for i, start in ipairs(starts) do
      local dim, step = dim_of(axes and axes[i] or i - 1, x.ndim), steps and steps[i] or 1
      if step == 0 then fail "a step is 0" end
      local size, back = x:size(dim), step < 0 and 1 or 0
      local first, stop =
        clamped(start, size, 0, size - back), clamped(ends[i], size, -back, size - back)
      local count = math.max(0, math.ceil((stop - first) / step))
      x = common.strided(x, dim, first + back * (count - 1) * step, count, math.abs(step))
      if step < 0 then x = x:flip(dim) end
    end
    return x
  end
)

---For each mode that copies slices, the one that each place copies. Both count from 0.
---@type table<string, fun(at: Tensor, size: integer): Tensor>
local SOURCES = {
  edge = function(at, size) return at:clamp(0, size - 1) end,
  wrap = function(at, size) return at % size end,
  reflect = function(at, size)
    return size - 1 - (at % math.max(2 * size - 2, 1) - (size - 1)):abs()
  end,
}

---@param x Tensor
---@param dim integer
---@param before integer
---@param after integer
---@param mode string
---@param value any a number, a tensor or nil
---@return Tensor
local function padded(x, dim, before, after, mode, value)
  if mode == "constant" and before * after < 0 then -- a cut may reach into the other end's padding
    x = padded(x, dim, math.max(before, 0), math.max(after, 0), mode, value)
    return x:pad(dim, math.min(before, 0), math.min(after, 0))
  elseif before < 0 or after < 0 then
    x = x:pad(dim, math.min(before, 0), math.min(after, 0))
  end
  before, after = math.max(before, 0), math.max(after, 0)
  local size = x:size(dim)
  if before + after == 0 then return x end
  if mode == "constant" and type(value) ~= "userdata" then
    return x:pad(dim, before, after, { value = value })
  end
  local at = common.iota(before + size + after, x) - before
  if mode ~= "constant" then return x:index_select(dim, SOURCES[mode](at, size) + 1) end
  local is_inside = common.along(at:ge(0):logical_and(at:lt(size)), dim, x.ndim)
  return neap.where(is_inside, x:pad(dim, before, after), value:reshape {})
end

local PAD = { mode = { "constant", "reflect", "edge", "wrap" } }
op("Pad", 2, "x pads:list@11 value:value?@11 axes:list?", PAD, function(a, x, pads, value, axes)
  local dims = common.dims(axes, x.ndim)
  if #pads ~= 2 * #dims then fail("it got %d pads for %d axes", #pads, #dims) end
  for i, dim in ipairs(dims) do
    x = padded(x, dim, pads[i], pads[#dims + i], a.mode, value)
  end
  return x
end)

op("CenterCropPad", 18, "x shape:list", { axes = "list?" }, function(a, x, shape)
  for i, dim in ipairs(common.dims(a.axes, x.ndim)) do
    local change = shape[i] - x:size(dim)
    local before = change < 0 and math.ceil(change / 2) or math.floor(change / 2)
    x = x:pad(dim, before, change - before)
  end
  return x
end)

op("DepthToSpace", 1, "x", { blocksize = "number", mode = { "DCR", "CRD" } }, function(a, x)
  local b, n, c, h, w = a.blocksize, unpack(x.shape)
  local blocks = a.mode == "DCR" and x:reshape(n, b, b, c / b ^ 2, h, w):permute(1, 4, 5, 2, 6, 3)
    or x:reshape(n, c / b ^ 2, b, b, h, w):permute(1, 2, 5, 3, 6, 4)
  return blocks:reshape(n, c / b ^ 2, h * b, w * b)
end)

op("SpaceToDepth", 1, "x", { blocksize = "number", mode = { "DCR", "CRD" } }, function(a, x)
  local b, n, c, h, w = a.blocksize, unpack(x.shape)
  local blocks = x:reshape(n, c, h / b, b, w / b, b)
  blocks = a.mode == "DCR" and blocks:permute(1, 4, 6, 2, 3, 5) or blocks:permute(1, 2, 4, 6, 3, 5)
  return blocks:reshape(n, c * b ^ 2, h / b, w / b)
end)

op(
  "Trilu",
  14,
  "x k:number?",
  { upper = 1 },
  function(a, x, k) return (a.upper ~= 0 and neap.triu or neap.tril)(x, { diagonal = k or 0 }) end
)
