-- The schedule for a row that registers cannot hold. Each pass is a loop over the row, and in CUDA the
-- first leaves what it can in shared memory for the others.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"
local printer = require "neap.compile.codegen.printer"
local rows = require "neap.compile.codegen.rows"
local stores = require "neap.compile.codegen.stores"

local has_lanes = printer.has_lanes

local BLOCK = 256
local FORTH = "%s for (Index first = thread; first < %d; first += GROUP * PACKS) {"
-- With no stash, a pass starts where the last one ended, which the cache still has.
local BACK = [[%s for (Signed first = Signed(thread) + (%d - 1) / (GROUP * PACKS) * (GROUP * PACKS);
    first >= 0; first -= GROUP * PACKS) {]]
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
  for _, v in ipairs(room > 0 and rows.reductions_at(p, 2)[1] and rows.streams_of(p.kernel) or {}) do
    if v.kind == "load" and not v[1] and printer.spacing(p.kernel, v, p.lanes) == "packed" then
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
        stores.pack(p, v, v.dtype),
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
  for _, v in ipairs(rows.streams_of(p.kernel)) do
    local size, stride = dtype.size[v.dtype], index.stride(v.index, "row")
    if v.kind == "load" and not v[1] and stride and index.stride(v.index, "column") == 1 then
      local pointer, origin = p:pointer(v.buffer)
      local start = ("((int64_t)(row - %d) * %s + %d) * %d"):format(
        resident,
        p:size(stride),
        v.index.constant - origin,
        size
      )
      p:put("for (int at = thread * 128; at < %d; at += GROUP * 128)", stash.kept * p.lanes * size)
      p:put("  if (row >= %d) prefetch(%s + %s + at);", resident, pointer, start)
    end
  end
end

---A test of whether a column is the one that a row's id names, which nearly no pack has.
---@param p Printer
---@param v Value
---@return string? test of pack p for it
local function rare_test(p, v)
  local column, id = v[1], v[2]
  if v.op ~= "eq" or column.kind ~= "index" or id.kind ~= "id" or has_lanes(id) then return end
  if index.stride(column.index, "column") ~= 1 then return end
  return ("Index(%s) - (%s) < N"):format(p:text(id), p:place(column, "0"))
end

---Prints a loop's inside twice if it has such a test: once for the packs where that is surely false.
---@param p Printer
---@param is_needed table<Value, boolean>
---@param print_inside function
local function print_in_two_forms(p, is_needed, print_inside)
  local tests = {}
  for _, v in ipairs(p.values) do
    tests[#tests + 1] = is_needed[v] and rare_test(p, v) or nil
    p.is_rare[v] = is_needed[v] and rare_test(p, v) ~= nil
  end
  if not tests[1] then return print_inside() end
  local before = p:take()
  print_inside()
  local inside = p:take()
  p:put(
    "%s\n  bool is_near = false; EACH_PACK is_near = is_near || %s;",
    before,
    table.concat(tests, " || ")
  )
  p:put("if (is_near) { constexpr bool MAY_MATCH = true;\n  %s", inside)
  p:put("} else { constexpr bool MAY_MATCH = false;\n  %s }", inside)
end

---@param p Printer
---@param target Target
---@return Section
return function(p, target)
  local k, room =
    p.kernel, target.capability and (STASH_BYTES[target.capability] or (60 * 1024)) or 0
  local stash, across = stash_for(p, room), math.ceil(k.columns / p.lanes)
  local resident = (stash.bytes > room / 2 or k.rows < 2 * target.processors) and 1 or 2
  local packs =
    math.max(math.min(math.floor(64 / p.lanes / #rows.streams_of(k)), 32 / p.lanes, 8), 1)
  if room == 0 and k.columns > 2 ^ 16 and #rows.streams_of(k) == 2 then
    resident, packs = 1, math.min(2 * packs, 8) -- fewer rows at once, for the cache to hold them
  end
  if #p.values > 40 then packs = math.ceil(packs / 2) end -- or its registers would spill
  local turns = math.ceil(across / packs / math.max(target.most_threads / resident, BLOCK))
  local group =
    math.max(rows.group_of(math.ceil(across / packs / turns), false, target.warp), BLOCK)
  local passes = 0
  if room > 0 then p:put "extern __shared__ uint4 stash[];" end
  rows.print(p, "is_live", function(is_needed, finish)
    passes = passes + 1
    if passes == 3 and stash.is_whole then
      prefetch_next_row(p, stash, resident * target.processors)
    end
    p:put(room == 0 and passes % 2 == 0 and BACK or FORTH, p.dialect.rolled, across)
    p:put("%s", rows.packs(k, p.lanes, group, packs, "first"))
    print_in_two_forms(p, is_needed, function()
      print_with_stash(p, stash, is_needed)
      finish()
    end)
    p:put "}"
    for _, v in ipairs(p.values) do
      if is_needed[v] then
        p.is_printed[v], p.raw[v] = nil, nil
      end
    end
  end)
  return rows.finish(p, group, packs, { shared = stash.bytes, least_resident = resident })
end
