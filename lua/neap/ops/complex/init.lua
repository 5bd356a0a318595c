-- The ops that are particular to complex numbers. The other primitives reach `formulas`, which is
-- read when one first meets such a number.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.complex
local M = {}

core.set_complex(function(...) return require "neap.ops.complex.formulas"(...) end)

---@param x Tensor
---@return boolean
local function is_complex(x) return dtype.is_complex(core.dtype(x)) end

---A view with a last dimension of 2: the real part, and the imaginary one.
---@type fun(x: Tensor): Tensor
M.view_as_real = ops.view_as_real

---@type fun(x: Tensor): Tensor
M.view_as_complex = ops.view_as_complex

-- So a gradient is dL/d(re) + i dL/d(im), as in PyTorch.
rule.each("view_as_real", function(g) return ops.as_complex(g) end)
rule.each("view_as_complex", function(g) return ops.view_as_real(g) end)
rule.each("as_complex", function(g) return ops.view_as_real(g) end)

---Defines a function of two real tensors, which give the parts of its result.
---@param name string
---@param signature string
---@param formula fun(a: Tensor, b: Tensor): Tensor, Tensor
---@return fun(a: Tensor, b: Tensor): Tensor
local function from_reals(name, signature, formula)
  return define(name, signature, {}, function(a, b)
    if a.dtype ~= b.dtype or (a.dtype ~= "float32" and a.dtype ~= "float64") then
      check.fail(name, "got %s and %s; both must be float32, or both float64", a.dtype, b.dtype)
    end
    return require("neap.ops.complex.parts").join(formula(a, b))
  end)
end

M.complex = from_reals("complex", "real imag", function(re, im) return re, im end)

M.polar = from_reals(
  "polar",
  "abs angle",
  function(size, angle) return size * angle:cos(), size * angle:sin() end
)

---A view of the real parts; `x` itself if it is real.
---@type fun(x: Tensor): Tensor
M.real = define(
  "real",
  "x",
  {},
  function(x) return is_complex(x) and ops.select(ops.view_as_real(x), -1, 1) or x end
)

---A view of the imaginary parts.
---@type fun(x: Tensor): Tensor
M.imag = define("imag", "x", {}, function(x) return ops.select(ops.view_as_real(x), -1, 2) end)

---A copy with the imaginary parts negated; `x` itself if it is real.
---@type fun(x: Tensor): Tensor
M.conj = define(
  "conj",
  "x",
  {},
  function(x) return is_complex(x) and require("neap.ops.complex.parts").conj(x) or x end
)

---The conjugate transpose of the last two dimensions.
---@type fun(x: Tensor): Tensor
M.adjoint = define("adjoint", "x", {}, function(x)
  if x.ndim == 1 then
    check.fail(
      "adjoint",
      "x has shape %s; it needs 2 dimensions or more",
      check.shape_text(x.shape)
    )
  end
  return x.ndim == 0 and M.conj(x) or ops.transpose(M.conj(x), -2, -1)
end)

---The argument, from -π to π.
---@type fun(x: Tensor): Tensor
M.angle = define("angle", "x", {}, function(x)
  if is_complex(x) then return ops.atan2(M.imag(x), M.real(x)) end
  return ops.atan2(0, ops.where(x:eq(0), 1, x))
end)

---x / |x|, and 0 at 0.
---@type fun(x: Tensor): Tensor
M.sgn = define("sgn", "x", {}, function(x)
  if not is_complex(x) then return ops.sign(x) end
  local is_zero = x:eq(0)
  return ops.where(is_zero, 0, x / ops.where(is_zero, 1, x:abs()))
end)

---Where the imaginary part is 0.
---@type fun(x: Tensor): Tensor
M.isreal = define(
  "isreal",
  "x",
  {},
  function(x) return is_complex(x) and M.imag(x):eq(0) or ops.full(true, "bool", x.device, x.shape) end
)

---@type fun(x: Tensor): boolean
M.is_complex = define("is_complex", "x", {}, is_complex)

return M
