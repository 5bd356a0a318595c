-- The CPU's paths for operands that outgrow a block of a product, or the cache.
local neap = require "neap"

---Small whole numbers, so that every sum is exact in any order.
local function whole(shape) return neap.randint(-3, 3, shape):to "float32" end

local function assert_equal(wanted, got) assert.equal(0, got:ne(wanted):sum():item()) end

describe("a float32 product on the CPU", function()
  it("is exact at the edges of its strips, panels and blocks, in every layout", function()
    local sizes = {
      { 5, 1, 1 },
      { 13, 9, 71 },
      { 55, 385, 203 },
      { 101, 800, 65 },
      { 7, 500, 331 },
      { 259, 97, 400 },
    }
    for _, size in ipairs(sizes) do
      local m, k, n = unpack(size)
      for _, a in ipairs { whole { m, k }, whole({ k, m }):t() } do
        for _, b in ipairs { whole { k, n }, whole({ n, k }):t() } do
          assert_equal(a:to("int64"):matmul(b:to "int64"), a:matmul(b))
        end
      end
    end
  end)
end)

describe("a bfloat16 product on the CPU", function()
  it("rounds an exact sum once, in every layout, with a bias, a scale or groups", function()
    local function narrow(x) return x:to "bfloat16" end
    for _, size in ipairs { { 16, 16, 16 }, { 17, 47, 33 }, { 150, 1100, 70 }, { 1030, 31, 520 } } do
      local m, k, n = unpack(size)
      for _, a in ipairs {
        whole { m, k },
        whole({ k, m }):t(),
        whole({ 2, m, k + 3 }):narrow(3, 2, k),
      } do
        for _, b in ipairs { whole { k, n }, whole({ n, k }):t() } do
          assert_equal(narrow(a:matmul(b)), narrow(a):matmul(narrow(b)))
        end
      end
      local x, weight, bias = whole { m, k }, whole { n, k }, whole { n }
      assert_equal(narrow(x:linear(weight, bias)), narrow(x):linear(narrow(weight), narrow(bias)))
      local half = { scale = 0.5 }
      assert_equal(narrow(x:matmul_bt(weight, half)), narrow(x):matmul_bt(narrow(weight), half))
      local stack, counts = whole { 2, k, n }, neap.tensor({ m - 1, 1 }, { dtype = "int64" })
      assert_equal(
        narrow(x:grouped_matmul(stack, counts)),
        narrow(x):grouped_matmul(narrow(stack), counts)
      )
      weight.requires_grad = true
      neap.autocast("bfloat16", neap.linear, x, weight):sum():backward()
      assert_equal(x:sum(1):expand(n, k), weight.grad)
    end
  end)
end)

describe("a float32 convolution on the CPU", function()
  local function channels_last(x) return x:permute(1, 3, 4, 2):contiguous():permute(1, 4, 2, 3) end

  it(
    "is exact at the edges of its patches, panels and spans, with either order of weight",
    function()
      for _, case in ipairs {
        { { 2, 32, 7, 9 }, { 48, 32, 3, 3 }, { padding = 1 } },
        { { 1, 272, 6, 8 }, { 32, 272, 3, 3 }, {} },
        { { 3, 32, 13, 14 }, { 80, 32, 3, 3 }, { padding = { 2, 0 } } },
        { { 1, 256, 4, 4 }, { 40, 256, 3, 3 }, { padding = 1 } },
        { { 1, 270, 7, 7 }, { 37, 270, 3, 3 }, { padding = 1, stride = 2 } },
        { { 2, 70, 18, 17 }, { 21, 70, 2, 5 }, { dilation = 2 } },
        { { 1, 6, 30, 31 }, { 38, 3, 19, 17 }, { groups = 2 } },
      } do
        local x, weight = whole(case[1]), whole(case[2])
        local wanted = x:to("float64"):conv2d(channels_last(weight):to "float64", case[3])
        assert_equal(wanted, x:conv2d(weight, case[3]))
        assert_equal(wanted, x:conv2d(channels_last(weight), case[3]))
        assert_equal(wanted, x:to("float64"):conv2d(weight:to "float64", case[3]))
      end
    end
  )

  it("keeps an infinity to the stops that see it", function()
    local x, weight = whole { 1, 32, 8, 8 }, whole({ 32, 32, 3, 3 }) + 4
    x[{ 1, 5, 4, 4 }] = math.huge
    local got = x:conv2d(weight, { padding = 1 })
    assert.equal(9 * 32, got:eq(math.huge):sum():item())
    assert_equal(x:to("float64"):conv2d(weight:to "float64", { padding = 1 }), got)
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
