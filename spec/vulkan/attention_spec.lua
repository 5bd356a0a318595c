-- Attention in shaders, beside the CPU's. A software device is slow to compile them, so there the
-- cases share few sources, and a real one tries every dtype and more widths.
local capabilities = require "neap.base.capabilities"
local compare = require "spec.support.compare"
local core = require "neap.core"
local neap = require "neap"
local target = require "neap.compile.target"

local DEVICE = "vulkan"
local TOLERANCE = { float32 = 2e-5, float16 = 4e-3, bfloat16 = 3e-2 }

-- `sizes` has the batch, heads, heads of keys, queries and keys. `options` is given the positions of
-- the queries [T, 1] and the keys [S], and a bias [H, T, S] that has a gradient.
local function agrees(kind, width, sizes, options, wrap)
  local B, H, G, T, S = unpack(sizes)
  local inputs, results = {}, {}
  for i, shape in ipairs { { B, T, H }, { B, S, G }, { B, S, G }, { B, T, H } } do
    inputs[i] = neap.randn(shape[1], shape[2], shape[3], width):to(kind):transpose(2, 3)
  end
  inputs[5] = neap.randn(H, T, S)
  local function fn(q, k, v, upstream, bias)
    local j = neap.arange(1, S, { device = q.device })
    local given = options(neap.arange(1, T, { device = q.device }):unsqueeze(2), j, bias)
    local y = neap.attention(q, k, v, given)
    local leaves = { q, k, v, rawequal(given.mask, bias) and bias or nil }
    return { y, unpack(neap.gradients(y, leaves, { upstream = upstream })) }
  end
  for n, device in ipairs { "cpu", DEVICE, DEVICE } do
    local moved = {}
    for i, x in ipairs(inputs) do
      moved[i] = x:to(device):detach()
      moved[i].requires_grad = i ~= 4
    end
    neap.seed(2)
    results[n] = (n > 1 and wrap and wrap(fn) or fn)(unpack(moved))
  end
  for i, wanted in ipairs(results[1]) do
    local name = ("result %d of %s at %s"):format(i, kind, table.concat(sizes, " x "))
    compare.tensors(name, results[2][i], wanted, TOLERANCE[kind])
    compare.tensors(name .. ", again", results[3][i], results[2][i], 0)
  end
end

describe("attention in shaders #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  local function everywhere(kind, width, ...)
    agrees(kind, width, ...)
    if capabilities(DEVICE).is_software then return end
    for other, wider in pairs { bfloat16 = 64, float16 = 80, float32 = 128 } do
      agrees(other, wider, ...)
    end
    agrees("bfloat16", 256, ...)
  end

  it("keeps to its band, and drops the CPU's weights", function()
    for _, case in ipairs {
      { { 2, 4, 2, 77, 131 } },
      { { 1, 2, 1, 150, 65 }, causal = true }, -- the first queries see nothing
      { { 1, 1, 1, 130, 200 }, causal = true, window = 33 },
      { { 1, 2, 2, 100, 17 }, window = 20, scale = -3 },
      { { 3, 1, 1, 1, 2 }, causal = true },
    } do
      local sizes = table.remove(case)
      case.dropout = 0.2
      everywhere("float32", 32, sizes, function() return case end)
    end
  end)

  it("gives a bias its gradient, and keeps to documents", function()
    everywhere(
      "bfloat16",
      16,
      { 2, 2, 1, 70, 200 },
      function(_, j, bias)
        return { mask = bias, documents = (j - 1):floor_divide(128), causal = true }
      end
    )
  end)

  it("computes a mask and caps scores, on a device with few blocks", function()
    local own = target.of(neap.ones({ 1 }, { device = DEVICE }).device)
    local most = own.most_blocks
    finally(function() own.most_blocks = most end)
    own.most_blocks = 5
    local function options(i, j) return { mask = (i - j):lt(40), softcap = 2 } end
    everywhere("float32", 16, { 1, 2, 1, 150, 140 }, options, neap.compile)
  end)

  it("refuses a length at which a software device would leave its loops", function()
    if not capabilities(DEVICE).is_software then return pending "the device is real" end
    local x = neap.ones(1, 1, 1, 16):to(DEVICE)
    local keys = x:expand(1, 1, 2 ^ 16, 16)
    assert.error_matches(function() neap.attention(x, keys, keys) end, "too long")
  end)
end)
