-- The shaders of quantised weights, the GEMV and a decoding step, against the CPU in float64.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local neap = require "neap"
local quantized = require "neap.ops.quantized"
local random_part = require "spec.support.random_part"
local target = require "neap.compile.target"

local DEVICE = "vulkan"
local LIMITS = { float32 = 1e-5, float16 = 2e-3, bfloat16 = 0.02 }

local function there(x) return x and x:to(DEVICE) end
local function wide(x) return x:to("cpu"):to "float64" end

local function assert_near(wanted, got)
  local off = (wide(got) - wanted):abs():max():item()
  assert(off <= LIMITS[got.dtype] * wanted:abs():max():item(), "off by " .. off)
end

---Has the device claim other limits until the test ends.
local function claim(limits)
  local own = target.of(there(neap.ones(1)).device)
  local function swap()
    for name, value in pairs(limits) do
      own[name], limits[name] = value, own[name]
    end
  end
  swap()
  return swap
end

local function multiplies(weight, rows, dtype)
  local x = (neap.randn(rows, weight:size(2)) / 8):to(dtype)
  local bias, exact =
    neap.randn(#weight):to(dtype), neap.is_tensor(weight) and weight or weight:dequantize()
  assert_near(
    neap.linear(wide(x), wide(exact), wide(bias)),
    neap.linear(there(x), there(weight), there(bias))
  )
end

local function stacked(width, ...)
  local parts = {}
  for i, name in ipairs { ... } do
    parts[i] = random_part(name, 36, width)
    parts[i].interleaved = i % 2 == 0 and 12 or nil
  end
  return quantized.new(parts)
end

---A step that appends, on both devices. The cache has NaN wherever no key is seen.
local function appends(case)
  local batch, pages, keys = case.batch, case.pages, case.keys
  local function heads(count, rows, outer)
    return neap.randn({ outer or batch, count, rows, case.width }):to(case.dtype)
  end
  local k, v = heads(2, keys, pages and 1), heads(2, keys, pages and 1)
  local mask = case.is_masked and neap.rand(batch, case.is_masked, 1, keys):gt(0.4)
  if not pages then v:narrow(3, case.lengths[1], keys + 1 - case.lengths[1]):fill_(0 / 0) end
  local q, new_k, new_v = heads(6, 1), heads(2, 1), heads(2, 1)
  local function run(move, place)
    local own_k, own_v = move(k):clone(), move(v):clone()
    local out = core.ops.attention_append(
      move(q),
      own_k,
      own_v,
      place(neap.tensor(case.lengths, { dtype = "int64" })),
      mask and place(mask):expand(batch, 6, 1, keys) or nil,
      pages and place(neap.tensor(pages, { dtype = "int64" })),
      move(new_k),
      move(new_v),
      place(neap.zeros({ 1024 }, { dtype = "int32" })),
      0.3,
      case.window or 0,
      case.softcap or 0
    )
    return out:to "cpu", wide(own_k):to_bytes() .. wide(own_v):nan_to_num():to_bytes()
  end
  local got, cache = run(there, there)
  if case.is_bad then return end
  local wanted, wanted_cache = run(wide, neap.clone)
  assert_near(wanted, got)
  assert(cache == wanted_cache, "the caches differ")
end

describe("decoding #vulkan", function()
  if core.gpus(DEVICE) == 0 then return pending "needs a Vulkan device" end
  before_each(function() neap.seed(1) end)

  for name, type in pairs(quantized.types) do
    it("expands " .. name .. " as the CPU does, and multiplies by it", function()
      local weight =
        quantized.new { random_part(name, 5, type.values == 1 and 136 or 3 * type.values) }
      assert.is_true(
        there(weight):dequantize():to("cpu"):to_bytes() == weight:dequantize():to_bytes()
      )
      multiplies(weight, 1, "float32")
    end)
  end

  it("multiplies by parts, some interleaved, in half precision", function()
    multiplies(stacked(256, "q8_0", "q4_k"), 5, "float16")
    multiplies(stacked(96, "bf16"), 2, "bfloat16")
  end)

  it("expands a weight for many rows, or for floats of an odd width", function()
    multiplies(stacked(96, "f16", "q8_0"), 17, "float32")
    multiplies(stacked(13, "f32", "bf16"), 1, "float32")
  end)

  it("expands floats that start far into their memory", function()
    local data = random_part("f16", 9, 24).data
    local function last(x) return core.ops.dequantize(x:narrow(1, 8, 2), quantized.types.f16.id) end
    assert.same(last(data):totable(), neap.compile(last)(there(data)):totable())
  end)

  it("keeps to a device's limits", function()
    finally(claim { processors = 1, most_threads = 256, most_blocks = 5 })
    multiplies(quantized.new { random_part("q4_1", 37, 2080) }, 1, "float32")
    multiplies(neap.randn(35, 520):to "float16", 1, "float16")
    appends { dtype = "float32", batch = 2, width = 24, keys = 70, lengths = { 67 }, is_masked = 1 }
  end)

  it("multiplies with cooperative matrices, where the device has them", function()
    local can = capabilities(there(neap.ones(1)).device)
    if not can.shaders.matrices.float16 then return pending "needs cooperative matrices" end
    local was = can.is_software
    finally(function() can.is_software = was end)
    can.is_software = false
    multiplies(quantized.new { random_part("q5_0", 19, 2080) }, 9, "float16")
  end)

  it("keeps a NaN to its own row", function()
    local x = neap.randn(5, 256):to "float16"
    x[{ 2, 256 }] = 0 / 0
    local counts =
      neap.linear(there(x), there(stacked(256, "q8_0", "q4_k"))):to("cpu"):isnan():sum(2)
    assert.same({ 72, 72 }, { counts[2]:item(), counts:sum():item() })
  end)

  it("joins the parts of a long cache, under a mask and a cap", function()
    finally(claim { processors = 64 })
    appends {
      dtype = "bfloat16",
      batch = 1,
      width = 72,
      keys = 600,
      lengths = { 300 },
      is_masked = 6,
      softcap = 2,
    }
  end)

  it("reads pages through a window, and reports a bad page or length", function()
    local case = { dtype = "float16", batch = 2, width = 8, keys = 160, window = 40 }
    case.lengths, case.pages = { 70, 1 }, { { 4, 1, 3 }, { 5, 0, 0 } }
    appends(case)
    case.lengths, case.is_bad = { 97, 1 }, true
    assert.error_matches(function() appends(case) end, "97 is outside 1..96")
    case.lengths, case.pages[1][1] = { 70, 1 }, 6
    assert.error_matches(function() appends(case) end, "6 is outside 1..5")
  end)
end)
