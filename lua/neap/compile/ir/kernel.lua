-- The kernel IR: two axes, a body in SSA form, and stores. Every load sees memory as it was before
-- the kernel. A reduction runs along the columns of a row, and a store may fold down the rows.
local dtype = require "neap.base.dtype"
local index = require "neap.compile.ir.index"

---@alias ValueKind "constant"|"index"|"load"|"apply"|"cast"|"random"|"id"|"reduce"|"no_error"

---Its operands are in its array part.
---@class Value
---@field kind ValueKind
---@field number integer its place in the body
---@field type string what holds it: float32, float64 or int64
---@field dtype string the narrowest dtype that is known to hold it exactly
---@field varies integer the axes that it depends on; see `index.ROW`
---@field stage integer how many reductions, one after another, come before it
---@field constant number? its value, a random draw's number, an id's limit, the stride of a load's id, or an op's bits
---@field op string? a row of src/ops/elementwise.h, or the op that an id's error names
---@field buffer Buffer? of a load, or a random key
---@field index Index?
---@field [integer] Value

---@class Store
---@field buffer Buffer
---@field dtype string
---@field index Index
---@field value Value
---@field is_per_row boolean? one for each row, not for each element
---@field id Value? moves it by `stride` for each step; a bad id stores nothing
---@field stride integer? also from one band's fold to the next
---@field fold string? the op that joins the rows of a band

---@class Kernel
---@field rows integer
---@field columns integer
---@field row Index
---@field column Index
---@field values Value[] operands first
---@field stores Store[] no two overlap
---@field span integer? with folds: the rows of a segment, which no band crosses
---@field bands integer? in each segment
---@field private by_key table<string, Value>
---@field private known_live Value[]?
---@field private names table<Buffer, integer>
local Kernel = {}
Kernel.__index = Kernel

local kernel = {}

---What a reduction of nothing gives, by the op that joins two values.
kernel.IDENTITY = { add = 0, mul = 1, maximum = -math.huge, minimum = math.huge }
kernel.IDENTITY.fmax = -math.huge -- only in GLSL: a maximum that may lose NaN

---The ops that take about one instruction.
kernel.IS_CHEAP = {}
for op in
  ([[copy add sub mul maximum minimum clamp where neg abs sign square floor ceil round trunc relu eq ne
  lt le gt ge isnan isinf isfinite logical_not logical_and logical_or logical_xor relu_backward
  sigmoid_backward tanh_backward copysign bitwise_and bitwise_or bitwise_xor bitwise_left_shift
  bitwise_right_shift straight_through]]):gmatch "%S+"
do
  kernel.IS_CHEAP[op] = true
end

local TESTS = {}
for op in
  ("eq ne lt le gt ge isnan isinf isfinite logical_not logical_and logical_or logical_xor"):gmatch "%S+"
do
  TESTS[op] = true
end

---@param rows integer
---@param columns integer
---@return Kernel
function kernel.new(rows, columns)
  return setmetatable({
    rows = rows,
    columns = columns,
    row = index.axis("row", rows, index.ROW),
    column = index.axis("column", columns, index.COLUMN),
    values = {},
    stores = {},
    by_key = {},
    names = {},
  }, Kernel)
end

---The type that holds a dtype's values. A bool is 0 or 1 in any type.
---@param kind string
---@return string
function kernel.type_of(kind)
  if kind == "float64" then return kind end
  return (kind == "bool" or dtype.is_float(kind)) and "float32" or "int64"
end

---The id that moves a load or a store, and how far for each step.
---@param each Value|Store
---@return Value? id
---@return integer stride
function kernel.id_of(each)
  local id = each.id or each.kind == "load" and each[1] or nil
  return id, id and (each.stride or each.constant) or 0
end

