-- Batching rules for the primitives that need no more than another leading dimension.
local Batch = require "neap.transforms.batch"
local check = require "neap.base.check"
local core = require "neap.core"

local ops = core.ops

---@type table<string, BatchRule>
local rules = {}

---@param b BatchedCall
---@param ... any
---@return any ...
local function all(b, ...)
  if select("#", ...) > 0 then return b:all((select(1, ...))), all(b, select(2, ...)) end
end

-- These treat the leading dimensions of every input as one batch, and name no dimension.
for name in
  ([[
  clone cast transfer multinomial quantize dequantize
  view_as_real view_as_complex as_complex diagonal windows
  fft rfft irfft
  lu lu_factor pivot_order inv cholesky ldl_factor qr geqrf svd svdvals eigh eigvalsh eig eigvals
  squarings
  gamma gammaln polygamma zeta betaln gammainc gamma_shift betainc erfcx erfinv log_ndtr ndtri
  bessel_j bessel_y bessel_i scaled_bessel_i scaled_bessel_k airy polynomial
  softmax log_softmax softmax_backward log_softmax_backward
]]):gmatch "%S+"
do
  rules[name] = function(b, ...) return ops[name](all(b, ...)) end
end

-- With a matrix that they share, the examples are more columns of one right-hand side.
for name, at in pairs { lu_solve = 3, solve = 3, ldl_solve = 3, solve_triangular = 2 } do
  rules[name] = function(b, ...)
    local given, count = { ... }, select("#", ...)
    for i = 1, count do
      if i ~= at and b:has(given[i]) then return ops[name](all(b, ...)) end
    end
    local last, columns = given[at].ndim, given[at]:size(-1)
    given[at] = Batch.moved(b:all(given[at]), 1, last):flatten(last)
    return Batch.moved(ops[name](unpack(given, 1, count)):unflatten(last, b.size, columns), last, 1)
  end
end

---A tensor of 0 dimensions counts for less in promotion, but its examples together would not. So
---where dtypes differ, each such one is given the dtype that the op computes in.
---@param b BatchedCall
---@param operands any[]
local function settle_scalars(b, operands)
  local first, kind, are_mixed = b.name == "where" and 2 or 1, nil, false
  for i = first, #operands do
    local own = type(operands[i]) == "userdata" and core.dtype(operands[i])
    kind, are_mixed = kind or own, are_mixed or kind and own and own ~= kind
  end
  for i = first, are_mixed and #operands or 0 do
    local x = operands[i]
    if type(x) == "userdata" and x.ndim == 0 then operands[i] = x:to(b.compute):view(1) end
  end
end

function rules.elementwise(b, ...)
  local operands = { ... }
  settle_scalars(b, operands)
  local ndim = #b.results[1].shape
  for _, x in ipairs(operands) do
    if type(x) == "userdata" then ndim = math.max(ndim, core.ndim(x)) end
  end
  for i, x in ipairs(operands) do
    operands[i] = b:aligned(x, ndim)
  end
  return ops[b.name](unpack(operands))
end

function rules.copy(b, source) return b:aligned(source, b.into.ndim) end

for name in ("sum mean prod max min argmax argmin squares norm"):gmatch "%S+" do
  rules[name] = function(b, x, keepdim, kind, dims)
    for i = 1, math.max(#dims, 1) do
      dims[i] = (dims[i] or 1) + 1
    end
    return ops[name](b:aligned(x, 1), keepdim, kind, dims)
  end
end

for name in ("cumsum cumprod running_max argsort"):gmatch "%S+" do
  rules[name] = function(b, x, dim, ...) return ops[name](b:aligned(x, 1), dim + 1, ...) end
end

function rules.recurrence(b, x, gate, dim, reverse)
  if x.ndim == 0 then
    x, gate = x:view(1), gate:view(1)
  end
  return ops.recurrence(b:all(x), b:all(gate), dim + 1, reverse)
end

function rules.cat(b, parts, dim) return ops.cat({ all(b, unpack(parts)) }, dim + 1) end

-- A batched key is the same in each example, which then takes its own part of one draw.
for name in ("rand randn randint"):gmatch "%S+" do
  rules[name] = function(b, key, draw, low, high, kind, shape)
    return ops[name](b:all(key)[1], draw, low, high, kind, b:shape(shape))
  end
end

for name in ("rand_log_gamma rand_poisson rand_binomial"):gmatch "%S+" do
  rules[name] = function(b, key, ...)
    if not b:has(key) then
      check.fail(
        "vmap",
        'these draws have mapped parameters, so vmap needs { randomness = "different" }'
      )
    end
    return ops[name](b:all(key)[1], all(b, ...))
  end
end

function rules.dropout(b, x, key, chance, draw, p)
  if b:has(key) then return ops.dropout(b:all(x), b:all(key)[1], chance, draw, p) end
  local factors = ops.dropout(ops.full(1, b.compute, x.device, x.shape), key, chance, draw, p)
  return ops.where(factors:ne(0), b:all(x) * factors, 0)
end

return rules
