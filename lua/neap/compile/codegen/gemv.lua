-- A generated kernel as the prologue of a GEMV; see kernels/device/gemv.cuh.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local printer = require "neap.compile.codegen.printer"
local row_code = require "neap.compile.codegen.rows"
local view = require "neap.compile.ir.view"

local gemv = {}

local SKELETON = [[
  constexpr int PACKS = 1, GROUP = $GROUP, GROUPS = 1;
  const Index thread = threadIdx.x;
  const bool is_live = block == 0;
  $PACKS_OF_THREAD
  Band<$TYPE, GROUP, $HEIGHT, $LENGTH, $DEPTH, $STRIDE> band;
  int64_t top = block * $HEIGHT;
  admit_next();
  if ($IS_FIXED) band.fetch($MATRIX, top);
  $EARLY
  await_earlier();
  if (!$IS_FIXED) band.fetch($MATRIX, top);
  float vectors[$ROWS][N];
  UNROLL for (Index row = 0; row < $ROWS; row++) {
  const int turn = row % 2;
  $BODY
  EACH vectors[row][lane] = valid[p] ? $VECTOR : 0;
  }
  do {
    Stored<$RESULT, 1> old[$ROWS] = {};
    float sums[$ROWS][$HEIGHT];
    UNROLL for (int row = 0; row < $ROWS; row++) {
      if ($ACCUMULATES && band.has_result(top)) old[row].load($TARGET, row * $LENGTH + top + thread);
      band.multiply(sums[row], vectors[row]);
    }
    const float bias = band.bias[0];
    if (top + $JUMP < $LENGTH && $LOOPS) band.fetch($MATRIX, top + $JUMP);
    UNROLL for (int row = 0; row < $ROWS; row++) {
      const float total = band.add_up(sums[row]) * $SCALE + bias + old[row][0];
      store_one<$RESULT>($TARGET, row * $LENGTH + top + thread, total, band.has_result(top));
    }
  } while ($LOOPS && (top += $JUMP) < $LENGTH);
]]

local PACK, WARP, DEEPEST, MOST_ROWS = 8, 32, 8192, 4

---@class Gemv
---@field step Step
---@field rows integer
---@field depth integer
---@field length integer of each result
---@field stride integer between the matrix's rows

---A GEMM of so few rows that the template can take it.
---@param s Step
---@param target Target
---@return Gemv?
function gemv.of(s, target)
  local a, b, along = s.inputs[1], s.inputs[2], s.op == "linear" and 2 or 1
  if not target.capability or s.compute ~= "float32" or #b.shape ~= 2 or b.stride[along] ~= 1 then
    return
  end
  local depth, stride = a.shape[#a.shape], b.stride[3 - along]
  local rows, misfit =
    view.count(a) / depth, depth % PACK + stride % PACK + a.offset % PACK + b.offset % PACK
  if
    rows > MOST_ROWS
    or not view.is_contiguous(a)
    or depth > (rows == 1 and DEEPEST or DEEPEST / 2)
    or misfit > 0
  then
    return
  end
  return { step = s, rows = rows, depth = depth, length = b.shape[3 - along], stride = stride }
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
  if k.span or k.rows * k.columns ~= g.rows * g.depth or k:works_by_row() and k.rows ~= g.rows then
    return
  end
  k = k:reshaped(g.depth)
  local s, is_loaded, makes_vector = g.step, {}, false
  is_loaded[s.inputs[2].buffer], is_loaded[(s.inputs[3] or s.inputs[2]).buffer] = true, true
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

---How many of the matrix's rows a block holds at once, and how many blocks there are. A thread gives
---few registers to the matrix, so that the next kernels find room to start and fetch theirs.
---@param g Gemv
---@param group integer
---@param target Target
---@return integer height
---@return integer blocks
local function shape_blocks(g, group, target)
  local registers = group > 512 and 16 or 32
  local height = registers * 4 / (PACK * dtype.size[g.step.inputs[1].dtype])
  while height > 2 and g.length / height < 0.9 * target.processors do
    height = height / 2
  end
  local resident = math.max(math.floor(2 ^ 16 / (group * (registers + 24 + 16 * g.rows))), 1)
  return height, math.min(math.ceil(g.length / height), target.processors * resident)
end

---@param g Gemv
---@param s Step with the operands of both
---@param k Kernel the prologue, which stores the vectors first
---@param keeps_vector boolean those must reach memory too
---@param is_fixed fun(buffer: Buffer): boolean no step writes it
---@param target Target
---@return Section
function gemv.section(g, s, k, keeps_vector, is_fixed, target)
  local matrix, bias, out = g.step.inputs[2], g.step.inputs[3], view.copy(g.step.outputs[1])
  local p, group = printer.new(s, k, PACK), math.ceil(g.depth / PACK / WARP) * WARP
  local height, blocks = shape_blocks(g, group, target)
  local holes =
    { GROUP = group, TYPE = matrix.dtype, RESULT = out.dtype, HEIGHT = height, ROWS = g.rows }
  holes.LENGTH, holes.DEPTH, holes.STRIDE, holes.JUMP = g.length, g.depth, g.stride, blocks * height
  holes.LOOPS, holes.ACCUMULATES = blocks * height < g.length, g.step.accumulates == true
  holes.IS_FIXED = is_fixed(matrix.buffer) and (not bias or is_fixed(bias.buffer))
  holes.MATRIX = p:argument("read", matrix)
    .. ", "
    .. (bias and p:argument("read", bias) or "nullptr")
  out.is_written = true
  holes.TARGET, holes.SCALE = p:argument("written", out), p:argument("float32", g.step.attrs[1])
  holes.PACKS_OF_THREAD = row_code.packs(k, PACK, group, 1, "thread")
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
  holes.BODY, holes.VECTOR = p:take(), ("cast<%s>(%s)"):format(vector.dtype, p:text(vector.value))
  return p:finish(SKELETON, holes, { header = "gemv", blocks = blocks, threads = group })
end

return gemv
