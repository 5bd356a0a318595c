-- Writes Torch7's files, for specs.
local ffi = require "ffi"

local t7 = {}

local CTYPES = { Byte = "uint8_t", Char = "int8_t", Short = "int16_t", Int = "int32_t" }
CTYPES.Float, CTYPES.Double, CTYPES.Half = "float", "double", "uint16_t"

local function node(kind, write) return setmetatable({ kind = kind, write = write }, t7) end

-- An object whose contents are written by `write(out)`.
function t7.custom(class, write)
  return node(4, function(out)
    if not out.is_old then out.string "V 1" end
    out.string(class)
    write(out)
  end)
end

function t7.object(class, fields)
  return t7.custom(class, function(out) out.value(fields) end)
end

-- `name` is like "Float" or "CudaLong". A binary half is given as its bits.
function t7.storage(name, values)
  return t7.custom("torch." .. name .. "Storage", function(out)
    out.numbers("Long", { #values })
    out.numbers(name == "Cuda" and "Float" or name:gsub("^Cuda", ""), values)
  end)
end

function t7.tensor(name, storage, sizes, strides, first)
  return t7.custom("torch." .. name .. "Tensor", function(out)
    out.numbers("Int", { #sizes })
    out.numbers("Long", sizes)
    out.numbers("Long", strides)
    out.numbers("Long", { first or 1 })
    out.value(storage)
  end)
end

function t7.closure(kind, code, upvalues)
  return node(kind, function(out)
    out.string(code)
    out.value(upvalues)
  end)
end

-- `mode` may have `is_ascii`, `is_old` (no versions) and `long`, a C type.
function t7.encode(root, mode)
  mode = mode or {}
  local parts, indexes, count, out = {}, {}, 0, { is_old = mode.is_old }
  local function put(bytes)
    if #bytes > 0 then parts[#parts + 1] = mode.is_ascii and bytes .. "\n" or bytes end
  end
  function out.numbers(name, values)
    if mode.is_ascii and name ~= "Byte" and name ~= "Char" then
      local words = {}
      for i, value in ipairs(values) do
        words[i] = type(value) == "cdata" and tostring(value):sub(1, -3) or ("%.17g"):format(value)
      end
      return put(table.concat(words, " "))
    end
    local array = ffi.new((CTYPES[name] or mode.long or "int64_t") .. "[?]", #values, values)
    put(ffi.string(array, ffi.sizeof(array)))
  end
  local function int(value) out.numbers("Int", { value }) end
  function out.string(text)
    int(#text)
    put(text)
  end
  function out.value(value)
    local is_node = getmetatable(value) == t7
    local kinds = { ["nil"] = 0, number = 1, string = 2, table = 3, boolean = 5 }
    local kind = is_node and value.kind or kinds[type(value)]
    int(kind)
    if kind == 1 then return out.numbers("Double", { value }) end
    if kind == 2 then return out.string(value) end
    if kind == 5 then return int(value and 1 or 0) end
    if kind == 0 or indexes[value] then return kind ~= 0 and int(indexes[value]) end
    if kind ~= 6 then
      count = count + 1
      indexes[value] = count
      int(count)
    end
    if is_node then return value.write(out) end
    local size = 0
    for _ in pairs(value) do
      size = size + 1
    end
    int(size)
    for key, entry in pairs(value) do
      out.value(key)
      out.value(entry)
    end
  end
  out.value(root)
  return table.concat(parts)
end

-- A small network with something of every kind.
function t7.sample()
  local storage = t7.storage("Float", { 1, 2, 3, 4, 5, 6, 7, 8 })
  local fields = {
    weight = t7.tensor("Float", storage, { 2, 3 }, { 3, 1 }),
    bias = t7.tensor("Float", storage, { 2 }, { 1 }, 7),
    output = t7.tensor("Float", nil, {}, {}),
    size = t7.storage("Long", { 2, -3 }),
    hook = t7.closure(8, "\27LJ", { { name = "n", value = 1 } }),
    train = false,
  }
  local list = t7.custom("tds.Vec", function(out)
    out.numbers("Long", { 2 })
    out.value "a"
    out.value(fields.bias)
  end)
  local network = { modules = { t7.object("nn.Linear", fields) }, list = list }
  fields.parent = t7.object("nn.Sequential", network)
  return fields.parent
end

return t7
