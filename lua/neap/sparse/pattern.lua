-- Where a sparse matrix has entries; see src/ops/sparse.h. A pattern never changes, and its tensors
-- are never given out. So a recording of `compile` takes it as a constant, and whatever is derived
-- from patterns alone is found at once, even there.
local check = require "neap.base.check"
local core = require "neap.core"

local ops = core.ops

---@class SparsePattern
---@field height integer
---@field width integer
---@field count integer of entries
---@field device string
---@field key integer by which gradient rules find it
---@field rows Tensor int32
---@field columns Tensor int32
---@field private starts Tensor? made on first use, as a matrix may have far more rows than entries
---@field private most integer? entries in a row
---@field private twin SparsePattern? the transpose
---@field private order Tensor? for each entry of the transpose, its place here
local Pattern = { MOST = 2e9 }
Pattern.__index = Pattern

---@type table<integer, SparsePattern>
local by_key = setmetatable({}, { __mode = "v" })
local last_key = 0

---@param x Tensor
---@return Tensor
local function kept(x) return core.pin(core.share(x:to "int32")) end

---Calls `fn(...)` outside any recording, and frees all that it made and did not pin.
---@param fn function
---@param ... any
---@return any ...
local function at_once(fn, ...)
  local mark = core.mark()
  local first, second = core.untraced(fn, ...)
  core.keep(mark)
  return first, second
end

