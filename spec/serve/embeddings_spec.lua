local Client = require "spec.support.http_client"
local base64 = require "neap.serve.base64"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local neap = require "neap"
local small = require "spec.support.small_encoder"
local small_server = require "spec.support.small_server"

local PATH, TEXTS = "/v1/embeddings", { "to be or not", "is", "that is" }

describe("/v1/embeddings", function()
  local model, embed, server

  local function open(options)
    model = small.pooled()
    embed = neap.models.embedder(model, { tokenizer = small.tok })
    server = neap.serve(model, small.tok, options)
  end
  after_each(function() server:close() end)

  local function vectors(response)
    local found = {}
    for i, entry in ipairs(response.body.data) do
      assert.same({ "embedding", i - 1 }, { entry.object, entry.index })
      found[i] = entry.embedding
    end
    return found
  end

  local function many(count)
    local texts = {}
    for i = 1, count do
      texts[i] = TEXTS[i % 3 + 1]
    end
    return { input = texts }
  end

  it("takes strings and ids from 0, and counts their tokens", function()
    open { name = "tiny" }
    local response = Client.ask(server, PATH, { input = TEXTS, model = "tiny" })
    expect.close(vectors(response), embed(TEXTS))
    assert.same({ prompt_tokens = 13, total_tokens = 13 }, response.body.usage)
    local ids = (small.ids "is" - 1):totable()
    for _, input in ipairs { "is", ids, ids[1] } do
      expect.close(vectors(Client.ask(server, PATH, { input = input })), embed { "is" })
    end
    assert.equal(8, Client.ask(server, "/v1/models").body.data[1].max_model_len)
  end)

  it("shortens vectors, and writes them in base64", function()
    open()
    local floats = vectors(Client.ask(server, PATH, { input = "is", dimensions = 4 }))
    expect.close(floats, embed({ "is" }, { dimensions = 4 }))
    local body = { input = "is", dimensions = 4, encoding_format = "base64" }
    local bytes = ffi.string(ffi.new("float[4]", floats[1]), 16)
    assert.same({ base64(bytes) }, vectors(Client.ask(server, PATH, body)))
    assert.same({ "Zg==", "Zm8=", "+/8A" }, { base64 "f", base64 "fo", base64 "\251\255\0" })
  end)

  it("gives OpenAI's errors", function()
    open()
    for _, case in ipairs {
      { { input = { "is", ("to "):rep(7) } }, "context_length_exceeded", "input[1]" },
      { { input = { 1, 1, 1, 1, 1, 1, 1, 1, 1 } }, "context_length_exceeded" },
      { { input = { 24 } }, "invalid_value", "from 0 to 23" },
      { { input = "" }, "invalid_value" },
      { '{"input": []}', "invalid_value" },
      { '{"input": ["a", null]}', "invalid_value" },
      { { input = true }, "invalid_value" },
      { many(2049), "invalid_value", "2048" },
      { { input = "is", dimensions = 11 }, "invalid_value", "have 10" },
      { { input = "is", encoding_format = "hex" }, "invalid_value" },
      { { input = "is", stream = true }, "unknown_parameter" },
      { { input = "is", model = "other" }, "model_not_found" },
      { { user = "a" }, "missing_required_parameter" },
    } do
      local found = Client.ask(server, PATH, case[1]).body.error
      assert.equal(case[2], found.code)
      assert.matches(case[3] or "", found.message, 1, true)
    end
    assert.matches(PATH, Client.ask(server, "/v1/completions", { prompt = "a" }).body.error.message)
    small_server.serving(small_server.model(), {}, function(other)
      local response = Client.ask(other, PATH, { input = "a" })
      assert.same({ 404, "model_not_supported" }, { response.status, response.body.error.code })
    end)
    local classifier = small.model("Bert", { labels = 2 })
    expect.error(function() neap.serve(classifier, small.tok) end, "neap classify")
  end)

  it("fails only the request whose vector is NaN", function()
    open()
    model.tokens.weight:detach()[small.tok:id "is"] = 0 / 0
    local bad, good = Client.connect(server), Client.connect(server)
    bad:send(PATH, { input = "is" })
    good:send(PATH, { input = "to" })
    assert.same({ 500, 200 }, { bad:response().status, good:response().status })
  end)

  it("answers a small request beside a large one, which a drain then finishes", function()
    open { chunk = 6, batch = 1, queue = 1 }
    local large = Client.connect(server):send(PATH, many(60))
    Client.step_until(server, function() return server:status().running == 1 end)
    expect.close(vectors(Client.ask(server, PATH, { input = TEXTS })), embed(TEXTS))
    assert.equal(1, server:status().running)
    local leaving = Client.connect(server):send(PATH, many(2000))
    Client.step_until(server, function() return server:status().waiting == 1 end)
    assert.equal(429, Client.ask(server, PATH, { input = "is" }).status)
    leaving:close()
    server:drain()
    expect.close(vectors(large:response()), embed(many(60).input))
    assert.is_false(server:step())
  end)

  it("ends a large request when a drain runs out of time", function()
    open { chunk = 6, drain_seconds = 0 }
    local large = Client.connect(server):send(PATH, many(200))
    Client.step_until(server, function() return server:status().running == 1 end)
    server:drain()
    assert.equal("shutting_down", large:response().body.error.code)
  end)
end)
