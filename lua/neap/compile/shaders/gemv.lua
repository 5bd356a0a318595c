-- Quantised weights, and a few vectors times any weight; see kernels/vulkan/gemv.glsl.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local shader = require "neap.compile.shaders.shader"
local step = require "neap.compile.ir.step"
local view = require "neap.compile.ir.view"

local gemv = {}

local function knob(name, default) return tonumber(os.getenv(name)) or default end
local MOST_VECTORS, DEEPEST, MOST_EXPANDED = 16, 2 ^ 17, 2 ^ 25
local FLOATS = { f32 = "float32", f16 = "float16", bf16 = "bfloat16" }

---@type table<integer|string, table> what weights.glsl is told of each type, by its number or dtype
local TYPES = {}
for name, type in pairs(core.weight_types()) do
  local facts = { ["IS_" .. name] = 1, VALUES = type.values, BYTES = type.bytes }
  facts.RUN, facts.WEIGHT = FLOATS[name] and 8 or 32, FLOATS[name]
  facts.D = 0
  TYPES[type.id], TYPES[FLOATS[name] or name] = facts, facts
end

---A view whose rows start at multiples of so many bytes, or else a contiguous copy.
---@param f Expansion
---@param v View
---@param bytes integer
---@return View
function gemv.aligned(f, v, bytes)
  local common = v.buffer.is_misaligned and 1 or v.offset
  for d = 1, #v.shape - 1 do
    common = v.shape[d] > 1 and index.gcd(common, v.stride[d]) or common
  end
  local compute = v.dtype == "uint8" and "int64" or f.compute
  return common * dtype.size[v.dtype] % bytes == 0 and v or f:as(compute):cast(v, v.dtype)
end

---@param v View which is contiguous
---@param shape integer[]
---@return View
local function shaped(v, shape)
  local same = view.copy(v)
  same.shape, same.stride = shape, view.row_major(shape)
  return same
end

local EXPAND = [[const uint64_t start = blocks_data + uint64_t(i / (VALUES / RUN)) * BYTES;
  const Run own = run_at(start, i % (VALUES / RUN) * RUN);
  EACH_OF(p, RUN / 8) {
    Bytes$PACK pack = ZERO_Bytes$PACK;
    EACH_OF(j, 8) PUT$SIZE(pack, int(j), $KIND_bits(pack_of(own, p)[j / 4][j % 4]));
    store$PACK(result_data + uint64_t(place(i) + 8 * p) * $SIZE, pack);
  }]]

