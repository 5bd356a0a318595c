-- The CPU's paths for operands that outgrow a block of a product, or the cache.
local neap = require "neap"

---Small whole numbers, so that every sum is exact in any order.
local function whole(shape) return neap.randint(-3, 3, shape):to "float32" end

local function assert_equal(wanted, got) assert.equal(0, got:ne(wanted):sum():item()) end

describe("a float32 product on the CPU", function()
  it("is exact at the edges of its strips, panels and blocks, in every layout", function()
    for _, size in ipairs { { 5, 1, 1 }, { 13, 9, 71 }, { 55, 385, 203 }, { 101, 800, 65 } } do
      local m, k, n = unpack(size)
      for _, a in ipairs { whole { m, k }, whole({ k, m }):t() } do
        for _, b in ipairs { whole { k, n }, whole({ n, k }):t() } do
          assert_equal(a:to("int64"):matmul(b:to "int64"), a:matmul(b))
        end
      end
    end
  end)
end)

describe("an output too large for the cache", function()
  for _, width in ipairs { 2048, 2051 } do
    it(("matches its parts, in rows of %d"):format(width), function()
      neap.scope(function()
        local x, row = whole({ 4, width }):repeat_interleave(1024, 1), whole { width }
        for _, fn in ipairs {
          function(a) return a + row end,
          function(a) return 2 - a end,
          function(a) return a:to("bfloat16"):to "float32" end,
          function(a) return a:layer_norm(row, row) end,
        } do
          neap.scope(function()
            local all = fn(x)
            for first = 1, #x, 256 do
              assert_equal(fn(x:narrow(1, first, 256)), all:narrow(1, first, 256))
            end
          end)
        end
      end)
    end)
  end
end)
