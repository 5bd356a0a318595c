-- What neap generate, chat and serve make of their flags, and how they show text.
local flags = require "neap.tools.cli.flags"
local hub = require "neap.io.hub"
local neap = require "neap"
local report = require "neap.tools.cli.report"
local tasks = require "neap.models.tasks"

local writing = {}

---@param given table the flags
---@param device string
---@param wanted string? the kinds of model that the command runs; see `tasks.check`
---@return Module
---@return BPE
function writing.load(given, device, wanted)
  if wanted then tasks.check("load", given.model, wanted) end
  local dtype = given.dtype or device ~= "cpu" and "bfloat16" or nil
  local tok = neap.tokenizer.load(given.model)
  local keeps_blocks = not given.dtype and hub.is_gguf(given.model)
  local model =
    neap.models.load(given.model, { device = device, dtype = not keeps_blocks and dtype or nil })
  if keeps_blocks and dtype then model:to(dtype) end
  return model, tok
end

---@param given table the flags
---@param model Module
---@return table<string, any> options of `generate`
function writing.sampling(given, model)
  local is_greedy = tasks.of(model) == "t5" and not (given["top-k"] or given["top-p"])
  local has_own = is_greedy or (model.config.generation or {}).temperature ~= nil
  return {
    temperature = given.temperature or not has_own and 0.8 or nil,
    top_k = given["top-k"] or not (given["top-p"] or has_own) and 50 or nil,
    top_p = given["top-p"],
    min_p = given["min-p"],
    repetition_penalty = given["repetition-penalty"],
  }
end

---@param text string
function writing.show(text) flags.write(report.printable(text)) end

return writing
