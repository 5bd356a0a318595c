-- The values of a Torch7 file, with a view in place of each tensor and storage.
--
-- A value begins with its type. Tables, objects and functions then have a number, and their contents
-- follow only its first use.
local check = require "neap.base.check"

local parse = {}

local NIL, NUMBER, STRING, TABLE, OBJECT, BOOLEAN, OLDEST_FUNCTION, FUNCTION =
  0, 1, 2, 3, 4, 5, 6, 8
local MOST_DEPTH, MOST_VALUES, MOST_STRING, MOST_DIMS = 2000, 2 ^ 26, 2 ^ 30, 8
local MOST_ELEMENTS = 2 ^ 48

local DTYPES = {
  Byte = "uint8",
  Char = "int8",
  Short = "int16",
  Int = "int32",
  Long = "int64",
  Half = "float16",
  Float = "float32",
  Double = "float64",
}
local CONTAINERS =
  { ["tds.Vec"] = "list", tds_vec = "list", ["tds.Hash"] = "pairs", tds_hash = "pairs" }

---@class neap.T7View
---@field storage neap.T7Storage
---@field layout integer[] the offset, the sizes, then the strides
---@field is_storage boolean?
local VIEW = {}

---@class neap.T7Parser
---@field source neap.T7Source
---@field seen table<integer, table>
---@field values integer so far, with those that open tables have promised
local Parser = {}
Parser.__index = Parser

---@param value any
---@return boolean
function parse.is_view(value) return getmetatable(value) == VIEW end

---@param count number
---@return integer
function Parser:size(count)
  if count < 0 then self.source:fail "it is damaged: a size is negative" end
  return count
end

---@param count integer
function Parser:count_values(count)
  self.values = self.values + count
  if self.values > MOST_VALUES then self.source:fail "it is over the limit of 2^26 values" end
end

---@return string
function Parser:string()
  local size = self:size(self.source:int())
  self.source:expect(size)
  if size > MOST_STRING then self.source:fail "a string is over the limit of 1 GiB" end
  return self.source:string(size)
end

---@param holder table
---@param count integer
---@param has_keys boolean
---@param depth integer
function Parser:entries(holder, count, has_keys, depth)
  self.source:expect(self:size(count))
  self:count_values(has_keys and 2 * count or count)
  for i = 1, count do
    local key = i ---@type any
    if has_keys then key = self:value(depth) end
    if key == nil or key ~= key then self.source:fail "it is damaged: a key is nil or NaN" end
    holder[key] = self:value(depth)
  end
end

---@param view table
---@param dtype string
---@param is_raw boolean
function Parser:storage(view, dtype, is_raw)
  local storage = { dtype = dtype, count = self:size(self.source:long()), is_raw = is_raw }
  self.source:pass(storage)
  view.storage, view.layout, view.is_storage = storage, { 0, storage.count, 1 }, true
end

---@param view table
---@param dtype string
---@param depth integer
function Parser:tensor(view, dtype, depth)
  local source, layout, count, reach = self.source, { 0 }, 1, 0
  local ndim = self:size(source:int())
  if ndim > MOST_DIMS then
    source:fail("a tensor has %d dimensions; the limit is %d", ndim, MOST_DIMS)
  end
  for i = 1, 2 * ndim do
    layout[i + 1] = source:long()
    if layout[i + 1] < 0 or layout[i + 1] >= MOST_ELEMENTS then
      source:fail "it is damaged: a tensor has an impossible size or stride"
    end
  end
  local is_empty = ndim == 0
  for d = 2, ndim + 1 do
    is_empty, count = is_empty or layout[d] == 0, count * math.max(layout[d], 1)
    reach = reach + (layout[d] - 1) * layout[d + ndim]
  end
  if count >= MOST_ELEMENTS then source:fail "a tensor is over the limit of 2^48 elements" end
  local first, holder = source:long(), self:value(depth)
  local storage = parse.is_view(holder) and holder.is_storage and holder.storage ---@type any
  if not (storage and storage.dtype == dtype or holder == nil and is_empty) then
    source:fail("it is damaged: a tensor of %s has no storage of that type", dtype)
  end
  if is_empty then
    view.storage, view.layout = { dtype = dtype, count = 0 }, ndim == 0 and { 0, 0, 1 } or layout
    return
  end
  if first < 1 or first + reach > storage.count then
    local format = "it is damaged: a tensor shows elements %.0f to %.0f of a storage of %.0f"
    source:fail(format, first, first + reach, storage.count)
  end
  view.storage, view.layout, layout[1] = storage, layout, first - 1
end

---Any other class is saved as one table of its fields.
---@param object table
---@param class string
---@param depth integer
function Parser:fields(object, class, depth)
  local source, fields = self.source, nil
  local kind = source:int()
  if kind == TABLE then fields = self:contents(kind, depth) end
  if not fields or parse.is_view(fields) then
    return source:fail(
      "the class %s has a format of its own, which is not supported",
      check.describe(class)
    )
  end
  for key, value in pairs(fields) do
    self:count_values(1)
    object[key] = value
  end
  object.__typename = class
end

---Reads an object's class, and all of it if it is a tensor or a storage.
---@param object table
---@param depth integer
---@return string? class of any other
function Parser:class(object, depth)
  local class = self:string()
  if class:find "^V %d+$" then class = self:string() end -- the oldest files have no version
  local name, role = class:match "^torch%.(%a*)(%u%l+)$"
  local plain = name == "Cuda" and "Float" or (name or ""):gsub("^Cuda", "")
  if not DTYPES[plain] or (role ~= "Tensor" and role ~= "Storage") then return class end
  setmetatable(object, VIEW)
  if role == "Tensor" then return self:tensor(object, DTYPES[plain], depth) end
  self:storage(object, DTYPES[plain], plain == "Byte" or plain == "Char" or name == "CudaHalf")
end

---A table, an object or a function.
---@param kind integer
---@param depth integer
---@return table
function Parser:contents(kind, depth)
  local source, object = self.source, {}
  if kind ~= OLDEST_FUNCTION then
    local index = source:int()
    if self.seen[index] then return self.seen[index] end
    self.seen[index] = object
  end
  if depth == MOST_DEPTH then source:fail("it is nested over the limit of %d deep", MOST_DEPTH) end
  if kind == TABLE then
    self:entries(object, source:int(), true, depth + 1)
  elseif kind == OBJECT then
    local class = self:class(object, depth + 1)
    if CONTAINERS[class] then
      self:entries(object, source:long(), CONTAINERS[class] == "pairs", depth + 1)
    elseif class then
      self:fields(object, class, depth + 1)
    end
  else
    source:skip(self:size(source:int())) -- the bytecode
    object.__typename, object.upvalues = "function", self:value(depth + 1)
  end
  return object
end

---@param depth integer
---@return any
function Parser:value(depth)
  local source = self.source
  local kind = source:int()
  if kind == NIL then return nil end
  if kind == NUMBER then return source:double() end
  if kind == STRING then return self:string() end
  if kind == BOOLEAN then return source:int() == 1 end
  if kind >= TABLE and kind <= FUNCTION then return self:contents(kind, depth) end
  source:fail("it is damaged, or not from Torch7: a value has the type %.0f", kind)
end

---@param source neap.T7Source
---@return any
function parse.file(source)
  local value = setmetatable({ source = source, seen = {}, values = 0 }, Parser):value(0)
  local left = source.reader.size - source.at
  if left > 0 then source:fail("it is too long: %.0f bytes follow its value", left) end
  return value
end

return parse
