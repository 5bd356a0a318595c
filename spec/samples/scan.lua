local input = require "spec.support.input"

local x, exactly = input.values, input.exactly

local NAN, INF = 0 / 0, math.huge

local function widened(dtype) return dtype:find "float" and dtype or "int64" end

local function running(combine)
  return function(a, dim)
    if #a.shape == 0 then return a end
    return a:along(dim, function(line)
      for i = 2, #line do
        line[i] = combine(line[i - 1], line[i])
      end
      return line
    end)
  end
end

local function small(...)
  return {
    { x {}, 1 },
    { x { 7 }, 1 },
    { x { 2, 3, 4 }, 1 },
    { x { 2, 3, 4 }, 2 },
    { x { 2, 3, 4 }, -1 },
    { x { 3, 1 }, 2 },
    { x { 2, 0 }, 2 },
    ...,
  }
end

-- One long line, many short ones, and lines that lie side by side.
local function large(values, dtypes)
  return {
    { x({ 300001 }, values), 1, dtypes = dtypes },
    { x({ 4099, 3 }, values), 2, dtypes = dtypes },
    { x({ 33, 2501 }, values), 2, dtypes = dtypes },
    { x({ 2501, 33 }, values), 1, dtypes = dtypes },
    { x({ 5, 129, 300 }, values), 2, dtypes = dtypes },
  }
end

return {
  cumsum = {
    dtypes = "all",
    result = widened,
    samples = small(
      { exactly { 1, INF, 2, -INF, NAN, 3 }, 1, dtypes = "float", derivatives = 0 },
      { x { 5 }, 1, { dtype = "float32" }, dtypes = "int8 bfloat16", result = "float32" }
    ),
    large = large({ low = -1, high = 1.01 }, "float32 bfloat16 int32 bool"),
    reference = running(function(a, b) return a + b end),
  },
  cumprod = {
    dtypes = "all",
    result = widened,
    samples = small {
      exactly { { 2, 0, 3, 4 }, { 0, 5, 0, 2 }, { 1, 2, 3, 0 } },
      2,
      dtypes = "number",
    },
    large = large({ low = 0.999, high = 1.001 }, "float64 float32"),
    reference = running(function(a, b) return a * b end),
  },
}
