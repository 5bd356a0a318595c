-- The batching rule of each primitive, or of its kind. dispatch.lua says what a rule is.
local ops = require("neap.core").ops

---@alias BatchRule fun(b: BatchedCall, ...): Tensor?, ...

---@type table<string, BatchRule>
local rules = {}

for family in ("generic views select products network sparse"):gmatch "%S+" do
  for name, rule in pairs(require("neap.transforms.rules." .. family)) do
    rules[name] = rule
  end
end

-- These primitives refuse empty operands, and a batch may have no examples.
for name in
  ([[
  attention attention_backward convolve convolve_input convolve_weight
  unfold fold max_pool max_pool_backward avg_pool avg_pool_backward
]]):gmatch "%S+"
do
  local rule = rules[name]
  rules[name] = function(b, x, ...)
    if b.size > 0 then return rule(b, x, ...) end
    local outputs = {}
    for k, result in ipairs(b.results) do
      outputs[k] = ops.empty(result.dtype, x.device, b:shape(result.shape))
    end
    return unpack(outputs)
  end
end

return rules
