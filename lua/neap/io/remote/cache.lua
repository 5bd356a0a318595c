-- One model's part of the cache, laid out as Python's huggingface_hub lays it out:
--   blobs/TAG               a file's contents, which commits share
--   snapshots/COMMIT/NAME   a link to a blob
--   .no_exist/COMMIT/NAME   notes that the commit has no such file
--   refs/REVISION           the commit to use when the hub cannot say
local check = require "neap.base.check"
local disk = require "neap.io.disk"
local file = require "neap.io.file"
local system = require "neap.base.system"

---@class neap.HubCache
---@field folder string
---@field locks string
local Cache = {}
Cache.__index = Cache

---@class neap.Blob
---@field tag string
---@field bytes integer?

---@param commit string
---@param name string of a file, or "" for the folder
---@return string
function Cache:path(commit, name) return ("%s/snapshots/%s/%s"):format(self.folder, commit, name) end

---@param commit string
---@param name string
---@return boolean
function Cache:is_absent(commit, name)
  return disk.size(("%s/.no_exist/%s/%s"):format(self.folder, commit, name)) ~= nil
end

---A note only saves a later question, so a cache that cannot be written does without it.
---@param path string
---@param text string
local function write_note(path, text)
  system.make_folder(path:match "^.*/")
  pcall(file.write, "load", path, function(writer) writer:string(text) end)
end

---@param commit string
---@param name string
function Cache:note_absence(commit, name)
  write_note(("%s/.no_exist/%s/%s"):format(self.folder, commit, name), "")
end

---@param revision string
---@return string?
function Cache:ref(revision)
  return (system.read(self.folder .. "/refs/" .. revision) or ""):match "%S+"
end

---@param revision string
---@param commit string
function Cache:set_ref(revision, commit) write_note(self.folder .. "/refs/" .. revision, commit) end

---@param commit string
---@return string? problem if its files cannot be kept
function Cache:prepare(commit)
  for _, folder in ipairs { self:path(commit, ""), self.folder .. "/blobs" } do
    local problem = system.make_folder(folder) or not disk.is_writable(folder) and "it is read-only"
    if problem then return ("the cache %s cannot be written: %s"):format(self.folder, problem) end
  end
end

---@param commit string
---@return string[] names of the files that it has here, and of those in its subfolders
function Cache:files(commit)
  local names = {}
  for _, name in ipairs(disk.list(self:path(commit, ""))) do
    local is_folder = (disk.status(self:path(commit, name)) or {}).kind == "folder"
    for _, inner in ipairs(is_folder and disk.list(self:path(commit, name)) or {}) do
      names[#names + 1] = name .. "/" .. inner
    end
    names[#names + 1] = not is_folder and name or nil
  end
  return names
end

---Whether one commit has here every file that another has, hidden ones aside.
---@param commit string
---@param other string
---@return boolean
function Cache:covers(commit, other)
  for _, name in ipairs(self:files(other)) do
    local is_settled = file.exists(self:path(commit, name)) or self:is_absent(commit, name)
    if not (is_settled or name:find "^%.") then return false end
  end
  return true
end

---A tag of 64 digits is the contents' SHA-256.
---@param path string
---@param blob neap.Blob
---@return string?
local function find_flaw(path, blob)
  if blob.bytes and disk.size(path) ~= blob.bytes then
    return "its size is not the one that the server gave"
  end
  if #blob.tag == 64 and not blob.tag:find "%X" and disk.sha256(path) ~= blob.tag:lower() then
    return "its SHA-256 is not the one that the server gave"
  end
end

---Whether the contents are here. A snapshot may hold them as a plain file, which becomes the blob.
---@param name string
---@param blob neap.Blob
---@return boolean
function Cache:has(name, blob)
  local path = self.folder .. "/blobs/" .. blob.tag
  local bytes = disk.size(path)
  if bytes or #blob.tag ~= 64 or blob.tag:find "%X" then
    return bytes ~= nil and bytes == (blob.bytes or bytes)
  end
  for _, commit in ipairs(disk.list(self.folder .. "/snapshots")) do
    local other = self:path(commit, name)
    if not system.link_target(other) and not find_flaw(other, blob) then
      return disk.link(other, path)
    end
  end
  return false
end

---@param self neap.HubCache
---@param path string in a snapshot
---@param name string of that file there, which may lie in a subfolder
---@param blob neap.Blob
---@param partial string
---@param fetch fun(partial: string): string?
---@return string? cause of a failure
local function fill(self, path, name, blob, partial, fetch)
  if file.exists(path) then return nil end
  local kept = self.folder .. "/blobs/" .. blob.tag
  if not self:has(name, blob) then
    local cause = fetch(partial)
    if cause then return cause end
    cause = find_flaw(partial, blob)
    if not (cause or disk.sync(partial)) then cause = "the disk does not take it" end
    cause = cause or select(2, os.rename(partial, kept))
    os.remove(partial)
    if cause then return cause end
  end
  if system.link_target(path) and not file.exists(path) then os.remove(path) end
  system.make_folder(path:match "^.*/")
  local blobs = name:find "/" and "../../../blobs/" or "../../blobs/"
  if disk.symlink(blobs .. blob.tag, path) or file.exists(path) then return nil end
  return (select(2, os.rename(kept, path))) -- some file systems have no links
end

---Gives a commit its file. One process at a time fetches a blob, which takes its name once it is right.
---@param commit string
---@param name string
---@param blob neap.Blob
---@param fetch fun(partial: string): string? completes that file, or says why not
---@return string? cause of a failure
function Cache:add(commit, name, blob, fetch)
  local problem = self:prepare(commit)
  if problem then return problem end
  system.make_folder(self.locks)
  local lock = disk.lock(("%s/%s.lock"):format(self.locks, blob.tag))
  local owner = lock and "" or "." .. system.process_id()
  local partial = ("%s/blobs/%s%s.incomplete"):format(self.folder, blob.tag, owner)
  local ok, cause = pcall(fill, self, self:path(commit, name), name, blob, partial, fetch)
  if lock then
    lock:close()
  else
    os.remove(partial)
  end
  return (check.conclude(ok, cause))
end

---@param root string
---@param name string such as owner/model
---@return neap.HubCache
return function(root, name)
  local own = "models--" .. name:gsub("/", "--")
  return setmetatable({ folder = root .. "/" .. own, locks = root .. "/.locks/" .. own }, Cache)
end
