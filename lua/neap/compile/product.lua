-- A chain as the tail of a matrix product; see kernels/cuda/product.cuh.
local chain = require "neap.compile.chain"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local new_writer = require "neap.compile.writer"
local view = require "neap.compile.ir.view"
local write_members = require "neap.compile.arithmetic"

local product = {}

-- There are few threads to hide a wait, so each loads a batch of rows ahead, and works on several
-- with no branch between them.
local SKELETON = [=[
__cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) NAME($PARAMETERS) {
  constexpr int N = 8;
  using Row = unsigned;
  using P = Product<$TYPE, $ROWS, $WIDTH, $PARTS, $DEPTH, $DOWN>;
  P team;
  team.run($OPERANDS, [&](int turn, int band, int left) {
    const int column = left + P::column();
    const Row top = band * P::HEIGHT, end = min(top + P::HEIGHT, $ROWS);
    const Row my_end = column < $WIDTH ? end : 0;
    struct Loads { $FIELDS };
    constexpr int AHEAD = sizeof(Loads) <= 16 ? 8 : sizeof(Loads) <= 32 ? 4 : 2;
    struct Batch { Loads at[AHEAD]; } next;
    auto fetch = [&](Row first) {
      UNROLL for (int k = 0; k < AHEAD; k++) {
        [[maybe_unused]] Loads &in = next.at[k];
        const Row row = first + k * P::TEAMS;
        if (row < my_end) { $FETCHES }
      }
    };
    fetch(top + P::team());
    $EARLY
    $BEFORE
    team.tile_made().await(turn);
    _Pragma("unroll 1") for (Row first = top + P::team(); first < end; first += AHEAD * P::TEAMS) {
      const Batch now = next;
      fetch(first + AHEAD * P::TEAMS);
      UNROLL for (int k = 0; k < AHEAD; k++) {
        const Row row = first + k * P::TEAMS;
        const bool is_inside = row < my_end;
        if (k == 4 && row >= end) break;
        [[maybe_unused]] const Loads &in = now.at[k];
        $BODY
      }
      $BATCH
    }
    team.give_back();
    $AFTER
  });
}
]=]

local TILE, SHARED_BYTES = 256, 3 * 49152 + 65536 + 1024 + 64 -- of a pair of blocks; of one
product.TILE = TILE
local DEEPEST = 4096 -- past this, the pass that is saved counts for little

---@class Tail
---@field step Step the product
---@field members Member[]
---@field layout Layout
---@field parts integer runs of columns that the chain reads side by side
---@field a View [rows, depth]
---@field b View as it is stored
---@field is_down boolean b is stored as [depth, columns]

---A matrix that the copy engine can read.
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

