-- The families that one table describes: the options and their fields in config.json, the tasks, and
-- the published names of the layers. `read` and `write` load and save by it.
local check = require "neap.base.check"
local fields = require "neap.models.config.fields"
local layer = require "neap.nn.layer"
local module = require "neap.nn.module"
local nn = require "neap.nn"

local mapping = {}

---The file of each, by its model_type.
local FILES = {
  bert = "bert",
  distilbert = "bert",
  resnet = "resnet",
  roberta = "bert",
  t5 = "t5",
  vit = "vit",
  whisper = "whisper",
  ["xlm-roberta"] = "bert",
}
mapping.FILES = FILES

---Our layers or tensors, and their published names. Each # is a number, from 1 in ours and from 0 in
---theirs. Several names mean that ours is those, one above another. A name that begins with a slash
---stands outside the prefix.
---@alias neap.PublishedNames table<string, string|string[]>

---@class neap.Task
---@field [integer] string architectures that load as this task; the first is saved
---@field saved_as string? the architecture, where it loads as another task
---@field weights neap.PublishedNames? beside the family's
---@field is_labelled boolean? its head has an output for each label
---@field is_bare boolean? its tensors are saved without the prefix
---@field copies table<string, string>? tensors that files may repeat under another name: copy -> original
---@field fixed table<string, any[]>?

---@class neap.Mapping
---@field name string of the class in neap.models
---@field model_type string
---@field prefix string
---@field fields table<string, { [1]: string, [2]: string, [3]: any }> option -> field, kind, default; an "id" counts from 0 there
---@field options table<string, any>? those with no field, as for `check.options`
---@field rates string? the fields that `dropout` stands for, apart by spaces
---@field fixed table<string, any[]> the values that other fields may have, if they are given
---@field task string the default
---@field tasks table<string, neap.Task>
---@field weights neap.PublishedNames
---@field renamed string[][]? patterns of names in files, each with what Transformers puts for it on loading
---@field unused string[]? patterns of tensors that a file may hold for another task, or for none
---@field absent string[]? patterns of tensors that no file holds, and whose values have no effect
---@field apart string? a field of the model that `read_more` and `write_more` take care of
---@field free string? options that the model reads at each use, apart by spaces
---@field init fun(self: Module, c: table<string, any>)
---@field forward fun(self: Module, ...): ...
---@field initialise fun(model: Module)? in place of normal weights and zero biases
---@field depth fun(c: table<string, any>): number how many blocks the options ask for
---@field measure fun(model: Module, c: table<string, any>) brings options up to date with the layers
---@field read fun(path: string, published: table, options: table, tensors: table<string, Tensor>)? what `fields` cannot say
---@field write fun(c: table<string, any>, published: table)? the same
---@field read_more fun(model: Module, find: fun(name: string, is_required: boolean?): string?)? other files
---@field write_more (fun(model: Module, draft: string): string[]?)? the same; gives the files that are outdated
---@field class Module?

---@type table<string, neap.Mapping>, table<string, neap.Mapping>
local by_type, by_name = {}, {}

---@param model_type any
---@return neap.Mapping?
function mapping.named(model_type)
  if FILES[model_type] then require("neap.models." .. FILES[model_type]) end
  return by_type[model_type]
end

---@param model any
---@return neap.Mapping?
function mapping.of(model)
  local found = module.is_module(model) and by_name[module.name(model)]
  return found and getmetatable(model).__index == found.class and found or nil
end

---@param path string
---@param family neap.Mapping
---@param published table what config.json holds
---@return string? task if it has one for the file's architecture
function mapping.task_of(path, family, published)
  local listed = fields.filled(published.architectures)
  if not listed then return family.task end
  local architecture = fields.read(path, "architectures", "table", listed)[1]
  for name, task in pairs(family.tasks) do
    for _, known in ipairs(task) do
      if known == architecture then return name end
    end
  end
end

---@param name string of the function
---@param labels any names, or how many there are
---@return string[]
function mapping.read_labels(name, labels)
  local names = {}
  if type(labels) == "table" then
    for i = 1, math.max(table.maxn(labels), 1) do
      names[i] = check.argument(name, "label " .. i, "string", labels[i])
    end
    for key in pairs(labels) do
      if not names[key] then
        check.fail(name, "labels must be a list from 1, and has the key %s", check.describe(key))
      end
    end
  elseif check.argument(name, "labels", "size", labels) > 2 ^ 20 then
    check.fail(name, "%.14g labels are over the limit of 2^20", labels)
  end
  for i = 1, type(labels) == "number" and labels or 0 do
    names[i] = "LABEL_" .. i - 1
  end
  return names
