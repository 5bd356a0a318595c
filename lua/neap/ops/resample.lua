-- The arithmetic of ops/resize.lua. Positions count from 0 here, and are computed on the device, so
-- `compile` makes them inside the kernels that read at them.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local levels = require "neap.base.levels"

local ops = core.ops

local resample = {}

---A vector, shaped to broadcast along a dimension of `x`.
---@param vector Tensor
---@param x Tensor
---@param dim integer
---@return Tensor
local function along(vector, x, dim)
  for _ = dim + 1, x.ndim do
    vector = vector:unsqueeze(-1)
  end
  return vector
end

---The slices at these positions, or at the nearest that exist.
---@param x Tensor
---@param dim integer
---@param at Tensor of whole numbers
---@return Tensor
local function slices(x, dim, at)
  return ops.gather((at:to "int64" + 1):clamp(1, x:size(dim)), x, dim)
end

---Resizes the last dimensions in turn, from the very last.
---@param x Tensor
---@param sizes integer[]
---@param working string the dtype to do it in
---@param resize fun(x: Tensor, dim: integer, size: integer, i: integer): Tensor
---@return Tensor
local function separably(x, sizes, working, resize)
  local y = x:to(working)
  for i = #sizes, 1, -1 do
    y = resize(y, x.ndim - #sizes + i, sizes[i], i)
  end
  return rawequal(y, x) and x:clone() or y:to(x.dtype)
end

---Repeats each element of x [N, C, ...], if the sizes only ask for that.
---@param x Tensor
---@param sizes integer[]
---@param factors number[]
---@return Tensor?
local function repeated(x, sizes, factors)
  local shape, y, wide = x.shape, x, { x:size(1), x:size(2) }
  for i, size in ipairs(sizes) do
    local times = size / shape[2 + i]
    if times % 1 ~= 0 or times ~= (factors[i] or times) then return end
    y, wide[2 * i + 1], wide[2 * i + 2] = y:unsqueeze(2 * i + 2), shape[2 + i], times
  end
  return y:expand(wide):clone():reshape(shape[1], shape[2], unpack(sizes))
end

---Keys' cubic with a = -0.75, at distances up to 1 and from 1 to 2.
---@param d Tensor
---@return Tensor
local function near(d) return (1.25 * d - 2.25) * d * d + 1 end

---@param d Tensor
---@return Tensor
local function far(d) return ((-0.75 * d + 3.75) * d - 6) * d + 3 end

resample.cubic_near, resample.cubic_far = near, far

---@param x Tensor
---@param dim integer
---@param at Tensor of positions between the slices
---@param is_cubic boolean
---@return Tensor
local function blend(x, dim, at, is_cubic)
  if not is_cubic then at = at:clamp(0) end
  local left = at:floor()
  local t, sum = along(at - left, x, dim), nil
  local weights = is_cubic and { far(t + 1), near(t), near(1 - t), far(2 - t) } or { 1 - t, t }
  for i, weight in ipairs(weights) do
    local term = slices(x, dim, left + (i - #weights / 2)) * weight
    sum = sum and sum + term or term
  end
  return sum
end

---@param x Tensor
---@param sizes integer[]
---@param factors number[] if given, they and not the sizes say how far apart the samples lie
---@param mode string
---@param aligns_corners boolean
---@return Tensor
function resample.interpolate(x, sizes, factors, mode, aligns_corners)
  local is_nearest = mode:find "^nearest" ~= nil
  local copies = is_nearest and repeated(x, sizes, factors)
  if copies then return copies end
  local real = is_nearest and "float32" or dtype.compute(x.dtype)
  return separably(x, sizes, is_nearest and x.dtype or real, function(y, dim, size, i)
    local from, at = y:size(dim), ops.ramp(0, 1, real, x.device, size)
    local step = factors[i] and 1 / factors[i] or from / size
    if size == from and (step == 1 or mode == "nearest" or mode:find "linear") then return y end
    if is_nearest then return slices(y, dim, (mode == "nearest" and at or at + 0.5) * step) end
    at = aligns_corners and at * ((from - 1) / math.max(size - 1, 1)) or (at + 0.5) * step - 0.5
    return blend(y, dim, at, mode == "bicubic")
  end)
end

---Splits a dimension into [size, widest], a window for each result. Window i covers from
---floor(i n / size) up to ceil((i + 1) n / size), and a short one repeats its last slice.
---@param x Tensor
---@param dim integer
---@param size integer
---@return Tensor windows
---@return Tensor? widths [size, 1], unless they are all the same
local function windows(x, dim, size)
  local from = x:size(dim)
  if from % size == 0 then return x:unflatten(dim, { size, from / size }) end
  local edges = ops.ramp(0, 1, "int64", x.device, size, 1) * from
  local first, past = edges:floor_divide(size), (edges + (from + size - 1)):floor_divide(size)
  local widest = math.ceil(from / size) + (size % (from % size) == 0 and 0 or 1)
  local at = (first + ops.ramp(0, 1, "int64", x.device, widest)):minimum(past - 1)
  return slices(x, dim, at:flatten()):unflatten(dim, { size, widest }), past - first
end

---A view of `x` in which the windows of all dimensions are apart, if they are all even.
---@param x Tensor
---@param sizes integer[]
---@return Tensor? blocks
---@return integer[]? dims within the windows
local function blocks_of(x, sizes)
  if x.ndim + #sizes > 6 and levels.are_open() then return end -- vmap needs dimensions too
  local lead, dims = x.ndim - #sizes, {}
  for i, size in ipairs(sizes) do
    if x:size(lead + 2 * i - 1) % size ~= 0 then return end
    x, dims[i] = windows(x, lead + 2 * i - 1, size), lead + 2 * i
  end
  return x, dims
end

---@param x Tensor
---@param sizes integer[]
---@return Tensor
function resample.average(x, sizes)
  local blocks, dims = blocks_of(x, sizes)
  if blocks then return blocks:mean(dims) end
  return separably(x, sizes, dtype.compute(x.dtype), function(y, dim, size)
    local all, widths = windows(y, dim, size)
    if not widths then return all:mean(dim + 1) end
    local is_inside = ops.ramp(1, 1, "int64", x.device, all:size(dim + 1)):le(widths)
    local sums = along(is_inside, y, dim):where(all, 0):sum(dim + 1)
    return sums / along(widths:flatten(), y, dim)
  end)
end

---The first of equals gets the whole gradient.
---@param x Tensor
---@param sizes integer[]
---@return Tensor
function resample.maximum(x, sizes)
  return separably(x, sizes, x.dtype, function(y, dim, size)
    local all = windows(y, dim, size)
    if not all.requires_grad then return all:max(dim + 1) end
    return all:gather(dim + 1, all:argmax(dim + 1):unsqueeze(dim + 1)):squeeze(dim + 1)
  end)
end

return resample
