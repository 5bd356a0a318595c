-- The modules that are alive. Scopes spare the tensors that they hold.
local modules = {}

---@type table<table, boolean>
local alive = setmetatable({}, { __mode = "k" })

---@param module Module
function modules.add(module) alive[module] = true end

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
