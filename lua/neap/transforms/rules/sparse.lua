-- Batching rules for sparse products. The examples share their patterns.
local ops = require("neap.core").ops

---@type table<string, BatchRule>
local rules = {}

function rules.sparse_mm(b, starts, rows, columns, values, x, key, longest)
  if b:has(values) or values.ndim > 1 then
    local shape = x.shape
    shape[#shape - 1], shape[#shape] = values:size(-1), nil
    values = b:all(ops.expand(values, shape))
  elseif x.ndim == 2 and x:size(2) == 1 then -- vectors are columns of one matrix
    return ops.sparse_mm(starts, rows, columns, values, b:all(x):squeeze(3):t(), key, longest):t()
  end
  return ops.sparse_mm(starts, rows, columns, values, b:all(x), key, longest)
end

for name, first in pairs { sampled_mm = 4, masked_mm = 10 } do
  rules[name] = function(b, ...)
    local given = { ... }
    given[first], given[first + 1] = b:all(given[first]), b:all(given[first + 1])
    return ops[name](unpack(given))
  end
end

return rules
