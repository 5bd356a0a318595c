-- Reads protocol buffers into Lua tables through protobuf-c, with descriptors built from a schema.
local elements = require "neap.io.elements"
local ffi = require "ffi"
local libraries = require "neap.base.libraries"

-- The layouts of protobuf-c.h. Every field is declared as repeated, so a message is a row of like
-- slots, and the library merges nothing.
ffi.cdef [[
  typedef struct { size_t count; void *values; } neap_pb_slot;
  typedef struct {
    const void *descriptor; unsigned unknown_count; void *unknown; neap_pb_slot slots[0];
  } neap_pb_message;
  typedef struct {
    const char *name; uint32_t id; int label, type; unsigned count_offset, offset;
    const void *descriptor, *default_value; uint32_t flags; unsigned reserved_flags; void *reserved[2];
  } neap_pb_field;
  typedef struct { int first; unsigned index; } neap_pb_range;
  typedef struct {
    uint32_t magic; const char *names[4]; size_t size;
    unsigned field_count; const neap_pb_field *fields; const unsigned *by_name;
    unsigned range_count; const neap_pb_range *ranges; void *init, *reserved[3];
  } neap_pb_descriptor;
  typedef struct {
    void *(*allocate)(void *, size_t); void (*free)(void *, void *); void *data;
  } neap_pb_allocator;
  neap_pb_message *neap_pb_unpack(const neap_pb_descriptor *, neap_pb_allocator *, size_t, const void *)
    __asm__("protobuf_c_message_unpack");
  void neap_pb_free_unpacked(neap_pb_message *, neap_pb_allocator *)
    __asm__("protobuf_c_message_free_unpacked");
  void *neap_pb_malloc(size_t) __asm__("malloc");
  void neap_pb_free(void *) __asm__("free");
]]

local protobuf = {}

local MAGIC, REPEATED, BYTES, MESSAGE = 0x28aaeef9, 2, 15, 16
local LARGEST, DEEPEST = 2 ^ 31 - 1, 64

-- An empty message takes 2 bytes in a file and hundreds in memory, so memory has a budget. Each
-- block also counts for the Lua value that will stand for it.
local BASE_BUDGET, BUDGET_PER_BYTE, BLOCK_COST = 2 ^ 28, 10, 64

---For each type of number, the library's code and the C type.
local NUMBERS = {
  int32 = { 0, "int32_t" },
  int64 = { 3, "int64_t" },
  float = { 10, "float" },
  double = { 11, "double" },
}

---Elements that are still in the library's memory, which lasts as long as the call of `read`.
---@class neap.ProtobufSpan
---@field pointer ffi.cdata*
---@field count integer

---@class neap.ProtobufField
---@field name string
---@field id integer
---@field type string a key of NUMBERS, "string", "bytes", or a message's name
---@field is_list boolean

---@class neap.ProtobufSchema
---@field fields table<string, neap.ProtobufField[]> by message, in order of id
---@field descriptors table<string, table> by depth and message, each with the arrays that it points to

---@param messages table<string, string> for each, words like "3:name:type", with "*" after a list's
---@return neap.ProtobufSchema
function protobuf.schema(messages)
  local fields = {}
  for message, text in pairs(messages) do
    fields[message] = {}
    for id, name, kind, star in text:gmatch "(%d+):([%w_]+):(%w+)(%*?)" do
      local field = { id = tonumber(id), name = name, type = kind, is_list = star ~= "" }
      table.insert(fields[message], field)
    end
  end
  return { fields = fields, descriptors = {} }
end

