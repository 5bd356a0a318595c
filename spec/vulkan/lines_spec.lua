-- Scans, sorts, scatters and draws in shaders, beside the CPU's.
local compare = require "spec.support.compare"
local core = require "neap.core"
local expect = require "spec.support.expect"
local neap = require "neap"
local target = require "neap.compile.target"

local ops, DEVICE = core.ops, "vulkan"

local function moved(list)
  local all = {}
  for i, x in ipairs(list) do
    all[i] = x:to(DEVICE)
  end
  return unpack(all)
end

-- Plans for the least device that Vulkan allows, with so few blocks that the grid has two axes.
local function on_less(fn, ...)
  local chosen = target.of(DEVICE)
  local threads, blocks = chosen.most_threads, chosen.most_blocks
  chosen.most_threads, chosen.most_blocks = 256, 7
  local ok, result = pcall(neap.compile(fn), ...)
  chosen.most_threads, chosen.most_blocks = threads, blocks
  return assert(ok, result) and result
end

local function agrees(fn, operands, tolerance, is_also_on_less)
  neap.seed(2)
  local wanted = fn(unpack(operands))
  neap.seed(2)
  compare.tensors("the result", fn(moved(operands)), wanted, tolerance)
  if not is_also_on_less then return end
  neap.seed(2)
  compare.tensors("the result on less", on_less(fn, moved(operands)), wanted, tolerance)
end

local function skewed(count, rows) return (neap.rand(count):pow(4) * rows):to "int64" + 1 end

