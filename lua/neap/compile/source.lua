-- Chains as a kernel of their own. If there are several, each has a row of the grid.
local core = require "neap.core"
local new_writer = require "neap.compile.writer"
local write_members = require "neap.compile.arithmetic"

local SKELETON = [[
__launch_bounds__($THREADS, $RESIDENT) NAME($PARAMETERS) {
  admit_next();
  $CHAINS
}
]]

local CHAIN = [[
if ($MINE) {
  constexpr int N = $PACK;
  using Row = $ROW;
  Team<$TEAM, $TEAMS> team;
  const Row band = blockIdx.x / $TILES;
  const $COLUMN left = ($COLUMN)(blockIdx.x % $TILES) * $TEAM * N, column = left + threadIdx.x * N;
  const Row stride = (Row)$BANDS * $TEAMS;
  struct Loads { $FIELDS };
  auto fetch = [&](Row row) {
    Loads in;
    if (row < $ROWS && column < $WIDTH) { $FETCHES }
    return in;
  };
  Row first = band * $TEAMS;
  $EARLY
  await_earlier();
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

---@class Chain
---@field members Member[]
---@field layout Layout

---@param chains Chain[] whose teams are of one size
---@param is_needed fun(v: View): boolean
---@return Step[]
return function(chains, is_needed)
  local device, first = chains[1].members[1].step.device, chains[1].layout
  local processors, threads = select(5, core.describe(device)), first.team * first.teams
  local resident = first.loops and math.max(math.floor(RESIDENT_THREADS / threads), 1) or 1
  local w, names, texts, most = new_writer(first, 0, is_needed), {}, {}, 0
  for i, each in ipairs(chains) do
    local layout, bands = each.layout, math.ceil(each.layout.rows / first.teams)
    if layout.loops then
      bands = math.min(bands, math.max(math.floor(processors * resident / layout.tiles), 1))
    end
    local blocks = bands * layout.tiles
    w:start_chain(layout, bands)
    names[i], most = write_members(w, each.members), math.max(most, blocks)
    texts[i] = w:source(CHAIN, {
      MINE = #chains == 1 or ("blockIdx.y == %d && blockIdx.x < %d"):format(i - 1, blocks),
      TEAMS = first.teams,
      BANDS = bands,
      ROW = layout.rows < 2 ^ 31 and "unsigned" or "uint64_t",
      COLUMN = layout.width < 2 ^ 30 and "int" or "int64_t",
    })
  end
  local source =
    w:source(SKELETON, { THREADS = threads, RESIDENT = resident, CHAINS = table.concat(texts) })
  local grid = { blocks = { most, #chains }, threads = { first.team, first.teams } }
  local name = table.concat(names, ", ")
  return w:steps { name = name, device = device, header = "fused", source = source, grid = grid }
end
