-- Mistral and Phi-3: Llama's parts, with a window on attention. Phi-3 may turn only the start of
-- each head.
local llama = require "neap.models.llama"

return {
  Mistral = llama.family("Mistral", { window = { "size" } }),
  Phi3 = llama.family("Phi3", { window = { "size" }, rope_dim = { "size" }, eps = 1e-5 }),
}