---@param height integer
---@param width integer
---@param rows Tensor in order, with `columns`; no caller may hold either
---@param columns Tensor
---@param starts Tensor?
---@return SparsePattern
function Pattern.new(height, width, rows, columns, starts)
  if math.max(height, width, #rows) > Pattern.MOST then
    check.fail("sparse", "a sparse matrix has at most %d rows, columns and entries", Pattern.MOST)
  end
  last_key = last_key + 1
  local self = { height = height, width = width, count = #rows, device = rows.device }
  self.key, self.rows, self.columns = last_key, kept(rows), kept(columns)
  self.starts, by_key[last_key] = starts and kept(starts), self
  return setmetatable(self, Pattern)
end

---The pattern of a primitive's inputs, which may have been collected since the call.
---@param key integer
---@param width integer
---@param starts Tensor
---@param rows Tensor
---@param columns Tensor
---@return SparsePattern
function Pattern.find(key, width, starts, rows, columns)
  return by_key[key] or Pattern.new(#starts - 1, width, rows, columns, starts)
end

---Numbers that rise in the order of entries.
---@param rows Tensor
---@param columns Tensor
---@param width integer
---@return Tensor
function Pattern.ranks(rows, columns, width) return (rows:to "int64" - 1) * width + columns end

---The pattern of entries that come in any order, and perhaps more than once.
---@param height integer
---@param width integer
---@param rows Tensor in 1..height
---@param columns Tensor in 1..width
---@return SparsePattern
---@return Tensor? places of each in the pattern, unless they were its entries in order
function Pattern.gather(height, width, rows, columns)
  local ranks, count = Pattern.ranks(rows, columns, width), #rows
  if count < 2 or ranks:narrow(1, 2, count - 1):gt(ranks:narrow(1, 1, count - 1)):all():item() then
    return Pattern.new(height, width, rows:clone(), columns:clone()), nil
  end
  local sorted, order = ranks:sort()
  local is_first = sorted:ne(sorted:roll(1, 1))
  is_first[1] = true
  local places, firsts = order:scatter(1, order, is_first:cumsum(1)), order[is_first]
  return Pattern.new(height, width, rows[firsts], columns[firsts]), kept(places)
end

---@param self SparsePattern
---@return Tensor
local function starts_of(self)
  local wanted = ops.ramp(1, 1, "int32", self.device, self.height + 1)
  return kept(ops.searchsorted(self.rows, wanted, false))
end

---The inputs by which primitives know it.
---@return Tensor starts
---@return Tensor rows
---@return Tensor columns
function Pattern:inputs()
  self.starts = self.starts or at_once(starts_of, self)
  return self.starts, self.rows, self.columns
end

---@param starts Tensor
---@return integer
local function longest_row(starts) return starts:diff():pad(1, 0, 1):max():item() end

---How many entries its longest row has.
---@return integer
function Pattern:longest()
  self.most = self.most or at_once(longest_row, (self:inputs()))
  return self.most
end

---@param self SparsePattern
---@return SparsePattern
---@return Tensor
local function transpose(self)
  local rows, order = self.columns:sort()
  return Pattern.new(self.width, self.height, rows, self.rows[order]), kept(order)
end

---@param order Tensor
---@return Tensor
local function inverse(order)
  return kept(order:scatter(1, order, ops.ramp(1, 1, "int32", order.device, #order)))
end

---@return SparsePattern
---@return Tensor order for each of its entries, the place in this one
function Pattern:transposed()
  if not self.twin then
    self.twin, self.order = at_once(transpose, self)
    self.twin.twin = self
  end
  self.order = self.order or at_once(inverse, self.twin.order)
  return self.twin, self.order
end

---@param self SparsePattern
---@param device string
---@param places Tensor?
---@return SparsePattern
---@return Tensor?
local function move(self, device, places)
  return Pattern.new(self.height, self.width, self.rows:to(device), self.columns:to(device)),
    places and kept(places:to(device))
end

---@param device string
---@param places Tensor? from `gather`, which go with it
---@return SparsePattern
---@return Tensor? places
function Pattern:to(device, places)
  if device == self.device then return self, places end
  return at_once(move, self, device, places)
end

---@param a SparsePattern
---@param b SparsePattern
---@return SparsePattern
---@return Tensor
local function unite(a, b)
  local rows, columns = ops.cat({ a.rows, b.rows }, 1), ops.cat({ a.columns, b.columns }, 1)
  local both, places = Pattern.gather(a.height, a.width, rows, columns)
  return both, places or kept(ops.ramp(1, 1, "int32", a.device, #rows))
end

---@param other SparsePattern of the same shape
---@return SparsePattern
---@return Tensor places in it of this one's entries, and then of the other's
function Pattern:union(other) return at_once(unite, self, other) end

---@param a SparsePattern
---@param b SparsePattern
---@return SparsePattern
---@return Tensor
local function intersect(a, b)
  local ours, theirs =
    Pattern.ranks(a.rows, a.columns, a.width), Pattern.ranks(b.rows, b.columns, a.width)
  local found = theirs:searchsorted(ours)
  local shared = theirs:pad(1, 0, 1)[found]:eq(ours):nonzero():flatten()
  return Pattern.new(a.height, a.width, a.rows[shared], a.columns[shared]),
    kept(ops.cat({ shared:unsqueeze(1), found[shared]:unsqueeze(1) }, 1))
end

---@param other SparsePattern of the same shape
---@return SparsePattern
---@return Tensor places [2, count]: of its entries in this one, and in the other
function Pattern:intersection(other) return at_once(intersect, self, other) end

---@param a SparsePattern
---@param b SparsePattern
---@return SparsePattern
local function multiply(a, b)
  local starts, rows, columns = a:inputs()
  local b_starts, b_rows, b_columns = b:inputs()
  local counts = ops.product_counts(starts, rows, columns, b_starts, b_rows, b_columns, b.width)
  local sums = counts:pad(1, 1, 0, { value = 1 }):cumsum(1)
  local count = sums:item(-1) - 1
  if count > Pattern.MOST then
    check.fail("sparse", "the product has %.0f entries; the most is %d", count, Pattern.MOST)
  end
  sums = sums:to "int32"
  rows, columns =
    ops.product_pattern(starts, rows, columns, b_starts, b_rows, b_columns, sums, b.width, count)
  return Pattern.new(a.height, b.width, rows, columns, sums)
end

---@param other SparsePattern
---@return SparsePattern
function Pattern:product(other) return (at_once(multiply, self, other)) end

return Pattern
