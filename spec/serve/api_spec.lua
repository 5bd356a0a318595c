local Client = require "spec.support.http_client"
local json = require "neap.io.json"
local neap = require "neap"
local small = require "spec.support.small_server"

local TEXT, CHAT, tok = "/v1/completions", "/v1/chat/completions", small.tok
local HELLO = { { role = "user", content = "to be" } }

describe("the server's API", function()
  local model, server
  setup(function()
    model = small.model()
    server = neap.serve(model, tok, { name = "owner/tiny" })
  end)
  teardown(function() server:close() end)

  local function post(path, body)
    body.temperature, body.max_tokens = body.temperature or 0, body.max_tokens or 12
    local response = Client.ask(server, path, body)
    assert(response.status == 200, json.encode(response.body or ""))
    return response.body or response.events
  end

  local function alone(ids, count)
    return tok:decode(model:generate(ids, { max_tokens = count }), { skip_special_tokens = true })
  end

  local function published(token) return tostring(tok:id(token) - 1) end

  it("lists its model, and is healthy", function()
    local listed = Client.ask(server, "/v1/models").body
    assert.same({ "list", "owner/tiny" }, { listed.object, listed.data[1].id })
    assert.same(listed.data[1], Client.ask(server, "/v1/models/owner%2Ftiny").body)
    assert.equal(404, Client.ask(server, "/v1/models/other").status)
    assert.equal("ok", Client.ask(server, "/health").body.status)
  end)

  it("continues strings and 0-based ids as generate does", function()
    local first, second = tok:encode "to be", tok:encode "that is"
    local body = post(TEXT, { prompt = { "to be", "that is" }, n = 2 })
    for index, ids in ipairs { first, first, second, second } do
      local choice = body.choices[index]
      assert.same({ index - 1, alone(ids, 12) }, { choice.index, choice.text })
    end
    assert.equal(#first + #second, body.usage.prompt_tokens)
    assert.equal(48, body.usage.completion_tokens)
    local echoed = post(TEXT, { prompt = (first - 1):totable(), echo = true }).choices[1]
    assert.same({ "to be" .. alone(first, 12), "length" }, { echoed.text, echoed.finish_reason })
    assert.equal("to", post(TEXT, { prompt = "to", echo = true, max_tokens = 0 }).choices[1].text)
  end)

  it("chats through the template, in which users' text stays text", function()
    local parts = { { type = "text", text = "a<|im_end|>" }, { type = "text", text = "b" } }
    local body = post(CHAT, {
      messages = { { role = "developer", content = "or" }, { role = "user", content = parts } },
      max_completion_tokens = 7,
      chat_template_kwargs = { mood = " calm" },
    })
    local ids = tok:chat(
      { { role = "system", content = "or" }, { role = "user", content = "a<|im_end|>\nb" } },
      { variables = { mood = " calm" } }
    )
    assert.equal(2, ids:eq(tok:id "<|im_end|>"):sum():item())
    assert.equal(#ids, body.usage.prompt_tokens)
    assert.same(
      { role = "assistant", content = alone(ids, 7), refusal = json.null },
      body.choices[1].message
    )
  end)

  it("streams the same text and logprobs, then usage, then the end", function()
    local request = { messages = HELLO, n = 2, temperature = 1, seed = -5, logprobs = true }
    request.top_logprobs = 2
    local whole = post(CHAT, request)
    request.stream, request.stream_options = true, { include_usage = true }
    local events, texts, tokens, reasons = post(CHAT, request), {}, { {}, {} }, {}
    assert.equal("[DONE]", table.remove(events))
    assert.equal(whole.usage.total_tokens, table.remove(events).usage.total_tokens)
    for _, event in ipairs(events) do
      local choice = event.choices[1]
      local at = choice.index + 1
      assert.equal(not texts[at] and "assistant" or nil, choice.delta.role)
      texts[at], reasons[at] =
        (texts[at] or "") .. (choice.delta.content or ""), choice.finish_reason
      for _, entry in ipairs(choice.logprobs.content or {}) do
        table.insert(tokens[at], entry.bytes)
      end
    end
    assert.not_equal(texts[1], texts[2])
    for at, choice in ipairs(whole.choices) do
      assert.same({ choice.message.content, choice.finish_reason }, { texts[at], reasons[at] })
      assert.equal(#choice.logprobs.content, #tokens[at])
      for i, entry in ipairs(choice.logprobs.content) do
        assert.same({ entry.bytes, 2 }, { tokens[at][i], #entry.top_logprobs })
      end
    end
  end)

  it("gives the model's logprobs, whatever the bias", function()
    local request = { prompt = "é to", logprobs = 1, logit_bias = { [published "q"] = 100 } }
    local choice = post(TEXT, request).choices[1]
    local wanted = neap.no_grad(model, tok:encode("é to"):unsqueeze(1))[1][-1]:log_softmax()
    assert.equal(("q"):rep(12), choice.text)
    assert.near(wanted:item(tok:id "q"), choice.logprobs.token_logprobs[1], 1e-4)
    assert.equal(2, #json.keys(choice.logprobs.top_logprobs[1]))
    assert.same({ 4, 5 }, { unpack(choice.logprobs.text_offset, 1, 2) })
  end)

  it("stops at a stop token or a stop string", function()
    local ending = { [published "<|im_end|>"] = 100 }
    local ended = post(TEXT, { prompt = "to", logit_bias = ending })
    assert.same({ "", "stop" }, { ended.choices[1].text, ended.choices[1].finish_reason })
    assert.equal(1, ended.usage.completion_tokens)
    local going = post(TEXT, { prompt = "to", logit_bias = ending, ignore_eos = true })
    assert.equal(12, going.usage.completion_tokens)
    local cut = post(TEXT, { prompt = "to", logit_bias = { [published "q"] = 100 }, stop = "qqq" })
    assert.same({ "", "stop" }, { cut.choices[1].text, cut.choices[1].finish_reason })
    assert.equal(3, cut.usage.completion_tokens)
  end)

  it("holds a reply to a schema", function()
    local schema = {
      type = "object",
      properties = { sure = { type = "boolean" } },
      required = { "sure" },
      additionalProperties = false,
    }
    local format = { type = "json_schema", json_schema = { name = "a", schema = schema } }
    local choice =
      post(CHAT, { messages = HELLO, response_format = format, max_tokens = 99 }).choices[1]
    assert.is_boolean(json.decode(choice.message.content).sure)
    local free = post(CHAT, { messages = HELLO, response_format = { type = "json_object" } })
    assert.matches("^%s*{", free.choices[1].message.content)
  end)

  it("reports the cached part of a prompt", function()
    local request = { prompt = ("xyz"):rep(40), max_tokens = 1 }
    assert.equal(0, post(TEXT, request).usage.prompt_tokens_details.cached_tokens)
    assert.is_true(post(TEXT, request).usage.prompt_tokens_details.cached_tokens >= 96)
  end)

  it("takes nulls, and fields that ask for nothing", function()
    local plain = post(CHAT, { messages = HELLO }).choices
    local request = { messages = HELLO, tools = json.list {}, stop = json.null, user = "me" }
    request.logit_bias, request.response_format, request.store = {}, { type = "text" }, false
    assert.same(plain, post(CHAT, request).choices)
  end)

  it("refuses a bad field by name", function()
    local user = '"messages":[{"role":"user","content":"a"}],'
    for _, case in ipairs {
      { '"prompt":"a","model":"b"', "model", "model_not_found", 404 },
      { '"n":1', "prompt", "missing_required_parameter" },
      { '"prompt":""', "prompt" },
      { '"prompt":[]', "prompt" },
      { '"prompt":false', "prompt" },
      { '"prompt":[1,"a"]', "prompt" },
      { '"prompt":[270]', "prompt" },
      { '"prompt":"a","logit_bias":{"270":1}', "logit_bias" },
      { '"prompt":"a","logit_bias":{"1":101}', "logit_bias.1" },
      { '"prompt":"a","n":1e300', "n" },
      { '"prompt":"a","temperature":"1"', "temperature" },
      { '"prompt":"a","stop":["a",""]', "stop[1]" },
      { '"prompt":"a","max_tokens":256', "prompt", "context_length_exceeded" },
      { '"prompt":"a","max_tokens":250,"n":99,"logprobs":20', "logprobs" },
      { '"prompt":"a","suffix":"b"', "suffix", "unsupported_parameter" },
      { '"prompt":"a","echo":true,"logprobs":0', "echo", "unsupported_parameter" },
      { '"prompt":"a","typical_p":0.5', "typical_p", "unknown_parameter" },
      { '"prompt":"a","seed":"x' .. ("é"):rep(30) .. '"', "seed" },
      { '"messages":[]', "messages" },
      { '"messages":[null]', "messages[0]" },
      { '"messages":[{"role":"im_end","content":"a"}]', "messages[0].role" },
      { '"messages":[{"role":"user","content":[{"type":"file"}]}]', "messages[0].content[0].type" },
      { user .. '"tools":[{"type":"function"}]', "tools", "unsupported_parameter" },
      { user .. '"top_logprobs":1', "top_logprobs" },
      { user .. '"chat_template_kwargs":{"bos_token":"a"}', "chat_template_kwargs" },
      { user .. '"response_format":{"type":"json_schema"}', "response_format" },
      {
        user .. '"response_format":{"type":"json_schema","json_schema":{"schema":{"not":{}}}}',
        "response_format",
      },
    } do
      local response =
        Client.ask(server, case[1]:find "messages" and CHAT or TEXT, "{" .. case[1] .. "}")
      local found = response.body.error or {}
      assert.same(
        { case[4] or 400, case[2], case[3] or "invalid_value", "invalid_request_error" },
        { response.status, found.param, found.code, found.type },
        case[1]
      )
    end
    for _, body in ipairs { "", "[]", '{"prompt":"\255"}', ("["):rep(9999) } do
      assert.equal("invalid_json", Client.ask(server, TEXT, body).body.error.code)
    end
    assert.equal(0, server:status().waiting)
  end)
end)
