local Array = require "spec.support.array"
local formula = require "spec.support.formula"
local input = require "spec.support.input"
local neap = require "neap"

local x, exactly, entry, gives, known =
  input.values, input.exactly, formula.entry, formula.gives, formula.known

local U, V, SQUARE = exactly { 1, 2 }, exactly { 3, 4 }, exactly { { 1, 2 }, { 3, 4 } }
local FIVE = exactly { 1, 2, 3, 4, 5 }

local function triangle(offset, ids)
  local sample = { 3, 2, input.options { offset = offset } }
  return known { sample, results = { [3] = { ids } }, dtypes = "int64 int32" }
end

return {
  movedim = entry(function(a)
    return Array.build({ 4, 2, 3 }, function(at) return a:at { at[2], at[3], at[1] } end)
  end, {
    { x { 2, 3, 4 }, -1, 1, derivatives = 1 },
    { x { 2, 3, 4 }, { 2, 1 }, { 3, 2 }, derivatives = 0 },
  }),
  unfold = entry(function(a, _, size, step)
    local count = math.floor((a.shape[1] - size) / step) + 1
    return Array.build(
      { count, 2, size },
      function(at) return a:at { (at[1] - 1) * step + at[3], at[2] } end
    )
  end, {
    { x { 5, 2 }, 1, 3, 1, dtypes = "float int32" },
    { x { 6, 2 }, 1, 2, 3 },
    large = { { x { 3001, 2 }, 1, 17, 5 } },
    layouts = { "contiguous", "transposed", "strided" },
  }),
  rot90 = known {
    { SQUARE },
    { SQUARE, -1 },
    { SQUARE, 2, { 2, 1 } },
    results = { { { { 2, 4 }, { 1, 3 } } }, { { { 3, 1 }, { 4, 2 } } }, { { { 4, 3 }, { 2, 1 } } } },
    derivatives = 1,
  },
  tensor_split = known {
    { FIVE, 3 },
    { FIVE, { 2, -1 }, 1 },
    results = { [2] = { { 1, 2 }, { 3, 4 }, { 5 } }, [3] = { { 1 }, { 2, 3, 4 }, { 5 } } },
    derivatives = 1,
  },
  atleast_1d = gives({ exactly(7) }, { 7 }),
  atleast_2d = gives({ U }, { { 1, 2 } }),
  atleast_3d = gives({ U }, { { { 1 }, { 2 } } }),
  hstack = gives({ { U, V } }, { 1, 2, 3, 4 }),
  vstack = gives({ { U, V } }, { { 1, 2 }, { 3, 4 } }),
  dstack = gives({ { U, V } }, { { { 1, 3 }, { 2, 4 } } }),
  column_stack = gives({ { V, SQUARE } }, { { 3, 1, 2 }, { 4, 3, 4 } }),
  broadcast_tensors = gives(
    { U, exactly { { 5 }, { 6 } } },
    { { 1, 2 }, { 1, 2 } },
    { { 5, 5 }, { 6, 6 } }
  ),
  broadcast_shapes = known {
    { { 2, 1, 0 }, { 3, 1 }, input.options() },
    results = { [3] = { { 2, 3, 0 } } },
    call = function(a, b, options) return neap.tensor(neap.broadcast_shapes(a, b), options) end,
    dtypes = "int64",
  },
  sum_to_size = gives({ exactly { { { 1, 2 }, { 3, 4 } } }, { 2, 1 } }, { { 3 }, { 7 } }),
  meshgrid = gives(
    { { U, exactly { 5, 6, 7 } }, { indexing = "xy" } },
    { { 1, 2 }, { 1, 2 }, { 1, 2 } },
    { { 5, 5 }, { 6, 6 }, { 7, 7 } }
  ),
  cartesian_prod = gives({ U, V }, { { 1, 3 }, { 1, 4 }, { 2, 3 }, { 2, 4 } }),
  combinations = known {
    { exactly { 1, 2, 3, 4 }, 3 },
    { U, 2, { with_replacement = true } },
    results = {
      [2] = { { { 1, 2, 3 }, { 1, 2, 4 }, { 1, 3, 4 }, { 2, 3, 4 } } },
      [3] = { { { 1, 1 }, { 1, 2 }, { 2, 2 } } },
    },
    derivatives = 1,
  },
  logspace = known {
    { -1, 2, 4, input.options { base = 2 } },
    results = { [4] = { { 0.5, 1, 2, 4 } } },
  },
  tril_indices = triangle(-1, { { 2, 3, 3 }, { 1, 1, 2 } }),
  triu_indices = triangle(0, { { 1, 1, 2 }, { 1, 2, 2 } }),

  tensordot = entry(function(a, b)
    return Array.build({ 3, 2 }, function(at)
      return Array.total(2, function(k) return a:at { k, at[1] } * b:at { at[2], k } end)
    end)
  end, { { x { 2, 3 }, x { 2, 2 }, { { 1 }, { 2 } } } }),
  inner = gives({ SQUARE, V }, { 11, 25 }),
  bilinear = gives({ U, V, exactly { { { 1, 0 }, { 2, 1 } } }, exactly { 5 } }, { 28 }),
  addmm = gives({ U, SQUARE, SQUARE, { beta = 2 } }, { { 9, 14 }, { 17, 26 } }),
  addmv = gives({ U, SQUARE, V, { alpha = -1 } }, { -10, -23 }),
  addr = gives({ exactly(0 / 0, { constant = true }), U, V, { beta = 0 } }, { { 3, 4 }, { 6, 8 } }),
  baddbmm = gives(
    { exactly(1), exactly { { { 2 } }, { { 3 } } }, exactly { { { 4 } }, { { 5 } } } },
    { { { 9 } }, { { 16 } } }
  ),
  addbmm = gives(
    { exactly(1), exactly { { { 2 } }, { { 3 } } }, exactly { { { 4 } }, { { 5 } } } },
    { { 24 } }
  ),
}
