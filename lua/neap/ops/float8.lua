-- Linear layers under autocast("float8"). Each row of an operand has its own unit, so the kernel that
-- makes a row can round it at once. Tensor cores take float8 only with the summed dimension innermost,
-- so the gradients' products need transposed copies, which are made from the rounded values.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops = core.ops

local float8 = {}

local MULTIPLE = 16 -- of a weight's sides, as tensor cores need
local FEWEST_ROWS = 128
local LEAST_REUSE = 128 -- multiplications for each element that a row has to round
local LEAST_VOCABULARY = 30000

---A matrix whose rows stand for values · units; see src/ops/float8.h.
---@class Rounded
---@field values Tensor float8
---@field units Tensor float32 [rows, 1]

---@param x Tensor
---@return boolean
local function is_castable(x) return x.dtype == "float32" or dtype.is_half[x.dtype] == true end

---Whether a layer with so many outputs is taken for a language model's head. Its result stays in
---bfloat16, since errors in logits move the loss, and that result's gradient needs float8_e5m2's range.
---@param outputs integer
---@return boolean
function float8.is_vocabulary(outputs) return outputs >= LEAST_VOCABULARY end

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
    and inputs % MULTIPLE == 0
    and outputs % MULTIPLE == 0
    and inputs * outputs / (inputs + outputs) >= LEAST_REUSE
    and x:numel() / inputs >= FEWEST_ROWS
end

---@param x Tensor a matrix
---@param kind string?
---@return Rounded
local function round(x, kind)
  local values, units = ops.float8_round(x, kind)
  return { values = values, units = units }
end

---@param x Rounded
---@return Rounded
local function transposed(x)
  local values, units = ops.float8_transpose(x.values, x.units)
  return { values = values, units = units }
end

---A transpose's units are all the same, and a product of two is faster for knowing it.
---@param x Rounded
---@return Rounded
local function with_one_unit(x) return { values = x.values, units = x.units:narrow(1, 1, 1) } end

---a·bᵀ + bias.
---@param a Rounded
---@param b Rounded
---@param bias Tensor?
---@param kind string? "float32", or else the result is bfloat16
---@return Tensor
local function product(a, b, bias, kind)
  return ops.scaled_linear(a.values, b.values, bias, a.units, b.units, 1, kind)
end

---@param x Tensor
---@param weight Tensor
---@param bias Tensor?
---@return Tensor bfloat16
function float8.linear(x, weight, bias)
  local shape, is_recorded, is_head = x.shape, core.modes(), float8.is_vocabulary(#weight)
  if is_head and not is_recorded then return ops.linear(x, weight, bias, 1) end
  local x8, weight8 = round(x:detach():reshape(-1, shape[#shape])), round(weight)
  -- Backward needs only the transposes, which are cheapest now, while the values are in the cache.
  local x_kept = is_recorded and weight.requires_grad and transposed(x8) or {}
  local weight_kept = is_recorded and x.requires_grad and transposed(weight8) or {}
  shape[#shape] = #weight
  local y = is_head and ops.linear(x:detach(), weight:detach(), bias and bias:detach(), 1)
    or product(x8, weight8, bias):view(shape)
  return ops.float8_linear(
    y,
    x,
    weight,
    bias,
    x_kept.values,
    x_kept.units,
    weight_kept.values,
    weight_kept.units
  )
end

---@param g Tensor [rows, out]
---@param x Rounded|false transposed, if the weight's gradient is wanted
---@param weight Rounded|false transposed, if the input's is
---@param weight_dtype string
---@return Tensor? x_grad
---@return Tensor? weight_grad
function float8.gradients(g, x, weight, weight_dtype)
  if rule.is_recorded() then
    check.fail("linear", 'a float8 product has no second derivative; use autocast("bfloat16")')
  end
  if not (x or weight) then return end
  local g8 = round(g, float8.is_vocabulary(g:size(2)) and "float8_e5m2" or nil)
  local across, kind =
    x and with_one_unit(transposed(g8)), weight_dtype ~= "bfloat16" and "float32" or nil
  return weight and product(g8, weight) or nil,
    x and across and product(across, with_one_unit(x), nil, kind) or nil
end

return float8
