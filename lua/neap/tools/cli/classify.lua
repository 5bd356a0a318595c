-- neap classify
local flags = require "neap.tools.cli.flags"
local inputs = require "neap.tools.cli.inputs"
local json = require "neap.io.json"
local neap = require "neap"

local USAGE = "--model NAME [--top N] [--scores softmax|sigmoid|raw] [--query TEXT] "
  .. "[--pair-column NAME] "
  .. inputs.USAGE

local HELP = [[
usage: neap classify --model NAME [FLAG]... [TEXT or PICTURE]...

Writes {"text": ..., "labels": [{"label": ..., "score": ...}, ...]} for each argument, or each line of
--data or of standard input. For a model of pictures those are paths, and the first field is "path".

  --model NAME        a folder, or a name on the hub, such as microsoft/resnet-50
  --top N             the most labels for each input (5)
  --scores NAME       softmax, sigmoid or raw; by default as Transformers' pipelines give them
  --query TEXT        is the first of a pair with each text, as a reranker takes them
  --pair-column NAME  the field of --data's records that holds the second of each pair
]] .. inputs.HELP

return function()
  local given = flags.read(USAGE, HELP, true) --[[@as table<string, any>]]
  inputs.check(given)
  if given.query and given["pair-column"] then
    flags.quit "give --query or --pair-column, not both"
  end
  local classify = neap.models.classifier(given.model, inputs.options(given))
  local key = classify.preprocessor and "path" or "text"
  inputs.answer(given, function(texts, seconds)
    local options =
      { top = given.top, scores = given.scores, pairs = given.query and texts or seconds }
    local lines = {}
    for i, labels in ipairs(classify(given.query or texts, options)) do
      for _, label in ipairs(labels) do
        label.score = tonumber(("%.9g"):format(label.score)) -- all that float32 has
      end
      local pair = seconds and ',"pair":' .. json.encode(seconds[i]) or ""
      local format = '{"%s":%s%s,"labels":%s}'
      lines[i] = format:format(key, json.encode(texts[i]), pair, json.encode(json.list(labels)))
    end
    return lines
  end)
end
