-- Sums and products of sparse matrices. A sparse result has the layout of the first sparse operand.
local Matrix = require "neap.sparse.matrix"
local Pattern = require "neap.sparse.pattern"
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local primitives = require "neap.sparse.primitives"

local ops, is_sparse, ordered = core.ops, check.is_sparse, Matrix.ordered

---The methods.
---@class neap.sparse.algebra
local methods = {}

---@class neap.sparse.products
local M = {}

---@param a Tensor|SparseMatrix
---@param b Tensor|SparseMatrix
---@param fits boolean
---@param need string
local function check_pair(a, b, fits, need)
  if not fits then
    check.fail(
      "sparse",
      "shapes %s and %s %s",
      check.shape_text(a.shape),
      check.shape_text(b.shape),
      need
    )
  elseif a.device ~= b.device then
    check.fail("sparse", "the operands are on %s and %s; move one by to", a.device, b.device)
  end
end

---@param a SparseMatrix
---@param b SparseMatrix
---@return SparsePattern
---@return Tensor
---@return SparsePattern
---@return Tensor
local function aligned(a, b)
  check_pair(a, b, a.shape[1] == b.shape[1] and a.shape[2] == b.shape[2], "must be the same")
  local left, x = ordered(a, a.layout == "csc")
  return left, x, ordered(b, a.layout == "csc")
end

---@param like SparseMatrix
---@param pattern SparsePattern in that layout's order
---@param values Tensor
---@return SparseMatrix
local function result(like, pattern, values)
  return Matrix.new(like.layout, pattern, values, like.layout == "csc")
end

