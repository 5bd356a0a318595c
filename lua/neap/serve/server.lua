-- A server's loop: take requests, advance the engine, write what it made. Then draining and closing.
local Answer = require "neap.serve.answer"
local Engine = require "neap.models.engine"
local check = require "neap.base.check"
local core = require "neap.core"
local devices = require "neap.base.devices"
local generation = require "neap.models.generation"
local http = require "neap.serve.http"
local parts = require "neap.models.parts"
local problem = require "neap.serve.problem"
local routes = require "neap.serve.routes"
local signals = require "neap.train.signals"
local tasks = require "neap.models.tasks"
local turns = require "neap.tokenizer.turns"

local CACHE_TOKENS, REST_SECONDS = 8192, 1
local PROMPT_CHUNK, ENCODER_CHUNK = 128, 512
local SIGNAL_SECONDS = 0.5 -- a signal that comes just before a wait, or to another thread, waits this long

---@class neap.Server
---@field port integer
---@field url string
---@field context integer
---@field options table<string, any>
---@field served neap.Served
---@field device string?
---@field created integer
---@field engine neap.Engine or for an encoder, a `neap.Encoder`
---@field listener neap.Listener? until it closes
---@field answers table<neap.Exchange, neap.Answer> that are under way
---@field notes table<neap.Exchange, string> for the log
---@field worked_at number? when it last had work, unless its spare memory has gone back since
---@field drain_deadline number?
local Server = {}
Server.__index = Server

---Ends a request with an error. The cause of an unforeseen one goes to the log, and not to the client.
---@param server neap.Server
---@param exchange neap.Exchange
---@param cause any
local function fail(server, exchange, cause)
  local answer, found = server.answers[exchange], cause
  if answer then answer:cancel() end
  if not problem.is(cause) then
    found = problem.new("internal_error", nil, "the server failed; its log has the cause")
  end
  server.answers[exchange] = nil
  server.notes[exchange] = found == cause and found.code or problem.printable(tostring(cause))
  if answer and exchange.status then
    answer:write_event(problem.encode(found))
    return exchange:finish()
  end
  Answer.send(exchange, found.status, problem.encode(found), {
    ["Allow"] = found.status == 405 and routes.method(exchange.path) or nil,
    ["Retry-After"] = found.status == 429 and "1" or nil,
    ["WWW-Authenticate"] = found.status == 401 and "Bearer" or nil,
  })
end

---@param server neap.Server
---@param exchange neap.Exchange
---@param fn fun(server: neap.Server, exchange: neap.Exchange) whose errors end only this request
local function attempt(server, exchange, fn)
  local ok, cause = pcall(fn, server, exchange)
  if not ok then fail(server, exchange, cause) end
end

---@param server neap.Server
---@param exchange neap.Exchange
local function advance(server, exchange)
  local answer = server.answers[exchange]
  if exchange.is_over then
    answer:cancel()
  elseif answer:advance() then
    server.notes[exchange] = ("%d + %d tokens"):format(answer.counts.prompt, answer.counts.drawn)
  else
    return
  end
  server.answers[exchange] = nil
end

---@param server neap.Server
---@param exchange neap.Exchange
---@return string
local function log_line(server, exchange)
  local note = server.notes[exchange]
  return ("%s %s %s %.2f s%s%s"):format(
    problem.printable(exchange.method),
    problem.printable(exchange.path),
    exchange.status or "-",
    core.clock() - exchange.started,
    note and ", " .. note or "",
    exchange.is_delivered and "" or ", cut short"
  )
end

---Moves bytes, frees what departed clients held, and starts what has arrived.
---@param server neap.Server
---@param seconds number the longest wait
local function exchange_bytes(server, seconds)
  local listener, log = assert(server.listener), server.options.log
  listener:poll(seconds)
  for exchange in pairs(server.answers) do
    if exchange.is_over then attempt(server, exchange, advance) end
  end
  local arrived, ended = listener:take()
  for _, exchange in ipairs(arrived) do
    if not exchange.is_over then attempt(server, exchange, routes.serve) end
    exchange.body = nil
    if exchange.size > 0 then server.worked_at = core.clock() end
  end
  for _, exchange in ipairs(log and ended or {}) do
    log(log_line(server, exchange))
  end
end

---@param model Module a language model
---@param tok BPE
---@param options table<string, any>
---@return neap.Engine
---@return table served what only it has of a `neap.Served`
local function open_engine(model, tok, options)
  local most = parts.context(model) or math.huge
  if (options.context or 0) > math.min(most, options.cache_tokens or most) then
    local limit = options.context > most and ("the model's %d"):format(most) or "the cache holds"
    check.fail("serve", "a context of %.14g tokens is more than %s", options.context, limit)
  end
  local engine = Engine.new(model, {
    capacity = options.cache_tokens or math.max(CACHE_TOKENS, options.context or 0),
    rows = options.batch,
    chunk = options.chunk or PROMPT_CHUNK,
  })
  local format, ending = turns.format(model, tok)
  return engine,
    {
      template = format and not tok.chat_template and turns.template(tok, format, ending) or nil,
      context = options.context or engine.context,
      defaults = generation.of_model("serve", model),
    }
