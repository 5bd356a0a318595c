-- ZIP archives, with ZIP64, whose members are stored or deflated.
local binary = require "neap.io.binary"

local number, pack = binary.number, binary.pack

local zip = {}

local MEMBER, LISTING, END = "PK\3\4", "PK\1\2", "PK\5\6"
local END64, LOCATOR = "PK\6\6", "PK\6\7"
local STORED, DEFLATED = 0, 8
local SEE_ZIP64 = 2 ^ 32 - 1 -- in a field whose value is given elsewhere in 8 bytes
local MOST_DIRECTORY_BYTES = 2 ^ 24
local BEST_RATIO = 1032 -- that deflate can reach
local DAMAGED = "its ZIP directory is damaged"

---@class neap.ZipMember
---@field name string
---@field flags integer
---@field method integer
---@field crc integer
---@field size integer
---@field packed integer the size in the archive
---@field offset integer of its header
---@field limit integer? offset of whatever comes next

---@param start string the first bytes of a file
---@return boolean
function zip.begins(start) return start:sub(1, 4) == MEMBER or start:sub(1, 4) == END end

---@param reader neap.Reader
---@param offset integer
---@param bytes integer
---@return string
local function read_at(reader, offset, bytes) return reader:range(offset, bytes):string(bytes) end

---@param reader neap.Reader
---@return integer offset
---@return integer bytes
local function find_directory(reader)
  -- The last record has 22 bytes and a comment, and may follow a locator of 20.
  local length = math.min(reader.size, 20 + 22 + 65535)
  local tail = read_at(reader, reader.size - length, length)
  local at = tail:sub(1, -19):match(".*()" .. END)
    or reader:fail "it is cut short: it has no ZIP directory"
  if at <= 20 or tail:sub(at - 20, at - 17) ~= LOCATOR then
    return number(tail, at + 15, 4), number(tail, at + 11, 4)
  end
  local record = read_at(reader, number(tail, at - 13, 8), 56)
  if record:sub(1, 4) ~= END64 then reader:fail(DAMAGED) end
  return number(record, 48, 8), number(record, 40, 8)
end

---Fills in the fields that were too small for their values.
---@param member neap.ZipMember
---@param extra string records of a tag, a length and that many bytes
local function widen(member, extra)
  local at = 0
  while at + 4 <= #extra and number(extra, at, 2) ~= 1 do
    at = at + 4 + number(extra, at + 2, 2)
  end
  at = at + 4
  for _, field in ipairs { "size", "packed", "offset" } do
    if member[field] == SEE_ZIP64 and at + 8 <= #extra then
      member[field], at = number(extra, at, 8), at + 8
    end
  end
end

