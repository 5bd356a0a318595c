-- A generated kernel as the epilogue of a GEMM; see kernels/device/gemm.cuh.
local dtype = require "neap.base.dtype"
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"
local printer = require "neap.compile.codegen.printer"
local row_code = require "neap.compile.codegen.rows"
local step = require "neap.compile.ir.step"
local stores = require "neap.compile.codegen.stores"
local view = require "neap.compile.ir.view"

local gemm = {}

local START = [[
  using Template = Gemm<$TYPE, $ROWS, $WIDTH, $PARTS, $DEPTH, $DOWN, $IS_HEAVY>;
  constexpr int PACKS = 1, GROUP = Template::GROUP, GROUPS = Template::GROUPS, AHEAD = $AHEAD;
  constexpr Index stride = AHEAD * GROUPS;
  auto row_at = [](Index i) { return i; };
  Template gemm;
  gemm.run($OPERANDS, [&](int tile, int band, int left) {
  const Index thread = threadIdx.x % GROUP, group = Template::group();
  const Index first = min(band * Template::HEIGHT, $ROWS), past = min((band + 1) * Template::HEIGHT, $ROWS);
  $PACKS_OF_THREAD
]]

-- The finisher of a fold may expect more bands than there are tiles down.
local FINISH = [[
  gemm.give_back();
  for (Index to = band; to < $BANDS; to += 2 * Template::DOWN) {
  $FINISH_FOLDS
  $RESTART_FOLDS
  }
  });
]]

local TILE, SHARED_BYTES = 256, 3 * 49152 + 65536 + 1024 + 64 -- of a pair of blocks; of one
local DEEPEST = 4096 -- past this, the pass that is saved counts for little

---A matrix that TMA can read.
---@param v View
---@param rows integer
---@param columns integer
---@param stride integer
---@return View?
local function matrix(v, rows, columns, stride)
  if v.offset % 8 ~= 0 or stride % 8 ~= 0 or stride < columns or rows >= 2 ^ 30 then return end
  return {
    buffer = v.buffer,
    offset = v.offset,
    dtype = v.dtype,
    shape = { rows, columns },
    stride = { stride, 1 },
  }
end

---@class Gemm
---@field step Step
---@field a View [rows, depth]
---@field b View as it is stored
---@field is_down boolean b is stored as [depth, columns]
---@field rows integer
---@field columns integer
---@field depth integer

