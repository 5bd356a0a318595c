-- Norms of vectors and matrices, and condition numbers.
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local factor = require "neap.linalg.factor"
local matrix = require "neap.linalg.matrix"
local ops = require "neap.linalg.primitives"
local solve = require "neap.linalg.solve"

local define = matrix.define

---@class neap.linalg.norms
local M = {}

---@alias NormOptions { ord: number|"fro"|"nuc"?, keepdim: boolean?, dtype: string? }

local OPTIONS = { ord = { "order" }, keepdim = false, dtype = { "string" } }

---@param x Tensor
---@param wanted string?
---@return Tensor
local function converted(x, wanted)
  if wanted and dtype.is_complex(x.dtype) and not dtype.is_complex(wanted) then
    matrix.refuse("x is %s, so dtype must be complex too, not %s", x.dtype, wanted)
  end
  x = x:to(wanted or x.dtype)
  if not dtype.has_gradient(x.dtype) then matrix.refuse("x is %s; it must be a float", x.dtype) end
  return x
end

---@param x Tensor
---@param dims Dims?
---@param options NormOptions
---@return Tensor
local function vector_norm(x, dims, options)
  local p = options.ord or 2
  if type(p) == "string" then
    matrix.refuse("ord is %s; for vectors it must be a number", check.describe(p))
  end
  return converted(x, options.dtype):norm(dims, {
    p = p --[[@as number]],
    keepdim = options.keepdim,
  })
end

---@param sizes Tensor none below 0
---@param side number|string
---@return Tensor the largest in each row, or for a `side` below 0 the smallest
local function extreme(sizes, side)
  if side < 0 then return sizes:min(-1) end
  return sizes:size(-1) == 0 and sizes:sum(-1) or sizes:max(-1)
end

---@param a Tensor
---@param ord number|string
---@return Tensor norm of the last two dimensions
local function last_two(a, ord)
  if ord == "fro" then return a:norm { -2, -1 } end
  if ord == "nuc" then return factor.svdvals(a):sum(-1) end
  if ord == 2 or ord == -2 then return extreme(factor.svdvals(a), ord) end
  if ord == 1 or ord == -1 then return extreme(a:abs():sum(-2), ord) end
  if ord == math.huge or ord == -math.huge then return extreme(a:abs():sum(-1), ord) end
  return matrix.refuse(
    "there is no matrix norm %s; it must be 'fro', 'nuc', or 1, 2 or math.huge of either sign",
    check.describe(ord)
  )
end

---@param a Tensor
---@param dims Dims?
---@param options NormOptions
---@return Tensor
local function matrix_norm(a, dims, options)
  matrix.sizes(a)
  dims = dims or { -2, -1 }
  if type(dims) ~= "table" or #dims ~= 2 then
    matrix.refuse "a matrix norm is over a list of two dimensions; give its kind as { ord = }"
  end
  local shape, order = a.shape, {}
  local first = check.position("linalg", "dimension", dims[1], #shape)
  local second = check.position("linalg", "dimension", dims[2], #shape)
  if first == second then matrix.refuse("dimension %d is listed twice", first) end
  for d = 1, #shape do
    if d ~= first and d ~= second then order[#order + 1] = d end
  end
  order[#shape - 1], order[#shape], shape[first], shape[second] = first, second, 1, 1
  local norm = last_two(ops.permute(converted(a, options.dtype), order), options.ord or "fro")
  return options.keepdim and ops.reshape(norm, shape) or norm
end

---@type fun(x: Tensor, dims: Dims|NormOptions?, options: NormOptions?): Tensor
M.vector_norm = define("vector_norm", "x dims:wholes?", OPTIONS, vector_norm)

---@type fun(a: Tensor, dims: integer[]|NormOptions?, options: NormOptions?): Tensor
M.matrix_norm = define("matrix_norm", "a dims:wholes?", OPTIONS, matrix_norm)

---@type fun(x: Tensor, dims: Dims|NormOptions?, options: NormOptions?): Tensor
M.norm = define("norm", "x dims:wholes?", OPTIONS, function(x, dims, options)
  local count = type(dims) == "table" and #dims or dims and 1 or options.ord and x.ndim or 1
  if count ~= 1 and count ~= 2 then
    matrix.refuse("a norm is over 1 or 2 dimensions, not %d; see vector_norm", count)
  end
  return (count == 2 and matrix_norm or vector_norm)(x, dims, options)
end)

---@type fun(a: Tensor, options: { p: number|"fro"|"nuc"? }?): Tensor
M.cond = define("cond", "a", { p = { "order", 2 } }, function(a, options)
  local p, rows, columns = options.p, matrix.sizes(a)
  matrix.epsilon(a)
  if rows * columns == 0 then return a:real():sum { -2, -1 } end
  if p == 2 or p == -2 then
    local s = factor.svdvals(a)
    return s:select(-1, p == 2 and 1 or -1) / s:select(-1, p == 2 and -1 or 1)
  end
  local identity = matrix.identity(a, matrix.order(a))
  local is_singular = ops.diagonal((ops.lu(a:detach()))):eq(0):any(-1)
  local inverse = solve.inv(ops.where(is_singular:unsqueeze(-1):unsqueeze(-1), identity, a))
  return ops.where(is_singular, math.huge, last_two(a, p) * last_two(inverse, p))
end)

return M
