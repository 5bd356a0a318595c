-- Samples, as in spec/samples, of the functions that are no methods: linalg, fft, special and
-- distributions. Each gives only what its inputs settle, so no sign or phase of a vector.
local input = require "spec.support.input"
local neap = require "neap"

local distributions, fft, linalg = neap.distributions, neap.fft, neap.linalg
local x = input.values

local function regular(shape)
  return x(shape, { edit = function(a) a:diagonal({ dim1 = -2, dim2 = -1 }):add_(7) end })
end

local function positive(shape) return x(shape, { low = 0.2, high = 0.8 }) end

local function definite(a) return a:matmul(a:adjoint()) end

local function real(z) return neap.view_as_real(z) end

local family = { name = "the numerical library" }

local function add(name, call, ...)
  local op = { name = name, call = call, samples = { ... }, dtypes = "float64", slack = 1000 }
  op.derivatives, family[#family + 1] = 2, op
  return op
end

for name in ("inv det slogdet cond pinv polar matrix_exp svdvals lu qr"):gmatch "%S+" do
  add("linalg." .. name, linalg[name], { regular { 3, 3 } }, { regular { 2, 2, 2 } })
end

for name, call in pairs {
  solve = linalg.solve,
  lstsq = function(a, b) return (linalg.lstsq(a, b)) end,
  solve_triangular = function(a, b) return linalg.solve_triangular(a, b, { upper = true }) end,
  cholesky_solve = function(a, b) return linalg.cholesky_solve(b, linalg.cholesky(definite(a))) end,
  lu_solve = function(a, b)
    local lu, pivots = linalg.lu_factor(a)
    return linalg.lu_solve(lu, pivots, b)
  end,
  ["solve of complex numbers"] = function(a, b)
    return real(linalg.solve(neap.complex(a, a:sin()), neap.complex(b, b)))
  end,
} do
  add(
    "linalg." .. name,
    call,
    { regular { 3, 3 }, x { 3, 2 } },
    { regular { 2, 2 }, x { 3, 2, 1 } }
  )
end

add("linalg.ldl_solve", function(a, b)
  local ld, pivots = linalg.ldl_factor(definite(a))
  return linalg.ldl_solve(ld, pivots, b)
end, { regular { 3, 3 }, x { 3, 2 } }).derivatives =
  0

add("linalg.matrix_rank", linalg.matrix_rank, { x { 3, 2 } }).derivatives = 0

add("linalg.geqrf", linalg.geqrf, { x { 3, 2 } }).derivatives = 0

add("linalg.svd", function(a)
  local u, s, vh = linalg.svd(a, { full_matrices = false })
  return u:square(), s, vh:square()
end, { x { 3, 2 } }, { x { 2, 2, 3 } })

add("linalg.eigh", function(a)
  local w, v = linalg.eigh(definite(a))
  return w, v:square(), linalg.eigvalsh(definite(a))
end, { x { 3, 3 } })

add("linalg.eig", function(a)
  local w, v = linalg.eig(a)
  return (v:abs() * w:abs()):sum(-1), linalg.eigvals(a):abs():sum()
end, { x { 3, 3 } })

for name in ("fft ifft2 rfft rfftn ihfft"):gmatch "%S+" do
  add("fft." .. name, function(a) return real(fft[name](a)) end, { x { 2, 5 } }, { x { 4, 2 } })
end

for name in ("irfft hfft2"):gmatch "%S+" do
  local function call(re, im) return fft[name](neap.complex(re, im)) end
  add("fft." .. name, call, { x { 2, 3 }, x { 2, 3 } })
end

for name in
  ("gamma digamma erfcx erfinv log_ndtr ndtri bessel_j0 bessel_y1 i0 i1e airy_ai"):gmatch "%S+"
do
  add("special." .. name, neap.special[name], { positive { 3 } }, { positive {} })
end

add("special.betaln", neap.special.betaln, { positive { 2, 1 }, positive { 3 } })

for name in ("Normal Gamma Beta"):gmatch "%S+" do
  add("distributions." .. name, function(a, b, value)
    local law = distributions[name](a, b)
    return law:log_prob(value), law:entropy()
  end, { positive { 2 }, positive {}, positive { 3, 2 } })
end

return family
