-- Takes complex tensors apart, and puts them together.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local ops = core.ops

local parts = {}

---@param x any
---@return boolean
function parts.is_complex(x) return check.is_tensor(x) and dtype.is_complex(core.dtype(x)) end

---The real and imaginary parts, as views. A real tensor or a number has no second.
---@param x any
---@return Tensor re
---@return Tensor im
function parts.split(x)
  if not parts.is_complex(x) then return unpack { x } end
  local pairs_of, shape = ops.view_as_real(x), core.shape(x)
  local re, im = ops.split(pairs_of, -1, 1, 1) -- whose gradients are joined in one pass
  return ops.view(re, shape), ops.view(im, shape)
end

---@param a Tensor|number
---@param b Tensor|number
---@return integer[] the shape that both broadcast to
function parts.broadcast(a, b)
  local first = type(a) == "number" and {} or core.shape(a)
  local second = type(b) == "number" and {} or core.shape(b)
  local shape, ndim = {}, math.max(#first, #second)
  for d = 1, ndim do
    local m, n = first[d - ndim + #first] or 1, second[d - ndim + #second] or 1
    if m ~= n and m ~= 1 and n ~= 1 then
      local format = "shapes %s and %s do not broadcast"
      check.fail("neap", format, check.shape_text(first), check.shape_text(second))
    end
    shape[d] = m == 1 and n or m
  end
  return shape
end

---A new complex tensor. The parts broadcast.
---@param re Tensor
---@param im Tensor
---@return Tensor
function parts.join(re, im)
  local shape = parts.broadcast(re, im)
  re, im = ops.expand(re, shape), ops.expand(im, shape)
  shape[#shape + 1] = 1
  return ops.as_complex(ops.cat({ ops.view(re, shape), ops.view(im, shape) }, -1))
end

---@param x Tensor
---@return Tensor
function parts.conj(x)
  local re, im = parts.split(x)
  return parts.join(re, -im)
end

---The dtype of the parts of a result. As in any promotion, tensors with dimensions come first.
---@param ... any
---@return string
function parts.precision(...)
  local found = {}
  for i = 1, select("#", ...) do
    local x = select(i, ...)
    local kind = check.is_tensor(x) and dtype.real(core.dtype(x))
    if kind and dtype.is_float(kind) then
      local class = core.ndim(x) > 0 and 1 or 2
      found[class] = found[class] == "float64" and "float64" or dtype.compute(kind)
    end
  end
  return found[1] or found[2] or "float32"
end

---An operand in this precision. A real one stays real, and a number a number.
---@generic T
---@param x T
---@param precision string
---@return T
function parts.cast(x, precision)
  if not check.is_tensor(x) then return x end
  local wanted = parts.is_complex(x) and dtype.complex(precision) or precision
  return core.dtype(x) == wanted and x or ops.cast(x, wanted)
end

---An operand as a complex tensor with the dtype and device of another.
---@param x any
---@param like Tensor
---@return Tensor
function parts.like(x, like)
  if not check.is_tensor(x) then return ops.full(x, like.dtype, like.device) end
  return x.dtype == like.dtype and x or ops.cast(x, like.dtype)
end

---Two operands in one precision. One must be complex.
---@param a any
---@param b any
---@return Tensor
---@return Tensor
function parts.promoted(a, b)
  local precision = parts.precision(a, b)
  parts.broadcast(a, b)
  return parts.cast(a, precision), parts.cast(b, precision)
end

---The same, both as complex tensors.
---@param a any
---@param b any
---@return Tensor
---@return Tensor
function parts.both(a, b)
  a, b = parts.promoted(a, b)
  if parts.is_complex(a) then return a, parts.like(b, a) end
  return parts.like(a, b), b
end

---Makes a holomorphic function of complex tensors. Its gradient is g times the conjugate of its
---derivative, so `value` may branch and rescale as it likes.
---@param value fun(...: Tensor): Tensor, Tensor gives the result's parts from those of the arguments
---@param ... fun(out: Tensor, a: Tensor, b: Tensor): Tensor the derivative in each argument
---@return fun(a: Tensor, b: Tensor?): Tensor
function parts.holomorphic(value, ...)
  local derivatives = { ... }
  return function(...)
    local arguments, reals, wanted = { ... }, {}, {}
    for i, x in ipairs(arguments) do
      reals[2 * i - 1], reals[2 * i] = parts.split(core.detach(x))
      wanted[i] = core.modes() and x.requires_grad or nil
    end
    local result = parts.join(value(unpack(reals)))
    if not next(wanted) then return result end
    local function backward(g, out, saved)
      local mark, grads = core.mark(), {}
      for i in pairs(wanted) do
        grads[i] = g * parts.conj(derivatives[i](out, unpack(saved)))
      end
      return core.keep(mark, grads[1], grads[2])
    end
    return ops.custom(result, arguments, core.closure(backward))
  end
end

return parts
