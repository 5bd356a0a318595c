-- The time of single ops on the CPU. bench/torch_cpu_ops.py prints the same rows for PyTorch.
--
--   luajit bench/cpu_ops.lua [PATTERN]
--
-- PATTERN picks rows by name, and NEAP_THREADS sets the number of threads. Each figure is the best
-- of 20 runs on random data of 1024 x 4096, unless the row has its own sizes. A sample of each result is first compared with float64
-- arithmetic.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local pattern = flags.read("[<pattern>]")[1] or ""

local ROWS, WIDTH, RUNS, CALLS = 1024, 4096, 20, 20000
local TOLERANCE = { bfloat16 = 1e-2, float32 = 1e-5, int64 = 0 }

---@param x Tensor
---@return Tensor its last four rows, in float64
local function last(x) return (x.ndim == 0 and x or x:narrow(1, #x - 3, 4)):to "float64" end

---@param name string
---@param work fun(): Tensor
---@param wanted Tensor the last four rows of the result
---@param calls integer? how many times `work` repeats the op
local function row(name, work, wanted, calls)
  if not name:find(pattern) then return end
  local got = work()
  local off = (last(got) - wanted):abs():max():item() / wanted:abs():max():item()
  assert(off <= TOLERANCE[got.dtype], ("%s is off by %g"):format(name, off))
  local best = math.huge
  for _ = 1, RUNS do
    local begin = neap.clock()
    neap.scope(function() work() end)
    best = math.min(best, neap.clock() - begin)
  end
  print(("%-36s%12.3f us"):format(name, best * 1e6 / (calls or 1)))
end

---@param dtype string
---@param other string the dtype to cast to
local function rows(dtype, other)
  local function rand(shape) return neap.randn(shape, { dtype = dtype }) end
  local function each(name, work, wanted) row(name .. ", " .. dtype, work, wanted) end
  local x, y, gain = rand { ROWS, WIDTH }, rand { ROWS, WIDTH }, rand { WIDTH }
  local a, g, columns, whole = last(x), gain:to "float64", last(x:t()), x:to "float64"
  each("add", function() return x + y end, a + last(y))
  each("add_bias", function() return x + gain end, a + g)
  each("exp", function() return x:exp() end, a:exp())
  each("silu", function() return x:silu() end, a:silu())
  each("gelu", function() return x:gelu() end, a:gelu())
  each("cast to " .. other, function() return x:to(other) end, last(a:to(other)))
  each("transposed copy", function() return x:t():contiguous() end, columns)
  each("sum of all", function() return x:sum() end, whole:sum())
  each("sum, first dimension", function() return x:sum(1) end, columns:sum(2))
  each("sum, last dimension", function() return x:sum(2) end, a:sum(2))
  each("max of all", function() return x:max() end, whole:max())
  each("max, last dimension", function() return x:max(2) end, a:max(2))
  each("argmax, first dimension", function() return x:argmax(1) end, last(columns:argmax(2)))
  each("argmax, last dimension", function() return x:argmax(2) end, last(a:argmax(2)))
  for _, width in ipairs { 16, 128, 4096, 131072 } do
    local lines = x:reshape(-1, width)
    each(
      "softmax, rows of " .. width,
      function() return lines:softmax(2) end,
      last(lines):softmax(2)
    )
  end
  each("rms_norm", function() return x:rms_norm(gain) end, a:rms_norm(g))
  each("layer_norm", function() return x:layer_norm(gain, gain) end, a:layer_norm(g, g))
end

---@param m integer rows
---@param n integer columns
---@param k integer depth
local function products(m, n, k)
  local function rand(...) return neap.randn({ ... }, { dtype = "bfloat16" }) end
  local function each(form, a, b)
    local name = ("%s %dx%dx%d, bfloat16"):format(form, m, n, k)
    row(name, function() return a:matmul(b) end, last(a):matmul(b:to "float64"))
  end
  each("a b", rand(m, k), rand(k, n))
  each("a bT", rand(m, k), rand(n, k):t())
  each("aT b", rand(k, m):t(), rand(k, n))
end

local function dispatch()
  local a = neap.randn { 16 }
  local function repeated()
    local sum
    for _ = 1, CALLS do
      sum = a + a
    end
    return sum
  end
  row("a + a, 16 floats", repeated, 2 * last(a), CALLS)
end

neap.seed(1)
print(("neap %s, %s"):format(neap.version, neap.device_name "cpu"))
neap.scope(rows, "float32", "bfloat16")
neap.scope(rows, "bfloat16", "float32")
neap.scope(products, 768, 384, 128)
neap.scope(products, 1024, 1024, 1024)
neap.scope(products, 1024, 768, 4096)
neap.scope(products, 2048, 3072, 768)
dispatch()
