-- The time of single ops on a GPU, beside the card's ceilings.
--
--   luajit bench/ops.lua [memory] [matmul] [epilogue] [attention] [dispatch] [--device NAME]
--
-- Each figure is the median of 20 runs timed with CUDA events, or with --device of 5 batches of 20
-- timed by the host, on random data larger than the L2 cache. Bytes count each input read once and
-- each output written once. Causal attention counts 2 B H T T D operations forward, and 3.5 times
-- that with backward. Each op's result is first compared, on a sample, with float64 arithmetic on
-- the CPU.
local neap = require "neap"
local flags = require "neap.tools.cli.flags"

local ROWS, WIDTH = 65536, 4096

local usage = "[<memory|matmul|epilogue|attention|dispatch>]... [--device NAME]"
local chosen = flags.read(usage, nil, true)
local device = chosen.device or "cuda"

---@param once function
---@return number
local function seconds_by_host(once)
  local times = {}
  for batch = 0, 5 do
    neap.synchronize()
    local begin = neap.clock()
    for _ = 1, 20 do
      neap.scope(once)
    end
    neap.synchronize()
    times[batch] = (neap.clock() - begin) / 20
  end
  table.sort(times)
  return times[3]
end

---@param work function
---@return number
local function seconds(work)
  local function once() work() end
  if chosen.device then return seconds_by_host(once) end
  local begins, ends, times = {}, {}, {}
  for i = -2, 20 do
    begins[i] = neap.cuda.record()
    neap.scope(once)
    ends[i] = neap.cuda.record()
  end
  for i = 1, 20 do
    times[i] = ends[i]:since(begins[i])
  end
  table.sort(times)
  return (times[10] + times[11]) / 2
end

---@param shape integer[]
---@param dtype string?
---@return Tensor
local function rand(shape, dtype)
  return neap.randn(shape, { dtype = dtype or "bfloat16", device = device })
end

---@param x Tensor
---@return Tensor
local function exact(x) return x:detach():to("cpu"):to "float64" end

