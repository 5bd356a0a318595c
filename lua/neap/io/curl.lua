-- One HTTP request, by libcurl. It follows no redirect and tries once.
local check = require "neap.base.check"
local ffi = require "ffi"
local libraries = require "neap.base.libraries"

ffi.cdef [[
  void *neap_curl_init(void) __asm__("curl_easy_init");
  int neap_curl_set(void *curl, int option, ...) __asm__("curl_easy_setopt");
  int neap_curl_get(void *curl, int subject, ...) __asm__("curl_easy_getinfo");
  int neap_curl_perform(void *curl) __asm__("curl_easy_perform");
  void neap_curl_cleanup(void *curl) __asm__("curl_easy_cleanup");
  const char *neap_curl_strerror(int code) __asm__("curl_easy_strerror");
  void *neap_curl_append(void *list, const char *line) __asm__("curl_slist_append");
  void neap_curl_free_list(void *list) __asm__("curl_slist_free_all");
]]

local OPTIONS = {
  URL = 10002,
  RANGE = 10007,
  ERRORBUFFER = 10010,
  WRITEFUNCTION = 20011,
  USERAGENT = 10018,
  LOW_SPEED_LIMIT = 19,
  LOW_SPEED_TIME = 20,
  HTTPHEADER = 10023,
  NOPROGRESS = 43,
  NOBODY = 44,
  CAINFO = 10065,
  CONNECTTIMEOUT = 78,
  HEADERFUNCTION = 20079,
  CAPATH = 10097,
  BUFFERSIZE = 98,
  NOSIGNAL = 99,
  PROTOCOLS = 181,
  XFERINFOFUNCTION = 20219,
  SUPPRESS_CONNECT_HEADERS = 265,
}
local HTTP_AND_HTTPS, REDIRECT_URL, ERROR_BYTES = 3, 0x100000 + 31, 256
local Receiver = ffi.typeof "size_t (*)(const char *, size_t, size_t)"
local Ticker = ffi.typeof "int (*)(void)"

---@class neap.Request
---@field url string
---@field token string?
---@field patience number the seconds of silence after which it fails
---@field from integer? the first byte that is wanted
---@field receive fun(bytes: string, status: integer)? takes the body; without it, this is a HEAD

---@class neap.Response
---@field status integer? nil if no answer came
---@field headers table<string, string> by lower-case name
---@field location string? the whole URL that a redirect names
---@field code integer libcurl's, which is 0 if the answer came whole
---@field problem string? in words

---@param name string
---@return string?
local function variable(name) return os.getenv(name) ~= "" and os.getenv(name) or nil end

---@param request neap.Request
---@return table<string, any> options by libcurl's names
local function options_for(request)
  local patience = math.ceil(math.min(request.patience, 1e6))
  return {
    URL = request.url,
    PROTOCOLS = HTTP_AND_HTTPS,
    NOBODY = request.receive and 0 or 1,
    RANGE = (request.from or 0) > 0 and ("%.0f-"):format(request.from) or nil,
    USERAGENT = "neap",
    CONNECTTIMEOUT = math.min(patience, 10),
    LOW_SPEED_LIMIT = 1,
    LOW_SPEED_TIME = patience,
    CAINFO = variable "CURL_CA_BUNDLE" or variable "SSL_CERT_FILE",
    CAPATH = variable "SSL_CERT_DIR",
    BUFFERSIZE = 2 ^ 19,
    NOSIGNAL = 1,
    NOPROGRESS = 0,
    SUPPRESS_CONNECT_HEADERS = 1,
  }
end

---@param response neap.Response
---@param line string
local function take_header(response, line)
  local status, name, value = line:match "^HTTP/%S+ (%d+)", line:match "^([%w-]+):%s*(.-)%s*$"
  if status then
    response.status, response.headers = tonumber(status), {}
  end
  if name then response.headers[name:lower()] = value end
end

---An error should not pass through libcurl, so a callback keeps it in `raised`, and ends the transfer.
---@param request neap.Request
---@param response neap.Response
---@param raised any[]
---@return table<string, any> options
local function callbacks_for(request, response, raised)
  local function passes(fn, ...)
    local ok, problem = pcall(fn, ...)
    if not ok then raised[1] = problem end
    return ok
  end
  local function receiver(fn)
    return ffi.cast(
      Receiver,
      function(bytes, _, count)
        return passes(fn, ffi.string(bytes, count), response.status) and count or 0
      end
    )
  end
  return {
    HEADERFUNCTION = receiver(function(line) take_header(response, line) end),
    WRITEFUNCTION = receiver(request.receive),
    -- Running some Lua each second lets Ctrl-C end a wait.
    XFERINFOFUNCTION = ffi.cast(Ticker, function() return 0 end),
  }
end

---@param curl any
---@param handle ffi.cdata*
---@return integer code
local function perform(curl, handle) return (curl.neap_curl_perform(handle)) end
jit.off(perform) -- compiled code may not call back

---@param request neap.Request
---@return neap.Response
return function(request)
  local curl = libraries.open("load", "libcurl")
  local handle = curl.neap_curl_init()
  if handle == nil then check.fail("load", "libcurl cannot start") end
  local response, raised = { headers = {} }, {}
  local callbacks, message =
    callbacks_for(request, response, raised), ffi.new("char[?]", ERROR_BYTES)
  local token = request.token
    and curl.neap_curl_append(nil, "Authorization: Bearer " .. request.token)
  for _, options in ipairs {
    options_for(request),
    callbacks,
    { ERRORBUFFER = message, HTTPHEADER = token },
  } do
    for name, value in pairs(options) do
      curl.neap_curl_set(
        handle,
        OPTIONS[name],
        type(value) == "number" and ffi.cast("long", value) or value
      )
    end
  end
  local ok, code = pcall(perform, curl, handle)
  local location = ffi.new "const char *[1]"
  curl.neap_curl_get(handle, REDIRECT_URL, location)
  response.location = location[0] ~= nil and ffi.string(location[0]) or nil
  curl.neap_curl_cleanup(handle)
  curl.neap_curl_free_list(token)
  for _, callback in pairs(callbacks) do
    callback:free()
  end
  if not ok or raised[1] then error(raised[1] or code, 0) end
  response.code = code
  if code ~= 0 then
    response.problem = ffi.string(message[0] ~= 0 and message or curl.neap_curl_strerror(code))
  end
  return response
end
