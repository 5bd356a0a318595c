-- Gives the primitives of linear algebra their gradient rules, and returns `core.ops`.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local matrix = require "neap.linalg.matrix"
local rule = require "neap.ops.rule"

local ops, H, T, cut = core.ops, matrix.adjoint, matrix.transpose, matrix.cut
local STRICTLY_LOWER = { diagonal = -1 }

rule.last "geqrf ldl_factor ldl_solve squarings"

---x·(upperᴴ)⁻¹
---@param x Tensor
---@param upper Tensor
---@return Tensor
local function over_adjoint(x, upper) return H(ops.solve_triangular(upper, H(x), true, false)) end

---The rows of `x` as the pivots leave them, or with `undoes`, as they were before.
---@param x Tensor
---@param pivots Tensor
---@param undoes boolean
---@return Tensor
local function permuted(x, pivots, undoes)
  local order = ops.pivot_order(pivots, x:size(-2))
  if undoes then order = order:argsort(-1) end
  return ops.gather(ops.expand(order:unsqueeze(-1), x.shape), x, -2)
end

---@param g Tensor
---@param lu Tensor
---@param pivots Tensor
---@return Tensor
local function lu_gradient(g, lu, pivots)
  local rows, columns = matrix.sizes(lu)
  local inner = math.min(rows, columns)
  local lower, upper = matrix.triangles(lu)
  local by_lower = H(lower):matmul(cut(g, -1, inner):tril(STRICTLY_LOWER))
  local by_upper = cut(g, -2, inner):triu():matmul(H(upper))
  local _, extra = cut(g, rows < columns and -1 or -2, inner)
  local top, bottom = cut(lower, -2, inner)
  local left, right = cut(upper, -1, inner)
  if rows ~= columns then
    local through = rows < columns and extra:matmul(H(right)) or H(bottom):matmul(extra)
    by_lower, by_upper = by_lower - through, by_upper - through
  end
  local x = by_lower:tril(STRICTLY_LOWER) + by_upper:triu()
  if rows <= columns then
    x = ops.solve_triangular(
      H(top),
      ops.cat({ over_adjoint(x, left), rows < columns and extra or nil }, -1),
      true,
      true
    )
  else
    x = over_adjoint(ops.cat({ ops.solve_triangular(H(top), x, true, true), extra }, -2), left)
  end
  return permuted(x, pivots, true)
end

rule.each("lu", lu_gradient)
rule.each("lu_factor", lu_gradient)

---The gradient of a system's matrix, from that of its right-hand sides.
---@param b_grad Tensor
---@param x Tensor
---@param adjoint boolean
---@return Tensor
local function of_system(b_grad, x, adjoint)
  return adjoint and (-x):matmul(H(b_grad)) or (-b_grad):matmul(H(x))
end

rule.all("lu_solve", function(g, wanted, lu, pivots, x, adjoint)
  local b_grad = ops.lu_solve(lu, pivots, g, not adjoint)
  if not wanted[1] then return nil, nil, b_grad end
  local lower, upper = matrix.triangles(lu)
  local whole = permuted(of_system(b_grad, x, adjoint), pivots, false)
  return whole:matmul(H(upper)):tril(STRICTLY_LOWER) + H(lower):matmul(whole):triu(), nil, b_grad
end)

rule.all("solve", function(g, wanted, lu, pivots, a, x, adjoint)
  local b_grad = ops.solve(lu, pivots, g, a, not adjoint)
  return nil, nil, b_grad, wanted[4] and of_system(b_grad, x, adjoint)
end)

rule.all(
  "inv",
  function(g, x, adjoint) return nil, nil, nil, of_system(H(x):matmul(g), x, adjoint) end
)

rule.all("solve_triangular", function(g, wanted, a, x, upper, unit)
  local b_grad = ops.solve_triangular(H(a), g, not upper, unit)
  if not wanted[1] then return nil, b_grad end
  local whole, skipped = of_system(b_grad, x, false), unit and 1 or 0
  return upper and whole:triu { diagonal = skipped } or whole:tril { diagonal = -skipped }, b_grad
end)

---The Hermitian matrix with the lower triangle of `x`.
---@param x Tensor
---@return Tensor
local function mirrored(x)
  local below = x:tril(STRICTLY_LOWER)
  return ops.where(matrix.on_diagonal(x, x:size(-1)), x:real(), below + H(below))
end

-- Like that of `eigh`, this gradient is Hermitian, although only one triangle is read.
rule.each("cholesky", function(g, l)
  local upper = H(l)
  return over_adjoint(
    ops.solve_triangular(upper, mirrored(upper:matmul(g)) / 2, true, false),
    upper
  )
end)

