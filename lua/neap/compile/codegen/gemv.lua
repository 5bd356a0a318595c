-- A generated kernel as the prologue of a GEMV; see kernels/device/gemv.cuh.
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local printer = require "neap.compile.codegen.printer"
local row_code = require "neap.compile.codegen.rows"
local shaping = require "neap.compile.codegen.gemv_shape"
local stores = require "neap.compile.codegen.stores"
local view = require "neap.compile.ir.view"

local gemv = {}

local START = [[
  extern __shared__ __align__(128) char shared[];
  admit_next();
  $PARTS
  Gemv<TYPE_$TYPE, $TYPES, $ROWS, $HEIGHT, $WARPS, $STEPS> gemv(part, {$ROWS, $DEPTH, $STAGES, $STAGE_BYTES, $SPARE}, shared);
  if (!gemv.start($IS_FIXED)) { $WARM return; }
]]

-- Every block makes the vectors for itself, in shared memory.
local PROLOGUE = [[
  constexpr int PACKS = $PACKS, GROUP = $GROUP, GROUPS = $GROUPS;
  const Index thread = threadIdx.x % GROUP;
  $PACKS_OF_THREAD
  $EARLY
  await_earlier();
  _Pragma("unroll $UNROLLED") for (int pass = 0; pass * GROUPS < $ROWS; pass++) {
  const Index wanted = pass * GROUPS + threadIdx.x / GROUP, row = min(wanted, (Index)$ROWS - 1), turn = pass % 2;
  const bool is_live = block == 0 && wanted < $ROWS;
  $BODY
  EACH_PACK { $VECTOR
    auto *to = (decltype(pack.words) *)(gemv.spare() + row * $APART) + packs[p];
    if (valid[p] && wanted < $ROWS) *to = pack.words; }
  }
  gemv.sync();
]]

local FINISH = [[
  gemv.run({$VECTORS, $APART}, {$TARGET, $BIAS, TYPE_$RESULT, $LENGTH, $SCALE, $ACCUMULATES});
]]

local PACK, MOST_ROWS, LONGEST = 8, 16, 2 ^ 28
local FLOAT_TYPES = { float32 = "f32", float16 = "f16", bfloat16 = "bf16" }

local TYPES, NAMES = core.weight_types(), {}
for name, type in pairs(TYPES) do
  NAMES[type.id] = name
end

---Rows of a GEMV's matrix that have one type.
---@class GemvPart
---@field view View
---@field type string
---@field rows integer
---@field stride integer in bytes
---@field value_bytes number
---@field interleaved integer

---@class Gemv
---@field step Step
---@field parts GemvPart[]
---@field bias View|false|nil
---@field scale number
---@field rows integer
---@field depth integer
---@field length integer of each result
---@field shape GemvShape

---@param v View
---@param name string
---@param rows_at integer the dimension
---@param interleaved integer
---@return GemvPart? if its blocks are aligned as the decoders need
local function part_of(v, name, rows_at, interleaved)
  local type, size = TYPES[name], dtype.size[v.dtype]
  local alignment, stride = type.values == 1 and 16 or index.gcd(type.bytes, 16), v.stride[rows_at] * size
  if v.offset * size % alignment + stride % alignment > 0 then return end
  local part = { view = v, type = name, rows = v.shape[rows_at], stride = stride }
  part.value_bytes, part.interleaved = type.bytes / type.values, interleaved
  return part
end

---@param s Step
---@return Gemv? with its operands only
local function operands_of(s)
  if s.kernel == "matmul" then
    local b, along = s.inputs[2], s.op == "linear" and 2 or 1
    local fits = #b.shape == 2 and b.stride[along] == 1 and FLOAT_TYPES[b.dtype]
    local part = fits and part_of(b, FLOAT_TYPES[b.dtype], 3 - along, 0)
    return part and { parts = { part }, bias = s.inputs[3], scale = s.attrs[1] } or nil
  end
  local parts = {}
  for i = 1, #s.inputs - 2 do
    parts[i] = part_of(s.inputs[i + 2], NAMES[s.attrs[2 * i - 1]], 1, s.attrs[2 * i])
    if not parts[i] then return end
  end
  return { parts = parts, bias = s.inputs[2], scale = 1 }
end

