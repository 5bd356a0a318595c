-- Square systems of equations, and inverses.
local check = require "neap.base.check"
local core = require "neap.core"
local matrix = require "neap.linalg.matrix"
local ops = require "neap.linalg.primitives"

local define, H, T = matrix.define, matrix.adjoint, matrix.transpose

---@class neap.linalg.solve
local M = {}

---Solves systems with one matrix, or factorisation, for each of `b`.
---@alias Solver fun(a: Tensor, pivots: Tensor?, b: Tensor, options: table, whole: Tensor?): Tensor

---Broadcasts the batches for a solver. One matrix takes all the right-hand sides at once.
---@param solver Solver
---@param a Tensor
---@param pivots Tensor?
---@param b Tensor
---@param options table
---@param whole Tensor? the matrix that `a` is the factors of
---@return Tensor
local function broadcasting(solver, a, pivots, b, options, whole)
  local shape = matrix.broadcast(a, b)
  if not shape then return solver(a, pivots, b, options, whole) end
  local rows, columns = matrix.sizes(b)
  if a.ndim == 2 then
    local sides = ops.reshape(T(b), rows > 0 and -1 or 0, rows)
    local x = T(solver(a, pivots, T(sides), options, whole))
    return T(ops.reshape(x, matrix.batch(shape, columns, rows)))
  end
  pivots = pivots and ops.expand(pivots, matrix.batch(shape, rows))
  b = ops.expand(b, matrix.batch(shape, rows, columns))
  return solver(ops.expand(a, shape), pivots, b, options, whole and ops.expand(whole, shape))
end

---@param a Tensor
---@param b Tensor
---@param is_left boolean
local function check_sides(a, b, is_left)
  local rows, columns = matrix.sizes(b, "b")
  if matrix.order(a) ~= (is_left and rows or columns) then
    matrix.refuse("shapes %s and %s do not make a system", a.shape, b.shape)
  end
end

---@param factors Tensor
---@param pivots Tensor
local function check_pivots(factors, pivots)
  local wanted = matrix.batch(factors.shape, factors:size(-1))
  if check.shape_text(pivots.shape) ~= check.shape_text(wanted) then
    matrix.refuse("pivots has shape %s; it must be %s", pivots.shape, wanted)
  end
end

---Whether `b` is one vector, or has a vector for each matrix.
---@param a Tensor
---@param b Tensor
---@return boolean
local function has_vectors(a, b)
  local matrices, shape = core.shape(a), core.shape(b)
  local fits = #shape == #matrices - 1
  for d = 1, #shape do
    fits = fits and shape[d] == matrices[d]
  end
  return fits or #shape == 1
end

---@type Solver
local function by_matrix(lu, pivots, b, options, a)
  return ops.solve(lu, pivots, b, a, not options.left)
end

