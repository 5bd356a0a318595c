local Array = require "spec.support.array"
local formula = require "spec.support.formula"
local input = require "spec.support.input"

local x, entry, exp = input.values, formula.entry, math.exp

local function mapped(fn, ...)
  return entry(function(...) return Array.map(fn, ...) end, { { x { 2, 4 }, ... } })
end

local function is_near(a, b) return math.abs(a - b) <= 0.02 * math.max(1, math.abs(b)) end

-- Each run of `run` elements is either all dropped or all kept, and both happen.
local function dropping(shape, run, dropped, kept)
  local function verify(results, a)
    local seen = {}
    for i, value in ipairs(results[1]) do
      local is_dropped = is_near(results[1][i - (i - 1) % run], dropped)
      assert(
        is_near(value, is_dropped and dropped or kept(a[i])),
        "a run is neither dropped nor kept"
      )
      seen[is_dropped] = true
    end
    assert(seen[true] and seen[false], "all the draws agree")
  end
  return entry(nil, { { x(shape, { low = 1 }), 0.5 }, verify = verify, derivatives = 1 })
end

local function doubled(a) return 2 * a end

local FLOOR = -1.7580993408473766
local GAIN = (0.5 + FLOOR ^ 2 / 4) ^ -0.5

local function shifted(a) return (a - FLOOR / 2) * GAIN end

return {
  celu = mapped(function(a) return a > 0 and a or 2 * (exp(a / 2) - 1) end, { alpha = 2 }),
  softsign = mapped(function(a) return a / (1 + math.abs(a)) end),
  tanhshrink = mapped(function(a) return a - math.tanh(a) end),
  softshrink = mapped(function(a) return a > 0.5 and a - 0.5 or a < -0.5 and a + 0.5 or 0 end),
  hardshrink = mapped(function(a) return math.abs(a) > 1 and a or 0 end, { lambd = 1 }),
  threshold = mapped(function(a, limit, value) return a > limit and a or value end, 0.5, 3),
  glu = entry(function(a)
    return a:along(
      2,
      function(v) return { v[1] / (1 + exp(-v[3])), v[2] / (1 + exp(-v[4])) } end,
      2
    )
  end, { { x { 2, 4 } } }),
  softmin = entry(function(a)
    local terms = Array.map(function(v) return exp(-v) end, a)
    return Array.map(function(v, sum) return v / sum end, terms, terms:reduce(1, true, formula.sum))
  end, { { x { 3, 2 }, 1 } }),
  prelu = entry(function(a, weight)
    return Array.build(
      a.shape,
      function(at, i) return a[i] * (a[i] > 0 and 1 or weight[at[2]] or weight[1]) end
    )
  end, { { x { 2, 3, 2 }, x { 3 } }, { x { 4 }, x {} } }),
  rrelu = entry(nil, {
    { x { 12 }, { lower = 0.25, upper = 0.5 } },
    verify = function(results, a)
      for i, value in ipairs(results[1]) do
        assert(a[i] > 0 and value == a[i] or value / a[i] > 0.24 and value / a[i] < 0.51)
      end
    end,
  }),
  dropout1d = dropping({ 2, 5, 2 }, 2, 0, doubled),
  dropout2d = dropping({ 8, 2, 1 }, 2, 0, doubled),
  dropout3d = dropping({ 2, 4, 1, 2, 1 }, 2, 0, doubled),
  alpha_dropout = dropping({ 12 }, 1, shifted(FLOOR), shifted),
  feature_alpha_dropout = dropping({ 2, 4, 2 }, 2, shifted(FLOOR), shifted),
}