---Adds a value, unless the body has its equal.
---@param v table the fields of a Value that are not derived
---@return Value
function Kernel:add(v)
  local varies, stage = v.index and v.index.varies or 0, 0
  if v.buffer and not self.names[v.buffer] then self.names[v.buffer] = #self.values end
  local key = v.kind
    .. v.type
    .. v.dtype
    .. (v.op or "")
    .. (v.constant and ("%a"):format(v.constant) or "")
  if v.index then key = key .. " " .. (self.names[v.buffer] or "") .. " " .. v.index.key end
  for _, operand in ipairs(v) do
    varies, stage = bit.bor(varies, operand.varies), math.max(stage, operand.stage)
    key = key .. " " .. operand.number
  end
  if self.by_key[key] then return self.by_key[key] end
  if v.kind == "reduce" then
    varies, stage = index.ROW, stage + 1
  end
  v.varies, v.stage, v.number = varies, stage, #self.values + 1
  self.values[v.number], self.by_key[key] = v, v
  return v
end

---@param n number
---@param type string
---@return Value
function Kernel:constant(n, type)
  return self:add { kind = "constant", type = type, dtype = type, constant = n }
end

---@param at Index
---@return Value
function Kernel:index(at)
  if #at.terms == 0 then return self:constant(at.constant, "int64") end
  return self:add { kind = "index", type = "int64", dtype = "int64", index = at }
end

---@param buffer Buffer
---@param kind string a dtype
---@param at Index
---@param id Value? from `Kernel:id`; a bad one loads 0
---@param stride integer?
---@return Value
function Kernel:load(buffer, kind, at, id, stride)
  local type = kernel.type_of(kind)
  return self:add {
    id,
    kind = "load",
    type = type,
    dtype = kind,
    buffer = buffer,
    index = at,
    constant = stride,
  }
end

---Rounds to a dtype. The result has that dtype's type.
---@param a Value
---@param kind string
---@return Value
function Kernel:cast(a, kind)
  local is_bit = a.kind == "constant" and (a.constant == 0 or a.constant == 1)
  if kind == "bool" and a.dtype ~= kind and not is_bit then
    return self:apply("ne", a.type, a, self:constant(0, a.type))
  end
  local type = kernel.type_of(kind)
  if
    a.type == type and (a.dtype == "bool" or kind == type)
    or a.dtype == kind and (a.type == type or kind == "bool")
  then
    return a
  end
  if is_bit then
    return self:constant(kind == "bool" and math.abs(a.constant) or assert(a.constant), type)
  end
  return self:add { a, kind = "cast", type = type, dtype = kind }
end

---A root as `pow` has it, which differs at -0 and -inf.
---@param k Kernel
---@param op string
---@param type string
---@param a Value
---@param at_infinity number
---@return Value
local function root(k, op, type, a, at_infinity)
  local is_lowest = k:apply("eq", type, a, k:constant(-math.huge, type))
  local plain = k:apply(op, type, k:apply("add", type, a, k:constant(0, type)))
  return k:apply("where", type, is_lowest, k:constant(at_infinity, type), plain)
end

---@type table<number, fun(k: Kernel, type: string, a: Value): Value>
local POWERS = {
  [1] = function(_, _, a) return a end,
  [2] = function(k, type, a) return k:apply("mul", type, a, a) end,
  [3] = function(k, type, a) return k:apply("mul", type, k:apply("mul", type, a, a), a) end,
  [-1] = function(k, type, a) return k:apply("reciprocal", type, a) end,
  [0.5] = function(k, type, a) return root(k, "sqrt", type, a, math.huge) end,
  [-0.5] = function(k, type, a) return root(k, "rsqrt", type, a, 0) end,
}

---@param v Value?
---@return number?
local function constant_of(v) return v and v.kind == "constant" and v.constant or nil end

---An op of the elementwise table, on operands that are first converted to `type`.
---@param op string
---@param type string
---@param ... Value
---@return Value
function Kernel:apply(op, type, ...) return self:approximate(nil, op, type, ...) end

