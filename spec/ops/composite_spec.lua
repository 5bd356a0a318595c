-- What the samples of the composite ops cannot show: compile, views, memory, ties and bad input.
local expect = require "spec.support.expect"
local neap = require "neap"
local on_devices = require "spec.support.on_devices"

local NAN, INF = 0 / 0, math.huge

local function ids(list, device) return neap.tensor(list, { dtype = "int64", device = device }) end

local function gradient(fn, x)
  x = x:detach()
  x.requires_grad = true
  return neap.gradients(fn(x):sum(), { x })[1]
end

-- Each takes a [6, 8] matrix.
local PROGRAMS = {
  windows = function(x) return ((x * 2):unfold(2, 3, 2):unfold(1, 4, 1) + 1):square():sum(-1) end,
  signs = function(x)
    return x:copysign(-0 * x):ldexp(2) + x:frexp() + x:nextafter(9) + x:copysign(-0)
  end,
  bits = function(x)
    local n = (x:detach() * 1000):to "int32"
    local mixed = n:bitwise_left_shift(21):bitwise_xor(n):bitwise_right_shift(n:bitwise_and(7))
    return x * mixed:bitwise_or(2):gcd(n:lcm(6)):bitwise_not() + x:gt(0):bitwise_xor(x:lt(1))
  end,
  order = function(x)
    return x:median() * x:quantile({ 0.2, 0.9 }, 1) + x:cummax(2):logcumsumexp(1)[6]
  end,
  bins = function(x) return x[1] * x:histogram(8) end,
  scatter = function(x) return x:index_reduce(1, { 2, 2, 5 }, x:narrow(1, 3, 3), "amax") end,
  sample = function(x) return x:view(1, 1, 6, 8):grid_sample(x:view(1, 6, 4, 2)) end,
  ctc = function(x) return x:log_softmax():ctc_loss({ 2, 2 }, 6, 2) end,
}

on_devices("composite ops", function(device)
  local function tensor(list) return neap.tensor(list, { device = device }) end

  for name, program in pairs(PROGRAMS) do
    it("give the same compiled: " .. name, function()
      local function both(x) return program(x), gradient(program, x) end
      local compiled = neap.compile(both)
      for seed = 1, 2 do
        neap.seed(seed)
        local x = neap.randn(6, 8, { device = device })
        local got, wanted = { compiled(x) }, { both(x) }
        expect.close(wanted[1], got[1])
        expect.close(wanted[2], got[2])
      end
    end)
  end

  it("refuse under compile a result whose size depends on values", function()
    assert.error_matches(function() neap.compile(neap.unique)(tensor { 1 }) end, "compile")
  end)

  it("check ids and lengths that are on the device, compiled too", function()
    local x, weight = tensor { { 1, 2 }, { 3, 4 } }, tensor { { 1 }, { 2 } }
    for _, case in ipairs {
      { function(bad) return x:index_put({ { 1 }, bad }, 0) end, { 3 } },
      { function(bad) return bad:unravel_index { 2, 2 } end, { 5 } },
      { function(bad) return neap.embedding_bag({ 1, 2 }, weight, bad) end, { 0, 1 } },
      { function(bad) return neap.embedding_bag({ 1, 2 }, weight, bad) end, { 1, 3, 2 } },
      { function(bad) return x:ctc_loss({ 2 }, bad, 1) end, { 3 } },
      { function(bad) return x:masked_scatter(bad:gt(0), x[1]) end, { 1, 1 } },
    } do
      for _, fn in ipairs { case[1], neap.compile(case[1]) } do
        assert.error_matches(function() fn(ids(case[2], device)):totable() end, "outside 1..")
      end
    end
  end)

  it("give NaN for values that have no answer", function()
    local x = tensor { 0.5, 1.5 }
    for _, y in ipairs {
      x:quantile(x)[2],
      x:binary_cross_entropy(x),
      x:gaussian_nll_loss(x, -x),
      x:cov { aweights = { 3, -1 } },
      tensor({ 1, INF }):histogram(2),
      (x:histogram { 2, 1 }),
    } do
      assert.is_true(y:isnan():all():item())
    end
  end)

  it("share a gradient among equal winners", function()
    local x = tensor { 2, 5, 2, INF, INF }
    expect.close({ 0.5, 0, 0.5 }, gradient(neap.median, x:narrow(1, 1, 3)))
    local function largest(y)
      return tensor({ 5, 0 }):scatter_reduce(1, { 1, 1, 1, 2, 2 }, y, "amax")
    end
    expect.close({ 0, 0.5, 0, 0.5, 0.5 }, gradient(largest, x))
  end)

  it("keep gradients finite at the edges", function()
    local x = tensor { 0, 1 }
    expect.close({ -5e11, 5e11 }, gradient(function(p) return p:binary_cross_entropy(1 - x) end, x))
    expect.close({ { 0, 0 }, { 0, 0 } }, gradient(neap.pdist, x:expand(2, 2)))
    local function impossible(y) return y:ctc_loss({ 2, 2 }, 2, 2, { zero_infinity = true }) end
    expect.close({ { 0, 0 }, { 0, 0 } }, gradient(impossible, x:expand(2, 2)))
  end)

  it("find the same distances in bulk, and 0 between equal rows", function()
    neap.seed(1)
    local a = neap.randn(130, 64, { device = device }) + 100
    for _, p in ipairs { 2, 1 } do
      local function bulk(x) return x:cdist(a, { p = p }) end
      local function plain(x) return (x:unsqueeze(2) - a):norm(3, { p = p }) end
      expect.close(plain(a), bulk(a))
      assert.equal(130, bulk(a):eq(0):sum():item())
      expect.close(gradient(plain, a), gradient(bulk, a))
    end
  end)
end)

