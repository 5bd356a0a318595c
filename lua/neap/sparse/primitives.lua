-- The three products of src/ops/sparse.c, on real or complex values. The gradients of each are
-- products of the same three kinds.
local Pattern = require "neap.sparse.pattern"
local core = require "neap.core"
local parts = require "neap.ops.complex.parts"
local rule = require "neap.ops.rule"

local ops = core.ops

local primitives = {}

---A product that is linear in each of two operands, from its form for real ones.
---@param real fun(a: Tensor, b: Tensor): Tensor
---@param a Tensor
---@param b Tensor
---@return Tensor
local function bilinear(real, a, b)
  local a_re, a_im = parts.split(a)
  local b_re, b_im = parts.split(b)
  local re = real(a_re, b_re)
  if not a_im then return b_im and parts.join(re, real(a, b_im)) or re end
  if not b_im then return parts.join(re, real(a_im, b)) end
  return parts.join(re - real(a_im, b_im), real(a_re, b_im) + real(a_im, b_re))
end

---The transpose of a matrix, with its values in their new order.
---@param pattern SparsePattern
---@param values Tensor
---@return SparsePattern
---@return Tensor
function primitives.transposed(pattern, values)
  local twin, order = pattern:transposed()
  return twin, ops.gather(order, values, -1)
end

---A sparse matrix times dense ones.
---@param x Tensor [..., width, N]
---@param pattern SparsePattern
---@param values Tensor
---@return Tensor
function primitives.times(x, pattern, values)
  local starts, rows, columns = pattern:inputs()
  return bilinear(
    function(a, b) return ops.sparse_mm(starts, rows, columns, a, b, pattern.key, pattern:longest()) end,
    values,
    x
  )
end

---The values of a·bᵀ at a pattern's entries.
---@param pattern SparsePattern
---@param a Tensor [..., height, D]
---@param b Tensor [..., width, D]
---@return Tensor
function primitives.sampled(pattern, a, b)
  local starts, rows, columns = pattern:inputs()
  return bilinear(
    function(x, y) return ops.sampled_mm(starts, rows, columns, x, y, pattern.key) end,
    a,
    b
  )
end

---The values of the product of two sparse matrices at the entries of `at`.
---@param at SparsePattern
---@param a SparsePattern
---@param a_values Tensor
---@param b SparsePattern
---@param b_values Tensor
---@return Tensor
function primitives.masked(at, a, a_values, b, b_values)
  local a1, a2, a3 = a:inputs()
  local b1, b2, b3 = b:inputs()
  local c1, c2, c3 = at:inputs()
  return bilinear(
    function(x, y)
      return ops.masked_mm(a1, a2, a3, b1, b2, b3, c1, c2, c3, x, y, b.width, a.key, b.key, at.key)
    end,
    a_values,
    b_values
  )
end

local find, times, masked, transposed =
  Pattern.find, primitives.times, primitives.masked, primitives.transposed

rule.each(
  "sparse_mm",
  false,
  false,
  false,
  function(g, starts, rows, columns, x, key) return ops.sampled_mm(starts, rows, columns, g, x, key) end,
  function(g, starts, rows, columns, values, x_shape, key)
    return times(g, transposed(find(key, x_shape[#x_shape - 1], starts, rows, columns), values))
  end
)

rule.each(
  "sampled_mm",
  false,
  false,
  false,
  function(g, starts, rows, columns, b, key)
    return times(b, find(key, b:size(-2), starts, rows, columns), g)
  end,
  function(g, starts, rows, columns, a, b_shape, key)
    return times(a, transposed(find(key, b_shape[#b_shape - 1], starts, rows, columns), g))
  end
)

-- stylua: ignore
rule.each("masked_mm", false, false, false, false, false, false, false, false, false,
  function(g, a_starts, a_rows, a_columns, b_starts, b_rows, b_columns, starts, rows, columns,
           b, width, a_key, b_key, key)
    local left = find(a_key, #b_starts - 1, a_starts, a_rows, a_columns)
    local right = find(b_key, width, b_starts, b_rows, b_columns)
    return masked(left, find(key, width, starts, rows, columns), g, transposed(right, b))
  end,
  function(g, a_starts, a_rows, a_columns, b_starts, b_rows, b_columns, starts, rows, columns,
           a, width, a_key, b_key, key)
    local left, values = transposed(find(a_key, #b_starts - 1, a_starts, a_rows, a_columns), a)
    local right = find(b_key, width, b_starts, b_rows, b_columns)
    return masked(right, left, values, find(key, width, starts, rows, columns), g)
  end
)

return primitives