---@param f Expansion
---@param target Target
---@param blocks View
---@param type table
---@param out View whose rows are contiguous and aligned, in the order of the blocks'
local function expand(f, target, blocks, type, out)
  blocks = gemv.aligned(f, blocks, index.gcd(type.BYTES, 16))
  if type.WEIGHT then
    local floats = shaped(blocks, out.shape)
    floats.dtype, floats.offset = type.WEIGHT, blocks.offset / type.BYTES
    f:set(out, floats)
    return
  end
  local runs, size =
    { shape = { unpack(out.shape) }, stride = { unpack(out.stride) } }, dtype.size[out.dtype]
  runs.shape[#out.shape], runs.stride[#out.shape] = out.shape[#out.shape] / type.RUN, type.RUN
  shader(f, target, {
    code = EXPAND:gsub("%$(%u+)", { PACK = 8 * size, SIZE = size, KIND = out.dtype }),
    prepare = function() return '#include "vulkan/weights.glsl"\n' end,
    count = view.count(runs),
    reads = { blocks = blocks },
    writes = { result = out },
    walks = { place = runs },
    constants = type,
  })
end

---@type Template
function gemv.dequantize(f, s, target)
  expand(f, target, s.inputs[1], TYPES[s.attrs[1]], s.outputs[1])
end

---Rows of a weight that have one type.
---@class ShaderPart
---@field weight View [rows, a row as it is stored]
---@field type table
---@field head integer 0, or the rows of a head whose halves are interleaved
---@field bias View|false|nil
---@field first integer of its columns in the result, from 0

---How blocks share a part's work: sets `job`'s threads, and its constants.
---@param job Shader
---@param target Target
---@param x View [count, depth]
---@param length integer of the whole result
---@param matrix integer[]? the shape of the cooperative ones that it uses
local function choose(job, target, x, length, matrix)
  local count, runs, set = x.shape[1], x.shape[2] / job.constants.RUN, job.constants
  if matrix then
    set.HALF, set.M, set.N, set.K = x.dtype .. "_t", unpack(matrix)
    set.VECTORS, set.HEIGHT, job.threads =
      16, knob("G_TALL", 2) * matrix[1], knob('G_WARPS', 8) * target.shaders.warp
    return
  end
  local steps = math.ceil(runs / math.min(knob("G_THREADS", 256), target.most_threads))
  job.threads = math.ceil(runs / steps / target.warp) * target.warp
  set.VECTORS = count > 2 and 4 or count
  set.HEIGHT = length >= 8 * target.processors and knob("G_HEIGHT", 4) or 1
end

---@param f Expansion
---@param target Target
---@param x View [count, depth]
---@param out View [count, length]
---@param parts ShaderPart[]
---@param factor number
local function multiply(f, target, x, out, parts, factor)
  local count, depth, length = x.shape[1], x.shape[2], out.shape[2]
  local matrix = count > knob("G_PLAIN", 2)
    and target.shaders.warp <= 32
    and target.shaders.matrices[x.dtype]
  matrix = matrix and math.max(unpack(matrix)) <= 16 and matrix or nil
  local wanted = matrix
      and math.min(knob("G_FILL", 4) * target.processors * 32 / length, depth / 512, 8)
    or 1
  local span = math.ceil(depth / math.max(math.floor(wanted), 1) / 256) * 256
  local splits, sum = math.ceil(depth / span), f.origin.accumulates and f:operand(out)
  local result = splits > 1 and f:new("float32", { splits * count, length }) or out
  x = gemv.aligned(f, x, 16)
  for _, part in ipairs(parts) do
    local bytes = part.type.WEIGHT and 16 or index.gcd(part.type.BYTES, 16)
    local weight, rows = gemv.aligned(f, part.weight, bytes), part.weight.shape[1]
    local job = { file = "gemv", reads = { x = x, weight = weight, bias = part.bias } }
    job.writes, job.numbers =
      { result = view.narrow(result, 2, part.first, rows) }, { factor = factor }
    job.constants = { X = x.dtype, ACCUMULATES = sum and splits == 1 }
    for name, value in pairs(part.type) do
      job.constants[name] = value
    end
    choose(job, target, x, length, matrix)
    local groups = math.ceil(count / job.constants.VECTORS)
    job.sizes = { count = count, depth = depth, rows = rows, pitch = length, head = part.head }
    job.sizes.stride, job.sizes.span = weight.stride[1] * dtype.size[weight.dtype], span
    job.constants.groups, job.constants.splits = groups, splits
    job.constants.D, job.constants.P = knob('G_D', 0), knob('G_P', 0)
    job.blocks = groups * splits * math.ceil(rows / job.constants.HEIGHT)
    job.operations = 2 * count * rows * depth
    shader(f, target, job)
  end
  if splits == 1 then return end
  for i = 0, splits - 1 do
    local partial = f:operand(view.narrow(result, 1, i * count, count))
    sum = sum and sum + partial or partial
  end
  f:set(out, sum)
end

---@param s Step
---@return View x [count, depth], if its first input is contiguous
---@return View out [count, length]
---@return boolean are_few so that the GEMV takes them
local function matrices_of(s)
  local x, out = s.inputs[1], s.outputs[1]
  local depth, length = x.shape[#x.shape], out.shape[#out.shape]
  local count = view.count(out) / math.max(length, 1)
  local are_few = count <= MOST_VECTORS and depth % 8 == 0 and depth > 0 and depth <= DEEPEST
  return shaped(x, { count, depth }), shaped(out, { count, length }), are_few and count > 0
end

---Takes a `matmul` of a few rows, by a matrix that is contiguous along the summed dimension.
---@param f Expansion
---@param s Step
---@param target Target
---@return boolean
function gemv.floats(f, s, target)
  local b, along, x, out, are_few =
    view.copy(s.inputs[2]), s.op == "linear" and 2 or 1, matrices_of(s)
  local fits = are_few and TYPES[b.dtype] and #b.shape == 2 and b.stride[along] == 1
  if not (fits and view.is_contiguous(s.inputs[1])) then return false end
  b.shape, b.stride = { out.shape[2], x.shape[2] }, { b.stride[3 - along], 1 }
  local part = { weight = b, type = TYPES[b.dtype], head = 0, bias = s.inputs[3], first = 0 }
  multiply(f, target, x, out, { part }, s.attrs[1])
  return true
end

---Expands a part's rows some at a time, each for a `matmul`.
---@param f Expansion
---@param target Target
---@param x View [count, depth]
---@param out View [count, length]
---@param part ShaderPart
---@param room View [rows, depth], for whole heads
local function through_floats(f, target, x, out, part, room)
  local head, depth, all = math.max(part.head, 1), x.shape[2], part.weight.shape[1]
  local most = room.shape[1] - room.shape[1] % head
  for first = 0, all - 1, most do
    local rows = math.min(most, all - first)
    local weight, to = view.narrow(room, 1, 0, rows), view.narrow(out, 2, part.first + first, rows)
    local stored, half = view.copy(weight), head / 2
    if head > 1 then
      stored.shape, stored.stride =
        { rows / head, half, 2, depth }, { head * depth, depth, half * depth, 1 }
    end
    expand(f, target, view.narrow(part.weight, 1, first, rows), part.type, stored)
    local result = rows == out.shape[2] and out or f:new(out.dtype, to.shape)
    local product = step.elementwise("linear", f.compute, result, x, weight)
    product.kernel, product.attrs, product.matmul = "matmul", { 1, 0 }, f.origin.matmul
    product.inputs[3] = part.bias and view.narrow(part.bias, 1, first, rows) or false
    f:add(product)
    if result ~= out then f:set(to, result) end
  end
end

---@type Template
function gemv.quantized_linear(f, s, target)
  local parts, first, tallest, x, out, are_few = {}, 0, 1, matrices_of(s)
  local most = math.ceil(MOST_EXPANDED / x.shape[2] / 256) * 256
  for i = 1, #s.inputs - 2 do
    local weight, head = s.inputs[i + 2], s.attrs[2 * i]
    parts[i] = { weight = weight, type = TYPES[s.attrs[2 * i - 1]], head = head, first = first }
    parts[i].bias = s.inputs[2] and view.narrow(s.inputs[2], 1, first, weight.shape[1])
    first, tallest =
      first + weight.shape[1], math.max(tallest, math.min(weight.shape[1], most), head)
  end
  if are_few then return multiply(f, target, x, out, parts, 1) end
  local room = f:new(x.dtype, { tallest, x.shape[2] })
  for _, part in ipairs(view.count(out) > 0 and parts or {}) do
    through_floats(f, target, x, out, part, room)
  end
end

return gemv
