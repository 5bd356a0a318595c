-- Declares an operator: `op(name, since, signature, attributes, run, extra)`.
--
-- `since` is the first opset with this meaning. A later row of the same name takes over from its own.
--
-- The signature lists the inputs as `name:kind`, then `-> n` for the most outputs (1), or `-> *`. An
-- input may end in `?` if it is optional, `*` for any number, or `@13` if it was an attribute of that
-- name before opset 13. Its kind says what `run` gets:
--   tensor (the default), or a list of them for a sequence
--   frozen  a tensor that training must not change
--   read    a tensor that `run` reads on the host
--   value   a tensor, or a Lua number in place of a known scalar
--   list, number  its elements, read on the host
--   numbers  a number for a scalar, and otherwise a list
--   shape, dtype, length  only that, so the result may be known on the host
--   raw     the value as onnx/run.lua holds it
--
-- An attribute is a number, which is its default; a list of the values that are supported, the default
-- first; or a kind of onnx/attributes.lua, with `?` if it is optional.
--
-- `run` takes the attributes and then the inputs. Axes and ids in both count from 0.

---@class neap.OnnxInput
---@field name string
---@field kind string
---@field is_required boolean
---@field is_read boolean its elements must reach the host
---@field is_unread boolean its elements do not matter
---@field since integer the first opset in which it is an input

---@class neap.OnnxAttribute
---@field kind string
---@field default any
---@field choices table<any, boolean>?
---@field is_required boolean?
---@field before integer? the opset in which it became an input

---@class neap.OnnxExtra
---@field manner "random"|"control"|nil `run` also takes the device, or the run, before the inputs
---@field refuse (fun(a: table, inputs: integer): string|false|nil)? finds what is wrong with a node

---@class neap.OnnxOperator: neap.OnnxExtra
---@field name string
---@field since integer
---@field inputs neap.OnnxInput[]
---@field rest neap.OnnxInput?
---@field outputs number
---@field attributes table<string, neap.OnnxAttribute>
---@field run function

local row = {
  all = {}, ---@type table<string, neap.OnnxOperator[]> each name's rows, oldest first
}

---@param entry number|string|table
---@return neap.OnnxAttribute
local function attribute_of(entry)
  if type(entry) == "number" then return { kind = "number", default = entry } end
  if type(entry) == "string" then
    return { kind = entry:match "%a+", is_required = not entry:find "?" }
  end
  local choices = {}
  for _, value in ipairs(entry) do
    choices[value] = true
  end
  return { kind = type(entry[1]), default = entry[1], choices = choices }
end

---@param name string
---@param since integer
---@param signature string
---@param attributes table<string, any>
---@param run function
---@param extra neap.OnnxExtra?
function row.op(name, since, signature, attributes, run, extra)
  local new = { name = name, since = since, run = run, inputs = {}, attributes = {} }
  local inputs, outputs = signature:match "^([^-]*)%-?>? ?(.*)"
  new.outputs = outputs == "*" and math.huge or tonumber(outputs) or 1
  new.manner, new.refuse = extra and extra.manner, extra and extra.refuse
  for key, entry in pairs(attributes) do
    new.attributes[key] = attribute_of(entry)
  end
  for key, kind, mark, moved in inputs:gmatch "([%w_]+):?(%a*)([?*]?)@?(%d*)" do
    local input = { name = key, kind = kind == "" and "tensor" or kind, is_required = mark ~= "?" }
    input.since = tonumber(moved) or 0
    input.is_read = kind == "list" or kind == "number" or kind == "numbers" or kind == "read"
    input.is_unread = kind == "shape" or kind == "dtype" or kind == "length"
    if mark == "*" then
      new.rest = input
    else
      table.insert(new.inputs, input)
    end
    if moved ~= "" then
      local as = kind == "list" and kind or "number"
      new.attributes[key] = { kind = as, is_required = input.is_required, before = input.since }
    end
  end
  row.all[name] = row.all[name] or {}
  table.insert(row.all[name], new)
end

return row
