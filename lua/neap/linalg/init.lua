-- Dense linear algebra. The code is read on first use.
local later = require "neap.base.later"

---@class neap.linalg: neap.linalg.solve, neap.linalg.determinant, neap.linalg.factor, neap.linalg.least_squares, neap.linalg.functions, neap.linalg.norms, neap.linalg.products
local linalg = {}

for part, names in pairs {
  solve = [[
    solve solve_triangular inv lu_solve cholesky_solve cholesky_inverse ldl_solve tensorinv tensorsolve
  ]],
  determinant = "det slogdet logdet",
  factor = [[
    lu lu_factor lu_unpack cholesky ldl_factor qr geqrf householder_product ormqr
    svd svdvals svd_lowrank pca_lowrank eigh eigvalsh eig eigvals
  ]],
  least_squares = "pinv lstsq matrix_rank",
  functions = "matrix_power matrix_exp matrix_sqrth polar",
  norms = "vector_norm matrix_norm norm cond",
  products = "multi_dot vecdot cross vander",
} do
  later(linalg, "neap.linalg." .. part, names)
end

return linalg
