-- The steps that a GEMM or a convolution on the CPU takes over, and those that it must leave.
local neap = require "neap"

---Small whole numbers, so that every result is exact.
local function whole(...) return neap.randint(-3, 3, { ... }):to "float32" end

---Holds `fn` compiled to `fn` itself, and gives the names of its launches without their sizes.
local function launches(fn, ...)
  local function run(call, ...)
    local copies = {}
    for i, x in ipairs { ... } do
      copies[i] = x:clone()
    end
    return { call(unpack(copies)) }
  end
  local wanted, names = run(fn, ...), {}
  for i, got in ipairs(run(neap.compile(fn), ...)) do
    assert.same(wanted[i].shape, got.shape)
    assert.is_true(
      got:eq(wanted[i]):logical_or(got:isnan():logical_and(wanted[i]:isnan())):all():item()
    )
  end
  for i, row in ipairs(neap.explain(fn, { ... })) do
    names[i] = row.name:match "^%S+"
  end
  return table.concat(names, " ")
end

describe("an epilogue on the CPU", function()
  it("follows a GEMM of any size", function()
    local function fn(x, w, centre, scale, shift, residual)
      return (residual + (scale * (neap.linear(x, w, shift) - centre) + shift)):relu()
    end
    for _, size in ipairs { { 2, 5, 7 }, { 13, 500, 203 }, { 301, 400, 250 }, { 40, 33, 16 } } do
      local m, k, n = unpack(size)
      local names =
        launches(fn, whole(m, k), whole(n, k), whole(n), whole(n), whole(n), whole(m, n))
      assert.equal("linear+sub+mul+add+add+relu", names)
    end
  end)

  it("follows each kind of convolution, across the branch beside it", function()
    for _, case in ipairs { { 32, 48, 1, 1 }, { 5, 21, 2, 1 }, { 6, 10, 1, 2 }, { 24, 24, 1, 24 } } do
      local inputs, outputs, stride, groups = unpack(case)
      local options = { padding = 1, stride = stride, groups = groups }
      local function fn(x, w, other, bias)
        local y = x:conv2d(w, options) * bias:view(-1, 1, 1)
        return (y + x:conv2d(other, bias, options)):relu():max_pool2d(2)
      end
      local shape = { outputs, inputs / groups, 3, 3 }
      local x = whole(2, 9, 7, inputs):permute(1, 4, 2, 3)
      local names = launches(fn, x, whole(unpack(shape)), whole(unpack(shape)), whole(outputs))
      assert.matches("convolve%+add .*convolve%+mul%+add%+relu max_pool", names)
    end
  end)

  it("keeps NaN through a relu", function()
    local x = whole(9, 4)
    x[{ 2, 2 }] = 0 / 0
    assert.equal(
      "matmul+relu",
      launches(function(a, b) return a:matmul(b):relu() end, x, whole(4, 20))
    )
  end)

  for name, fn in pairs {
    ["a value for each row"] = function(x, w, v) return x:matmul(w) * v:unsqueeze(2) end,
    ["the same after a transpose"] = function(x, w, v) return x:matmul(w):t() * v end,
    ["a subtraction from a row"] = function(x, w, v) return v - x:matmul(w) end,
    ["a transposed residual"] = function(x, w) return x:matmul(w) + w:t() end,
    ["a result that is wanted too"] = function(x, w)
      local y = x:matmul(w)
      return y:relu(), y
    end,
    ["a step after its operand changes"] = function(x, w, v)
      local y = x:matmul(w)
      x:add_(1)
      return y * v, x
    end,
    ["a sum into its own operand"] = function(x, w, v) return x:add_(x:matmul_bias(w, v)) end,
  } do
    it(
      "leaves " .. name,
      function()
        assert.not_matches("matmul%+", launches(fn, whole(12, 12), whole(12, 12), whole(12)))
      end
    )
  end

  it("stops at a step that is out of its order", function()
    local function fn(x, w, v) return (x:matmul(w) + v):relu() * v end
    assert.equal("matmul+add+relu mul", launches(fn, whole(12, 12), whole(12, 12), whole(12)))
  end)
end)
