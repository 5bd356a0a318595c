-- Writes numbers in the event files that TensorBoard reads: protocol buffers in checked records.
local binary = require "neap.io.binary"
local check = require "neap.base.check"
local core = require "neap.core"
local ffi = require "ffi"
local system = require "neap.base.system"
local utf8 = require "neap.base.utf8"

local CRC_TABLE = {} -- Castagnoli's polynomial
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = bit.bxor(bit.rshift(crc, 1), bit.band(-bit.band(crc, 1), 0x82f63b78))
  end
  CRC_TABLE[byte] = crc
end

---@param bytes string
---@return string the same, and their masked checksum
local function checked(bytes)
  local crc = -1
  for i = 1, #bytes do
    crc = bit.bxor(bit.rshift(crc, 8), CRC_TABLE[bit.band(bit.bxor(crc, bytes:byte(i)), 255)])
  end
  return bytes .. binary.pack("4", (bit.ror(bit.bnot(crc), 15) + 0xa282ead8) % 2 ^ 32)
end

---@param value integer
---@return string
local function varint(value)
  if value < 128 then return string.char(value) end
  return string.char(128 + value % 128) .. varint(math.floor(value / 128))
end

---@param number integer of the field
---@param bytes string
---@return string
local function field(number, bytes) return varint(number * 8 + 2) .. varint(#bytes) .. bytes end

-- The fields of an Event, and of a Value in its Summary. Numbers come with their wire type.
local WALL_TIME, STEP, FILE_VERSION, SUMMARY = "\9", "\16", 3, 5
local VALUE, TAG, SIMPLE_VALUE = 1, 1, "\21"

local clock_offset = os.time() - core.clock()

---@class neap.Log
---@field private file file*?
---@field private path string
local Log = {}
Log.__index = Log

---@param file file*
---@param path string
---@param fields string of an Event
local function append(file, path, fields)
  local event = WALL_TIME
    .. ffi.string(ffi.new("double[1]", clock_offset + core.clock()), 8)
    .. fields
  local ok, problem = file:write(checked(binary.pack("8", #event)), checked(event))
  if ok then
    ok, problem = file:flush()
  end
  if not ok then check.fail("tensorboard", "%s: %s", path, problem) end
end

local read_write = check.signature("log:write", "step:count values:table", {})

---Adds numbers by name, which are in the file when it returns.
---@param ... integer|table<string, number|Tensor> step, values
function Log:write(...)
  if getmetatable(self) ~= Log then check.fail("log:write", "call it with a colon") end
  local step, values = read_write(...)
  local file = self.file or check.fail("log:write", "the log is closed")
  if step > 2 ^ 53 then check.fail("log:write", "the step is over 2^53") end
  local parts = {}
  for name, value in pairs(values) do
    check.argument("log:write", "a name", "string", name)
    if check.is_tensor(value) and value:numel() == 1 then value = value:item() end
    local bytes = ffi.new("float[1]", check.argument("log:write", name, "number", value))
    local tag = utf8.printable(name)
    parts[#parts + 1] = field(VALUE, field(TAG, tag) .. SIMPLE_VALUE .. ffi.string(bytes, 4))
  end
  table.sort(parts)
  append(file, self.path, STEP .. varint(step) .. field(SUMMARY, table.concat(parts)))
end

---Closes its file.
function Log:close()
  if getmetatable(self) ~= Log then check.fail("log:close", "call it with a colon") end
  if self.file then self.file:close() end
  self.file = nil
end

local opened = 0

---@param folder string
---@return neap.Log
return function(folder)
  if folder == "" or folder:find "%z" then
    check.fail("tensorboard", "needs the name of a folder")
  end
  local problem = system.make_folder(folder)
  if problem then check.fail("tensorboard", "%s: %s", folder, problem) end
  opened = opened + 1
  local path = ("%s/events.out.tfevents.%d.neap.%d.%d"):format(
    folder,
    os.time(),
    system.process_id(),
    opened
  )
  local file, cause = io.open(path, "ab")
  if not file then return check.fail("tensorboard", "%s", cause) end
  append(file, path, field(FILE_VERSION, "brain.Event:2"))
  return setmetatable({ file = file, path = path }, Log)
end
