-- Prints a kernel's stores and folds as CUDA statements.
local printer = require "neap.compile.codegen.printer"

local C_TYPES, has_lanes, type_name = printer.C_TYPES, printer.has_lanes, printer.type_name

local stores = {}

---Statements that define `pack`, as a value's pack p would be stored.
---@param p Printer
---@param v Value
---@param kind string a dtype
---@return string
function stores.pack(p, v, kind)
  local raw = v.dtype == kind and p.raw[v] and p.raw[v]:match "^(.*)%[lane%]$"
  if raw then return ("const auto pack = %s;"):format(raw) end
  local text =
    "%s lanes[N]; EACH_LANE lanes[lane] = %s; const auto pack = Stored<%s, N>::of(lanes);"
  return text:format(C_TYPES[v.type], p:text(v), type_name(kind))
end

---@param p Printer
---@param store Store
---@param n integer its place among the kernel's
---@param guard string
local function print_one(p, store, n, guard)
  local value, type = p:text(store.value), type_name(store.dtype)
  if store.fold then
    return p:put(
      "if (is_live) EACH fold%d[p][lane] = Join_%s()(fold%d[p][lane], %s);",
      n,
      store.fold,
      n,
      value
    )
  end
  local pointer = p:pointer(store.buffer)
  if store.id then guard = ("%s && %s >= 0"):format(guard, p:text(store.id)) end
  if store.is_per_row then
    p:put(
      "store_one<%s>(%s, %s, %s, %s && thread == 0);",
      type,
      pointer,
      p:place(store, "0"),
      value,
      guard
    )
  elseif
    printer.spacing(p.kernel, store, p.lanes) == "packed"
    and not (store.id and has_lanes(store.id))
  then
    local is_ragged, place = p.kernel.columns % p.lanes > 0, p:place(store, "0")
    p:put("EACH_PACK { %s", stores.pack(p, store.value, store.dtype))
    p:put("  store_pack<%s>(%s, %s, pack, %s ? valid[p] : 0); }", is_ragged, pointer, place, guard)
  else
    local place = p:place(store, "lane")
    p:put(
      "EACH store_one<%s>(%s, %s, %s, %s && lane < valid[p]);",
      type,
      pointer,
      place,
      value,
      guard
    )
  end
end

---@param p Printer
---@param guard string
---@param is_per_row boolean?
function stores.print(p, guard, is_per_row)
  for n, store in ipairs(p.kernel.stores) do
    if (store.is_per_row or false) == (is_per_row or false) then print_one(p, store, n, guard) end
  end
end

---The text that starts a kernel's folds, and that which writes them for a band.
---@param p Printer
---@param band string
---@param column string the first of pack p of the row group's first thread
---@param wait string see `write_folds`
---@return string start
---@return string finish
function stores.folds(p, band, column, wait)
  local start, finish = {}, {}
  for n, store in ipairs(p.kernel.stores) do
    if store.fold then
      local type = C_TYPES[store.value.type]
      local to = ("(%s *)%s + %s * %d + %d + %s"):format(
        type,
        p:pointer(store.buffer),
        band,
        store.stride,
        store.index.constant,
        column
      )
      start[#start + 1] = ("%s fold%d[PACKS][N]; EACH fold%d[p][lane] = %s;"):format(
        type,
        n,
        n,
        p:identity(store.fold, store.value.type)
      )
      finish[#finish + 1] = ("EACH_PACK write_folds<GROUP, GROUPS>(fold%d[p], %s, %d - (int)(%s), group * GROUP + thread, Join_%s(), %s());"):format(
        n,
        to,
        p.kernel.columns,
        column,
        store.fold,
        wait
      )
    end
  end
  return table.concat(start, "\n  "), table.concat(finish, "\n  ")
end

return stores
