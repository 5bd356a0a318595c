-- A chain as a kernel of its own.
local core = require "neap.core"
local new_writer = require "neap.compile.writer"
local write_members = require "neap.compile.arithmetic"

local SKELETON = [[
__launch_bounds__($THREADS, $RESIDENT) NAME($PARAMETERS) {
  constexpr int N = $PACK;
  using Row = $ROW;
  Team<$TEAM, $TEAMS> team;
  const Row band = blockIdx.x / $TILES;
  const $COLUMN left = ($COLUMN)(blockIdx.x % $TILES) * $TEAM * N, column = left + threadIdx.x * N;
  const Row stride = (Row)(gridDim.x / $TILES) * $TEAMS;
  struct Loads { $FIELDS };
  auto fetch = [&](Row row) {
    Loads in;
    if (row < $ROWS && column < $WIDTH) { $FETCHES }
    return in;
  };
  Row first = band * $TEAMS;
  Loads next = fetch(first + threadIdx.y);
  $BEFORE
  do {
    const Row row = first + threadIdx.y;
    const bool is_inside = row < $ROWS && column < $WIDTH;
    const Loads in = next;
    if ($LOOPS) next = fetch(row + stride);
    $BODY
  } while ($LOOPS && (first += stride) < $ROWS);
  $AFTER
}
]]

local RESIDENT_THREADS = 768 -- on a processor, which leaves each 80 registers

---@param members Member[]
---@param layout Layout
---@param is_needed fun(v: View): boolean
---@return Step[]
---@return string source with NAME for the kernel's name
return function(members, layout, is_needed)
  local processors = select(5, core.describe(members[1].step.device))
  local threads, bands = layout.team * layout.teams, math.ceil(layout.rows / layout.teams)
  local resident = layout.loops and math.max(math.floor(RESIDENT_THREADS / threads), 1) or 1
  if layout.loops then
    bands = math.min(bands, math.max(math.floor(processors * resident / layout.tiles), 1))
  end
  local w = new_writer(layout, bands, is_needed)
  local name = write_members(w, members)
  local source = w:source(SKELETON, {
    THREADS = threads,
    RESIDENT = resident,
    ROW = layout.rows < 2 ^ 31 and "unsigned" or "uint64_t",
    COLUMN = layout.width < 2 ^ 30 and "int" or "int64_t",
  })
  local grid = { blocks = { bands * layout.tiles }, threads = { layout.team, layout.teams } }
  return w:steps(name, members[1].step.device, grid), source
end
