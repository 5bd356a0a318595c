local Array = require "spec.support.array"
local formula = require "spec.support.formula"
local input = require "spec.support.input"

local x, exactly, entry, gives, known =
  input.values, input.exactly, formula.entry, formula.gives, formula.known

local SQUARE, PAIR = exactly { { 1, 2 }, { 3, 4 } }, exactly { 8, 9 }

local REDUCE = {
  sum = formula.sum,
  mean = formula.mean,
  amax = function(list) return math.max(unpack(list)) end,
  amin = function(list) return math.min(unpack(list)) end,
  prod = function(list)
    local product = 1
    for _, value in ipairs(list) do
      product = product * value
    end
    return product
  end,
}

-- Along the first of two dimensions. `ids_at(row, column)` gives an id.
local function reduced(a, ids_at, source, reduction, options)
  return Array.build(a.shape, function(at, i)
    local terms = {}
    for row = 1, source.shape[1] do
      if ids_at(row, at[2]) == at[1] then terms[#terms + 1] = source:at { row, at[2] } end
    end
    if #terms == 0 or not options then terms[#terms + 1] = a[i] end
    local value = REDUCE[reduction](terms)
    return a.dtype:find "int" and math.floor(value) or value
  end)
end

local function reductions(ids, dtypes, large_shape)
  local samples = { dtypes = dtypes, large = {} }
  for i, name in ipairs { "sum", "mean", "prod", "amax", "amin" } do
    samples[i] =
      { x { 3, 2 }, 1, ids, x { 4, 2 }, name, i % 2 == 0 and { include_self = false } or nil }
    samples.large[i] =
      { x { 700, 3 }, 1, input.ids(large_shape, 700), x { 3001, 3 }, name, dtypes = "float64" }
  end
  -- Zeros among the factors.
  samples[6] = { x { 3, 2 }, 1, ids, exactly { { 0, 0 }, { 0, 2 }, { 3, 4 }, { 5, 6 } }, "prod" }
  for i, name in ipairs { "prod", "amax", "amin" } do -- long runs of one id
    local source = x({ 3001, 3 }, { low = 0.99, high = 1.01 })
    samples.large[5 + i] =
      { x { 700, 3 }, 1, input.ids(large_shape, 2), source, name, dtypes = "float64 int64" }
  end
  return samples
end

return {
  take = gives({ SQUARE, { { 4, 1 }, { 1, 2 } } }, { { 4, 1 }, { 1, 2 } }),
  take_along_dim = gives({ SQUARE, { { 2, 2, 1 } }, 2 }, { { 2, 2, 1 }, { 4, 4, 3 } }),
  put = gives({ SQUARE, { 3, 3 }, PAIR, { accumulate = true } }, { { 1, 2 }, { 20, 4 } }),
  index_put = gives({ SQUARE, { { 1, 2 }, { 2 } }, PAIR }, { { 1, 8 }, { 3, 9 } }),
  index_fill = gives({ SQUARE, 2, { 2 }, exactly(7) }, { { 1, 7 }, { 3, 7 } }),
  masked_scatter = gives(
    { SQUARE, exactly({ false, true }, { dtype = "bool" }), exactly { 7, 8, 9 } },
    { { 1, 7 }, { 3, 8 } }
  ),
  select_scatter = gives({ SQUARE, PAIR, 2, 1 }, { { 8, 2 }, { 9, 4 } }),
  slice_scatter = gives({ exactly { 1, 2, 3, 4 }, PAIR, 1, { 2, -1, 2 } }, { 1, 8, 3, 9 }),
  unravel_index = known {
    { exactly { 1, 3, 4, 6 }, { 2, 3 } },
    results = { [2] = { { 1, 1, 2, 2 }, { 1, 3, 1, 3 } } },
    dtypes = "int64 uint8",
    result = "int64",
  },
  nonzero_static = known {
    { exactly { { 0, 5 }, { 6, 0 } }, 3 },
    results = { [2] = { { { 1, 2 }, { 2, 1 }, { -1, -1 } } } },
    result = "int64",
  },
  scatter_reduce = entry(
    function(a, _, ids, ...)
      return reduced(a, function(row, column) return ids[row][column] end, ...)
    end,
    reductions({ { 1, 3 }, { 1, 2 }, { 3, 3 }, { 1, 2 } }, "float64 bfloat16 int32", { 3001, 3 })
  ),
  index_reduce = entry(function(a, _, ids, ...)
    return reduced(a, function(row) return ids[row] end, ...)
  end, reductions({ 3, 1, 3, 3 }, "float32", { 3001 })),
  embedding_bag = known {
    { { { 1, 2 }, { 2, 2 } }, SQUARE },
    { { 1, 2, 1 }, SQUARE, { 1, 1, 3 }, { mode = "max" } },
    {
      { { 1, 2 } },
      SQUARE,
      { mode = "sum", padding_idx = 1, per_sample_weights = exactly { { 5, 2 } } },
    },
    results = {
      [2] = { { { 2, 3 }, { 3, 4 } } },
      [3] = { { { 6, 8 } } },
      [4] = { { { 0, 0 }, { 3, 4 }, { 1, 2 } } },
    },
    derivatives = 2,
  },
}
