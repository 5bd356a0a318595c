-- Chains of elementwise ops on the CPU: that they are joined, and give the bits of the separate ops.
local neap = require "neap"

---The kernels that a call runs, in alphabetical order.
local function kernels_of(fn, ...)
  local show, names = _G.print, {}
  _G.print = function() end
  local ok, rows = pcall(neap.profile, fn, ...)
  _G.print = show
  for i, row in ipairs(assert(ok and rows, rows)) do
    names[i] = row.name
  end
  table.sort(names)
  return names
end

---Holds a compiled function to the eager one exactly, and gives its kernels.
local function compare(fn, ...)
  local compiled, wanted = neap.compile(fn), { fn(...) }
  for i, got in ipairs { compiled(...) } do
    assert.same({ wanted[i].shape, wanted[i].dtype }, { got.shape, got.dtype })
    assert.equal(0, got:ne(wanted[i]):sum():item())
  end
  return kernels_of(compiled, ...)
end

describe("a compiled chain on the CPU", function()
  for _, dtype in ipairs { "float32", "float64", "bfloat16", "float16" } do
    it("is one launch that rounds each step, in " .. dtype, function()
      local function rand(shape) return neap.randn(shape, { dtype = dtype }) end
      local kernels = compare(function(x, bias, column)
        local sum = x * column + bias
        return neap.where(sum:gt(0.25), sum / 3, x), sum
      end, rand { 71, 1031 }, rand { 1031 }, rand { 71, 1 })
      assert.same({ "mul+add+gt+div+where" }, kernels)
    end)
  end

  it("passes over slices", function()
    local kernels = compare(function(x)
      local left, right = x:chunk(2, -1)
      return (left * right):relu()
    end, neap.randn { 5, 9, 128 })
    assert.same({ "mul+relu" }, kernels)
  end)

  it("ends where a step reads elements of another tile", function()
    compare(function(x)
      local y = x * 2
      y:narrow(1, 1, 2999):copy_(y:narrow(1, 2, 2999) + 1)
      return y - y[2000], y:reshape(50, 60):t() * 3 + 1
    end, neap.randn { 3000 })
  end)

  it("sees writes in place", function()
    compare(function(x)
      local y = x + 1
      local z = y * y
      y:mul_(z):sub_(x)
      return y * z
    end, neap.randn { 40000 })
  end)

  it("takes powers of a half as `pow` does at -0 and -inf", function()
    compare(
      function(x) return (x * 2):pow(0.5), (x * 2):pow(-0.5) end,
      neap.tensor { -1 / math.huge, -math.huge, 2 }
    )
  end)

  it("is cut when it is long", function()
    compare(function(x)
      for i = 1, 120 do
        x = x * 0.5 + i
      end
      return x
    end, neap.randn { 700 })
  end)
end)