---@param x Tensor
---@return Tensor its last four rows
local function last(x) return exact(x:narrow(1, #x - 3, 4)) end

local TOLERANCE = { bfloat16 = 2e-2, float32 = 1e-4, float64 = 1e-10 }

---@param name string
---@param got Tensor
---@param wanted Tensor
---@param dtype string?
local function verify(name, got, wanted, dtype)
  local off = (got - wanted):abs():max():item() / wanted:abs():max():item()
  assert(off <= TOLERANCE[dtype or "bfloat16"], ("%s is off by %g"):format(name, off))
end

local ceiling ---@type number?

---@param name string
---@param bytes number
---@param work fun(): Tensor
---@param wanted Tensor the last four rows of the result
local function moves(name, bytes, work, wanted)
  neap.scope(function() verify(name, last(work()), wanted) end)
  local time = seconds(work)
  ceiling = ceiling or bytes / time
  local line = "%-52s%9.3f ms %7.2f TB/s %4.0f%%"
  print(line:format(name, time * 1e3, bytes / time / 1e12, 100 * bytes / time / ceiling))
end

---@param name string
---@param operations number
---@param work function
local function computes(name, operations, work)
  local time = seconds(work)
  print(("%-52s%9.3f ms %7.1f TFLOP/s"):format(name, time * 1e3, operations / time / 1e12))
end

local parts = {}

function parts.memory()
  local x, y, gain = rand { ROWS, WIDTH }, rand { ROWS, WIDTH }, rand { WIDTH }
  local n, a, g = 2 * x:numel(), last(x), exact(gain)
  local columns = last(x:t())
  moves("copy bf16 65536x4096 (ceiling)", 2 * n, function() return y:copy_(x) end, a)
  moves("add", 3 * n, function() return x + y end, a + a)
  moves("add_bias", 2 * n, function() return x + gain end, a + g)
  moves("silu", 2 * n, function() return x:silu() end, a:silu())
  moves("sum over rows", n, function() return x:sum(1) end, columns:sum(2))
  moves("transpose copy", 2 * n, function() return x:t():contiguous() end, columns)
  moves("rms_norm", 2 * n, function() return x:rms_norm(gain) end, a:rms_norm(g))
  moves("layer_norm", 2 * n, function() return x:layer_norm(gain, gain) end, a:layer_norm(g, g))
  for _, width in ipairs { 16, 128, 4096, 131072 } do
    local rows = x:reshape(-1, width)
    local name = "softmax, rows of " .. width
    moves(name, 2 * n, function() return rows:softmax(-1) end, last(rows):softmax(-1))
  end
  local logits = rand { 16384, 50304 }
  local targets = neap.randint(1, 50304, { 16384 }, { device = device })
  local function slope(of, ids)
    of.requires_grad = true
    return neap.gradients(neap.cross_entropy(of, ids), { of })[1]
  end
  local wanted = slope(last(logits), last(targets):to "int64") * (4 / 16384)
  local name = "cross_entropy 16384x50304, forward+backward"
  moves(name, 4 * logits:numel(), function() return slope(logits, targets) end, wanted)
end

---@param kernel string
---@param dtype string
---@param n integer
local function multiplies(kernel, dtype, n)
  local a, b = rand({ n, n }, dtype), rand({ n, n }, dtype)
  local name = ("matmul %s %d^3%s"):format(dtype, n, kernel == "neap" and ", own kernel" or "")
  local before = neap.cuda.set_matmul { kernel = kernel }
  verify(name, last(a:matmul(b):narrow(2, n - 3, 4)), last(a):matmul(last(b:t()):t()), dtype)
  computes(name, 2 * n ^ 3, function() a:matmul(b) end)
  neap.cuda.set_matmul(before)
end

function parts.matmul()
  for _, kernel in ipairs { "cublas", "neap" } do
    multiplies(kernel, "bfloat16", 8192)
    multiplies(kernel, "bfloat16", 4096)
    multiplies(kernel, "float32", 4096)
    multiplies(kernel, "float64", 4096)
    multiplies(kernel, "bfloat16", 4097)
    multiplies(kernel, "float32", 4097)
  end
end

-- The zoo's GEMMs that have an epilogue: its name and formula, then rows, columns and depth.
---@type any[][]
local EPILOGUES = {
  { "squared ReLU", function(y) return y:relu():square() end, 32768, 3072, 768 },
  { "GELU", function(y) return y:gelu { approximate = "tanh" } end, 25216, 3072, 768 },
  { "SwiGLU", function(y) return neap.swiglu(y:chunk(2, 2)) end, 8192, 6144, 1024 },
  { "scale", function(y) return y * 0.5 end, 32768, 768, 3072 },
  { "ReLU", function(y) return y:relu() end, 4096, 1024, 1024 },
}

function parts.epilogue()
  for _, case in ipairs(EPILOGUES) do
    local name, epilogue, rows, columns, depth = unpack(case)
    local x, weight = rand { rows, depth }, rand { columns, depth } * depth ^ -0.5
    local y = x:linear(weight)
    local z = epilogue(y):zero_()
    local plain = neap.compile(function() y:copy_(x:linear(weight)) end)
    local joined = neap.compile(function() z:copy_(epilogue(x:linear(weight))) end)
    joined()
    verify(name, last(z), epilogue(last(x):linear(exact(weight))))
    local shape, operations =
      ("linear %dx%dx%d"):format(rows, columns, depth), 2 * x:numel() * columns
    computes(shape .. " alone, cuBLASLt", operations, plain)
    computes(shape .. " with " .. name, operations, joined)
  end
end

function parts.attention()
  local function attend(q, k, v) return neap.attention(q, k, v, { causal = true }) end
  local function slopes(inputs, upstream)
    for _, x in ipairs(inputs) do
      x.requires_grad = true
    end
    return neap.gradients(attend(unpack(inputs)), inputs, { upstream = upstream })
  end
  local function last_head(x) return exact(x[#x][x:size(2)]):reshape(1, 1, x:size(3), -1) end
  for _, shape in ipairs { { 32, 12, 1024, 64 }, { 8, 16, 1024, 128 }, { 4, 16, 4096, 128 } } do
    local q, k, v, upstream = rand(shape), rand(shape), rand(shape), rand(shape)
    local name = ("attention (%s)"):format(table.concat(shape, ", "))
    local head = { last_head(q), last_head(k), last_head(v) }
    verify(name, last_head(attend(q, k, v)), attend(unpack(head)))
    local got = slopes({ q, k, v }, upstream)
    for i, wanted in ipairs(slopes(head, last_head(upstream))) do
      verify(name .. " backward", last_head(got[i]), wanted)
    end
    local operations = 2 * q:numel() * shape[3]
    computes(name .. " fwd", operations, function() attend(q, k, v) end)
    computes(name .. " fwd+bwd", 3.5 * operations, function() slopes({ q, k, v }, upstream) end)
  end
end

function parts.dispatch()
  for _, on in ipairs { "cpu", device } do
    local a = neap.randn({ 16 }, { device = on })
    local sum = a + a
    local begin = neap.clock()
    for _ = 1, 100000 do
      sum = a + a
    end
    neap.synchronize()
    print(("%-52s%9.3f us"):format("a + a, 16 floats, " .. on, (neap.clock() - begin) * 10))
    verify("a + a", exact(sum), 2 * exact(a), "float32")
  end
end

print(flags.try(neap.device_name, device) .. " neap " .. neap.version)
local all = { "memory", "matmul", "epilogue", "attention", "dispatch" }
for _, name in ipairs(chosen[1] and chosen or all) do
  neap.scope(parts[name])
end
