-- What the composite ops share.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops = core.ops

local common = { KEEP = { keepdim = true }, NAN = 0 / 0 }

---@alias KeepOptions { keepdim: boolean? }

---Raises unless `holds`. A tensor or a list among the values is shown as a shape.
---@param holds any
---@param format string
---@param ... any
function common.need(holds, format, ...)
  if holds then return end
  local values = { ... }
  for i, value in ipairs(values) do
    if check.is_tensor(value) then value = value.shape end
    if type(value) == "table" then values[i] = check.shape_text(value) end
  end
  check.fail("neap", format, unpack(values))
end

local need = common.need

---@param what string
---@param x Tensor
function common.need_float(what, x)
  need(dtype.is_float(x.dtype), "%s is %s; it must be a float", what, x.dtype)
end

---@param what string
---@param given string
---@param allowed string apart by ", "
function common.need_choice(what, given, allowed)
  for word in allowed:gmatch "[^, ]+" do
    if word == given then return end
  end
  need(false, "%s is %s; it must be one of %s", what, check.describe(given), allowed)
end

---@param a integer[]
---@param b integer[]
---@return boolean
function common.same_shape(a, b) return table.concat(a, " ") == table.concat(b, " ") end

---A tensor of 0 dimensions counts as a vector.
---@param x Tensor
---@param dim integer
---@return integer
function common.dimension(x, dim)
  return check.position("neap", "dimension", dim, math.max(x.ndim, 1))
end

---@param x Tensor
---@param given integer|integer[]
---@return integer[] dims
---@return table<integer, boolean> is_listed
function common.dimensions(x, given)
  local dims, is_listed = {}, {}
  for i, entry in ipairs(type(given) == "table" and given or { given }) do
    local dim = common.dimension(x, entry --[[@as integer]])
    need(not is_listed[dim], "dimension %d is listed twice", dim)
    dims[i], is_listed[dim] = dim, true
  end
  return dims, is_listed
end

---@param x Tensor
---@return Tensor
function common.as_lines(x) return x.ndim == 0 and x:view(1) or x end

---@param sizes integer[]
---@param first integer?
---@param last integer?
---@return integer
function common.product(sizes, first, last)
  local product = 1
  for d = first or 1, last or #sizes do
    product = product * sizes[d]
  end
  return product
end

---The entries of several lists, in one.
---@param ... integer[]
---@return integer[]
function common.join(...)
  local all = {}
  for _, list in ipairs { ... } do
    table.move(list, 1, #list, #all + 1, all)
  end
  return all
end

---The shape that several broadcast to.
---@param shapes integer[][]
---@return integer[]
function common.broadcast(shapes)
  local shape = {}
  for _, other in ipairs(shapes) do
    local wider = {}
    for back = 0, math.max(#shape, #other) - 1 do
      local have, size = shape[#shape - back] or 1, other[#other - back] or 1
      need(
        have == size or have == 1 or size == 1,
        "shapes %s and %s do not broadcast",
        shape,
        other
      )
      table.insert(wider, 1, have == 1 and size or have)
    end
    shape = wider
  end
  return shape
end

---Half precision as float32, for several steps of arithmetic.
---@param x Tensor
---@return Tensor
function common.wide(x) return dtype.is_half[x.dtype] and x:to "float32" or x end

---Integers and booleans as float32.
---@param x Tensor
---@return Tensor
function common.fractional(x)
  return (dtype.is_integer(x.dtype) or x.dtype == "bool") and x:to "float32" or x
end

---Exact constants in the opposite order. NaN stays NaN.
---@param x Tensor
---@return Tensor
function common.opposed(x) return dtype.is_float(x.dtype) and -x:detach() or x:bitwise_not() end

---@param value number|boolean
---@param like Tensor gives the device
---@param shape integer[]
---@param kind string? a dtype, if not that of `like`
---@return Tensor
function common.full(value, like, shape, kind)
  return ops.full(value, kind or like.dtype, like.device, shape)
end

---1 to `count`.
---@param count integer
---@param like Tensor gives the device
---@return Tensor
function common.positions(count, like) return ops.ramp(1, 1, "int64", like.device, count) end

---A vector, shaped to broadcast along one dimension.
---@param vector Tensor
---@param dim integer
---@param ndim integer
---@return Tensor
function common.along(vector, dim, ndim)
  local shape = {}
  for d = 1, ndim do
    shape[d] = d == dim and #vector or 1
  end
  return vector:view(shape)
end

---A tensor as it is, or else a number or a list on the device of `like`.
---@param value Tensor|table|number
---@param like Tensor
---@param kind string the dtype to give a number or a list
---@return Tensor
function common.tensor(value, like, kind)
  if check.is_tensor(value) then
    return value --[[@as Tensor]]
  end
  return core.from_table(value, kind):to(like.device)
end

---@param what string
---@param given Ids|integer
---@param like Tensor gives a list its device
---@return Tensor ids as int64
function common.ids(what, given, like)
  local ids = common.tensor(given, like, "int64")
  need(dtype.is_integer(ids.dtype), "%s is %s; it must hold integers", what, ids.dtype)
  return ids:to "int64"
end

---`ids`, after a check on their device that each is from 1 to `most`.
---@param ids Tensor
---@param most integer
---@return Tensor
function common.checked(ids, most) return ids + common.full(0, ids, {}):expand(most)[ids] end

---Defines `name` and `name_`, from a body that makes a changed copy of its first argument.
---@param name string
---@param signature string
---@param options table<string, any>
---@param body fun(x: Tensor, ...): Tensor
---@return function
---@return function
function common.with_in_place(name, signature, options, body)
  local function in_place(x, ...) return x:copy_(body(x:clone(), ...)) end
  return define(name, signature, options, body), define(name .. "_", signature, options, in_place)
end

---Defines an op whose tensors come in a list, or one after another.
---@param name string
---@param options table<string, any>
---@param body fun(tensors: Tensor[], options: table<string, any>): ...
---@return function
function common.listed(name, options, body)
  local public = define(name, "tensors:tensors", options, function(tensors, given)
    need(#tensors > 0, "needs at least one tensor")
    return body(tensors, given)
  end)
  return function(...)
    local arguments, tensors = { ... }, {}
    while check.is_tensor(arguments[#tensors + 1]) do
      tensors[#tensors + 1] = arguments[#tensors + 1]
    end
    if #tensors == 0 then return public(...) end
    return public(tensors, select(#tensors + 1, ...))
  end
end

return common
