-- Linear layers under autocast("float8"). Each operand of the three products is rounded to
-- float8_e4m3, after a scaling by the power of two that fits its present maximum. A power of two
-- scales exactly in any dtype, so the casts are the only new rounding.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops = core.ops

local float8 = {}

local LARGEST = 448 -- of float8_e4m3
local LEAST_EXPONENT = -126 -- of a unit, so that it and its reciprocal are normal numbers
local MULTIPLE, SHORTEST = 16, 128 -- of each side: tensor cores need the first
local LEAST_VOCABULARY = 30000 -- a head's gradient spans more than float8's range
local FIRST_CAPABILITY = 89

---A matrix that stands for values · unit.
---@class Rounded
---@field values Tensor float8_e4m3
---@field unit Tensor bfloat16 [1, 1]; not finite if any element was not

---@param size integer
---@return boolean
local function is_side(size) return size >= SHORTEST and size % MULTIPLE == 0 end

---@param x Tensor
---@return boolean
local function is_castable(x) return x.dtype == "float32" or dtype.is_half[x.dtype] == true end

---Whether a linear layer is for float8. One with faulty operands is not, and fails as it would anywhere.
---@param x Tensor
---@param weight Tensor [out, in]
---@param bias Tensor?
---@return boolean
function float8.suits(x, weight, bias)
  local outputs, inputs = unpack(weight.shape)
  if bias and not (is_castable(bias) and bias.ndim == 1 and #bias == outputs) then return false end
  return is_castable(x)
    and is_castable(weight)
    and x.shape[x.ndim] == inputs
    and is_side(inputs)
    and is_side(outputs)
    and is_side(x:numel() / inputs)
    and outputs < LEAST_VOCABULARY
end

---@param device string
local function check_device(device)
  local _, name, capability = core.describe(device)
  if capability > 0 and capability < FIRST_CAPABILITY then -- the CPU has none
    local format =
      'float8 needs a GPU from sm_%d on, and %s (%s) is sm_%d; use autocast("bfloat16")'
    check.fail("linear", format, FIRST_CAPABILITY, device, name, capability)
  end
end

---The rows' maxima come first, since a kernel that works by rows, such as a norm, can find those.
---@param x Tensor a matrix with no history
---@return Rounded
local function round(x)
  local maximum = x:abs():max(2):max():to("float32"):view(1, 1)
  local exponent = (maximum / LARGEST):log2():ceil():maximum(LEAST_EXPONENT)
  local scaled = x * exponent:neg():exp2():to "bfloat16"
  local values, unit = scaled:to "float8_e4m3", exponent:exp2():to "bfloat16"
  return { values = values, unit = unit }
end

---@param x Rounded
---@return Rounded
local function transposed(x) return { values = ops.transpose(x.values, 1, 2), unit = x.unit } end

---a·bᵀ. The product of the units may be out of range where the result is not, so they go in turn.
---@param a Rounded
---@param b Rounded
---@param kind string? "float32", or else the result is bfloat16
---@return Tensor
local function product(a, b, kind)
  return ops.linear(a.values, b.values, nil, 1, kind)
    * a.unit:minimum(b.unit)
    * a.unit:maximum(b.unit)
end

---@param x Tensor
---@param weight Tensor
---@param bias Tensor?
---@return Tensor bfloat16
function float8.linear(x, weight, bias)
  check_device(x.device)
  local shape = x.shape
  local x8, weight8 = round(x:detach():reshape(-1, shape[#shape])), round(weight:detach())
  shape[#shape] = #weight
  local y = product(x8, weight8):view(shape)
  if bias then y = y + bias:detach():to "bfloat16" end
  return ops.float8_linear(y, x, weight, bias, x8.values, x8.unit, weight8.values, weight8.unit)
end

---@param g Tensor [rows, out]
---@param x Rounded|false if the weight's gradient is wanted
---@param weight Rounded|false if the input's is
---@param weight_dtype string
---@return Tensor? x_grad
---@return Tensor? weight_grad
function float8.gradients(g, x, weight, weight_dtype)
  if rule.is_recorded() then
    check.fail("linear", 'a float8 product has no second derivative; use autocast("bfloat16")')
  end
  if not (x or weight) then return end
  local g8 = round(g)
  return weight and product(g8, transposed(weight)) or nil,
    x and product(transposed(g8), transposed(x), weight_dtype) or nil
end

return float8
