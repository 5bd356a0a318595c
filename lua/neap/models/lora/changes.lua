-- Puts low-rank changes into a module, switches them off, and merges them.
local LoRA = require "neap.nn.lora"
local absent = require "neap.base.absent"
local check = require "neap.base.check"
local core = require "neap.core"
local heads = require "neap.models.lora.heads"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local sites = require "neap.models.lora.sites"

local changes = {}

---The parameters that were frozen, for each module that has its changes attached.
---@type table<Module, Tensor[]>
local frozen_in = setmetatable({}, { __mode = "k" })

---@param caller string
---@param model Module
---@return neap.Site[]
function changes.attached(caller, model)
  local found = sites.of(model, "LoRA")
  if not found[1] then check.fail(caller, "the model has no changes attached") end
  return found
end

---@alias neap.Wanted fun(site: neap.Site, name: string): boolean whether a matrix gets a change

---@param model Module
---@param site neap.Site
---@param is_wanted neap.Wanted
---@return neap.Piece[]
local function pieces_of(model, site, is_wanted)
  local names, rows = sites.matrices(model, site)
  local pieces, before = {}, 0
  for i, name in ipairs(names) do
    if is_wanted(site, name) then
      pieces[#pieces + 1] = { index = i, before = before, rows = rows[i] }
    end
    before = before + rows[i]
  end
  return pieces
end

---Makes the layers, and leaves the model as it is. Layers that share a matrix share its change.
---@param caller string
---@param model Module
---@param is_wanted neap.Wanted
---@param options { rank: integer, scale: number, dropout: number }
---@return neap.Site[] with the new layers
function changes.plan(caller, model, is_wanted, options)
  if sites.of(model, "LoRA")[1] then
    check.fail(caller, "merge the changes that the model has first")
  end
  local all, first_with, made, planned = sites.of(model, "Linear"), {}, {}, {}
  for _, site in ipairs(all) do
    local pieces, weight = pieces_of(model, site, is_wanted), site.layer.weight
    if pieces[1] and not first_with[weight] then
      first_with[weight] = LoRA(site.layer, pieces, options)
    end
  end
  for _, site in ipairs(all) do
    local base, first = site.layer, first_with[site.layer.weight]
    if first then
      made[base] = made[base] or first.base == base and first or LoRA(base, first.pieces, options)
      made[base].down, made[base].up = first.down, first.up
      planned[#planned + 1], site.layer = site, made[base]
    end
  end
  return planned
end

---@param model Module
---@param planned neap.Site[]
function changes.install(model, planned)
  frozen_in[model] = {}
  for _, parameter in ipairs(model:parameters()) do
    if parameter.requires_grad then table.insert(frozen_in[model], parameter) end
    parameter.requires_grad, parameter.grad = false, nil
  end
  for _, site in ipairs(planned) do
    site.owner[site.key] = site.layer
  end
  for _, parameter in pairs(heads.parameters(model)) do
    parameter.requires_grad = true
  end
end

---@param path string
---@param target string
---@return boolean
local function ends_with(path, target) return ("." .. path):sub(-#target - 1) == "." .. target end

---@param model Module
---@param options { rank: integer, alpha: number?, dropout: number, targets: string[]? }
function changes.attach(model, options)
  local targets, is_used = options.targets, {}
  for key, target in pairs(targets or {}) do
    check.argument("lora.attach", "each of the targets", "string", type(key) == "number" and target)
  end
  local function is_wanted(site, name)
    local is_router = site.key == "router" and module.stock_name(site.owner) == "MoE"
    local is_head = site.path == "head" and model.tokens or heads.has(model, site.path)
    local is_pooling = model.tokens and site.path:find "^pooling%.dense%." -- no adapter holds it
    local is_named = not (targets or is_router or is_head or is_pooling)
    for _, target in ipairs(targets or {}) do
      if ends_with(site.path, target) or ends_with(name, target) then
        is_named, is_used[target] = true, true
      end
    end
    return is_named
  end
  local scale = (options.alpha or options.rank) / options.rank
  local settings = { rank = options.rank, scale = scale, dropout = options.dropout }
  local planned = changes.plan("lora.attach", model, is_wanted, settings)
  for _, target in ipairs(targets or {}) do
    if not is_used[target] then
      check.fail("lora.attach", "the model has no Linear named %s", check.describe(target))
    end
  end
  if not planned[1] then check.fail("lora.attach", "there is no Linear to change") end
  changes.install(model, planned)
end

---@param finish function
---@param ok boolean
---@param ... any
---@return any ...
local function conclude(finish, ok, ...)
  finish()
  return check.conclude(ok, ...)
end

---@param model Module
---@param fn function
---@param ... any
---@return any ...
function changes.without(model, fn, ...)
  local switched = {}
  for _, part in ipairs(model:modules()) do
    if module.name(part) == "LoRA" and part.is_on then
      switched[#switched + 1], part.is_on = part, false
    end
  end
  return conclude(function()
    for _, part in ipairs(switched) do
      part.is_on = true
    end
  end, pcall(fn, ...))
end

---@param layer Module a LoRA
---@param weight Tensor|Quantized|nil in place of its base's
---@return Tensor
local function merged(layer, weight)
  return core.keep(core.mark(), neap.no_grad(layer.merged, layer, weight))
end

---Calls `fn()` while the model is as if merged. Its own tensors keep their bits.
---@param model Module
---@param fn function
function changes.as_merged(model, fn)
  local found, weight_of, copies = changes.attached("lora.merge", model), {}, {}
  for _, site in ipairs(found) do
    weight_of[site.layer.base] = site.layer.base.weight
    local layer, weight = site.layer, site.layer.base.weight
    local function merge() return merged(layer, weight) end
    copies[layer.up] = copies[layer.up]
      or module.parameter(absent.derive(weight, weight.dtype, merge))
  end
  for _, site in ipairs(found) do
    site.owner[site.key], site.layer.base.weight = site.layer.base, copies[site.layer.up]
  end
  conclude(function()
    for _, site in ipairs(found) do
      site.owner[site.key], site.layer.base.weight = site.layer, weight_of[site.layer.base]
    end
    for _, copy in pairs(copies) do
      core.free(copy)
    end
  end, pcall(fn))
end

---@param model Module
---@param found neap.Site[]
---@return table<Tensor, boolean> the weights of its other layers, such as a tied embedding's
local function weights_beside(model, found)
  local is_base, held = {}, {}
  for _, site in ipairs(found) do
    is_base[site.layer.base] = true
  end
  for _, part in ipairs(model:modules()) do
    if not is_base[part] and part.weight then held[part.weight] = true end
  end
  return held
end

---@param model Module
function changes.merge(model)
  local found, result_of = changes.attached("lora.merge", model), {}
  local is_held = weights_beside(model, found)
  for _, site in ipairs(found) do
    local layer, weight = site.layer, site.layer.base.weight
    if not result_of[layer.up] then
      local sum = merged(layer)
      local is_kept = is_held[weight] or check.is_quantized(weight)
      result_of[layer.up] = is_kept and module.parameter(sum) or weight
      if not is_kept then weight:detach():copy_(sum) end
      core.free(sum)
    end
    site.owner[site.key], layer.base.weight = layer.base, result_of[layer.up]
  end
  for _, parameter in ipairs(frozen_in[model] or {}) do
    parameter.requires_grad = true
  end
  frozen_in[model] = nil
end

return changes
