-- Shares out a kernel's elements among a GPU's threads: pointwise, by rows, or by bands of rows whose
-- columns are folded.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local long_row = require "neap.compile.codegen.long_row"
local printer = require "neap.compile.codegen.printer"
local rows = require "neap.compile.codegen.rows"
local stores = require "neap.compile.codegen.stores"

local BLOCK = 256
local REGISTERS, MOST_RESIDENT = 65536, 4 -- of an SM; blocks
local MOST_HELD, SPARE = 64, 32 -- a thread's registers, for a row and for all else
local SMALL = 2 ^ 21 -- elements, which leave a GPU with threads to spare
local SPREAD_ROWS = 8

---@return true
local function always() return true end

---The longest packs, of up to 16 bytes, that suit every stream that runs along a row.
---@param k Kernel
---@return integer
local function lanes_for(k)
  local streams, narrowest = rows.streams_of(k), 4
  for _, each in ipairs(streams) do
    narrowest = math.min(narrowest, dtype.size[each.dtype])
  end
  local lanes = math.min(
    narrowest < 4 and 8 or 4,
    2 ^ math.floor(math.log(math.max(128 / (#streams + 1), 1), 2))
  )
  while lanes > 1 do
    local fits = k.columns % lanes == 0 or k.columns > 8 * lanes
    for _, each in ipairs(fits and streams or {}) do
      local is_run = index.stride(each.index, "column") == 1
      fits = fits and not (is_run and printer.spacing(k, each, lanes) ~= "packed")
    end
    if fits then break end
    lanes = lanes / 2
  end
  return lanes
end

local POINTWISE = [[
  constexpr int PACKS = $PACKS;
  constexpr bool is_live = true;
  const Index item = Index(block) * (256 * PACKS) + threadIdx.x, across = $ACROSS;
  $PLACE
  Index packs[PACKS];
  int valid[PACKS];
  EACH_PACK {
    packs[p] = p == 0 ? pack : min(pack + 256 * p, across - 1);
    valid[p] = p > 0 && pack + 256 * p >= across ? 0 : $VALID;
  }
  $BODY
]]

local SEVERAL_ROWS = [[
UNROLL for (int down = 0; down < %d; down++) {
    const Index row = line * %d + down;
    if (row >= %s) return;
    %s
  }]]

---A thread has one pack. Where an operand is transposed, a warp has two packs of each of 16 rows, so
---that every sector of memory that it touches is used whole. A kernel that does little but write
---would be held back by starting blocks, so there a thread has its pack of several rows.
---@param s Step
---@param target Target
---@return Section
local function pointwise(s, target)
  local k = s.body:evened()
  local lanes, is_transposed = lanes_for(k), false
  for _, each in ipairs(rows.streams_of(k)) do
    is_transposed = is_transposed
      or k.rows >= 16 and index.stride_in_run(each.index, "row") == 1 and k.columns > 1
  end
  if lanes < 4 and k.rows > 1 and not is_transposed then
    k = k:reshaped(k.rows * k.columns)
    lanes = lanes_for(k)
  end
  local p, across = printer.new(s, k, lanes, target), math.ceil(k.columns / lanes)
  local packs = k.rows == 1
      and #rows.streams_of(k) <= 4
      and k.columns >= SMALL
      and math.max(4 / lanes, 1)
    or 1
  local holes = { PACKS = packs, ACROSS = p:size(across), VALID = "N" }
  p.takes_sizes = true
  if k.columns % lanes > 0 then
    holes.VALID = ("int(min(Index(N), %s - packs[p] * N))"):format(p:size(k.columns))
  end
  local height = is_transposed and 16 or 1
  local turns = not is_transposed and k.rows >= SPREAD_ROWS and k:spreads() and SPREAD_ROWS or 1
  if k.rows == 1 then
    holes.PLACE = "const Index pack = item;\n  if (pack >= across) return;"
  elseif turns > 1 then
    holes.PLACE = ("const Index line = %s, pack = item - line * across;"):format(
      p:divided("item", across)
    )
  else
    holes.PLACE = ([[const Index line = %s, row = line * %d + item %% %d, pack = item / %d - line * across;
  if (row >= %s) return;]]):format(
      p:divided("item / " .. height, across),
      height,
      height,
      height,
      p:size(k.rows)
    )
  end
  p:print(always)
  stores.print(p, "true")
  holes.BODY = p:take()
  if turns > 1 then holes.BODY = SEVERAL_ROWS:format(turns, turns, p:size(k.rows), holes.BODY) end
  local items = math.ceil(k.rows / height / turns) * height * across
  return p:finish(POINTWISE, holes, { blocks = math.ceil(items / BLOCK / packs), threads = BLOCK })
end

---A thread has one element, and the code serves every shape and layout. That is slow, but a small
---kernel takes less time to run than another would to compile.
---@param s Step
---@param target Target
---@return Section
local function general(s, target)
  local p = printer.new(s, s.body:reshaped(1), 1, target)
  local holes = { PACKS = 1, ACROSS = 1, VALID = 1 }
  holes.PLACE = ("const Index row = item, pack = 0;\n  if (row >= %s) return;"):format(
    p:size(p.kernel.rows)
  )
  p.is_general = true
  p:print(always)
  stores.print(p, "true")
  holes.BODY = p:take()
  return p:finish(POINTWISE, holes, { blocks = math.ceil(p.kernel.rows / BLOCK), threads = BLOCK })
end

---@param p Printer
local function load_all(p)
  for _, v in ipairs(p.values) do
    if v.kind == "load" and not v[1] and not p.raw[v] then p:load(v) end
  end
end

---The registers that each pack takes in a kernel that would be pointwise, but for rounding its rows to
---float8. It does little between its loads and its barrier, so an SM needs several blocks to keep memory busy.
---@param p Printer
---@return number?
local function held_for_rounding(p)
  local rounds, loaded, stored = false, 0, 0
  for _, each in ipairs(rows.streams_of(p.kernel)) do
    rounds = rounds or each.value ~= nil and each.dtype:find "^float8" ~= nil
    loaded = loaded + (each.value and 0 or dtype.size[each.dtype] / 4)
    stored = stored + (each.value and 1 or 0)
  end
  if not rounds or rows.reductions_at(p, 2)[1] or p.kernel:has "random" then return end
  return math.max(loaded, stored) * p.lanes
end

---Where eager calls are printed too, a loop over a growing row would make a kernel for each length.
---@param k Kernel
---@param target Target
---@return boolean
local function serves_many_widths(k, target)
  return not target.has_own_kernels and k.rows * k.columns < SMALL
end

---A row group holds its row in registers. It is as small as they allow, so that it seldom waits.
---@param s Step
---@param target Target
---@param is_crowded boolean?
---@return Section
local function row(s, target, is_crowded)
  local k = assert(s.body)
  local p, largest = printer.new(s, k, lanes_for(k), target), target.most_threads
  local across, is_small = math.ceil(k.columns / p.lanes), k.rows * k.columns < SMALL
  for _, each in ipairs(is_crowded and rows.streams_of(k) or {}) do
    is_small = is_small and index.stride_in_run(each.index, "row") ~= 1 -- such rows share sectors
  end
  local room = target.dialect == "glsl" and 96 or 80 -- there, each reduction has a barrier
  local most =
    math.max(math.min(math.floor(room / (#rows.streams_of(k) + 1) / p.lanes), 32 / p.lanes, 8), 1)
  local held = held_for_rounding(p)
  if held then
    most = math.max(most, math.min(math.ceil(across / (largest / 2)), math.floor(MOST_HELD / held)))
  end
  if across > most * largest / 2 and across > largest then return long_row(p, target) end
  local group, packs, best = 0, 0, 0
  for count = most, 1, -1 do
    local threads = rows.group_of(math.ceil(across / count), is_small, target.warp)
    local filled = across / threads / count
    local is_coalesced = threads * p.lanes >= 64 or count == 1
    local is_better = is_small and (threads <= BLOCK or best == 0)
      or not is_small and filled > best + 0.1
    if threads <= largest and is_coalesced and is_better then
      group, packs, best = threads, count, filled
    end
  end
  p.takes_sizes = serves_many_widths(k, target)
  p:put("%s", rows.packs(k, p.lanes, group, packs, "thread", p))
  load_all(p)
  rows.print(p, "is_live")
  local section = rows.finish(p, group, packs, {})
  local resident = held and math.floor(REGISTERS / section.threads / (held * packs + SPARE))
  section.least_resident = resident and math.max(math.min(resident, MOST_RESIDENT), 1)
  return section
end

-- The bands take turns at batches of rows, so that together they sweep memory once, from its end.
local BAND = [[
  constexpr int PACKS = $PACKS, GROUP = $GROUP, GROUPS = $GROUPS, AHEAD = $AHEAD;
  const Index thread = threadIdx.x % GROUP, group = threadIdx.x / GROUP;
  const Index band = block / $TILES, left = block % $TILES * (GROUP * PACKS), part = band % $BANDS;
  const Index first = part * (AHEAD * GROUPS), stride = $BANDS * (AHEAD * GROUPS), past = $SPAN;
$ROW_AT
  $PACKS_OF_THREAD
]]

---A block has one band, and all of its columns if the kernel also reduces rows.
---@param s Step
---@param target Target
---@return Section
local function column(s, target)
  local k, warp = assert(s.body), target.warp
  local by_row = k:works_by_row()
  -- With reductions too, a thread needs many registers: it gets short packs, or few neighbours.
  local is_narrow = by_row and k.columns <= 1024
  -- Over many short rows, short packs would leave it little but indices to compute.
  local is_short = by_row and k.columns <= 128 and k.rows * k.columns >= SMALL
  local p = printer.new(s, k, math.min(lanes_for(k), is_narrow and not is_short and 4 or 8), target)
  local across = math.ceil(k.columns / p.lanes)
  local packs = by_row and math.ceil(across / target.most_threads) or 1
  local tiles = by_row and 1 or math.ceil(across / 128)
  local group = rows.group_of(math.ceil(across / packs / tiles), false, warp)
  local threads = math.min(
    target.most_threads,
    is_short and BLOCK or is_narrow and 384 or by_row and 192 or BLOCK,
    rows.group_of(group * math.ceil(k.span / k.bands), true)
  )
  local groups = math.max(math.floor(math.max(threads - threads % warp, warp) / group), 1)
  local holes = { PACKS = packs, GROUP = group, GROUPS = groups, TILES = tiles, READY = "" }
  holes.SPAN, holes.BANDS = p:size(k.span), p:size(k.bands)
  holes.ROW_AT = p.dialect.row_at:format(("(band / %s + 1) * past - 1 - (i)"):format(holes.BANDS))
  p.takes_sizes = serves_many_widths(k, target)
  holes.PACKS_OF_THREAD = rows.packs(k, p.lanes, group, packs, "left + thread", p)
  holes.START_FOLDS, holes.FINISH_FOLDS =
    stores.folds(p, "band", "(left + p * GROUP) * N", "WholeBlock")
  local skeleton = BAND .. rows.loop(p, holes, by_row and 32 or 64) .. "  $FINISH_FOLDS\n"
  return p:finish(skeleton, holes, {
    blocks = k.rows / k.span * k.bands * tiles,
    threads = group * groups,
    least_resident = is_narrow and group * groups <= 384 and 2 or 1,
  })
end

---@param s Step
---@param target Target
---@param is_crowded boolean? others in its launch keep the GPU busy
---@return Section
return function(s, target, is_crowded)
  if s.body.span then return column(s, target) end
  if s.body:works_by_row() then return row(s, target, is_crowded) end
  local is_small = s.body.rows * s.body.columns < target.least_special
  return (is_small and general or pointwise)(s, target)
end
