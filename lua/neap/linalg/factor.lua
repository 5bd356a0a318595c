-- Factorisations, and the functions that expand their packed forms.
local check = require "neap.base.check"
local core = require "neap.core"
local matrix = require "neap.linalg.matrix"
local neap = require "neap.ops"
local ops = require "neap.linalg.primitives"

local define, cut, H = matrix.define, matrix.cut, matrix.adjoint

---@class neap.linalg.factor
local M = {}

---Where this holds, vectors that the gradient will need are found along with the values.
---@param a Tensor
---@return boolean
local function flows(a) return core.requires_grad(a) and (core.modes()) end

---@param lu Tensor
---@param pivots Tensor
---@return Tensor permutation
---@return Tensor lower
---@return Tensor upper
local function unpack_lu(lu, pivots)
  local rows, columns = matrix.sizes(lu, "lu")
  local wanted = matrix.batch(lu.shape, math.min(rows, columns))
  if check.shape_text(pivots.shape) ~= check.shape_text(wanted) then
    matrix.refuse("pivots has shape %s; it must be %s", pivots.shape, wanted)
  end
  local sources = ops.pivot_order(pivots, rows):unsqueeze(-2)
  return sources:eq(ops.ramp(1, 1, "int64", lu.device, rows, 1)):to(lu.dtype), matrix.triangles(lu)
end

---@type fun(a: Tensor): Tensor, Tensor, Tensor
M.lu = define("lu", "a", {}, function(a) return unpack_lu(ops.lu(a)) end)

---@type fun(a: Tensor): Tensor, Tensor
M.lu_factor = define("lu_factor", "a", {}, function(a) return ops.lu_factor(a) end)

---@type fun(lu: Tensor, pivots: Tensor): Tensor, Tensor, Tensor
M.lu_unpack = define("lu_unpack", "lu pivots", {}, unpack_lu)

---@type fun(a: Tensor, options: { upper: boolean? }?): Tensor
M.cholesky = define("cholesky", "a", { upper = false }, function(a, options)
  if not options.upper then return ops.cholesky(a) end
  matrix.order(a)
  return matrix.transpose(ops.cholesky(matrix.transpose(a)))
end)

---@type fun(a: Tensor, options: { hermitian: boolean? }?): Tensor, Tensor
M.ldl_factor = define(
  "ldl_factor",
  "a",
  { hermitian = false },
  function(a, options) return ops.ldl_factor(a, options.hermitian) end
)

---@type fun(a: Tensor, options: { mode: "reduced"|"complete"|"r"? }?): Tensor, Tensor
M.qr = define("qr", "a", { mode = "reduced" }, function(a, options)
  local mode, rows, columns = options.mode, matrix.sizes(a)
  if mode ~= "reduced" and mode ~= "complete" and mode ~= "r" then
    matrix.refuse("mode is %s; it must be 'reduced', 'complete' or 'r'", check.describe(mode))
  end
  if mode == "r" then
    local r = flows(a) and select(2, ops.qr(a, false))
      or cut(ops.geqrf(a), -2, math.min(rows, columns)):triu()
    return ops.empty(a.dtype, a.device, 0), r
  end
  local q, r = ops.qr(a, mode == "complete")
  if mode == "complete" and columns == 0 then return matrix.identities(a, rows), ops.clone(a) end
  return q, r
end)

---@type fun(a: Tensor): Tensor, Tensor
M.geqrf = define("geqrf", "a", {}, function(a) return ops.geqrf(a) end)

---The product of the reflectors is I - v·t·vᴴ, where t is triangular.
---@param a Tensor
---@param tau Tensor
---@return Tensor v
---@return Tensor t
local function block_reflector(a, tau)
  local rows, columns = matrix.sizes(a)
  local count = tau.ndim > 0 and tau:size(-1) or math.huge
  local fits = check.shape_text(tau.shape) == check.shape_text(matrix.batch(a.shape, count))
  if not fits or count > math.min(rows, columns) then
    matrix.refuse("tau has shape %s, which does not fit reflectors of shape %s", tau.shape, a.shape)
  end
  local v = matrix.triangles((cut(a, -1, count)))
  return v, ops.solve_triangular(tau:unsqueeze(-1) * H(v):matmul(v), tau:diag_embed(), true, true)
end

