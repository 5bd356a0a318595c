local Array = require "spec.support.array"
local input = require "spec.support.input"

local x = input.values

local function group_norm(a, groups, weight, bias, options)
  if weight and not Array.is_array(weight) then
    weight, options = nil, weight
  end
  local size, eps = #a / a:size(1) / groups, options and options.eps or 1e-5
  return Array.build(a.shape, function(index, at)
    local first = at - 1 - (at - 1) % size
    local mean = Array.total(size, function(i) return a[first + i] end) / size
    local variance = Array.total(size, function(i) return (a[first + i] - mean) ^ 2 end) / size
    local unit = (a[at] - mean) / math.sqrt(variance + eps)
    return unit * (weight and weight[index[2]] or 1) + (bias and bias[index[2]] or 0)
  end)
end

return {
  group_norm = {
    reference = group_norm,
    samples = {
      { x { 2, 4, 3 }, 2, x { 4 }, x { 4 } },
      { x { 1, 3, 2, 2 }, 1, x { 3 } },
      { x { 2, 8 }, 2, { eps = 0.1 } },
      { x { 0, 2, 3 }, 2 },
    },
    large = { { x { 3, 12, 33, 17 }, 4, x { 12 }, x { 12 } } },
  },
  instance_norm = {
    reference = function(a, ...) return group_norm(a, a:size(2), ...) end,
    samples = { { x { 2, 2, 5 }, x { 2 }, x { 2 } }, { x { 1, 3, 2, 3 }, { eps = 0.1 } } },
    large = { { x { 3, 5, 33, 16 }, x { 5 }, x { 5 } } },
  },
}
