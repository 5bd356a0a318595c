-- Prints kernels as the code that kernels/cpu/generated.c runs, which describes it.
local core = require "neap.core"
local fused = require "neap.ops.fused_attention"
local generated = require "neap.compile.ir.generated"
local index = require "neap.compile.ir.index"
local kernel = require "neap.compile.ir.kernel"

local TILE, SQUARE = 2048, 64 -- elements; the side of one of attention's
local HEADER, INSTRUCTION = 10, 12 -- numbers

---@param words string
---@return table<string, integer>
local function numbered(words)
  local numbers, count = {}, 0
  for word in words:gmatch "%S+" do
    numbers[word], count = count, count + 1
  end
  return numbers
end

local CODES =
  numbered "constant index load random apply apply_by_row cast id spread reduce aim store fold"
local DTYPES =
  numbered "float32 float64 int64 float16 bfloat16 float8_e4m3 float8_e5m2 int32 int16 int8 uint8 bool"
local ROWS = numbered(core.elementwise_rows())
local BY_ROW = { add = true, sub = true, mul = true, div = true }
local ONE, EACH_ROW, EACH_ELEMENT = 0, 1, 2

---Its operands are in its array part.
---@class Instruction
---@field code string
---@field type string
---@field shape integer
---@field op integer?
---@field buffer Buffer?
---@field number number?
---@field index Index?
---@field is_hoisted boolean?
---@field is_copied boolean?
---@field at integer? its place in the code
---@field last integer? that of its last use
---@field slot integer?
---@field [integer] Instruction

---@class Listing
---@field kernel Kernel
---@field height integer of a tile
---@field width integer
---@field code Instruction[]
---@field made table<Value, Instruction>
---@field spread table<Instruction, Instruction>
local Listing = {}
Listing.__index = Listing

---@param k Kernel
---@return integer height
---@return integer width
local function tile_for(k)
  local width = k:works_by_row() and k.columns or math.min(k.columns, TILE)
  for _, each in ipairs(k:only_maps() and k:indexed() or {}) do
    -- A transposed operand uses whole cache lines if a tile has several rows.
    local is_transposed = index.stride_in_run(each.index, "row") == 1
      and index.stride_in_run(each.index, "column") > 16
    if is_transposed then width = math.min(width, TILE / 32) end
  end
  return math.min(math.max(math.floor(TILE / width), 1), k.span or k.rows), width
end

---@param i Instruction
---@return Instruction
function Listing:add(i)
  table.insert(self.code, i)
  return i
end

---@param v Value
---@param shape integer
---@return Instruction
function Listing:shaped(v, shape)
  local i = self.made[v]
  if i.shape >= shape then return i end
  self.spread[i] = self.spread[i]
    or self:add { i, code = "spread", type = i.type, shape = EACH_ELEMENT, is_hoisted = i.is_hoisted }
  return self.spread[i]
end

---@param v Value
function Listing:value(v)
  local k = self.kernel
  local shape = v.varies == 0 and ONE
    or v.varies == index.ROW and k.columns > 1 and EACH_ROW
    or EACH_ELEMENT
  local i = {
    code = v.kind,
    type = v.type,
    shape = shape,
    buffer = v.buffer,
    number = v.constant,
    index = v.index,
  }
  i.op = v.kind == "cast" and DTYPES[v.dtype] or ROWS[v.op]
  i.is_hoisted = v.varies == 0 or v.varies == index.COLUMN and self.width == k.columns
  if v.kind == "no_error" then
    i.code, i.number = "constant", 1
  end
  local a, b = self.made[v[1]], self.made[v[2]]
  if
    v.kind == "apply"
    and BY_ROW[v.op]
    and math.min(a.shape, b.shape) < shape
    and math.max(a.shape, b.shape) == shape
  then
    local is_swapped = a.shape < shape
    i.code, i.number, i[1], i[2] =
      "apply_by_row", is_swapped and 1 or 0, is_swapped and b or a, is_swapped and a or b
  end
  for n, operand in ipairs(i[1] and {} or v) do
    i[n] = self:shaped(
      operand,
      v.kind == "reduce" and EACH_ELEMENT or v.kind == "random" and ONE or shape
    )
  end
  self.made[v] = self:add(i)
