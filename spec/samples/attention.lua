local Array = require "spec.support.array"
local input = require "spec.support.input"
local neap = require "neap"

local x, exactly = input.values, input.exactly

local HALVES = "bfloat16 float16"
local CAUSAL = { causal = true }

local function number_of(value) return Array.is_array(value) and value[1] or value end

local function whole(value) return exactly(value, { dtype = "int64" }) end

-- The weight that the query at `index` gives each key, and the index of that query's keys.
local function weights_at(index, q, k, options)
  local n, query, key = #index, { unpack(index) }, { unpack(index) }
  if n > 2 then key[n - 2] = math.ceil(index[n - 2] * k:size(-3) / q:size(-3)) end
  local keys, mask = number_of(options.length) or k:size(-2), options.mask
  local weights, sum, own, cap = {}, 0, keys - q:size(-2) + index[n - 1], options.softcap
  local function document(j)
    local at = { unpack(index, 1, n - 3) }
    at[#at + 1] = j
    return options.documents:at(at)
  end
  for j = 1, options.causal and own or keys do
    local score = Array.total(q:size(-1), function(d)
      query[n], key[n - 1], key[n] = d, j, d
      return q:at(query) * k:at(key)
    end) * (options.scale or q:size(-1) ^ -0.5)
    score, query[n] = cap and cap * math.tanh(score / cap) or score, j
    local entry = mask and mask:at(query)
    weights[j] = not mask and math.exp(score)
      or mask.dtype == "bool" and entry * math.exp(score)
      or math.exp(score + entry)
    if math.abs(own - j) >= (options.window or math.huge) then weights[j] = 0 end
    if options.documents and document(own) ~= document(j) then weights[j] = 0 end
    sum = sum + weights[j]
  end
  for j, weight in ipairs(weights) do
    weights[j] = sum > 0 and weight / sum or 0
  end
  return weights, key
end

local function attention(q, k, v, options)
  local shape, n = { unpack(q.shape) }, #q.shape
  shape[n] = v:size(-1)
  return Array.build(shape, function(index)
    local weights, key = weights_at(index, q, k, options or {})
    return Array.total(#weights, function(j)
      key[n - 1], key[n] = j, index[n]
      return weights[j] * v:at(key)
    end)
  end)
end

-- A sample of B batches, H heads of T queries, and G heads of S keys, all D wide.
local function heads(B, H, G, T, S, D, options, fields)
  local sample = fields or {}
  sample[1], sample[2], sample[3] = x { B, H, T, D }, x { B, G, S, D }, x { B, G, S, D }
  sample[4] = options
  return sample
end

local function tiles(dropout)
  local samples = {}
  local function add(B, H, G, T, S, D, causal, layouts)
    local options = { causal = causal, dropout = dropout }
    local fields = { dtypes = HALVES, layouts = layouts or { "contiguous" } }
    table.insert(samples, heads(B, H, G, T, S, D, options, fields))
  end
  for _, D in ipairs { 32, 64, 128 } do
    for _, causal in ipairs { false, true } do
      add(2, 4, 2, 77, 77, D, causal, { "contiguous", "heads", "padded", "unaligned" })
      add(1, 3, 1, 50, 203, D, causal)
      if not dropout then
        add(1, 2, 2, 256, 256, D, causal)
        add(1, 2, 2, 203, 50, D, causal)
        add(2, 2, 1, 1, 131, D, causal)
        add(1, 1, 1, 3, 5, D, causal)
      end
    end
    add(1, 2, 1, 521, 521, D, true)
  end
  for _, D in ipairs { 8, 40, 80, 120 } do -- heads narrower than the kernel's tile
    add(2, 4, 2, 77, 90, D, true, { "contiguous", "padded" })
  end
  return samples
end

-- Ids for B rows of S keys, in runs of about `length`.
local function documents(B, S, length)
  local rows = {}
  for b = 1, B do
    rows[b] = {}
    for j = 1, S do
      rows[b][j] = math.floor((j + 13 * b) / length) % 3 - 1
    end
  end
  return whole(rows)
end

local function add_variants(samples, dropout)
  local function add(B, H, G, T, S, D, options)
    options.dropout = dropout
    local fields = { dtypes = HALVES, layouts = { "contiguous" } }
    table.insert(samples, heads(B, H, G, T, S, D, options, fields))
  end
  for _, D in ipairs { 64, 128, 200 } do
    add(2, 4, 2, 300, 300, D, { causal = true, window = 100, documents = documents(2, 300, 140) })
    add(1, 2, 1, 70, 333, D, { window = 65, softcap = 0.5 })
    add(2, 2, 2, 131, 77, D, { mask = input.mask { 2, 1, 131, 77 } })
    add(2, 2, 1, 77, 131, D, { causal = true, mask = x { 2, 77, 131 } })
  end
  return samples
end

local function large_samples()
  local samples = add_variants(tiles())
  for _, sample in ipairs {
    heads(2, 4, 2, 77, 77, 64, CAUSAL, { dtypes = "float64 float32" }),
    heads(2, 3, 3, 50, 131, 24, { scale = 0.3 }),
    heads(1, 2, 2, 65, 65, 64, { mask = input.mask { 65, 65 } }),
    heads(1, 4, 2, 3, 200, 64, { causal = true, length = 131 }),
    heads(1, 4, 2, 3, 200, 64, { causal = true, length = whole(131) }),
    heads(2, 4, 2, 1, 200, 64, { length = whole(131) }),
    heads(2, 4, 2, 1, 200, 128, { length = whole(200), mask = input.mask { 2, 1, 1, 200 } }),
    heads(2, 4, 2, 1, 200, 64, { length = whole(131), window = 50 }),
    heads(1, 2, 2, 70, 70, 256, CAUSAL, { dtypes = HALVES }),
    { x { 2, 2, 70, 44 }, x { 2, 2, 90, 44 }, x { 2, 2, 90, 20 }, dtypes = HALVES },
    heads(1, 2, 2, 130, 130, 64, { scale = 2 }, { dtypes = HALVES }), -- a few keys take all the weight
    heads(1, 2, 2, 130, 130, 64, { scale = -0.1, causal = true }, { dtypes = HALVES }),
  } do
    table.insert(samples, sample)
  end
  return samples
end

-- The values are the identity, so the result is the weights: each dropped, or else scaled up.
local function verify_dropout(results, q, k, v, options)
  local weights, p, dropped = attention(q, k, v), options.dropout, 0
  for i, value in ipairs(results[1]) do
    dropped = dropped + (value == 0 and 1 or 0)
    assert(
      value == 0 or math.abs(value * (1 - p) / weights[i] - 1) < 0.03,
      "a kept weight is wrong"
    )
  end
  assert(math.abs(dropped / #weights - p) < 0.06, dropped .. " were dropped")
end

local function rope(a, options)
  options = options or {}
  local n, width = #a.shape, a:size(-1)
  return Array.build(a.shape, function(index, i)
    local place, half = index[n], width / 2
    local pair = options.interleaved and math.ceil(place / 2) or (place - 1) % half + 1
    local is_first = place == (options.interleaved and 2 * pair - 1 or pair)
    local angle = (number_of(options.offset or 0) + index[n - 1] - 1)
      * (options.base or 10000) ^ (-2 * (pair - 1) / width)
    local side = is_first and 1 or -1
    local partner = a[i + side * (options.interleaved and 1 or half)]
    return a[i] * math.cos(angle) - side * partner * math.sin(angle)
  end)
end

return {
  attention = {
    reference = attention,
    samples = {
      { x { 3, 2 }, x { 4, 2 }, x { 4, 3 } },
      { x { 2, 3, 2 }, x { 2, 3, 2 }, x { 2, 3, 2 }, CAUSAL },
      heads(2, 4, 2, 2, 3, 2, { causal = true, scale = 0.4 }),
      heads(1, 1, 1, 4, 2, 2, CAUSAL), -- the first two queries see nothing
      heads(
        1,
        2,
        1,
        3,
        3,
        2,
        { mask = exactly({ { 1, 0, 1 }, { 0, 0, 0 }, { 0, 1, 1 } }, { dtype = "bool" }) }
      ),
      heads(1, 2, 2, 2, 3, 2, { mask = x { 2, 1, 3 } }),
      heads(1, 2, 1, 2, 5, 2, { causal = true, length = 3 }),
      heads(1, 2, 1, 2, 5, 2, { causal = true, length = whole(3) }),
      heads(2, 4, 2, 1, 5, 2, { length = whole(3) }),
      heads(2, 2, 1, 1, 5, 2, { length = whole(4), mask = input.mask { 2, 1, 1, 5 } }),
      heads(1, 1, 1, 1, 2, 2, { length = whole(0) }),
      heads(1, 1, 1, 0, 3, 2),
      heads(1, 2, 1, 5, 5, 2, { window = 2 }),
      heads(1, 1, 1, 3, 6, 2, { causal = true, window = 2, softcap = 0.7 }),
      heads(1, 1, 1, 6, 3, 2, { window = 2 }),
      heads(2, 2, 1, 4, 5, 2, { documents = documents(2, 5, 2) }),
      heads(1, 1, 1, 2, 3, 2, { softcap = 0.5, mask = x { 2, 3 } }),
      heads(2, 1, 1, 2, 6, 2, { length = 5, window = 3, documents = documents(1, 6, 3) }),
      heads(2, 1, 1, 2, 6, 2, { length = whole(5), window = 3, documents = documents(2, 6, 3) }),
      heads(1, 2, 1, 1, 6, 2, { length = whole(4), window = 2 }),
      {
        x { 2, 2, 1, 3, 2 },
        x { 2, 2, 1, 3, 2 },
        x { 2, 2, 1, 3, 2 },
        { mask = x { 2, 1, 1, 3, 3 }, documents = documents(2, 3, 2) },
      },
    },
    large = large_samples(),
  },
  ["attention with dropout"] = {
    dtypes = HALVES,
    call = neap.attention,
    verify = verify_dropout,
    samples = { { x { 20, 32 }, x { 32, 32 }, exactly(neap.eye(32):totable()), { dropout = 0.3 } } },
    large = add_variants(tiles(0.2), 0.2),
  },
  rope = {
    reference = rope,
    samples = {
      { x { 3, 4 } },
      { x { 2, 2, 6 }, { base = 50, offset = 7, interleaved = true } },
      { x { 2, 4 }, { offset = whole(1000) } },
    },
    large = {
      { x { 2, 3, 77, 64 }, layouts = { "contiguous", "heads", "padded", "unaligned" } },
      {
        x { 2, 3, 77, 128 },
        { interleaved = true, offset = 5 },
        layouts = { "contiguous", "heads" },
      },
      { x { 5, 301, 6 }, { base = 1e6 } },
      { x { 5, 301, 10 }, { interleaved = true } },
    },
  },
}
