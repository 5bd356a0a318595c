-- Matrix products, through kernels/vulkan/gemm.glsl.
local capabilities = require "neap.base.capabilities"
local dtype = require "neap.base.dtype"
local gemv = require "neap.compile.shaders.gemv"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

---Its operands are each a view, and then strides along the batch, the lines and the depth.
---@class ShaderProduct: Shader, { [integer]: any[] }
---@field out View [batch, rows, columns], with each row's elements side by side
---@field depth integer
---@field constants table<string, any>
---@field sizes table<string, integer>
---@field groups integer? of the rows, which `reads.starts` then cuts in place of the depth

local gemm = {}

---DOWN, ACROSS, HIGH, WIDE and DEPTH, from the largest tile to the smallest.
gemm.SHAPES = {
  matrices = { { 2, 2, 4, 4, 64 }, { 2, 2, 4, 4, 32 }, { 2, 2, 2, 2, 32 } },
  plain = { { 16, 16, 8, 2, 16 }, { 16, 16, 4, 1, 16 }, { 8, 8, 4, 1, 16 } },
}
local SMALL, LEAST_PART = 2 ^ 18, 512 -- multiplications for which one source serves, and depth
local LONGEST_PART = 2 ^ 14 -- Mesa's software driver leaves a shader's loops after 65535 turns
local VECTORS = { float32 = "vec4", float64 = "dvec4", int64 = "i64vec4" }

---Chooses the largest tile that fits and fills the device. If tiles are few, each is made in parts.
---@param f Expansion
---@param target Target
---@param p ShaderProduct|table
---@return boolean is_generic one rolled source serves every layout, as compiling costs the most
local function choose_tiles(f, target, p)
  local c, limits, tiles, batch, m, n = p.constants, assert(target.shaders), 0, unpack(p.out.shape)
  local is_software = capabilities(f.origin.device).is_software
  local is_small = batch * m * n * p.depth <= SMALL
  local piece = not (is_small or is_software) and limits.matrices[c.KIND]
  local least = math.max(8, limits.warp / 4) -- so that each thread has a pack
  piece = piece and math.min(unpack(piece)) >= least and math.max(unpack(piece)) <= 16 and piece
  c.Half, c.LANES, c.M, c.N, c.K =
    piece and c.KIND .. "_t", piece and 8 or 4, unpack(piece or { 1, 4, 1 })
  for _, shape in ipairs(gemm.SHAPES[piece and "matrices" or "plain"]) do
    c.DOWN, c.ACROSS, c.HIGH, c.WIDE, c.DEPTH = unpack(shape)
    local high, wide = c.DOWN * c.HIGH * c.M, c.ACROSS * c.WIDE * c.N
    local line = piece and 2 * c.DEPTH + 16 or c.DEPTH * dtype.size[f.compute]
    c.STAGES = math.min(math.floor(limits.shared_bytes / line / (high + wide + 4)), 2)
    p.sizes =
      { tiles_down = math.ceil(m / high) + (p.groups or 0), tiles_across = math.ceil(n / wide) }
    tiles = batch * p.sizes.tiles_down * p.sizes.tiles_across
    local fills = is_software or tiles * math.max(p.depth / LEAST_PART, 1) >= target.processors
    if fills and not is_small and c.STAGES > 0 and 2 * m > high and 2 * n > wide then break end
  end
  local parts = math.floor(math.min(2 * target.processors / tiles, p.depth / LEAST_PART))
  p.parts = math.max(parts, 1, is_software and math.ceil(p.depth / LONGEST_PART) or 1)
  p.blocks, p.threads = tiles * p.parts, c.DOWN * c.ACROSS * (piece and limits.warp or 1)
  return is_small or is_software
end

