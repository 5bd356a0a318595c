-- What a graph says of its inputs and outputs, and the check of a call against that.
local check = require "neap.base.check"
local tensors = require "neap.onnx.tensors"
local utf8 = require "neap.base.utf8"

local declared = {}

---@class neap.OnnxDeclared
---@field name string
---@field dtype string?
---@field shape (integer|string)[]? a size that may vary is its name, or "?"
---@field sequence true? it is a list of such tensors
---@field optional true?

---@param entry neap.OnnxDeclared
---@return string
local function text_of(entry)
  local words = { entry.optional and "optional" }
  words[#words + 1] = entry.sequence and "list of"
  words[#words + 1] = entry.dtype or "tensor"
  words[#words + 1] = entry.shape and check.shape_text(entry.shape)
  return table.concat(words, " ")
end

local ENTRY =
  { __tostring = function(entry) return utf8.printable(entry.name .. ": " .. text_of(entry)) end }
local LIST = {
  __tostring = function(list)
    local lines = {}
    for i, entry in ipairs(list) do
      lines[i] = tostring(entry)
    end
    return table.concat(lines, "\n")
  end,
}

---@param reader neap.Reader
---@param value table a ValueInfoProto
---@return neap.OnnxDeclared
local function entry_of(reader, value)
  local entry, kind = setmetatable({ name = value.name }, ENTRY), value.type or {}
  for _, word in ipairs { "optional", "sequence" } do
    local holder = kind[word .. "_type"]
    if holder then
      entry[word], kind = true, holder.elem_type or {}
    end
  end
  for _, field in ipairs { "map_type", "sparse_tensor_type", "sequence_type", "optional_type" } do
    if kind[field] then reader:fail("its %s is not supported", field) end
  end
  local tensor = kind.tensor_type or {}
  entry.dtype = (tensor.elem_type or 0) ~= 0 and tensors.dtype(reader, tensor.elem_type) or nil
  entry.shape = tensor.shape and {}
  for d, size in ipairs(tensor.shape and tensor.shape.dim or {}) do
    local is_fixed = size.dim_value and size.dim_value >= 0
    entry.shape[d] = is_fixed and size.dim_value or size.dim_param ~= "" and size.dim_param or "?"
  end
  return entry
end

---@param reader neap.Reader
---@param values table[] ValueInfoProtos
---@param role "input"|"output"
---@return neap.OnnxDeclared[] which prints a line for each
function declared.read(reader, values, role)
  local list = setmetatable({}, LIST)
  for i, value in ipairs(values) do
    reader.part = ("the %s '%s'"):format(role, value.name)
    list[i] = entry_of(reader, value)
  end
  reader.part = nil
  return list
end

---@param entry neap.OnnxDeclared
---@param x any
---@param device string
---@return string? problem
local function tensor_problem(entry, x, device)
  if not check.is_tensor(x) then return "is " .. check.describe(x) end
  local shape = x.shape
  local wanted = not entry.sequence and entry.shape or shape -- those in a list may differ
  local fits = #wanted == #shape and x.dtype == (entry.dtype or x.dtype)
  for d, size in ipairs(wanted) do
    fits = fits and (type(size) == "string" or size == shape[d])
  end
  if not fits then return ("is %s %s"):format(x.dtype, check.shape_text(shape)) end
  if x.device ~= device then return ("is on %s, and the model on %s"):format(x.device, device) end
end

---What is wrong with the inputs of a call, if anything.
---@param list neap.OnnxDeclared[]
---@param given table<string, any>
---@param device string
---@return string?
function declared.problem(list, given, device)
  local is_known = {}
  for _, entry in ipairs(list) do
    is_known[entry.name] = true
  end
  for name in pairs(given) do
    if not is_known[name] then
      return ("it has no input %s; it takes %s"):format(
        check.describe(name),
        check.key_list(is_known)
      )
    end
  end
  for _, entry in ipairs(list) do
    local value, problem = given[entry.name], nil
    if value == nil then
      problem = not entry.optional and "is missing"
    elseif not entry.sequence then
      problem = tensor_problem(entry, value, device)
    elseif type(value) ~= "table" then
      problem = "is " .. check.describe(value)
    else
      for _, x in ipairs(value) do
        problem = problem or tensor_problem(entry, x, device)
      end
    end
    if problem then
      return ("the input '%s' %s; it must be %s"):format(entry.name, problem, text_of(entry))
    end
  end
end

return declared
