-- Operators that draw from neap's generator. No other runtime's stream can be had, so `seed` is refused.
local common = require "neap.onnx.operators.common"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"

local op = common.op

local DRAWN = { manner = "random" }

---Declares the operator that has a shape, and the one that is like its input.
---@param name string
---@param defaults table<string, number> the attributes of the distribution
---@param draw fun(a: table, shape: integer[], options: MakeOptions): Tensor
local function distribution(name, defaults, draw)
  ---@type table<string, any>, table<string, any>
  local shaped, like = { dtype = "dtype?", shape = "list" }, { dtype = "dtype?" }
  for key, value in pairs(defaults) do
    shaped[key], like[key] = value, value
  end
  local function from_shape(a, device) return draw(a, a.shape, { dtype = a.dtype, device = device }) end
  local function from_input(a, _, x) return draw(a, x.shape, common.beside(x, a.dtype)) end
  op(name, 1, "", shaped, from_shape, DRAWN)
  op(name .. "Like", 1, "x", like, from_input, DRAWN)
end

distribution(
  "RandomNormal",
  { mean = 0, scale = 1 },
  function(a, shape, options) return neap.randn(shape, options) * a.scale + a.mean end
)

distribution(
  "RandomUniform",
  { low = 0, high = 1 },
  function(a, shape, options) return neap.rand(shape, options) * (a.high - a.low) + a.low end
)

---@param x Tensor
---@return Tensor uniform draws like `x`, fine enough for a small chance in half precision
local function chances(x) return x:rand_like { dtype = dtype.compute(x.dtype) } end

op(
  "Bernoulli",
  15,
  "p",
  { dtype = "dtype?" },
  function(a, _, p) return chances(p):lt(p):to(a.dtype or p.dtype) end,
  DRAWN
)

op("Multinomial", 7, "logits", { dtype = "dtype?", sample_size = 1 }, function(a, _, logits)
  local weights = common.widened(logits):softmax(-1)
  return (weights:multinomial(a.sample_size, { replacement = true }) - 1):to(a.dtype or "int32")
end, DRAWN)

local function dropout(a, _, x, ratio, training)
  if training ~= 1 or ratio == 0 then
    return x, a.outputs > 1 and x:ones_like { dtype = a.opset < 10 and x.dtype or "bool" } or nil
  end
  ratio = ratio or 0.5
  if a.seed then common.fail "a seed in training_mode is not supported" end
  if not (ratio > 0 and ratio < 1) then common.fail("the ratio %g is not in [0, 1)", ratio) end
  local is_kept = chances(x):ge(ratio)
  return neap.where(is_kept, x / (1 - ratio), 0), is_kept
end

op(
  "Dropout",
  7,
  "x ratio:number?@12 training_mode:number? -> 2",
  { seed = "number?" },
  dropout,
  DRAWN
)
