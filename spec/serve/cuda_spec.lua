-- Schemas, the server and `neap chat` on a GPU, held to `generate` on the CPU.
local Client = require "spec.support.http_client"
local files = require "spec.support.files"
local gpu = require "spec.support.gpu"
local json = require "neap.io.json"
local neap = require "neap"
local process = require "spec.support.process"
local report = require "neap.tools.cli.report"
local small = require "spec.support.small_server"

local TEXT, tok = "/v1/completions", small.tok

local SCHEMA = {
  type = "object",
  properties = {
    n = { type = "integer", minimum = 5, maximum = 40 },
    s = { enum = { "to", "be" } },
  },
  required = { "n", "s" },
  additionalProperties = false,
}

describe("inference #cuda", function()
  if not gpu.device then return pending(gpu.absent) end
  local reference, model

  setup(function()
    reference, model = small.model(), small.model():to(gpu.device)
  end)

  local function alone(prompt, options)
    return tok:decode(reference:generate(prompt, options), { skip_special_tokens = true })
  end

  it("draws the CPU's tokens for a seed, with each option and under a schema", function()
    for _, options in ipairs {
      { temperature = 0.8 },
      { top_p = 0.7, repetition_penalty = 1.3 },
      { top_k = 5, logit_bias = { [9] = 2 } },
      { min_p = 0.2, no_repeat_ngram_size = 2 },
      { temperature = 1, schema = SCHEMA, tokenizer = tok },
    } do
      options.seed, options.max_tokens = 3, 40
      local wanted = reference:generate({ 5, 6 }, options):totable()
      assert.same(wanted, model:generate({ 5, 6 }, options):totable())
      assert.same(wanted, model:session():generate({ 5, 6 }, options):totable())
    end
  end)

  it("serves 64 clients what each would get alone, while some leave", function()
    small.serving(model, {}, function(server)
      local clients, prompts = {}, {}
      for i = 1, 64 do
        prompts[i] = neap.randint(3, tok.size, { 1 + i * 7 % 45 })
        local body = { prompt = (prompts[i] - 1):totable(), max_tokens = 20 + i, temperature = 0 }
        clients[i] = Client.connect(server):send(TEXT, body)
      end
      Client.step_until(server, function() return server:status().running > 20 end)
      for i = 4, 64, 4 do
        clients[i]:close()
      end
      for i, client in ipairs(clients) do
        local text = i % 4 > 0 and client:response().body.choices[1].text
        assert.equal(i % 4 > 0 and alone(prompts[i], { max_tokens = 20 + i }), text)
      end
      local format = { type = "json_schema", json_schema = { name = "a", schema = SCHEMA } }
      local body = { prompt = "to", max_tokens = 200, seed = 1, response_format = format }
      assert.is_number(json.decode(Client.ask(server, TEXT, body).body.choices[1].text).n)
      assert.same({ 0, 0 }, { server:status().running, server:status().waiting })
    end)
  end)

  it("chats from the command line", function()
    local folder = files.make_folder()
    finally(function() files.remove_folder(folder) end)
    neap.models.save(folder .. "model", reference, { tokenizer = tok })
    local line = 'printf "to be\\nor not\\n" | bin/neap chat --model "$1model" --device "$2" '
      .. "--dtype float32 --temperature 0 --tokens 9"
    local output, status = process.shell(line, folder, gpu.device)
    assert.same({ process.shell(line, folder, "cpu"), 0 }, { output, status })
    local first = tok:chat(
      { { role = "user", content = "to be" } },
      { add_generation_prompt = true }
    )
    assert.equal(1, output:find(report.printable(alone(first, { max_tokens = 9 })), 1, true))
  end)
end)