rule.each("qr", function(gs, q, r)
  local rows, columns, q_grad, r_grad = q:size(-2), r:size(-1), gs[1], gs[2]
  if q:size(-1) > columns then
    matrix.refuse "the complete Q of a tall matrix is not unique, so it has no gradient"
  end
  local inner = (r_grad and r_grad:matmul(H(r)) or 0) - (q_grad and H(q):matmul(q_grad) or 0)
  if rows >= columns then return over_adjoint(q:matmul(mirrored(H(inner))) + (q_grad or 0), r) end
  local skew = (H(inner) - inner):tril()
  skew = ops.where(matrix.on_diagonal(q, rows), skew / 2, skew)
  local left = over_adjoint(skew, (cut(r, -1, rows)))
  return q:matmul(left:pad(-1, 0, columns - rows) + (r_grad or 0))
end)

---x[i][j] / (values[j] - values[i]), and 0 on the diagonal.
---@param x Tensor
---@param values Tensor
---@return Tensor
local function over_gaps(x, values)
  local is_on = matrix.on_diagonal(x, x:size(-1))
  return ops.where(is_on, 0, x / ops.where(is_on, 1, values:unsqueeze(-2) - values:unsqueeze(-1)))
end

---@param x Tensor
---@return Tensor
local function skewed(x) return x - H(x) end

---left·diag(values)·right
---@param left Tensor
---@param values Tensor
---@param right Tensor
---@return Tensor
local function recomposed(left, values, right) return (left * values:unsqueeze(-2)):matmul(right) end

rule.each("svdvals", function(g, a)
  local _, u, vh = ops.svd(a, false)
  return recomposed(u, g, vh)
end)

---The gradient of a matrix with no fewer rows than columns, from those of its reduced factors.
---@param s Tensor
---@param u Tensor
---@param vh Tensor
---@param s_grad Tensor|false
---@param u_grad Tensor|false
---@param vh_grad Tensor|false
---@return Tensor
local function svd_gradient(s, u, vh, s_grad, u_grad, vh_grad)
  local along = u_grad and H(u):matmul(u_grad)
  local left, right = along and skewed(along), vh_grad and skewed(vh:matmul(H(vh_grad)))
  -- Squares of the values themselves could leave the range of floats.
  local unit = s:numel() > 0 and ops.narrow(s:detach(), -1, 1, 1, 1) or s:detach()
  unit = ops.where(unit:eq(0), 1, unit)
  local t = s / unit
  local turns = (left and left * t:unsqueeze(-2) or 0) + (right and right * t:unsqueeze(-1) or 0)
  local inner = over_gaps(turns --[[@as Tensor]], t * t) / unit:unsqueeze(-1)
  if s_grad then inner = inner + s_grad:diag_embed() end
  if left and right and dtype.is_complex(u.dtype) then
    inner = inner + (ops.diagonal(left) / (2 * s)):diag_embed()
  end
  local x = u:matmul(inner)
  if along and u:size(-2) > u:size(-1) then x = x + (u_grad - u:matmul(along)) / s:unsqueeze(-2) end
  return x:matmul(vh)
end

rule.each("svd", function(gs, s, u, vh)
  local count, is_wide = s:size(-1), u:size(-2) < vh:size(-1)
  local u_grad, vh_grad = gs[2] and cut(gs[2], -1, count), gs[3] and cut(gs[3], -2, count)
  u, vh = cut(u, -1, count), cut(vh, -2, count)
  if not (u_grad or vh_grad) then return recomposed(u, gs[1], vh) end
  if not is_wide then return svd_gradient(s, u, vh, gs[1], u_grad, vh_grad) end
  return T(svd_gradient(s, T(vh), T(u), gs[1], vh_grad and T(vh_grad), u_grad and T(u_grad)))
end)

rule.each("eigvalsh", function(g, a)
  local _, v = ops.eigh(a)
  return recomposed(v, g, H(v))
end)

rule.each("eigh", function(gs, w, v)
  if not gs[2] then return recomposed(v, gs[1], H(v)) end
  local inner = over_gaps(skewed(H(v):matmul(gs[2])) / 2, w)
  return v:matmul(gs[1] and inner + gs[1]:diag_embed() or inner):matmul(H(v))
end)

---@param w Tensor
---@param v Tensor
---@param w_grad Tensor|false
---@param v_grad Tensor|false
---@return Tensor
local function eig_gradient(w, v, w_grad, v_grad)
  local vh, inner = H(v), w_grad and w_grad:diag_embed() or 0
  if v_grad then
    local along = vh:matmul(v_grad) -- less what would only change the vectors' lengths
    along = along - vh:matmul(v * ops.diagonal(along):real():unsqueeze(-2))
    inner = inner + over_gaps(along, w:conj())
  end
  local lu, pivots = ops.lu(v:detach())
  return ops.solve(lu, pivots, ops.matmul(inner, vh, nil, 1), v, true)
end

rule.each("eig", function(gs, w, v) return eig_gradient(w, v, gs[1], gs[2]) end)

rule.each("eigvals", function(g, a)
  local w, v = ops.eig(a)
  return eig_gradient(w, v, g, false)
end)

return ops
