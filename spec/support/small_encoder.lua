-- Small encoders whose weights are large enough that every part shows, and a tokenizer for them.
local files = require "spec.support.files"
local neap = require "neap"

local small = {}

local TEXTS = { vocab = 24, context = 16, layers = 2, width = 32, heads = 4, hidden = 64 }
local SIZES = {
  ViT = { size = 8, patch = 4, layers = 2, width = 32, heads = 4, hidden = 64 },
  ResNet = { stem = 4, widths = { 8, 32 }, depths = { 1, 2 } },
}

function small.model(class, options)
  local config = {}
  for _, given in ipairs { SIZES[class] or TEXTS, options } do
    for key, value in pairs(given) do
      config[key] = value
    end
  end
  neap.seed(1)
  local model = neap.models[class](config)
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():add_(neap.randn(parameter.shape) * 0.2)
  end
  return model:eval()
end

files.with_folder(function(folder)
  local words = "[PAD] [UNK] [CLS] [SEP] [MASK] to be or not that is the question ##s : é É To\n"
  files.write(folder .. "vocab.txt", (words:gsub(" ", "\n")))
  files.write(
    folder .. "tokenizer_config.json",
    '{"tokenizer_class": "BertTokenizer", "do_lower_case": false}'
  )
  small.tok = neap.tokenizer.load(folder)
end)

-- The ids of a text, or of a pair, as a batch of one.
function small.ids(text, pair)
  return small.tok:encode(text, { add_special_tokens = true, pair = pair }):unsqueeze(1)
end

-- A Bert with every kind of step after its pooling.
function small.pooled()
  local model = small.model "Bert"
  model.pooling = neap.models.Pooling {
    modes = { "max", "cls" },
    normalize = true,
    max_length = 8,
    prompts = { query = "that is : " },
    similarity = "dot",
  }
  model.pooling.dense[1] = neap.nn.Sequential(neap.nn.Linear(64, 10), neap.nn.Tanh())
  return model
end

return small
