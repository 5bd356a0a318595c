-- Replaces several files of a folder as one change, and leaves its other files alone.
--
-- The new files are written to DRAFT, inside the folder, so that any file system and mount will do.
-- That is renamed to READY once it is whole. Removing the file that readers look for first commits the
-- change: the new files are then moved into place, with that one last. If the process dies among those
-- moves, the next one to open the folder finishes them.
local check = require "neap.base.check"
local disk = require "neap.io.disk"
local file = require "neap.io.file"
local json = require "neap.io.json"
local system = require "neap.base.system"

local folder = {}

local DRAFT, READY, PLAN = ".neap-draft", ".neap-ready", ".plan.json"

---@param path string of a folder, or of nothing
---@return string[] names of its files, and of those in its subfolders
local function files_in(path)
  local names = {}
  for _, name in ipairs(disk.list(path)) do
    local inner = system.link_target(path .. "/" .. name) and {} or disk.list(path .. "/" .. name)
    for _, each in ipairs(inner) do
      names[#names + 1] = name .. "/" .. each
    end
    names[#names + 1] = disk.mode(path .. "/" .. name) and name or nil
  end
  return names
end

---@param path string of a folder, or of nothing
local function discard(path)
  for _, list in ipairs { files_in, disk.list } do
    for _, name in ipairs(list(path)) do
      os.remove(path .. "/" .. name)
    end
  end
  os.remove(path)
end

---@param caller string
---@param ok any
---@param problem string?
local function must(caller, ok, problem)
  if not ok then check.fail(caller, "%s", problem) end
end

---Calls `fn()` while no other process changes the folder, where the file system has locks.
---@param path string
---@param fn function
local function locked(path, fn)
  local lock = disk.lock(path)
  local ok, problem = pcall(fn)
  if lock then lock:close() end
  check.conclude(ok, problem)
end

---@param name any
---@return boolean
local function is_plain(name) return type(name) == "string" and name:find "^[^/.%z][^/%z]*$" ~= nil end

---Carries out a committed change, and drops any other. It may be cut short anywhere, and run again.
---@param caller string
---@param path string
local function carry_out(caller, path)
  local ready = path .. READY .. "/"
  local plan = file.exists(ready .. PLAN) and json.read(caller, ready .. PLAN)
  local last = json.is_object(plan) and is_plain(plan.last) and plan.last
  if last and file.exists(ready .. last) and not file.exists(path .. last) then
    disk.sync(path)
    for _, name in ipairs(json.is_list(plan.stale) and plan.stale or {}) do
      if is_plain(name) and file.exists(path .. name) then must(caller, os.remove(path .. name)) end
    end
    for _, name in ipairs(files_in(ready)) do
      local inner = name:match "^.*/"
      if inner then system.make_folder(path .. inner) end
      if name ~= PLAN and name ~= last then must(caller, os.rename(ready .. name, path .. name)) end
      if inner then disk.sync(path .. inner) end
    end
    disk.sync(path)
    must(caller, os.rename(ready .. last, path .. last))
    disk.sync(path)
  end
  discard(path .. READY)
end

---Finishes a change that was committed and cut short, if there is one.
---@param caller string the public function at work
---@param path string ending in a slash
function folder.recover(caller, path)
  if not file.exists(path .. READY) then return end
  locked(path, function() carry_out(caller, path) end)
end

---Whether files can be moved into a subfolder. A link may lead to another file system.
---@param path string of that, or of nothing
---@return boolean
local function takes_files(path)
  if system.link_target(path) then return false end
  local status = disk.status(path)
  return not status or status.kind == "folder" and disk.is_writable(path)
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
    if is_plain(name) and not file.exists(draft .. name) and disk.mode(path .. name) then
      stale[#stale + 1] = name
    end
  end
  for _, name in ipairs(files_in(draft)) do
    local inner = name:match "^(.*)/"
    if inner and not takes_files(path .. inner) then
      return check.fail(caller, "%s: it is not a folder that can be written", path .. inner)
    end
    if file.exists(path .. name) then
      local mode = disk.mode(path .. name)
      if not mode or not disk.is_writable(path .. name) then
        return check.fail(caller, "%s: it is not a file that can be written", path .. name)
      end
      system.set_mode(draft .. name, mode) -- some file systems have no modes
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
  locked(path, function()
    carry_out(caller, path)
    discard(path .. DRAFT)
    local ok, problem = pcall(function()
      draft_change(caller, path, last, write)
      must(caller, os.rename(path .. DRAFT, path .. READY))
      if file.exists(path .. last) then must(caller, os.remove(path .. last)) end
    end)
    if ok then return carry_out(caller, path) end
    discard(path .. DRAFT)
    discard(path .. READY)
    if is_new then os.remove(path) end
    error(problem, 0)
  end)
end

return folder
