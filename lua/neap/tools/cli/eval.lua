-- neap eval
local core = require "neap.core"
local flags = require "neap.tools.cli.flags"
local json = require "neap.io.json"
local machine = require "neap.train.machine"
local neap = require "neap"
local tasks = require "neap.models.tasks"

local USAGE = "--model NAME --data PATH [--column NAME] [--encoding NAME] [--context N] [--limit N] "
  .. "[--first-answer N] [--precision float32|bfloat16] [--device NAME] [--json]"

local HELP = [[
usage: neap eval --model NAME --data PATH [FLAG]...

Prints a model's perplexity and bits per byte on texts, and its accuracy on records such as
{"question": "Ice is", "choices": ["hot", "cold"], "answer": "cold"}.

  --model NAME      a folder, a name on the hub, or a GGUF file
  --data PATH       text, JSON Lines (either may be gzipped) or Parquet, or a folder of them
  --column NAME     the field that holds each text (text) or question (question)
  --encoding NAME   of the text files; UTF-8, UTF-16 and Latin-1 need none
  --context N       the most tokens that the model sees at once (its own, up to 2048)
  --limit N         reads only the first N records
  --first-answer N  the number of the first choice, where answers are numbers (0)
  --precision NAME  float32 or bfloat16
  --device NAME     cpu, cuda or vulkan; by default a GPU if there is one
  --json            prints one JSON object]]

local LINES = {
  { "tokens", "tokens               %d" },
  { "bytes", "bytes                %d" },
  { "context", "context              %d" },
  { "loss", "loss                 %.4f" },
  { "perplexity", "perplexity           %.3f" },
  { "bits_per_byte", "bits per byte        %.4f" },
  { "questions", "questions            %d" },
  { "accuracy", "accuracy             %.4f" },
  { "normalized_accuracy", "normalized accuracy  %.4f" },
}

local PROGRESS_SECONDS = 10

---@return fun(event: neap.Event) which writes to standard error, apart from the result
local function observer()
  local shown = core.clock()
  return function(event)
    if event.kind == "note" then
      io.stderr:write((event.text:gsub("set first_answer to", "give --first-answer")), "\n")
    elseif core.clock() - shown >= PROGRESS_SECONDS then
      io.stderr:write(("read %d records\n"):format(event.step))
      shown = core.clock()
    end
  end
end

return function()
  local given = flags.read(USAGE, HELP)
  local options = flags.options(given, "context limit")
  neap.data.size(given.data) -- a wrong path downloads no model
  tasks.check("eval", given.model, "text-generation")
  options.tokenizer = neap.tokenizer.load(given.model)
  options.model = neap.models.load(given.model, { device = machine.device(given.device) })
  options.device, options.json, options.on_event = nil, nil, observer()
  local metrics = neap.train.evaluate(options)
  if given.json then return print(json.encode(metrics)) end
  for _, line in ipairs(LINES) do
    if metrics[line[1]] then print(line[2]:format(metrics[line[1]])) end
  end
end
