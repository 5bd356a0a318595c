-- ZIP archives whose members are stored or deflated, by libzip.
local check = require "neap.base.check"
local core = require "neap.core"
local ffi = require "ffi"

local zip = {}

local EMPTY = "PK\5\6" .. ("\0"):rep(18) -- an archive that libzip does not write
local STORED, DEFLATED = 0, 8
local BEST_RATIO = 1032 -- that deflate can reach
local CREATE, TRUNCATE, READ_ONLY, RAW_NAME, UTF8_NAME = 1, 8, 16, 64, 2048
local NOT_ZIP, INTERNAL_ERROR = 19, 20

---@param start string the first bytes of a file
---@return boolean
function zip.begins(start) return start:sub(1, 4) == "PK\3\4" or start:sub(1, 4) == EMPTY:sub(1, 4) end

---@param reader neap.Reader
---@param lib any
---@param archive ffi.cdata*
---@param stat any of the member
---@param fn fun(reader: neap.Reader, size: integer): any
---@return any
local function read_member(reader, lib, archive, stat, fn)
  local size, packed = tonumber(stat.size), tonumber(stat.packed)
  if stat.encryption ~= 0 then reader:fail "it is encrypted" end
  if stat.method ~= DEFLATED and stat.method ~= STORED then
    reader:fail("it is compressed by method %d; neap reads only deflate", stat.method)
  elseif size > packed * (stat.method == DEFLATED and BEST_RATIO or 1) then
    reader:fail("it claims %.0f bytes, which its %.0f cannot hold", size, packed)
  end
  local member = lib.neap_zip_fopen_index(archive, stat.index, 0) --[[@as any]]
  if member == nil then
    reader:fail("it is damaged: %s", ffi.string(lib.neap_zip_strerror(archive)))
  end
  local ok, result = pcall(fn, reader:redirect(lib.neap_zip_fread, member), size)
  -- libzip compares the checksum when it meets the end, and keeps any earlier failure.
  local surplus = lib.neap_zip_fread(member, ffi.new "char[1]", 1)
  local cause = ffi.string(lib.neap_zip_file_strerror(member))
  reader:range(0, reader.size)
  lib.neap_zip_fclose(member)
  if surplus < 0 then
    reader:fail("it is damaged: %s", cause == "CRC error" and "its checksum is wrong" or cause)
  end
  if ok and surplus > 0 then reader:fail "it is longer than the ZIP directory says" end
  return (check.conclude(ok, result))
end

---Calls `visit(name, read)` for each member. `read(fn)` returns `fn(reader, size)`, which must read
---the whole member.
---@param reader neap.Reader
---@param visit fun(name: string, read: fun(fn: function): any)
function zip.each(reader, visit)
  local lib, code = require "neap.io.libzip"(reader.caller), ffi.new "int[1]"
  local archive = lib.neap_zip_open(reader.path, READ_ONLY, code) --[[@as any]]
  if archive == nil then
    local cause = ffi.new "char[256]"
    lib.neap_zip_error_to_str(cause, 256, code[0], ffi.errno())
    if code[0] == NOT_ZIP then reader:fail "it is cut short: it has no ZIP directory" end
    reader:fail("its ZIP directory is damaged: %s", ffi.string(cause))
  end
  local ok, problem = pcall(function()
    local stat, unclaimed = ffi.new "neap_zip_stat_t", reader.size ---@type any, number
    local function read(fn) return read_member(reader, lib, archive, stat, fn) end
    local count = tonumber(lib.neap_zip_get_num_entries(archive, 0))
    if count == 0 and reader:range(0, 4):string(4) ~= EMPTY:sub(1, 4) then
      reader:fail "its ZIP directory is damaged"
    end
    for index = 0, count - 1 do
      local is_listed = lib.neap_zip_stat_index(archive, index, RAW_NAME, stat) == 0
      unclaimed = unclaimed - tonumber(stat.packed) -- members that overlap could fill any memory
      if not is_listed or unclaimed < 0 then reader:fail "its ZIP directory is damaged" end
      visit(ffi.string(stat.name), read)
    end
  end)
  lib.neap_zip_discard(archive)
  check.conclude(ok, problem)
end

-- What libzip asks of a source, by its numbers for them.
local OPEN, READ, CLOSE, STAT, ERROR, WRITE, SEEK_WRITE, TELL_WRITE, SUPPORTS =
  0, 1, 2, 3, 4, 11, 12, 13, 14
local READABLE, WRITABLE, HAS_SIZE, FROM_START, FROM_HERE = 0x403f, 0xffff, 4, 0, 1
local LEVEL, FIRST_DAY = 6, 33 -- NumPy's; a fixed date makes the same tensors the same file

