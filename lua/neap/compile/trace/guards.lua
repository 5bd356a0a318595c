-- Notices when what a recording depends on has changed: a module's mode, a replaced layer, or a
-- replaced tensor in a module, a table or an upvalue.
local check = require "neap.base.check"
local core = require "neap.core"
local module = require "neap.nn.module"

local DEEPEST = 4 -- tables and functions, below a module or the compiled function

---A field or an upvalue, and what it held.
---@class Watched
---@field holder table|function
---@field key any
---@field value any
---@field storage integer? of a tensor
---@field leaf integer?

---@param holder table|function
---@param key any
---@return any
local function held(holder, key)
  if type(holder) == "function" then return (select(2, debug.getupvalue(holder, key))) end
  if key == "training" then return holder.training end
  return rawget(holder, key)
end

---@param holder table|function
---@param key any
---@return any key
---@return any value
local function next_held(holder, key)
  if type(holder) == "table" then return next(holder, key) end
  local name, value = debug.getupvalue(holder, (key or 0) + 1)
  return name and (key or 0) + 1, value
end

---What is found under one module, or under the function.
---@class Findings
---@field watched Watched[]
---@field modules Module[]
---@field has_used boolean? it holds a tensor that the recording uses

---@param holder table|function
---@param is_used fun(x: Tensor): boolean
---@return Findings
local function search(holder, is_used)
  local found, seen = { watched = {}, modules = {} }, { [package.loaded.neap] = true, [_G] = true }
  local function descend(owner, depth)
    local count = #found.watched
    seen[owner] = true
    for key, value in next_held, owner do
      local entry = { holder = owner, key = key, value = value }
      local can_hold = type(value) == "table" or type(value) == "function"
      if check.is_tensor(value) and is_used(value) then
        found.has_used, entry.storage, entry.leaf = true, core.identity(value)
        table.insert(found.watched, entry)
      elseif module.is_module(value) then
        table.insert(found.modules, value)
        table.insert(found.watched, entry)
      elseif can_hold and not seen[value] and depth < DEEPEST and descend(value, depth + 1) then
        table.insert(found.watched, entry)
      end
    end
    return #found.watched > count
  end
  descend(holder, 1)
  return found
end

---The modules that were called, hold a tensor that was used, or are linked to such a one.
---@param findings table<Module, Findings>
---@param pending Module[]
---@return table<Module, boolean>
local function related(findings, pending)
  local links, reached = {}, {}
  for owner, found in pairs(findings) do
    if found.has_used then pending[#pending + 1] = owner end
    for _, child in ipairs(found.modules) do
      links[owner], links[child] = links[owner] or {}, links[child] or {}
      links[owner][child], links[child][owner] = true, true
    end
  end
  while #pending > 0 do
    local each = table.remove(pending)
    for other in pairs(not reached[each] and links[each] or {}) do
      pending[#pending + 1] = other
    end
    reached[each] = true
  end
  return reached
end

---@param roots any[] the function, and its arguments that are objects
---@param called table<Module, boolean>
---@param is_used fun(x: Tensor): boolean
---@return fun(): boolean is_unchanged
return function(roots, called, is_used)
  local own, findings = search(roots, is_used), {}
  for _, each in ipairs(module.all()) do
    findings[each] = search(each, is_used)
    if called[each] then table.insert(own.modules, each) end
  end
  local watched = own.watched
  for each in pairs(related(findings, own.modules)) do
    watched[#watched + 1] = { holder = each, key = "training", value = each.training }
    for _, entry in ipairs(findings[each].watched) do
      watched[#watched + 1] = entry
    end
  end
  return function()
    for _, entry in ipairs(watched) do
      if not rawequal(held(entry.holder, entry.key), entry.value) then return false end
      if entry.storage then
        local storage, leaf = core.identity(entry.value)
        if storage ~= entry.storage or leaf ~= entry.leaf then return false end
      end
    end
    return true
  end
end