---A GEMM, if the template can take its operands and they fill the GPU.
---@param s Step
---@param target Target
---@return Gemm?
function gemm.of(s, target)
  local a, b, bias, out = s.inputs[1], s.inputs[2], s.inputs[3], s.outputs[1]
  if
    target.capability ~= 90
    or not dtype.is_half[out.dtype]
    or out.dtype ~= a.dtype
    or s.accumulates
  then
    return
  end
  if #b.shape ~= 2 or s.attrs[1] ~= 1 or bias and bias.offset % 2 ~= 0 then return end
  local depth, across = a.shape[#a.shape], b.stride[2] == 1 and 2 or 1
  local rows = view.walk({ unpack(a.shape, 1, #a.shape - 1) }, a.stride)
  if #rows ~= 1 or a.stride[#a.shape] ~= 1 or b.stride[across] ~= 1 or depth > DEEPEST then
    return
  end
  local g =
    { step = s, is_down = (across == 2) == (s.op == "matmul"), rows = rows[1].size, depth = depth }
  g.a = matrix(a, g.rows, depth, rows[1].stride)
  g.b = matrix(b, b.shape[3 - across], b.shape[across], b.stride[3 - across])
  g.columns = out.shape[#out.shape]
  local tiles = math.ceil(g.rows / TILE) * math.floor(g.columns / TILE)
  return g.a and g.b and tiles >= 0.45 * target.processors and g.columns < 2 ^ 30 and g or nil
end

-- About how many instructions an op takes, where that is more than one.
local INSTRUCTIONS =
  { random = 16, div = 3, exp = 3, sigmoid = 5, silu = 6, swiglu = 7, gelu = 16, gelu_tanh = 9 }
INSTRUCTIONS.silu_backward, INSTRUCTIONS.swiglu_backward = 9, 10
INSTRUCTIONS.gelu_backward, INSTRUCTIONS.gelu_tanh_backward = 20, 18

-- Three warps keep up with the tensor cores if an element has so much depth for each instruction.
local HEAVY = 75

---@param k Kernel
---@return number instructions for each element
---@return number bytes
local function work_of(k)
  local instructions, bytes = #k.stores, 0
  for _, v in ipairs(k:live()) do
    local count = INSTRUCTIONS[v.op or v.kind]
      or (v.kind ~= "apply" or kernel.IS_CHEAP[v.op]) and 1
      or v.op == "tanh" and v.constant == 8 and 2
      or 24
    if v.varies == index.ROW + index.COLUMN then
      instructions = instructions + count * (v.type == "float32" and 1 or 4)
      bytes = bytes + (v.kind == "load" and dtype.size[v.dtype] or 0)
    end
  end
  for _, store in ipairs(k.stores) do
    bytes = bytes + (store.fold and 0 or dtype.size[store.dtype])
  end
  return instructions, bytes
end

---Whether the template's few threads for an epilogue would finish sooner than a separate pass, which
---has to wait for the GEMM and read its result. Both are in cycles for each element of a thread.
---@param g Gemm
---@param k Kernel
---@return boolean
local function pays(g, k)
  local parts, instructions, bytes = g.columns / k.columns, work_of(k)
  return instructions / 0.7 < g.depth / 20 * parts + bytes * 6
end

---A kernel over the GEMM's rows, if it can be its epilogue: it must read the result as one or two runs
---of columns, side by side.
---@param g Gemm
---@param k Kernel
---@return Kernel?
function gemm.epilogue(g, k)
  local out, columns = g.step.outputs[1], k.rows * k.columns / g.rows
  if k:works_by_row() or columns % 8 ~= 0 or g.columns ~= columns and g.columns ~= 2 * columns then
    return
  end
  if
    k.span and (k.span ~= g.rows or k.rows ~= g.rows or k.bands < 2 * math.ceil(g.rows / TILE))
  then
    return
  end
  k = k:reshaped(columns)
  local first = index.add(index.scale(k.row, g.columns), index.shift(k.column, out.offset))
  local is_part = { [first.key] = true, [index.shift(first, columns).key] = columns < g.columns }
  for _, each in ipairs(k:indexed()) do
    if each.buffer == out.buffer and (each.value or each[1] or not is_part[each.index.key]) then
      return
    end
    if each.buffer and printer.spacing(k, each, 8) == "apart" then return end
  end
  return pays(g, k) and k or nil
end

local PREFETCH = [[
for (Index row = first + group * 8 + thread %% 8, line = packs[0] / 8 * 8; row < past; row += 8 * GROUPS) {
    const Index packs[] = {line}, p = 0;
    prefetch(%s + (int64_t)(%s) * %d);
  }
  ]]

---Asks the cache for what an epilogue will load for a tile, as it has too few threads to hide the wait.
---@param p Printer
---@param inside Buffer
---@return string
local function prefetches(p, inside)
  local text = ""
  for _, v in ipairs(row_code.streams_of(p.kernel)) do
    if v.kind == "load" and v.buffer ~= inside and not v[1] then
      text = text .. PREFETCH:format(p:pointer(v.buffer), p:place(v, "0"), dtype.size[v.dtype])
    end
  end
  return text
end

---@param p Printer
---@param g Gemm
---@return table<string, any> holes that every instance has
local function holes_of(p, g)
  local bias = g.step.inputs[3]
  local operands = ("%s, %s, %s"):format(
    p:argument("tiled", g.a),
    p:argument("tiled", g.b),
    bias and p:argument("read", bias) .. ", true" or "nullptr, false"
  )
  return { TYPE = g.a.dtype, ROWS = g.rows, DEPTH = g.depth, OPERANDS = operands }
end

---@param header string
---@param is_heavy boolean
---@param target Target
---@return table
local function grid(header, is_heavy, target)
  return {
    header = header,
    attributes = "__cluster_dims__(2, 1, 1) ",
    blocks = target.processors - target.processors % 2,
    threads = is_heavy and 512 or 384,
    shared = SHARED_BYTES,
  }
end

---@param g Gemm
---@param s Step with the operands of both
---@param k Kernel the epilogue
---@param target Target
---@return Section
function gemm.section(g, s, k, target)
  local p, out = printer.new(s, k, 8), g.step.outputs[1]
  local parts = g.columns / k.columns
  local holes = holes_of(p, g)
  holes.WIDTH, holes.PARTS = k.columns, parts
  local is_heavy = HEAVY * work_of(k) > g.depth * parts
  holes.IS_HEAVY = tostring(is_heavy)
  holes.DOWN, holes.BANDS = g.is_down and 1 or 0, k.bands or 0
  for _, v in ipairs(p.values) do
    if v.buffer == out.buffer then
      p.raw[v] = ("gemm.read(row %% Template::HEIGHT, %d)[lane]"):format(
        (v.index.constant - out.offset) / k.columns
      )
    end
  end
  holes.READY = prefetches(p, out.buffer) .. "gemm.tile_made().await(tile);"
  holes.PACKS_OF_THREAD = row_code.packs(k, 8, TILE / 8 / parts, 1, "left / N + thread")
  holes.START_FOLDS, holes.FINISH_FOLDS =
    stores.folds(p, "to", "left", "typename Template::AllConsumers")
  holes.RESTART_FOLDS = holes.START_FOLDS:gsub("%w+ fold%d+%[PACKS%]%[N%]; ", "")
  local skeleton = START .. row_code.loop(p, holes, is_heavy and 64 or 128) .. FINISH
  return p:finish(skeleton, holes, grid("gemm", is_heavy, target))
end

local ODDS = [[
  using Template = Gemm<$TYPE, $ROWS, $WIDTH, 1, $DEPTH, 0, false>;
  Odds<Template>{$TENSORS}.make($OPERANDS, $IS_REPAIR);
]]

---The launch of an `odds` step; see passes/odds.lua.
---@param odds Step
---@param target Target
---@return Step
function gemm.odds(odds, target)
  local product = setmetatable({ accumulates = false }, { __index = odds })
  local s, g = generated.standing_for { odds }, assert(gemm.of(product, target))
  local p, tensors = printer.new(s, kernel.new(1, 1), 8), {}
  local holes = holes_of(p, g)
  for i, v in ipairs { odds.outputs[1], odds.outputs[2], unpack(odds.inputs, 4) } do
    local operand = view.copy(v)
    operand.is_written = i <= 2 or v.is_written
    tensors[i] = p:argument(operand.is_written and "written" or "read", operand)
  end
  for _, argument in ipairs(p.arguments) do
    s.inputs[#s.inputs + 1] = argument.value
  end
  holes.WIDTH, holes.TENSORS = g.columns, table.concat(tensors, ", ")
  holes.IS_REPAIR = p:argument("int32", odds.accumulates and 1 or 0)
  s.section, s.parts = p:finish(ODDS, holes, grid("odds", false, target)), { odds }
  if not odds.accumulates then
    s.operations = 2 * g.rows * g.depth * g.columns
    s.bytes = 2 * (g.rows * g.columns + g.depth * (g.rows + g.columns))
  end
  s.name = odds.accumulates and "cross_entropy's repairs"
    or step.gemm_name(odds, "linear+cross_entropy")
  return s
end

gemm.TILE, gemm.matrix, gemm.grid = TILE, matrix, grid

return gemm
