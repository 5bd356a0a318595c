-- Makes a model of a mapped family from its config.json and its tensors.
local check = require "neap.base.check"
local core = require "neap.core"
local fields = require "neap.models.config.fields"
local json = require "neap.io.json"
local links = require "neap.models.mapping.links"
local mapping = require "neap.models.mapping"
local neap = require "neap.ops"
local paths = require "neap.nn.paths"
local weights = require "neap.models.weights"

---@param path string
---@param published table
---@return string[]|integer
local function labels_of(path, published)
  local names, labels = fields.filled(published.id2label), {}
  if not names then return fields.read(path, "num_labels", "size", published.num_labels or 2) end
  for _ in pairs(fields.read(path, "id2label", "table", names)) do
    local key = tostring(#labels)
    local name = type(names[key]) == "number" and tostring(names[key]) or names[key]
    labels[#labels + 1] = fields.read(path, "id2label's " .. key, "string", name)
  end
  return labels
end

---@param path string
---@param family neap.Mapping
---@param published table
---@param options table see `models.load`
---@return table<string, any> c for the class
---@return boolean is_new whether the head is to be
local function read_options(path, family, published, options)
  local c, own = {}, mapping.task_of(path, family, published)
  if not (own or options.task or options.labels) then
    local format = "%s: the architecture %s is not supported; give a task, one of %s"
    local architecture = check.describe(published.architectures[1])
    check.fail("load", format, path, architecture, check.key_list(family.tasks))
  end
  local has_labels = own and family.tasks[own].is_labelled
  c.task, c.labels =
    options.task or (has_labels or not options.labels) and own or nil, options.labels
  mapping.settle_task(family, c)
  local task = family.tasks[c.task]
  local labels = task.is_labelled and mapping.read_labels("load", labels_of(path, published))
  local is_same = options.brought and labels and options.labels == #labels -- PEFT keeps no names
  local is_new = options.labels
    and not (c.task == own and (is_same or mapping.is_same(labels, c.labels)))
  if task.is_labelled and not is_new then c.labels = labels end
  for _, fixed in ipairs { fields.FIXED, family.fixed, task.fixed } do
    for field, allowed in pairs(fixed) do
      fields.check_fixed(path, field, published[field], allowed)
    end
  end
  for option, entry in pairs(family.fields) do
    local field, kind = unpack(entry)
    local value = fields.given(published[field])
    if value ~= nil then
      value = fields.read(path, field, kind == "id" and "count" or kind, value)
      c[option] = kind == "id" and value + 1 or value
    else
      c[option] = entry[3]
    end
  end
  if is_new then c.problem_type = nil end -- which told of the old head
  return c, is_new or false
end

---Drops the names' prefix, and renames what TensorFlow called gamma and beta.
---@param family neap.Mapping
---@param loaded table<string, Tensor>
---@return table<string, Tensor>
local function tidy(family, loaded)
  local tensors = {}
  for name, x in pairs(loaded) do
    if name:sub(1, #family.prefix) == family.prefix then name = name:sub(#family.prefix + 1) end
    name =
      name:gsub("LayerNorm%.gamma$", "LayerNorm.weight"):gsub("LayerNorm%.beta$", "LayerNorm.bias")
    tensors[name] = x
  end
  return tensors
end

---@param place string
---@param copies table<string, string>
---@param wanted table<string, boolean>
---@param tensors table<string, Tensor>
local function drop_copies(place, copies, wanted, tensors)
  for _, copy in ipairs(json.keys(copies)) do
    local x, original = not wanted[copy] and tensors[copy], tensors[copies[copy]]
    if x and original then
      if not (mapping.is_same(x.shape, original.shape) and x:eq(original):all():item()) then
        check.fail("load", "%s: %s differs from %s, to which it is tied", place, copy, copies[copy])
      end
    end
    if x then
      tensors[copies[copy]], tensors[copy] = original or x, nil
    end
  end
end

---Adds to the tensors those that no file holds, and those of a new head.
---@param family neap.Mapping
---@param name string of one of the model's tensors
---@param x Tensor
---@param link neap.Link
---@param is_new boolean|table<string, boolean> or the only tensors that are, which an adapter brings
---@param tensors table<string, Tensor>
local function make_up(family, name, x, link, is_new, tensors)
  for i, published in ipairs(link.names) do
    local is_drawn = (is_new == true or is_new and is_new[link.saved[i]])
      and (name:find "^head%." or name:find "^pooler%." and not tensors[published])
    local is_count = name:find "num_batches_tracked$" and not tensors[published]
    if is_drawn or is_count or links.matches(published, family.absent) then
      local shape = x.shape
      shape[1] = link.rows[i]
      tensors[published] = neap.zeros(shape, { dtype = x.dtype })
      if is_drawn then mapping.draw(name, tensors[published]) end
    end
  end
end

---@param place string
---@param family neap.Mapping
---@param model Module uninitialised
---@param tensors table<string, Tensor> which are used up
---@param is_new boolean|table<string, boolean>
local function fill(place, family, model, tensors, is_new)
  local task, jobs, wanted = family.tasks[model.config.task], {}, {}
  for i, entry in ipairs(paths.distinct(model, check.is_tensor)) do
    jobs[i] = { entry[2], nil, links.of(family, task, entry[1], entry[2]) }
    make_up(family, entry[1], entry[2], jobs[i][3], is_new, tensors)
    for _, name in ipairs(jobs[i][3].names) do
      wanted[name] = true
    end
  end
  drop_copies(place, task.copies or {}, wanted, tensors)
  local last = jobs[#jobs][3].names[1]
  if task.is_labelled and not tensors[last] then
    check.fail("load", "%s: it lacks %s; give labels to begin a new head", place, last)
  end
  for _, job in ipairs(jobs) do
    job[2] = weights.take_parts(place, job[3], job[1], tensors)
  end
  for _, name in ipairs(json.keys(tensors)) do
    if not links.matches(name, family.unused) then
      check.fail("load", "%s: config.json has no place for %s", place, name:sub(1, 200))
    end
    core.free(tensors[name])
  end
  for _, job in ipairs(jobs) do
    core.keep(core.mark(), weights.assign(unpack(job)))
  end
end

---@param family neap.Mapping
---@param config_path string
---@param published table what that holds
---@param options table see `models.load`
---@param open fun(): table<string, Tensor>, string gives the tensors, and their file
---@return Module
return function(family, config_path, published, options, open)
  local c, is_new = read_options(config_path, family, published, options)
  local loaded, path = open()
  local tensors = tidy(family, loaded)
  if family.read then family.read(config_path, published, c, tensors) end
  if family.depth(c) > #json.keys(tensors) then
    check.fail("load", "%s: it has too few tensors for %.14g layers", path, family.depth(c))
  end
  c.device, c.dtype, c.dropout, c.recompute =
    options.device, options.dtype or "float32", options.dropout, options.recompute
  c.uninitialised = true
  local ok, model = pcall(family.class --[[@as function]], c)
  if not ok then check.fail("load", "%s: %s", config_path, check.cause(model)) end
  fill(path, family, model, tensors, is_new and (options.brought or true))
  return model
end
