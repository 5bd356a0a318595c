-- A tiny model that chats, and servers of it on ports that the system picks.
local neap = require "neap"
local small_model = require "spec.support.small_model"

local small = {}

small.tok = neap.tokenizer.train(
  "to be, or not to be: that is the question",
  270,
  { special_tokens = { "<|im_start|>", "<|im_end|>" } }
)
small.tok.chat_template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
  .. "{% endfor %}<|im_start|>assistant{{ mood }}\n"

function small.model(context)
  neap.seed(1)
  local model = small_model("Llama", { vocab = small.tok.size, context = context or 256 })
  model.config.stop = small.tok:id "<|im_end|>"
  return model
end

-- Calls fn(server, lines of its log), and closes the server.
function small.serving(model, options, fn)
  local lines = {}
  options.log = function(line) lines[#lines + 1] = line end
  local server = neap.serve(model, small.tok, options)
  local ok, problem = pcall(fn, server, lines)
  server:close()
  if not ok then error(problem, 0) end
end

return small