---@param op fun(a: Tensor, b: Tensor): Tensor `add` or `sub`
---@param a any
---@param b any
---@return SparseMatrix|Tensor
local function combine(op, a, b)
  if not (is_sparse(a) and is_sparse(b)) then
    return op(is_sparse(a) and a:to_dense() or a, is_sparse(b) and b:to_dense() or b)
  end
  local left, x, right, y = aligned(a, b)
  if left == right then return result(a, left, op(x, y)) end
  local both, places = left:union(right)
  local ours, theirs = places:split({ #x, #y }, 1)
  return result(a, both, op(Matrix.sums(both.count, ours, x), Matrix.sums(both.count, theirs, y)))
end

---What a number or a dense tensor, broadcast, has at each entry of a coalesced matrix.
---@param a SparseMatrix
---@param x any
---@return any
local function at_entries(a, x)
  if not check.is_tensor(x) or x.ndim == 0 then return x end
  local shape, height, width = a.shape, x.ndim == 2 and #x or 1, x:size(-1)
  local fits = (height == 1 or height == shape[1]) and (width == 1 or width == shape[2])
  check_pair(a, x, fits and x.ndim <= 2, "do not broadcast to the first")
  local rows, columns = Matrix.coordinates(a)
  return x:flatten()[Pattern.ranks(rows:clamp(nil, height), columns:clamp(nil, width), width)]
end

---@param a any
---@param b any
---@return SparseMatrix
local function mul(a, b)
  if not is_sparse(a) then return mul(b, a) end
  if not is_sparse(b) then
    a = a.places and a:coalesce() or a
    return Matrix.like(a, a.stored * at_entries(a, b))
  end
  local left, x, right, y = aligned(a, b)
  if left == right then return result(a, left, x * y) end
  local both, places = left:intersection(right)
  return result(a, both, x[places[1]] * y[places[2]])
end

---@type fun(a: SparseMatrix|Tensor, b: SparseMatrix|Tensor): SparseMatrix|Tensor
methods.add = define(
  "add",
  "a:matrix b:matrix",
  {},
  function(a, b) return combine(ops.add, a, b) end
)

---@type fun(a: SparseMatrix|Tensor, b: SparseMatrix|Tensor): SparseMatrix|Tensor
methods.sub = define(
  "sub",
  "a:matrix b:matrix",
  {},
  function(a, b) return combine(ops.sub, a, b) end
)

---@type fun(a: SparseMatrix, b: SparseMatrix|Tensor|number): SparseMatrix
methods.mul = define("mul", "a:factor b:factor", {}, mul)

---@type fun(a: SparseMatrix, b: Tensor|number): SparseMatrix
methods.div = define("div", "a:sparse b:value", {}, function(a, b)
  a = a.places and a:coalesce() or a
  return Matrix.like(a, a.stored / at_entries(a, b))
end)

---The sum over one dimension or both, which is dense.
---@type fun(a: SparseMatrix, dims: Dims|table?, options: { keepdim: boolean? }?): Tensor
methods.sum = define("sum", "a:sparse dims:wholes?", { keepdim = false }, function(a, dims, options)
  local shape, gone = a.shape, {}
  if a.dtype == "bool" then a = a:coalesce() end -- its duplicates count once
  for _, dim in ipairs(type(dims) == "number" and { dims } or dims or { 1, 2 }) do
    dim = check.position("sum", "dimension", dim, 2)
    if gone[dim] then check.fail("sum", "dimension %d is listed twice", dim) end
    gone[dim], shape[dim] = true, 1
  end
  local sum = a.stored:unsqueeze(1):sum(gone[1] and gone[2] and { 1, 2 } or 1) -- widens integers
  if sum.ndim > 0 then
    local left = gone[1] and 2 or 1
    sum = Matrix.sums(shape[left], (select(left, Matrix.coordinates(a))), sum)
  end
  return options.keepdim and sum:view(shape) or sum
end)

---The main diagonal, as a dense vector.
---@type fun(a: SparseMatrix): Tensor
methods.diagonal = define("diagonal", "a:sparse", {}, function(a)
  local length, rows, columns = math.min(unpack(a.shape)), Matrix.coordinates(a)
  local places = ops.where(rows:eq(columns), rows, length + 1)
  return Matrix.sums(length + 1, places, a.stored):narrow(1, 1, length)
end)

---@param a SparseMatrix
---@param x Tensor
---@return Tensor
local function times_dense(a, x)
  if core.ndim(x) > 1 then return primitives.times(x, ordered(a, false)) end
  local y = primitives.times(ops.view(x, #x, 1), ordered(a, false))
  return ops.view(y, #y)
end

---@param a any
---@param b any
---@return Tensor|SparseMatrix
local function matmul(a, b)
  local from, to = a.shape, b.shape
  check_pair(a, b, #from > 0 and from[#from] == to[math.max(#to - 1, 1)], "cannot be multiplied")
  if not is_sparse(b) then return is_sparse(a) and times_dense(a, b) or a:matmul(b) end
  if not is_sparse(a) then
    if #from == 1 then return times_dense(b:t(), a) end
    local rows = times_dense(b:t(), a:flatten(1, -2):t()):t():contiguous()
    from[#from] = to[2]
    return rows:view(from)
  end
  if a.layout == "csc" then return matmul(Matrix.as(b:t(), "csr"), a:t()):t() end
  local left, x = ordered(a, false)
  local right, y = ordered(b, false)
  local pattern = left:product(right)
  return result(a, pattern, primitives.masked(pattern, left, x, right, y))
end

---@type fun(a: SparseMatrix|Tensor, b: SparseMatrix|Tensor): Tensor|SparseMatrix
methods.matmul = define("matmul", "a:matrix b:matrix", {}, matmul)

---Each row's terms are those of its entries, and a row with none gives 0.
---@param a SparseMatrix
---@param x Tensor
---@param reduce string
---@return Tensor
local function reduced(a, x, reduce)
  check_pair(a, x, x.ndim == 2 and a.shape[2] == #x, "must be matrices that can be multiplied")
  local pattern, values = ordered(a, false)
  if reduce == "mean" then
    return primitives.times(x, pattern, values) / pattern:inputs():diff():clamp(1):unsqueeze(2)
  end
  local terms = values:unsqueeze(2) * x[pattern.columns]
  local zeros = ops.full(0, terms.dtype, x.device, pattern.height, x:size(2))
  local rows = pattern.rows:unsqueeze(2):expand(terms.shape)
  return zeros:scatter_reduce(1, rows, terms, reduce, { include_self = false })
end

local REDUCTIONS = { sum = true, mean = true, amax = true, amin = true }

---@type fun(a: SparseMatrix|Tensor, b: SparseMatrix|Tensor, options: { reduce: "sum"|"mean"|"amax"|"amin"? }?): Tensor|SparseMatrix
M.mm = define("mm", "a:matrix b:matrix", { reduce = "sum" }, function(a, b, options)
  if options.reduce == "sum" then return matmul(a, b) end
  if not REDUCTIONS[options.reduce] then
    check.fail("mm", "reduce is '%s'; it must be sum, mean, amax or amin", options.reduce)
  end
  return reduced(
    check.argument("mm", "a", "sparse", a),
    check.argument("mm", "b", "tensor", b),
    options.reduce
  )
end)

local SCALES = { beta = { "scalar", 1 }, alpha = { "scalar", 1 } }

---@alias SparseScales { beta: number?, alpha: number? }

---beta·x + alpha·product. With a beta of 0, no NaN in x reaches the result.
---@param x any
---@param product any
---@param options SparseScales
---@return any
local function blend(x, product, options)
  if options.alpha ~= 1 then product = product * options.alpha end
  if options.beta == 0 then
    x = is_sparse(x) and Matrix.like(x, x.stored:zeros_like()) or x:zeros_like()
  elseif options.beta ~= 1 then
    x = x * options.beta
  end
  return combine(ops.add, product, x)
end

---@type fun(x: SparseMatrix|Tensor, a: SparseMatrix|Tensor, b: SparseMatrix|Tensor, options: SparseScales?): Tensor|SparseMatrix
M.addmm = define(
  "addmm",
  "x:matrix a:matrix b:matrix",
  SCALES,
  function(x, a, b, options) return blend(x, matmul(a, b), options) end
)

---beta·x + alpha·a·b, at the entries of x alone.
---@type fun(x: SparseMatrix, a: Tensor, b: Tensor, options: SparseScales?): SparseMatrix
M.sampled_addmm = define("sampled_addmm", "x:sparse a b", SCALES, function(x, a, b, options)
  check_pair(
    a,
    b,
    a.ndim == 2 and b.ndim == 2 and a:size(2) == #b,
    "must be matrices that can be multiplied"
  )
  check_pair(x, a, x.shape[1] == #a, "must have the same rows")
  check_pair(x, b, x.shape[2] == b:size(2), "must have the same columns")
  local pattern, values = ordered(x, x.layout == "csc")
  b = b:t()
  if x.layout == "csc" then
    a, b = b, a
  end
  return result(x, pattern, blend(values, primitives.sampled(pattern, a, b), options))
end)

for name, fn in pairs(methods) do
  Matrix.methods[name] = fn
end

local meta = Matrix.metatable
meta.__add, meta.__sub, meta.__mul, meta.__div = methods.add, methods.sub, methods.mul, methods.div

---@param a SparseMatrix
---@return SparseMatrix
function meta.__unm(a) return a:neg() end

return M