---The library recurses without a limit, so each depth has descriptors of its own, and the deepest
---take the messages within them as bytes.
---@param schema neap.ProtobufSchema
---@param message string
---@param depth integer
---@return ffi.cdata*
local function descriptor_of(schema, message, depth)
  local key, fields = depth .. message, schema.fields[message]
  if schema.descriptors[key] then return schema.descriptors[key][1] end
  local rows = ffi.new("neap_pb_field[?]", #fields)
  local ranges = ffi.new("neap_pb_range[?]", #fields + 1)
  local offset = ffi.sizeof "neap_pb_message" --[[@as integer]]
  for i, field in ipairs(fields) do
    local row = rows[i - 1]
    row.name, row.id, row.label = field.name, field.id, REPEATED
    row.type = NUMBERS[field.type] and NUMBERS[field.type][1] or BYTES
    row.count_offset, row.offset = offset, offset + ffi.offsetof("neap_pb_slot", "values")
    if schema.fields[field.type] and depth < DEEPEST then
      row.type, row.descriptor = MESSAGE, descriptor_of(schema, field.type, depth + 1)
    end
    ranges[i - 1].first, ranges[i].index = field.id, i
    offset = offset + ffi.sizeof "neap_pb_slot"
  end
  local descriptor = ffi.new("neap_pb_descriptor", {
    magic = MAGIC,
    size = offset,
    field_count = #fields,
    fields = rows,
    range_count = #fields,
    ranges = ranges,
  })
  schema.descriptors[key] = { descriptor, rows, ranges }
  return descriptor
end

local budget = 0
local ALLOCATOR = ffi.new("neap_pb_allocator", {
  allocate = function(_, size)
    budget = budget - tonumber(size) - BLOCK_COST
    return budget >= 0 and ffi.C.neap_pb_malloc(size) or nil
  end,
  free = function(_, block) ffi.C.neap_pb_free(block) end,
})

---@param reader neap.Reader
---@param library any
---@param descriptor ffi.cdata*
---@return ffi.cdata*
local function unpack_file(reader, library, descriptor)
  if reader.size > LARGEST then reader:fail "it is over 2 GiB, the limit of a protocol buffer" end
  local bytes = reader:tensor(assert(elements.find("dtype", "uint8")), { reader.size })
  budget = BASE_BUDGET + BUDGET_PER_BYTE * reader.size
  local message = library.neap_pb_unpack(descriptor, ALLOCATOR, reader.size, bytes:data_ptr())
  bytes:free()
  if budget < 0 then reader:fail "its parts would take over 256 MiB and 10 times its size" end
  if message == nil then reader:fail "it is cut short, damaged, or of another format" end
  return message --[[@as ffi.cdata*]]
end
jit.off(unpack_file) -- compiled code may not call a function that calls back

---@param slot any
---@param kind string
---@return neap.ProtobufSpan
local function span_of(slot, kind)
  return { pointer = ffi.cast(kind .. " *", slot.values), count = tonumber(slot.count) }
end

---@param span neap.ProtobufSpan
---@return number[]
function protobuf.numbers(span)
  local list = {}
  for i = 1, span.count do
    local value = tonumber(span.pointer[i - 1])
    list[i] = value == value and value or 0 / 0 -- LuaJIT keeps its type tags among the other NaNs
  end
  return list
end

local NOTHING = { count = 0 } -- every absent list and span, so none may be changed

local convert

---The values of a field that is present. Bytes and lists of numbers are spans.
---@param reader neap.Reader
---@param schema neap.ProtobufSchema
---@param field neap.ProtobufField
---@param slot any
---@param depth integer
---@return table
local function values_of(reader, schema, field, slot, depth)
  local number, is_message, values = NUMBERS[field.type], schema.fields[field.type], {}
  if number then
    local span = span_of(slot, number[2])
    return field.is_list and span or protobuf.numbers(span)
  elseif is_message and depth == DEEPEST then
    reader:fail("its parts are nested over %d deep", DEEPEST)
  elseif is_message and slot.count > 1 and not field.is_list then
    reader:fail("one of its parts has more than one %s", field.name)
  end
  local entries = ffi.cast(is_message and "neap_pb_message **" or "neap_pb_slot *", slot.values)
  for k = 1, tonumber(slot.count) do
    local entry = entries[k - 1]
    if is_message then
      values[k] = convert(reader, schema, field.type, entry, depth + 1)
    elseif field.type == "bytes" then
      values[k] = span_of(entry, "char")
    else
      values[k] = ffi.string(entry.values, entry.count)
    end
  end
  return values
end

---A table with an entry for each field. An absent list is empty, and any other absent field nil.
---@param reader neap.Reader
---@param schema neap.ProtobufSchema
---@param name string
---@param message any
---@param depth integer
---@return table
function convert(reader, schema, name, message, depth)
  local result = {}
  for i, field in ipairs(schema.fields[name]) do
    local slot = message.slots[i - 1]
    local values = slot.count > 0 and values_of(reader, schema, field, slot, depth) or NOTHING
    result[field.name] = field.is_list and values or values[#values]
  end
  return result
end

---Gives `use(message)` for the message that fills a file.
---@generic T
---@param reader neap.Reader
---@param schema neap.ProtobufSchema
---@param name string of the message
---@param use fun(message: table): T
---@return T
function protobuf.read(reader, schema, name, use)
  local library = libraries.open(reader.caller, "protobuf-c")
  local message = unpack_file(reader, library, descriptor_of(schema, name, 1))
  local ok, result = pcall(function() return use(convert(reader, schema, name, message, 1)) end)
  library.neap_pb_free_unpacked(message, nil)
  if not ok then error(result, 0) end
  return result
end

return protobuf
