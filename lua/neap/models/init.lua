-- Transformer language models. Each maps ids [B, T] to logits [B, T, V].
local llama = require "neap.models.llama"

return { GPT2 = require "neap.models.gpt2", Llama = llama.Llama, Qwen3 = llama.Qwen3 }
