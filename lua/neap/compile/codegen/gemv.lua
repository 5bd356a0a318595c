-- Generated kernels as the prologue and the epilogue of a GEMV; see kernels/device/gemv.cuh.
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
  Gemv<TYPE_$TYPE, $TYPES, $ROWS, $HEIGHT, $WARPS, $STEPS, $HALVES> gemv(part, {$ROWS, $DEPTH, $STAGES, $STAGE_BYTES, $SPARE}, shared);
  if (!gemv.start($IS_FIXED)) {
  $PREFETCH
  return;
  }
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
  gemv.run({$VECTORS, $APART}, {$TARGET, $BIAS, TYPE_$RESULT, $LENGTH, $SCALE, $ACCUMULATES}$EPILOGUE);
]]

-- A thread has one element of the result, or one of each half.
local EPILOGUE = [[, [&](Index row, Index column, const float *results) {
  constexpr int N = 1, PACKS = 1, valid[] = {1};
  constexpr bool is_live = true;
  const Index packs[] = {column};
  %s
  }]]

local PACK, MOST_ROWS, LONGEST = 8, 16, 2 ^ 28
local MOST_PREFETCHED = 13 * 2 ^ 20 -- bytes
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
---@field twin View? the second half, if an epilogue pairs it with these rows

---@class Gemv
---@field step Step
---@field parts GemvPart[]
---@field bias View|false|nil
---@field scale number
---@field rows integer
---@field depth integer
---@field length integer of each result
---@field halves integer
---@field target Target
---@field has_prologue boolean which it may have, until that is known
---@field next Gemv? in the graph

---@param v View
---@param name string
---@param rows_at integer the dimension
---@param interleaved integer
---@return GemvPart? if its blocks are aligned as the decoders need
local function part_of(v, name, rows_at, interleaved)
  local type, size = TYPES[name], dtype.size[v.dtype]
  local alignment, stride =
    type.values == 1 and 16 or index.gcd(type.bytes, 16), v.stride[rows_at] * size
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
  g.step, g.rows, g.depth, g.length, g.halves, g.target = s, rows, depth, length, 1, target
  -- cuBLASLt can split a few long rows, and is better at many short ones.
  local is_lopsided = depth > 8192 and length < 4 * target.processors
    or depth < 256 and length > 2 ^ 14
  local is_for_library = s.kernel == "matmul" and is_lopsided
  g.has_prologue = true
  return not is_for_library and shaping.choose(g, target) and g or nil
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
  if not shaping.pitch(g, g.target) then return end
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

---The same GEMV with the halves of its matrix side by side, if they are alike and aligned alike.
---@param g Gemv
---@return Gemv?
local function in_halves(g)
  local first, second = g.parts[1], g.parts[2]
  local rows, twin = g.length / 2, view.copy((second or first).view)
  local size = dtype.size[twin.dtype]
  twin.offset = twin.offset + (second and 0 or rows * first.stride / size)
  if second and (g.parts[3] or second.type ~= first.type or second.rows ~= rows) then return end
  local is_interleaved = first.interleaved + (second or first).interleaved > 0
  if is_interleaved or (twin.offset - first.view.offset) * size % 16 > 0 then return end
  twin.shape, twin.stride = { rows, g.depth * first.value_bytes / size }, { first.stride / size, 1 }
  local part = setmetatable({ rows = rows, twin = twin }, { __index = first })
  local paired = setmetatable({ parts = { part }, halves = 2 }, { __index = g })
  return shaping.choose(paired, g.target) and paired
end

---A kernel over the GEMV's rows, if it can be its epilogue: it must read the result as one or two runs
---of columns, side by side. Blocks end at different times, so it must share nothing that is written
---with the rest of the launch.
---@param g Gemv
---@param k Kernel
---@param s Step the GEMV with its prologue
---@return Kernel?
---@return Gemv? as it must then be
function gemv.epilogue(g, k, s)
  local out, columns = g.step.outputs[1], k.rows * k.columns / g.rows
  if not k:only_maps() or g.step.accumulates or columns % PACK > 0 then return end
  local joined = columns == g.length and g or 2 * columns == g.length and in_halves(g)
  if not joined then return end
  k = k:reshaped(columns)
  local first, is_written =
    index.add(index.scale(k.row, g.length), index.shift(k.column, out.offset)), {}
  local is_half = { [first.key] = true, [index.shift(first, columns).key] = columns < g.length }
  for _, v in ipairs(s.inputs) do
    is_written[v.buffer] = is_written[v.buffer] or v.is_written == true
  end
  for _, each in ipairs(k:indexed()) do
    if each.buffer == out.buffer then
      if each.value or each[1] or not is_half[each.index.key] then return end
    elseif is_written[each.buffer] or each.value and is_written[each.buffer] ~= nil then
      return
    end
  end
  return k, joined
end

