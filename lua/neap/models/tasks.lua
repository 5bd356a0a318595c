-- What a model is for, so that a job which cannot run it can name the one that does.
local check = require "neap.base.check"
local hub = require "neap.io.hub"
local json = require "neap.io.json"
local mapping = require "neap.models.mapping"

local tasks = {}

local CLASSIFY, BY_HAND = "neap classify or models.classifier", "models.load in a script"

---What each kind of model is called, and what runs it. A key is a task, or a model_type for its other tasks.
local KINDS = {
  ["text-generation"] = { "a causal language model", "neap generate, chat or serve" },
  ["feature-extraction"] = { "a text encoder", "neap embed or models.embedder" },
  ["text-classification"] = { "a text classifier", CLASSIFY },
  ["token-classification"] = { "a token classifier", CLASSIFY },
  ["image-classification"] = { "an image classifier", CLASSIFY },
  ["image-feature-extraction"] = { "an image encoder with no head", BY_HAND },
  ["question-answering"] = { "a model that finds answers in a text", BY_HAND },
  ["fill-mask"] = { "a model that fills masks", BY_HAND },
  t5 = { "a T5", "neap generate" },
  whisper = { "a speech model", "neap transcribe" },
}

---@param model Module
---@return string kind a key of KINDS
function tasks.of(model)
  local family = mapping.of(model)
  if not family then return "text-generation" end
  return KINDS[model.config.task] and model.config.task or family.model_type
end

---Reads only config.json. An adapter may bring a head, so its task is not sure.
---@param source string
---@param revision string?
---@return string? kind
---@return boolean? is_unsure
local function task_in(source, revision)
  local find, _, find_in_adapter = hub.open_model(source, revision, "config.json")
  if type(find) == "string" then return "text-generation" end
  local path = assert(find "config.json")
  local published = require("neap.models.config").text_part(json.read("load", path))
  local model_type = published.model_type
  if require("neap.models.config.families")[model_type] then return "text-generation" end
  local family = mapping.named(model_type)
  local task = family and mapping.task_of(path, family, published)
  if family and not KINDS[task] then return model_type end
  return task, find_in_adapter ~= nil
end

---Raises unless a model is of a kind that the caller runs. Whatever else is wrong with a source is
---left for `load` to report.
---@param caller string
---@param model Module|string
---@param wanted string the end of the kinds' names, or several with spaces between
---@param revision string?
function tasks.check(caller, model, wanted, revision)
  local ok, kind, is_unsure =
    pcall(type(model) == "string" and task_in or tasks.of, model, revision)
  if not (ok and kind and KINDS[kind]) or is_unsure and wanted == "classification" then return end
  for ending in wanted:gmatch "%S+" do
    if ending == kind or "-" .. ending == kind:match "%-%a+$" then return end
  end
  local name = type(model) == "string" and model or "the model"
  check.fail(caller, "%s is %s; run it with %s", name, unpack(KINDS[kind]))
end

return tasks
