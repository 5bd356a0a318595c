-- Attention's masks: each kernel against the formula, and those written by hand never stored.
local expect = require "spec.support.expect"
local interpret = require "spec.support.interpret"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local function distance(got, wanted)
  got, wanted = got:detach():to "float64", wanted:detach():to "float64"
  return (got - wanted):abs():max():item() / math.max(wanted:abs():max():item(), 1e-3)
end

-- In float64, from the mask as a tensor.
local function formula(q, k, v, options)
  local sharers = q:size(2) / k:size(2)
  q, k, v = q:to "float64", k:to "float64", v:to "float64"
  local scores = q:matmul_bt(k:repeat_interleave(sharers, 2)) / math.sqrt(q:size(-1))
  if options.softcap then scores = (scores / options.softcap):tanh() * options.softcap end
  local mask = options.as_mask or options.mask
  scores = mask.dtype == "bool" and mask:where(scores, -math.huge) or scores + mask
  local is_blind = scores:detach():max(-1, { keepdim = true }):eq(-math.huge)
  local weights = is_blind:where(0, is_blind:where(0, scores):softmax(-1))
  return weights:matmul(v:repeat_interleave(sharers, 2))
end

-- Each takes the positions of the queries [T, 1] and of the keys [S], ids [B, S] and slopes [H].
local CASES = {}