end

---@param model Module an encoder
---@param tok BPE
---@param options table<string, any>
---@return neap.Encoder
---@return table served
local function open_encoder(model, tok, options)
  if options.cache_tokens then check.fail("serve", "an encoder has no cache_tokens") end
  require("neap.models.pipeline.rows").max_length("serve", model, options.context)
  local embedder = require "neap.models.pipeline.embedder"
  local embed = embedder.new(
    model,
    { tokenizer = tok, max_length = options.context, batch_tokens = options.chunk or ENCODER_CHUNK }
  )
  local served = { context = embed.max_length, dimensions = embedder.probe(embed):size(2) }
  return require("neap.serve.encoder").new(embed, options.batch), served
end

---@param model Module
---@param tok BPE
---@param options table<string, any>
---@return neap.Server
function Server.new(model, tok, options)
  local open = tasks.of(model) == "text-generation" and open_engine or open_encoder
  local embedding, engine, served = parts.weight_of(model.tokens), open(model, tok, options)
  served.name, served.tok, served.vocab = options.name, tok, embedding and #embedding or tok.size
  local server = setmetatable({
    context = served.context,
    options = options,
    created = os.time(),
    engine = engine,
    served = served,
    device = embedding and embedding.device,
    answers = {},
    notes = setmetatable({}, { __mode = "k" }),
  }, Server)
  server.listener = http.listen(options, function(new) attempt(server, new, routes.screen) end)
  server.port = server.listener.port
  local host = options.host:find ":" and "[" .. options.host .. "]" or options.host
  server.url = ("http://%s:%d/v1"):format(host, server.port)
  return server
end

---@return table<string, any>
function Server:status()
  local stats = self.engine:stats()
  return {
    running = stats.running,
    waiting = stats.waiting,
    cache_tokens = stats.capacity,
    free_cache_tokens = stats.capacity and stats.capacity / stats.pages * stats.free_pages,
    tensor_bytes = devices.memory(self.device).live,
  }
end

---Takes new requests, advances the model by one step, and sends what is ready.
---@param seconds number? the longest that it may wait for a client, if it has no work
---@return boolean is_open
function Server:step(seconds)
  seconds = check.argument("step", "the seconds to wait", "amount", seconds or 0)
  if not self.listener then return false end
  local left = (self.drain_deadline or math.huge) - core.clock()
  exchange_bytes(self, next(self.answers) and 0 or math.max(0, math.min(seconds, left)))
  if next(self.answers) then
    self.engine:step()
    self.worked_at = core.clock()
    for exchange in pairs(self.answers) do
      attempt(self, exchange, advance)
    end
  end
  exchange_bytes(self, 0)
  if self.drain_deadline and (left <= 0 or not self.listener:is_busy()) then self:close() end
  return self.listener ~= nil
end

---Takes no more requests. A later `step` closes the server, once it has answered those that it has.
function Server:drain()
  if not self.listener or self.drain_deadline then return end
  self.drain_deadline = core.clock() + self.options.drain_seconds
  self.listener:stop_listening()
end

---Ends the requests under way with an error, and frees the port.
function Server:close()
  if not self.listener then return end
  self:drain()
  for exchange in pairs(self.answers) do
    fail(self, exchange, problem.new("shutting_down", nil, "the server is shutting down"))
  end
  exchange_bytes(self, 0)
  self.listener:close()
  self.listener = nil
end

---Gives a function to call between steps, which starts the collector once Lua's heap has doubled.
---`compile` lengthens the collector's pause while it plans. A cycle that ends then puts off the next
---until the heap is five times as large, and LuaJIT seldom gives that memory back.
---@return fun()
local function pace_collector()
  local last = collectgarbage "count"
  local live = last
  return function()
    local size = collectgarbage "count"
    if size < last then live = size end
    if size > 2 * live then collectgarbage "step" end
    last = size
  end
end

---Serves until SIGINT or SIGTERM, and then drains. When idle, it gives spare memory back.
---@param on_ready function? called once those signals are caught
function Server:run(on_ready)
  signals.catching(function()
    if on_ready then on_ready() end
    local pace = pace_collector()
    repeat
      if signals.pending() then self:drain() end
      pace()
      if self.worked_at and core.clock() > self.worked_at + REST_SECONDS then
        self.worked_at = nil
        devices.empty_cache()
      end
    until not self:step(SIGNAL_SECONDS)
  end)
end

return Server
