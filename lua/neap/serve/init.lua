-- neap.serve, and the checks of its arguments.
local check = require "neap.base.check"

local read = check.signature("serve", "model:table tokenizer:table", {
  name = "neap",
  host = "127.0.0.1",
  port = { "count", 0 },
  api_key = { "string" },
  context = { "size" },
  cache_tokens = { "size" },
  batch = { "size", 64 },
  queue = { "count", 256 },
  chunk = { "size" },
  connections = { "size", 512 },
  body_bytes = { "size", 2 ^ 22 },
  unread_bytes = { "size", 2 ^ 22 },
  idle_seconds = { "size", 60 },
  drain_seconds = { "amount", 30 },
  log = { "callable" },
})

local MOST = { port = 65535, connections = 2 ^ 16, idle_seconds = 2 ^ 20, body_bytes = 2 ^ 30 }

---Listens for OpenAI's requests, which `step` or `run` then answer.
---@param ... any a model, its tokenizer, and options
---@return neap.Server
return function(...)
  local model, tok, options = read(...)
  for name, most in pairs(MOST) do
    if options[name] > most then
      check.fail("serve", "%s is %.14g; the most is %d", name, options[name], most)
    end
  end
  if options.api_key and not options.api_key:find "^[!-~]+$" then
    check.fail("serve", "the API key must be printable ASCII, with no spaces, and not empty")
  elseif require("neap.base.utf8").find_flaw(options.name) then
    check.fail("serve", "the name is not UTF-8")
  elseif not require("neap.nn.module").is_module(model) then
    check.fail("serve", "the model must be a module, such as models.load gives")
  elseif not require("neap.tokenizer.bpe").is_tokenizer(tok) then
    check.fail("serve", "the tokenizer must be one that tokenizer.load or tokenizer.train gives")
  end
  require("neap.models.tasks").check("serve", model, "text-generation feature-extraction")
  return check.conclude(true, require("neap.serve.server").new(model, tok, options))
end