---The same, where only so many bits of the result need be right.
---@param bits integer?
---@param op string
---@param type string
---@param ... Value
---@return Value
function Kernel:approximate(bits, op, type, ...)
  local v = {
    kind = "apply",
    op = op,
    type = type,
    dtype = TESTS[op] and "bool" or type,
    constant = bits,
  }
  for i, operand in ipairs { ... } do
    v[i] = self:cast(operand, type)
  end
  local a, b = constant_of(v[1]), constant_of(v[2])
  if op == "copy" or (op == "mul" or op == "div") and b == 1 then return v[1] end
  if op == "mul" and a == 1 then return v[2] end
  if op == "div" and b and math.frexp(b) == 0.5 and b < 2 ^ 100 and b > 1 then
    return self:apply("mul", type, v[1], self:constant(1 / b, type))
  end
  if op == "pow" and POWERS[b] and type ~= "int64" then return POWERS[b](self, type, v[1]) end
  if op == "where" and a then return a ~= 0 and v[2] or v[3] end
  if op == "neg" or op == "abs" or op == "relu" then
    v.dtype = dtype.is_half[v[1].dtype] and v[1].dtype or type
  end
  return self:add(v)
end

---Whether word `at` of a draw is at least `threshold`; see src/ops/random.h.
---@param key Buffer
---@param draw integer
---@param at Index
---@param threshold integer
---@return Value
function Kernel:random(key, draw, at, threshold)
  local least = self:constant(threshold, "int64")
  return self:add {
    least,
    kind = "random",
    type = "float32",
    dtype = "bool",
    buffer = key,
    constant = draw,
    index = at,
  }
end

---An id from 1 to `limit`, counted from 0. Any other is an error of `op`, and gives -1.
---@param a Value
---@param limit integer
---@param op string
---@return Value
function Kernel:id(a, limit, op)
  return self:add {
    self:cast(a, "int64"),
    kind = "id",
    type = "int64",
    dtype = "int64",
    constant = limit,
    op = op,
  }
end

---@param op string a key of `kernel.IDENTITY`
---@param a Value
---@return Value
function Kernel:reduce(op, a)
  if self.columns == 1 then return a end
  return self:add {
    a,
    kind = "reduce",
    type = a.type,
    dtype = (op == "add" or op == "mul") and a.type or a.dtype,
    op = op,
  }
end

---Whether the device's error flag is clear.
---@return Value
function Kernel:no_error() return self:add { kind = "no_error", type = "float32", dtype = "bool" } end

---Adds a store, in place of any earlier one to the same elements. A store rounds to its dtype.
---@param store Store
function Kernel:store(store)
  local value, at = store.value, #self.stores + 1
  if value.kind == "cast" and value.dtype == store.dtype and value[1].type == value.type then
    store.value = value[1]
  end
  for i, other in ipairs(self.stores) do
    if other.buffer == store.buffer and other.index.key == store.index.key then at = i end
  end
  self.stores[at], self.known_live = store, nil
end

