local Array = require "spec.support.array"
local formula = require "spec.support.formula"
local input = require "spec.support.input"

local x, exactly, entry, sum, mean =
  input.values, input.exactly, formula.entry, formula.sum, formula.mean

local known = formula.known

local NAN, INF = 0 / 0, math.huge
local WITH_IDS, ORDERED = { "same", "int64" }, "float64 float32 bfloat16 int32"
local GAPS = exactly { { 3, NAN, 1, 2, NAN }, { 5, 4, 4, 7, 6 }, { NAN, NAN, NAN, NAN, NAN } }
local TIES = exactly { { 2, 7, 2, 7, 1 }, { 3, 3, 9, 3, 9 } }

local function numbers(line)
  local kept = {}
  for _, value in ipairs(line) do
    kept[#kept + 1] = value == value and value or nil
  end
  return kept
end

-- The positions in a stable order, with NaN last.
local function ranking(line)
  local order = {}
  for i = 1, #line do
    order[i] = i
  end
  table.sort(order, function(i, j)
    local a, b = line[i] == line[i] and line[i] or INF, line[j] == line[j] and line[j] or INF
    return a < b or a == b and i < j
  end)
  return order
end

local function chosen(a, dim, choose)
  local values = a:reduce(dim, false, function(line) return line[choose(line)] end)
  if not dim then return values end
  return values, a:reduce(dim, false, choose)
end

local function median(skips)
  return entry(function(a, dim)
    return chosen(a, dim, function(line)
      local count = #numbers(line)
      return ranking(line)[(count < #line and not skips or count == 0) and count + 1 or math.ceil(
        count / 2
      )]
    end)
  end, {
    { x { 4, 3 }, 1, dtypes = ORDERED },
    { x { 2, 3 } },
    { GAPS, 2, derivatives = 0 },
    large = { { x { 33, 2501 }, 2, dtypes = "float32" } },
    result = WITH_IDS,
  })
end

local function quantile(skips)
  return entry(function(a, q, dim, options)
    local function of(share)
      return a:reduce(dim, false, function(line)
        local kept = numbers(line)
        if #kept == 0 or #kept < #line and not skips then return NAN end
        table.sort(kept)
        local rank = share * (#kept - 1) + 1
        local low, high = kept[math.floor(rank)], kept[math.ceil(rank)]
        return options and high or low + (high - low) * (rank % 1)
      end)
    end
    if type(q) == "number" then return of(q) end
    return Array.build({ #q, unpack(of(0).shape) }, function(at) return of(q[at[1]])[at[2]] end)
  end, {
    { x { 4, 2 }, { 0, 0.3, 1 }, 1 },
    { x { 2, 3 }, 0.5, nil, { interpolation = "higher" } },
    { GAPS, 0.25, 2, derivatives = 0 },
  })
end

local function skipping(total)
  return entry(function(a, dims)
    return a:reduce(dims, false, function(line) return total(numbers(line)) end)
  end, { { x { 2, 3 } }, { GAPS, 2, derivatives = 0 } })
end

local function covariance(u, v, weights)
  local total = weights and sum(weights) or #u
  local function weighted(fn)
    return Array.total(#u, function(i) return (weights and weights[i] or 1) * fn(i) end)
  end
  local p, q =
    weighted(function(i) return u[i] end) / total, weighted(function(i) return v[i] end) / total
  return weighted(function(i) return (u[i] - p) * (v[i] - q) end) / (total - 1)
end

local function rows_of(a)
  return a:reduce(2, false, function(line) return line end)
end

local function between_rows(a, b, fn)
  local first, second = rows_of(a), rows_of(b)
  return Array.build({ #first, #second }, function(at) return fn(first[at[1]], second[at[2]]) end)
end

local function with_mean(power)
  return entry(function(a, dims)
    return a:reduce(dims, false, function(line) return covariance(line, line) ^ power end),
      a:reduce(dims, false, mean)
  end, { { x { 2, 4 }, 2 } })
end

local function running(sign)
  return entry(function(a, dim)
    local function leaders(line)
      local ids = {}
      for i, value in ipairs(line) do
        ids[i] = (i == 1 or value ~= value or sign * value >= sign * line[ids[i - 1]]) and i
          or ids[i - 1]
      end
      return ids
    end
    local function values(line)
      return Array.map(function(id) return line[id] end, Array.new({ #line }, leaders(line)))
    end
    return a:along(dim, values), a:along(dim, leaders)
  end, {
    { x { 4, 2 }, 1, dtypes = ORDERED .. " uint8 bool" },
    { TIES, 2, derivatives = 0 },
    { GAPS, -1, derivatives = 0 },
    large = {
      { x { 300001 }, 1, dtypes = "float32 int64" },
      { x { 33, 2501 }, 2, dtypes = "bfloat16 int8" },
      { x { 2501, 33 }, 1, dtypes = "float64 bool" },
    },
    result = WITH_IDS,
  })
end

local function distance(u, v, p)
  return Array.total(#u, function(i) return math.abs(u[i] - v[i]) ^ p end) ^ (1 / p)
end

local function length(u)
  return Array.total(#u, function(i) return u[i] ^ 2 end) ^ 0.5
end

local function areas(line, places)
  local totals = {}
  for i = 2, #line do
    totals[i - 1] = (totals[i - 2] or 0) + (line[i] + line[i - 1]) * (places[i] - places[i - 1]) / 2
  end
  return totals
end

local BOTH = { return_inverse = true, return_counts = true }
local ROWS, PLACES =
  exactly { { 2, 1, 5 }, { 2, 1, 5 }, { 2, 1, 4 }, { 1, 9, 9 }, { 2, 1, 5 } },
  exactly { 0, 1, 3, 4 }
local FOUND = { "same", "int64", "int64" }

return {
  median = median(false),
  nanmedian = median(true),
  quantile = quantile(false),
  nanquantile = quantile(true),
  kthvalue = entry(function(a, k, dim)
    return chosen(a, dim, function(line) return ranking(line)[k] end)
  end, { { x { 4, 2 }, 3, 1 }, result = WITH_IDS, dtypes = ORDERED }),
  mode = known {
    { TIES, derivatives = 0 },
    { exactly { 4, 1, 3 }, 1 },
    derivatives = 2,
    results = { { { 2, 3 }, { 3, 4 } }, { 1, 2 } },
    result = WITH_IDS,
    dtypes = ORDERED,
  },
  nansum = skipping(sum),
  nanmean = skipping(mean),
  count_nonzero = known {
    { exactly { { 0, 2, NAN }, { 0, 0, 1 } }, 2 },
    results = { [2] = { { 2, 1 } } },
    result = "int64",
  },
  aminmax = entry(function(a, dims)
    local function by(fn)
      return a:reduce(dims, false, function(line) return fn(unpack(line)) end)
    end
    return by(math.min), by(math.max)
  end, { { x { 2, 3 }, 2 } }),
  var_mean = with_mean(1),
  std_mean = with_mean(0.5),
  cov = entry(function(a, options)
    return between_rows(
      a,
      a,
      function(u, v) return covariance(u, v, options and options.fweights) end
    )
  end, { { x { 2, 4 } }, { x { 2, 3 }, { fweights = { 1, 3, 2 } } } }),
  corrcoef = entry(function(a)
    return between_rows(
      a,
      a,
      function(u, v) return covariance(u, v) / (covariance(u, u) * covariance(v, v)) ^ 0.5 end
    )
  end, { { x { 2, 4 } } }),
  histogram = known {
    { exactly { 1, 2, 1, 5, 4 }, 2 },
    { exactly { 0, 1, 2, 3, 9, NAN }, { 1, 2, 4 }, { density = true } },
    results = { [2] = { { 3, 2 }, { 1, 3, 5 } }, [3] = { { 1 / 3, 1 / 3 }, { 1, 2, 4 } } },
    dtypes = "float64 float32",
  },
  histogramdd = known {
    { exactly { { 0, 0 }, { 1, 3 }, { 2, 3 }, { 5, 1 } }, { 2, 1 }, { range = { 0, 2, 0, 4 } } },
    results = { [3] = { { { 1 }, { 2 } }, { 0, 1, 2 }, { 0, 4 } } },
    dtypes = "float64 float32",
  },
  unique = known {
    { TIES, BOTH },
    { ROWS, 1, BOTH },
    results = {
      [2] = { { 1, 2, 3, 7, 9 }, { { 2, 4, 2, 4, 1 }, { 3, 3, 5, 3, 5 } }, { 1, 2, 3, 2, 2 } },
      [3] = { { { 1, 9, 9 }, { 2, 1, 4 }, { 2, 1, 5 } }, { 3, 3, 2, 1, 3 }, { 1, 1, 3 } },
    },
    result = FOUND,
    dtypes = ORDERED,
  },
  unique_consecutive = known {
    { exactly { 1, 1, 2, 1 }, BOTH },
    results = { [2] = { { 1, 2, 1 }, { 1, 1, 2, 3 }, { 2, 1, 1 } } },
    result = FOUND,
    dtypes = ORDERED,
  },
  isin = known {
    { exactly { 1, 2, NAN, 9 }, { 3, NAN, 2 } },
    results = { [2] = { { 0, 1, 0, 0 } } },
    result = "bool",
  },
  cummax = running(1),
  cummin = running(-1),
  logcumsumexp = entry(function(a, dim)
    return a:along(dim, function(line)
      for i = 2, #line do
        local top = math.max(line[i - 1], line[i])
        line[i] = top == -INF and top
          or top + math.log(math.exp(line[i - 1] - top) + math.exp(line[i] - top))
      end
      return line
    end)
  end, {
    { x { 4, 2 }, 1 },
    { exactly { -INF, -INF, -900, -901, 900, 3 }, 1, derivatives = 0 },
    large = { { x { 5, 30001 }, 2, dtypes = "float32" } },
  }),
  diff = entry(function(a, dim)
    return a:along(
      dim,
      function(v) return { v[3] - 2 * v[2] + v[1], v[4] - 2 * v[3] + v[2] } end,
      2
    )
  end, { { x { 4, 2 }, 1, { n = 2 } }, dtypes = ORDERED }),
  -- Second-order differences are exact for a parabola.
  gradient = known {
    { exactly { 1, 4, 9, 16 } },
    { exactly { 0, 1, 9, 16 }, 1, { spacing = PLACES, edge_order = 2 } },
    results = { { { 3, 4, 6, 7 } }, [3] = { { 0, 2, 6, 8 } } },
    derivatives = 2,
  },
  trapezoid = entry(function(a, dim, options)
    return a:reduce(dim, false, function(line) return areas(line, options.x)[3] end)
  end, { { x { 4, 2 }, 1, { x = PLACES } } }),
  cumulative_trapezoid = entry(function(a)
    return a:along(2, function(line) return areas(line, { 2, 4, 6 }) end, 2)
  end, { { x { 2, 3 }, { dx = 2 } } }),
  cdist = entry(function(a, b, options)
    return between_rows(a, b, function(u, v) return distance(u, v, options and options.p or 2) end)
  end, {
    { x { 2, 3 }, x { 3, 3 } },
    { x { 2, 2 }, x { 2, 2 }, { p = 3 } },
    large = { { x { 129, 70 }, x { 130, 70 }, dtypes = "float64 float32" } },
  }),
  pdist = entry(function(a)
    local all = between_rows(a, a, function(u, v) return distance(u, v, 2) end)
    return Array.new({ 3 }, { all[2], all[3], all[6] })
  end, { { x { 3, 2 } } }),
  pairwise_distance = entry(function(a, b)
    return Array.map(function(u, v) return u - v + 1e-6 end, a, b):reduce(2, false, length)
  end, { { x { 2, 3 }, x { 3 } } }),
  normalize = entry(function(a)
    return Array.map(function(v, norm) return v / norm end, a, a:reduce(2, true, length))
  end, { { x { 2, 3 } } }),
  cosine_similarity = entry(function(a, b)
    local dots = Array.map(function(u, v) return u * v end, a, b):reduce(2, false, sum)
    return Array.map(
      function(dot, p, q) return dot / p / q end,
      dots,
      a:reduce(2, false, length),
      b:reduce(2, false, length)
    )
  end, { { x { 2, 3 }, x { 1, 3 } } }),
  renorm = entry(function(a, _, _, limit)
    return Array.map(
      function(v, norm) return norm > limit and v * limit / (norm + 1e-7) or v end,
      a,
      a:reduce(2, true, length)
    )
  end, { { exactly { { 3, 4 }, { 0.5, 0.25 } }, 2, 1, 2 } }),
}
