-- Replaces several files of a folder as one change, and leaves its other files alone.
--
-- The new files are written to DRAFT, inside the folder, so that any file system and mount will do.
-- That is renamed to READY once it is whole. Removing the file that readers look for first commits the
-- change: the new files are then moved into place, with that one last. If the process dies among those
-- moves, the next one to open the folder finishes them.
local check = require "neap.base.check"
local ffi = require "ffi"
local file = require "neap.io.file"
local json = require "neap.io.json"
local system = require "neap.base.system"

local folder = {}

ffi.cdef [[
  typedef struct { uint64_t inode, offset; uint16_t size; uint8_t kind; char name[256]; } neap_entry;
  void *neap_opendir(const char *path) __asm__("opendir");
  neap_entry *neap_readdir(void *folder) __asm__("readdir");
  int neap_closedir(void *folder) __asm__("closedir");
  int neap_dirfd(void *folder) __asm__("dirfd");
  int neap_flock(int descriptor, int operation) __asm__("flock");
  int neap_fsync(int descriptor) __asm__("fsync");
  int neap_folder_access(const char *path, int wanted) __asm__("access");
  int neap_folder_chmod(const char *path, unsigned mode) __asm__("chmod");
  int neap_statx(int at, const char *path, int flags, unsigned wanted, void *status) __asm__("statx");
]]
local C = ffi.C
local LOCK_EX, W_OK, AT_FDCWD, STATX_TYPE_AND_MODE, S_IFREG = 2, 2, -100, 3, 8

local DRAFT, READY, PLAN = ".neap-draft", ".neap-ready", ".plan.json"

---@param path string
---@return string[] names none if it is not a folder
local function list(path)
  local names, handle = {}, C.neap_opendir(path)
  if handle == nil then return names end
  for entry in function() return C.neap_readdir(handle) end do
    if entry == nil then break end
    local name = ffi.string(entry.name)
    names[#names + 1] = name ~= "." and name ~= ".." and name or nil
  end
  C.neap_closedir(handle)
  return names
end

---@param path string
---@return integer? permissions if it is a regular file
local function mode_of(path)
  local status = ffi.new "struct { uint32_t before[7]; uint16_t mode; uint64_t after[28]; }"
  if C.neap_statx(AT_FDCWD, path, 0, STATX_TYPE_AND_MODE, status) ~= 0 then return nil end
  return math.floor(status.mode / 2 ^ 12) == S_IFREG and status.mode % 2 ^ 9 or nil
end

---@param path string of a folder of files, or of nothing
local function discard(path)
  for _, name in ipairs(list(path)) do
    os.remove(path .. "/" .. name)
  end
  os.remove(path)
end

---@param caller string
---@param ok any
---@param problem string?
local function must(caller, ok, problem)
  if not ok then check.fail(caller, "%s", problem) end
end

---Calls `fn(sync)` while no other process changes the folder; `sync` puts its names on the disk.
---@param caller string
---@param path string
---@param fn fun(sync: function)
local function locked(caller, path, fn)
  local handle = C.neap_opendir(path)
  if handle == nil then check.fail(caller, "%s: it is not a folder that can be read", path) end
  C.neap_flock(C.neap_dirfd(handle), LOCK_EX) -- some file systems have no locks
  local ok, problem = pcall(fn, function() C.neap_fsync(C.neap_dirfd(handle)) end)
  C.neap_closedir(handle)
  check.conclude(ok, problem)
end

---@param name any
---@return boolean
local function is_plain(name) return type(name) == "string" and name:find "^[^/.%z][^/%z]*$" ~= nil end

---Carries out a committed change, and drops any other. It may be cut short anywhere, and run again.
---@param caller string
---@param path string
---@param sync function
local function carry_out(caller, path, sync)
  local ready = path .. READY .. "/"
  local plan = file.exists(ready .. PLAN) and json.read(caller, ready .. PLAN)
  local last = json.is_object(plan) and is_plain(plan.last) and plan.last
  if last and file.exists(ready .. last) and not file.exists(path .. last) then
    sync()
    for _, name in ipairs(json.is_list(plan.stale) and plan.stale or {}) do
      if is_plain(name) and file.exists(path .. name) then must(caller, os.remove(path .. name)) end
    end
    for _, name in ipairs(list(ready)) do
      if name ~= PLAN and name ~= last then must(caller, os.rename(ready .. name, path .. name)) end
    end
    sync()
    must(caller, os.rename(ready .. last, path .. last))
    sync()
  end
  discard(path .. READY)
end

---Finishes a change that was committed and cut short, if there is one.
---@param caller string the public function at work
---@param path string ending in a slash
function folder.recover(caller, path)
  if not file.exists(path .. READY) then return end
  locked(caller, path, function(sync) carry_out(caller, path, sync) end)
end

---Drafts the change, and raises if any of its names could not be replaced.
---@param caller string
---@param path string
---@param last string
---@param write fun(draft: string): string[]
local function draft_change(caller, path, last, write)
  local draft = path .. DRAFT .. "/"
  local problem = system.make_folder(draft)
  if problem then check.fail(caller, "%s: %s", path, problem) end
  local stale = json.list {}
  for _, name in ipairs(write(draft)) do
    if is_plain(name) and not file.exists(draft .. name) and mode_of(path .. name) then
      stale[#stale + 1] = name
    end
  end
  for _, name in ipairs(list(draft)) do
    if file.exists(path .. name) then
      local mode = mode_of(path .. name)
      if not mode or C.neap_folder_access(path .. name, W_OK) ~= 0 then
        check.fail(caller, "%s: it is not a file that can be written", path .. name)
      end
      C.neap_folder_chmod(draft .. name, mode) -- some file systems have no modes
    end
  end
  json.write(caller, draft .. PLAN, { last = last, stale = stale })
end

---Changes a folder, or makes it, whole or not at all.
---@param caller string the public function at work
---@param path string ending in a slash
---@param last string the file that readers look for first, which must be among those written
---@param write fun(draft: string): string[] writes files under `draft`, and names those to remove
function folder.replace(caller, path, last, write)
  if path:find "%z" then check.fail(caller, "the path holds a zero byte") end
  local is_new = not file.exists(path)
  local cause = system.make_folder(path)
  if cause then check.fail(caller, "%s: %s", path, cause) end
  locked(caller, path, function(sync)
    carry_out(caller, path, sync)
    discard(path .. DRAFT)
    local ok, problem = pcall(function()
      draft_change(caller, path, last, write)
      must(caller, os.rename(path .. DRAFT, path .. READY))
      if file.exists(path .. last) then must(caller, os.remove(path .. last)) end
    end)
    if ok then return carry_out(caller, path, sync) end
    discard(path .. DRAFT)
    discard(path .. READY)
    if is_new then os.remove(path) end
    error(problem, 0)
  end)
end

return folder
