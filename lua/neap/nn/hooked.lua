-- Calls a module that has hooks.
local check = require "neap.base.check"
local core = require "neap.core"

---@param ... any
---@return table
local function pack(...) return { n = select("#", ...), ... } end

---What a pre-hook gave: the arguments one by one, or in a list as it got them.
---@param given table
---@return any[]
local function as_arguments(given)
  local first = given[1]
  local is_list = given.n == 1 and type(first) == "table" and not getmetatable(first) and first[1]
  return is_list and first or { unpack(given, 1, given.n) }
end

---@param module Module
---@param before HookList?
---@param after HookList?
---@param ... any
---@return any ...
return function(module, before, after, ...)
  local arguments = { ... }
  for i, x in pairs(arguments) do -- handles of our own, which a hook may store and no caller frees
    if check.is_tensor(x) then arguments[i] = core.share(x) end
  end
  for _, entry in ipairs(before or {}) do
    local given = pack(entry[1](module, arguments))
    if given[1] ~= nil then arguments = as_arguments(given) end
  end
  local forward, mark = module.forward, core.mark()
  local finish = forward == getmetatable(module).own_forward and core.keep or core.spare
  local results = pack(finish(mark, forward(module, unpack(arguments, 1, table.maxn(arguments)))))
  for _, entry in ipairs(after or {}) do
    local given = pack(entry[1](module, arguments, unpack(results, 1, results.n)))
    if given[1] ~= nil then results = given end
  end
  return unpack(results, 1, results.n)
end
