-- The bytes of a file in pieces, unpacked by zlib if they are gzip's.
local check = require "neap.base.check"
local ffi = require "ffi"
local system = require "neap.base.system"

ffi.cdef [[
  void *neap_gzopen(const char *path, const char *mode) __asm__("gzopen64");
  int neap_gzbuffer(void *file, unsigned bytes) __asm__("gzbuffer");
  int neap_gzread(void *file, void *out, unsigned bytes) __asm__("gzread");
  int64_t neap_gzoffset(void *file) __asm__("gzoffset64");
  const char *neap_gzerror(void *file, int *code) __asm__("gzerror");
  int neap_gzclose(void *file) __asm__("gzclose");
]]

local zlib = ffi.load "libz.so.1"

local PIECE, Z_BUF_ERROR, Z_DATA_ERROR = 2 ^ 20, -5, -3
local PROBLEMS = {
  [Z_BUF_ERROR] = "it is gzip, and is cut short",
  [Z_DATA_ERROR] = "it is gzip, and is damaged",
}

local buffer, code = ffi.new("char[?]", PIECE), ffi.new "int[1]"

---@class neap.Bytes
---@field caller string the public function at work
---@field path string
---@field offset integer how far into the file, as it is stored, the pieces have come
---@field private handle ffi.cdata*?
local Bytes = {}
Bytes.__index = Bytes

---@param caller string
---@param path string
---@return neap.Bytes
function Bytes.open(caller, path)
  if path:find "%z" then check.fail(caller, "the path holds a zero byte") end
  local handle = zlib.neap_gzopen(path, "rbe")
  if handle == nil then check.fail(caller, "%s: %s", path, system.explain(ffi.errno())) end
  zlib.neap_gzbuffer(handle, 2 ^ 16)
  handle = ffi.gc(assert(handle), zlib.neap_gzclose)
  return setmetatable({ caller = caller, path = path, offset = 0, handle = handle }, Bytes)
end

function Bytes:close()
  if self.handle then zlib.neap_gzclose(ffi.gc(self.handle, nil)) end
  self.handle = nil
end

---Closes the file after its last piece, which may be empty.
---@return string? piece
---@return boolean is_last
function Bytes:read()
  if not self.handle then return nil, true end
  local count = zlib.neap_gzread(self.handle, buffer, PIECE)
  local message = zlib.neap_gzerror(self.handle, code) -- a file cut short gives no negative count
  if code[0] ~= 0 then
    local problem = PROBLEMS[code[0]] or ffi.string(message):sub(#self.path + 3)
    self:close()
    check.fail(self.caller, "%s: %s", self.path, problem)
  end
  local piece = ffi.string(buffer, count)
  self.offset = tonumber(zlib.neap_gzoffset(self.handle)) --[[@as integer]]
  if count < PIECE then self:close() end
  return piece, count < PIECE
end

return Bytes
