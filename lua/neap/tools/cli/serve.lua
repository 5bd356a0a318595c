-- neap serve
local flags = require "neap.tools.cli.flags"
local machine = require "neap.train.machine"
local neap = require "neap"
local writing = require "neap.tools.cli.writing"

local USAGE = "--model NAME [--port N] [--host ADDRESS] [--api-key KEY] [--name NAME] "
  .. "[--context N] [--cache-tokens N] [--batch N] [--queue N] [--chunk N] [--connections N] "
  .. "[--body-bytes N] [--unread-bytes N] [--idle-seconds N] [--drain-seconds X] [--quiet] "
  .. "[--quantize TYPE] [--device NAME] [--dtype float32|bfloat16|float16]"
local SIZES = "context cache-tokens batch chunk connections body-bytes unread-bytes idle-seconds"

local HELP = [[
usage: neap serve --model NAME [FLAG]...

Answers OpenAI's /v1/chat/completions and /v1/completions, or with an encoder /v1/embeddings,
and /v1/models and /health.
On SIGTERM or Ctrl-C it finishes the requests that it has, and exits.

  --model NAME       a folder, a name on the hub, or a GGUF file
  --port N           0 lets the system pick (8000)
  --host ADDRESS     0.0.0.0 or :: listens to other machines too (127.0.0.1)
  --api-key KEY      what clients must send; NEAP_API_KEY keeps it off the command line
  --name NAME        what clients call the model (as in --model)
  --context N        the most tokens of a prompt and its reply (the model's, or the cache's)
  --cache-tokens N   tokens of keys and values, for all replies together (8192, or --context)
  --batch N          replies that are written at once (64)
  --queue N          replies that may wait; more get status 429 (256)
  --chunk N          tokens of prompts that one step reads (128; for an encoder, 512)
  --connections N    connections that are open at once; more wait (512)
  --body-bytes N     the largest request (4194304)
  --unread-bytes N   how far behind the reader of a stream may fall (4194304)
  --idle-seconds N   how long a client may keep the server waiting (60)
  --drain-seconds X  how long requests may go on after SIGTERM (30)
  --quiet            logs no requests
  --quantize TYPE    such as q8_0
  --device NAME      cpu, cuda or vulkan; by default a GPU if there is one
  --dtype NAME       float32, bfloat16 or float16]]

---@param line string
local function log(line) io.stderr:write(line .. "\n") end

return function()
  local given = flags.read(USAGE, HELP) --[[@as table<string, any>]]
  local options = flags.options(given, SIZES)
  local device = machine.device(given.device)
  options.model, options.device, options.dtype = nil, nil, nil
  options.quantize, options.quiet = nil, nil
  options.name, options.port = given.name or given.model, given.port or 8000
  options.api_key, options.log =
    options.api_key or os.getenv "NEAP_API_KEY", not given.quiet and log or nil
  neap.seed(os.time())
  local model, tok = writing.load(given, device, "text-generation feature-extraction")
  if given.quantize then neap.quantize(model, given.quantize) end
  local server = neap.serve(model, tok, options)
  if given.host and not (options.api_key or given.host:find "^127%." or given.host == "::1") then
    log "neap serve: there is no API key, so whoever can reach this address can use the model"
  end
  server:run(
    function()
      flags.write(
        ("serving %s at %s, with a context of %d\n"):format(
          options.name,
          server.url,
          server.context
        )
      )
    end
  )
end