---@param a Tensor
---@param b Tensor
---@param options { left: boolean }
---@return Tensor
local function solve(a, b, options)
  local is_vector, is_left = has_vectors(a, b), options.left
  if is_vector then
    local shape = core.shape(b)
    table.insert(shape, is_left and #shape + 1 or #shape, 1)
    b = ops.view(b, shape)
  end
  check_sides(a, b, is_left)
  local lu, pivots = ops.lu(core.detach(a))
  local x = broadcasting(by_matrix, lu, pivots, is_left and b or H(b), options, a)
  if is_vector then return ops.select(is_left and x or x:conj(), -1, 1) end
  return is_left and x or H(x)
end

---@type fun(a: Tensor, b: Tensor, options: { left: boolean? }?): Tensor
M.solve = define("solve", "a b", { left = true }, solve)

---@param a Tensor
---@return Tensor
local function invert(a)
  matrix.order(a)
  local lu, pivots = ops.lu(core.detach(a))
  return ops.inv(lu, pivots, nil, a, false)
end

---@type fun(a: Tensor): Tensor
M.inv = define("inv", "a", {}, invert)

---@type Solver
local function by_triangle(a, _, b, options)
  if options.left then return ops.solve_triangular(a, b, options.upper, options.unitriangular) end
  return ops.solve_triangular(T(a), b, not options.upper, options.unitriangular)
end

---@type fun(a: Tensor, b: Tensor, options: { upper: boolean, left: boolean?, unitriangular: boolean? }): Tensor
M.solve_triangular = define(
  "solve_triangular",
  "a b",
  { upper = { "boolean" }, left = true, unitriangular = false },
  function(a, b, options)
    if options.upper == nil then matrix.refuse "needs { upper = true } or { upper = false }" end
    check_sides(a, b, options.left)
    if options.left then return broadcasting(by_triangle, a, nil, b, options) end
    return T(broadcasting(by_triangle, a, nil, T(b), options))
  end
)

---@type Solver
local function by_lu(lu, pivots, b, options)
  return ops.lu_solve(lu, pivots, b, options.adjoint == options.left)
end

---@type fun(lu: Tensor, pivots: Tensor, b: Tensor, options: { left: boolean?, adjoint: boolean? }?): Tensor
M.lu_solve = define(
  "lu_solve",
  "lu pivots b",
  { left = true, adjoint = false },
  function(lu, pivots, b, options)
    check_sides(lu, b, options.left)
    check_pivots(lu, pivots)
    if options.left then return broadcasting(by_lu, lu, pivots, b, options) end
    return H(broadcasting(by_lu, lu, pivots, H(b), options))
  end
)

---@type Solver
local function by_cholesky(factor, _, b, options)
  local lower, upper = factor, H(factor)
  if options.upper then
    lower, upper = upper, lower
  end
  return ops.solve_triangular(upper, ops.solve_triangular(lower, b, false, false), true, false)
end

---@type fun(b: Tensor, factor: Tensor, options: { upper: boolean? }?): Tensor
M.cholesky_solve = define(
  "cholesky_solve",
  "b factor",
  { upper = false },
  function(b, factor, options)
    check_sides(factor, b, true)
    return broadcasting(by_cholesky, factor, nil, b, options)
  end
)

---@type fun(factor: Tensor, options: { upper: boolean? }?): Tensor
M.cholesky_inverse = define(
  "cholesky_inverse",
  "factor",
  { upper = false },
  function(factor, options)
    local identity =
      ops.expand(matrix.identity(factor, matrix.order(factor, "factor")), factor.shape)
    local inverse =
      ops.solve_triangular(options.upper and H(factor) or factor, identity, false, false)
    return H(inverse):matmul(inverse)
  end
)

---@type Solver
local function by_ldl(ld, pivots, b, options) return ops.ldl_solve(ld, pivots, b, options.hermitian) end

---@type fun(ld: Tensor, pivots: Tensor, b: Tensor, options: { hermitian: boolean? }?): Tensor
M.ldl_solve = define(
  "ldl_solve",
  "ld pivots b",
  { hermitian = false },
  function(ld, pivots, b, options)
    check_sides(ld, b, true)
    check_pivots(ld, pivots)
    return broadcasting(by_ldl, ld, pivots, b, options)
  end
)

---@param a Tensor
---@param count integer
---@return Tensor square whose rows are the first `count` dimensions
---@return integer[] rest of the shape
local function as_square(a, count)
  local shape, sizes = a.shape, { 1, 1 }
  for d, size in ipairs(shape) do
    local side = d <= count and 1 or 2
    sizes[side] = sizes[side] * size
  end
  if count > #shape or sizes[1] ~= sizes[2] then
    matrix.refuse(
      "the first %d dimensions of %s must hold as many elements as the rest",
      count,
      shape
    )
  end
  return ops.reshape(a, sizes), { unpack(shape, count + 1) }
end

---@type fun(a: Tensor, options: { ind: integer? }?): Tensor
M.tensorinv = define("tensorinv", "a", { ind = { "size", 2 } }, function(a, options)
  local square, shape = as_square(a, options.ind)
  return ops.reshape(invert(square), table.move(a.shape, 1, options.ind, #shape + 1, shape))
end)

---@type fun(a: Tensor, b: Tensor, options: { dims: integer[]? }?): Tensor
M.tensorsolve = define("tensorsolve", "a b", { dims = { "shape", {} } }, function(a, b, options)
  local order, is_moved = {}, {}
  for _, dim in ipairs(options.dims) do
    is_moved[check.position("linalg", "dimension", dim, a.ndim)] = true
  end
  for d = 1, a.ndim do
    if not is_moved[d] then order[#order + 1] = d end
  end
  table.move(options.dims, 1, #options.dims, #order + 1, order)
  local square, shape = as_square(ops.permute(a, order), b.ndim)
  return ops.reshape(solve(square, b:flatten(), { left = true }), shape)
end)

return M
