-- Products, convolutions and pools in shaders, beside the CPU's. The operands are small whole numbers,
-- so every sum is exact in any order.
local capabilities = require "neap.base.capabilities"
local compare = require "spec.support.compare"
local core = require "neap.core"
local gemm = require "neap.compile.shaders.gemm"
local neap = require "neap"
local target = require "neap.compile.target"

local ops, DEVICE = core.ops, "vulkan"

local function whole(kind, ...) return neap.randint(-3, 3, { ... }):to(kind) end

-- `fn` gives a tensor or a list of them.
local function agrees(fn, operands, on_device)
  local moved = {}
  for i, x in ipairs(operands) do
    moved[i] = x:to(DEVICE)
  end
  local got, wanted = (on_device or fn)(unpack(moved)), fn(unpack(operands))
  if neap.is_tensor(got) then
    got, wanted = { got }, { wanted }
  end
  for i, x in ipairs(got) do
    compare.tensors("result " .. i, x, wanted[i], x.dtype == "float32" and 1e-6 or 0)
  end
end

-- Plans `fn` while some fields of a table are changed.
local function claiming(facts, changes, fn)
  return function(...)
    local kept = {}
    for name, value in pairs(changes) do
      kept[name], facts[name] = facts[name], value
    end
    local ok, result = pcall(neap.compile(fn), ...)
    for name, value in pairs(kept) do
      facts[name] = value
    end
    return assert(ok, result) and result
  end
end

local function as_on_a_gpu(fn) return claiming(capabilities(DEVICE), { is_software = false }, fn) end

local function turned(a, b) return a:t():matmul(b:t()) end

describe("a product in shaders #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  it("is exact past the edges of its tiles, with and without packs", function()
    local x, y = whole("float32", 260, 20), whole("float32", 20, 388)
    agrees(neap.matmul, { x, y }, as_on_a_gpu(neap.matmul))
    x, y = whole("bfloat16", 40, 136) * 37, whole("bfloat16", 72, 40)
    agrees(turned, { x, y }, as_on_a_gpu(turned))
    agrees(neap.matmul, { whole("int32", 67, 65), whole("int32", 65, 69) })
  end)

  it("broadcasts, scales, adds a bias and takes an empty depth", function()
    agrees(neap.matmul, { whole("float32", 2, 1, 33, 5), whole("float32", 3, 5, 35) })
    for _, depth in ipairs { 0, 17 } do
      agrees(
        function(x, weight, bias) return ops.linear(x, weight, bias, 0.5) end,
        { whole("float32", 2, 19, depth), whole("float32", 7, depth), whole("float32", 7) }
      )
    end
  end)

  it("adds a deep sum in parts, also to what is there", function()
    local function added(x, y, sum) return sum:clone():add_(x:matmul(y)) end
    for _, depth in ipairs { 9, 70001 } do
      local x, y = whole("float32", 18, depth), whole("float32", depth, 3)
      agrees(added, { x, y, whole("float32", 18, 3) }, neap.compile(added))
    end
  end)

  it("runs on a device with few blocks", function()
    local less = claiming(target.of(DEVICE), { most_threads = 256, most_blocks = 4 }, turned)
    agrees(turned, { whole("float32", 5, 70), whole("float32", 131, 5) }, less)
  end)

  it("takes groups that are empty or cross tiles, and refuses bad counts", function()
    local x, weights = whole("float32", 75, 6), whole("float32", 5, 6, 35)
    local function counts(...) return neap.tensor({ ... }, { dtype = "int64" }) end
    agrees(ops.grouped_matmul, { x, weights, counts(0, 33, 0, 41, 1) })
    agrees(ops.grouped_outer, { x, whole("float32", 75, 35), counts(0, 33, 0, 41, 1) })
    local function try(...)
      local sizes = counts(...):to(DEVICE)
      return function() x:to(DEVICE):grouped_matmul(weights:to(DEVICE), sizes):to "cpu" end
    end
    assert.error_matches(try(1, -2, 76, 0, 0), "count")
    assert.error_matches(try(70, 70, 70, 0, 0), "210")
  end)

  it("uses cooperative matrices, where there are some", function()
    if not target.of(DEVICE).shaders.matrices.float16 then return pending "the device has none" end
    local shapes = gemm.SHAPES.matrices
    finally(function() gemm.SHAPES.matrices = shapes end)
    if capabilities(DEVICE).is_software then gemm.SHAPES.matrices = { { 2, 2, 1, 1, 16 } } end
    agrees(turned, { whole("float16", 40, 136), whole("float16", 67, 40) }, as_on_a_gpu(turned))
  end)
end)

describe("a window in shaders #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  it("convolves, in groups and depthwise", function()
    for groups, outputs in pairs { [2] = 10, [6] = 6 } do
      local window = { 4, 9, 41, 2, 3, 4, 1, 2, 3, 1, 0, 2, 1, 2, 1, groups }
      local function all_three(x, weight)
        local y = ops.convolve(x, weight, window)
        return { y, ops.convolve_input(y, weight, window), ops.convolve_weight(y, x, window) }
      end
      local weight = whole("float32", outputs, 2, 3, 4, 6 / groups)
      agrees(all_three, { whole("float32", 2, 4, 9, 41, 6), weight })
    end
  end)

  it("pools, unfolds and folds", function()
    local window = { 1, 9, 10, 1, 3, 4, 1, 2, 2, 0, 1, 1, 1, 1, 1 }
    local function all(x)
      local top, taps = ops.max_pool(x, window)
      local seen, back = ops.unfold(x, window), ops.max_pool_backward(top, taps, window)
      local mean, spread = ops.avg_pool(x, window), ops.avg_pool_backward(top, window)
      return { top, taps, back, mean, spread, seen, ops.fold(seen, window) }
    end
    agrees(all, { whole("float32", 2, 1, 9, 10, 3) })
  end)

  it("moves the channels of a large volume in packs", function()
    local window = { 1, 65, 64, 1, 3, 2, 1, 2, 2, 0, 1, 0, 1, 1, 1 }
    local function pool(x) return { ops.max_pool(x, window) } end
    agrees(pool, { whole("bfloat16", 1, 1, 65, 64, 72) })
  end)

  it("refuses a window whose loop a software device would cut short", function()
    local window = { 1, 1, 70000, 1, 1, 70000, 1, 1, 1, 0, 0, 0, 1, 1, 1 }
    local function pool(x) return ops.avg_pool(x, window) end
    local x = whole("float32", 1, 1, 1, 70000, 1)
    if not capabilities(DEVICE).is_software then return agrees(pool, { x }) end
    assert.error_matches(function() pool(x:to(DEVICE)) end, "70000 taps is too large")
  end)
end)