---@param f Expansion
---@param target Target
---@param p ShaderProduct|table
function gemm.product(f, target, p)
  local c, count, deep, packed = p.constants or {}, view.count(p.out), {}, {}
  if count == 0 then return end
  p.file, p.constants, c.KIND, p.reads = "gemm", c, p[1][1].dtype, p.reads or {}
  local is_generic, adds = choose_tiles(f, target, p), f.origin.accumulates
  local sizes, shape = p.sizes, { p.parts, unpack(p.out.shape) }
  local out = p.parts > 1 and f:new(f.compute, shape) or p.out
  local function has_packs(v, lanes, length, batch, row)
    local rest = v.offset % lanes + length % lanes + batch % lanes + row % lanes
    return rest == 0 and not (is_generic or v.buffer.is_misaligned)
  end
  for i, x in ipairs(p) do
    deep[i] = is_generic or x[4] == 1
    local inner, length = deep[i] and 4 or 3, deep[i] and p.depth or shape[i + 2]
    packed[i] = x[inner] == 1 and has_packs(x[1], c.LANES, length, x[2], x[7 - inner])
    sizes["batch" .. i], sizes["line" .. i], sizes["depth" .. i] = unpack(x, 2)
  end
  sizes.part_stride, sizes.batch_stride, sizes.row_stride = unpack(view.broadcast(out, shape))
  sizes.parts, sizes.rows, sizes.columns, sizes.depth = p.parts, shape[3], shape[4], p.depth
  packed[3] = has_packs(out, 4, shape[4], sizes.batch_stride, sizes.row_stride)
  c.IS_DEEP, c.CUTS_ROWS = ("bvec2(%s, %s)"):format(unpack(deep)), tostring(p.groups ~= nil)
  c.IS_PACKED, c.IS_PADDING = ("bvec3(%s, %s, %s)"):format(unpack(packed)), c.IS_PADDING or "false"
  c.RESULT, c.LOOP, c.real4 = out.dtype, is_generic and "ROLLED" or "UNROLL", VECTORS[f.compute]
  c.SIZE, c.RESULT_SIZE, sizes.groups = dtype.size[c.KIND], dtype.size[out.dtype], p.groups or 0
  c.PACK_BYTES, c.RESULT_BYTES = c.LANES * c.SIZE, 4 * c.RESULT_SIZE
  c.ADDED = p.reads.bias and "(part == 0 ? bias(column + lane) : 0)" or "0"
  if adds and p.parts == 1 then c.ADDED = c.ADDED .. " + result(at + lane)" end
  p.reads.left, p.reads.right, p.writes = p[1][1], p[2][1], { result = out }
  p.numbers, p.operations =
    p.numbers or { scale = 1 }, 2 * count * p.depth / (p.reads.starts and shape[2] or 1)
  shader(f, target, p)
  if p.parts == 1 then return end
  local sum = f:operand(view.of(f:reduce("sum", out, 1, 1).buffer, p.out.shape))
  f:set(p.out, adds and sum + p.out or sum)
end

---`v` as an operand, or a copy if no one stride steps through the batch.
---@param f Expansion
---@param v View
---@param turn integer 1 if its lines are its columns, or else 0
---@return any[]
local function operand(f, v, turn)
  local out, last = f.origin.outputs[1], #v.shape
  local shape = { unpack(out.shape, 1, #out.shape - 2) }
  local batch = { shape = { unpack(v.shape, 1, last - 2) }, stride = v.stride }
  local walk = view.walk(shape, view.broadcast(batch, shape))
  if not walk[2] or view.count(v) == 0 then
    return {
      v,
      walk[1] and walk[1].stride or 0,
      v.stride[last - 1 + turn] or 0,
      v.stride[last - turn],
    }
  end
  return operand(
    f,
    f:set(f:new(v.dtype, table.move(v.shape, last - 1, last, #shape + 1, shape)), v),
    turn
  )
end

---@type ShaderTemplate
function gemm.matmul(f, s, target)
  local out, x, y, bias = s.outputs[1], unpack(s.inputs)
  if view.count(out) == 0 or gemv.floats(f, s, target) then return end
  local a, b = operand(f, x, 0), operand(f, y, s.op == "linear" and 0 or 1)
  local m, n = out.shape[#out.shape - 1] or 1, out.shape[#out.shape]
  if b[2] == 0 and (m == 1 or a[2] == m * a[3]) then -- one tall product in place of a batch
    m, a[2], a[3] = view.count(out) / n, 0, m == 1 and a[2] or a[3]
  end
  local p =
    { a, b, depth = x.shape[#x.shape], reads = { bias = bias }, numbers = { scale = s.attrs[1] } }
  p.out = view.of(out.buffer, { view.count(out) / m / n, m, n }, out.offset)
  gemm.product(f, target, p)
end

-- Whatever the counts are, each start lies among the rows.
local FIND_STARTS = [[const int64_t count = counts(max(i, 1) - 1), start = i > 0 ? ends(i - 1) : 0;
  if (count < 0 || count > rows) raise(flag, BAD_COUNT, count, rows);
  if (i == groups && start != rows) raise(flag, BAD_TOTAL, start, rows);
  set_starts(i, i == groups ? rows : clamp(start, 0L, int64_t(rows)));]]

---@type ShaderTemplate
function gemm.grouped_matmul(f, s, target)
  local out, x, y, counts = s.outputs[1], unpack(s.inputs)
  local groups, rows, width = counts.shape[1], unpack(x.shape)
  if groups == 0 then return end
  local ends, starts = f:new("int64", { groups }), f:new("int64", { groups + 1 })
  f:as("int64"):primitive("cumsum", "scan", ends, counts, { 1, 0 })
  local finding =
    { code = FIND_STARTS, count = groups + 1, sizes = { rows = rows, groups = groups } }
  finding.reads, finding.writes = { counts = counts, ends = ends }, { starts = starts }
  shader(f, target, finding)
  local p = { { x, 0, 1, x.stride[1] }, { y, 0, 1, y.stride[1] }, out = out, depth = rows }
  if s.op == "grouped_matmul" then
    p = { { x, 0, x.stride[1], 1 }, { y, y.stride[1], y.stride[3], y.stride[2] }, depth = width }
    p.out, p.groups = view.of(out.buffer, { 1, unpack(out.shape) }, out.offset), groups
  end
  p.reads = { starts = starts }
  gemm.product(f, target, p)
end

return gemm
