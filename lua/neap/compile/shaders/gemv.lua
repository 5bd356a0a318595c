-- Quantised weights, and a few vectors times any weight; see kernels/vulkan/gemv.glsl.
local capabilities = require "neap.base.capabilities"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

local gemv = {}

local MOST_VECTORS, DEEPEST, MOST_EXPANDED = 16, 2 ^ 17, 2 ^ 25
local FLOATS, TYPES = { f32 = "float32", f16 = "float16", bf16 = "bfloat16" }, {}
for name, type in pairs(core.weight_types()) do
  local c = { VALUES = type.values, BYTES = type.bytes, WEIGHT = FLOATS[name], ["IS_" .. name] = 1 }
  c.RUN = c.WEIGHT and 8 or 32
  TYPES[type.id], TYPES[c.WEIGHT or name] = c, c
end

---A view whose rows start at multiples of so many bytes, or else a contiguous copy.
---@type fun(f: Expansion, v: View, bytes: integer): View
function gemv.aligned(f, v, bytes)
  local common = v.buffer.is_misaligned and 1 or v.offset
  for d = 1, #v.shape - 1 do
    common = v.shape[d] > 1 and index.gcd(common, v.stride[d]) or common
  end
  return common * dtype.size[v.dtype] % bytes == 0 and v or f:cast(v, v.dtype)
end

local EXPAND = [[const uint RUNS = VALUES / RUN;
  const Run own = run_at(blocks_data + uint64_t(i / RUNS) * BYTES, i % RUNS * RUN);
  EACH_OF(p, RUN / 8) {
    Bytes$PACK pack = ZERO_Bytes$PACK;
    EACH_OF(j, 8) PUT$SIZE(pack, int(j), $KIND_bits(pack_of(own, p, 1)[j / 4][j % 4]));
    store$PACK(result_data + uint64_t(i * RUN + 8 * p) * $SIZE, pack);
  }]]

---@type ShaderTemplate
function gemv.dequantize(f, s, target)
  local c, out = TYPES[s.attrs[1]], s.outputs[1]
  local blocks, size = gemv.aligned(f, s.inputs[1], index.gcd(c.BYTES, 16)), dtype.size[out.dtype]
  if c.WEIGHT then
    local floats = view.shaped(blocks, out.shape)
    floats.dtype, floats.offset = c.WEIGHT, blocks.offset / c.BYTES
    f:set(out, floats)
    return
  end
  local job = { reads = { blocks = blocks }, writes = { result = out }, constants = c }
  function job.prepare() return '#include "vulkan/weights.glsl"\n' end
  job.code = EXPAND:gsub("%$(%u+)", { PACK = 8 * size, SIZE = size, KIND = out.dtype })
  job.count = view.count(out) / c.RUN
  shader(f, target, job)
end

---Rows of a weight, with one type. `first` is their place in the result, from 0.
---@alias ShaderPart { weight: View, type: any, head: integer, first: integer, bias: View? }

---With matrices, a short weight is also split along its depth. The sizes were tuned on an H200.
---@type fun(f: Expansion, target: Target, x: View, out: View, parts: ShaderPart[], factor: number)
local function multiply(f, target, x, out, parts, factor)
  local length, count, depth = out.shape[2] / target.processors, unpack(x.shape) -- rows for each SM
  local m, n, k = unpack(target.shaders.matrices[x.dtype] or { 32, 32, 32 })
  local tiles = count > 3 and 16 % m + 16 % n + 16 % k + k % 8 + target.warp == 32
  tiles = tiles and target.shaders.warp >= 8 and not capabilities(f.origin.device).is_software
  local splits = tiles and math.max(math.floor(math.min(128 / length, depth / 1024, 8)), 1) or 1
  local span, sum = math.ceil(depth / splits / 256) * 256, f.origin.accumulates and f:operand(out)
  local result = splits > 1 and f:new("float32", { splits * count, out.shape[2] }) or out
  x = gemv.aligned(f, x, 16)
  for _, part in ipairs(parts) do
    local c, rows = { X = x.dtype, splits = splits }, part.weight.shape[1]
    for name, value in pairs(TYPES[part.type]) do
      c[name] = value
    end
    local weight = gemv.aligned(f, part.weight, c.WEIGHT and 16 or index.gcd(c.BYTES, 16))
    local job = { file = "gemv", constants = c, numbers = { factor = factor } }
    job.reads = { x = x, weight = weight, bias = part.bias }
    job.writes = { result = view.narrow(result, 2, part.first, rows) }
    job.sizes = { count = count, depth = depth, rows = rows, span = span, head = part.head }
    job.sizes.stride, job.sizes.pitch = weight.stride[1] * dtype.size[weight.dtype], out.shape[2]
    c.ADDED = (part.bias and "bias(place)" or "0") .. (sum and splits == 1 and "+ result(at)" or "")
    if tiles then
      c.HALF, c.M, c.N, c.K, c.VECTORS = x.dtype .. "_t", m, n, k, 16
      c.HEIGHT, job.threads = length * splits >= 64 and 32 or 16, 4 * target.shaders.warp
    else
      local steps = math.ceil(depth / c.RUN / (length >= 24 and 64 or 128))
      job.threads = math.ceil(depth / c.RUN / steps / target.warp) * target.warp
      c.VECTORS, c.HEIGHT = math.min(count, 4), length >= 8 and 4 or 1
    end
    c.groups, job.operations = math.ceil(count / c.VECTORS), 2 * count * rows * depth
    job.blocks = c.groups * splits * math.ceil(rows / c.HEIGHT)
    shader(f, target, job)
  end
  for i = 1, splits > 1 and splits or 0 do
    local partial = f:operand(view.narrow(result, 1, (i - 1) * count, count))
    sum = sum and sum + partial or partial
    if i == splits then f:set(out, sum) end
  end