function CASES.packed(i, j, ids)
  local same = ids:narrow(2, -#i, #i):unsqueeze(3):eq(ids:unsqueeze(2))
  return { mask = same:logical_and((i - j):lt(90)):logical_and(i:ge(j)):unsqueeze(2) }
end

function CASES.options(i, j, ids)
  return { causal = true, window = 90, documents = ids, as_mask = CASES.packed(i, j, ids).mask }
end

function CASES.sinks(i, j) return { mask = j:le(3):logical_or((i - j):abs():lt(40)), softcap = 2 } end

function CASES.padding(_, j, ids) return { mask = (ids * 0 + j):gt(70):view(#ids, 1, 1, -1) } end

function CASES.triangle(i, j)
  return { mask = neap.ones({ #j, #i }, { dtype = "bool", device = j.device }):triu():t() }
end

function CASES.alibi(i, j, _, slopes)
  return { mask = (slopes:detach():view(-1, 1, 1) * (j - i)):masked_fill(j:gt(i), -math.huge) }
end

function CASES.learned(i, j, _, slopes) return { mask = -slopes:view(-1, 1, 1) * (j - i):abs() } end

local function inputs_for(device, kind, queries, keys, width)
  local on, inputs = { device = device, dtype = kind }, {}
  for i, shape in ipairs { { 2, 4, queries, width }, { 2, 2, keys, width }, { 2, 2, keys, width } } do
    inputs[i] = neap.randn(shape, on)
  end
  inputs[4] = neap.rand({ 4 }, { device = device }) / 8
  for _, x in ipairs(inputs) do
    x.requires_grad = true
  end
  inputs[5] = neap.arange(1, 2 * keys, { device = device }):floor_divide(150):view(2, keys)
  inputs[6] = neap.randn({ 2, 4, queries, width }, on)
  return inputs
end

local function work(case, attend)
  return function(q, k, v, slopes, ids, upstream)
    local j = neap.arange(1, k:size(3), { device = q.device })
    local options = case(j:narrow(1, -q:size(3), q:size(3)):unsqueeze(2), j, ids, slopes)
    if attend ~= formula then options.as_mask = nil end
    local y = attend(q, k, v, options)
    local grads = neap.gradients(y, { q, k, v, slopes }, { upstream = upstream:to(y.dtype) })
    return { y, unpack(grads) }
  end
end

local function compare(case, inputs, tolerance, ...)
  local wanted = work(case, formula)(unpack(inputs))
  for way, wrap in ipairs { function(fn) return fn end, ... } do
    local fn = wrap(work(case, neap.attention))
    for _ = 1, way > 1 and inputs[1].device ~= "cpu" and 3 or 1 do
      for n, got in ipairs(fn(unpack(inputs))) do
        local off = distance(got, wanted[n])
        assert(
          off <= tolerance * (n == 5 and 8 or 1),
          ("result %d of way %d is off by %g"):format(n, way, off)
        )
      end
    end
  end
end

on_devices("attention with a mask", function(device)
  local WIDTHS = { packed = 128, options = 128, sinks = 256, alibi = 72 }
  for name, case in pairs(CASES) do
    it("matches the formula for " .. name, function()
      neap.seed(1)
      if device == "cpu" then
        compare(case, inputs_for(device, "float32", 203, 270, 8), 2e-5, neap.compile, interpret)
      else
        local kind = name == "sinks" and "float16" or "bfloat16"
        compare(case, inputs_for(device, kind, 333, 400, WIDTHS[name] or 64), 0.02, neap.compile)
      end
    end)
  end

  it("shares a row equally if all of it has the lowest number added", function()
    local q, k, v, _, _, upstream = unpack(inputs_for(device, "bfloat16", 70, 80, 64))
    local y = neap.attention(q, k, v, { mask = neap.full({ 80 }, -3.4e38, { device = device }) })
    local even = v:to("float32"):mean(3, { keepdim = true }):repeat_interleave(2, 2):expand(y.shape)
    assert.is_true(distance(y, even) < 0.02)
    local got = neap.gradients(y, { v }, { upstream = upstream })[1]
    assert.is_true(
      distance(got, neap.gradients(even, { v }, { upstream = upstream:to "float32" })[1]) < 0.02
    )
  end)

  it("reads operands that are broadcast, and scores that keep rising", function()
    local on = { device = device, dtype = "float16" }
    local rising = neap.linspace(0, 1, 300, on):unsqueeze(2) * neap.ones(64, on)
    for _, size in ipairs { 4, 400 } do
      local q, k = neap.full({ 64 }, size, on):expand(2, 2, 300, 64), rising:expand(2, 2, 300, 64)
      local v, all = neap.randn({ 2, 1, 300, 64 }, on):expand(k.shape), neap.ones({ 300, 300 }, on)
      local wanted = formula(q, k, v, { mask = all:tril():to "bool" })
      assert.is_true(distance(neap.attention(q, k, v, { causal = true }), wanted) < 3e-3)
    end
  end)

  it("reads keys and values where they lie, for a few queries", function()
    local on = { device = device }
    local k, v = neap.randn({ 2, 150, 2, 2, 8 }, on):permute({ 1, 4, 2, 3, 5 }):chunk(2, 4)
    local q, options = neap.randn({ 2, 4, 3, 8 }, on), { mask = neap.arange(1, 150, on):gt(70) }
    k, v = k:squeeze(4), v:squeeze(4)
    assert.is_true(distance(neap.attention(q, k, v, options), formula(q, k, v, options)) < 2e-5)
  end)

  it("has a second derivative of the weights that it dropped", function()
    local kind = device == "cpu" and "float64" or "bfloat16"
    local q, k, v, _, ids, upstream = unpack(inputs_for(device, kind, 70, 150, 8))
    local options = { causal = true, documents = ids, dropout = 0.3 }
    local function fn(a, create_graph)
      local y = neap.attention(a, k, v, options)
      local dq = neap.gradients(y, { a }, { upstream = upstream, create_graph = create_graph })[1]
      return dq, create_graph and neap.gradients(dq:sum(), { a })[1]
    end
    local function seeded(f, ...)
      neap.seed(2)
      return f(...)
    end
    for _, f in ipairs { fn, neap.compile(fn) } do
      local first, second = seeded(f, q, true)
      assert.is_true(distance(first, (seeded(fn, q))) < (device == "cpu" and 1e-12 or 0.03))
      if device == "cpu" then
        assert.is_true(
          distance(second, (seeded(fn, q + 1e-5) - seeded(fn, q - 1e-5)) / 2e-5) < 1e-6
        )
      end
    end
  end)

  it("gives a result that can be viewed anyhow, and changed before backward", function()
    local q, k, v = unpack(inputs_for(device, "bfloat16", 5, 5, 8))
    local y = neap.attention(q, k, v, { mask = neap.eye(5, { device = device }):to "bool" })
    y:view(8, 5, 8):mul_(2):sum():backward()
    assert.equal(4, v.grad:min():item())
  end)

  it("goes a few queries at a time where it has no kernel", function()
    local on = { device = device }
    local q, k = neap.randn({ 150, 4 }, on), neap.randn({ 2 ^ 16 + 5, 4 }, on)
    local ids, mask = neap.arange(1, #k, on):floor_divide(70), neap.rand({ 150, #k }, on):gt(0.2)
    q.requires_grad = true
    local function run(length)
      local options = { causal = true, window = 50, documents = ids, mask = mask, length = length }
      local y = neap.attention(q, k, k, options)
      return neap.cat { y, neap.gradients(y:square():sum(), { q })[1] }
    end
    assert.is_true(
      distance(run(neap.tensor(#k, { dtype = "int64", device = device })), run()) < 1e-4
    )
  end)
end)

describe("a mask that is written by hand", function()
  local function bytes_moved(case, length, target)
    local inputs, bytes = inputs_for("cpu", "bfloat16", length, length, 8), 0
    for _, launch in ipairs(neap.explain(work(case, neap.attention), inputs, { target = target })) do
      bytes = bytes + launch.bytes
    end
    return bytes
  end

  for _, name in ipairs { "packed", "options", "sinks", "triangle", "alibi" } do
    it("is never stored, for " .. name, function()
      for _, target in ipairs { "cpu", "sm_90" } do
        assert.is_true(bytes_moved(CASES[name], 2 ^ 14, target) < 2 ^ 28 / 4, target)
      end
    end)
  end

  it("costs no copy of the result", function()
    local x, layer = neap.randn({ 2, 70, 4, 8 }, { requires_grad = true }), neap.nn.Linear(32, 32)
    local function fn(mask)
      local heads = x:transpose(2, 3)
      local y = neap.attention(heads, heads, heads, { mask = mask })
      layer(y:transpose(2, 3):flatten(3)):sum():backward()
    end
    assert.equal(#neap.explain(fn, {}) + 1, #neap.explain(fn, { neap.rand(70, 70):gt(0.5) }))
  end)

  it("has its squares found once for all layers, until it changes", function()
    local x, ids = neap.randn(1, 1, 70, 8), neap.ones({ 70 }, { dtype = "int64" })
    local function fn()
      local y = x
      for layer = 1, 4 do
        if layer == 4 then ids:narrow(1, 1, 64):add_(1) end
        y = neap.attention(y, x, x, { documents = ids })
      end
      return y
    end
    assert.equal(2, select(2, tostring(neap.explain(fn, {})):gsub("attention_squares", "")))
    local wanted = fn()
    ids:fill_(1)
    assert.equal(0, distance(neap.compile(fn)(), wanted))
  end)

  it("is computed in the CPU's kernels once it is large", function()
    neap.seed(1)
    local inputs = inputs_for("cpu", "float32", 700, 777, 4)
    local fn = work(CASES.packed, neap.attention)
    local wanted = fn(unpack(inputs))
    for n, got in ipairs(neap.compile(fn)(unpack(inputs))) do
      assert.equal(0, distance(got, wanted[n]))
    end
  end)

  it("is stored on the CPU if it is small beside the queries", function()
    local function reads_a_mask(batch)
      local x = neap.zeros(1, 1, 1100, 8):expand(batch, 1, 1100, 8)
      local plan = neap.explain(function()
        local at = neap.arange(1, 1100)
        return neap.attention(x, x, x, { mask = at:unsqueeze(2):ge(at) })
      end, {})
      return plan[#plan - 1].bytes > 1100 ^ 2
    end
    assert.is_false(reads_a_mask(2))
    assert.is_true(reads_a_mask(64))
  end)

  it("is stored if what it was made from has changed since", function()
    local x = neap.randn(1, 1, 70, 8)
    local function fn()
      local at = neap.arange(1, 70):clone():mul_(1)
      local mask = at:unsqueeze(2):ge(at)
      at:zero_()
      return neap.attention(x, x, x, { mask = mask })
    end
    assert.is_true(distance(interpret(fn)(), neap.attention(x, x, x, { causal = true })) < 1e-5)
  end)
end)

describe("attention's options", function()
  it("refuse what does not fit", function()
    local x, ids = neap.randn(2, 1, 5, 4), neap.ones({ 2, 5 }, { dtype = "int64" })
    local function refuses(options, ...)
      expect.error(function() neap.attention(x, x, x, options) end, "attention", ...)
    end
    refuses({ window = 0 }, "window")
    for _, length in ipairs { 6, -1, 2.5, true } do
      refuses({ length = length }, "length is", "from 0 to the 5 keys")
    end
    refuses({ softcap = -1 }, "softcap")
    refuses({ documents = ids:to "float32" }, "integers of shape [2, 5]")
    refuses({ documents = ids:narrow(2, 1, 4) }, "[2, 4]")
    refuses({ documents = ids, length = 3 }, "its own key")
  end)
end)
