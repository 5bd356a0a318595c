-- libmicrohttpd and the socket calls that go with it. A daemon has no thread: its owner polls it.
local check = require "neap.base.check"
local ffi = require "ffi"
local libraries = require "neap.base.libraries"
local system = require "neap.base.system"

ffi.cdef [[
  void *neap_mhd_start(unsigned flags, uint16_t port, void *policy, void *policy_data,
    void *handler, void *handler_data, ...) __asm__("MHD_start_daemon");
  void neap_mhd_stop(void *daemon) __asm__("MHD_stop_daemon");
  int neap_mhd_quiesce(void *daemon) __asm__("MHD_quiesce_daemon");
  int neap_mhd_run(void *daemon) __asm__("MHD_run");
  int neap_mhd_timeout(void *daemon, unsigned long long *milliseconds) __asm__("MHD_get_timeout");
  void *neap_mhd_daemon_info(void *daemon, int subject, ...) __asm__("MHD_get_daemon_info");
  int *neap_mhd_info(void *connection, int subject, ...) __asm__("MHD_get_connection_info");
  const char *neap_mhd_lookup(void *connection, int kind, const char *name)
    __asm__("MHD_lookup_connection_value");
  void neap_mhd_suspend(void *connection) __asm__("MHD_suspend_connection");
  void neap_mhd_resume(void *connection) __asm__("MHD_resume_connection");
  void *neap_mhd_buffered(size_t size, const char *bytes, int mode)
    __asm__("MHD_create_response_from_buffer");
  void *neap_mhd_streamed(uint64_t size, size_t block, void *reader, void *data, void *release)
    __asm__("MHD_create_response_from_callback");
  int neap_mhd_add_header(void *response, const char *name, const char *value)
    __asm__("MHD_add_response_header");
  int neap_mhd_queue(void *connection, unsigned status, void *response)
    __asm__("MHD_queue_response");
  void neap_mhd_release(void *response) __asm__("MHD_destroy_response");

  typedef struct { int descriptor; short wanted, found; } neap_pollfd;
  int neap_poll(neap_pollfd *watched, unsigned long count, int milliseconds) __asm__("poll");
  int neap_shutdown(int socket, int how) __asm__("shutdown");
  int neap_close_socket(int socket) __asm__("close");
  int neap_inet_pton(int family, const char *text, void *address) __asm__("inet_pton");
  typedef struct {  // sockaddr_in, or sockaddr_in6
    uint16_t family;
    uint8_t port[2], host4[4], host6[16];
    uint32_t scope;
  } neap_sockaddr;
]]

local mhd = libraries.open("serve", "libmicrohttpd")

local USE_IPV6, USE_EPOLL, ALLOW_SUSPEND = 16, 512, 8192 + 1024
local CONNECTION_LIMIT, TIMEOUT, NOTIFY_COMPLETED, ADDRESS, NOTIFY_CONNECTION = 2, 3, 4, 6, 27
local EPOLL_DESCRIPTOR, BOUND_PORT, SOCKET = 3, 6, 6
local HEADER, MUST_COPY, UNKNOWN_SIZE, BLOCK_BYTES = 1, 2, ffi.new("int64_t", -1), 2 ^ 14
local INET, INET6, BOTH_WAYS, POLLIN, POLLRDHUP = 2, 10, 2, 1, 0x2000

local microhttpd = { suspend = mhd.neap_mhd_suspend, resume = mhd.neap_mhd_resume }

---The types of the callbacks.
microhttpd.Handler =
  ffi.typeof "int (*)(void *, void *, const char *, const char *, void *, const char *, size_t *, void *)"
microhttpd.Notice = ffi.typeof "void (*)(void *, void *, void *, int)"
microhttpd.Reader = ffi.typeof "ptrdiff_t (*)(void *, uint64_t, char *, size_t)"

---@param number integer
---@return ffi.cdata* argument for a variadic function
local function int(number) return ffi.new("int", number) end

---@param host string
---@param port integer
---@return any address
local function address_of(host, port)
  local address = ffi.new("neap_sockaddr", INET, { math.floor(port / 256), port % 256 }) --[[@as any]]
  if host:find ":" then address.family = INET6 end
  local target = address.family == INET and address.host4 or address.host6
  if host:find "%z" or ffi.C.neap_inet_pton(address.family, host, target) ~= 1 then
    check.fail("serve", "the host is %s; it must be an IP address", check.describe(host))
  end
  return address
