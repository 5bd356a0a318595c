-- Matrix products over groups of rows, and counting the groups. See src/ops/grouped.h.
local check = require "neap.base.check"
local core = require "neap.core"
local define = require "neap.base.define"
local dtype = require "neap.base.dtype"
local rule = require "neap.ops.rule"

local ops = core.ops

---@class neap.grouped
local M = {}

-- Under autocast the weights' gradient is written as their float32, and never rounded.
rule.each(
  "grouped_matmul",
  function(g, weights, counts)
    return ops.grouped_matmul(g:to(weights.dtype), weights:transpose(2, 3), counts)
  end,
  function(g, x, counts, weights_dtype)
    return ops.grouped_outer(x, g:to(x.dtype), counts, weights_dtype)
  end
)

rule.each(
  "grouped_outer",
  function(g, y, counts) return ops.grouped_matmul(y, g:to(y.dtype):transpose(2, 3), counts) end,
  function(g, x, counts) return ops.grouped_matmul(x, g:to(x.dtype), counts) end
)

---The first counts[1] rows of x [N, K] by the first matrix of weights [G, K, M], and so on.
---@type fun(x: Tensor, weights: Tensor, counts: Ids): Tensor
M.grouped_matmul = define("grouped_matmul", "x weights counts:ids", {}, function(x, weights, counts)
  if not check.is_tensor(counts) then counts = core.from_table(counts, "int64"):to(x.device) end
  return ops.grouped_matmul(x, weights, counts)
end)

---How often each of 1..classes occurs, or the sum of the weights at which it does.
---@type fun(ids: Ids, classes: integer, options: { weights: Tensor? }?): Tensor
M.bincount = define(
  "bincount",
  "ids:ids classes:size",
  { weights = { "tensor" } },
  function(ids, classes, options)
    local weights = options.weights
    if not check.is_tensor(ids) then
      ids = core.from_table(ids, "int64"):to(weights and weights.device or "cpu")
    end
    local shape = check.shape_text(ids.shape)
    if not weights then
      weights = ops.full(1, "int64", ids.device, ids.shape)
    elseif check.shape_text(weights.shape) ~= shape then
      local format = "weights has shape %s; it must be %s, like the ids"
      check.fail("bincount", format, check.shape_text(weights.shape), shape)
    elseif not dtype.is_float(weights.dtype) then
      weights = weights:to "int64"
    end
    return ops.bincount(ids:flatten(), weights:flatten(), 1, classes)
  end
)

return M
