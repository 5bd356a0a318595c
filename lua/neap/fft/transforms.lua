-- The transforms of `neap.fft`. Their primitives work on the last dimensions; see src/ops/fft.c.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.fft
local M = {}

---@alias FftNorm "backward"|"forward"|"ortho"
---@alias Transform1 fun(x: Tensor, options: { n: integer?, dim: integer?, norm: FftNorm? }?): Tensor
---@alias TransformN fun(x: Tensor, options: { s: Dims?, dim: Dims?, norm: FftNorm? }?): Tensor

local MOST_DIMS = 3 -- of one primitive

---The power of the size that divides a forward transform. An inverse one has the rest.
local NORMS = { backward = 0, ortho = 0.5, forward = 1 }

---How many frequencies of a whole spectrum each one of its half stands for.
---@param half Tensor
---@param length integer
---@return Tensor
local function copies(half, length)
  local k = ops.ramp(0, 1, "int64", half.device, half:size(-1))
  return 2 - ops.logical_or(k:eq(0), (2 * k):eq(length))
end

-- A transform's adjoint is the one in the other direction.
rule.each("fft", function(g, rank, scale, inverse) return ops.fft(g, rank, scale, not inverse) end)

rule.each("rfft", function(g, x_shape, rank, scale, inverse)
  local length = x_shape[#x_shape]
  return ops.irfft(g / copies(g, length), rank, scale, not inverse, length)
end)

rule.each("irfft", function(g, rank, scale, inverse, length)
  local half = ops.rfft(g, rank, scale, not inverse)
  return half * copies(half, length)
end)

---@param value Dims?
---@return integer[]?
local function as_list(value)
  return type(value) == "number" and { value } or value --[=[@as integer[]?]=]
end

---The dimensions, from 1: those given, or else the last `count`.
---@param x Tensor
---@param given Dims?
---@param count integer
---@return integer[]
local function dimensions(x, given, count)
  local dims, seen, listed = {}, {}, as_list(given)
  for i = 1, listed and #listed or count do
    local dim = check.position("fft", "dimension", listed and listed[i] or i - count - 1, x.ndim)
    if seen[dim] then check.fail("fft", "dimension %d is listed twice", dim) end
    dims[i], seen[dim] = dim, true
  end
  return dims
end

---Applies a primitive with these dimensions moved to the end.
---@param op function
---@param x Tensor
---@param dims integer[]
---@param ... any its attributes after the rank
---@return Tensor
local function along(op, x, dims, ...)
  local ndim, order, back, is_listed, is_moved = x.ndim, {}, {}, {}, false
  for i, dim in ipairs(dims) do
    order[ndim - #dims + i], is_listed[dim] = dim, true
    is_moved = is_moved or dim ~= ndim - #dims + i
  end
  if not is_moved then return op(x, #dims, ...) end
  local place = 0
  for dim = 1, ndim do
    if not is_listed[dim] then
      place = place + 1
      order[place] = dim
    end
  end
  for at, dim in ipairs(order) do
    back[dim] = at
  end
  return ops.permute(op(ops.permute(x, order), #dims, ...), back)
end

---@param name "fft"|"rfft"|"irfft"
---@param x Tensor
---@param dims integer[] of which a real transform halves the last
---@param scale number
---@param is_inverse boolean
---@param length integer? of the result of irfft
---@return Tensor
local function transformed(name, x, dims, scale, is_inverse, length)
  if #dims <= MOST_DIMS then return along(ops[name], x, dims, scale, is_inverse, length) end
  local others, last =
    { unpack(dims, 1, #dims - MOST_DIMS) }, { unpack(dims, #dims - MOST_DIMS + 1) }
  if name == "irfft" then x = transformed("fft", x, others, 1, is_inverse) end
  x = transformed(name, x, last, scale, is_inverse, length)
  return name == "irfft" and x or transformed("fft", x, others, 1, is_inverse)
end

---Cuts or pads each dimension to its size in the transform.
---@param x Tensor
---@param dims integer[]
---@param sizes integer[]? where -1 is the size that is there
---@param is_half boolean the last dimension is half of a spectrum
---@return Tensor
---@return integer count of the points of one transform
---@return integer length of the last dimension, when whole
local function resized(x, dims, sizes, is_half)
  local shape, count, size = x.shape, 1, 0
  for i, dim in ipairs(dims) do
    local is_halved, has = is_half and i == #dims, shape[dim]
    size = sizes and sizes[i] or -1
    if size == -1 then size = is_halved and 2 * (has - 1) or has end
    if size < 1 then
      check.fail("fft", "dimension %d would have %d points; it needs 1 or more", dim, size)
    end
    local wanted = is_halved and math.floor(size / 2) + 1 or size
    if wanted < has then x = x:narrow(dim, 1, wanted) end
    if wanted > has then x = x:pad(dim, 0, wanted - has) end
    count = count * size
  end
  return x, count, size
end

---@param name "fft"|"rfft"|"irfft" the primitive
---@param is_inverse boolean
---@param x Tensor
---@param dims integer[]
---@param sizes integer[]?
---@param norm FftNorm
---@return Tensor
local function transform(name, is_inverse, x, dims, sizes, norm)
  if not NORMS[norm] then
    check.fail("fft", "norm is %s; it must be backward, forward or ortho", check.describe(norm))
  elseif #dims == 0 then
    check.fail(
      "fft",
      "needs a dimension to transform, and x has shape %s",
      check.shape_text(x.shape)
    )
  elseif sizes and #sizes ~= #dims then
    check.fail("fft", "got %d sizes for %d dimensions", #sizes, #dims)
  end
  local kind = x.dtype
  local wanted = name == "irfft" and dtype.complex(kind) or dtype.compute(kind)
  local y, count, length =
    resized(kind == wanted and x or x:to(wanted), dims, sizes, name == "irfft")
  if #dims > 1 then -- the order of memory, but for a dimension that is halved
    local halved = name ~= "fft" and table.remove(dims) or nil
    table.sort(dims)
    dims[#dims + 1] = halved
  end
  local scale = 1 / count ^ (is_inverse and 1 - NORMS[norm] or NORMS[norm])
  return transformed(name, y, dims, scale, is_inverse, name == "irfft" and length or nil)
end

---Defines a transform in one dimension, in two and in any number.
---@param name string
---@param primitive "fft"|"rfft"|"irfft"
---@param is_inverse boolean
---@return Transform1
---@return TransformN
---@return TransformN
local function family(name, primitive, is_inverse)
  local function of_several(suffix, count)
    local spec = { s = { "wholes" }, dim = { "wholes" }, norm = "backward" }
    return define("fft." .. name .. suffix, "x", spec, function(x, options)
      local sizes = as_list(options.s)
      local dims = dimensions(x, options.dim, count or sizes and #sizes or x.ndim)
      return transform(primitive, is_inverse, x, dims, sizes, options.norm)
    end)
  end
  local spec = { n = { "size" }, dim = { "whole", -1 }, norm = "backward" }
  local of_one = define("fft." .. name, "x", spec, function(x, options)
    local dim = check.position("fft", "dimension", options.dim, x.ndim)
    return transform(primitive, is_inverse, x, { dim }, as_list(options.n), options.norm)
  end)
  return of_one, of_several("2", 2), of_several "n"
end

M.fft, M.fft2, M.fftn = family("fft", "fft", false)
M.ifft, M.ifft2, M.ifftn = family("ifft", "fft", true)
M.rfft, M.rfft2, M.rfftn = family("rfft", "rfft", false)
M.irfft, M.irfft2, M.irfftn = family("irfft", "irfft", true)
M.hfft, M.hfft2, M.hfftn = family("hfft", "irfft", false)
M.ihfft, M.ihfft2, M.ihfftn = family("ihfft", "rfft", true)

---@param name string
---@param sign integer
---@return fun(x: Tensor, options: { dim: Dims? }?): Tensor
local function shift(name, sign)
  return define("fft." .. name, "x", { dim = { "wholes" } }, function(x, options)
    local dims, shifts = dimensions(x, options.dim, x.ndim), {}
    for i, dim in ipairs(dims) do
      shifts[i] = sign * math.floor(x:size(dim) / 2)
    end
    return #dims > 0 and x:roll(shifts, dims) or x:clone()
  end)
end

---The first moves frequency 0 to the middle, and the second moves it back.
M.fftshift, M.ifftshift = shift("fftshift", 1), shift("ifftshift", -1)

---@param name string
---@param turns fun(n: integer, device: string): Tensor each frequency's turns in n samples
---@return fun(n: integer, options: MakeOptions|{ d: number? }?): Tensor
local function frequencies(name, turns)
  local spec = { d = 1, dtype = "float32", device = "cpu", requires_grad = false }
  return define("fft." .. name, "n:size", spec, function(n, options)
    if not dtype.has_gradient(options.dtype) then
      check.fail(name, "dtype must be a float, not %s", options.dtype)
    end
    local x = (turns(n, options.device) / (n * options.d)):to(options.dtype)
    x.requires_grad = options.requires_grad
    return x
  end)
end

M.fftfreq = frequencies("fftfreq", function(n, device)
  local k = ops.ramp(0, 1, "float64", device, n)
  return ops.where(k:lt(n / 2), k, k - n)
end)

M.rfftfreq = frequencies(
  "rfftfreq",
  function(n, device) return ops.ramp(0, 1, "float64", device, math.floor(n / 2) + 1) end
)

return M
