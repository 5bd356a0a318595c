-- The kernels that only a decoding step reaches.
local core = require "neap.core"
local gpu = require "spec.support.gpu"
local neap = require "neap"

local function assert_near(wanted, got, dtype)
  local off = (got:to("cpu", "float64") - wanted):abs():max():item()
  local allowed = (dtype == "float32" and 1e-5 or 1e-2) * wanted:abs():max():item()
  assert(off <= allowed, ("%s is off by %g"):format(dtype, off))
end

describe("decoding #cuda", function()
  if not gpu.device then return pending(gpu.absent) end
  local function there(x) return x and x:to(gpu.device) end
  local function wide(x) return x:to "float64" end

  it("attends to the used part of a cache, whatever the rest holds", function()
    for _, case in ipairs {
      { dtype = "bfloat16", size = 128, keys = 384, length = 130 },
      { dtype = "float16", size = 24, keys = 1300, length = 1025, is_masked = true },
      { dtype = "float32", size = 256, keys = 600, length = 5 },
      { dtype = "float32", size = 8, keys = 70, length = 70, is_masked = true },
      { dtype = "bfloat16", size = 64, keys = 9, length = 0 },
      { dtype = "bfloat16", size = 64, keys = 5000, length = 4100 },
      { dtype = "float32", size = 40, keys = 700, length = 650, batch = 10 },
      { dtype = "float16", size = 16, keys = 700, length = 300, batch = 70, is_masked = true },
    } do
      local batch = case.batch or 2
      local function heads(count, rows)
        return neap.randn({ batch, rows, count, case.size }, { dtype = case.dtype }):transpose(2, 3)
      end
      local q, k, v = heads(4, 1), heads(2, case.keys), heads(2, case.keys)
      for _, x in ipairs { k, v } do
        if case.length < case.keys then
          x:narrow(3, case.length + 1, case.keys - case.length):fill_(0 / 0)
        end
      end
      local mask = case.is_masked and neap.rand(batch, 1, 1, case.keys):gt(0.4) or nil
      local length = neap.tensor({ case.length }, { dtype = "int32" })
      for _, causal in ipairs { false, true } do
        local wanted = neap.attention(
          wide(q),
          wide(k),
          wide(v),
          { length = length, mask = mask, causal = causal }
        )
        local options = { length = there(length), mask = there(mask), causal = causal }
        assert_near(wanted, neap.attention(there(q), there(k), there(v), options), case.dtype)
      end
    end
  end)

  it("refuses a length past the cache", function()
    local x, length = there(neap.randn(1, 1, 4, 8)), there(neap.tensor({ 5 }, { dtype = "int64" }))
    assert.error_matches(
      function() neap.attention(x, x, x, { length = length }):totable() end,
      "outside"
    )
  end)

  it("multiplies one row by a matrix", function()
    for _, case in ipairs {
      { "bfloat16", 1024, 300 },
      { "float16", 8, 257 },
      { "bfloat16", 9000, 256 },
    } do
      local on, depth, rows = { dtype = case[1] }, case[2], case[3]
      local x, weight, bias =
        neap.randn({ 1, depth }, on), neap.randn({ rows, depth }, on), neap.randn({ rows }, on)
      assert_near(
        neap.linear(wide(x), wide(weight), wide(bias)),
        neap.linear(there(x), there(weight), there(bias)),
        case[1]
      )
    end
  end)

  ---Holds a compiled function to the eager one. The first call runs kernel by kernel, and the others
  ---as a graph. `make` gives each side its own copy of whatever the function changes.
  local function compare(dtype, make, inputs_for)
    local eager, compiled = make(), neap.compile(make())
    for call = 1, 4 do
      local inputs = inputs_for(call)
      neap.seed(call)
      local wanted = eager(unpack(inputs))
      neap.seed(call)
      for i, got in ipairs(compiled(unpack(inputs))) do
        assert.same({ wanted[i].shape, wanted[i].dtype }, { got.shape, got.dtype })
        assert_near(wide(wanted[i]):to "cpu", got, dtype)
      end
    end
    return compiled
  end

  local function steps_of(compiled, ...)
    local names, inputs = {}, { ... }
    for i, row in ipairs(core.profile(function() compiled(unpack(inputs)) end)) do
      names[i] = row.name
    end
    return table.concat(names, "\n")
  end

  for _, case in ipairs {
    { "bfloat16", 1024, 4096 },
    { "float16", 8, 3 },
    { "float32", 776, 1001 },
    { "bfloat16", 8192, 130 },
    { "float32", 4104, 48 },
    { "bfloat16", 264, 50257 },
  } do
    local dtype, depth, length = unpack(case)
    it(("starts a product of %s [%d] by %d rows with its chain"):format(unpack(case)), function()
      local function random(...) return neap.randn({ ... }, { dtype = dtype, device = gpu.device }) end
      local weight, bias, gain = random(length, depth) / depth ^ 0.5, random(length), random(depth)
      local function step(x, y)
        local sum = x + neap.dropout(y, 0.25)
        local normed = neap.layer_norm(sum, gain, gain)
        return {
          neap.linear(normed, weight, bias),
          sum,
          normed:matmul(weight:t()) + bias:unsqueeze(1),
          neap.linear(1 / (y:abs() + x:abs() + 1), weight),
          neap.linear(y, weight),
        }
      end
      local function inputs() return { random(1, depth), random(1, depth) } end
      local compiled = compare(dtype, function() return step end, inputs)
      assert.matches("layer_norm.*%+linear", steps_of(compiled, unpack(inputs())))
    end)
  end

  it("refills no stage of a large matrix while it is being read", function()
    local on = { dtype = "bfloat16", device = gpu.device }
    local weight = neap.randn({ 8192, 4096 }, on)
    local project = neap.compile(function(x) return neap.linear(x:rms_norm(), weight) * 2 end)
    for _, rows in ipairs { 1, 8 } do
      local x = neap.randn({ rows, 4096 }, on)
      local first = project(x)
      for _ = 1, 500 do
        assert.is_true(neap.equal(project(x), first))
      end
    end
  end)

  it("sees what earlier steps wrote to a product's matrix and its vector", function()
    local start, state = there(neap.randn(512, 512) / 23), there(neap.randn(512))
    compare("float32", function()
      local weight, x = start:clone(), state:clone()
      return function(shift)
        for _ = 1, 8 do
          weight:mul_(-1)
          x:copy_(neap.linear(x:add_(shift), weight):tanh())
        end
        return { x:clone() }
      end
    end, function() return { there(neap.randn(512)) } end)
  end)

  it("writes to several caches at one id, and to none at a bad one", function()
    for _, batch in ipairs { 1, 3 } do
      local caches
      local function inputs(id)
        return {
          there(neap.randn(batch, 3, 2, 1, 64)),
          there(neap.tensor({ id }, { dtype = "int64" })),
        }
      end
      local compiled = compare("float32", function()
        local own, none = there(neap.zeros(3, batch, 2, 5, 64)), there(neap.zeros(5, 0))
        caches = own
        return function(x, id)
          local parts = x:cumsum(-1)
          none:index_copy_(1, id, none:narrow(1, 1, 1))
          for i = 1, 3 do
            own[i]:index_copy_(3, id, i == 3 and parts:select(2, i) or parts:select(2, i) * i)
          end
          return { own:clone() }
        end
      end, inputs)
      assert.matches("mul%+scatter_", steps_of(compiled, unpack(inputs(5))))
      local before = caches:totable()
      for _, id in ipairs { 0, 6 } do
        assert.error_matches(
          function() compiled(unpack(inputs(id)))[1]:totable() end,
          "outside 1..5"
        )
        assert.same(before, caches:totable())
      end
    end
  end)
end)
