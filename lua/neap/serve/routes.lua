-- Which requests are let in, and what each route does.
local Answer = require "neap.serve.answer"
local bit = require "bit"
local fields = require "neap.serve.fields"
local json = require "neap.io.json"
local order = require "neap.serve.order"
local problem = require "neap.serve.problem"

local routes = {}

---Takes a time that depends on the length of the guess alone.
---@param guess string
---@param key string
---@return boolean
local function is_key(guess, key)
  local difference = bit.bxor(#guess, #key)
  for i = 1, #guess do
    difference = bit.bor(difference, bit.bxor(guess:byte(i), key:byte((i - 1) % #key + 1)))
  end
  return difference == 0
end

---@param server neap.Server
---@param exchange neap.Exchange
---@return boolean
local function is_trusted(server, exchange)
  local scheme, guess = (exchange:header "Authorization" or ""):match "^(%a+) +(%S+)"
  local key = server.options.api_key
  return not key or scheme ~= nil and scheme:lower() == "bearer" and is_key(guess, key)
end

---@param server neap.Server
---@param name string?
local function check_model(server, name)
  if name and name ~= server.served.name then
    local message = "this server's model is '%s', not '%s'"
    problem.raise("model_not_found", "model", message, server.served.name, name)
  end
end

---@param server neap.Server
---@return table
local function describe_model(server)
  return {
    id = server.served.name,
    object = "model",
    created = server.created,
    owned_by = "neap",
    max_model_len = server.served.context,
  }
end

---@param kind "text"|"chat"
---@return function
local function completion(kind)
  return function(server, exchange)
    local given = fields.read(kind, exchange.body)
    check_model(server, given.model)
    local most, status = server.options.batch + server.options.queue, server:status()
    local prompts, count = order.measure(given, most)
    if status.running + status.waiting + count > most then
      problem.raise("queue_full", nil, "the server holds its limit of %d choices; try again", most)
    end
    local choices = order.choices(given, prompts, server.served)
    server.answers[exchange] = Answer.new(exchange, given, choices, server.served)
    server.answers[exchange]:start(server.engine)
  end
end

---@param server neap.Server
---@param exchange neap.Exchange
local function embeddings(server, exchange)
  local given = fields.read("embedding", exchange.body)
  check_model(server, given.model)
  local most, status = server.options.batch + server.options.queue, server.engine:stats()
  if status.running + status.waiting >= most then
    problem.raise("queue_full", nil, "the server holds its limit of %d requests; try again", most)
  end
  local request = require("neap.serve.embedding").new(exchange, given, server.served)
  server.answers[exchange] = request --[[@as any]]
  server.engine:add(request --[[@as any]])
end

---@class neap.Route
---@field method string
---@field serve fun(server: neap.Server, exchange: neap.Exchange): table? gives the body, or starts an Answer
---@field is_public boolean?
---@field embeds boolean? whether its model must be an encoder, or must not

local ONE_MODEL = "/v1/models/"

---@type table<string, neap.Route>
local ROUTES = {
  ["/health"] = {
    method = "GET",
    is_public = true,
    serve = function(server, exchange)
      local body = is_trusted(server, exchange) and server:status() or {}
      body.status = "ok"
      return body
    end,
  },
  ["/v1/models"] = {
    method = "GET",
    serve = function(server) return { object = "list", data = { describe_model(server) } } end,
  },
  [ONE_MODEL] = {
    method = "GET",
    serve = function(server, exchange)
      check_model(server, exchange.path:sub(#ONE_MODEL + 1))
      return describe_model(server)
    end,
  },
  ["/v1/completions"] = { method = "POST", serve = completion "text", embeds = false },
  ["/v1/chat/completions"] = { method = "POST", serve = completion "chat", embeds = false },
  ["/v1/embeddings"] = { method = "POST", serve = embeddings, embeds = true },
}

---@param path string
---@return neap.Route?
local function find(path) return ROUTES[path:sub(1, #ONE_MODEL) == ONE_MODEL and ONE_MODEL or path] end

---@param path string
---@return string? method that the route takes
function routes.method(path) return (find(path) or {}).method end

---Raises a problem if a request is to be refused for its headers or its size.
---@param server neap.Server
---@param exchange neap.Exchange
function routes.screen(server, exchange)
  local route, options, path = find(exchange.path), server.options, exchange.path
  local method = exchange.method == "HEAD" and "GET" or exchange.method
  local size = math.max(tonumber(exchange:header "Content-Length" or "") or 0, exchange.size)
  if not (route and route.is_public or is_trusted(server, exchange)) then
    problem.raise(
      "invalid_api_key",
      nil,
      "send this server's API key as 'Authorization: Bearer KEY'"
    )
  elseif not options.api_key and exchange:header "Origin" then
    problem.raise("origin_not_allowed", nil, "web pages may use only a server that has an API key")
  elseif not route then
    problem.raise("unknown_url", nil, "there is no route %s", path)
  elseif route.embeds == (server.served.dimensions == nil) then
    local own = route.embeds and "/v1/chat/completions and /v1/completions" or "/v1/embeddings"
    problem.raise("model_not_supported", "model", "this server's model answers only %s", own)
  elseif method ~= route.method then
    problem.raise("method_not_allowed", nil, "%s takes %s", path, route.method)
  elseif size > options.body_bytes then
    problem.raise(
      "request_too_large",
      nil,
      "the body is over the limit of %d bytes",
      options.body_bytes
    )
  elseif server.drain_deadline then
    problem.raise("shutting_down", nil, "the server is shutting down")
  end
end

---@param server neap.Server
---@param exchange neap.Exchange which has come whole
function routes.serve(server, exchange)
  routes.screen(server, exchange)
  local body = assert(find(exchange.path)).serve(server, exchange)
  if body then Answer.send(exchange, 200, json.encode(body)) end
end

return routes
