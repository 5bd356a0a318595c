-- neap.scope: frees tensors at a known moment, without waiting for Lua's collector.
local check = require "neap.base.check"
local core = require "neap.core"
local module = require "neap.nn.module"

---The tensors among the keys and values of these tables, and of every table within them.
---@param pending table[] emptied by the search
---@return Tensor[]
local function tensors_within(pending)
  local tensors, seen = {}, {}
  local function visit(value)
    if check.is_tensor(value) then
      tensors[#tensors + 1] = value
    elseif type(value) == "table" and not seen[value] then
      pending[#pending + 1], seen[value] = value, true
    end
  end
  while #pending > 0 do
    for key, value in next, table.remove(pending) do
      visit(key)
      visit(value)
    end
  end
  return tensors
end

---@param mark integer
---@param ok boolean
---@param ... any the results, or the error
---@return any ...
local function close(mark, ok, ...)
  local owners = module.all() ---@type table[]
  owners[#owners + 1] = { ... }
  core.sweep(mark, tensors_within(owners))
  return check.conclude(ok, ...)
end

---Calls `fn(...)`, and then frees the tensors that it made, except its results, gradients, and
---what modules and optimizers hold.
---@param fn function
---@param ... any
---@return any ...
return function(fn, ...)
  check.argument("scope", "fn", "callable", fn)
  return close(core.mark(), pcall(fn, ...))
end
