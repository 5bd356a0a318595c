-- A model hub on loopback. It prints its port and its process, and serves the files of FOLDER as
-- owner/model, and owner/renamed by a redirect. Each request is a line of FOLDER/log. These files
-- there steer it:
--   commit   the commit that main names
--   store    the address to which weights are redirected, in place of its own
--   faults   lines of "METHOD PATTERN FAULT". Each befalls one request whose path matches, and is
--            a status, "drop", "cut", "damaged" or "whole", which ignores a range.
-- usage: luajit spec/support/hub_server.lua FOLDER
local ffi = require "ffi"
local files = require "spec.support.files"
local process = require "spec.support.process"

ffi.cdef [[
  typedef struct { uint16_t family; uint8_t port[2], host[4], zero[8]; } Address;
  int socket(int, int, int), bind(int, Address *, int), listen(int, int), close(int), alarm(int);
  int accept(int, void *, void *), getsockname(int, Address *, int *), getpid(void);
  long recv(int, void *, size_t, int), send(int, const void *, size_t, int);
]]
local C, INET, STREAM, NO_SIGNAL = ffi.C, 2, 1, 0x4000
local folder = arg[1]

local function read(name) return io.open(folder .. name) and files.read(folder .. name) end

local function take_fault(method, path)
  local fault
  local rest = (read "faults" or ""):gsub("(%u+) (%S+) (%w+)\n?", function(wanted, pattern, what)
    if fault or wanted ~= method or not path:find(pattern) then return nil end
    fault = what
    return ""
  end)
  if fault then files.write(folder .. "faults", rest) end
  return fault
end

local function tag_of(name, command)
  return process.shell(command .. ' <"$1"', folder .. name):match "%x+"
end

local function respond(path, from, fault)
  if tonumber(fault) then return fault, "Retry-After: 0\r\n", "not now" end
  local renamed = path:match "^/owner/renamed(/.*)"
  if renamed then return 307, "Location: /owner/model" .. renamed .. "\r\n", "moved" end
  local name, stored =
    path:match "^/owner/model/resolve/[^/]+/(%w[%w._/-]*)$", path:match "^/store/(%w[%w._/-]*)$"
  local body = (name or stored) and read(name or stored)
  local headers = name and "X-Repo-Commit: " .. read "commit" .. "\r\n" or ""
  if not body then return 404, headers, "" end
  if name and name:find "%.safetensors$" then -- as the real hub does, it points to large files
    local format = '%sX-Linked-ETag: "%s"\r\nX-Linked-Size: %d\r\nLocation: %s/store/%s\r\n'
    return 302,
      format:format(headers, tag_of(name, "sha256sum"), #body, read "store" or "", name),
      "found"
  end
  if name then headers = headers .. ('ETag: W/"%s"\r\n'):format(tag_of(name, "sha1sum")) end
  if fault == "damaged" then body = body:sub(1, -5) .. "oops" end
  if not from or fault == "whole" then return 200, headers, body end
  if from >= #body then return 416, "", "" end
  return 206,
    ("Content-Range: bytes %d-%d/%d\r\n"):format(from, #body - 1, #body),
    body:sub(from + 1)
end

local listener, address = C.socket(INET, STREAM, 0), ffi.new("Address", INET, {}, { 127, 0, 0, 1 })
assert(C.bind(listener, address, 16) == 0 and C.listen(listener, 8) == 0)
C.getsockname(listener, address, ffi.new("int[1]", 16))
print(256 * address.port[0] + address.port[1], C.getpid())
io.flush()
C.alarm(120)

local buffer = ffi.new "char[8192]"
while true do
  local client = C.accept(listener, nil, nil)
  local request = ffi.string(buffer, math.max(tonumber(C.recv(client, buffer, 8192, 0)) or 0, 0))
  local method, path = request:match "^(%u+) (%S+)"
  local from, token = request:match "\nRange: bytes=(%d+)", request:match "Bearer ([^\r]*)"
  local line = ("%s %s %s %s\n"):format(method, path, from or "-", token or "-")
  files.write(folder .. "log", (read "log" or "") .. line)
  local fault = take_fault(method, path)
  local status, headers, body = respond(path, tonumber(from), fault)
  local reply = ("HTTP/1.1 %s -\r\nConnection: close\r\nContent-Length: %d\r\n%s\r\n"):format(
    status,
    #body,
    headers
  )
  reply = reply .. (method == "GET" and body:sub(1, fault == "cut" and 1000 or -1) or "")
  if fault ~= "drop" then C.send(client, reply, #reply, NO_SIGNAL) end
  C.close(client)
  collectgarbage()
end
