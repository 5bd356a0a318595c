-- HTTP on one thread. libmicrohttpd's callbacks only move bytes: whole requests come out of `poll`,
-- and are answered at any later time. A connection that waits for us is suspended, and costs nothing.
local core = require "neap.core"
local ffi = require "ffi"
local microhttpd = require "neap.serve.microhttpd"

local http = {}

local NO, YES, STARTED, COMPLETED, END_OF_STREAM, END_WITH_ERROR = 0, 1, 0, 0, -1, -2
local MOST_POLL_SECONDS = 0.02 -- of moving bytes, before the model has its turn

---@class neap.Connection
---@field handle ffi.cdata*
---@field socket integer
---@field deadline number? by which the client must have sent its headers, or its body
---@field is_suspended boolean?
---@field is_dropped boolean?
---@field exchange neap.Exchange?

---One request and its response.
---@class neap.Exchange
---@field connection neap.Connection
---@field method string
---@field path string
---@field started number
---@field body string? once it has come whole, unless it is over the limit
---@field size integer of the body, as declared or as received
---@field status integer?
---@field is_over boolean? whether it was delivered, or the client is gone
---@field is_delivered boolean?
---@field pieces string[]? of the request's body, while it comes
---@field response { [1]: table<string, string>, [2]: string|ffi.cdata* }? until the daemon takes it
---@field sending string the oldest part of a stream that we hold
---@field sent integer bytes of that
---@field unread string[] the later parts
---@field unread_bytes integer in both
---@field most_unread integer past which the client is dropped
---@field is_finished boolean? whether the stream has all its bytes
local Exchange = {}
Exchange.__index = Exchange

---@class neap.Listener
---@field daemon ffi.cdata*
---@field port integer
---@field options table<string, any>
---@field screen fun(exchange: neap.Exchange)
---@field connections table<number, neap.Connection>
---@field arrived neap.Exchange[]
---@field ended neap.Exchange[]
local Listener = {}
Listener.__index = Listener

-- The callbacks serve all listeners, since a process can make only so many.
local listeners, connections, last_key = {}, {}, 0

---@param pointer ffi.cdata*
---@return number
local function key_of(pointer)
  return tonumber(ffi.cast("uintptr_t", pointer)) --[[@as number]]
end

---@param connection neap.Connection
local function suspend(connection)
  if not connection.is_suspended then microhttpd.suspend(connection.handle) end
  connection.is_suspended = true
end

---@param connection neap.Connection
local function resume(connection)
  if connection.is_suspended then microhttpd.resume(connection.handle) end
  connection.is_suspended = false
end

---@param connection neap.Connection
local function drop(connection)
  connection.is_dropped, connection.deadline = true, nil
  if connection.exchange then connection.exchange.is_over = true end
  microhttpd.hang_up(connection.socket)
  resume(connection)
end

