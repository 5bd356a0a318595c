-- Brings numbers and tensors of any real dtype to float64, for work that is rounded once at its end.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"

local ops = core.ops

local operands = {}

---The dtype and device of a result: what arithmetic on the tensors gives, or else float32 on the CPU.
---@param name string
---@param values (Tensor|number)[]
---@return string dtype
---@return string device
function operands.result(name, values)
  local sum, device = ops.full(false, "bool", "cpu"), nil
  for _, x in ipairs(values) do
    if check.is_tensor(x) then
      ---@cast x Tensor
      if x.dtype:find "complex" or x.dtype:find "float8" then
        check.fail(name, "it does not take %s", x.dtype)
      elseif x.device ~= (device or x.device) then
        check.fail(
          name,
          "the tensors are on %s and %s; move one with :to(device)",
          device,
          x.device
        )
      end
      sum, device = sum + ops.full(0, x.dtype, "cpu", x.ndim > 0 and { 0 } or {}), x.device
    end
  end
  return dtype.is_float(sum.dtype) and sum.dtype or "float32", device or "cpu"
end

---@param value Tensor|number
---@param device string for a number
---@return Tensor
function operands.widen(value, device)
  if check.is_tensor(value) then
    return (value --[[@as Tensor]]):to "float64"
  end
  return ops.full(value, "float64", device)
end

---The shape to which all these broadcast.
---@param name string
---@param shapes integer[][]
---@return integer[]
function operands.shape(name, shapes)
  local joint = {}
  for _, shape in ipairs(shapes) do
    local long, short = joint, shape
    if #short > #long then
      long, short = short, long
    end
    local merged, lead = { unpack(long) }, #long - #short
    for d, size in ipairs(short) do
      if merged[lead + d] == 1 then
        merged[lead + d] = size
      elseif size ~= 1 and size ~= merged[lead + d] then
        local a, b = check.shape_text(joint), check.shape_text(shape)
        check.fail(name, "shapes %s and %s do not broadcast", a, b)
      end
    end
    joint = merged
  end
  return joint
end

---The values as float64 tensors of one shape, and the result's dtype.
---@param name string
---@param values (Tensor|number)[]
---@return Tensor[]
---@return string
function operands.alike(name, values)
  local result, device = operands.result(name, values)
  local tensors, shapes = {}, {}
  for i, value in ipairs(values) do
    tensors[i] = operands.widen(value, device)
    shapes[i] = tensors[i].shape
  end
  for i = 1, #tensors > 1 and #tensors or 0 do
    tensors[i] = tensors[i]:expand(operands.shape(name, shapes))
  end
  return tensors, result
end

return operands
