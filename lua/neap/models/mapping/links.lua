-- The published tensors that each tensor of a model stands for.
local links = {}

---@param family neap.Mapping
---@param task neap.Task
---@param path string of a layer or a tensor
---@return string[]? names with a slash before those outside the prefix
local function look_up(family, task, path)
  local numbers = {}
  local pattern = path:gsub("%f[^.]%d+%f[.%z]", function(number)
    numbers[#numbers + 1] = tostring(tonumber(number) - 1)
    return "#"
  end)
  local own = task.weights or {}
  local found = own[path] or own[pattern] or family.weights[path] or family.weights[pattern]
  if not found then return nil end
  local names = {}
  for i, name in ipairs(type(found) == "table" and found or { found }) do
    local used = 0
    names[i] = tostring(name):gsub("#", function()
      used = used + 1
      return numbers[used]
    end)
  end
  return names
end

---@param family neap.Mapping
---@param task neap.Task
---@param path string
---@param x Tensor|Quantized
---@param ending string of each name
---@return neap.Link?
local function link_at(family, task, path, x, ending)
  local names = look_up(family, task, path)
  if not names then return nil end
  local link = { names = {}, rows = {}, saved = {} }
  for i, name in ipairs(names) do
    local outside = name:match "^/(.*)"
    link.names[i] = (outside or name) .. ending
    link.saved[i] = ((outside or task.is_bare) and "" or family.prefix) .. link.names[i]
    link.rows[i] = x.ndim > 0 and #x / #names or nil
  end
  return link
end

---@param family neap.Mapping
---@param task neap.Task
---@param name string of one of a model's tensors
---@param x Tensor
---@return neap.Link
function links.of(family, task, name, x)
  local layer, ending = name:match "^(.*)(%.[%a_]+)$"
  return link_at(family, task, name, x, "")
    or layer and link_at(family, task, layer, x, ending)
    or error(("%s has no published name for %s"):format(family.name, name))
end

---What Transformers calls a layer once it is loaded, as adapters do.
---@param family neap.Mapping
---@param name string as in a file
---@return string
function links.renamed(family, name)
  for _, rule in ipairs(family.renamed or {}) do
    name = name:gsub(unpack(rule))
  end
  return name
end

---What Transformers has in the place of a Linear, if it is where the class puts one.
---@param family neap.Mapping
---@param model Module
---@param path string
---@param weight Tensor|Quantized
---@return string[]? names of its layers
---@return integer[]? rows of each
function links.published(family, model, path, weight)
  local link = link_at(family, family.tasks[model.config.task], path, weight, "")
  if not link then return nil end
  for i, name in ipairs(link.saved) do
    link.saved[i] = links.renamed(family, name)
  end
  return link.saved, link.rows
end

---@param name string
---@param patterns string[]?
---@return boolean
function links.matches(name, patterns)
  for _, pattern in ipairs(patterns or {}) do
    if name:find(pattern) then return true end
  end
  return false
end

return links