---@type fun(a: Tensor, tau: Tensor): Tensor
M.householder_product = define("householder_product", "a tau", {}, function(a, tau)
  local rows, columns = matrix.sizes(a)
  if rows < columns then matrix.refuse("a has shape %s; it may not be wider than tall", a.shape) end
  local v, t = block_reflector(a, tau)
  return matrix.identity(a, rows, columns) - v:matmul(t:matmul(H((cut(v, -2, columns)))))
end)

---@type fun(a: Tensor, tau: Tensor, other: Tensor, options: { left: boolean?, transpose: boolean? }?): Tensor
M.ormqr = define(
  "ormqr",
  "a tau other",
  { left = true, transpose = false },
  function(a, tau, other, options)
    matrix.sizes(other, "other")
    local v, t = block_reflector(a, tau)
    t = options.transpose and H(t) or t
    if options.left then return other - v:matmul(t:matmul(H(v):matmul(other))) end
    return other - other:matmul(v):matmul(t):matmul(H(v))
  end
)

---@type fun(a: Tensor, options: { full_matrices: boolean? }?): Tensor, Tensor, Tensor
M.svd = define("svd", "a", { full_matrices = true }, function(a, options)
  local s, u, vh = ops.svd(a, options.full_matrices)
  if options.full_matrices and core.numel(a) == 0 then
    return matrix.identities(a, a:size(-2)), s, matrix.identities(a, a:size(-1))
  end
  return u, s, vh
end)

---@type fun(a: Tensor): Tensor
M.svdvals = define(
  "svdvals",
  "a",
  {},
  function(a) return flows(a) and ops.svd(a, false) or ops.svdvals(a) end
)

---Halko, Martinsson and Tropp's method: an SVD within the span of a few random products.
---@param a Tensor
---@param options { q: integer?, niter: integer }
---@return Tensor u
---@return Tensor s
---@return Tensor v
local function svd_lowrank(a, options)
  local rows, columns = matrix.sizes(a)
  matrix.epsilon(a)
  local count = math.min(options.q or 6, rows, columns)
  local draws = neap.randn(columns, count, { dtype = a:real().dtype, device = a.device })
  local basis = ops.qr(a:matmul(draws:to(a.dtype)), false)
  for _ = 1, options.niter do
    basis = ops.qr(a:matmul((ops.qr(H(a):matmul(basis), false))), false)
  end
  local s, u, vh = ops.svd(H(basis):matmul(a), false)
  return basis:matmul(u), s, H(vh)
end

---@type fun(a: Tensor, options: { q: integer?, niter: integer? }?): Tensor, Tensor, Tensor
M.svd_lowrank = define("svd_lowrank", "a", { q = { "count" }, niter = { "count", 2 } }, svd_lowrank)

---@type fun(a: Tensor, options: { q: integer?, niter: integer?, center: boolean? }?): Tensor, Tensor, Tensor
M.pca_lowrank = define(
  "pca_lowrank",
  "a",
  { q = { "count" }, niter = { "count", 2 }, center = true },
  function(a, options)
    matrix.sizes(a)
    matrix.epsilon(a)
    return svd_lowrank(options.center and a - a:mean(-2, { keepdim = true }) or a, options)
  end
)

---@param a Tensor
---@param options { UPLO: string }
---@return Tensor with the triangle that is to be read below its diagonal
local function lower_of(a, options)
  if options.UPLO == "L" then return a end
  if options.UPLO ~= "U" then
    matrix.refuse("UPLO is %s; it must be 'L' or 'U'", check.describe(options.UPLO))
  end
  matrix.order(a)
  return H(a)
end

---@type fun(a: Tensor, options: { UPLO: "L"|"U"? }?): Tensor, Tensor
M.eigh = define(
  "eigh",
  "a",
  { UPLO = "L" },
  function(a, options) return ops.eigh(lower_of(a, options)) end
)

---@type fun(a: Tensor, options: { UPLO: "L"|"U"? }?): Tensor
M.eigvalsh = define(
  "eigvalsh",
  "a",
  { UPLO = "L" },
  function(a, options) return ((flows(a) and ops.eigh or ops.eigvalsh)(lower_of(a, options))) end
)

---@type fun(a: Tensor): Tensor, Tensor
M.eig = define("eig", "a", {}, function(a) return ops.eig(a) end)

---@type fun(a: Tensor): Tensor
M.eigvals = define(
  "eigvals",
  "a",
  {},
  function(a) return flows(a) and ops.eig(a) or ops.eigvals(a) end
)

return M
