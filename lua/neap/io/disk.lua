-- What Lua's `io` and `os` lack of the file system.
local ffi = require "ffi"
local libraries = require "neap.base.libraries"

local disk = {}

ffi.cdef [[
  typedef struct {
    uint32_t before[7];
    uint16_t mode;
    uint64_t inode, size, between[8];
    int64_t seconds;
    uint32_t nanoseconds;
    uint64_t after[16];
  } neap_disk_status;

  int neap_disk_symlink(const char *target, const char *path) __asm__("symlink");
  int neap_disk_link(const char *target, const char *path) __asm__("link");
  int neap_disk_access(const char *path, int mode) __asm__("access");
  int neap_disk_statx(int at, const char *path, int flags, unsigned mask, void *to) __asm__("statx");
  int neap_disk_fileno(void *stream) __asm__("fileno");
  int neap_disk_flock(int descriptor, int operation) __asm__("flock");
  int neap_disk_fsync(int descriptor) __asm__("fsync");
  int neap_disk_ftruncate(int descriptor, int64_t bytes) __asm__("ftruncate64");
  const char *neap_disk_realpath(const char *path, char *out) __asm__("realpath");
  void *neap_disk_opendir(const char *path) __asm__("opendir");
  const char *neap_disk_readdir(void *folder) __asm__("readdir64");
  int neap_disk_closedir(void *folder) __asm__("closedir");

  void *neap_digest_new(void) __asm__("EVP_MD_CTX_new");
  void neap_digest_free(void *digest) __asm__("EVP_MD_CTX_free");
  const void *neap_digest_sha256(void) __asm__("EVP_sha256");
  int neap_digest_start(void *digest, const void *kind) __asm__("EVP_DigestInit");
  int neap_digest_add(void *digest, const char *bytes, size_t count) __asm__("EVP_DigestUpdate");
  int neap_digest_finish(void *digest, uint8_t *sum, unsigned *size) __asm__("EVP_DigestFinal");
]]

local C, LOCK_EX, LOCK_NB, W_OK, EINTR, EAGAIN = ffi.C, 2, 4, 2, 4, 11
local AT_FDCWD, STATX_BASIC_STATS, PATH_MAX = -100, 0x7ff, 4096
local KINDS = { [4] = "folder", [8] = "file" }
---@type any, any with "e", so that no program that is started meanwhile keeps a lock
local APPEND, READ = "ae", "re"
local NAME_OFFSET = 19 -- in a struct dirent64

---@param path string
---@return integer? bytes if it can be read
function disk.size(path)
  local stream = io.open(path, "rb")
  if not stream then return nil end
  local bytes = stream:seek "end"
  stream:close()
  return bytes
end

---@param path string
---@return string[] names in a folder, if there is one
function disk.list(path)
  local folder, names = C.neap_disk_opendir(path), {}
  if folder == nil then return names end
  while true do
    local entry = C.neap_disk_readdir(folder)
    if entry == nil then break end
    local name = ffi.string(entry + NAME_OFFSET)
    names[#names + 1] = name ~= "." and name ~= ".." and name or nil
  end
  C.neap_disk_closedir(folder)
  return names
end

---@param target string
---@param path string
---@return boolean ok
function disk.symlink(target, path) return C.neap_disk_symlink(target, path) == 0 end

---@param target string
---@param path string
---@return boolean ok
function disk.link(target, path) return C.neap_disk_link(target, path) == 0 end

---@param path string
---@return boolean
function disk.is_writable(path) return C.neap_disk_access(path, W_OK) == 0 end

---@class neap.Status
---@field kind "file"|"folder"|"other"
---@field permissions integer
---@field size integer
---@field modified string the time, to the nanosecond

---Follows links.
---@param path string
---@return neap.Status? status
---@return integer? errno if there is none
function disk.status(path)
  local status = ffi.new "neap_disk_status" --[[@as any]]
  if C.neap_disk_statx(AT_FDCWD, path, 0, STATX_BASIC_STATS, status) ~= 0 then
    return nil, ffi.errno()
  end
  return {
    kind = KINDS[math.floor(status.mode / 2 ^ 12)] or "other",
    permissions = status.mode % 2 ^ 9,
    size = tonumber(status.size),
    modified = ("%.0f.%09d"):format(tonumber(status.seconds), status.nanoseconds),
  }
end

---@param path string
---@return integer? permissions if it is a regular file
function disk.mode(path)
  local status = disk.status(path)
  return status and status.kind == "file" and status.permissions or nil
end

---@param path string
---@return string? absolute with no links, if there is such a file
function disk.resolve(path)
  local buffer = ffi.new("char[?]", PATH_MAX)
  return C.neap_disk_realpath(path, buffer) ~= nil and ffi.string(buffer) or nil
end

---@param path string which need not exist
---@return string absolute with no links, ending in a slash
local function real_folder(path)
  local real = disk.resolve(path == "" and "." or path)
  if real then return (real:gsub("/*$", "/", 1)) end
  local parent, name = path:match "^(.-)([^/]+)/*$"
  if not name then return path end
  return real_folder(parent) .. name .. "/"
end

---Whether a walk of `top` that skips hidden names would come to `folder`, which need not exist.
---@param folder string
---@param top string
---@return boolean
function disk.is_seen_from(folder, top)
  local inner, outer = real_folder(folder), real_folder(top)
  return inner:sub(1, #outer) == outer and not inner:find("/%.", #outer)
end

---@param stream file*
---@return integer
function disk.descriptor(stream) return C.neap_disk_fileno(stream) end

---@param stream file*
---@param bytes integer
---@return boolean ok
function disk.truncate(stream, bytes)
  return C.neap_disk_ftruncate(C.neap_disk_fileno(stream), bytes) == 0
end

---Waits until a file, or a folder's list of names, is on the disk.
---@param path string
---@return boolean ok
function disk.sync(path)
  local stream = io.open(path, "rb")
  if not stream then return false end
  local ok = C.neap_disk_fsync(C.neap_disk_fileno(stream)) == 0
  stream:close()
  return ok
end

---Waits for the lock of a file or a folder.
---@param path string
---@param is_impatient boolean? gives up if another has it
---@return file*? lock which ends when it is closed; nil where there can be none
---@return boolean? is_taken
function disk.lock(path, is_impatient)
  local operation = LOCK_EX + (is_impatient and LOCK_NB or 0)
  local stream = io.open(path, APPEND) or io.open(path, READ) -- it may be a folder, or another user's
  while stream and C.neap_disk_flock(C.neap_disk_fileno(stream), operation) ~= 0 do
    local number = ffi.errno()
    if number ~= EINTR then
      stream:close()
      return nil, number == EAGAIN
    end
  end
  return stream
end

---@param path string
---@return string? digits if it can be read
function disk.sha256(path)
  local crypto, stream = libraries.open("load", "libcrypto"), io.open(path, "rb")
  if not stream then return nil end
  local digest, sum =
    ffi.gc(crypto.neap_digest_new(), crypto.neap_digest_free), ffi.new "uint8_t[32]"
  assert(digest ~= nil and crypto.neap_digest_start(digest, crypto.neap_digest_sha256()) == 1)
  for bytes in stream:lines(2 ^ 18) do
    crypto.neap_digest_add(digest, bytes, #bytes)
  end
  stream:close()
  crypto.neap_digest_finish(digest, sum, nil)
  crypto.neap_digest_free(ffi.gc(digest, nil))
  return ("%02x"):rep(32):format(ffi.string(sum, 32):byte(1, 32))
end

return disk