---@alias neap.ZipCommands table<integer, fun(data: any, bytes: integer, number: integer): integer?>

---@param writer neap.Writer
---@return neap.ZipCommands
local function output_to(writer)
  local at, size = 0, 0
  return {
    [SUPPORTS] = function() return WRITABLE end,
    [TELL_WRITE] = function() return at end,
    [SEEK_WRITE] = function(data)
      local seek = ffi.cast("neap_zip_seek_t *", data) ---@type any
      at = tonumber(seek.offset)
        + (seek.whence == FROM_START and 0 or seek.whence == FROM_HERE and at or size)
    end,
    [WRITE] = function(data, bytes)
      writer:string(ffi.string(data, bytes), at)
      at, size = at + bytes, math.max(size, at + bytes)
      return bytes
    end,
  }
end

---@class neap.ZipMember
---@field name string
---@field header string its first bytes
---@field tensor Tensor whose elements follow
---@field size integer of the two

---Only the member that is being written is made dense on the CPU.
---@param members neap.ZipMember[]
---@return neap.ZipCommands
local function input_from(members)
  local mark, dense, at
  return {
    [SUPPORTS] = function() return READABLE end,
    [STAT] = function(data, _, number)
      local stat = ffi.cast("neap_zip_stat_t *", data) ---@type any
      stat.valid, stat.size = HAS_SIZE, members[number].size
    end,
    [OPEN] = function(_, _, number)
      mark, at = core.mark(), 0
      dense = members[number].tensor:detach():contiguous():to "cpu"
    end,
    [READ] = function(data, bytes, number)
      local header, size = members[number].header, members[number].size
      local is_header = at < #header
      bytes = math.min(bytes, (is_header and #header or size) - at)
      ffi.copy(
        data,
        ffi.cast("const char *", is_header and header or core.address(dense) - #header) + at,
        bytes
      )
      at = at + bytes
      return bytes
    end,
    [CLOSE] = function() core.keep(mark) end,
  }
end

---No error may pass through libzip, so the first is kept in `raised`.
---@param commands neap.ZipCommands
---@param raised any[]
---@return any callback
local function callback_for(commands, raised)
  return ffi.cast("neap_zip_callback", function(number, data, bytes, command)
    if command == ERROR then
      ffi.copy(data, ffi.new("int[2]", INTERNAL_ERROR, 0), 8)
      return 8
    end
    if not commands[command] then return 0 end
    local ok, result =
      pcall(commands[command], data, tonumber(bytes), tonumber(ffi.cast("intptr_t", number)))
    if ok then return result or 0 end
    raised[1] = raised[1] or result
    return -1
  end)
end

---@param lib any
---@param output any
---@param input any
---@param members neap.ZipMember[]
---@param method integer
---@return string? cause of a failure
local function build(lib, output, input, members, method)
  local source = lib.neap_zip_source_create(output, nil, nil)
  local archive = source ~= nil and lib.neap_zip_open_from_source(source, CREATE + TRUNCATE, nil)
    or nil
  if archive == nil then return "libzip cannot start an archive" end
  local ok = true
  for number, member in ipairs(members) do
    source = lib.neap_zip_source_create(input, ffi.cast("void *", number), nil)
    local index = lib.neap_zip_file_add(archive, member.name, source, UTF8_NAME)
    if index < 0 then lib.neap_zip_source_free(source) end
    ok = index >= 0
      and lib.neap_zip_set_compression(archive, index, method, method == DEFLATED and LEVEL or 0) == 0
      and lib.neap_zip_set_dostime(archive, index, 0, FIRST_DAY, 0) == 0
    if not ok then break end
  end
  if ok and lib.neap_zip_close(archive) == 0 then return nil end
  local cause = ffi.string(lib.neap_zip_strerror(archive))
  lib.neap_zip_discard(archive)
  return cause
end
jit.off(build) -- compiled code may not call back

---@param writer neap.Writer
---@param members neap.ZipMember[]
---@param is_deflated boolean?
function zip.write(writer, members, is_deflated)
  if #members == 0 then return writer:string(EMPTY) end
  local lib, raised = require "neap.io.libzip"(writer.caller), {}
  local output, input =
    callback_for(output_to(writer), raised), callback_for(input_from(members), raised)
  local cause = build(lib, output, input, members, is_deflated and DEFLATED or STORED)
  output:free()
  input:free()
  if raised[1] then error(raised[1], 0) end
  if cause then writer:fail("%s", cause) end
end

return zip