---A GEMM of so few rows that the template can take it.
---@param s Step
---@param target Target
---@return Gemv?
function gemv.of(s, target)
  local a, out = s.inputs[1], s.outputs[1]
  local depth, length = a.shape[#a.shape], out.shape[#out.shape]
  local rows, misfit = view.count(a) / depth, depth % PACK + a.offset % PACK
  if not target.capability or rows > MOST_ROWS or misfit > 0 or not view.is_contiguous(a) then
    return
  end
  local g = math.max(depth, length) < LONGEST and operands_of(s)
  if not g then return end
  g.step, g.rows, g.depth, g.length = s, rows, depth, length
  g.shape = shaping.choose(g, target)
  return g
end

---Where the GEMV reads its vectors.
---@param g Gemv
---@param k Kernel over its rows and depth
---@return Index
function gemv.place_of_vector(g, k)
  return index.add(index.scale(k.row, g.depth), index.shift(k.column, g.step.inputs[1].offset))
end

---A kernel over the GEMV's rows, if it can be its prologue. Every block runs it, so it must not write
---to anything that is loaded.
---@param g Gemv
---@param k Kernel
---@return Kernel?
function gemv.prologue(g, k)
  if not g.shape.apart then return end
  if k.span or k.rows * k.columns ~= g.rows * g.depth or k:works_by_row() and k.rows ~= g.rows then
    return
  end
  k = k:reshaped(g.depth)
  local s, is_loaded, makes_vector = g.step, {}, false
  for i = 2, #s.inputs do
    is_loaded[s.inputs[i] and s.inputs[i].buffer] = true
  end
  for _, each in ipairs(k:indexed()) do
    if each.buffer == s.outputs[1].buffer or each.value and is_loaded[each.buffer] then return end
    if each.kind == "load" then is_loaded[each.buffer] = true end
    if each.value and each.buffer == s.inputs[1].buffer then
      if each.id or each.index.key ~= gemv.place_of_vector(g, k).key then return end
      makes_vector = true
    end
  end
  return makes_vector and k or nil
end

---The statements that give a block its part of the matrix, and the bits of the parts' types.
---@param g Gemv
---@param p Printer
---@return string
---@return string
local function print_parts(g, p)
  local types, place, first = {}, 0, 0
  for i, part in ipairs(g.parts) do
    local blocks = g.shape.blocks[i]
    p:put(
      "%s = {%s, %d, TYPE_%s, %d, %d, %d, %d, %d};",
      i == 1 and "Part part" or ("if (block >= %d) part"):format(first),
      p:argument("read", part.view),
      part.stride,
      part.type,
      part.rows,
      place,
      part.interleaved,
      first,
      blocks
    )
    types[i], place, first = "1 << TYPE_" .. part.type, place + part.rows, first + blocks
  end
  return p:take(), table.concat(types, " | ")
end

---@param g Gemv
---@param p Printer
---@param holes table<string, any> gets what fills the prologue's
---@param keeps_vector boolean
---@param is_fixed fun(buffer: Buffer): boolean
local function print_prologue(g, p, holes, keeps_vector, is_fixed)
  local k, group, packs = p.kernel, shaping.row_group(g)
  holes.GROUP, holes.GROUPS, holes.PACKS = group, g.shape.warps * 32 / group, packs
  holes.UNROLLED = math.max(math.floor(4 / packs), 1)
  holes.PACKS_OF_THREAD = row_code.packs(k, PACK, group, packs, "thread")
  for _, is_early in ipairs { true, false } do
    for _, v in ipairs(p.values) do
      local can_be_early = v.kind == "load"
        and is_fixed(v.buffer)
        and bit.band(v.varies, index.ROW) == 0
      if v.kind == "load" and not v[1] and can_be_early == is_early then p:load(v) end
    end
    holes.EARLY = holes.EARLY or p:take()
  end
  local vector = k.stores[1]
  if not keeps_vector then table.remove(k.stores, 1) end
  row_code.print(p, "is_live")
  p:print(function() return true end)
  if not keeps_vector then table.insert(k.stores, 1, vector) end
  holes.BODY = p:take():gsub("__syncthreads", "gemv.sync") -- which leaves out the warp that fetches
  holes.VECTOR = stores.pack(p, vector.value, vector.dtype)
end

---@param g Gemv
---@param s Step with the operands of both
---@param k Kernel the prologue, which stores the vectors first
---@param keeps_vector boolean those must reach memory too
---@param is_fixed fun(buffer: Buffer): boolean no step writes it
---@return Section
function gemv.section(g, s, k, keeps_vector, is_fixed)
  local p, shape, x, out = printer.new(s, k, PACK), g.shape, g.step.inputs[1], view.copy(g.step.outputs[1])
  local holes = { TYPE = FLOAT_TYPES[x.dtype], RESULT = FLOAT_TYPES[out.dtype], IS_FIXED = true }
  holes.ROWS, holes.DEPTH, holes.LENGTH = g.rows, g.depth, g.length
  holes.HEIGHT, holes.WARPS, holes.STEPS, holes.STAGES = shape.height, shape.warps, shape.steps, shape.stages
  holes.STAGE_BYTES, holes.SPARE = shape.stage_bytes, g.rows * (shape.apart or 0)
  holes.PARTS, holes.TYPES = print_parts(g, p)
  local blocks = 0
  for i, part in ipairs(g.parts) do
    holes.IS_FIXED, blocks = holes.IS_FIXED and is_fixed(part.view.buffer), blocks + shape.blocks[i]
  end
  local later = g
  for _ = 1, shaping.K.ahead or 0 do later = later and later.next end
  if shaping.K.late then p:put "await_earlier ();" end
  for _, part in ipairs(later and later ~= g and later.parts or {}) do
    local bytes = math.min(part.rows * part.stride, math.floor((shaping.K.warm or 13) * 2 ^ 20 * part.rows / later.length))
    if is_fixed(part.view.buffer) then p:put("warm(%s, %s);", p:argument("read", view.copy(part.view)), p:argument("int32", bytes)) end
  end
  holes.WARM = p:take()
  out.is_written = true
  holes.TARGET, holes.SCALE = p:argument("written", out), p:argument("float32", g.scale)
  holes.BIAS = g.bias and p:argument("read", g.bias) or "nullptr"
  holes.ACCUMULATES, holes.APART = g.step.accumulates == true, shape.apart or g.depth * dtype.size[x.dtype]
  holes.VECTORS = shape.apart and "gemv.spare()" or p:argument("read", x)
  if shape.apart then print_prologue(g, p, holes, keeps_vector, is_fixed) end
  return p:finish(START .. (shape.apart and PROLOGUE or "  await_earlier();\n") .. FINISH, holes, {
    header = "gemv",
    blocks = blocks,
    threads = (shape.warps + 1) * 32,
    shared = shape.shared,
    least_resident = shape.least_resident,
  })
end

return gemv
