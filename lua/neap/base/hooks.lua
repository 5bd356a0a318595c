-- Lists of hooks. A list never changes: adding or removing a hook makes a new one. So a hook may
-- remove itself as it runs, and `recompute` can put back the list that its first run had.
local hooks = {}

---@alias HookList { [1]: function }[] nil in place of an empty one

---@class HookHandle
---@field remove fun() does nothing the second time

---Adds a hook to the list at `owner[key]`.
---@param owner table
---@param key any
---@param fn function
---@param is_first boolean?
---@return HookHandle
function hooks.add(owner, key, fn, is_first)
  local entry, list = { fn }, { unpack(rawget(owner, key) or {}) }
  table.insert(list, is_first and 1 or #list + 1, entry)
  rawset(owner, key, list)
  local function remove()
    local before, rest = rawget(owner, key) or {}, {}
    for _, other in ipairs(before) do
      if other ~= entry then rest[#rest + 1] = other end
    end
    if #rest < #before then rawset(owner, key, rest[1] and rest) end
  end
  return { remove = remove }
end

return hooks
