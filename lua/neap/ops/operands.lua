-- Brings numbers and tensors of any real dtype to float64, for work that is rounded once at its end.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local floats = require "neap.ops.floats"

local ops = core.ops

local operands = {}

---The dtype and device of a result: what arithmetic on the tensors gives, or else float32 on the CPU.
---@param name string
---@param values (Tensor|number)[]
---@return string dtype
---@return string device
function operands.result(name, values)
  local device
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
      device = x.device
    end
  end
  local promoted = floats.promoted(values)
  return dtype.is_float(promoted) and promoted or "float32", device or "cpu"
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
    tensors[i] = tensors[i]:expand(check.broadcast(name, shapes))
  end
  return tensors, result
end

return operands