end

---@param options { host: string, port: integer, connections: integer, idle_seconds: integer }
---@param callbacks { on_request: any, on_completion: any, on_connection: any }
---@param data ffi.cdata* a pointer, which each callback gets first
---@return ffi.cdata* daemon
---@return integer port
function microhttpd.start(options, callbacks, data)
  local address = address_of(options.host, options.port)
  local flags = USE_EPOLL + ALLOW_SUSPEND + (address.family == INET6 and USE_IPV6 or 0)
  -- stylua: ignore
  local daemon = mhd.neap_mhd_start(flags, options.port, nil, nil, callbacks.on_request, data,
    int(ADDRESS), address,
    int(CONNECTION_LIMIT), int(options.connections),
    int(TIMEOUT), int(options.idle_seconds),
    int(NOTIFY_COMPLETED), callbacks.on_completion, data,
    int(NOTIFY_CONNECTION), callbacks.on_connection, data,
    int(0))
  if daemon == nil then
    local cause = system.explain(ffi.errno())
    return check.fail(
      "serve",
      "cannot listen on %s, port %d: %s",
      options.host,
      options.port,
      cause
    )
  end
  return daemon, ffi.cast("uint16_t *", mhd.neap_mhd_daemon_info(daemon, BOUND_PORT))[0]
end

---Sleeps until the daemon has work, a peer of `sockets` hangs up, or a signal comes.
---@param daemon ffi.cdata*
---@param sockets integer[]
---@param seconds number the longest wait
---@return boolean has_work
---@return integer[] positions of the sockets whose peers have hung up
function microhttpd.wait(daemon, sockets, seconds)
  local watched, due = ffi.new("neap_pollfd[?]", #sockets + 1), ffi.new "unsigned long long[1]"
  watched[0] = { ffi.cast("int *", mhd.neap_mhd_daemon_info(daemon, EPOLL_DESCRIPTOR))[0], POLLIN }
  for i, socket in ipairs(sockets) do
    watched[i] = { socket, POLLRDHUP }
  end
  local limit = mhd.neap_mhd_timeout(daemon, due) == 1 and tonumber(due[0]) or math.huge
  ffi.C.neap_poll(watched, #sockets + 1, math.min(math.ceil(seconds * 1000), limit, 2 ^ 30))
  local gone = {}
  for i = 1, #sockets do
    gone[#gone + 1] = watched[i].found ~= 0 and i or nil
  end
  return watched[0].found ~= 0 or limit == 0, gone
end

---@param daemon ffi.cdata*
function microhttpd.run(daemon) mhd.neap_mhd_run(daemon) end

---@param daemon ffi.cdata* with no suspended connection
function microhttpd.stop(daemon) mhd.neap_mhd_stop(daemon) end

---@param daemon ffi.cdata*
function microhttpd.stop_listening(daemon)
  local socket = mhd.neap_mhd_quiesce(daemon)
  if socket >= 0 then ffi.C.neap_close_socket(socket) end
end

---@param connection ffi.cdata*
---@return integer
function microhttpd.socket(connection) return mhd.neap_mhd_info(connection, SOCKET)[0] end

---Ends the traffic on a socket. The daemon notices, and closes it.
---@param socket integer
function microhttpd.hang_up(socket) ffi.C.neap_shutdown(socket, BOTH_WAYS) end

---@param connection ffi.cdata*
---@param name string
---@return string?
function microhttpd.header(connection, name)
  local value = mhd.neap_mhd_lookup(connection, HEADER, name)
  return value ~= nil and ffi.string(value) or nil
end

---@param connection ffi.cdata*
---@param status integer
---@param headers table<string, string>
---@param body string|ffi.cdata* its bytes, or a Reader, which gets the connection first
---@return boolean ok
function microhttpd.respond(connection, status, headers, body)
  local response = type(body) == "string" and mhd.neap_mhd_buffered(#body, body, MUST_COPY)
    or mhd.neap_mhd_streamed(UNKNOWN_SIZE, BLOCK_BYTES, body, connection, nil)
  if response == nil then return false end
  for name, value in pairs(headers) do
    mhd.neap_mhd_add_header(response, name, value)
  end
  local ok = mhd.neap_mhd_queue(connection, status, response) == 1
  mhd.neap_mhd_release(response)
  return ok
end

-- Compiled code may not call C that calls Lua.
jit.off(true, true)

return microhttpd
