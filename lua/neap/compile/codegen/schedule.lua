-- Shares out a kernel's elements among a GPU's threads: pointwise, by rows, or by bands of rows whose
-- columns are folded.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local printer = require "neap.compile.codegen.printer"

local has_lanes = printer.has_lanes

local schedule = {}

local BLOCK, WARP, LARGEST_BLOCK = 256, 32, 1024
local SMALL = 2 ^ 21 -- elements, which leave a GPU with threads to spare

---@return true
local function always() return true end

---The loads and stores that differ from each element to the next.
---@param k Kernel
---@return (Value|Store)[]
local function streams_of(k)
  local streams, all = {}, k.rows > 1 and index.ROW + index.COLUMN or index.COLUMN
  for _, each in ipairs(k:indexed()) do
    local varies = each.varies or each.index.varies
    if each.buffer and each.kind ~= "random" and not each.fold and varies == all then
      streams[#streams + 1] = each
    end
  end
  return streams
end

---The longest packs, of up to 16 bytes, that suit every stream that runs along a row.
---@param k Kernel
---@return integer
local function lanes_for(k)
  local streams, narrowest = streams_of(k), 4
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
  const Index item = (Index)block * (256 * PACKS) + threadIdx.x, across = $ACROSS;
  $PLACE
  Index packs[PACKS];
  int valid[PACKS];
  EACH_PACK {
    packs[p] = p == 0 ? pack : min(pack + 256 * p, across - 1);
    valid[p] = p > 0 && pack + 256 * p >= across ? 0 : $VALID;
  }
  $BODY
]]

---A thread has one pack. Where an operand is transposed, a warp has two packs of each of 16 rows, so
---that every sector of memory that it touches is used whole.
---@param s Step
---@return Section
local function pointwise(s)
  local k = s.body:evened()
  local lanes, is_transposed = lanes_for(k), false
  for _, each in ipairs(streams_of(k)) do
    is_transposed = is_transposed
      or k.rows >= 16 and index.stride_in_run(each.index, "row") == 1 and k.columns > 1
  end
  if lanes < 4 and k.rows > 1 and not is_transposed then
    k = k:reshaped(k.rows * k.columns)
    lanes = lanes_for(k)
  end
  local p, across = printer.new(s, k, lanes), math.ceil(k.columns / lanes)
  local packs = k.rows == 1
      and #streams_of(k) <= 4
      and k.columns >= SMALL
      and math.max(4 / lanes, 1)
    or 1
  local holes = { PACKS = packs, ACROSS = p:size(across), VALID = "N" }
  p.takes_sizes = true
  if k.columns % lanes > 0 then
    holes.VALID = ("min((Index)N, %s - packs[p] * N)"):format(p:size(k.columns))
  end
  local height = is_transposed and 16 or 1
  if k.rows == 1 then
    holes.PLACE = "const Index pack = item;\n  if (pack >= across) return;"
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
  p:stores "true"
  holes.BODY = p:take()
  local items = math.ceil(k.rows / height) * height * across
  return p:finish(POINTWISE, holes, { blocks = math.ceil(items / BLOCK / packs), threads = BLOCK })
end