local read_stream = ffi.cast(microhttpd.Reader, function(handle, _, buffer, capacity)
  local connection = connections[key_of(handle)]
  local exchange = connection.exchange
  if connection.is_dropped then return END_WITH_ERROR end
  if exchange.unread_bytes == 0 then
    if exchange.is_finished then return END_OF_STREAM end
    suspend(connection)
    return 0
  end
  if exchange.sent == #exchange.sending then
    exchange.sending, exchange.sent, exchange.unread = table.concat(exchange.unread), 0, {}
  end
  local bytes = exchange.sending:sub(exchange.sent + 1, exchange.sent + tonumber(capacity))
  ffi.copy(buffer, bytes, #bytes)
  exchange.sent, exchange.unread_bytes = exchange.sent + #bytes, exchange.unread_bytes - #bytes
  return #bytes
end)

---@param listener neap.Listener
---@param connection neap.Connection
---@param method string
---@param path string
local function begin(listener, connection, method, path)
  local exchange = setmetatable({
    connection = connection,
    method = method,
    path = path,
    started = core.clock(),
    size = 0,
    pieces = {},
    most_unread = listener.options.unread_bytes,
  }, Exchange)
  connection.exchange = exchange
  connection.deadline = exchange.started + listener.options.idle_seconds
  listener.screen(exchange)
end

---@param listener neap.Listener
---@param exchange neap.Exchange
---@param bytes ffi.cdata*
---@param count integer
local function receive(listener, exchange, bytes, count)
  exchange.size = exchange.size + count
  if exchange.size > listener.options.body_bytes then
    exchange.pieces = {}
  else
    table.insert(exchange.pieces, ffi.string(bytes, count))
  end
end

---@param listener neap.Listener
---@param exchange neap.Exchange
local function arrive(listener, exchange)
  exchange.body = exchange.size <= listener.options.body_bytes and table.concat(exchange.pieces)
    or nil
  exchange.pieces, exchange.connection.deadline = nil, nil
  table.insert(listener.arrived, exchange)
end

-- Called with the headers, with each piece of the body, at its end, and after each resumption.
local function on_request(data, handle, path, method, _, bytes, count)
  local listener, connection = listeners[key_of(data)], connections[key_of(handle)]
  local exchange = connection.exchange
  if connection.is_dropped then return NO end
  if not exchange then
    begin(listener, connection, ffi.string(method), ffi.string(path))
    exchange = connection.exchange
  elseif count[0] > 0 then
    receive(listener, exchange, bytes, tonumber(count[0]) --[[@as integer]])
    count[0] = 0
  elseif not exchange.status then
    if exchange.pieces then arrive(listener, exchange) end
    suspend(connection)
  end
  local response = exchange.response
  exchange.response = nil
  if response and not microhttpd.respond(handle, exchange.status, unpack(response)) then
    return NO
  end
  return YES
end

local CALLBACKS = {
  on_request = ffi.cast(microhttpd.Handler, function(...)
    local ok, result = pcall(on_request, ...) -- an error may not unwind through the library
    return ok and result or NO
  end),

  on_completion = ffi.cast(microhttpd.Notice, function(data, handle, _, cause)
    local listener, connection = listeners[key_of(data)], connections[key_of(handle)]
    local exchange = connection.exchange
    if not exchange then return end
    exchange.is_over, exchange.is_delivered = true, cause == COMPLETED
    connection.exchange, connection.deadline = nil, core.clock() + listener.options.idle_seconds
    table.insert(listener.ended, exchange)
  end),

  on_connection = ffi.cast(microhttpd.Notice, function(data, handle, _, event)
    local listener, key = listeners[key_of(data)], key_of(handle)
    local connection = event == STARTED
        and {
          handle = handle,
          socket = microhttpd.socket(handle),
          deadline = core.clock() + listener.options.idle_seconds,
        }
      or nil
    connections[key], listener.connections[key] = connection, connection
  end),
}

---@param name string
---@return string?
function Exchange:header(name)
  return not self.is_over and microhttpd.header(self.connection.handle, name) or nil
end

---@param status integer
---@param headers table<string, string>
---@param body string? without it, the response is a stream that `write` and `finish` make
function Exchange:respond(status, headers, body)
  if self.is_over then return end
  self.status, self.response = status, { headers, body or read_stream }
  self.sending, self.sent, self.unread, self.unread_bytes = "", 0, {}, 0
  resume(self.connection)
end

---@param bytes string
function Exchange:write(bytes)
  if self.is_over then return end
  if self.unread_bytes > self.most_unread then return drop(self.connection) end
  table.insert(self.unread, bytes)
  self.unread_bytes = self.unread_bytes + #bytes
  resume(self.connection)
end

function Exchange:finish()
  self.is_finished = true
  self:write ""
end

---Waits for work, and drops the clients that hang up. The daemon does not watch a suspended
---connection, and misses a hang-up that comes together with bytes.
---@param seconds number the longest wait
---@return boolean has_work
function Listener:wait(seconds)
  local now, waiting, sockets = core.clock(), {}, {}
  for _, connection in pairs(self.connections) do
    if connection.is_suspended or connection.deadline then
      waiting[#waiting + 1], sockets[#sockets + 1] = connection, connection.socket
      seconds = math.max(0, math.min(seconds, (connection.deadline or math.huge) - now))
    end
  end
  local has_work, gone = microhttpd.wait(self.daemon, sockets, seconds)
  for _, position in ipairs(gone) do
    drop(waiting[position])
  end
  return has_work or #gone > 0
end

---The daemon's own timer starts again at every byte.
function Listener:drop_late()
  local now = core.clock()
  for _, connection in pairs(self.connections) do
    if connection.deadline and connection.deadline <= now then drop(connection) end
  end
end

function Listener:run()
  local limit = core.clock() + MOST_POLL_SECONDS
  repeat
    microhttpd.run(self.daemon)
  until not self:wait(0) or core.clock() > limit
end

---Moves bytes in both directions. It runs before it waits, since a resumption wakes nobody.
---@param seconds number the longest wait for something to happen
function Listener:poll(seconds)
  self:run()
  if seconds > 0 and not (self.arrived[1] or self.ended[1]) and self:wait(seconds) then
    self:run()
  end
  self:drop_late()
end

---@return neap.Exchange[] arrived whole since the last call, to be answered
---@return neap.Exchange[] ended since then
function Listener:take()
  local arrived, ended = self.arrived, self.ended
  self.arrived, self.ended = {}, {}
  return arrived, ended
end

---@return boolean whether any request that came whole is still being answered
function Listener:is_busy()
  for _, connection in pairs(self.connections) do
    if connection.exchange and not connection.exchange.pieces then return true end
  end
  return false
end

function Listener:stop_listening() microhttpd.stop_listening(self.daemon) end

function Listener:close()
  for _, connection in pairs(self.connections) do
    drop(connection)
  end
  microhttpd.stop(self.daemon)
  for key, listener in pairs(listeners) do
    if listener == self then listeners[key] = nil end
  end
end

---@param options table<string, any> see `neap.serve`
---@param screen fun(exchange: neap.Exchange) sees each request's headers, and may respond at once
---@return neap.Listener
function http.listen(options, screen)
  local listener =
    { options = options, screen = screen, connections = {}, arrived = {}, ended = {} }
  last_key = last_key + 1
  listener.daemon, listener.port =
    microhttpd.start(options, CALLBACKS, ffi.cast("void *", last_key))
  listeners[last_key] = listener
  return setmetatable(listener, Listener)
end

return http
