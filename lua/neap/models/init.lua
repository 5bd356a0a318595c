-- The families of models. Most of them, and the code that loads, saves and generates, are read on
-- first use.
local define = require "neap.base.define"
local llama = require "neap.models.llama"

---A module with the methods that some family of models has.
---@class neap.Model: Module
---@field generate fun(self: Module, prompt: Ids, options: table?): Tensor, table?
---@field session fun(self: Module, options: { reserve: integer?, cache: boolean? }?): neap.Conversation
---@field log_probs fun(self: Module, ids: Tensor, targets: Tensor, options: { mask: Tensor?, positions: Tensor?, documents: Tensor? }?): Tensor
---@field embed fun(self: Module, ids: Tensor, options: { mask: Tensor?, types: Tensor?, positions: Tensor?, pooled: Tensor? }?): Tensor
---@field encode fun(self: Module, input: Tensor, options: { mask: Tensor? }?): Tensor
---@field decode fun(self: Module, states: Tensor, decoder_ids: Tensor, options: { mask: Tensor?, decoder_mask: Tensor? }?): Tensor
---@field transcribe fun(self: Module, sound: string|Tensor, options: table?): string, table

---@class neap.models
---@field [string] Module
local models = {
  GPT2 = require "neap.models.gpt2",
  Llama = llama.Llama,
  Qwen2 = llama.Qwen2,
  Qwen3 = llama.Qwen3,
}

---The other classes, by the files that hold them.
local LATER = {
  Bert = "bert",
  DistilBert = "bert",
  Gemma2 = "gemma",
  Gemma3 = "gemma",
  Mistral = "mistral",
  Phi3 = "mistral",
  Pooling = "pooling",
  Qwen3MoE = "qwen_moe",
  ResNet = "resnet",
  Roberta = "bert",
  T5 = "t5",
  ViT = "vit",
  Whisper = "whisper",
  XLMRoberta = "bert",
}
setmetatable(models, {
  __index = function(_, name) return LATER[name] and require("neap.models." .. LATER[name])[name] end,
})

---A model that Transformers saved, from a folder or by its name on the hub, or one in a GGUF file.
---@type fun(source: string, options: { device: string?, dtype: string?, revision: string?, dropout: number?, recompute: boolean?, task: string?, labels: string[]|integer? }?): Module
models.load = define("load", "source:string", {
  device = "cpu",
  dtype = { "string" },
  revision = { "string" },
  dropout = { "share", 0 },
  recompute = false,
  task = { "string" },
  labels = { "data" },
}, function(...) return require("neap.models.folder").load(...) end)

---Writes a folder that Transformers loads, or a .gguf file that llama.cpp runs.
---@type fun(folder: string, model: Module, options: { tokenizer: BPE?, preprocessor: table?, dtype: string? }?)
models.save = define(
  "save",
  "folder:string model:table",
  { tokenizer = { "table" }, preprocessor = { "table" }, dtype = { "string" } },
  function(...) require "neap.models.saving"("models.save", require("neap.models.folder").save, ...) end
)

---@param more table<string, any>
---@return table<string, any> spec of the options of both pipelines, and those
local function pipeline_options(more)
  for option in ("device dtype quantize revision"):gmatch "%S+" do
    more[option] = { "string" }
  end
  more.tokenizer, more.max_length, more.batch_tokens = { "table" }, { "size" }, { "size", 2048 }
  return more
end

---A function from texts to vectors.
---@type fun(source: string|Module, options: table?): neap.Embedder
models.embedder = define(
  "embedder",
  "source:source",
  pipeline_options {},
  function(...) return require("neap.models.pipeline.embedder").new(...) end
)

---A function from texts, pairs or pictures to labels with scores.
---@type fun(source: string|Module, options: table?): neap.Classifier
models.classifier = define(
  "classifier",
  "source:source",
  pipeline_options { preprocessor = { "callable" } },
  function(...) return require("neap.models.pipeline.classifier").new(...) end
)

return models
