-- Asks about files on the web and fetches them, with curl.
local core = require "neap.core"
local shell = require "neap.io.shell"

local http = {}

local CURL = [[
command -v curl >/dev/null || { echo "curl is not installed"; exit 127; }
settings=$1
get() {
  curl -q -K "$settings" --globoff --location --proto =http,https --connect-timeout 10 "$@"
}
]]

local HEAD = CURL .. 'get --silent --show-error --head --max-time 30 --url "$2" 2>&1'

-- One process at a time adds to the partial file, which takes its name only when it is right.
-- Status 33 is a server that cannot resume.
local DOWNLOAD = CURL
  .. [[
url=$2 path=$3 partial=$4 sum=$5 meter=$6
command exec 9>"$partial.lock" || { echo "cannot write $partial.lock"; exit 1; }
flock 9 2>&1 || exit
[ ! -e "$path" ] || exec rm -f -- "$partial.lock"
resume() {
  get "$meter" --show-error --fail --speed-time 120 --speed-limit 1 -C - -o "$partial" --url "$url"
}
[ "$meter" != --silent ] || exec 2>&1
resume || { [ $? = 33 ] && rm -f -- "$partial" && resume; } || exit
if [ -n "$sum" ] && [ "$(sha256sum <"$partial")" != "$sum  -" ]; then
  rm -f -- "$partial"
  echo "its SHA-256 is not the one that the server gave"
  exit 1
fi
sync -- "$partial" 2>&1 && mv -f -- "$partial" "$path" 2>&1 && rm -f -- "$partial.lock"
]]

---The token goes through a private file, since anyone can read a command line.
---@param script string
---@param token string?
---@param ... string
---@return integer status
---@return string output
local function run(script, token, ...)
  local path = os.tmpname()
  local settings = assert(io.open(path, "w"))
  if token then
    settings:write('header = "Authorization: Bearer ', token:gsub('[%c"\\]', ""), '"\n')
  end
  settings:close()
  local ok, status, output = pcall(shell.run, script, path, ...)
  os.remove(path)
  if not ok then error(status, 0) end
  return status, output
end

---@param url string
---@param token string?
---@return integer? status of the last answer, or nil if none came
---@return any headers of all the answers, by lower-case name, the first of each; or the cause
function http.head(url, token)
  local failure, output = run(HEAD, token, url)
  if failure ~= 0 then return nil, output:match "[^\n]*$" end
  local status, headers = nil, {}
  for line in output:gmatch "[^\r\n]+" do
    status = tonumber(line:match "^HTTP/%S+ (%d+)") or status
    local name, value = line:match "^([%w-]+):%s*(.-)%s*$"
    if name then headers[name:lower()] = headers[name:lower()] or value end
  end
  return status, status and headers or "the answer is not HTTP"
end

---@class neap.Download
---@field url string
---@field token string?
---@field path string
---@field partial string where it grows; a later attempt carries on from there
---@field sha256 string?
---@field shows_progress boolean

---@param job neap.Download
---@return string? cause of a failure
function http.download(job)
  local meter = job.shows_progress and core.is_terminal(2) and "--progress-bar" or "--silent"
  local status, output =
    run(DOWNLOAD, job.token, job.url, job.path, job.partial, job.sha256 or "", meter)
  if status ~= 0 then return output ~= "" and output or "curl ended with status " .. status end
end

return http
