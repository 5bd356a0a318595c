-- The config.json and the tensors of a model of a mapped family, as its layers are now.
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local json = require "neap.io.json"
local links = require "neap.models.mapping.links"
local mapping = require "neap.models.mapping"
local module = require "neap.nn.module"
local modules = require "neap.base.modules"
local paths = require "neap.nn.paths"
local weights = require "neap.models.weights"

---Fields of a layer that change nothing in `eval` mode.
local FOR_TRAINING = { training = true, p = true, dropout = true, momentum = true, config = true }

---Fields that may tell of the model as it was loaded.
local OUTDATED = "auto_map id2label label2id num_labels transformers_weights"

---@param value any
---@return string
local function show(value)
  if check.is_weight(value) then return check.shape_text(value.shape) end
  if module.is_module(value) then
    return module.name(value) .. (module.stock_name(value) and "" or " with a forward of its own")
  end
  if type(value) == "table" then return "a table" end
  if type(value) == "number" then return ("%.17g"):format(value) end
  return value == nil and "none" or check.describe(value)
end

---Raises unless a part has the layers, settings and shapes of one that the options make.
---@param part table
---@param made table
---@param prefix string
---@param skipped string? a key
local function compare(part, made, prefix, skipped)
  local keys = {}
  local function add(key)
    keys[tostring(key)] = key ~= skipped and not FOR_TRAINING[key] and key or nil
  end
  for _, key in ipairs(modules.keys_of[made] or {}) do -- those that it left nil too
    add(key)
  end
  for key in pairs(made) do
    add(key)
  end
  for key, value in pairs(part) do
    if type(key) == "number" or check.is_weight(value) or module.is_module(value) then add(key) end
  end
  for _, name in ipairs(check.sorted_keys(keys)) do
    local own, wanted = part[keys[name]], made[keys[name]]
    if show(own) ~= show(wanted) then
      local format =
        "Transformers has no place for %s%s: it is %s, where the rest of the model needs %s"
      check.fail("save", format, prefix, name, show(own), show(wanted))
    end
    if type(own) == "table" and not check.is_weight(own) then
      compare(own, wanted, prefix .. name .. ".")
    end
  end
end

---@param family neap.Mapping
---@param model Module
---@return Module skeleton that its class makes, uninitialised
local function skeleton_of(family, model)
  if not module.stock_name(model) then
    check.fail("save", "Transformers has no place for the model's own forward; remove it first")
  end
  mapping.check_config(model)
  local c = mapping.copy(model.config)
  c.device, c.dtype, c.uninitialised = nil, nil, true
  local outputs = c.labels and module.stock_name(model.head) == "Linear" and #model.head.weight
  if outputs and outputs ~= #mapping.read_labels("save", c.labels) then
    check.fail("save", "the head has %d outputs; give config.labels a name for each", outputs)
  end
  pcall(family.measure, model, c) -- a part that it cannot read is one that `compare` refuses by name
  local ok, skeleton = pcall(family.class --[[@as function]], c)
  if not ok then
    check.fail("save", "Transformers has no place for this model: %s", check.cause(skeleton))
  end
  compare(model, skeleton, "", family.apart)
  return skeleton
end

---@param family neap.Mapping
---@param c table<string, any>
---@param published table
local function write_config(family, c, published)
  for field in OUTDATED:gmatch "%S+" do
    published[field] = nil
  end
  for option, entry in pairs(family.fields) do
    local field, kind = unpack(entry)
    local value = c[option]
    published[field] = kind == "amount" and json.float(value)
      or kind == "id" and value and value - 1
      or value
  end
  for field in (family.rates or ""):gmatch "%S+" do
    published[field] = json.float(c.dropout == 0 and published[field] or c.dropout)
  end
  if c.labels then
    published.id2label, published.label2id = {}, {}
  end
  for i, label in ipairs(c.labels or {}) do
    published.id2label[tostring(i - 1)], published.label2id[label] = label, i - 1
  end
  local task = family.tasks[c.task]
  published.model_type, published.architectures = family.model_type, { task.saved_as or task[1] }
  for _, field in ipairs { "initializer_range", "initializer_factor", "init_std" } do
    published[field] = json.float(published[field])
  end
  if family.write then family.write(c, published) end
end

---@param family neap.Mapping
---@param model Module
---@param precision string
---@param published table which is brought up to date
---@return table<string, Tensor> tensors by their published names
return function(family, model, precision, published)
  local skeleton, held, tensors = skeleton_of(family, model), {}, {}
  write_config(family, skeleton.config, published)
  paths.walk(model, function(name, value) held[name] = value end)
  local first_of = {} -- where the class shares a tensor, so must the model
  paths.walk(skeleton, function(name, place)
    if not check.is_tensor(place) then return end
    if first_of[place] then
      if held[name] == held[first_of[place]] then return end
      check.fail("save", "Transformers has no place for %s apart from %s", name, first_of[place])
    end
    first_of[place] = name
    local link = links.of(family, family.tasks[skeleton.config.task], name, place)
    local x = check.is_tensor(held[name]) and held[name]:detach() or held[name]
    if dtype.is_float(x.dtype) then
      x = core.keep(core.mark(), weights.convert(name, x, precision))
    end
    for i, part in ipairs(#link.saved > 1 and { x:split(link.rows, 1) } or { x }) do
      tensors[link.saved[i]] = not links.matches(link.names[i], family.absent) and part or nil
    end
  end)
  return tensors
end
