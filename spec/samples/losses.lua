local Array = require "spec.support.array"
local formula = require "spec.support.formula"
local input = require "spec.support.input"

local x, exactly, entry, mean = input.values, input.exactly, formula.entry, formula.mean
local abs, exp, log, max, total = math.abs, math.exp, math.log, math.max, Array.total

local SHARE, SIGNS = { low = 0.1, high = 0.9 }, exactly({ 1, -1, -1, 1 }, { constant = true })

local function averaged(fn, samples)
  return entry(function(...) return Array.map(fn, ...):reduce(nil, false, mean) end, samples)
end

-- The mean of fn(a row of each array, ...) over the rows. A list gives an entry for each.
local function by_row(fn, samples)
  return entry(function(...)
    local arguments, count = { ... }, (...).shape[1]
    local function of_row(i)
      local parts = {}
      for k, a in ipairs(arguments) do
        parts[k] = (
          a.shape and #a.shape > 1 and a:reduce(2, false, function(row) return row end) or a
        )[i]
      end
      return fn(unpack(parts))
    end
    return Array.new({}, { total(count, of_row) / count })
  end, samples)
end

local function huber(gap, limit)
  return abs(gap) < limit and gap ^ 2 / 2 or limit * (abs(gap) - limit / 2)
end

local function dot(u, v)
  return total(#u, function(i) return u[i] * v[i] end)
end

local function distance(u, v)
  return total(#u, function(i) return (u[i] - v[i] + 1e-6) ^ 2 end) ^ 0.5
end

local function wide(dtype) return dtype == "float64" and dtype or "float32" end

-- The probability of every path through the frames from `t` on that spells `rest`. Class 1 is the blank.
local function spelt(a, n, t, last, previous, rest)
  if t > last then return #rest == 0 and 1 or 0 end
  return total(a.shape[3], function(class)
    local is_new = class ~= 1 and class ~= previous
    if is_new and class ~= rest[1] then return 0 end
    return exp(a:at { t, n, class })
      * spelt(a, n, t + 1, last, class, { unpack(rest, is_new and 2 or 1) })
  end)
end

return {
  huber_loss = averaged(
    function(a, b) return huber(a - b, 1.5) end,
    { { x { 6 }, x { 6 }, { delta = 1.5 } } }
  ),
  smooth_l1_loss = averaged(
    function(a, b) return huber(a - b, 2) / 2 end,
    { { x { 6 }, x { 6 }, { beta = 2 } } }
  ),
  binary_cross_entropy = averaged(
    function(a, b) return -b * max(log(a), -100) - (1 - b) * max(log(1 - a), -100) end,
    {
      { x({ 4 }, SHARE), x({ 4 }, SHARE) },
      { exactly { 0, 0, 1, 1 }, exactly { 0, 1, 0, 1 }, derivatives = 0 },
    }
  ),
  kl_div = averaged(
    function(a, b) return b * (log(b) - a) end,
    { { x { 4 }, x({ 4 }, SHARE), { reduction = "batchmean" } } }
  ),
  poisson_nll_loss = averaged(
    function(a, b)
      return exp(a) - b * a + (b > 1 and b * log(b) - b + log(2 * math.pi * b) / 2 or 0)
    end,
    { { x { 3 }, exactly { 0.5, 2, 5 }, { full = true } } }
  ),
  gaussian_nll_loss = averaged(
    function(a, b, v) return (log(v) + (a - b) ^ 2 / v) / 2 end,
    { { x { 2, 2 }, x { 2, 2 }, x({ 2, 1 }, SHARE) } }
  ),
  soft_margin_loss = averaged(
    function(a, sign) return log(1 + exp(-sign * a)) end,
    { { x { 4 }, SIGNS } }
  ),
  hinge_embedding_loss = averaged(
    function(a, sign) return sign == 1 and a or max(0, 1 - a) end,
    { { x { 4 }, SIGNS } }
  ),
  margin_ranking_loss = averaged(
    function(a, b, sign) return max(0, 0.5 - sign * (a - b)) end,
    { { x { 4 }, x { 4 }, SIGNS, { margin = 0.5 } } }
  ),
  multilabel_soft_margin_loss = averaged(
    function(a, b) return log(1 + exp(a)) - a * b end,
    { { x { 2, 2 }, x({ 2, 2 }, SHARE) } }
  ),
  nll_loss = entry(
    function(a) return Array.new({}, { -(3 * a:at { 1, 2 } + a:at { 3, 1 }) / 4 }) end,
    { { x { 3, 2 }, { 2, -100, 1 }, { weight = { 1, 3 } } }, result = wide }
  ),
  multi_margin_loss = by_row(function(row, target)
    return total(#row, function(c) return c == target and 0 or max(0, 1 - row[target] + row[c]) end)
      / #row
  end, { { x { 2, 3 }, { 3, 1 } } }),
  multilabel_margin_loss = by_row(function(row, targets)
    local first, second = targets[1], targets[2] > 0 and targets[2]
    return total(#row, function(c)
      if c == first or c == second then return 0 end
      return max(0, 1 - row[first] + row[c]) + (second and max(0, 1 - row[second] + row[c]) or 0)
    end) / #row
  end, { { x { 2, 4 }, { { 3, 1, -1, 2 }, { 2, -1, 4, 4 } } } }),
  cosine_embedding_loss = by_row(function(u, v, sign)
    local cosine = dot(u, v) / (dot(u, u) * dot(v, v)) ^ 0.5
    return sign == 1 and 1 - cosine or max(0, cosine)
  end, { { x { 4, 2 }, x { 4, 2 }, SIGNS } }),
  triplet_margin_loss = by_row(
    function(u, near, far) return max(0, 1 + distance(u, near) - distance(u, far)) end,
    { { x { 3, 2 }, x { 3, 2 }, x { 3, 2 } } }
  ),
  ctc_loss = entry(function(a, _, durations)
    local labels = { { 2, 2 }, { 3 } }
    return Array.build(
      { 2 },
      function(_, n) return -log(spelt(a, n, 1, durations[n], 1, labels[n])) end
    )
  end, {
    {
      x { 4, 2, 3 },
      { { 2, 2 }, { 3, -1 } },
      { 4, 2 },
      { 2, 1 },
      { reduction = "none" },
      derivatives = 1,
    },
    { x { 2, 2, 3 }, { 2, 2, 3 }, { 2, 2 }, { 2, 1 }, { reduction = "none" }, derivatives = 0 },
    result = wide,
  }),
}
