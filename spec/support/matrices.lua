-- Matrices for the specs of linear algebra. They are made on the CPU, in float64 or complex128.
local neap = require "neap"

local matrices = {}

function matrices.random(shape, is_complex)
  local real = neap.randn(shape, { dtype = "float64" })
  return is_complex and neap.complex(real, neap.randn_like(real)) or real
end

-- A complex one has a phase in each row, and its conjugate in the same column.
function matrices.hilbert(shape, is_complex)
  local rows = neap.arange(1, shape[#shape - 1], { dtype = "float64" }):unsqueeze(2)
  local columns = neap.arange(1, shape[#shape], { dtype = "float64" })
  local a = 1 / (rows + columns - 1)
  return (is_complex and neap.polar(a, rows - columns) or a):expand(shape)
end

-- Of about half the full rank. Its elements are whole, so no dtype rounds them.
function matrices.deficient(shape, is_complex)
  local rows, columns = shape[#shape - 1], shape[#shape]
  local rank = math.floor(math.min(rows, columns) / 2)
  local function whole(...) return neap.randint(-3, 3, { ... }):to "float64" end
  local a = (whole(rows, 1, rank) * whole(columns, rank)):sum(-1)
  return (is_complex and neap.complex(a, 2 * a) or a):expand(shape)
end

-- About half its columns are 0.
function matrices.gapped(shape, is_complex)
  return matrices.random(shape, is_complex) * neap.randint(0, 1, { shape[#shape] })
end

-- All its singular values are equal.
function matrices.unitary(shape, is_complex)
  return (neap.linalg.qr(matrices.random(shape, is_complex)))
end

function matrices.hermitian(a) return (a + a:adjoint()) / 2 end

function matrices.definite(a)
  return a:matmul(a:adjoint()) + neap.eye(a:size(-2), { dtype = a.dtype, device = a.device })
end

return matrices
