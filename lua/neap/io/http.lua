-- Asks about files on a server and fetches them: redirects, retries, and carrying on after a cut.
local check = require "neap.base.check"
local curl = require "neap.io.curl"
local disk = require "neap.io.disk"
local system = require "neap.base.system"

local http = {}

local MOST_REDIRECTS, RETRIES, FIRST_WAIT, LONGEST_WAIT = 10, 5, 0.5, 600

---@param ... integer
---@return table<integer, true>
local function set_of(...)
  local set = {}
  for _, member in ipairs { ... } do
    set[member] = true
  end
  return set
end

local BUSY = set_of(408, 429, 500, 502, 503, 504)
-- libcurl's codes for a connection that was cut or fell silent, and for one that was never made.
local CUT, UNREACHED = set_of(16, 18, 28, 35, 52, 55, 56, 92), set_of(5, 6, 7)

---@class neap.Server
---@field endpoint string
---@field token string? which goes to the endpoint's own scheme, host and port, and nowhere else
---@field head_seconds number
---@field get_seconds number

---@param server neap.Server
---@param url string
---@return boolean
local function is_own(server, url)
  local function origin(text) return text:match("^%a*:?/*[^/?#]*"):lower() end
  return origin(url) == origin(server.endpoint)
end

---@param server neap.Server
---@param request neap.Request
---@param is_last fun(response: neap.Response): boolean? whether to stop at this redirect
---@return neap.Response
local function follow(server, request, is_last)
  for _ = 0, MOST_REDIRECTS do
    request.token = is_own(server, request.url) and server.token or nil
    local response = curl(request)
    if response.problem or not response.location or is_last(response) then return response end
    request.url = response.location
  end
  return { headers = {}, code = 47, problem = "there are too many redirects" }
end

---Whether a later attempt may go better.
---@param response neap.Response
---@return boolean
function http.is_passing(response) return BUSY[response.status] or CUT[response.code] or false end

---Whether the time ran out, as it does behind a firewall.
---@param response neap.Response
---@return boolean
function http.is_silent(response) return response.code == 28 end

---@param response neap.Response
---@return string
function http.complaint(response)
  return response.problem or ("the hub answers %d"):format(response.status)
end

---Waits for as long as the server asks, or else twice as long after each failure.
---@param response neap.Response
---@param failures integer in a row
---@return boolean whether to try again
local function pause(response, failures)
  local limit = response.status == 429 and response.headers.ratelimit or ""
  local asked = limit:match ";%s*r=0%s*;%s*t=(%d+)"
    or (response.headers["retry-after"] or ""):match "^%d+$"
  local seconds = math.max(tonumber(asked) or FIRST_WAIT * 2 ^ (failures - 1), 0.1)
  if failures > RETRIES or seconds > LONGEST_WAIT then return false end
  if seconds >= 2 then
    io.stderr:write(("%s; trying again in %g s\n"):format(http.complaint(response), seconds))
  end
  system.sleep(seconds)
  return true
end

---The hub describes a file in the redirect that leads to its store, so that one is not followed.
---@param server neap.Server
---@param url string
---@param is_hurried boolean? tries only once
---@return neap.Response
function http.head(server, url, is_hurried)
  local commit, failures = nil, 0
  local response
  local function describes_file(answer)
    local named = answer.headers["x-repo-commit"]
    commit = commit or named
    return answer.headers["x-linked-etag"] ~= nil
      or named ~= nil and not is_own(server, answer.location)
  end
  repeat
    response = follow(server, { url = url, patience = server.head_seconds }, describes_file)
    failures = failures + 1
  until is_hurried or not (http.is_passing(response) and pause(response, failures))
  response.headers["x-repo-commit"] = commit or response.headers["x-repo-commit"]
  return response
end

---@class neap.Download
---@field url string
---@field path string where it grows; a later attempt carries on from there
---@field bytes integer? that it should have
---@field show fun(done: integer)

---Adds the rest of the file, or starts again if the server sends all of it.
---@param server neap.Server
---@param job neap.Download
---@param from integer
---@return neap.Response
local function fetch_rest(server, job, from)
  local stream, done
  local function must(ok, problem)
    if not ok then
      check.fail("load", "cannot write %s: %s", job.path, problem:match "[^:]*$":gsub("^ ", ""))
    end
    return ok
  end
  local function receive(bytes, status)
    if status ~= 200 and status ~= 206 then return end
    if not stream then
      done = status == 206 and from or 0
      stream = must(io.open(job.path, status == 206 and "ab" or "wb"))
    end
    must(stream:write(bytes))
    done = done + #bytes
    job.show(done)
  end
  local request = { url = job.url, patience = server.get_seconds, from = from, receive = receive }
  local ok, response = pcall(follow, server, request, function() end)
  if not ok then
    if stream then stream:close() end
    error(response, 0)
  end
  receive("", response.status) -- an empty file has no body
  if stream then must(stream:close()) end
  return response
end

---@param server neap.Server
---@param job neap.Download
---@return string? cause of a failure
function http.download(server, job)
  local failures, most = 0, disk.size(job.path) or 0
  while true do
    local from = disk.size(job.path) or 0
    if from > 0 and from == job.bytes then return nil end
    local response = fetch_rest(server, job, from)
    local status, size = response.status, disk.size(job.path) or 0
    if not response.problem and (status == 200 or status == 206) then
      if not job.bytes or size >= job.bytes then return nil end
      response.problem = ("%.0f of its %.0f bytes came"):format(size, job.bytes)
    elseif status == 416 and from > 0 then -- what was kept is too long to be this file
      os.remove(job.path)
    elseif not (http.is_passing(response) or UNREACHED[response.code]) then
      return http.complaint(response)
    end
    failures, most = size > most and 1 or failures + 1, math.max(most, size)
    if not pause(response, failures) then return http.complaint(response) end
  end
end

return http