describe("shaders #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  local function lack_float64()
    local shaders = target.of(DEVICE).shaders
    local had = shaders.has_float64
    finally(function() shaders.has_float64 = had end)
    shaders.has_float64 = false
  end

  it("scan lines of any length, both ways", function()
    for _, shape in ipairs { { 3, 1, 2 }, { 2, 67, 9 }, { 2, 9001, 1 } } do
      local x, gates = neap.randn(shape), neap.rand(shape)
      for _, reverses in ipairs { false, true } do
        agrees(function(a) return ops.cumsum(a, 2, reverses) end, { x }, nil, reverses)
        agrees(function(a, b) return ops.recurrence(a, b, 2, reverses) end, { x, gates })
      end
    end
    agrees(function(a) return ops.cumsum(a, 1) end, { neap.randint(-2 ^ 40, 2 ^ 40, { 50 }) }, 0)
    local x = neap.randn(50)
    x[31] = 0 / 0
    agrees(function(a) return ops.running_max(a, 1) end, { x }, 0)
  end)

  it("keep a product whose parts overflow float32", function()
    lack_float64()
    local x = neap.tensor { { 0, 0, 0, 0 }, { 1e-30, 1e-30, 1, 1 } }:repeat_interleave(5, 2)
    x[{ 1, { 2, -1 } }], x[{ 2, { 3, 10 } }], x[{ 2, { 13, 15 } }] = 1e30, 1, 1e25
    agrees(function(a) return ops.cumprod(a, 2) end, { x })
  end)

  it("sort stably, with NaN last", function()
    for _, case in ipairs {
      { "float32", { 5, 37, 3 }, 37 },
      { "float32", { 2, 4099, 1 }, 4099, true },
      { "float32", { 1, 4500, 2 }, 7, true },
      { "int64", { 1, 1025, 1 }, 1025 },
    } do
      local x = (neap.randn(case[2]) * 20):round()
      x[{ 1, { 2, 5 }, 1 }] = neap.tensor { 0 / 0, -math.huge, -0.0, -(0 / 0) }
      for _, descends in ipairs { false, true } do
        local function order(a) return ops.argsort(a, 2, descends, case[3]) end
        agrees(order, { x:to(case[1]) }, 0, case[4])
      end
    end
  end)

  it("sort float64 in full on a device that lacks it", function()
    lack_float64()
    local x = neap.randn(61, { dtype = "float64" }) * 1e-12 - 1
    x[7], x[9] = 0 / 0, math.huge
    agrees(function(a) return ops.argsort(a, 1, false, 61) end, { x }, 0)
  end)

  it("search sorted lines, and find where a mask is true", function()
    local sorted, values = (neap.randn(3, 41):round():sort(2)), neap.randn(3, 100):round()
    for _, right in ipairs { false, true } do
      local function search(a, b) return ops.searchsorted(a, b, right) end
      agrees(search, { sorted, values }, 0)
      agrees(search, { sorted[1], values }, 0)
    end
    local counts = neap.rand(700):lt(0.3):cumsum(1)
    agrees(function(a) return ops.true_places(a, counts:item(700)) end, { counts }, 0)
  end)

  it("sum the rows of common and rare ids", function()
    for _, case in ipairs { { 9, 5, 3 }, { 600, 7, 132 }, { 9000, 3, 2 }, { 700, 5000, 2 } } do
      local count, rows, width = unpack(case)
      local function sums(ids, x) return ops.embedding_backward(ids, x:narrow(2, 5, width), rows) end
      agrees(sums, { skewed(count, rows), neap.randn(count, width + 4) }, nil, count == 9000)
    end
    local function added(ids, x, to) return ops.embedding_backward(ids, x, 7) + to * 2 end
    agrees(added, { skewed(40, 7), neap.randn(40, 3), neap.randn(7, 3) }, nil, true)
  end)

  it("write and join at ids, where the last of equals wins", function()
    local x, source = neap.randn(2, 5, 3), neap.rand(2, 150, 3) + 0.5
    for _, name in ipairs { "scatter", "scatter_add", "scatter_mul", "scatter_max" } do
      for _, ids in ipairs { skewed(150, 5), skewed({ 2, 150, 3 }, 5) } do
        agrees(function(a, b, c) return ops[name](a, b, c, 2) end, { ids, source, x })
      end
    end
    for _, name in ipairs { "scatter", "scatter_add" } do
      local rows, to = neap.randn(2, 70, 16):to "bfloat16", neap.randn(2, 5, 16):to "bfloat16"
      agrees(function(a, b, c) return ops[name](a, b, c, 2) end, { skewed(70, 5), rows, to })
    end
    local none = { neap.zeros(0, { dtype = "int64" }), neap.zeros(2, 0, 3), x }
    agrees(function(a, b, c) return ops.scatter(a, b, c, 2) end, none, 0)
  end)

  it("write nothing after a bad id", function()
    local x, ids, source =
      moved { neap.ones(2, 3), neap.tensor { { 1, 2 }, { 4, 1 } }:to "int64", neap.zeros(2, 2) }
    expect.error(function()
      ops.scatter_(ids, source, x, 2)
      neap.synchronize()
    end, "index 4", "1..3")
    assert.equal(6, x:to("cpu"):sum():item())
    local no_rows = neap.zeros(0, 3, { device = DEVICE })
    expect.error(function() return ops.embedding(ids[1], no_rows):totable() end, "1..0")
  end)

  it("draw the CPU's values", function()
    local key = neap.tensor({ 2 ^ 40 + 5, 3 }, { dtype = "int64" })
    for _, case in ipairs {
      { "rand", 0, 1, "float32", 0 },
      { "rand", 0, 1, "bfloat16", 0 },
      { "randn", 1, 2, "float32", 3e-7 },
      { "randint", -2 ^ 52, 2 ^ 53, "int64", 0 },
    } do
      local name, first, second, kind, tolerance = unpack(case)
      for _, number in ipairs { 1, 2 ^ 33 } do
        agrees(
          function(a) return ops[name](a, number, first, second, kind, 1001) end,
          { key },
          tolerance
        )
      end
    end
    local x, keys = neap.randn(301), key:tile { 2 }
    agrees(function(a, b) return ops.dropout(a, b:narrow(1, 2, 2), nil, 4, 0.3) end, { x, keys })
    for _, p in ipairs { 0, 0.3, 1 } do
      local chance = neap.tensor(p, { dtype = "float64" })
      agrees(function(a, b, c) return ops.dropout(a, b, c, 4, 0) end, { x, key, chance })
    end
  end)

  it("draw the CPU's tokens", function()
    local settings = neap.tensor({
      { 0, 0, 1, 0, 0 },
      { 0.7, 0, 1, 0, 0.61 },
      { 1, 0, 0.9, 0, 0.83 },
      { 2, 40, 0.83, 0, 0.97 },
      { 1, 0, 1, 0.1, 0.4 },
      { 1e37, 3, 1, 0, 0.9 },
    }, { dtype = "float64" })
    local logits = neap.randn(6, 8300) * 2
    local function tokens(a, b) return (select(2, ops.draw_tokens(a, b))) end
    agrees(tokens, { logits, settings }, 0, true)
    agrees(tokens, { logits:round(), settings }, 0)
  end)
end)