end

---@param buffer Buffer
---@return Buffer
local function memory_of(buffer) return buffer.host or buffer end

---Hoisted instructions first. A store comes as soon as it has its value, and nothing is left to do
---with what was loaded from its memory.
---@param stores Instruction[]
function Listing:order(stores)
  local ordered, stores_after, free_after = {}, {}, {}
  for _, is_hoisted in ipairs { true, false } do
    for _, i in ipairs(self.code) do
      if (i.is_hoisted or false) == is_hoisted then
        ordered[#ordered + 1], i.at = i, #ordered + 1
        for n = 0, #i do
          local loaded = (i[n] or i).buffer
          if loaded then free_after[memory_of(loaded)] = i.at end
        end
      end
    end
    if is_hoisted then self.hoisted = #ordered end
  end
  for _, store in ipairs(stores) do
    local at = math.max(
      store[1].at or 0,
      store[2] and store[2].at or 0,
      free_after[memory_of(store.buffer)] or 0,
      self.hoisted
    )
    stores_after[at] = stores_after[at] or {}
    table.insert(stores_after[at], store)
  end
  self.code = {}
  for at, i in ipairs(ordered) do
    for _, store in ipairs(i.code:find "^apply" and not i.is_hoisted and stores_after[at] or {}) do
      if store[1] == i and store.code == "store" and not store[2] and #stores_after[at] == 1 then
        self:add {
          code = "aim",
          type = i.type,
          shape = i.shape,
          buffer = store.buffer,
          index = store.index,
        }
      end
    end
    self:add(i)
    for _, store in ipairs(stores_after[at] or {}) do
      self:add(store)
    end
  end
end

---@return Instruction[]
function Listing:stores()
  local stores, is_stored = {}, {}
  for n, store in ipairs(self.kernel.stores) do
    local shape = store.is_per_row and EACH_ROW or EACH_ELEMENT
    local i =
      { self:shaped(store.value, shape), store.id and self:shaped(store.id, shape), code = "store" }
    i.type, i.shape, i.buffer, i.index, i.number =
      store.value.type, shape, store.buffer, store.index, store.stride
    if store.fold then
      i.code, i.op = "fold", ROWS[store.fold]
    end
    stores[n], is_stored[memory_of(store.buffer)] = i, true
  end
  for _, store in ipairs(stores) do
    store[1].is_copied = store[1].buffer and is_stored[memory_of(store[1].buffer)]
  end
  return stores
end

---Gives each value a slot, which the next can have after its last use.
---@return integer count
function Listing:allocate()
  local free, count = {}, 0
  for at, i in ipairs(self.code) do
    i.at = at
    for _, operand in ipairs(i) do
      operand.last = at
    end
  end
  local function release(i, shape)
    for _, operand in ipairs(i) do
      if
        operand.last == i.at
        and not operand.is_hoisted
        and operand.shape == (shape or operand.shape)
      then
        free[#free + 1], operand.last = operand.slot, nil
      end
    end
  end
  for _, i in ipairs(self.code) do
    if i.code:find "^apply" then release(i, i.shape) end
    if i.last then
      i.slot = table.remove(free) or count
      count = math.max(count, i.slot + 1)
    end
    release(i)
  end
  return count
end

---@param attrs number[]
---@param ... number
local function append(attrs, ...)
  for i = 1, select("#", ...) do
    attrs[#attrs + 1] = select(i, ...)
  end
end

---@param attrs number[]
---@param sum Index
---@param origin integer
local function append_sum(attrs, sum, origin)
  append(attrs, sum.constant - origin, #sum.terms)
  for _, term in ipairs(sum.terms) do
    local atom = term.atom
    append(attrs, term.factor, atom.of and 2 or atom.axis == "row" and 0 or 1)
    if atom.of then
      append(attrs, atom.divisor, atom.modulus or 0)
      append_sum(attrs, atom.of, 0)
    end
  end
end

---@param attrs number[]
---@param s { inputs: View[] }
---@param inputs_before integer
---@param k Kernel
---@param height integer of a tile
---@param width integer
local function append_section(attrs, s, inputs_before, k, height, width)
  local self = setmetatable({ kernel = k, code = {}, made = {}, spread = {} }, Listing)
  self.height, self.width = height, width
  for _, v in ipairs(k:live()) do
    self:value(v)
  end
  self:order(self:stores())
  local slots, place_of, indices = self:allocate(), generated.inputs_by_buffer(s), {}
  local items = k.span and k.rows / k.span * k.bands
    or math.ceil(k.rows / self.height) * math.ceil(k.columns / self.width)
  append(
    attrs,
    k.rows,
    k.columns,
    self.height,
    self.width,
    k.span or 0,
    k.bands or 0,
    items,
    slots,
    self.hoisted,
    #self.code
  )
  for _, i in ipairs(self.code) do
    local input, at = place_of[i.buffer], HEADER + INSTRUCTION * #self.code + #indices
    append(attrs, CODES[i.code], DTYPES[i.type], i.shape, i.slot or 0)
    append(
      attrs,
      i[1] and i[1].at - 1 or -1,
      i[2] and i[2].at - 1 or -1,
      i[3] and i[3].at - 1 or -1
    )
    append(
      attrs,
      i.op or 0,
      inputs_before + (input or 1) - 1,
      i.number or 0,
      at,
      i.is_copied and 1 or 0
    )
    if i.index then
      append(indices, index.even_run(i.index, "row"), index.stride_in_run(i.index, "row"))
      append(indices, index.even_run(i.index, "column"), index.stride_in_run(i.index, "column"))
      append_sum(indices, i.index, input and i.code ~= "random" and s.inputs[input].offset or 0)
    end
  end
  for _, number in ipairs(indices) do
    attrs[#attrs + 1] = number
  end
end

---Gives attention the code of its mask; see `read_square` in kernels/cpu/real/mask.c.
---@param s Step
---@param hole Hole
local function fill_hole(s, hole)
  local heads, queries, keys = hole.sizes.head, hole.sizes.query, hole.sizes.key
  local k = kernel.new(hole.sizes.batch * heads * queries, keys)
  k:include(hole.body, {
    batch = index.div(k.row, heads * queries),
    head = index.mod(index.div(k.row, queries), heads),
    query = index.mod(k.row, queries),
    key = k.column,
  })
  k.stores[1].index = index.add(index.scale(k.row, SQUARE), k.column)
  s.attrs = { unpack(s.attrs, 1, fused.SETTINGS) }
  append_section(s.attrs, hole, hole.inputs_before, k, TILE / SQUARE, math.min(keys, SQUARE))
end

---Sets the attributes of a generated step, of a bundle of them, or of a step with a hole.
---@param s Step
---@return Step[]
return function(s)
  if s.alone then return { s.alone } end
  if s.hole then
    fill_hole(s, s.hole)
    return { s }
  end
  local parts, inputs_before = s.parts or { s }, 0
  s.attrs = { #parts }
  for i = 1, #parts do
    s.attrs[1 + i] = 0
  end
  for i, part in ipairs(parts) do
    s.attrs[1 + i] = #s.attrs
    local k = assert(part.body)
    if k:only_maps() then k = k:evened() end
    append_section(s.attrs, part, inputs_before, k, tile_for(k))
    inputs_before = inputs_before + #part.inputs
  end
  return { s }
end
