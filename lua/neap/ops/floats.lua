-- What the elementwise formulas on floats share.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"

local ops = core.ops

local floats = {}

floats.LARGEST = {
  float64 = (2 - 2 ^ -52) * 2 ^ 1023,
  float32 = (2 - 2 ^ -23) * 2 ^ 127,
  bfloat16 = (2 - 2 ^ -7) * 2 ^ 127,
  float16 = 65504,
}

local TAKES_COMPLEX = { lerp = true, addcmul = true, addcdiv = true, nan_to_num = true }

---The dtype that arithmetic on the tensors among these arguments gives.
---@param arguments any[]
---@return string
function floats.promoted(arguments)
  local sum = ops.full(false, "bool", "cpu")
  for _, x in ipairs(arguments) do
    if check.is_tensor(x) then
      sum = sum + ops.full(0, x.dtype, "cpu", x.ndim > 0 and { 0 } or {})
    end
  end
  return sum.dtype
end

---Defines `name` and `name_`. The formula gets its tensors widened, then the options and the
---result's dtype, to which it is rounded only at the end.
---@param name string
---@param signature string
---@param options table<string, any>
---@param formula fun(...): Tensor
---@return fun(x: Tensor, ...): Tensor
---@return fun(x: Tensor, ...): Tensor
function floats.widened(name, signature, options, formula)
  local function body(...)
    local arguments = { ... }
    local result = floats.promoted(arguments)
    if not (floats.LARGEST[result] or TAKES_COMPLEX[name] and dtype.is_complex(result)) then
      check.fail(name, "got %s; it needs a float", result)
    end
    for i, x in ipairs(arguments) do
      if check.is_tensor(x) then arguments[i] = x:to(dtype.compute(result)) end
    end
    arguments[#arguments + 1] = result
    return formula(unpack(arguments)):to(result)
  end
  local function in_place(x, ...)
    if not dtype.has_gradient(x.dtype) then
      check.fail(name, "x is %s; it must be a float", x.dtype)
    end
    return x:copy_(body(x:clone(), ...))
  end
  return define(name, signature, options, body), define(name .. "_", signature, options, in_place)
end

return floats
