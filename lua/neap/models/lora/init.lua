-- neap.lora: freezes a module, and trains a small low-rank change to each of its matrices.
local changes = require "neap.models.lora.changes"
local check = require "neap.base.check"
local define = require "neap.base.define"
local module = require "neap.nn.module"

---@class neap.lora
local lora = {}

---@param name string
---@param model any
---@return Module
local function checked(name, model)
  if not module.is_module(model) then check.fail(name, "model must be a module") end
  return model
end

---@type fun(model: Module, options: { rank: integer?, alpha: number?, dropout: number?, targets: string[]? }?): Module
lora.attach = define("lora.attach", "model:table", {
  rank = { "size", 8 },
  alpha = { "amount" },
  dropout = { "share", 0 },
  targets = { "table" },
}, function(model, options)
  changes.attach(checked("lora.attach", model), options)
  return model
end)

---Calls `fn(...)` with the model's changes switched off.
---@param model Module
---@param fn function
---@param ... any
---@return any ...
function lora.without(model, fn, ...)
  check.argument("lora.without", "fn", "callable", fn)
  return changes.without(checked("lora.without", model), fn, ...)
end

---Adds the changes into the matrices, which leaves a model like the original, and as trainable.
---@type fun(model: Module): Module
lora.merge = define("lora.merge", "model:table", {}, function(model)
  changes.merge(checked("lora.merge", model))
  return model
end)

---Writes a folder that PEFT loads.
---@type fun(folder: string, model: Module, options: { base: string?, tokenizer: BPE? }?)
lora.save = define(
  "lora.save",
  "folder:string model:table",
  { base = { "string" }, tokenizer = { "table" } },
  function(folder, model, options)
    local save = require("neap.models.lora.peft").save
    require "neap.models.saving"("lora.save", save, folder, checked("lora.save", model), options)
  end
)

---Attaches the changes that PEFT saved, from a folder or by their name on the hub.
---@type fun(source: string, model: Module, options: { revision: string? }?): Module
lora.load = define(
  "lora.load",
  "source:string model:table",
  { revision = { "string" } },
  function(source, model, options)
    local hub = require "neap.io.hub"
    local find, settle = hub.open(source, options.revision, hub.ADAPTER)
    require("neap.models.lora.peft").read(checked("lora.load", model), find)
    settle()
    return model
  end
)

return lora