describe("unfold", function()
  it("is a view, which takes writes only where its windows are apart", function()
    local x = neap.arange(1, 5)
    local overlapping = x:unfold(1, 3, 1)
    x:unfold(1, 2, 3):zero_()
    assert.same({ { 0, 0, 3 }, { 0, 3, 0 }, { 3, 0, 0 } }, overlapping:totable())
    assert.error_matches(function() overlapping:add_(1) end, "overlapping windows")
  end)
end)

describe("unique", function()
  it("keeps each NaN, and tells apart integers that doubles do not", function()
    assert.equal(3, #neap.tensor({ NAN, 0, NAN, -0 }):unique())
    assert.equal(2, #(ids({ { 1, 0 }, { 1, 1 }, { 1, 0 } }) + ids { 0, 2 ^ 60 }):unique(1))
  end)
end)

describe("misuse of composite ops", function()
  local x = neap.ones(2, 3)
  for _, misuse in ipairs {
    { "bitwise_and", "not defined for float32", x, x },
    { "quantile", "each q must be a number from 0 to 1", x, 50 },
    { "quantile", "interpolation is 'cubic'", x, 0.5, { interpolation = "cubic" } },
    { "median", "dimension 1 of [0] is empty", neap.ones(0), 1 },
    { "kthvalue", "cannot take 4", x, 4 },
    { "histogram", "must be finite, with its lower end first", x, 3, { range = { 1, 0 } } },
    { "unfold", "a window of 4", x, 2, 4, 1 },
    { "movedim", "dimension 1 is listed twice", x, { 1, 1 }, { 1, 2 } },
    { "tensor_split", "must not fall", x, { 3, 2 }, 2 },
    { "tensordot", "have sizes [3] and [2]", x, x, 1 },
    { "scatter_reduce", "the reduction is 'max'", x, 1, { { 1 } }, x, "max" },
    { "nll_loss", "add 1 to 0-based", x, { 0, 1 } },
    { "ctc_loss", "each of input_lengths must be from 0 to 2", x, { 2 }, 3, 1 },
    { "grid_sample", "x has shape [2, 3] and grid has [2, 3]", x, x },
  } do
    it(("%s says: %s"):format(misuse[1], misuse[2]), function()
      local ok, message = pcall(neap[misuse[1]], unpack(misuse, 3))
      assert.is_false(ok)
      assert.matches("composite_spec.lua:%d+: " .. misuse[1] .. ": ", message)
      assert.matches(misuse[2], message, 1, true)
    end)
  end
end)
