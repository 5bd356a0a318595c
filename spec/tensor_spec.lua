local expect = require "spec.support.expect"
local neap = require "neap"

describe("a tensor", function()
  it("has fields, and a shape that is the caller's to change", function()
    local x = neap.zeros(2, 3)
    x.shape[1] = 7
    assert.same({ { 2, 3 }, 2, "float32", "cpu", 2 }, { x.shape, x.ndim, x.dtype, x.device, #x })
    assert.same({ true, false }, { neap.is_tensor(x), neap.is_tensor {} })
  end)

  it("has elementwise operators, with a number on either side", function()
    local x = neap.tensor { 2, -4 }
    for _, pair in ipairs {
      { x + 1, { 3, -3 } },
      { 1 - x, { -1, 5 } },
      { x * x, { 4, 16 } },
      { 8 / x, { 4, -2 } },
      { x % 3, { 2, 2 } },
      { 2 ^ x, { 4, 1 / 16 } },
      { -x, { -2, 4 } },
    } do
      assert.same(pair[2], pair[1]:totable())
    end
    assert.is_false(x == x:clone())
  end)

  it("has the default dtype of its maker", function()
    assert.equal("float32", neap.tensor({ 1, 2 }).dtype)
    assert.equal("bool", neap.tensor({ true }).dtype)
    assert.equal("int64", neap.arange(1, 3).dtype)
    assert.equal("float32", neap.arange(1, 3, { step = 0.5 }).dtype)
    assert.equal("int64", neap.randint(1, 3, { 2 }).dtype)
    assert.equal("int64", neap.arange(1, 3):zeros_like().dtype)
  end)

  it("promotes as PyTorch's do", function()
    local function of(dtype, shape) return neap.ones(shape or { 1 }, { dtype = dtype }) end
    for _, case in ipairs {
      { of "bfloat16", 0.5, "bfloat16" },
      { of "int8", 2, "int8" },
      { of "int8", 0.5, "float32" },
      { of "bool", 2, "int64" },
      { of "uint8", of "int8", "int16" },
      { of "int64", of "float16", "float16" },
      { of "float16", of "bfloat16", "float32" },
      { of "float16", of("float64", {}), "float16" },
      { of "int32", of("float64", {}), "float64" },
    } do
      assert.equal(case[3], (case[1] + case[2]).dtype)
      assert.equal(case[3], (case[2] + case[1]).dtype)
    end
  end)

  it("shares memory with its views, and not with its clones", function()
    local x = neap.zeros(2, 2)
    local copy = x:clone()
    x:t()[2]:fill_(1)
    x:view(4)[1] = 5
    assert.same({ { 5, 1 }, { 0, 1 } }, x:totable())
    assert.equal(0, copy:sum():item())
  end)

  it(
    "counts a last value of arange that only rounding misses",
    function() expect.close({ 0, 0.1, 0.2, 0.3 }, neap.arange(0, 0.3, { step = 0.1 })) end
  )

  it("adds up half types in float32, and long float32 sums accurately", function()
    assert.equal(4096, neap.ones(4096, { dtype = "bfloat16" }):sum():item())
    expect.close(1e5, neap.full({ 1e6 }, 0.1):sum())
  end)

  it("multiplies float8 matrices into bfloat16", function()
    local x = neap.tensor({ { 1, 2 }, { 3, 4 } }):to "float8_e4m3"
    assert.equal("bfloat16", x:matmul(x).dtype)
    assert.same({ { 7, 10 }, { 15, 22 } }, x:matmul(x):totable())
  end)

  -- In its own process, since dead tensors may fill as much memory as live ones have before.
  it("is freed with no help from the script", function()
    local script = [[
      local neap = require "neap"
      for _ = 1, 1000 do neap.empty(2 ^ 20) end
      print(neap.memory().peak)]]
    local output, status = require("spec.support.process").run { "-e", script }
    assert.equal(0, status, output)
    assert.is_true(
      tonumber(output) >= 2 ^ 22 and tonumber(output) < 2 ^ 30,
      output .. " bytes were held"
    )
  end)
end)

describe("printing", function()
  it("lines up a matrix under a heading", function()
    local x = neap.tensor({ { 1.5, -2 }, { 30, 0 } }, { requires_grad = true })
    assert.equal(
      "float32 [2, 2] on cpu, requires_grad\n[[ 1.5000, -2.0000],\n [30.0000,  0.0000]]",
      tostring(x)
    )
  end)

  it("shows scalars, booleans, empty tensors and extreme values", function()
    assert.equal("float32 [] on cpu\n3", tostring(neap.tensor(3)))
    assert.equal("bool [2] on cpu\n[ true, false]", tostring(neap.tensor { true, false }))
    assert.equal("float32 [0, 2] on cpu\n[]", tostring(neap.ones(0, 2)))
    assert.equal(
      "float32 [3] on cpu\n[1.0000e-06,        nan,       -inf]",
      tostring(neap.tensor { 1e-6, 0 / 0, -math.huge })
    )
  end)

  it("shows only the edges of a large tensor", function()
    assert.equal(
      "int64 [1001] on cpu\n[   1,    2,    3, ...,  999, 1000, 1001]",
      tostring(neap.arange(1, 1001))
    )
    assert.equal(8, select(2, tostring(neap.zeros(500, 500)):gsub("[^\n]+", "")))
  end)
end)
