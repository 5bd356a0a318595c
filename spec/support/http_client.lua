-- A client of a server in the same process. It never blocks: while it waits, it steps the server.
local ffi = require "ffi"
local json = require "neap.io.json"

if not pcall(ffi.typeof, "spec_address") then
  ffi.cdef [[
    typedef struct { uint16_t family; uint8_t port[2], host[4], zero[8]; } spec_address;
    int spec_socket(int, int, int) __asm__("socket");
    int spec_connect(int, spec_address *, int) __asm__("connect");
    int spec_set(int, int, int, int *, int) __asm__("setsockopt");
    long spec_send(int, const char *, size_t, int) __asm__("send");
    long spec_recv(int, void *, size_t, int) __asm__("recv");
    int spec_close(int) __asm__("close");
  ]]
end
local C, INET, STREAM, NO_WAIT, NO_SIGNAL, EAGAIN = ffi.C, 2, 1, 0x40, 0x4000, 11
local SOCKET_LEVEL, RECEIVE_BUFFER = 1, 8
local buffer = ffi.new "char[65536]"

local Client = {}
Client.__index = Client

-- `window` is how many bytes the system takes in for a client that does not read.
function Client.connect(server, window)
  local port, socket = server.port, C.spec_socket(INET, STREAM, 0)
  if window then C.spec_set(socket, SOCKET_LEVEL, RECEIVE_BUFFER, ffi.new("int[1]", window), 4) end
  local address = ffi.new(
    "spec_address",
    INET,
    { math.floor(port / 256), port % 256 },
    { 127, 0, 0, 1 }
  )
  assert(C.spec_connect(socket, address, 16) == 0)
  return setmetatable({ server = server, socket = socket, received = "" }, Client)
end

function Client:write(bytes)
  while #bytes > 0 do
    local count = tonumber(C.spec_send(self.socket, bytes, #bytes, NO_WAIT + NO_SIGNAL))
    if count < 0 and ffi.errno() ~= EAGAIN then break end
    if count < 0 then self.server:step() end
    bytes = bytes:sub(math.max(count, 0) + 1)
  end
  return self
end

-- With a body, which is a table or its text, this is a POST.
function Client:send(path, body, headers)
  body = type(body) == "table" and json.encode(body) or body
  return self:write(
    ("%s %s HTTP/1.1\r\nHost: spec\r\nConnection: close\r\n%s%s\r\n%s"):format(
      body and "POST" or "GET",
      path,
      headers and headers .. "\r\n" or "",
      body and ("Content-Length: %d\r\n"):format(#body) or "",
      body or ""
    )
  )
end

-- Takes what has come, and says whether the server has hung up.
function Client:has_ended()
  while true do
    local count = tonumber(C.spec_recv(self.socket, buffer, 65536, NO_WAIT))
    if count <= 0 then return count == 0 or ffi.errno() ~= EAGAIN end
    self.received = self.received .. ffi.string(buffer, count)
  end
end

function Client.step_until(server, is_met)
  for _ = 1, 5000 do
    if is_met() then return end
    server:step(0.005)
  end
  error "the server never got there"
end

function Client:close() C.spec_close(self.socket) end

local function unchunk(body)
  local pieces, at = {}, 1
  while true do
    local size, start = body:match("^(%x+)\r\n()", at)
    if not size or size == "0" then return table.concat(pieces), size ~= nil end
    pieces[#pieces + 1] = body:sub(start, start + tonumber(size, 16) - 1)
    at = start + tonumber(size, 16) + 2
  end
end

-- Gives the status, the head, and the decoded body or a stream's events.
function Client:response()
  Client.step_until(self.server, function() return self:has_ended() end)
  self:close()
  local head, body = self.received:match "^(.-\r\n)\r\n(.*)$"
  if not head then return {} end
  local response = { status = tonumber(head:match " (%d+)"), head = head }
  if not head:find "text/event%-stream" then
    response.body = json.decode(body)
    return response
  end
  body, response.is_whole = unchunk(body)
  response.events = {}
  for data in body:gmatch "data: ([^\n]*)\n\n" do
    table.insert(response.events, json.decode(data) or data)
  end
  return response
end

function Client.ask(server, ...) return Client.connect(server):send(...):response() end

return Client
