-- Running sums and products.
local core = require "neap.core"
local define = require "neap.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.rule"

local ops = core.ops

---@class neap.scan
local M = {}

---@alias Scan fun(x: Tensor, dim: integer, options: { dtype: string? }?): Tensor

---@param name string
---@return Scan
local function scan(name)
  return define(name, "x dim:whole", { dtype = { "string" } }, function(x, dim, options)
    if not options.dtype then return ops[name](x, dim, false) end
    return ops[name](x:to(options.dtype), dim, false):to(options.dtype)
  end)
end

M.cumsum, M.cumprod = scan "cumsum", scan "cumprod"

---`x` moved one place on along a dimension, with `first` in the place left free.
---@param x Tensor
---@param dim integer
---@param first number
---@return Tensor
local function shifted(x, dim, first)
  local shape = x.shape
  local size = shape[dim]
  if size == 0 then return x end
  if not size then return ops.full(first, x.dtype, x.device) end
  shape[dim] = 1
  local edge = ops.full(first, x.dtype, x.device, shape)
  return ops.cat({ edge, ops.narrow(x, dim, 1, size - 1, 1) }, dim)
end

rule.each("cumsum", function(g, dim, reverse) return ops.cumsum(g, dim, not reverse) end)

-- The product of the elements before, times the upstream gradients after, each weighted by the
-- elements between. Nothing is divided, so zeros need no care.
rule.each(
  "cumprod",
  function(g, x, out, dim)
    return shifted(out, dim, 1) * ops.recurrence(g:to(dtype.compute(g.dtype)), x, dim, true)
  end
)

rule.all("recurrence", function(g, gate, out, dim, reverse)
  local back = ops.recurrence(g, gate, dim, not reverse)
  return back, reverse and out * shifted(back, dim, 0) or back * shifted(out, dim, 0)
end)

return M
