-- Finds a model's files in a folder, or on the Hugging Face hub. Downloads are kept as Python's
-- huggingface_hub keeps them, so the two share one cache.
local check = require "neap.base.check"
local file = require "neap.io.file"
local http = require "neap.io.http"
local shell = require "neap.io.shell"

local hub = {}

local QUIET_BYTES = 2 ^ 20 -- smaller downloads pass without a word

---@param name string
---@return string?
local function setting(name)
  local value = os.getenv(name)
  return value
      and value ~= ""
      and value:gsub("^~/", function() return (os.getenv "HOME" or "~") .. "/" end)
    or nil
end

---@param path string
---@return string?
local function first_word(path)
  local stream = io.open(path)
  if not stream then return nil end
  local word = (stream:read(4096) or ""):match "%S+"
  stream:close()
  return word
end

---Whether this is safe as part of both a URL and a path.
---@param name string
---@return boolean
local function is_plain(name)
  return #name <= 200 and not name:find "[^%w._/-]" and not ("/" .. name .. "/"):find "/[./]"
end

---@param word string?
---@return boolean
local function is_commit(word) return word ~= nil and #word == 40 and not word:find "%X" end

---@param path string
---@return boolean
function hub.is_folder(path)
  local stream = path ~= "" and not path:find "%z" and io.open(path .. "/.")
  return stream and stream:close() or false
end

---@class neap.Repository
---@field name string
---@field folder string in the cache
---@field endpoint string
---@field token string?
---@field commit string
---@field offline string? why the hub is not being asked
local Repository = {}
Repository.__index = Repository

---@param revision string
---@param name string of a file
---@return string
function Repository:url(revision, name)
  return ("%s/%s/resolve/%s/%s"):format(self.endpoint, self.name, revision:gsub("/", "%%2F"), name)
end

---@param path string
---@param text string
local function write_note(path, text)
  shell.make_folder("load", (assert(path:match "^.*/")))
  file.write("load", path, function(writer) writer:string(text) end)
end

---Settles on the commit that a revision names now, or if the hub cannot say, named last time.
---@param revision string
---@param required string a file that it must have
function Repository:pin(revision, required)
  local note = self.folder .. "/refs/" .. revision
  local known = is_commit(revision) and revision or first_word(note)
  if not self.offline and known ~= revision then
    local url = self:url(revision, required)
    local status, headers = http.head(url, self.token)
    local commit = status and headers["x-repo-commit"]
    if is_commit(commit) then
      if commit ~= known then
        write_note(note, commit --[[@as string]])
      end
      known = commit
    elseif status == 401 or status == 403 or status == 404 then
      self.offline = ("%s answers %d; if the model is private or gated, set HF_TOKEN"):format(
        url,
        status
      )
    elseif status then
      self.offline = ("%s answers %d and names no commit"):format(url, status)
    else
      self.offline = ("%s cannot be reached: %s"):format(self.endpoint, headers)
    end
  end
  if not is_commit(known) then
    check.fail("load", "%s is not a folder, nor in the cache, and %s", self.name, self.offline)
  end
  self.commit = known --[[@as string]]
end

---@param name string
---@param path string
---@param headers table<string, string>
function Repository:download(name, path, headers)
  local bytes = tonumber(headers["x-linked-size"] or headers["content-length"]) or 0
  if bytes > QUIET_BYTES then
    io.stderr:write(("downloading %s/%s (%.0f MB)\n"):format(self.name, name, bytes / 1e6))
  end
  shell.make_folder("load", self.folder .. "/blobs")
  shell.make_folder("load", path:match "^.*/")
  local tag = (headers["x-linked-etag"] or headers.etag or ""):match '^"(%x+)"$'
  local cause = http.download {
    url = self:url(self.commit, name),
    token = self.token,
    path = path,
    partial = ("%s/blobs/%s-%s.incomplete"):format(self.folder, self.commit, name),
    sha256 = tag and #tag == 64 and tag:lower() or nil,
    shows_progress = bytes > QUIET_BYTES,
  }
  if cause then check.fail("load", "cannot download %s of %s: %s", name, self.name, cause) end
end

---@param name string
---@return string? path
---@return string? doubt why the hub could not say that there is no such file
function Repository:find(name)
  if not is_plain(name) or name:find "/" then
    check.fail("load", "%s: %s is not a plain file name", self.name, check.describe(name))
  end
  local path = ("%s/snapshots/%s/%s"):format(self.folder, self.commit, name)
  local absence = ("%s/.no_exist/%s/%s"):format(self.folder, self.commit, name)
  if file.exists(path) then return path end
  if file.exists(absence) then return nil end
  if self.offline then return nil, self.offline end
  local url = self:url(self.commit, name)
  local status, headers = http.head(url, self.token)
  if status == 200 then
    self:download(name, path, headers)
    return path
  elseif status == 404 then
    if headers["x-repo-commit"] then write_note(absence, "") end
    return nil
  elseif status == 401 or status == 403 then
    return nil, ("%s answers %d; if the model is gated, set HF_TOKEN"):format(url, status)
  end
  return check.fail("load", "%s: %s", url, status and "the hub answers " .. status or headers)
end

---@param name string
---@return neap.Repository
local function repository(name)
  local home = setting "HF_HOME"
    or (setting "XDG_CACHE_HOME" or (setting "HOME" or ".") .. "/.cache") .. "/huggingface"
  local is_offline = (" 1 on yes true "):find(
    " " .. (setting "HF_HUB_OFFLINE" or "0"):lower() .. " ",
    1,
    true
  )
  return setmetatable({
    name = name,
    folder = (setting "HF_HUB_CACHE" or home .. "/hub") .. "/models--" .. name:gsub("/", "--"),
    endpoint = (setting "HF_ENDPOINT" or "https://huggingface.co"):gsub("/+$", ""),
    token = setting "HF_TOKEN" or first_word(home .. "/token"),
    offline = is_offline and "HF_HUB_OFFLINE is set" or nil,
  }, Repository)
end

---Gives a function from the name of a file to its path, which downloads the file if need be. For
---a file that cannot be had it gives nil, or with `is_required`, raises.
---@param source string a folder, or a name on the hub
---@param revision string? a branch, tag or commit on the hub
---@param required string a file that it must have
---@return fun(name: string, is_required: boolean?): string?
function hub.open(source, revision, required)
  local look ---@type fun(name: string): string?, string?
  if hub.is_folder(source) then
    if revision then check.fail("load", "%s is a folder, which has no revision", source) end
    local folder = source:gsub("/*$", "/", 1)
    require("neap.io.folder").recover("load", folder)
    look = function(name) return file.exists(folder .. name) and folder .. name or nil end
  elseif file.exists(source) then
    check.fail("load", "%s is a file; give the folder that holds %s", source, required)
  elseif not is_plain(source) or source:find "/.*/" then
    check.fail("load", "%s is not a folder, nor a name like owner/model", source:sub(1, 500))
  elseif revision and not is_plain(revision) then
    check.fail("load", "the revision %s is no branch, tag or commit", check.describe(revision))
  else
    local remote = repository(source)
    remote:pin(revision or "main", required)
    look = function(name) return remote:find(name) end
  end
  local function find(name, is_required)
    local path, doubt = look(name)
    if path or not is_required then return path end
    if not doubt then check.fail("load", "%s has no %s", source, name) end
    check.fail("load", "%s of %s is not in the cache, and %s", name, source, doubt)
  end
  find(required, true)
  return find
end

return hub
