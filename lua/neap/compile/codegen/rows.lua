-- The parts of a GPU's kernel that every schedule and template with rows shares.
local index = require "neap.compile.ir.index"
local printer = require "neap.compile.codegen.printer"
local stores = require "neap.compile.codegen.stores"

local has_lanes = printer.has_lanes

local rows = {}

local BLOCK, WARP = 256, 32

---The loads and stores that differ from each element to the next.
---@param k Kernel
---@return (Value|Store)[]
function rows.streams_of(k)
  local streams, all = {}, k.rows > 1 and index.ROW + index.COLUMN or index.COLUMN
  for _, each in ipairs(k:indexed()) do
    local varies = each.varies or each.index.varies
    if each.buffer and each.kind ~= "random" and not each.fold and varies == all then
      streams[#streams + 1] = each
    end
  end
  return streams
end

---@param p Printer
---@param stage integer
---@return Value[]
function rows.reductions_at(p, stage)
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
function rows.print(p, guard, pass)
  pass = pass
    or function(is_needed, finish)
      p:print(function(v) return is_needed[v] end)
      finish()
    end
  for stage = 0, math.huge do
    local reductions = rows.reductions_at(p, stage + 1)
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
    p.dialect.finish_reductions(p, reductions)
  end
  local each_element, is_loaded, must_wait = {}, {}, false
  for _, v in ipairs(p.values) do
    is_loaded[v.buffer or v] = true
  end
  for _, store in ipairs(p.kernel.stores) do
    each_element[#each_element + 1] = not store.is_per_row and store or nil
    must_wait = must_wait or store.is_per_row == true and is_loaded[store.buffer] == true
  end
  if must_wait then p:put(p.dialect.barrier) end -- for the others to have the old value
  stores.print(p, guard, true)
  if each_element[1] then
    pass(lanes_under(p, each_element), function() stores.print(p, guard) end)
  end
end

---@param threads integer
---@param is_even boolean? a power of two
---@param warp integer?
---@return integer threads of a row group that has at least so many
function rows.group_of(threads, is_even, warp)
  warp = warp or WARP
  if threads > warp and not is_even then return math.ceil(threads / warp) * warp end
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
---@param p Printer? which may take the sizes as arguments
---@return string
function rows.packs(k, lanes, group, count, first, p)
  local function text(n) return p and p:width(n) or n end
  local fits = k.columns % (group * count * lanes) == 0
  local last = fits or text(math.ceil(k.columns / lanes) - 1)
  return ([[Index packs[PACKS];
  int valid[PACKS];
  EACH_PACK {
    const Index pack = %s + p * GROUP;
    packs[p] = %s, valid[p] = %s;
  }]]):format(
    first,
    fits and "pack" or ("min(pack, Index(%s))"):format(last),
    fits and "N"
      or ("pack < %s ? N : pack == %s ? int(%s) : 0"):format(
        text(math.floor(k.columns / lanes)),
        last,
        text(k.columns % lanes)
      )
  )
end

-- Rows go from last to first: a GEMM leaves its last rows in the cache, and wants the first ones soonest.
local ROW = [[
  constexpr int PACKS = $PACKS, GROUP = $GROUP, GROUPS = $GROUPS, turn = 0;
  const Index thread = threadIdx.x % GROUP, wanted = Index(block) * GROUPS + threadIdx.x / GROUP;
  const bool is_live = wanted < $ROWS;
  const Index row = is_live ? $ROWS - 1 - wanted : 0;
  $BODY
]]

---@param p Printer
---@param group integer
---@param packs integer
---@param section table
---@return Section
function rows.finish(p, group, packs, section)
  local groups = math.max(math.floor(BLOCK / group), 1)
  section.blocks, section.threads = math.ceil(p.kernel.rows / groups), group * groups
  local holes =
    { PACKS = packs, GROUP = group, GROUPS = groups, ROWS = p:size(p.kernel.rows), BODY = p:take() }
  return p:finish(ROW, holes, section)
end

---The loop over a band's rows, less its READY. A thread loads a batch of rows ahead, and works on
---several with no branch between them. The schedule defines first, past, stride, row_at, AHEAD,
---GROUPS, group and packs.
---@param p Printer
---@param holes table<string, any> gets what fills the loop's
---@param room integer the bytes that a thread may have on their way
---@return string skeleton
function rows.loop(p, holes, room)
  local fields, fetches, bytes = {}, {}, 0
  for _, v in ipairs(p.values) do
    if v.kind == "load" and not v[1] and not p.raw[v] and bit.band(v.varies, index.ROW) > 0 then
      local field, statement, size = p:fetch(v, "held.")
      fields[#fields + 1], fetches[#fetches + 1], bytes = field, statement, bytes + size
    end
  end
  p:print(function(v) return bit.band(v.varies, index.ROW) == 0 end)
  holes.FIELDS, holes.FETCHES, holes.HOISTED =
    table.concat(fields, " "), table.concat(fetches, "\n      "), p:take()
  holes.AHEAD = 2 ^ math.floor(math.log(math.max(math.min(room / bytes, room / 16), 1), 2))
  rows.print(p, "is_live")
  holes.BODY = p:take()
  return p.dialect.row_loop
end

return rows