end

---A step's first input and its result as matrices, and whether the GEMV takes them.
---@type fun(s: Step): View, View, boolean
local function matrices_of(s)
  local x, out = s.inputs[1], s.outputs[1]
  local depth, length = x.shape[#x.shape], out.shape[#out.shape]
  local count = view.count(out) / math.max(length, 1)
  local fits = count * depth > 0 and count <= MOST_VECTORS and depth % 8 == 0 and depth <= DEEPEST
  return view.shaped(x, { count, depth }), view.shaped(out, { count, length }), fits
end

---Takes a `matmul` of a few rows, by a matrix that is contiguous along the summed dimension.
---@type fun(f: Expansion, s: Step, target: Target): boolean
function gemv.floats(f, s, target)
  local b, along, x, out, fits = s.inputs[2], s.op == "linear" and 2 or 1, matrices_of(s)
  fits = fits and TYPES[b.dtype] and #b.shape == 2 and b.stride[along] == 1
  if not (fits and view.is_contiguous(s.inputs[1])) then return false end
  local part = { type = b.dtype, head = 0, bias = s.inputs[3], first = 0 }
  part.weight = view.shaped(b, { out.shape[2], x.shape[2] }, { b.stride[3 - along], 1 })
  multiply(f, target, x, out, { part }, s.attrs[1])
  return true
end

---Expands a part's rows some at a time into `room`, each for a GEMM.
---@type fun(f: Expansion, target: Target, x: View, out: View, part: ShaderPart, room: View)
local function through_floats(f, target, x, out, part, room)
  local head, depth, all, bytes = math.max(part.head, 1), x.shape[2], unpack(part.weight.shape)
  local most = room.shape[1] - room.shape[1] % head
  for first = 0, all - 1, most do
    local rows, strides = math.min(most, all - first), { head * bytes, bytes, 2 * bytes, 1 }
    local blocks, weight = view.narrow(part.weight, 1, first, rows), view.narrow(room, 1, 0, rows)
    local halves = head > 1 and view.shaped(blocks, { rows / head, 2, head / 2, bytes }, strides)
    blocks = halves and f:cast(halves, "uint8") or blocks
    f:primitive("dequantize", "dequantize", weight, blocks, { part.type })
    local product = { { x, 0, depth, 1 }, { weight, 0, depth, 1 }, depth = depth }
    local to = view.narrow(out, 2, part.first + first, rows)
    product.out = view.shaped(to, { 1, x.shape[1], rows }, { 0, out.shape[2], 1 })
    product.reads = { bias = part.bias and view.narrow(part.bias, 1, first, rows) }
    require("neap.compile.shaders.gemm").product(f, target, product)
  end
end

---@type ShaderTemplate
function gemv.quantized_linear(f, s, target)
  local parts, first, tallest, x, out, fits = {}, 0, 1, matrices_of(s)
  local most = math.ceil(MOST_EXPANDED / x.shape[2] / 256) * 256
  for i = 1, #s.inputs - 2 do
    local rows, head = s.inputs[i + 2].shape[1], s.attrs[2 * i]
    parts[i] = { weight = s.inputs[i + 2], type = s.attrs[2 * i - 1], head = head, first = first }
    parts[i].bias = s.inputs[2] and view.narrow(s.inputs[2], 1, first, rows)
    first, tallest = first + rows, math.max(tallest, math.min(rows, most), head)
  end
  if fits then return multiply(f, target, x, out, parts, 1) end
  local room = f:new(x.dtype, { tallest, x.shape[2] })
  for _, part in ipairs(parts) do
    through_floats(f, target, x, out, part, room)
  end
end

return gemv
