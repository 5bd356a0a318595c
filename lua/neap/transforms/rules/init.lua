-- The batching rule of each primitive, or of its kind. dispatch.lua says what a rule is.

---@alias BatchRule fun(b: BatchedCall, ...): Tensor?, ...

---@type table<string, BatchRule>
local rules = {}

for family in ("generic views select products network sparse"):gmatch "%S+" do
  for name, rule in pairs(require("neap.transforms.rules." .. family)) do
    rules[name] = rule
  end
end

return rules
