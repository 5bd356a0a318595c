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

local function with_gradients(fn)
  return function(x, weight, ...)
    local leaves = { x:detach(), weight and weight:detach() }
    for _, leaf in ipairs(leaves) do
      leaf.requires_grad = true
    end
    local y = fn(leaves[1], leaves[2], ...)
    local upstream = (neap.arange(1, y:numel()) % 3):view(y.shape):to(y.device, y.dtype)
    return { y:detach(), unpack(neap.gradients((y * upstream):sum(), leaves)) }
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

local function turned(a, b) return a:t():matmul(b:t()) end

describe("a product in shaders #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  it("is exact past the edges of its tiles, with and without packs", function()
    agrees(neap.matmul, { whole("float32", 260, 20), whole("float32", 20, 388) })
    agrees(turned, { whole("bfloat16", 40, 136) * 37, whole("bfloat16", 72, 40) })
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
    agrees(with_gradients(neap.grouped_matmul), { x, weights, counts(0, 33, 0, 41, 1) })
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
    local real = claiming(capabilities(DEVICE), { is_software = false }, turned)
    agrees(turned, { whole("float16", 40, 136), whole("float16", 67, 40) }, real)
  end)
end)

describe("a window in shaders #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  it("convolves, in groups and depthwise", function()
    local options = { stride = { 1, 2, 3 }, padding = { 1, 0, 2 }, dilation = { 1, 2, 1 } }
    local function convolve(x, weight) return neap.conv3d(x, weight, options) end
    for groups, outputs in pairs { [2] = 10, [6] = 6 } do
      options.groups = groups
      local weight = whole("float32", outputs, 6 / groups, 2, 3, 4)
      agrees(with_gradients(convolve), { whole("float32", 3, 6, 4, 9, 11), weight })
    end
  end)

  it("pools and unfolds", function()
    local options = { stride = 2, padding = 1 }
    for _, name in ipairs { "max_pool2d", "avg_pool2d", "im2col" } do
      local function slide(x) return neap[name](x, { 3, 4 }, options) end
      agrees(with_gradients(slide), { whole("float32", 2, 3, 9, 10) })
    end
  end)

  it("refuses a window whose loop a software device would cut short", function()
    local function pool(x) return x:avg_pool1d(70000) end
    local x = whole("float32", 1, 1, 70000)
    if not capabilities(DEVICE).is_software then return agrees(pool, { x }) end
    assert.error_matches(function() pool(x:to(DEVICE)) end, "70000 taps is too large")
  end)
end)
