-- Softmax, norms, embedding and dropout.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local generator = require "neap.base.generator"
local plain = require "neap.ops.plain"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.network
local M = {}

---@param name string
---@return fun(x: Tensor, dim: integer?): Tensor
local function along_dimension(name)
  return define(name, "x dim:number?", {}, function(x, dim)
    local last = math.max(x.ndim, 1)
    dim = check.position(name, "dimension", dim or -1, last)
    if dim == last then return ops[name](x) end
    return ops[name](x:transpose(dim, last)):transpose(dim, last):contiguous()
  end)
end

---Over a dimension (-1).
M.softmax, M.log_softmax = along_dimension "softmax", along_dimension "log_softmax"

---A softmax's result, with `value` for the NaN of a row of -inf that the loss does not use.
---@param out Tensor
---@param g Tensor
---@param value number
---@return Tensor
local function without_unused(out, g, value)
  return ops.where(out:isnan():logical_and(g:eq(0)), value, out)
end

rule.each("softmax", function(g, out, masked)
  if not rule.is_recorded() then return ops.softmax_backward(out, g, masked) end
  if not masked then out = without_unused(out, g, 0) end
  return out * (g - (g * out):sum(-1, { keepdim = true }))
end)

rule.each("log_softmax", function(g, out)
  if not rule.is_recorded() then return ops.log_softmax_backward(out, g) end
  return g - without_unused(out, g, -math.huge):exp() * g:sum(-1, { keepdim = true })
end)

---Divides the last dimension by its root mean square, then scales it.
---@type fun(x: Tensor, weight: Tensor|{ eps: number? }?, options: { eps: number? }?): Tensor
M.rms_norm = define(
  "rms_norm",
  "x weight?",
  { eps = 1e-6 },
  function(x, weight, options) return (ops.rms_norm(x, weight, options.eps)) end
)

---Gives the last dimension a mean of 0 and a variance of 1, then scales and shifts it.
---@type fun(x: Tensor, weight: Tensor?, bias: Tensor?, options: { eps: number? }?): Tensor
M.layer_norm = define(
  "layer_norm",
  "x weight? bias?",
  { eps = 1e-5 },
  function(x, weight, bias, options) return (ops.layer_norm(x, weight, bias, options.eps)) end
)

for name, centres in pairs { rms_norm = false, layer_norm = true } do
  local backward = ops[name .. "_backward"]
  rule.all(name, function(g, x, weight, stats, eps, wanted)
    if rule.is_recorded() then
      local dx, dweight = rule.through(
        g,
        wanted,
        function(y, gain) return plain.norm(y, gain, nil, eps, centres) end,
        x,
        weight
      )
      return dx, dweight, g
    end
    local dx, sums = backward(x, g, weight, stats, wanted[2] or wanted[3])
    return dx, wanted[2] and sums[1], wanted[3] and sums[2]
  end)
end

rule.last "softmax_backward log_softmax_backward rms_norm_backward layer_norm_backward"

---The rows of `weight` at `ids`.
---@type fun(ids: Tensor|integer[], weight: Tensor|Quantized): Tensor
M.embedding = define("embedding", "ids:ids weight:weight", {}, function(ids, weight)
  if not check.is_tensor(ids) then ids = core.from_table(ids, "int64"):to(weight.device) end
  if check.is_quantized(weight) then return require("neap.ops.quantized").embedding(ids, weight) end
  return ops.embedding(ids, weight)
end)

rule.each(
  "embedding",
  false,
  function(g, ids, weight_shape) return ops.embedding_backward(ids, g, weight_shape[1]) end
)
rule.each("embedding_backward", false, function(g, ids) return ops.embedding(ids, g) end)

---Zeroes each element with probability `p`, and divides the rest by 1 - p.
---@type fun(x: Tensor, p: number): Tensor
M.dropout = define("dropout", "x p:share", {}, function(x, p)
  if p == 0 then return x end
  local key, draw = generator.next_in_lane(x.device)
  return ops.dropout(x, key, nil, draw, p)
end)

-- The same draw gives the same mask, so none is stored.
rule.each(
  "dropout",
  function(g, key, chance, draw, p) return ops.dropout(g, key, chance, draw, p) end
)

return M