end

---@param name string of a parameter
---@param x Tensor
function mapping.draw(name, x)
  if name:find "bias$" then
    nn.init.zeros_(x)
  elseif x.ndim > 1 then
    nn.init.normal_(x, { std = 0.02 })
  end
end

---@generic T
---@param value T
---@return T copy of it, and of the tables in it
function mapping.copy(value)
  if type(value) ~= "table" or getmetatable(value) then return value end
  local copy = {}
  for key, inner in pairs(value) do
    copy[key] = mapping.copy(inner)
  end
  return copy
end

---@param a any
---@param b any
---@return boolean
function mapping.is_same(a, b)
  if type(a) ~= "table" or type(b) ~= "table" then return a == b end
  for key, value in pairs(a) do
    if not mapping.is_same(value, b[key]) then return false end
  end
  for key in pairs(b) do
    if a[key] == nil then return false end
  end
  return true
end

---The options that only shaped each model's layers, as they were then.
---@type table<Module, table<string, any>>
local made_with = setmetatable({}, { __mode = "k" })

local PROBLEMS =
  { regression = true, single_label_classification = true, multi_label_classification = true }

---Raises if one of those has been changed, or `problem_type` is unknown, since that would have no effect.
---@param model Module
function mapping.check_config(model)
  local problem = model.config.problem_type
  if problem and not PROBLEMS[problem] then
    local format = "problem_type must be one of %s, not %s"
    check.fail(module.name(model), format, check.key_list(PROBLEMS), check.describe(problem))
  end
  for option, kept in pairs(made_with[model]) do
    if not mapping.is_same(kept[1], model.config[option]) then
      local format = "config.%s is read only when the model is made; change the layers themselves"
      check.fail(module.name(model), format, option)
    end
  end
end

---@param family neap.Mapping
---@return table<string, any> spec for `check.options`
local function options_of(family)
  local spec = mapping.copy(family.options or {})
  for option, entry in pairs(family.fields) do
    spec[option] = { entry[2] == "id" and "size" or entry[2], entry[3] }
  end
  spec.task, spec.labels = { "string" }, { "data" }
  spec.dropout, spec.recompute = { "share", 0 }, false
  return spec
end

---@param family neap.Mapping
---@param c table<string, any>
local function settle_task(family, c)
  local labelled = nil
  for name, task in pairs(family.tasks) do
    if task.is_labelled and not (labelled and name ~= "text-classification") then
      labelled = name
    end
  end
  c.task = c.task or c.labels and labelled or family.task
  local task = family.tasks[c.task]
  if not task then
    local known = check.key_list(family.tasks)
    check.fail(family.name, "unknown task %s; it has %s", check.describe(c.task), known)
  elseif c.labels and not task.is_labelled then
    check.fail(family.name, "the task %s has no labels", c.task)
  end
  c.labels = task.is_labelled and mapping.read_labels(family.name, c.labels or 2) or nil
end
mapping.settle_task = settle_task

---@param model Module
local function draw_all(model)
  for _, entry in ipairs(model:named_parameters()) do
    mapping.draw(unpack(entry))
  end
end

---The class of a family, whose models are made from one table of options.
---@param family neap.Mapping
---@return Module
function mapping.class(family)
  local spec, free = options_of(family), " labels recompute " .. (family.free or "") .. " "
  local shaping, initialise = check.sorted_keys(spec), family.initialise or draw_all
  family.class = layer.class(family.name, "", spec, function(self, given)
    local c = mapping.copy(given)
    settle_task(family, c)
    self.config, made_with[self] = c, {}
    family.init(self, c)
    if not c.uninitialised then initialise(self) end
    c.uninitialised = nil -- the config may go on to make another model
    for _, option in ipairs(shaping) do
      made_with[self][option] = not free:find(" " .. option .. " ") and { mapping.copy(c[option]) }
        or nil
    end
  end, function(self, ...)
    mapping.check_config(self)
    return family.forward(self, ...)
  end)
  by_type[family.model_type], by_name[family.name] = family, family
  return family.class
end

return mapping
