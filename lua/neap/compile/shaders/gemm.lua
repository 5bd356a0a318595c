-- Matrix products, through kernels/vulkan/gemm.glsl.
local capabilities = require "neap.base.capabilities"
local dtype = require "neap.base.dtype"
local gemv = require "neap.compile.shaders.gemv"
local shader = require "neap.compile.shaders.shader"
local view = require "neap.compile.ir.view"

---A view, and then its strides along the batch, its lines and the depth.
---@class GemmOperand: { [1]: View, [2]: integer, [3]: integer, [4]: integer }
---@field is_deep boolean? its packs lie along the depth; as its strides suggest, by default

---@class ShaderProduct: { [1]: GemmOperand, [2]: GemmOperand }
---@field out View [batch, rows, columns], with each row's elements side by side
---@field depth integer
---@field scale number?
---@field bias View?
---@field ends View? of the groups, which cut the depth unless the product `cuts_rows`
---@field cuts_rows boolean?
---@field unfold string? GLSL that may change the `line` and `at` of a `side`, or is false for a zero
---@field prepare (fun(p: Printer): string)? defines what that calls

local gemm = {}

---DOWN, ACROSS, HIGH, WIDE and DEPTH, from the largest tile to the smallest.
gemm.SHAPES = {
  matrices = { { 2, 2, 4, 4, 32 }, { 2, 2, 2, 2, 32 } },
  plain = { { 16, 16, 2, 2, 16 }, { 16, 16, 1, 1, 16 }, { 8, 8, 1, 1, 16 } },
}
local SMALL, LEAST_PART = 2 ^ 18, 512 -- multiplications for which one source serves, and depth
local LONGEST_PART = 2 ^ 14 -- Mesa's software driver leaves a shader's loops after 65535 turns
local VECTORS = { float32 = "vec4", float64 = "dvec4", int64 = "i64vec4" }

---The largest tile that fits the product and fills the device.
---@param p ShaderProduct
---@param target Target
---@param piece integer[]? the shape of a cooperative product
---@param is_small boolean
---@return table<string, any> constants
---@return integer tiles
local function tiling(p, target, piece, is_small)
  local kind, c, tiles, batch, m, n = p[1][1].dtype, {}, 0, unpack(p.out.shape)
  c.Half, c.LANES, c.M, c.N, c.K = piece and kind .. "_t", piece and 8 or 4, unpack(piece or { 4, 4 })
  for _, shape in ipairs(gemm.SHAPES[piece and "matrices" or "plain"]) do
    c.DOWN, c.ACROSS, c.HIGH, c.WIDE, c.DEPTH = unpack(shape)
    local high, wide = c.DOWN * c.HIGH * c.M, c.ACROSS * c.WIDE * c.N
    local line = piece and 2 * c.DEPTH + 16 or c.DEPTH * dtype.size[p.compute]
    c.STAGES = math.min(math.floor(target.shaders.shared_bytes / line / (high + wide + 4)), 2)
    local down = math.ceil(m / high) + (p.cuts_rows and p.ends.shape[1] or 0)
    tiles = batch * down * math.ceil(n / wide)
    local fills = not is_small and tiles * math.max(p.depth / LEAST_PART, 1) >= target.processors
    if fills and c.STAGES > 0 and 2 * m > high and 2 * n > wide then break end
  end
  return c, tiles
end

---Says how the shader reads and writes.
---@param c table<string, any> its constants
---@param p ShaderProduct
---@param out View [parts, batch, rows, columns]
---@param is_small boolean
---@return table<string, integer> sizes
local function describe(c, p, out, is_small)
  local sizes, deep, packed = { depth = p.depth, groups = p.ends and p.ends.shape[1] or 0 }, {}, {}
  local function has_packs(v, lanes, ...)
    for _, n in ipairs { v.offset, ... } do
      if n % lanes ~= 0 then return false end
    end
    return not (is_small or v.buffer.is_misaligned)
  end
  for i, x in ipairs(p) do
    deep[i] = is_small or x.is_deep or x.is_deep == nil and x[4] == 1
    local inner, length = deep[i] and 4 or 3, deep[i] and p.depth or p.out.shape[i + 1]
    packed[i] = x[inner] == 1 and has_packs(x[1], c.LANES, length, x[2], x[7 - inner])
    sizes["batch" .. i], sizes["line" .. i], sizes["depth" .. i] = unpack(x, 2)
  end
  packed[3] = has_packs(out, 4, out.shape[4], unpack(out.stride, 1, 3))
  sizes.parts, sizes.batches, sizes.rows, sizes.columns = unpack(out.shape)
  sizes.part_stride, sizes.batch_stride, sizes.row_stride = unpack(out.stride)
  c.IS_DEEP, c.CUTS_ROWS = ("bvec2(%s, %s)"):format(unpack(deep)), tostring(p.cuts_rows == true)
  c.IS_PACKED, c.UNFOLD = ("bvec3(%s, %s, %s)"):format(unpack(packed)), p.unfold or "true"
  c.KIND, c.RESULT, c.LOOP = p[1][1].dtype, out.dtype, is_small and "ROLLED" or "UNROLL"
  c.SIZE, c.RESULT_SIZE, c.real4 = dtype.size[c.KIND], dtype.size[c.RESULT], VECTORS[p.compute]
  c.PACK_BYTES, c.RESULT_BYTES = c.LANES * c.SIZE, 4 * c.RESULT_SIZE
  return sizes
