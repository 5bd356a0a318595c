-- The kernels that only a decoding step reaches.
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
    } do
      local function heads(count, rows)
        return neap.randn({ 2, rows, count, case.size }, { dtype = case.dtype }):transpose(2, 3)
      end
      local q, k, v = heads(4, 1), heads(2, case.keys), heads(2, case.keys)
      for _, x in ipairs { k, v } do
        if case.length < case.keys then
          x:narrow(3, case.length + 1, case.keys - case.length):fill_(0 / 0)
        end
      end
      local mask = case.is_masked and neap.rand(2, 1, 1, case.keys):gt(0.4) or nil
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
end)