---The values that the stores need, in order.
---@return Value[]
function Kernel:live()
  if self.known_live then return self.known_live end
  local is_live, live = {}, {}
  self.known_live = live
  for _, store in ipairs(self.stores) do
    is_live[store.value], is_live[store.id or store.value] = true, true
  end
  for i = #self.values, 1, -1 do
    for _, operand in ipairs(is_live[self.values[i]] and self.values[i] or {}) do
      is_live[operand] = true
    end
  end
  for _, v in ipairs(self.values) do
    if is_live[v] then live[#live + 1] = v end
  end
  return live
end

---Copies the live values and the stores of another kernel into this one.
---@param other Kernel
---@param axes table<string, Index> what its axes are here
---@param replace (fun(v: Value, at: Index): Value?)? gives a value to use for a load
function Kernel:include(other, axes, replace)
  local copies = {}
  for _, v in ipairs(other:live()) do
    local copy = { kind = v.kind, type = v.type, dtype = v.dtype, op = v.op, constant = v.constant }
    copy.buffer, copy.index = v.buffer, v.index and index.substitute(v.index, axes)
    for i, operand in ipairs(v) do
      copy[i] = copies[operand]
    end
    copies[v] = v.kind == "load" and replace and replace(v, copy.index) or self:add(copy)
  end
  for _, store in ipairs(other.stores) do
    local copy =
      { buffer = store.buffer, dtype = store.dtype, stride = store.stride, fold = store.fold }
    copy.value, copy.id, copy.is_per_row = copies[store.value], copies[store.id], store.is_per_row
    copy.index = index.substitute(store.index, axes)
    self:store(copy)
  end
  self.span, self.bands = other.span or self.span, other.bands or self.bands
end

---The same work over other axes: the elements keep their order, in rows of `columns`.
---@param columns integer
---@return Kernel
function Kernel:reshaped(columns)
  if columns == self.columns then return self end
  local new = kernel.new(self.rows * self.columns / columns, columns)
  local flat = index.add(index.scale(new.row, columns), new.column)
  new:include(self, { row = index.div(flat, self.columns), column = index.mod(flat, self.columns) })
  return new
end

---Each load, index and store.
---@return (Value|Store)[]
function Kernel:indexed()
  local all = {}
  for _, list in ipairs { self:live(), self.stores } do
    for _, each in ipairs(list) do
      all[#all + 1] = each.index and each or nil
    end
  end
  return all
end

---For a kernel that only maps: the same in the longest rows along which every index moves evenly.
---@return Kernel
function Kernel:evened()
  local flat, columns = self.columns == 1 and self or self:reshaped(1), self.rows * self.columns
  for _, each in ipairs(flat:indexed()) do
    columns = index.gcd(columns, index.even_run(each.index, "row"))
  end
  return columns == self.columns and self or flat:reshaped(columns)
end

---Whether a whole row must be in one place.
---@return boolean
function Kernel:works_by_row()
  for _, store in ipairs(self.stores) do
    if store.is_per_row then return true end
  end
  return self:has "reduce"
end

---@return boolean
function Kernel:only_maps() return not self.span and not self:works_by_row() end

---Whether it maps a few small buffers to a large one, as an outer product does.
---@return boolean
function Kernel:spreads()
  local count, loaded = self.rows * self.columns, 0
  for _, v in ipairs(self:live()) do
    if v.kind == "load" then loaded = loaded + v.buffer.count end
  end
  return count >= 2 ^ 23 and loaded > 0 and 16 * loaded <= count and self:only_maps()
end

---@param kind ValueKind
---@return boolean
function Kernel:has(kind)
  for _, v in ipairs(self:live()) do
    if v.kind == kind then return true end
  end
  return false
end

---@return string
function Kernel:__tostring()
  local lines, buffers =
    { ("for row < %d, column < %d"):format(self.rows, self.columns) }, { count = 0 }
  local function place(at)
    if at.buffer and not buffers[at.buffer] then
      buffers[at.buffer], buffers.count = "b" .. buffers.count + 1, buffers.count + 1
    end
    return at.index and ("%s[%s]"):format(buffers[at.buffer] or "", at.index.key) or ""
  end
  for _, v in ipairs(self:live()) do
    local words = {
      ("  v%d: %s = %s"):format(v.number, v.dtype, v.kind),
      v.op or "",
      v.constant or "",
      place(v),
    }
    for _, operand in ipairs(v) do
      words[#words + 1] = "v" .. operand.number
    end
    lines[#lines + 1] = table.concat(words, " "):gsub("(%S) +", "%1 ")
  end
  for _, store in ipairs(self.stores) do
    lines[#lines + 1] = ("  %s: %s %s= v%d"):format(
      place(store),
      store.dtype,
      store.fold or "",
      store.value.number
    )
  end
  return table.concat(lines, "\n")
end

return kernel
