-- A generated kernel as the epilogue of a GEMM of few rows; see kernels/device/thin_gemm.cuh.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local printer = require "neap.compile.codegen.printer"
local row_code = require "neap.compile.codegen.rows"
local stores = require "neap.compile.codegen.stores"
local view = require "neap.compile.ir.view"

local thin = {}

local START = [[
  using Template = ThinGemm<$TYPE, $ROWS, $DEPTH, $WIDTH, $PARTS, $SPAN, $SPLIT, $STAGES, $IS_DOWN, $A_TYPE>;
  constexpr int PACKS = 1, GROUP = $SPAN / N, GROUPS = 128 / GROUP, AHEAD = $AHEAD;
  constexpr Index stride = AHEAD * GROUPS;
  auto row_at = [](Index i) { return i; };
  const Index thread = threadIdx.x % GROUP, group = threadIdx.x / GROUP, left = Template::left();
  const Index first = Template::first_row(Template::rank()), past = Template::first_row(Template::rank() + 1);
  $PACKS_OF_THREAD
  const $A_TYPE &input = $A;
  Template gemm = {input};
  gemm.start($B, $IS_SETTLED);
  $BIAS
]]

-- The finisher of a fold may expect more bands than a cluster has blocks.
local FINISH = [[
  for (Index to = Template::rank(); to < $BANDS; to += $SPLIT) {
  $FINISH_FOLDS
  $RESTART_FOLDS
  }
]]

local FEWEST_ROWS, MOST_ROWS = 17, 128
local LANES, THREADS, PANEL = 4, 128, 64
local MOST_PARTS, MOST_SPLIT = 8, 8 -- the latter is the largest portable cluster
local MOST_PANELS = { [64] = 10, [128] = 8 } -- that a block's registers hold, by its height
local MOST_STAGES = { [64] = 10, [128] = 4 } -- that leave an SM room for the next step's block
local MOST_BLOCKS = { [64] = 1.25, [128] = 1 } -- for each SM
local MOST_PASSES = 8 -- over the epilogue
local FULL_ENOUGH = 0.75 -- of the height, for TMA, which is slow to fill the rest with zeros

---@class ThinGemm: Gemm
---@field height integer the rows of a block's products
---@field target Target

---How blocks share the work.
---@class ThinShape
---@field parts integer runs of columns that the epilogue reads
---@field span integer the columns of each run that a cluster has
---@field clusters integer
---@field split integer the blocks of a cluster
---@field panels integer of depth, for each block
---@field share integer the rows that a block finishes
---@field passes integer that its threads take over those

---@param v View
---@param rows integer
---@param columns integer
---@param stride integer
---@return View
local function matrix(v, rows, columns, stride)
  local flat = view.copy(v)
  flat.shape, flat.stride = { rows, columns }, { stride, 1 }
  return flat
end

