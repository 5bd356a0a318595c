local expect = require "spec.support.expect"
local neap = require "neap"
local process = require "spec.support.process"
local quantized = require "neap.ops.quantized"

-- Root mean square errors on normal values. spec/interop/rounding.py compares with llama.cpp's.
local MOST_ERRORS = {
  q8_0 = 0.005,
  q4_0 = 0.083,
  q4_1 = 0.072,
  q5_0 = 0.042,
  q5_1 = 0.035,
  q4_k = 0.071,
  q5_k = 0.036,
  q6_k = 0.0176,
}

local function rounded(x, type) return quantized.new { quantized.round(x, type) } end

local function rms(x) return x:square():mean():sqrt():item() end

describe("a quantised weight", function()
  before_each(function() neap.seed(1) end)

  for _, isa in ipairs { "plain", "avx2", "avx512", "best" } do
    it("multiplies as its expansion does, alike on any threads, with " .. isa, function()
      local checksums = {}
      for i, threads in ipairs { 1, 3 } do
        local settings = { NEAP_ISA = isa, NEAP_THREADS = threads }
        local output, status = process.run({ "spec/support/quantized_products.lua" }, settings)
        assert(status == 0, output)
        checksums[i] = assert(tonumber(output), output)
      end
      assert.equal(checksums[1], checksums[2])
    end)
  end

  it("expands GGUF's layout", function()
    local bytes = { 0, 0x38, 0, 0xbc, 0x02, 0, 0, 0x80 } -- 0.5, -1, and the fifth bits of 2 and 32
    for i = 1, 16 do
      bytes[8 + i] = (i - 1) + 16 * 3
    end
    local weight =
      quantized.new { { type = "q5_1", data = neap.tensor({ bytes }, { dtype = "uint8" }) } }
    local row = weight:dequantize()[1]
    expect.close({ -1, 7.5, 0, 6.5, 0.5, 8.5 }, row:index_select(1, { 1, 2, 3, 16, 17, 32 }), 0)
  end)

  it("rounds closely at any scale, and keeps zeros", function()
    local x = neap.randn(64, 512)
    for type, most in pairs(MOST_ERRORS) do
      for _, scale in ipairs { 0.02, 100 } do
        assert(rms(rounded(x * scale, type):dequantize() / scale - x) < most, type)
      end
      expect.close(0, rounded(x * 0, type):dequantize():abs():max(), 0)
      for _, level in ipairs { -3, 3 } do
        assert(rms(rounded(x * 0 + level, type):dequantize() - level) < 0.01, type)
      end
    end
  end)

  it("refuses values that its blocks cannot hold", function()
    for _, bad in ipairs { 0 / 0, math.huge, 1e12, -1e30 } do
      local x = neap.randn(2, 256)
      x[{ 2, 40 }] = bad
      for _, type in ipairs { "q8_0", "q4_1", "q4_k", "q6_k", "f16" } do
        expect.error(function() quantized.round(x, type) end, "too large for " .. type)
      end
    end
    expect.error(function() quantized.round(neap.ones(2, 48), "q8_0") end, "32 divides")
  end)

  it("rounds x finely, and spreads a NaN or an infinity along its row", function()
    local weight = rounded(neap.randn(16, 256), "q4_k")
    for _, rows in ipairs { 3, 12 } do
      local x = neap.randn(rows, 256)
      local wanted = neap.linear(x, weight:dequantize())
      assert(rms(neap.linear(x, weight) - wanted) < 0.007 * rms(wanted))
      x[{ 1, 200 }], x[{ 2, 7 }], x[3] = 0 / 0, math.huge, 0
      local y = neap.linear(x, weight)
      assert.is_true(y[{ { 1, 2 } }]:isnan():all():item())
      expect.close(0, y[3]:abs():max(), 0)
    end
    assert.same({ 0, 16 }, neap.linear(neap.zeros(0, 256), weight).shape)
    assert.same({ 16 }, neap.linear(neap.zeros(256), weight).shape)
  end)

  it("puts interleaved rows in their places", function()
    local x = neap.randn(8, 32)
    local part = quantized.round(x:index_select(1, { 1, 3, 2, 4, 5, 7, 6, 8 }), "f32")
    part.interleaved = 4
    expect.close(x, quantized.new({ part }):dequantize(), 0)
  end)

  it("passes gradients to x and the bias, also when compiled", function()
    local first = quantized.round(neap.randn(8, 64), "q4_0")
    first.interleaved = 4
    local weight = quantized.new { first, quantized.round(neap.randn(40000, 64), "q8_0") }
    local x, bias =
      neap.randn({ 2, 3, 64 }, { requires_grad = true }),
      neap.zeros({ #weight }, { requires_grad = true })
    local g = neap.randn(2, 3, #weight) / 200
    local function gradients()
      return neap.gradients(neap.linear(x, weight, bias), { x, bias }, { upstream = g })
    end
    for _, found in ipairs { gradients(), neap.compile(gradients)() } do
      expect.close(g:matmul(weight:dequantize()), found[1], 1e-4)
      expect.close(g:sum { 1, 2 }, found[2])
    end
  end)

  it("looks up rows", function()
    local weight = rounded(neap.randn(9, 32), "q5_0"):to "bfloat16"
    local ids = neap.tensor({ { 9, 1 }, { 4, 4 } }, { dtype = "int64" })
    local function look_up(some) return neap.embedding(some, weight) end
    expect.close(neap.embedding(ids, weight:dequantize()), look_up(ids), 0)
    expect.close(look_up(ids), neap.compile(look_up)(ids), 0)
    expect.error(function() look_up { 10 } end, "10")
  end)

  it("refuses whatever else a tensor does", function()
    local weight, x = rounded(neap.randn(4, 32), "q8_0"), neap.randn(2, 32)
    for _, misuse in ipairs {
      function() return weight * 2 end,
      function() return weight:t() end,
      function() return weight[1] end,
      function() return x:matmul_bt(weight) end,
      function() weight.requires_grad = true end,
      function() return weight:to "float64" end,
    } do
      expect.error(misuse, "dequantize")
    end
    expect.error(function() return x + weight end, "must be a tensor")
    expect.error(function() neap.linear(neap.randn(2, 64), weight) end, "takes 32 inputs")
    expect.error(function() neap.linear(x:to "float64", weight) end, "float64")
    expect.error(function() neap.linear(x, weight, neap.ones(5)) end, "[4]")
  end)
end)
