-- A classifier's head, which trains whole beside the changes and goes with them in an adapter, as
-- PEFT's modules_to_save.
local check = require "neap.base.check"
local hub = require "neap.io.hub"
local json = require "neap.io.json"
local links = require "neap.models.mapping.links"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"

local heads = {}

heads.PREFIX = "base_model.model."

---PEFT's names of the tasks.
local TASK_TYPES = {
  ["text-classification"] = "SEQ_CLS",
  ["token-classification"] = "TOKEN_CLS",
  ["question-answering"] = "QUESTION_ANS",
}

---The pooler is among them, since a new head may have drawn that too.
---@param model Module
---@param path string
---@return boolean
function heads.has(model, path)
  return (path == "head" or path == "pooler")
    and mapping.of(model) ~= nil
    and model.config.labels ~= nil
end

---The parameters of the head's plain layers, by their names in an adapter.
---@param model Module
---@return table<string, Tensor>
function heads.parameters(model)
  local found, family = {}, mapping.of(model)
  for _, path in ipairs { "pooler", "head" } do
    local layer = heads.has(model, path) and model[path] ---@type any
    if family and module.stock_name(layer) == "Linear" then
      local name = assert(links.published(family, model, path, layer.weight))[1]
      for _, entry in ipairs(layer:named_parameters()) do
        found[("%s%s.%s"):format(heads.PREFIX, name, entry[1])] = entry[2]
      end
    end
  end
  return found
end

---Adds a model's head to an adapter.
---@param model Module
---@param config table
---@param tensors table<string, Tensor>
---@return string? labels as JSON, which PEFT does not keep
function heads.write(model, config, tensors)
  if not heads.has(model, "head") then return nil end
  local is_whole = true
  for _, path in ipairs { "pooler", "head" } do
    local layer = model[path]
    if layer and module.stock_name(layer) ~= "LoRA" then
      if module.stock_name(layer) ~= "Linear" then
        check.fail("lora.save", "Transformers has no place for the %s", path)
      elseif check.is_quantized(layer.weight) then
        check.fail(
          "lora.save",
          "the %s is quantised; give quantize { skip = { '%s' } }",
          path,
          path
        )
      end
    end
    is_whole = is_whole and module.stock_name(layer) ~= "LoRA"
  end
  local saved, prefix = {}, assert(mapping.of(model)).prefix
  for name, x in pairs(heads.parameters(model)) do
    local layer = name:sub(#heads.PREFIX + 1):match "^(.*)%."
    local is_outer = is_whole and layer:sub(1, #prefix) ~= prefix -- which a task_type wraps whole
    tensors[name], saved[is_outer and layer:match "^[^.]*" or layer] = x:detach(), true
  end
  config.modules_to_save = next(saved) and json.keys(saved)
  config.task_type = is_whole and TASK_TYPES[model.config.task] or json.null
  return json.encode { task = model.config.task, labels = model.config.labels }
end

---The options of `models.load` for the head that an adapter brings, unless they ask for a head.
---@param family neap.Mapping
---@param find fun(name: string, is_required: boolean?): string? in the adapter
---@param options table
---@return table options
function heads.options(family, find, options)
  local path, own = find "adapter_model.safetensors", mapping.copy(options)
  if not path or options.labels then return options end
  local tensors, metadata = require("neap.io").load(path, { mapped = true })
  local noted = json.decode((metadata or {}).head or "{}")
  noted = json.is_object(noted) and noted or {}
  local task_type = require("neap.models.folder").read_object(assert(find(hub.ADAPTER))).task_type
  own.task = options.task or family.tasks[noted.task] and noted.task or nil
  for name, task in pairs(family.tasks) do
    if task.is_labelled and (TASK_TYPES[name] or task_type) == task_type then
      own.task = own.task or name
    end
  end
  local task = family.tasks[own.task]
  if not (task and task.is_labelled) then return options end
  local head = (task.weights or {}).head or family.weights.head
  local last = tensors[heads.PREFIX .. tostring(head):sub(2) .. ".weight"] ---@type any
  if not (check.is_tensor(last) and last.ndim == 2 and last:numel() > 0) then return options end
  own.labels = json.is_list(noted.labels) and #noted.labels == #last and noted.labels or #last
  own.brought = {}
  for name in pairs(tensors) do
    own.brought[name:sub(#heads.PREFIX + 1)] = true
  end
  return own
end

return heads
