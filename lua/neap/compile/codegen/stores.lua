-- Prints a kernel's stores and folds.
local printer = require "neap.compile.codegen.printer"

local has_lanes = printer.has_lanes

local stores = {}

---Statements that define `pack`, as a value's pack p would be stored.
---@param p Printer
---@param v Value
---@param kind string a dtype
---@return string
function stores.pack(p, v, kind) return p.dialect.pack(p, v, kind) end

---@param p Printer
---@param store Store
---@param n integer its place among the kernel's
---@param guard string
local function print_one(p, store, n, guard)
  local value, kind, dialect = p:text(store.value), store.dtype, p.dialect
  if store.fold then
    local fold = ("fold%d[p][lane]"):format(n)
    return p:put(
      "if (is_live) EACH %s = %s;",
      fold,
      p:call(store.fold, store.value.type, fold, value)
    )
  end
  local pointer = p:pointer(store.buffer)
  if store.id then guard = ("%s && %s >= 0"):format(guard, p:text(store.id)) end
  if store.is_per_row then
    local place = p:place(store, "0")
    p:put("%s", dialect.store_one(kind, pointer, place, value, guard .. " && thread == 0"))
  elseif
    printer.spacing(p.kernel, store, p.lanes) == "packed"
    and not (store.id and has_lanes(store.id))
  then
    local place = p:place(store, "0")
    p:put("EACH_PACK { %s", dialect.pack(p, store.value, kind))
    p:put("  %s }", dialect.store_pack(p, kind, pointer, place, guard .. " ? valid[p] : 0"))
  else
    local place = p:place(store, "lane")
    p:put("EACH %s", dialect.store_one(kind, pointer, place, value, guard .. " && lane < valid[p]"))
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

---What a block has folded, and where pack p of its first row group's first thread goes.
---@class Fold
---@field name string
---@field op string
---@field type string
---@field pointer string
---@field place string
---@field count string of the columns from there on
---@field wait string? see `write_folds` in kernels/device/reduce.cuh

---The text that starts a kernel's folds, and that which writes them for a band.
---@param p Printer
---@param band string
---@param column string the first of pack p of the row group's first thread
---@param wait string?
---@return string start
---@return string finish
function stores.folds(p, band, column, wait)
  local start, finish = {}, {}
  for n, store in ipairs(p.kernel.stores) do
    if store.fold then
      local name, type, stride = "fold" .. n, store.value.type, p:width(store.stride)
      start[#start + 1] = ("%s %s[PACKS][N]; EACH %s[p][lane] = %s;"):format(
        p.dialect.types[type],
        name,
        name,
        p:identity(store.fold, type)
      )
      finish[#finish + 1] = p.dialect.write_fold(p, {
        name = name,
        op = store.fold,
        type = type,
        pointer = p:pointer(store.buffer),
        place = ("%s * %s + %d + %s"):format(band, stride, store.index.constant, column),
        count = ("int(%s) - int(%s)"):format(p:width(p.kernel.columns), column),
        wait = wait,
      })
    end
  end
  return table.concat(start, "\n  "), table.concat(finish, "\n  ")
end

return stores
