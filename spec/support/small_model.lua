-- A small language model whose weights are large enough that every part of it shows in its logits.
local neap = require "neap"

return function(class, options)
  local config = { vocab = 40, context = 96, layers = 2, width = 32, heads = 4 }
  config.kv_heads = class ~= "GPT2" and 2 or nil
  for key, value in pairs(options or {}) do
    config[key] = value
  end
  local model = neap.models[class](config)
  for _, parameter in ipairs(model:parameters()) do
    parameter:detach():add_(neap.randn(parameter.shape) * 0.3)
  end
  return model
end