---A GEMM, if the template can take its operands.
---@param s Step
---@param target Target
---@return ThinGemm?
function thin.of(s, target)
  local a, b, out = s.inputs[1], s.inputs[2], s.outputs[1]
  if target.capability ~= 90 or not dtype.is_half[out.dtype] or out.dtype ~= a.dtype then return end
  if s.accumulates or s.attrs[1] ~= 1 or #b.shape ~= 2 then return end
  local rows = view.walk({ unpack(a.shape, 1, #a.shape - 1) }, a.stride)
  local across = b.stride[2] == 1 and 2 or 1
  if #rows ~= 1 or a.stride[#a.shape] ~= 1 or b.stride[across] ~= 1 then return end
  local g = { step = s, target = target, is_down = (across == 2) == (s.op == "matmul") }
  g.rows, g.depth, g.columns = rows[1].size, a.shape[#a.shape], out.shape[#out.shape]
  g.height, g.a = g.rows > 64 and 128 or 64, matrix(a, g.rows, g.depth, rows[1].stride)
  g.b = matrix(b, b.shape[3 - across], b.shape[across], b.stride[3 - across])
  return g.rows >= FEWEST_ROWS and g.rows <= MOST_ROWS and g or nil
end

---@param v View a matrix
---@param apart integer? its parts, within a row
---@return integer elements at whose multiples its rows and parts start, up to 8
local function run_of(v, apart)
  return index.gcd(index.gcd(v.offset, v.stride[1]), index.gcd(apart or 0, 8))
end

---@param g ThinGemm
---@param width integer of the epilogue
---@param split integer
---@return ThinShape
local function shape_with(g, width, split)
  local parts = math.floor(g.columns / width)
  local shape = { parts = parts, span = PANEL / row_code.group_of(parts), split = split }
  shape.clusters, shape.panels = math.ceil(width / shape.span), math.ceil(g.depth / PANEL / split)
  shape.share = math.ceil(g.rows / 8 / split) * 8
  shape.passes = math.ceil(shape.share * shape.span / LANES / THREADS)
  return shape
end

---Splitting costs an exchange of sums, which pays if a block has much to fetch or to finish.
---@param g ThinGemm
---@param width integer
---@return ThinShape?
local function shape_of(g, width)
  if width > g.columns or g.columns >= (MOST_PARTS + 1) * width then return end
  local shape, processors = shape_with(g, width, 1), g.target.processors
  local enough = math.min(run_of(g.a), run_of(g.b)) < 8 and 1 or 6 -- panels
  while shape.split < MOST_SPLIT do
    local pays = shape.panels > enough or shape.passes > 2
    local has_room = 2 * shape.clusters * shape.split <= processors
    if not (pays and has_room or shape.panels > MOST_PANELS[g.height]) then break end
    shape = shape_with(g, width, 2 * shape.split)
  end
  local fits = shape.panels <= MOST_PANELS[g.height]
    and shape.passes <= MOST_PASSES
    and shape.clusters * shape.split <= MOST_BLOCKS[g.height] * processors
  return fits and shape or nil
end

---A kernel over the GEMM's rows, if it can be its epilogue: it must read the result as runs of
---columns, side by side.
---@param g ThinGemm
---@param k Kernel
---@return Kernel?
function thin.epilogue(g, k)
  local out, width = g.step.outputs[1], k.rows * k.columns / g.rows
  local shape = width % 1 == 0 and not k:works_by_row() and shape_of(g, width)
  if not shape or g.columns % width > (g.step.padding or 0) then return end
  if k.span and (k.span ~= g.rows or k.rows ~= g.rows or k.bands < math.ceil(g.rows / 8)) then
    return
  end
  k = k:reshaped(width)
  local first, is_part = index.add(index.scale(k.row, g.columns), k.column), {}
  for part = 0, shape.parts - 1 do
    is_part[index.shift(first, part * width).key] = true
  end
  for _, each in ipairs(k:indexed()) do
    if each.buffer == out.buffer and (each.value or each[1] or not is_part[each.index.key]) then
      return
    end
  end
  return k
end

---@param p Printer
---@param v View a matrix
---@param apart integer? its parts, within a row
---@return string type
---@return string value
local function print_matrix(p, v, apart)
  local type = ("Matrix<%d>"):format(run_of(v, apart))
  return type, ("%s{%s, %d}"):format(type, p:argument("read", v), v.stride[1])
end

---@param g ThinGemm
---@param p Printer
---@param shape ThinShape
---@param holes table<string, any>
local function print_operands(g, p, shape, holes)
  local a, bias = g.a, g.step.inputs[3]
  if run_of(a) == 8 and a.stride[1] >= g.depth and g.rows >= FULL_ENOUGH * g.height then
    holes.A_TYPE, holes.A = "TensorMap", p:argument("tiled", a)
  else
    holes.A_TYPE, holes.A = print_matrix(p, a)
  end
  local has_parts_in_rows = g.is_down and shape.parts > 1
  holes.B = select(2, print_matrix(p, g.b, has_parts_in_rows and p.kernel.columns or 0))
  holes.BIAS = bias and ("gemm.take_bias(%s);"):format(p:argument("read", bias)) or ""
  holes.READY = ("gemm.run<%s>();"):format(bias and "true" or "false")
  for _, v in ipairs(p.values) do
    if v.buffer == g.step.outputs[1].buffer then
      p.raw[v] = ("gemm.result(row, %d, thread * N + lane)"):format(
        v.index.constant / p.kernel.columns
      )
    end
  end
end

---@param g ThinGemm
---@param s Step with the operands of both
---@param k Kernel the epilogue
---@param is_settled boolean b has its values before the step can start
---@return Section
function thin.section(g, s, k, is_settled)
  local p, shape = printer.new(s, k, LANES), assert(shape_of(g, k.columns))
  local stages = math.min(shape.panels, MOST_STAGES[g.height])
  local holes = { TYPE = g.a.dtype, ROWS = g.rows, DEPTH = g.depth, WIDTH = k.columns }
  holes.PARTS, holes.SPAN, holes.SPLIT, holes.STAGES = shape.parts, shape.span, shape.split, stages
  holes.IS_DOWN, holes.IS_SETTLED, holes.BANDS = g.is_down, is_settled, k.bands or 0
  print_operands(g, p, shape, holes)
  holes.PACKS_OF_THREAD = row_code.packs(k, LANES, shape.span / LANES, 1, "left / N + thread")
  holes.START_FOLDS, holes.FINISH_FOLDS = stores.folds(p, "to", "left", "WholeBlock")
  holes.RESTART_FOLDS = holes.START_FOLDS:gsub("%w+ fold%d+%[PACKS%]%[N%]; ", "")
  local loop = row_code.loop(p, holes, 128)
  holes.AHEAD = math.min(holes.AHEAD, shape.passes)
  return p:finish(START .. loop .. FINISH, holes, {
    header = "thin_gemm",
    attributes = shape.split > 1 and ("__cluster_dims__(%d, 1, 1) "):format(shape.split) or nil,
    blocks = shape.clusters * shape.split,
    threads = THREADS,
    shared = PANEL * (2 * stages * g.height + 4 * shape.split * shape.share)
      + 8 * (shape.panels + 1),
    least_resident = 2,
  })
end

return thin
