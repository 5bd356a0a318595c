-- The modules that are alive. Scopes spare the tensors that they hold.
local modules = {}

---For each, its keys in the order of assignment.
---@type table<table, any[]>
local alive = setmetatable({}, { __mode = "k" })
modules.keys_of = alive

---@param module Module
function modules.add(module) alive[module] = {} end

---@param value any
---@return boolean
function modules.is_module(value) return alive[value] ~= nil end

---Every module that has not been collected.
---@return Module[]
function modules.all()
  local list = {}
  for module in pairs(alive) do
    list[#list + 1] = module
  end
  return list
end

return modules
