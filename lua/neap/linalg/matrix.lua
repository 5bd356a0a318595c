-- What the formulas of linear algebra share.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local ops = core.ops

local matrix = {}

---The gap above 1, in each dtype that can be factorised.
---@type table<string, number>
matrix.EPSILON = { float32 = 2 ^ -23, float64 = 2 ^ -52, complex64 = 2 ^ -23, complex128 = 2 ^ -52 }

---Defines `linalg.name`, whose products keep their precision under autocast.
---@param name string
---@param signature string
---@param options table<string, any>
---@param body function
---@return function
function matrix.define(name, signature, options, body)
  return define("linalg." .. name, signature, options, function(...)
    local _, autocast, is_float8 = core.modes()
    if autocast or is_float8 then return neap.autocast("float32", body, ...) end
    return body(...)
  end)
end

---@param format string
---@param ... any a table is a shape
---@return any never
function matrix.refuse(format, ...)
  local values = { ... }
  for i, value in ipairs(values) do
    if type(value) == "table" then values[i] = check.shape_text(value) end
  end
  check.fail("linalg", format, unpack(values))
end

---@param a Tensor
---@param what string?
---@return integer rows
---@return integer columns
function matrix.sizes(a, what)
  local shape = core.shape(a)
  if #shape < 2 then
    matrix.refuse("%s has shape %s; it needs at least 2 dimensions", what or "a", shape)
  end
  return shape[#shape - 1], shape[#shape]
end

---@param a Tensor
---@param what string?
---@return integer the size of its matrices, which must be square
function matrix.order(a, what)
  local rows, columns = matrix.sizes(a, what)
  if rows ~= columns then
    matrix.refuse("%s has shape %s; its matrices must be square", what or "a", a.shape)
  end
  return rows
end

---@param a Tensor
---@return number epsilon of its dtype, which must be one that can be factorised
function matrix.epsilon(a)
  return matrix.EPSILON[a.dtype]
    or matrix.refuse("a is %s; it must be float32, float64, complex64 or complex128", a.dtype)
end

---A shape with other sizes in place of its last two.
---@param shape integer[]
---@param ... integer
---@return integer[]
function matrix.batch(shape, ...)
  local sizes = { unpack(shape, 1, #shape - 2) }
  return table.move({ ... }, 1, select("#", ...), #sizes + 1, sizes)
end

---@param a Tensor
---@param b Tensor
---@return integer[]? shape of `a`, once the two batches are broadcast; none if they are the same
function matrix.broadcast(a, b)
  local first, second = core.shape(a), core.shape(b)
  local ndim, is_same = math.max(#first, #second), #first == #second
  for d = 1, ndim - 2 do
    is_same = is_same and first[d] == second[d]
  end
  if is_same then return end
  local shape = {}
  for d = 1, ndim do
    local own, other = first[d + #first - ndim] or 1, second[d + #second - ndim] or 1
    if d > ndim - 2 then other = 1 end
    if own ~= other and own ~= 1 and other ~= 1 then
      matrix.refuse("the batch dimensions of %s and %s do not broadcast", first, second)
    end
    shape[d] = own == 1 and other or own
  end
  return shape
end

---@param x Tensor
---@return Tensor
function matrix.transpose(x) return ops.transpose(x, -2, -1) end

---@param x Tensor
---@return Tensor
function matrix.adjoint(x)
  return ops.transpose(dtype.is_complex(core.dtype(x)) and x:conj() or x, -2, -1)
end

---@param like Tensor gives the device
---@param rows integer
---@param columns integer?
---@return Tensor mask of the main diagonal
function matrix.on_diagonal(like, rows, columns)
  local device = like.device
  return ops
    .ramp(0, 1, "int64", device, rows, 1)
    :eq(ops.ramp(0, 1, "int64", device, columns or rows))
end

---@param like Tensor gives the dtype and device
---@param rows integer
---@param columns integer?
---@return Tensor
function matrix.identity(like, rows, columns)
  return matrix.on_diagonal(like, rows, columns):to(like.dtype)
end

---An identity matrix for each one of `like`.
---@param like Tensor
---@param size integer
---@return Tensor
function matrix.identities(like, size)
  return ops.clone(ops.expand(matrix.identity(like, size), matrix.batch(like.shape, size, size)))
end

---The first `count` rows (-2) or columns (-1), and the rest.
---@param x Tensor
---@param dim integer
---@param count integer
---@return Tensor
---@return Tensor
function matrix.cut(x, dim, count)
  local size = x:size(dim)
  if count == size then return x, ops.narrow(x, dim, size + 1, 0, 1) end
  return ops.split(x, dim, count, size - count)
end

---The two triangles in packed LU factors.
---@param lu Tensor
---@return Tensor lower
---@return Tensor upper
function matrix.triangles(lu)
  local rows, columns = matrix.sizes(lu)
  local inner = math.min(rows, columns)
  local lower = matrix.cut(lu, -1, inner):tril { diagonal = -1 } + matrix.identity(lu, rows, inner)
  return lower, matrix.cut(lu, -2, inner):triu()
end

---Makes `result`, which was found from detached inputs, a function of them.
---@param result Tensor
---@param gradient fun(g: Tensor, result: Tensor, ...: Tensor): Tensor, Tensor?
---@param ... Tensor
---@return Tensor
function matrix.attach(result, gradient, ...)
  return neap.custom {
    forward = function() return result end,
    backward = function(...) return core.keep(core.mark(), gradient(...)) end,
  }(...)
end

return matrix