end

---Where tiles are few, each is made in parts, which are then added in order.
---@param f Expansion
---@param target Target
---@param p ShaderProduct
function gemm.product(f, target, p)
  local count, adds, is_software = view.count(p.out), f.origin.accumulates, capabilities(f.origin.device).is_software
  if count == 0 then return end
  local is_small = count * p.depth <= SMALL
  local piece = not (is_small or is_software) and target.shaders.matrices[p[1][1].dtype] or nil
  if piece and (math.min(unpack(piece)) < 8 or math.max(unpack(piece)) > 16) then piece = nil end
  p.compute = f.compute
  local c, tiles = tiling(p, target, piece, is_small)
  local parts = math.floor(math.min(2 * target.processors / tiles, p.depth / LEAST_PART))
  parts = math.max(parts, 1, is_software and math.ceil(p.depth / LONGEST_PART) or 1)
  local shape = { parts, unpack(p.out.shape) }
  local out = parts > 1 and f:new(f.compute, shape) or view.copy(p.out)
  out.shape, out.stride = shape, view.broadcast(out, shape)
  c.ADDED = p.bias and "(part == 0 ? bias(column + lane) : 0)" or "0"
  if adds and parts == 1 then c.ADDED = c.ADDED .. " + result(at + lane)" end
  shader(f, target, {
    file = "gemm",
    uses = p.ends and "flag",
    reads = { left = p[1][1], right = p[2][1], bias = p.bias, ends = p.ends },
    writes = { result = out },
    sizes = describe(c, p, out, is_small),
    numbers = { scale = p.scale or 1 },
    constants = c,
    blocks = tiles * parts,
    threads = c.DOWN * c.ACROSS * (piece and target.shaders.warp or 1),
    prepare = p.prepare,
    operations = 2 * count * p.depth / (p.ends and shape[2] or 1),
  })
  if parts == 1 then return end
  local sum = f:operand(view.of(f:reduce("sum", out, 1, 1).buffer, p.out.shape))
  f:set(p.out, adds and sum + p.out or sum)
end

---`v`, or a copy of it, in which one stride steps through all but the last few dimensions of `out`.
---@param f Expansion
---@param v View
---@param out View
---@param kept integer how few
---@return View
---@return integer stride
local function stacked(f, v, out, kept)
  local shape = table.move(v.shape, #v.shape - kept + 1, #v.shape, #out.shape - kept + 1, { unpack(out.shape) })
  local walk = view.walk({ unpack(shape, 1, #shape - kept) }, view.broadcast(v, shape))
  if not walk[2] or view.count(v) == 0 then return v, walk[1] and walk[1].stride or 0 end
  return stacked(f, f:set(f:new(v.dtype, shape), v), out, kept)
end

---@type Template
function gemm.matmul(f, s, target)
  local out, is_tall = s.outputs[1], #s.inputs[2].shape == 2
  if view.count(out) == 0 or gemv.floats(f, s, target) then return end
  local a, a_stride = stacked(f, s.inputs[1], out, is_tall and 1 or 2)
  local b, b_stride = s.inputs[2], 0
  if not is_tall then b, b_stride = stacked(f, b, out, 2) end
  local n, along = out.shape[#out.shape], s.op == "linear" and 1 or 0
  local m = is_tall and view.count(out) / n or a.shape[#a.shape - 1]
  gemm.product(f, target, {
    { a, is_tall and 0 or a_stride, is_tall and a_stride or a.stride[#a.shape - 1], a.stride[#a.shape] },
    { b, b_stride, b.stride[#b.shape - along], b.stride[#b.shape - 1 + along] },
    out = view.of(out.buffer, { view.count(out) / m / n, m, n }, out.offset),
    depth = a.shape[#a.shape],
    scale = s.attrs[1],
    bias = s.inputs[3] or nil,
  })
end

---@type Template
function gemm.grouped_matmul(f, s, target)
  local out, x, y, counts = s.outputs[1], unpack(s.inputs)
  if counts.shape[1] == 0 then return end
  local sizes, ends = f:new("int64", counts.shape), f:new("int64", counts.shape)
  shader(f, target, {
    code = [[if (counts(i) < 0 || counts(i) > rows) raise(flag, BAD_COUNT, counts(i), rows);
  set_sizes(i, clamp(counts(i), 0L, int64_t(rows)));]],
    reads = { counts = counts },
    writes = { sizes = sizes },
    sizes = { rows = x.shape[1] },
    count = counts.shape[1],
  })
  f:as("int64"):primitive("cumsum", "scan", ends, sizes, { 1, 0 })
  local cuts_rows = s.op == "grouped_matmul"
  gemm.product(f, target, {
    { x, 0, x.stride[cuts_rows and 1 or 2], x.stride[cuts_rows and 2 or 1], is_deep = cuts_rows },
    cuts_rows and { y, y.stride[1], y.stride[3], y.stride[2] } or { y, 0, y.stride[2], y.stride[1], is_deep = false },
    out = cuts_rows and view.of(out.buffer, { 1, unpack(out.shape) }, out.offset) or out,
    depth = x.shape[cuts_rows and 2 or 1],
    ends = ends,
    cuts_rows = cuts_rows,
  })
end

return gemm
