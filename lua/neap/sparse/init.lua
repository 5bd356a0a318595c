-- Sparse matrices, by the names of torch.sparse, and their solvers and files, by SciPy's. All are
-- read on first use.
local later = require "neap.base.later"

---@class neap.sparse: neap.sparse.products, neap.sparse.solvers, neap.sparse.market
---@field spdiags fun(diagonals: Tensor, offsets: Tensor|integer[], size: integer[], options: { layout: SparseLayout? }?): SparseMatrix
local sparse = {}

later(sparse, "neap.sparse.algebra", "mm addmm sampled_addmm")
later(sparse, "neap.sparse.create", "spdiags")
later(sparse, "neap.sparse.solvers", "cg bicgstab gmres")
later(sparse, "neap.sparse.market", "mmread mmwrite")

return sparse
