-- Arguments and results that hold tensors in plain tables.
local check = require "neap.base.check"
local core = require "neap.core"

local tree = {}

local DEEPEST = 32

---@param ... any
---@return table
function tree.pack(...) return { n = select("#", ...), ... } end

---@param value any
---@return boolean
function tree.is_branch(value) return type(value) == "table" and not getmetatable(value) end

---@param name string
---@param fn function
---@param value any
---@param partner any
---@param depth integer
---@return any
local function map(name, fn, value, partner, depth)
  if check.is_tensor(value) then return fn(value, partner) end
  if partner == false or not tree.is_branch(value) then return value end
  if depth > DEEPEST then check.fail(name, "tables nest over %d deep, or in a cycle", DEEPEST) end
  local copy, is_same, has_entries = {}, true, tree.is_branch(partner)
  for key, entry in pairs(value) do
    local own = partner
    if has_entries then own = partner[key] end
    copy[key] = map(name, fn, entry, own, depth + 1)
    is_same = is_same and rawequal(copy[key], entry)
  end
  return is_same and value or copy
end

---`value` with `fn(x, entry)` for each tensor x. The entry is what `partner` has at the same place, or
---on the way there. A table whose entry is false is passed by, and one with no change is not copied.
---@param name string of the transform
---@param fn fun(x: Tensor, entry: any): any
---@param value any
---@param partner any
---@return any
function tree.map(name, fn, value, partner) return map(name, fn, value, partner, 0) end

---@param name string
---@param value any
---@return Tensor[]
function tree.tensors(name, value)
  local list = {}
  tree.map(name, function(x)
    list[#list + 1] = x
    return x
  end, value)
  return list
end

---Refuses a sparse matrix that a transform would pass through, but should change.
---@param name string
---@param what string
---@param root any
---@param level integer? of a vmap, which changes only what it has batched
function tree.refuse_sparse(name, what, root, level)
  local seen = {}
  local function visit(value)
    if check.is_sparse(value) and (not level or core.level(value.stored) == level) then
      check.fail(name, "%s is a sparse matrix; use its values(), or to_dense() of it", what)
    elseif tree.is_branch(value) and not seen[value] then
      seen[value] = true
      for _, entry in pairs(value) do
        visit(entry)
      end
    end
  end
  visit(root)
end

---`value` with the entries of `list` in the places of its tensors.
---@param name string
---@param value any
---@param list any[]
---@return any
function tree.filled(name, value, list)
  local used = 0
  return tree.map(name, function()
    used = used + 1
    return list[used]
  end, value)
end

return tree
