-- The names of what a module owns, such as `blocks.1.attention`.
local check = require "neap.base.check"
local modules = require "neap.base.modules"

local paths = {}

---@param value any
---@return boolean
local function is_plain(value) return type(value) == "table" and not getmetatable(value) end

---The keys of a module in the order of assignment, then any others: numbers rising, then names.
---@param owner table
---@return any[]
local function ordered_keys(owner)
  local keys, seen, rest = {}, {}, {}
  for _, key in ipairs(modules.keys_of[owner] or {}) do
    if not seen[key] then
      keys[#keys + 1], seen[key] = key, true
    end
  end
  for key in pairs(owner) do
    if not seen[key] and (type(key) == "number" or type(key) == "string") then
      rest[#rest + 1] = key
    end
  end
  table.sort(rest, function(a, b)
    if type(a) == type(b) then return a < b end
    return type(a) == "number"
  end)
  for _, key in ipairs(rest) do
    keys[#keys + 1] = key
  end
  return keys
end

---Calls `visit` on every module, tensor and quantised weight under `root`, once for each path to it.
---@param root Module
---@param visit fun(name: string, value: any, owner: table, key: any)
---@param is_shallow boolean? whether to stay out of the modules that it finds
function paths.walk(root, visit, is_shallow)
  local open = {} -- the owners above, so that a link back to one ends the path
  local function descend(owner, prefix)
    open[owner] = true
    for _, key in ipairs(ordered_keys(owner)) do
      local value, name = rawget(owner, key), prefix .. tostring(key)
      local is_module = modules.is_module(value)
      if check.is_weight(value) or (is_module and not open[value]) then
        visit(name, value, owner, key)
      end
      if (is_plain(value) or (is_module and not is_shallow)) and not open[value] then
        descend(value, name .. ".")
      end
    end
    open[owner] = nil
  end
  descend(root, "")
end

---What `accepts`, each by the first path that leads to it.
---@param root Module
---@param accepts fun(value: any): boolean?
---@return { [1]: string, [2]: any }[]
function paths.distinct(root, accepts)
  local entries, seen = {}, {}
  paths.walk(root, function(name, value)
    if accepts(value) and not seen[value] then
      entries[#entries + 1], seen[value] = { name, value }, true
    end
  end)
  return entries
end

---Puts `change(value, name)` wherever `accepts` a value. A shared one is changed once, and stays
---shared. If `change` raises, nothing is replaced.
---@param root Module
---@param accepts fun(value: any): boolean?
---@param change fun(value: any, name: string): any
function paths.replace(root, accepts, change)
  local changed, places = {}, {}
  paths.walk(root, function(name, value, owner, key)
    if not accepts(value) then return end
    changed[value] = changed[value] or change(value, name)
    places[#places + 1] = { owner, key, changed[value] }
  end)
  for _, each in ipairs(places) do
    rawset(unpack(each))
  end
end

---The place that a path names, which may be empty. A key may itself hold dots.
---@param owner table
---@param path string
---@return table? owner nil if the way to it is missing
---@return any key
local function place(owner, path)
  local function key_for(word)
    return rawget(owner, word) == nil and word:find "^%-?%d+$" and tonumber(word) or word
  end
  if rawget(owner, path) ~= nil or not path:find "%." then return owner, key_for(path) end
  for dot in path:gmatch "()%." do
    local inner = rawget(owner, key_for(path:sub(1, dot - 1)))
    if is_plain(inner) or modules.is_module(inner) then
      local found, key = place(inner, path:sub(dot + 1))
      if found then return found, key end
    end
  end
end

local read_get = check.signature("get_submodule", "name:string", {})

---@param root Module
---@param ... any see `Module:get_submodule`
---@return Module
function paths.get(root, ...)
  local name = read_get(...)
  if name == "" then return root end
  local owner, key = place(root, name)
  local found = owner and rawget(owner, key)
  if not modules.is_module(found) then
    local what = found and "is " .. check.describe(found) .. ", not a module" or "does not exist"
    check.fail("get_submodule", "'%s' %s", name, what)
  end
  return found
end

local read_set = check.signature("set_submodule", "name:string module:callable", { strict = false })

---@param root Module
---@param ... any see `Module:set_submodule`
function paths.set(root, ...)
  local name, new, options = read_set(...)
  local owner, key = place(root, name)
  local old = owner and rawget(owner, key)
  local leaves_gap = owner and type(key) == "number" and key ~= #owner + 1
  if not owner or key == "" or not old and (options.strict or leaves_gap) then
    check.fail("set_submodule", "'%s' does not exist", name)
  elseif old and not modules.is_module(old) and type(old) ~= "function" then
    check.fail("set_submodule", "'%s' is %s, not a module", name, check.describe(old))
  end
  owner[key] = new
end

return paths