---@param reader neap.Reader
---@return neap.ZipMember[] members in the file's order
function zip.list(reader)
  local offset, bytes = find_directory(reader)
  if bytes > MOST_DIRECTORY_BYTES then
    reader:fail("its ZIP directory claims %.0f bytes; the limit is 16 MiB", bytes)
  end
  local directory, members, at = read_at(reader, offset, bytes), {}, 0
  while at < bytes do
    local fixed = directory:sub(at + 1, at + 46)
    if #fixed < 46 or fixed:sub(1, 4) ~= LISTING then reader:fail(DAMAGED) end
    local name_end = at + 46 + number(fixed, 28, 2)
    local extra_end = name_end + number(fixed, 30, 2)
    members[#members + 1] = {
      name = directory:sub(at + 47, name_end),
      flags = number(fixed, 8, 2),
      method = number(fixed, 10, 2),
      crc = number(fixed, 16, 4),
      packed = number(fixed, 20, 4),
      size = number(fixed, 24, 4),
      offset = number(fixed, 42, 4),
    }
    widen(members[#members], directory:sub(name_end + 1, extra_end))
    at = extra_end + number(fixed, 32, 2)
  end
  if at ~= bytes or (#members == 0 and offset > 0) then reader:fail(DAMAGED) end
  table.sort(members, function(a, b) return a.offset < b.offset end)
  for i, member in ipairs(members) do
    member.limit = members[i + 1] and members[i + 1].offset or offset
  end
  return members
end

---Returns `fn(reader, size)`, which must read the whole member.
---@generic T
---@param reader neap.Reader
---@param member neap.ZipMember
---@param fn fun(reader: neap.Reader, size: integer): T
---@return T
function zip.read(reader, member, fn)
  local is_deflated = member.method == DEFLATED
  if member.flags % 2 == 1 then reader:fail "it is encrypted" end
  if not is_deflated and member.method ~= STORED then
    reader:fail("it is compressed by method %d; neap reads only deflate", member.method)
  end
  if member.size > member.packed * (is_deflated and BEST_RATIO or 1) then
    reader:fail("it claims %.0f bytes, which its %.0f cannot hold", member.size, member.packed)
  end
  local header = read_at(reader, member.offset, 30 + #member.name)
  local first = member.offset + #header + number(header, 28, 2)
  local agrees = header:sub(1, 4) == MEMBER and header:sub(31) == member.name
  if not agrees or first + member.packed > member.limit then reader:fail(DAMAGED) end
  local result = fn(reader:range(first, member.packed, true, is_deflated), member.size)
  if reader:crc() ~= member.crc then reader:fail "it is damaged: its checksum is wrong" end
  return result
end

-- Members are always written as ZIP64, so that large files take the path that small ones test.
local VERSION, UTF8_NAME, UNIX, FIRST_DAY = 45, 2 ^ 11, 3, 33
local FILE_MODE = tonumber("100644", 8) * 2 ^ 16

---The fields that a member's header shares with its listing.
---@param member neap.ZipMember
---@param extra string
---@return string
local function common_fields(member, extra)
  return pack("22222", VERSION, member.flags, member.method, 0, FIRST_DAY)
    .. pack("44422", member.crc, SEE_ZIP64, SEE_ZIP64, #member.name, #extra)
end

---@param member neap.ZipMember
---@return string
local function header_of(member)
  local extra = pack("2288", 1, 16, member.size, member.packed)
  return MEMBER .. common_fields(member, extra) .. member.name .. extra
end

---@param member neap.ZipMember
---@return string
local function listing_of(member)
  local extra = pack("22888", 1, 24, member.size, member.packed, member.offset)
  local fields = pack("11", VERSION, UNIX) .. common_fields(member, extra)
  return LISTING .. fields .. pack("22244", 0, 0, 0, FILE_MODE, SEE_ZIP64) .. member.name .. extra
end

---Adds a member, which `fn` writes.
---@param writer neap.Writer
---@param name string
---@param is_deflated boolean?
---@param fn fun(): integer gives the bytes that it wrote
---@return neap.ZipMember
function zip.add(writer, name, is_deflated, fn)
  if #name > 65535 then writer:fail "the name is over the limit of 65535 bytes" end
  local member = { name = name, flags = UTF8_NAME, crc = 0, size = 0, packed = 0 }
  member.method, member.offset = is_deflated and DEFLATED or STORED, writer:range()
  writer:string(header_of(member))
  local first = writer:range(true, is_deflated)
  member.size = fn()
  local after, crc = writer:range()
  member.packed, member.crc = after - first, crc
  writer:string(header_of(member), member.offset)
  return member
end

---@param writer neap.Writer
---@param members neap.ZipMember[]
function zip.finish(writer, members)
  local listings, offset, count = {}, writer:range(), #members
  for i, member in ipairs(members) do
    listings[i] = listing_of(member)
  end
  local directory = table.concat(listings)
  if #directory > MOST_DIRECTORY_BYTES then
    writer:fail "the ZIP directory would be over the limit of 16 MiB"
  end
  writer:string(directory)
  if count > 0 then -- NumPy knows an empty archive by its starting with the last record
    writer:string(
      END64 .. pack("822448888", 44, VERSION, VERSION, 0, 0, count, count, #directory, offset)
    )
    writer:string(LOCATOR .. pack("484", 0, offset + #directory, 1))
  end
  count, offset = math.min(count, 65535), math.min(offset, SEE_ZIP64)
  writer:string(END .. pack("2222442", 0, 0, count, count, #directory, offset, 0))
end

return zip