---@param s Step
---@return View? a
---@return View? b
---@return boolean? is_down
local function operands_of(s)
  local a, b, bias, out = s.inputs[1], s.inputs[2], s.inputs[3], s.outputs[1]
  ---@cast a View
  ---@cast b View
  if
    not dtype.is_half[out.dtype]
    or #b.shape ~= 2
    or s.attrs[1] ~= 1
    or bias and bias.offset % 2 ~= 0
  then
    return
  end
  local depth, across = a.shape[#a.shape], b.stride[2] == 1 and 2 or 1
  local rows = view.walk({ unpack(a.shape, 1, #a.shape - 1) }, a.stride)
  if
    #rows ~= 1
    or a.stride[#a.shape] ~= 1
    or b.stride[across] ~= 1
    or depth < 1
    or depth > DEEPEST
  then
    return
  end
  local is_down = (across == 2) == (s.op == "matmul")
  return matrix(a, rows[1].size, depth, rows[1].stride),
    matrix(b, b.shape[3 - across], b.shape[across], b.stride[3 - across]),
    is_down
end

---The operand of the chain that is one run of the product's columns.
---@param tail { step: Step, parts: integer, layout: Layout }
---@param part integer from 0
---@return Term
local function part_of(tail, part)
  local rows, width = tail.layout.rows, tail.layout.width
  local v = view.copy(tail.step.outputs[1])
  v.shape, v.stride, v.offset = { rows, width }, { width * tail.parts, 1 }, v.offset + part * width
  local operand = { view = v, stride = v.stride }
  chain.arrange({ shape = v.shape, list = { operand } }, 1)
  return operand
end

---Whether the chain reads only whole runs of the product, and writes nothing that it uses.
---@param tail Tail
---@return boolean
local function is_tail(tail)
  local operands, inputs, keys = { part_of(tail, 0) }, {}, {}
  for part = 0, tail.parts - 1 do
    keys[part_of(tail, part).key] = true
  end
  for _, input in ipairs(tail.step.inputs) do
    if input then inputs[input.buffer] = true end
  end
  for _, member in ipairs(tail.members) do
    for _, operand in ipairs(member.list) do
      local buffer = operand.view and operand.view.buffer
      local is_part = keys[operand.key] and not operand.writes
      if buffer == tail.step.outputs[1].buffer and not is_part then return false end
      if member.is_rowwise or operand.writes and inputs[buffer] then return false end
      operands[#operands + 1] = operand
    end
  end
  return chain.is_aligned(operands, tail.layout.width, 8)
end

---A product's operands, if this kernel can take them and they fill the GPU.
---@param s Step
---@return View? a
---@return View b
---@return boolean is_down
function product.operands(s)
  local _, _, capability, _, processors = core.describe(s.device)
  local a, b, is_down = operands_of(s)
  local columns = b and b.shape[is_down and 2 or 1] or 0
  local tiles = a and math.ceil(a.shape[1] / TILE) * math.floor(columns / TILE) or 0
  local fits = capability == 90 and tiles >= processors / 2 and columns < 2 ^ 30
  ---@cast b View
  return fits and a or nil, b, is_down == true
end

---How a product and a chain, which is arranged, can be one kernel.
---@param s Step
---@param members Member[]
---@return Tail?
function product.tail(s, members)
  local a, b, is_down = product.operands(s)
  if not a then return end
  local rows, columns = a.shape[1], b.shape[is_down and 2 or 1]
  for parts = 1, 2 do
    local layout = chain.layout(members, columns / parts)
    local tail = {
      step = s,
      members = members,
      layout = layout,
      parts = parts,
      a = a,
      b = b,
      is_down = is_down,
    }
    if layout and layout.rows == rows and is_tail(tail) then return tail end
  end
end

---@param tail Tail
---@param is_needed fun(v: View): boolean
---@param write_rest? fun(w: Writer, first: Term): string in place of the members; gives their name
---@return Step[]
function product.write(tail, is_needed, write_rest)
  local s, layout, processors = tail.step, tail.layout, select(5, core.describe(tail.step.device))
  local w = new_writer(layout, 2 * math.ceil(layout.rows / TILE), is_needed)
  local operands = {
    w:parameter("const __grid_constant__ TensorMap", "tiled", tail.a),
    w:parameter("const __grid_constant__ TensorMap", "tiled", tail.b),
    s.inputs[3] and w:parameter("const char *", "read", s.inputs[3]) .. ", true"
      or "nullptr, false",
  }
  for part = 0, tail.parts - 1 do
    w:write(part_of(tail, part), ("team.read(row %% P::HEIGHT, %d)"):format(part))
  end
  local name = s.op
    .. "+"
    .. (write_rest and write_rest(w, part_of(tail, 0)) or write_members(w, tail.members))
  local source = w:source(SKELETON, {
    TYPE = tail.a.dtype,
    PARTS = tail.parts,
    DEPTH = tail.a.shape[2],
    DOWN = tail.is_down and 1 or 0,
    OPERANDS = table.concat(operands, ", "),
  })
  local grid =
    { blocks = { processors - processors % 2 }, threads = { 384 }, shared = SHARED_BYTES }
  return w:steps { name = name, device = s.device, header = "product", source = source, grid = grid }
end

return product
