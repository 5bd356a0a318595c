-- The parameters and results of a public function. The parameters are those that it checks when it
-- is called. Its annotations give the results, and the types that a check leaves open.
local check = require "neap.base.check"
local declared = require "neap.tools.help.declared"

local signatures = {}

---Lists within lists. Where a tensor may stand too, the language server would take a `table` for one.
---@alias NestedList (Operand|string|NestedList)[]

---The type of each kind of argument that `check` knows.
signatures.TYPES = {
  amount = "number",
  boolean = "boolean",
  callable = "function|table",
  count = "integer",
  data = "number|boolean|Complex|NestedList",
  factor = "SparseMatrix|Operand",
  ids = "Tensor|NestedList",
  mapped = "integer|table",
  matrix = "Tensor|SparseMatrix",
  number = "number",
  numbers = "number|number[]",
  operator = "Tensor|SparseMatrix|function",
  order = "number|string",
  padding = 'integer|integer[]|"same"|"valid"',
  pointer = "ffi.cdata*|lightuserdata",
  scalar = "number|Complex",
  several = "Tensor|number|NestedList",
  shape = "integer[]",
  share = "number",
  size = "integer",
  source = "string|table",
  sparse = "SparseMatrix",
  string = "string",
  table = "table",
  tensor = "Tensor",
  tensors = "Tensor[]",
  value = "Operand",
  values = "Tensor|NestedList",
  weight = "Tensor|Quantized",
  whole = "integer",
  wholes = "integer|integer[]",
}

---@param fn any
---@return table<string, any>
local function upvalues(fn)
  local found = {}
  for i = 1, type(fn) == "function" and debug.getinfo(fn, "u").nups or 0 do
    local name, value = debug.getupvalue(fn, i)
    found[name] = value
  end
  return found
end

---@param fn any
---@param file string
---@return boolean
local function comes_from(fn, file)
  return type(fn) == "function" and debug.getinfo(fn, "S").source:sub(-#file) == file
end

---The reader of a function's arguments. It is found among the upvalues, so that no program pays at
---its start for a register of them.
---@param fn any
---@return function? of all the arguments
---@return function? of the options, where only they have one
local function readers_of(fn)
  local held, of_options = upvalues(type(fn) == "table" and fn.init or fn), nil
  if held.signature and held.options then
    return check.signature("", held.signature, held.options)
  end
  for _, name in ipairs(check.sorted_keys(held)) do
    if comes_from(held[name], "base/check.lua") then
      if upvalues(held[name]).parameters then return held[name] end
      of_options = upvalues(held[name]).kind_of and held[name] or of_options
    end
  end
  return nil, of_options
end

---@param kind string
---@param written string? the type in an annotation
---@return string
local function type_of(kind, written)
  local is_open = kind == "table" or not signatures.TYPES[kind]
  return is_open and written or signatures.TYPES[kind] or "any"
end

---@param reader function? made by `check.options`
---@return table<string, string>?
local function options_of(reader)
  local types = {}
  for key, kind in pairs(upvalues(reader).kind_of or {}) do
    types[key] = type_of(kind)
  end
  return next(types) and types or nil
end

---@param reader function made by `check.signature`
---@param written neap.DeclaredParameter[]
---@return neap.DeclaredParameter[]
local function checked_parameters(reader, written)
  local held, parameters = upvalues(reader), {}
  for i, checked in ipairs(held.parameters) do
    local name, kind, is_required = unpack(checked)
    local same = written[i] and written[i].name == name and written[i].type or nil
    parameters[i] = { name = name, type = type_of(kind, same), is_optional = not is_required }
  end
  if held.spreads then
    parameters[#parameters].type = "integer[]|integer"
    parameters[#parameters + 1] = { name = "...", type = "integer", is_optional = true }
  end
  return parameters
end

---The type of a function that a table's `init.lua` hands on to another file of its folder.
---@param folder string such as "neap.image"
---@param key string
---@return string?
local function in_folder(folder, key)
  for _, name in ipairs(check.sorted_keys(declared.files)) do
    local file = name:match "^(neap%..*)%." == folder and declared.files[name]
    if file and (file.members[key] or file.locals[key]) then
      return file.members[key] or file.locals[key]
    end
  end
end

---@param class string that has the function
---@param key string
---@param fn any
---@return neap.DeclaredFunction?
local function annotation_of(class, key, fn)
  local kind = declared.member(class, key)
  for name, file in pairs(kind and {} or declared.files) do
    local module = file.members[key] and package.loaded[name]
    if type(module) == "table" and fn and rawget(module, key) == fn then
      kind = file.members[key]
    end
  end
  if type(fn) == "table" then return declared.parse(declared.at(fn.init)) end
  local body = upvalues(fn).body
  return declared.parse(kind)
    or declared.parse(fn and declared.at(fn))
    or declared.parse(body and declared.at(body))
    or declared.parse(body and in_folder(class, key))
end

---@param class string the name in the source of the class or table that has the function
---@param key string
---@param fn any the function, or a class of modules, if it can be reached
---@return { parameters: neap.DeclaredParameter[]?, results: string[]?, options: table? }
function signatures.find(class, key, fn)
  if comes_from(fn, "base/later.lua") then fn = require(upvalues(fn).module)[key] end
  local written = annotation_of(class, key, fn) or {}
  local reader, of_options = readers_of(fn)
  local found = { parameters = written.parameters, results = written.results }
  if reader then
    found.parameters = checked_parameters(reader, written.parameters or {})
    found.options = options_of(upvalues(reader).read_options)
  elseif of_options and found.parameters then
    local last = found.parameters[#found.parameters]
    if last and last.type:find "^table" then
      found.options, found.parameters[#found.parameters] = options_of(of_options), nil
    end
  end
  return found
end

return signatures
