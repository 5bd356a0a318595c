-- A model hub on loopback. It prints its port, and serves the files of FOLDER as owner/model until
-- it is asked for /quit. Each request is a line of FOLDER/log. FOLDER/fault may hold "cut",
-- "damaged" or "busy", which befalls the weights.
-- usage: luajit spec/support/hub_server.lua FOLDER
local ffi = require "ffi"
local files = require "spec.support.files"

ffi.cdef [[
  typedef struct { uint16_t family; uint8_t port[2], host[4], zero[8]; } Address;
  int socket(int, int, int), bind(int, Address *, int), listen(int, int), close(int), alarm(int);
  int accept(int, void *, void *), getsockname(int, Address *, int *);
  long recv(int, void *, size_t, int), send(int, const void *, size_t, int);
]]
local C, INET, STREAM, NO_SIGNAL = ffi.C, 2, 1, 0x4000
local folder, COMMIT = arg[1], ("c0ffee12"):rep(5)

local function read(name) return io.open(folder .. name) and files.read(folder .. name) end

local function respond(method, path, from)
  local name = path:match "^/owner/model/resolve/[^/]+/([%w._-]+)$"
  local is_stored = path == "/store/model.safetensors"
  local body, fault = (name or is_stored) and read(name or "model.safetensors"), read "fault"
  local headers = name and "X-Repo-Commit: " .. COMMIT .. "\r\n" or ""
  if not body then return "404 Not Found", headers, "" end
  if name == "model.safetensors" then -- as the real hub does, it points to large files
    if fault == "busy" then return "503 Busy", "", "" end
    headers = headers .. ('X-Linked-ETag: "%s"\r\n'):format(read "sha256")
    return "302 Found", headers .. "Location: /store/model.safetensors\r\n", ""
  end
  if is_stored and fault == "damaged" then body = body:sub(1, -5) .. "oops" end
  local is_cut = is_stored and fault == "cut" and method == "GET"
  if not from then return "200 OK", headers, body, is_cut and 1000 end
  local range = ("Content-Range: bytes %d-%d/%d\r\n"):format(from, #body - 1, #body)
  return "206 Partial Content", range, body:sub(from + 1)
end

local listener, address = C.socket(INET, STREAM, 0), ffi.new("Address", INET, {}, { 127, 0, 0, 1 })
assert(C.bind(listener, address, 16) == 0 and C.listen(listener, 8) == 0)
C.getsockname(listener, address, ffi.new("int[1]", 16))
print(256 * address.port[0] + address.port[1])
io.flush()
C.alarm(120)

local buffer = ffi.new "char[8192]"
repeat
  local client = C.accept(listener, nil, nil)
  local request = ffi.string(buffer, math.max(tonumber(C.recv(client, buffer, 8192, 0)) or 0, 0))
  local method, path = request:match "^(%u+) (%S+)"
  local from, token = request:match "\nRange: bytes=(%d+)", request:match "Bearer ([^\r]*)"
  local line = ("%s %s %s %s\n"):format(method, path, from or "-", token or "-")
  files.write(folder .. "log", (read "log" or "") .. line)
  local status, headers, body, cut = respond(method, path, tonumber(from))
  local reply = ("HTTP/1.1 %s\r\nConnection: close\r\nContent-Length: %d\r\n%s\r\n"):format(
    status,
    #body,
    headers
  )
  reply = reply .. (method == "GET" and body:sub(1, cut or -1) or "")
  C.send(client, reply, #reply, NO_SIGNAL)
  C.close(client)
until path == "/quit"
