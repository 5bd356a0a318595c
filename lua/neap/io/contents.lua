-- Splits what a checkpoint holds into a JSON outline and tensors by name, and joins them again.
-- docs/reference/checkpoints.md gives the outline's form.
local check = require "neap.base.check"
local core = require "neap.core"
local json = require "neap.io.json"

local contents = {}

local MOST_DEPTH = 32
local NOT_FINITE = { inf = math.huge, ["-inf"] = -math.huge, nan = 0 / 0 }

---Whether `value` is saved through its `state_dict`.
---@param value any
---@return boolean
function contents.has_state(value)
  return type(value) == "table" and type(value.state_dict) == "function"
end

---A string that is the same for tensors that show the same elements.
---@param x Tensor
---@return string
function contents.placement(x)
  local storage, offset = core.memory_of(x)
  return ("%d %d "):format(storage, offset) .. core.layout(x:detach())
end

---@param value table
---@param name string
---@return boolean is_list and otherwise its keys are all strings
local function check_keys(value, name)
  local count, strings = 0, 0
  for key in pairs(value) do
    count, strings = count + 1, strings + (type(key) == "string" and 1 or 0)
  end
  for i = 1, strings < count and count or 0 do
    if value[i] == nil then
      check.fail("checkpoint", "%s is neither a list nor a table of names", name)
    end
  end
  return strings < count
end

---@param values table<string, any>
---@return table<string, any> outline
---@return table<string, Tensor> tensors with tied ones once
function contents.split(values)
  local tensors, name_at = {}, {}
  local function add_tensor(x, name)
    local place = contents.placement(x)
    if not name_at[place] then
      while tensors[name] or name == "__metadata__" do
        name = name .. "_"
      end
      tensors[name], name_at[place] = x, name
    end
    return name_at[place]
  end
  local function outline(value, name, depth)
    if check.is_tensor(value) and value.dtype == "complex128" then -- which safetensors lacks
      return { complex = add_tensor(value:detach():view_as_real(), name) }
    end
    if check.is_tensor(value) then return { tensor = add_tensor(value, name) } end
    local kind = type(value)
    if kind == "number" and value - value ~= 0 then return { number = tostring(value) } end
    if kind == "number" or kind == "string" or kind == "boolean" then return value end
    if contents.has_state(value) then
      if depth > 1 then
        check.fail("checkpoint", "%s must be at the top, not inside a table", name)
      end
      return { state = outline(value:state_dict(), name, depth + 1) }
    end
    if kind ~= "table" then
      check.fail("checkpoint", "%s is a %s, which cannot be saved", name, kind)
    end
    if depth > MOST_DEPTH then
      check.fail("checkpoint", "%s nests too deeply, or holds itself", name)
    end
    local is_list, parts = check_keys(value, name), {}
    for i, item in ipairs(is_list and value or json.keys(value)) do
      local key = is_list and i or item
      parts[key] = outline(value[key], name .. "." .. key, depth + 1)
    end
    return is_list and parts or { table = parts }
  end
  local top = {}
  for key in pairs(values) do
    check.argument("checkpoint", "each name", "string", key)
  end
  for _, key in ipairs(json.keys(values)) do
    top[key] = outline(values[key], key, 1)
  end
  return top, tensors
end

---@param outline any
---@param tensors table<string, Tensor>
---@return any value nil if the outline is damaged
function contents.join(outline, tensors)
  if type(outline) ~= "table" then return outline end
  if outline.tensor then return tensors[outline.tensor] end
  if outline.complex then
    local x = tensors[outline.complex]
    local fits = x and x.dtype == "float64" and x.shape[x.ndim] == 2
    return fits and core.ops.as_complex(x):detach() or nil
  end
  if outline.number then return NOT_FINITE[outline.number] end
  if outline.state then return contents.join(outline.state, tensors) end
  local parts, value = json.is_list(outline) and outline or outline.table, {}
  if type(parts) ~= "table" then return nil end
  for key, part in pairs(parts) do
    value[key] = contents.join(part, tensors)
    if value[key] == nil then return nil end
  end
  return value
end

return contents
