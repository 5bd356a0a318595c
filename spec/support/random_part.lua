-- Random rows of a quantised type.
local neap = require "neap"
local quantized = require "neap.ops.quantized"

local HALVES_AT =
  { q4_1 = { 2, 4 }, q5_1 = { 2, 4 }, q4_k = { 2, 4 }, q5_k = { 2, 4 }, q6_k = { 210 } }

-- Any bytes at all, but for the high byte of each float16, which is kept to a sane size.
return function(name, rows, width)
  local type = quantized.types[name]
  if type.values == 1 then return quantized.round(neap.randn(rows, width), name) end
  local blocks = neap.randint(0, 255, { rows, width / type.values, type.bytes })
  for _, at in ipairs(HALVES_AT[name] or { 2 }) do
    local high = blocks:select(3, at)
    high:copy_(high % 4 + 24 + high:ge(128) * 128)
  end
  return { type = name, data = blocks:flatten(2):to "uint8" }
end
