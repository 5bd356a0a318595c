-- What the samples of scans, sorts, draws and index ops cannot show.
local neap = require "neap"

local NAN, INF = 0 / 0, math.huge

local function ints(values) return neap.tensor(values, { dtype = "int64" }) end

describe("selecting ops refuse", function()
  local x = neap.zeros(2, 3)
  local function assign(key, value)
    return function() x[key] = value end
  end
  for _, case in ipairs {
    { "gather: index 0 is outside 1..3 .*add 1", x.gather, x, 2, { { 0 }, { 1 } } },
    { "gather: ids has shape %[2%] and the tensor has %[2, 3%]", x.gather, x, 2, { 1, 1 } },
    { "gather: .*not be larger outside dimension 2", x.gather, x, 2, { { 1 }, { 1 }, { 1 } } },
    { "gather: ids is float32", x.gather, x, 2, neap.ones(2, 1) },
    { "gather: dimension 3 is outside 1..2", x.gather, x, 3, { { 1 } } },
    { "index_select: index %-1 is outside", x.index_select, x, 1, { -1 } },
    { "index_select: .*must be a vector", x.index_select, x, 1, { { 1 } } },
    { "index_select: 1.5 does not fit", x.index_select, x, 1, { 1.5 } },
    { "scatter: source is int64", x.scatter, x, 1, { { 1 } }, ints { { 1 } } },
    { "scatter: .*the source has %[1, 1%]", x.scatter, x, 1, { { 1, 1 } }, neap.ones(1, 1) },
    { "scatter_: index 4 is outside 1..3", x.scatter_, x, 2, { { 1 }, { 4 } }, 1 },
    { "index_add_: index 3 is outside 1..2", x.index_add_, x, 1, { 1, 3 }, 1 },
    { "index_add: source has shape %[1, 2%]", x.index_add, x, 1, { 1 }, neap.ones(1, 2) },
    { "index_copy: dimension 1 of %[0%] is empty", x.index_copy, neap.zeros(0), 1, { 1 }, 1 },
    { "index_copy_: .*broadcast view", x.index_copy_, x[1]:expand(2, 3), 1, { 1 }, 1 },
    { "one_hot: index 4 is outside 1..3", neap.one_hot, { 4 }, 3 },
    { "masked_select: the mask is float32", x.masked_select, x, x },
    { "index: index 3 is outside 1..2", assign(ints { 1, 3 }, 1) },
    { "index: ids is float32", assign(neap.ones(1), 1) },
    { "index: a mask of shape %[3%]", assign(neap.ones(3):gt(0), 1) },
    { "index: shape %[2%] does not broadcast to %[6%]", assign(x:eq(0), neap.ones(2)) },
    { "index: the value must be a tensor or a number", assign(x:eq(0), "1") },
    { "cumsum: there is no dimension 0", x.cumsum, x, 0 },
    { "topk: cannot take 4 from dimension 2 of %[2, 3%]", x.topk, x, 4 },
    { "searchsorted: shapes %[2, 3%] and %[3, 1%]", x.searchsorted, x, neap.ones(3, 1) },
    { "randperm: 257 does not fit in bfloat16", neap.randperm, 258, { dtype = "bfloat16" } },
    { "multinomial: cannot draw 4 .*replacement", x.multinomial, x, 4 },
    { "multinomial: the weights are int64", x.multinomial, ints { 1 }, 1 },
    { "multinomial: .*at least 1 above 0", x.multinomial, x, 1 },
    { "multinomial: .*at least 2 above 0", x.multinomial, neap.tensor { 0, 1, 0 }, 2 },
    { "multinomial: .*none below 0", x.multinomial, neap.tensor { 2, -1 }, 1 },
    { "multinomial: .*finite", x.multinomial, neap.tensor { 1, NAN }, 1 },
    { "multinomial: .*needs? finite", x.multinomial, neap.tensor { 1, INF }, 1 },
  } do
    it(case[1], function()
      assert.error_matches(function() case[2](unpack(case, 3)) end, case[1])
      assert.equal(0, x:abs():sum():item())
    end)
  end
end)

describe("a scatter in place", function()
  it("reads its source and ids before it writes", function()
    local x = ints { 2, 3, 1 }
    assert.same({ 1, 2, 3 }, x:index_copy_(1, x, x):totable())
  end)

  it("is noticed by a backward pass that saved the tensor", function()
    local x, w = neap.ones(2), neap.ones(2, { requires_grad = true })
    local y = (x * w):sum()
    x[ints { 1 }] = 5
    assert.error_matches(function() y:backward() end, "changed in place")
  end)

  it("carries gradients through a view", function()
    local x, v = neap.zeros(2, 3), neap.tensor({ 1, 2 }, { requires_grad = true })
    x[2][ints { 3, 1 }] = v;
    (x * neap.arange(1, 6):view(2, 3)):sum():backward()
    assert.same({ 6, 4 }, v.grad:totable())
  end)
end)

describe("half-precision sums are rounded once", function()
  local ones = neap.ones(1024, { dtype = "bfloat16" })

  it("in cumsum", function() assert.equal(1024, ones:cumsum(1):item(-1)) end)

  it("in index_add", function()
    local total = neap.zeros(1, { dtype = "bfloat16" }):index_add(1, ones:to "int64", ones)
    assert.equal(1024, total:item())
  end)
end)

describe("sort", function()
  it("tells apart integers that float64 cannot", function()
    local x = ints { 2 ^ 62, 2 ^ 62, -2 ^ 63 } + ints { 1, 0, 0 }
    assert.same({ 3, 2, 1 }, x:argsort():totable())
  end)
end)

describe("draws", function()
  local DRAWS = 40000

  local function assert_shares(wanted, ids)
    for class, count in ipairs(ids:one_hot(#wanted):sum(1):totable()) do
      assert.near(wanted[class], count / DRAWS, 0.01)
    end
  end

  before_each(function() neap.seed(7) end)

  it("follow the weights with replacement, however large", function()
    local weights = neap.tensor({ 1, 0, 3, 4 }, { dtype = "float64" }) * 4e307
    assert_shares({ 1 / 8, 0, 3 / 8, 4 / 8 }, weights:multinomial(DRAWS, { replacement = true }))
  end)

  it("follow the weights that are left without it", function()
    local ids = neap.tensor({ 1, 1, 2 }):expand(DRAWS, 3):multinomial(2)
    assert_shares({ 1 / 4, 1 / 4, 1 / 2 }, ids:select(2, 1))
    assert_shares({ 1 / 3, 1 / 3, 1 / 3 }, ids:select(2, 2))
  end)

  it("repeat with the seed, and differ from call to call", function()
    local first, second = neap.randperm(50):totable(), neap.randperm(50):totable()
    neap.seed(7)
    assert.same(first, neap.randperm(50):totable())
    assert.are_not.same(first, second)
  end)
end)
