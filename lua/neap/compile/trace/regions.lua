-- Under `recompute`, the library sets modules' fields back for the second run, and forward after it.
-- This does the same to what a twin sees there, and makes the recording depend on no more fields.
local fields = require "neap.base.fields"
local follow = require "neap.compile.trace.follow"
local neap = require "neap.ops"

---For each module that a first run called, how many assignments had been made by then.
---@alias Region table<Module, integer>

---@param state State
---@param region Region
---@return { [1]: Module, [2]: any, [3]: any }[] the module, key and value of each field that it set back
local function rewind(state, region)
  local present = {}
  for i = #state.assignments, 1, -1 do
    local each = state.assignments[i]
    local module, cells, key, cell = each.holder.object, each.holder.cells, each.id, each.replaced
    if region[module] and i > region[module] then
      if not each.is_overwritten then present[#present + 1] = { module, each.key, each.value } end
      cells[key] = cell and { value = cell.value, raw = rawget(module, key) }
    end
  end
  return present
end

---Adds the models for it.
---@param state State
---@param models table<function, function>
return function(state, models)
  local open = {} ---@type table<Region, boolean>
  models[fields.note] = function(module)
    for region in pairs(open) do
      region[module] = region[module] or #state.assignments
    end
    return fields.note(module)
  end
  models[neap.recompute] = function(fn, ...)
    if type(fn) ~= "function" and not follow.metamethod(fn, "__call") then
      return neap.recompute(follow.lower(fn))
    end
    local region, present = {}, {}
    local function finish(...)
      open[region] = nil
      for _, field in ipairs(present) do
        state:write(field[1], field[2], field[3])
      end
      return ...
    end
    local function run(...)
      open[region], present = true, rewind(state, region)
      fields.note_among(models[fields.note], ...)
      return finish(follow.callee(fn)(...))
    end
    return neap.recompute(run, ...)
  end
end