---The statements that give a block its part of the matrix.
---@param g Gemv
---@param shape GemvShape
---@param p Printer
---@param holes table<string, any>
---@return integer blocks
local function print_parts(g, shape, p, holes)
  local types, place, first = {}, 0, 0
  for i, part in ipairs(g.parts) do
    local data = p:argument("read", part.view)
    local fields = {
      data,
      ("%d"):format(part.stride),
      "TYPE_" .. part.type,
      part.rows,
      place,
      part.interleaved,
      first,
      shape.blocks[i],
    }
    fields[#fields + 1] = part.twin and p:argument("read", part.twin) .. " - " .. data
    p:put(
      "%s = {%s};",
      i == 1 and "Part part" or ("if (block >= %d) part"):format(first),
      table.concat(fields, ", ")
    )
    types[i], place, first = "1 << TYPE_" .. part.type, place + part.rows, first + shape.blocks[i]
  end
  holes.PARTS, holes.TYPES = p:take(), table.concat(types, " | ")
  return first
end

---@param g Gemv
---@param p Printer
---@param holes table<string, any> gets what fills the prologue's
---@param keeps_vector boolean
---@param is_fixed fun(buffer: Buffer): boolean
local function print_prologue(g, p, holes, keeps_vector, is_fixed)
  local k, group, packs = p.kernel, shaping.row_group(g, holes.WARPS)
  holes.GROUP, holes.GROUPS, holes.PACKS = group, holes.WARPS * 32 / group, packs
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
---@param p Printer of the prologue, whose arguments it adds to
---@param after Step
---@return string
local function print_epilogue(g, p, after)
  local own, out = printer.new(after, assert(after.body), 1), g.step.outputs[1]
  own.arguments, own.is_wide = p.arguments, p.is_wide
  for _, v in ipairs(own.values) do
    if v.buffer == out.buffer then
      own.raw[v] = ("cast<%s>(results[%d])"):format(
        out.dtype,
        v.index.constant > out.offset and 1 or 0
      )
    end
  end
  own:print(function() return true end)
  stores.print(own, "true")
  return EPILOGUE:format(own:take())
end

---Decoding is slower than memory, so a quantised GEMV has time to fetch the start of the next one's
---matrix into the cache.
---@param g Gemv
---@param p Printer
---@param is_fixed fun(buffer: Buffer): boolean
---@return string
local function print_prefetch(g, p, is_fixed)
  local later = g.next
  if not later or later.step.device ~= g.step.device then return "" end
  if g.parts[1].value_bytes >= 2 or later.step.kernel == "matmul" then return "" end
  p:put "await_earlier();"
  for _, part in ipairs(later.parts) do
    local bytes = math.floor(part.rows * math.min(part.stride, MOST_PREFETCHED / later.length))
    if is_fixed(part.view.buffer) then
      p:put(
        "prefetch_share(%s, %s);",
        p:argument("read", view.copy(part.view)),
        p:argument("int32", bytes)
      )
    end
  end
  return p:take()
end

---What is joined to a GEMV.
---@class GemvHoles
---@field step Step the GEMV with its prologue
---@field prologue Kernel which stores the vectors first
---@field keeps_vector boolean those must reach memory too
---@field after Step? the epilogue

---@param g Gemv
---@param joined GemvHoles
---@param is_fixed fun(buffer: Buffer): boolean no step writes it
---@return Section
function gemv.section(g, joined, is_fixed)
  local p, shape =
    printer.new(joined.step, joined.prologue, PACK), assert(shaping.choose(g, g.target))
  local x, out = g.step.inputs[1], view.copy(g.step.outputs[1])
  local holes = { TYPE = FLOAT_TYPES[x.dtype], RESULT = FLOAT_TYPES[out.dtype], IS_FIXED = true }
  holes.ROWS, holes.DEPTH, holes.LENGTH, holes.HALVES = g.rows, g.depth, g.length, g.halves
  holes.HEIGHT, holes.WARPS, holes.STEPS, holes.STAGES =
    shape.height, shape.warps, shape.steps, shape.stages
  holes.STAGE_BYTES, holes.SPARE = shape.stage_bytes, g.rows * (shape.apart or 0)
  p.is_wide = p.is_wide
    or joined.after ~= nil and printer.new(joined.after, assert(joined.after.body), 1).is_wide
  local blocks = print_parts(g, shape, p, holes)
  for _, part in ipairs(g.parts) do
    holes.IS_FIXED = holes.IS_FIXED
      and is_fixed(part.view.buffer)
      and is_fixed((part.twin or part.view).buffer)
  end
  holes.PREFETCH = shape.streams and print_prefetch(g, p, is_fixed) or ""
  out.is_written = true
  holes.TARGET = joined.after and "nullptr" or p:argument("written", out)
  holes.SCALE, holes.BIAS =
    p:argument("float32", g.scale), g.bias and p:argument("read", g.bias) or "nullptr"
  holes.ACCUMULATES, holes.APART =
    g.step.accumulates == true, shape.apart or g.depth * dtype.size[x.dtype]
  holes.VECTORS = shape.apart and "gemv.spare()" or p:argument("read", x)
  if shape.apart then print_prologue(g, p, holes, joined.keeps_vector, is_fixed) end
  holes.EPILOGUE = joined.after and print_epilogue(g, p, joined.after) or ""
  return p:finish(START .. (shape.apart and PROLOGUE or "  await_earlier();\n") .. FINISH, holes, {
    header = "gemv",
    blocks = blocks,
    threads = (shape.warps + 1) * 32,
    shared = shape.shared,
    least_resident = shape.least_resident,
  })
end

return gemv