---@param p Printer
---@param stage integer
---@return Value[]
local function reductions_at(p, stage)
  local reductions = {}
  for _, v in ipairs(p.values) do
    if v.kind == "reduce" and v.stage == stage then reductions[#reductions + 1] = v end
  end
  return reductions
end

---The values with lanes that these need.
---@param p Printer
---@param roots (Value|Store)[]
---@return table<Value, boolean>
local function lanes_under(p, roots)
  local is_needed = {}
  for _, root in ipairs(roots) do
    is_needed[root.value or root[1]], is_needed[root.id or root] = true, true
  end
  for i = #p.values, 1, -1 do
    local v = p.values[i]
    is_needed[v] = is_needed[v] and has_lanes(v)
    for _, operand in ipairs(is_needed[v] and not p.is_stashed[v] and v or {}) do
      is_needed[operand] = true
    end
  end
  return is_needed
end

---Prints a row's work as one pass for each stage of reductions, and a last one for the stores.
---@param p Printer
---@param guard string of the stores
---@param pass fun(is_needed: table<Value, boolean>, finish: function)? prints one, if not just in line
function schedule.print_row(p, guard, pass)
  pass = pass
    or function(is_needed, finish)
      p:print(function(v) return is_needed[v] end)
      finish()
    end
  for stage = 0, math.huge do
    local reductions = reductions_at(p, stage + 1)
    p:print(function(v) return not has_lanes(v) and v.stage == stage end)
    if not reductions[1] then break end
    for _, v in ipairs(reductions) do
      p:start_reduction(v)
    end
    pass(lanes_under(p, reductions), function()
      for _, v in ipairs(reductions) do
        p:add_to_reduction(v)
      end
    end)
    p:finish_reductions(reductions)
  end
  local stores, is_loaded, must_wait = {}, {}, false
  for _, v in ipairs(p.values) do
    is_loaded[v.buffer or v] = true
  end
  for _, store in ipairs(p.kernel.stores) do
    stores[#stores + 1] = not store.is_per_row and store or nil
    must_wait = must_wait or store.is_per_row and is_loaded[store.buffer]
  end
  if must_wait then p:put "__syncthreads();" end -- for the others to have the old value
  p:stores(guard, true)
  if stores[1] then pass(lanes_under(p, stores), function() p:stores(guard) end) end
end

---@param p Printer
local function load_all(p)
  for _, v in ipairs(p.values) do
    if v.kind == "load" and not v[1] and not p.raw[v] then p:load(v) end
  end
end

---@param threads integer
---@param is_even boolean? a power of two
---@return integer threads of a row group that has at least so many
local function group_of(threads, is_even)
  if threads > WARP and not is_even then return math.ceil(threads / WARP) * WARP end
  local group = 1
  while group < threads do
    group = group * 2
  end
  return group
end

---The packs of a thread that has the first pack `first` and every `group`th after it.
---@param k Kernel
---@param lanes integer
---@param group integer
---@param count integer
---@param first string
---@return string
function schedule.packs(k, lanes, group, count, first)
  local across = math.ceil(k.columns / lanes)
  local fits = k.columns % (group * count * lanes) == 0
  return ([[Index packs[PACKS];
  int valid[PACKS];
  EACH_PACK {
    const Index pack = %s + p * GROUP;
    packs[p] = %s, valid[p] = %s;
  }]]):format(
    first,
    fits and "pack" or ("min(pack, (Index)%d)"):format(across - 1),
    fits and "N"
      or ("pack < %d ? N : pack == %d ? %d : 0"):format(
        math.floor(k.columns / lanes),
        across - 1,
        k.columns % lanes
      )
  )
end

local ROW = [[
  constexpr int PACKS = $PACKS, GROUP = $GROUP, GROUPS = $GROUPS, turn = 0;
  const Index thread = threadIdx.x % GROUP, wanted = (Index)block * GROUPS + threadIdx.x / GROUP;
  const bool is_live = wanted < $ROWS;
  const Index row = is_live ? wanted : $ROWS - 1;
  $BODY
]]

---@param p Printer
---@param group integer
---@param packs integer
---@param section table
---@return Section
local function finish_row(p, group, packs, section)
  local groups = math.max(math.floor(BLOCK / group), 1)
  section.blocks, section.threads = math.ceil(p.kernel.rows / groups), group * groups
  local holes =
    { PACKS = packs, GROUP = group, GROUPS = groups, ROWS = p:size(p.kernel.rows), BODY = p:take() }
  return p:finish(ROW, holes, section)
end

local STASH_BYTES = { [80] = 160 * 1024, [90] = 224 * 1024, [100] = 224 * 1024 }

---The last value that is no larger than a load, among those that are made from it alone, one from
---another, with no reduction.
---@param p Printer
---@param load Value
---@return Value
local function last_as_small(p, load)
  local users, last, v = {}, load, load
  for _, user in ipairs(p.values) do
    for _, operand in ipairs(user) do
      users[operand] = users[operand] ~= nil and users[operand] ~= user and true or user
    end
  end
  for _, store in ipairs(p.kernel.stores) do
    users[store.value] = true
  end
  while type(users[v]) == "table" and users[v].stage == 0 do
    for _, operand in ipairs(users[v]) do
      if operand ~= v and has_lanes(operand) then return last end
    end
    v = users[v]
    last = dtype.size[v.dtype] <= dtype.size[load.dtype] and v or last
  end
  return last
end

---What a long row's passes leave in shared memory for later ones.
---@class Stash
---@field places table<Value, integer> in bytes
---@field kept integer the packs of each that fit
---@field is_whole boolean that is all of them
---@field bytes integer

---@param p Printer
---@param room integer bytes
---@return Stash
local function stash_for(p, room)
  local loads, bytes, across = {}, 0, math.ceil(p.kernel.columns / p.lanes)
  for _, v in ipairs(reductions_at(p, 2)[1] and streams_of(p.kernel) or {}) do
    if v.kind == "load" and not v[1] and p:spacing(v) == "packed" then
      loads[#loads + 1], bytes = v, bytes + math.max(p.lanes * dtype.size[v.dtype], 4)
    end
  end
  local stash =
    { places = {}, kept = math.min(across, math.floor(room / math.max(bytes, 1)) - 4), bytes = 0 }
  stash.is_whole = stash.kept == across
  for _, v in ipairs(loads) do
    stash.places[stash.is_whole and last_as_small(p, v) or v] = stash.bytes
    stash.bytes = stash.bytes
      + math.ceil(stash.kept / 4) * 4 * math.max(p.lanes * dtype.size[v.dtype], 4)
  end
  return stash
end

---Prints the inside of one pass's loop over a long row.
---@param p Printer
---@param stash Stash
---@param is_needed table<Value, boolean>
local function print_with_stash(p, stash, is_needed)
  local function slot(v, pack)
    return ("((%s *)((char *)stash + %d))[%s]"):format(p:stored_type(v), stash.places[v], pack)
  end
  for _, v in ipairs(p.values) do
    if is_needed[v] and p.is_stashed[v] and stash.is_whole then
      p:put(
        "%s %s_raw[PACKS]; EACH_PACK %s_raw[p] = %s;",
        p:stored_type(v),
        p:name(v),
        p:name(v),
        slot(v, "packs[p]")
      )
      p.raw[v] = p:name(v) .. "_raw[p][lane]"
    elseif is_needed[v] and p.is_stashed[v] then
      local declaration, statement = p:fetch(v, "")
      p:put(
        "%s EACH_PACK { if (packs[p] < %d) %s_raw[p] = %s;",
        declaration,
        stash.kept,
        p:name(v),
        slot(v, "packs[p]")
      )
      p:put("  else %s }", (statement:gsub("EACH_PACK ", "")))
    end
  end
  p:print(function(v) return is_needed[v] end)
  for _, v in ipairs(p.values) do
    if is_needed[v] and stash.places[v] and not p.is_stashed[v] then
      p:put(
        "EACH_PACK { %s if (valid[p] && packs[p] < %d) %s = pack; }",
        p:pack(v, v.dtype),
        stash.kept,
        slot(v, "packs[p]")
      )
      p.is_stashed[v] = true
    end
  end
end

---Has the cache fetch the row of the block that will follow this one on its SM.
---@param p Printer
---@param stash Stash
---@param resident integer blocks, on the whole GPU
local function prefetch_next_row(p, stash, resident)
  for _, v in ipairs(streams_of(p.kernel)) do
    local size, stride = dtype.size[v.dtype], index.stride(v.index, "row")
    if v.kind == "load" and not v[1] and stride and index.stride(v.index, "column") == 1 then
      local pointer, origin = p:pointer(v.buffer)
      local start = ("((int64_t)(row + %d) * %s + %d) * %d"):format(
        resident,
        p:size(stride),
        v.index.constant - origin,
        size
      )
      p:put("for (int at = thread * 128; at < %d; at += GROUP * 128)", stash.kept * p.lanes * size)
      p:put(
        "  if (row + %d < %s) prefetch(%s + %s + at);",
        resident,
        p:size(p.kernel.rows),
        pointer,
        start
      )
    end
  end
end

---A row that registers cannot hold is gone over in a loop for each pass.
---@param p Printer
---@param target Target
---@return Section
local function long_row(p, target)
  local k, room = p.kernel, STASH_BYTES[target.capability] or 60 * 1024
  local stash, across = stash_for(p, room), math.ceil(k.columns / p.lanes)
  local resident = (stash.bytes > room / 2 or k.rows < 2 * target.processors) and 1 or 2
  local packs = math.max(math.min(math.floor(64 / p.lanes / #streams_of(k)), 32 / p.lanes, 8), 1)
  local turns = math.ceil(across / packs / (LARGEST_BLOCK / resident))
  local group = math.max(group_of(math.ceil(across / packs / turns)), BLOCK)
  local passes = 0
  p:put "extern __shared__ uint4 stash[];"
  schedule.print_row(p, "is_live", function(is_needed, finish)
    passes = passes + 1
    if passes == 3 and stash.is_whole then
      prefetch_next_row(p, stash, resident * target.processors)
    end
    p:put(
      '_Pragma("unroll 1") for (Index first = thread; first < %d; first += GROUP * PACKS) {',
      across
    )
    p:put("%s", schedule.packs(k, p.lanes, group, packs, "first"))
    print_with_stash(p, stash, is_needed)
    finish()
    p:put "}"
    for _, v in ipairs(p.values) do
      if is_needed[v] then
        p.is_printed[v], p.raw[v] = nil, nil
      end
    end
  end)
  return finish_row(p, group, packs, { shared = stash.bytes, least_resident = resident })
end

---A row group holds its row in registers. It is as small as they allow, so that it seldom waits.
---@param s Step
---@param target Target
---@return Section
local function row(s, target)
  local k = s.body
  local p = printer.new(s, k, lanes_for(k))
  local across, is_small = math.ceil(k.columns / p.lanes), k.rows * k.columns < SMALL
  local most =
    math.max(math.min(math.floor(80 / (#streams_of(k) + 1) / p.lanes), 32 / p.lanes, 8), 1)
  if across > most * LARGEST_BLOCK / 2 and across > LARGEST_BLOCK then
    return long_row(p, target)
  end
  local group, packs, best = 0, 0, 0
  for count = most, 1, -1 do
    local threads = group_of(math.ceil(across / count), is_small)
    local filled = across / threads / count
    local is_coalesced = threads * p.lanes >= 64 or count == 1
    local is_better = is_small and (threads <= BLOCK or best == 0)
      or not is_small and filled > best + 0.1
    if threads <= LARGEST_BLOCK and is_coalesced and is_better then
      group, packs, best = threads, count, filled
    end
  end
  p:put("%s", schedule.packs(k, p.lanes, group, packs, "thread"))
  load_all(p)
  schedule.print_row(p, "is_live")
  return finish_row(p, group, packs, {})
end

-- A thread loads a batch of rows ahead, and works on several with no branch between them. The
-- schedule defines first, past, GROUPS, group and packs.
local ROW_LOOP = [[
  struct Loads { $FIELDS };
  constexpr int AHEAD = $AHEAD;
  struct Batch { Loads at[AHEAD]; } next;
  auto fetch = [&](Index top) {
    UNROLL for (int k = 0; k < AHEAD; k++) {
      Loads &in = next.at[k];
      const Index row = min(top + k * GROUPS + group, past - 1);
      $FETCHES
    }
  };
  fetch(first);
  constexpr bool is_live = true;
  $HOISTED
  $START_FOLDS
  $READY
  int turn = 0;
  _Pragma("unroll 1") for (Index top = first; top < past; top += AHEAD * GROUPS) {
    const Batch now = next;
    if (top + AHEAD * GROUPS < past) fetch(top + AHEAD * GROUPS);
    UNROLL for (int k = 0; k < AHEAD; k++, turn ^= 1) {
      if (k == 4 && top + k * GROUPS >= past) break;
      const bool is_live = top + k * GROUPS + group < past;
      const Index row = min(top + k * GROUPS + group, past - 1);
      const Loads &in = now.at[k];
      $BODY
    }
  }
]]

---The loop over a band's rows, less its READY.
---@param p Printer
---@param holes table<string, any> gets what fills the loop's
---@param room integer the bytes that a thread may have on their way
---@return string skeleton
function schedule.row_loop(p, holes, room)
  local fields, fetches, bytes = {}, {}, 0
  for _, v in ipairs(p.values) do
    if v.kind == "load" and not v[1] and not p.raw[v] and bit.band(v.varies, index.ROW) > 0 then
      local field, statement, size = p:fetch(v, "in.")
      fields[#fields + 1], fetches[#fetches + 1], bytes = field, statement, bytes + size
    end
  end
  p:print(function(v) return bit.band(v.varies, index.ROW) == 0 end)
  holes.FIELDS, holes.FETCHES, holes.HOISTED =
    table.concat(fields, " "), table.concat(fetches, "\n      "), p:take()
  holes.AHEAD = 2 ^ math.floor(math.log(math.max(math.min(room / bytes, room / 16), 1), 2))
  schedule.print_row(p, "is_live")
  holes.BODY = p:take()
  return ROW_LOOP
end

local BAND = [[
  constexpr int PACKS = $PACKS, GROUP = $GROUP, GROUPS = $GROUPS;
  const Index thread = threadIdx.x % GROUP, group = threadIdx.x / GROUP;
  const Index band = block / $TILES, left = block % $TILES * (GROUP * PACKS), part = band % $BANDS;
  const Index start = band / $BANDS * $SPAN, first = start + (uint64_t)part * $SPAN / $BANDS;
  const Index past = start + (uint64_t)(part + 1) * $SPAN / $BANDS;
  $PACKS_OF_THREAD
]]

---A block has one band, and all of its columns if the kernel also reduces rows.
---@param s Step
---@return Section
local function column(s)
  local k = s.body
  local p, by_row = printer.new(s, k, lanes_for(k)), k:works_by_row()
  local across = math.ceil(k.columns / p.lanes)
  local packs = by_row and math.ceil(across / LARGEST_BLOCK) or 1
  local tiles = by_row and 1 or math.ceil(across / 128)
  local group = group_of(math.ceil(across / packs / tiles))
  local groups = math.max(math.floor((by_row and 384 or BLOCK) / group), 1)
  local holes = { PACKS = packs, GROUP = group, GROUPS = groups, TILES = tiles, READY = "" }
  holes.SPAN, holes.BANDS = p:size(k.span), p:size(k.bands)
  holes.PACKS_OF_THREAD = schedule.packs(k, p.lanes, group, packs, "left + thread")
  holes.START_FOLDS, holes.FINISH_FOLDS = p:folds("band", "(left + p * GROUP) * N", "WholeBlock")
  local skeleton = BAND .. schedule.row_loop(p, holes, by_row and 32 or 64) .. "  $FINISH_FOLDS\n"
  return p:finish(
    skeleton,
    holes,
    { blocks = k.rows / k.span * k.bands * tiles, threads = group * groups }
  )
end

---@param s Step
---@param target Target
---@return Section
function schedule.section(s, target)
  if s.body.span then return column(s) end
  return s.body:works_by_row() and row(s, target) or pointwise(s)
end

return schedule
