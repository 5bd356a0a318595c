-- The values of GGUF's metadata: their types, and their bytes.
local binary = require "neap.io.binary"
local check = require "neap.base.check"
local ffi = require "ffi"

local values = {}

---@class neap.GgufKind
---@field code integer in a file
---@field size integer the fewest bytes of a value
---@field pointer ffi.ctype*? for all but strings and lists
---@field is_whole boolean

---@type table<integer, neap.GgufKind>
values.KINDS = {}
local kind_named = {} ---@type table<string, neap.GgufKind>

local NAMES = "uint8_t int8_t uint16_t int16_t uint32_t int32_t float bool string list uint64_t "
  .. "int64_t double"
local code = 0
for name in NAMES:gmatch "%S+" do
  local is_fixed = name ~= "string" and name ~= "list"
  kind_named[name] = {
    code = code,
    size = is_fixed and ffi.sizeof(name) or 8,
    pointer = is_fixed and ffi.typeof(name:gsub("bool", "uint8_t") .. " *") or nil,
    is_whole = name:find "int%d" ~= nil,
  }
  values.KINDS[code], code = kind_named[name], code + 1
end

values.BOOL, values.STRING, values.LIST = kind_named.bool, kind_named.string, kind_named.list

---The kinds that each loaded table of metadata had in its file, by key. llama.cpp insists on them.
---@type table<table, table<string, neap.GgufKind>>
values.kinds_of = setmetatable({}, { __mode = "k" })

-- llama.cpp reads keys with these words as floats, even where the value is whole.
local FLOAT_WORDS =
  "epsilon freq_base factor scores softcapping _scale .temp top_p min_p penalty_repeat"

---@param items any[]
---@param kind neap.GgufKind of numbers
---@return string? bytes nil if the kind is of integers, and cannot hold them all
local function pack_numbers(items, kind)
  local buffer = ffi.new("uint8_t[?]", #items * kind.size)
  local slots = ffi.cast(kind.pointer, buffer)
  for i, item in ipairs(items) do
    slots[i - 1] = item
    if kind.is_whole and tonumber(slots[i - 1]) ~= item then return nil end
  end
  return ffi.string(buffer, #items * kind.size)
end

---@param text string
---@return string
function values.string(text) return binary.pack("8", #text) .. text end

---@param key string
---@param is_list boolean
---@return neap.GgufKind[] kinds for its numbers, best first
local function number_kinds(key, is_list)
  for word in FLOAT_WORDS:gmatch "%S+" do
    if key:find(word, 1, true) then return { kind_named.float } end
  end
  local usual = is_list and kind_named.int32_t or kind_named.uint32_t
  return { usual, kind_named.int32_t, kind_named.int64_t, kind_named.float }
end

---@param key string
---@param items any[] of one type
---@param is_list boolean
---@param former neap.GgufKind? which is kept if it still suits
---@return neap.GgufKind
---@return string bytes
local function pack_items(key, items, is_list, former)
  if #items == 0 then return former or kind_named.int32_t, "" end
  if type(items[1]) == "boolean" then
    return values.BOOL, assert(pack_numbers(items, values.BOOL))
  end
  if type(items[1]) == "string" then
    local parts = {}
    for i, item in ipairs(items) do
      parts[i] = values.string(item)
    end
    return values.STRING, table.concat(parts)
  end
  local kinds = number_kinds(key, is_list)
  if former and former.pointer and former ~= values.BOOL then table.insert(kinds, 1, former) end
  for _, kind in ipairs(kinds) do
    local bytes = pack_numbers(items, kind)
    if bytes then return kind, bytes end
  end
  error "float32 takes any number"
end

local IS_PLAIN = { string = true, number = true, boolean = true }

---@param key string
---@param value any
---@param former neap.GgufKind?
---@return string bytes of the key, the type and the value
function values.encode(key, value, former)
  local is_list = type(value) == "table"
  local items, count = is_list and value or { value }, 0
  for _ in pairs(items) do
    count = count + 1
    if not IS_PLAIN[type(items[count])] or type(items[count]) ~= type(items[1]) then
      local message =
        "the metadata's %s must be a string, a number, a boolean, or a list of one of those"
      check.fail("save", message, check.describe(key))
    end
  end
  local kind, bytes = pack_items(key, items, is_list, former)
  local lead = is_list and binary.pack("448", values.LIST.code, kind.code, count)
  return values.string(key) .. (lead or binary.pack("4", kind.code)) .. bytes
end

return values
