local Client = require "spec.support.http_client"
local expect = require "spec.support.expect"
local neap = require "neap"
local small = require "spec.support.small_server"

local TEXT, step_until = "/v1/completions", Client.step_until

local function request(tokens, is_streamed)
  return { prompt = "to", max_tokens = tokens, ignore_eos = true, stream = is_streamed }
end

local function holds(server, running, waiting)
  step_until(server, function()
    local status = server:status()
    return status.running == running and status.waiting == waiting
  end)
end

describe("a server", function()
  local model = small.model(4096)
  local function serving(options, fn) small.serving(model, options, fn) end

  it("needs its key, except for health", function()
    serving({ api_key = "sesame" }, function(server)
      local function status(header) return Client.ask(server, "/v1/models", nil, header).status end
      assert.same({ 401, 200 }, { status(), status "authorization: bearer sesame" })
      for _, guess in ipairs { "", "sesam", "sesamE", "sesamesesame" } do
        assert.equal(401, status("Authorization: Bearer " .. guess))
      end
      assert.equal("invalid_api_key", Client.ask(server, TEXT, request(1)).body.error.code)
      assert.same({ status = "ok" }, Client.ask(server, "/health").body)
    end)
  end)

  it("refuses other routes, other methods and web pages, and logs their text as text", function()
    serving({}, function(server, lines)
      assert.matches("^http://127%.0%.0%.1:%d+/v1$", server.url)
      assert.equal(404, Client.ask(server, "/a%0D%0Ab%1B%FF").status)
      assert.matches("^GET /a%?%?b%?%? 404 [%d.]+ s, unknown_url$", lines[1])
      assert.matches(" 405 .*Allow: POST", Client.ask(server, TEXT).head)
      assert.equal(403, Client.ask(server, TEXT, request(1), "Origin: null").status)
      assert.equal(400, Client.connect(server):write("GET / HTTP/x\r\n\r\n"):response().status)
      assert.equal(200, Client.ask(server, TEXT, request(1)).status)
    end)
  end)

  it("answers requests sent together on one connection, and does not sleep between", function()
    serving({}, function(server)
      local client = Client.connect(server)
        :write(("GET /health HTTP/1.1\r\nHost: a\r\n\r\n"):rep(5))
      local wait = server.listener.wait
      function server.listener:wait(seconds)
        assert(seconds == 0, "it slept")
        return wait(self, 0)
      end
      step_until(
        server,
        function() return client:has_ended() or select(2, client.received:gsub("200 OK", "")) == 5 end
      )
      client:close()
    end)
  end)

  it("limits a body, whether or not its size is declared", function()
    serving({ body_bytes = 2 ^ 16 }, function(server)
      local fitting = '{"prompt":"a"' .. (" "):rep(2 ^ 16 - 14) .. "}"
      assert.equal(200, Client.ask(server, TEXT, fitting).status)
      local head = "POST " .. TEXT .. " HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
      for _, rest in ipairs {
        "Content-Length: 65537\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n10001\r\n" .. fitting .. " \r\n0\r\n\r\n",
      } do
        assert.equal(413, Client.connect(server):write(head .. rest):response().status)
      end
    end)
  end)

  it("limits the queue and the context, and frees the place of a client that leaves", function()
    serving({ batch = 1, queue = 1, context = 4000 }, function(server, lines)
      assert.matches("context of 4000", Client.ask(server, TEXT, request(4000)).body.error.message)
      local long = Client.ask(server, TEXT, { prompt = ("a"):rep(128001) })
      assert.matches("limit of 128000 bytes", long.body.error.message)
      for _, is_streamed in ipairs { false, true } do
        local running = Client.connect(server):send(TEXT, request(3900, is_streamed))
        holds(server, 1, 0)
        local queued = Client.connect(server):send(TEXT, request(3900, is_streamed))
        holds(server, 1, 1)
        assert.matches(" 429 .*Retry%-After", Client.ask(server, TEXT, request(1)).head)
        queued:close()
        holds(server, 1, 0)
        running:close()
        holds(server, 0, 0)
        assert.matches("s, cut short$", lines[#lines])
        assert.matches("s, cut short$", lines[#lines - 1])
        assert.equal(server:status().cache_tokens, server:status().free_cache_tokens)
      end
    end)
  end)

  it("drops a client that dribbles its request, and lets in one that waited", function()
    serving({ connections = 1, idle_seconds = 1 }, function(server)
      local slow = Client.connect(server):write "GET /health HTTP/1.1\r\nA: "
      server:step(0.1)
      local next = Client.connect(server):send "/health"
      step_until(server, function()
        if slow:write("a"):has_ended() then return true end
        assert.is_false(next:has_ended())
        require("neap.base.system").sleep(0.01)
      end)
      assert.same({}, slow:response())
      assert.equal(200, next:response().status)
    end)
  end)

  it("frees the connection of a client that leaves halfway through its request", function()
    serving({ connections = 1 }, function(server)
      local head = "POST " .. TEXT .. " HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"
      Client.connect(server):write(head):close()
      assert.equal(200, Client.ask(server, "/health").status)
    end)
  end)

  it("drops a reader that falls behind, and serves others meanwhile", function()
    serving({ unread_bytes = 2 ^ 16, name = ("a"):rep(2 ^ 16) }, function(server)
      local slow = Client.connect(server, 4096):send(TEXT, request(3900, true))
      holds(server, 1, 0)
      assert.equal(200, Client.ask(server, TEXT, request(2)).status)
      holds(server, 0, 0)
      local response = slow:response()
      assert.is_false(response.is_whole)
      assert.is_true(#response.events < 1000)
    end)
  end)

  it("outlives a model that fails, and keeps the cause in its log", function()
    local broken = small.model()
    small.serving(broken, {}, function(server, lines)
      local weight = broken.norm.weight:detach()
      local sound = weight:clone()
      weight:fill_(0 / 0)
      local response = Client.ask(server, TEXT, request(2))
      assert.same({ 500, "server_error" }, { response.status, response.body.error.type })
      assert.matches("NaN", lines[1])
      assert.equal(
        "internal_error",
        Client.ask(server, TEXT, request(2, true)).events[1].error.code
      )
      weight:copy_(sound)
      assert.equal(200, Client.ask(server, TEXT, request(2)).status)
    end)
  end)

  it("drains: it finishes what it has, and refuses the rest", function()
    serving({ batch = 1 }, function(server)
      local late = Client.connect(server)
      local running = Client.connect(server):send(TEXT, request(40, true))
      local queued = Client.connect(server):send(TEXT, request(5))
      holds(server, 1, 1)
      server:drain()
      assert.equal(503, late:send("/health"):response().status)
      assert.equal("[DONE]", table.remove(running:response().events))
      assert.equal(5, queued:response().body.usage.completion_tokens)
      assert.is_false(server:step())
    end)
  end)

  it("ends what outlasts the drain with an error", function()
    serving({ drain_seconds = 0 }, function(server)
      local streamed = Client.connect(server):send(TEXT, request(3900, true))
      local plain = Client.connect(server):send(TEXT, request(3900))
      holds(server, 2, 0)
      server:drain()
      assert.is_false(server:step())
      assert.equal("shutting_down", table.remove(streamed:response().events).error.code)
      assert.equal(503, plain:response().status)
    end)
  end)

  it("says why it cannot start", function()
    serving({}, function(server)
      for message, options in pairs {
        ["already in use"] = { port = server.port },
        ["must be an IP address"] = { host = "not an address" },
        ["the most is 65535"] = { port = 65536 },
        ["not empty"] = { api_key = "" },
        ["more than the model's 4096"] = { context = 4097 },
        ["more than the cache holds"] = { context = 200, cache_tokens = 128 },
      } do
        expect.error(function() neap.serve(model, small.tok, options) end, message)
      end
    end)
  end)
end)
