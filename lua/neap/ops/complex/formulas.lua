-- What each primitive is on complex tensors: a formula of real ops, with the primitive's arguments.
-- Its results must have memory of their own. A primitive with no formula refuses them.
local check = require "neap.base.check"
local complex = require "neap.base.complex"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local parts = require "neap.ops.complex.parts"

local ops, in_place = core.ops, core.in_place
local as_complex, as_real = ops.as_complex, ops.view_as_real
local join, split = parts.join, parts.split

---@type table<string, function>
local formulas = {}

for _, family in ipairs {
  (require "neap.ops.complex.elementwise"),
  require("neap.ops.complex.reductions").primitives,
} do
  for name, formula in pairs(family) do
    formulas[name] = formula
  end
end

---@param a Tensor
---@param b Tensor?
local function check_alike(a, b)
  if not b or a.dtype == b.dtype then return end
  check.fail("neap", "the operands are %s and %s; they must have one dtype", a.dtype, b.dtype)
end

---A view with the two parts of each number side by side in a row.
---@param x Tensor
---@return Tensor
local function interleaved(x) return as_real(x):flatten(-2) end

-- One real product with no wasted work: the real part of each element of `a` meets a row of `b`, and
-- its imaginary part meets i times that row.
function formulas.matmul(a, b, bias, scale)
  check_alike(a, b)
  check_alike(a, bias)
  if
    a.ndim < 1
    or b.ndim < 2
    or a:size(-1) ~= b:size(-2)
    or bias and (bias.ndim ~= 1 or #bias ~= b:size(-1))
  then
    ops.matmul(a:real(), b:real(), bias and bias:real(), 1) -- raises, with the user's shapes
  end
  local re, im = split(b)
  local shape = b.shape
  shape[#shape - 1], shape[#shape] = 2 * shape[#shape - 1], 2 * shape[#shape]
  local rows = ops.view(ops.cat({ as_real(b), as_real(join(-im, re)) }, -2), shape)
  local product = ops.matmul(interleaved(a), rows, bias and interleaved(bias), scale)
  return as_complex(product:unflatten(-1, b:size(-1), 2))
end

function formulas.linear(x, weight, bias, scale)
  return formulas.matmul(x, ops.transpose(weight, -1, -2), bias, scale)
end

---@param ids Tensor
local function check_ids(ids)
  if parts.is_complex(ids) then
    check.fail("neap", "ids is %s; it must have an integer dtype, such as int64", ids.dtype)
  end
end

for _, name in ipairs { "gather", "gather_backward" } do
  formulas[name] = function(ids, x, ...)
    check_ids(ids)
    local re, im = split(x)
    return join(ops[name](ids, re, ...), ops[name](ids, im, ...))
  end
end

for _, name in ipairs { "scatter", "scatter_add" } do
  formulas[name] = function(ids, source, x, dim)
    check_ids(ids)
    check_alike(x, source)
    local a, b = split(source)
    local c, d = split(x)
    return join(ops[name](ids, a, c, dim), ops[name](ids, b, d, dim))
  end
  formulas[name .. "_"] = function(ids, source, x, dim)
    in_place.copy(x, ops[name](ids, source, x, dim))
  end
end

for _, name in ipairs { "unfold", "fold" } do
  formulas[name] = function(x, window)
    local re, im = split(x)
    return join(ops[name](re, window), ops[name](im, window))
  end
end

function formulas.ramp(first, step, kind, device, shape)
  return ops.cast(ops.ramp(first, step, dtype.real(kind), device, shape), kind)
end

-- The variance of a normal draw is shared between its parts.
for name, share in pairs { rand = 1, randn = math.sqrt(0.5) } do
  formulas[name] = function(key, draw, a, b, kind, shape)
    shape[#shape + 1] = 2
    return as_complex(ops[name](key, draw, a, b * share, dtype.real(kind), shape))
  end
end

-- The binding leaves the last three to Lua, as only Lua can make and read its complex numbers.

---@param data any
---@param part "re"|"im"
---@param depth integer
---@return any
local function parts_in(data, part, depth)
  if type(data) == "cdata" and not complex.is(data) then
    check.fail("tensor", "an element is a cdata, not a number")
  elseif type(data) ~= "table" or depth == 0 then
    return complex.is(data) and data[part] or part == "re" and data or 0
  end
  local copy = {}
  for key, entry in pairs(data) do
    copy[key] = parts_in(entry, part, depth - 1)
  end
  return copy
end

function formulas.from_table(data, kind)
  kind = kind or "complex64"
  if not dtype.is_complex(kind) then
    check.fail("tensor", "complex numbers do not fit in %s", kind)
  end
  local function part(name) return core.from_table(parts_in(data, name, 8), dtype.real(kind)) end
  return core.detach(join(part "re", part "im"))
end

---@param pairs_of any[]
---@param ndim integer
---@return any
local function numbers_in(pairs_of, ndim)
  if ndim == 0 then return complex.new(pairs_of[1], pairs_of[2]) end
  for i, entry in ipairs(pairs_of) do
    pairs_of[i] = numbers_in(entry, ndim - 1)
  end
  return pairs_of
end

function formulas.to_table(x) return numbers_in(core.to_table(as_real(x)), x.ndim) end

---@param value any
---@param kind string
---@param device string?
---@param shape integer[]?
---@return Tensor
local function filled(value, kind, device, shape)
  if not dtype.is_complex(kind) then
    check.fail("neap", "%s does not fit in %s", tostring(value), kind)
  end
  local x = ops.empty(kind, device, shape)
  in_place.copy(x:real(), value.re)
  in_place.copy(x:imag(), value.im)
  return x
end

---Calls an elementwise primitive with a tensor of no dimensions for each complex number.
---@param name string
---@param is_in_place boolean
---@param ... any
---@return Tensor
function formulas.with_numbers(name, is_in_place, ...)
  local mark, operands, device = core.mark(), { ... }, nil
  for _, x in ipairs(operands) do
    if check.is_sparse(x) then
      if x[name] and not is_in_place then return x[name](...) end
      check.fail(name, "each operand must be a tensor or a number, not %s", check.describe(x))
    elseif type(x) == "cdata" and not complex.is(x) then
      check.fail(name, "each operand must be a tensor or a number, not cdata")
    end
    device = device or check.is_tensor(x) and x.device
  end
  if name == "full" then
    local shape = type(operands[4]) == "table" and operands[4] or { select(4, ...) }
    return core.keep(mark, filled(operands[1], operands[2] or "complex64", operands[3], shape))
  end
  if not device then check.fail(name, "needs a tensor, and got only numbers") end
  for i, x in ipairs(operands) do
    if type(x) == "cdata" then
      operands[i] = filled(x, dtype.complex(parts.precision(...)), device)
    end
  end
  return core.keep(mark, (is_in_place and in_place or ops)[name](unpack(operands)))
end

---@param name string
---@param ... any
---@return any ...
return function(name, ...)
  if not formulas[name] then check.fail(name, "not defined for complex numbers") end
  return formulas[name](...)
end
