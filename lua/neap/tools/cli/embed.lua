-- neap embed
local embedder = require "neap.models.pipeline.embedder"
local flags = require "neap.tools.cli.flags"
local inputs = require "neap.tools.cli.inputs"
local json = require "neap.io.json"
local neap = require "neap"

local USAGE = "--model NAME [--prompt TEXT] [--prompt-name NAME] [--dimensions N] [--normalize] "
  .. inputs.USAGE

local HELP = [[
usage: neap embed --model NAME [FLAG]... [TEXT]...

Writes {"text": ..., "embedding": [...]} for each text, or each line of --data or of standard input.

  --model NAME        a folder, or a name on the hub, such as sentence-transformers/all-MiniLM-L6-v2
  --prompt TEXT       goes before each text, such as "query: "
  --prompt-name NAME  one of the model's own prompts
  --dimensions N      keeps the first N
  --normalize         gives each vector length 1, even if the model does not
]] .. inputs.HELP

return function()
  local given = flags.read(USAGE, HELP, true) --[[@as table<string, any>]]
  inputs.check(given)
  local embed = neap.models.embedder(given.model, inputs.options(given))
  local options = {
    prompt = given.prompt,
    prompt_name = given["prompt-name"],
    dimensions = given.dimensions,
    normalize = given.normalize,
  }
  embed({}, options) -- a wrong option waits for no input
  inputs.answer(given, function(texts)
    local vectors, lines = embed(texts, options), {}
    for i, text in ipairs(texts) do
      local vector = embedder.as_json(embedder.values(vectors[i]))
      lines[i] = ('{"text":%s,"embedding":%s}'):format(json.encode(text), vector)
    end
    return lines
  end)
end
