-- Matrix products.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.matmul
local M = {}

---@param x Tensor
---@return Tensor
local function as_rows(x)
  local shape, rows = x.shape, 1
  for d = 1, #shape - 1 do
    rows = rows * shape[d]
  end
  return ops.reshape(x, rows, shape[#shape])
end

---scale · xᵀ·y, summed over the batch too if it is the gradient of a plain matrix. Under autocast
---it is written as that matrix's float32, and never rounded to half precision.
---@param x Tensor
---@param y Tensor
---@param scale number
---@param shape integer[] of the operand whose gradient this is
---@param dtype string of that operand
---@return Tensor
local function crossed(x, y, scale, shape, dtype)
  if #shape == 2 then
    x, y = as_rows(x), as_rows(y)
  end
  return ops.matmul(ops.transpose(x, -1, -2), y:to(x.dtype), nil, scale, dtype)
end

---@param g Tensor
---@return Tensor
local function pass(g) return g end

rule.each(
  "matmul",
  function(g, b, scale, a_dtype) return ops.linear(g:to(b.dtype), b, nil, scale, a_dtype) end,
  function(g, a, scale, b_shape, b_dtype) return crossed(a, g, scale, b_shape, b_dtype) end,
  pass
)

rule.each(
  "linear",
  function(g, weight, scale) return ops.matmul(g:to(weight.dtype), weight, nil, scale) end,
  function(g, x, scale, weight_shape, weight_dtype)
    return crossed(g:to(x.dtype), x, scale, weight_shape, weight_dtype)
  end,
  pass
)

rule.each(
  "quantized_linear",
  function(g, parts, layouts) return require("neap.ops.quantized").times_weight(g, parts, layouts) end,
  pass
)

rule.all(
  "float8_linear",
  function(g, wanted, x_shape, weight_dtype, x8, x_units, weight8, weight_units)
    local x, weight = { values = x8, units = x_units }, { values = weight8, units = weight_units }
    local x_grad, weight_grad = require("neap.ops.float8").gradients(
      as_rows(g),
      wanted[3] and x,
      wanted[2] and weight,
      weight_dtype
    )
    return nil, x_grad and ops.reshape(x_grad, x_shape), weight_grad, wanted[4] and g or nil
  end
)

---@param a Tensor
---@param b Tensor
---@param bias Tensor?
---@return Tensor
local function multiply(a, b, bias)
  if b.ndim == 1 then return ops.matmul(a, b:unsqueeze(2), bias, 1):squeeze(-1) end
  if a.ndim == 1 and b.ndim > 2 then return ops.matmul(a:unsqueeze(1), b, bias, 1):squeeze(-2) end
  return ops.matmul(a, b, bias, 1)
end

---The matrix product over the last two dimensions; the others broadcast. Either side may be a vector.
---@type fun(a: Tensor, b: Tensor|SparseMatrix): Tensor
M.matmul = define("matmul", "a:matrix b:matrix", {}, function(a, b)
  if type(a) == "table" then return a:matmul(b) end -- a sparse matrix
  if type(b) == "table" then return b.matmul(a, b) end
  return multiply(a, b)
end)

---a·b + bias, where the bias has one value a column.
---@type fun(a: Tensor, b: Tensor, bias: Tensor): Tensor
M.matmul_bias = define("matmul_bias", "a b bias", {}, multiply)

---scale · a·bᵀ.
---@type fun(a: Tensor, b: Tensor, options: { scale: number? }?): Tensor
M.matmul_bt = define(
  "matmul_bt",
  "a b",
  { scale = 1 },
  function(a, b, options) return ops.linear(a, b, nil, options.scale) end
)

---x·weightᵀ + bias, where the weight is [out, in].
---@type fun(x: Tensor, weight: Tensor|Quantized, bias: Tensor?): Tensor
M.linear = define("linear", "x weight:weight bias?", {}, function(x, weight, bias)
  if check.is_quantized(weight) then
    return require("neap.ops.quantized").linear(x, weight, bias)
  end
  if weight.ndim ~= 2 then
    check.fail(
      "linear",
      "weight has shape %s; it must be [out, in]",
      check.shape_text(weight.shape)
    )
  end
  local float8 = select(3, core.modes()) and require "neap.ops.float8"
  if float8 and float8.suits(x, weight, bias) then return float8.linear(x, weight, bias) end
  return ops.linear(x, weight, bias, 1)
end)

---@type fun(a: Tensor, b: Tensor): Tensor
M.outer = define("outer", "a b", {}, function(a, b)
  if a.ndim ~= 1 or b.ndim ~= 1 then
    check.fail(
      "outer",
      "needs two vectors, not %s and %s",
      check.shape_text(a.shape),
      check.shape_text(b.shape)
    )
  end
  return a:unsqueeze(2) * b
end)

return M
