-- One commit of a model on the hub, whose files come from the cache or are fetched into it.
local check = require "neap.base.check"
local core = require "neap.core"
local file = require "neap.io.file"
local http = require "neap.io.http"
local open_cache = require "neap.io.remote.cache"
local read_settings = require "neap.io.remote.settings"

local QUIET_BYTES = 2 ^ 20 -- smaller downloads pass without a word

---@class neap.Repository
---@field name string
---@field revision string
---@field settings neap.HubSettings
---@field cache neap.HubCache
---@field commit string
---@field last string? the commit that the revision's ref names
---@field offline string? why the hub is not being asked
---@field is_unsure boolean? the hub was too busy to name the commit
---@field has_weights boolean? some have been found
local Repository = {}
Repository.__index = Repository

---@param word string?
---@return boolean
local function is_commit(word) return word ~= nil and #word == 40 and not word:find "%X" end

---@param name string
---@return boolean
local function is_weights(name) return (name:find "%.safetensors$" or name:find "%.gguf$") ~= nil end

---@param revision string
---@param name string of a file
---@return string
function Repository:url(revision, name)
  return ("%s/%s/resolve/%s/%s"):format(
    self.settings.endpoint,
    self.name,
    revision:gsub("/", "%%2F"),
    name
  )
end

---@param url string
---@param response neap.Response
---@return string
function Repository:refusal(url, response)
  local status = response.status
  if response.problem then
    return ("%s cannot be reached: %s"):format(self.settings.endpoint, response.problem)
  elseif status == 401 or status == 403 or status == 404 then
    return ("%s answers %d; if the model is private or gated, %s"):format(
      url,
      status,
      self.settings.token_advice
    )
  end
  return ("%s answers %d%s"):format(url, status, status < 400 and " and names no commit" or "")
end

---Settles on the commit that the revision names now, or if that cannot be had, named last time.
---@param required string a file that it must have
---@return string?
function Repository:pin(required)
  if is_commit(self.revision) then return self.revision end
  if self.offline then return self.last end
  local url = self:url(self.revision, required)
  local is_cached = self.last and file.exists(self.cache:path(self.last, required))
  local response = http.head(self.settings, url, is_cached)
  local commit = response.headers["x-repo-commit"]
  if not is_commit(commit) then
    self.is_unsure = http.is_passing(response) and not http.is_silent(response)
    if not (is_cached and self.is_unsure) then self.offline = self:refusal(url, response) end
    return self.last
  end
  if not is_cached or self.cache:covers(commit, self.last) then return commit end
  self.offline = self.cache:prepare(commit)
  if not self.offline then return commit end
  io.stderr:write(("using an older version of %s, since %s\n"):format(self.name, self.offline))
  return self.last
end

---@param name string
---@param blob neap.Blob
---@param partial string
---@return string? cause of a failure
function Repository:download(name, blob, partial)
  local is_shown = (blob.bytes or 0) > QUIET_BYTES and not self.settings.is_quiet
  local is_live, shown = is_shown and core.is_terminal(2), nil
  local title = ("downloading %s/%s (%.0f MB)"):format(self.name, name, (blob.bytes or 0) / 1e6)
  local function show(done)
    local percent = is_live and math.floor(100 * done / blob.bytes) or nil
    if percent ~= shown then io.stderr:write(("\r%s %3d%%"):format(title, percent)) end
    shown = percent
  end
  if is_shown then io.stderr:write(title, is_live and "" or "\n") end
  local job = { url = self:url(self.commit, name), path = partial, bytes = blob.bytes, show = show }
  local cause = http.download(self.settings, job)
  if is_live then io.stderr:write "\n" end
  return cause
end

---@param name string
---@return neap.Blob? blob if the commit has this file
---@return string? doubt why the hub could not say
---@return boolean? is_fatal
function Repository:ask(name)
  local url = self:url(self.commit, name)
  local response = http.head(self.settings, url)
  local status, headers = response.status, response.headers
  if not response.problem and (status == 200 or response.location) then
    local tag = (headers["x-linked-etag"] or headers.etag or "")
      :gsub("^W/", "")
      :match '^"?([%w-]+)"?$'
    return {
      tag = tag and #tag <= 128 and tag or self.commit .. "-" .. name:gsub("/", "--"),
      bytes = tonumber(
        headers["x-linked-size"] or status == 200 and headers["content-length"] or nil
      ),
    }
  elseif status == 404 then
    if headers["x-repo-commit"] then self.cache:note_absence(self.commit, name) end
    return nil
  end
  local doubt = self:refusal(url, response)
  if self.is_unsure then self.offline = doubt end
  return nil, doubt, not (self.is_unsure or status == 401 or status == 403)
end

---@param name string
---@param blob neap.Blob
---@return string? cause of a failure
function Repository:add(name, blob)
  return self.cache:add(
    self.commit,
    name,
    blob,
    function(partial) return self:download(name, blob, partial) end
  )
end

---@param name string
---@return string? path
---@return string? doubt why the hub could not say that there is no such file
function Repository:find(name)
  local path = self.cache:path(self.commit, name)
  if not file.exists(path) then
    if self.cache:is_absent(self.commit, name) then return nil end
    if self.offline then return nil, self.offline end
    local blob, doubt, is_fatal = self:ask(name)
    if is_fatal then check.fail("load", "%s", doubt) end
    if not blob then return nil, doubt end
    local cause = self:add(name, blob)
    if cause then check.fail("load", "cannot download %s of %s: %s", name, self.name, cause) end
  end
  self.has_weights = self.has_weights or is_weights(name)
  return path
end

---Gives this commit a file that the last one had, unless that would download weights.
---@param name string
---@return boolean whether nothing is lost by leaving the last commit
function Repository:carry_over(name)
  local is_needed = name:find "%.json$"
    or name:find "%.jinja$"
    or is_weights(name) and not self.has_weights
  if not is_needed or name:find "[^%w._/-]" or file.exists(self.cache:path(self.commit, name)) then
    return true
  end
  local blob, doubt
  if not self.cache:is_absent(self.commit, name) then
    blob, doubt = self:ask(name)
  end
  if is_weights(name) and not (blob and self.cache:has(name, blob)) then return false end
  return not (doubt or blob and self:add(name, blob))
end

---Moves the ref, once this commit can serve without the hub for all that the last one could.
function Repository:settle()
  if self.offline or self.commit == self.last or self.commit == self.revision then return end
  for _, name in ipairs(self.last and self.cache:files(self.last) or {}) do
    if not self:carry_over(name) then return end
  end
  self.cache:set_ref(self.revision, self.commit)
end

---@param name string such as owner/model
---@param revision string
---@param required string a file that it must have
---@return neap.Repository
return function(name, revision, required)
  local settings = read_settings()
  local cache = open_cache(settings.cache, name)
  local last = cache:ref(revision)
  local self = setmetatable({
    name = name,
    revision = revision,
    settings = settings,
    cache = cache,
    last = is_commit(last) and last or nil,
    offline = settings.offline,
  }, Repository)
  self.commit = self:pin(required)
    or check.fail("load", "%s is not a folder, nor in the cache, and %s", name, self.offline)
  return self
end
