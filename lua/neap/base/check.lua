-- Checks arguments and options, and raises errors at the user's line.
local complex = require "neap.base.complex"
local core = require "neap.core"

local check = {}

local metatable = core.metatable

---Raises "name: message". Under a public function, that function's name is used.
---@param name string
---@param format string
---@param ... any
---@return any ... never, but it may stand where a value is needed
function check.fail(name, format, ...) core.fail(name, format:format(...)) end

---Returns what a protected call did, or raises its error again.
---@param ok boolean
---@param ... any
---@return any ...
function check.conclude(ok, ...)
  if not ok then error((select(1, ...)), 0) end
  return ...
end

---What went wrong, from a caught error, without its place and its function's name.
---@param problem any
---@return string
function check.cause(problem)
  return (tostring(problem):gsub("^[^\n]-:%d+: ", ""):gsub("^[%w_.]+: ", ""))
end

---@param value any
---@return boolean
function check.is_tensor(value) return getmetatable(value) == metatable end

---@param value any
---@return boolean
function check.is_quantized(value)
  local meta = type(value) == "userdata" and getmetatable(value)
  return type(meta) == "table" and meta.is_quantized == true
end

---@param value any
---@return boolean
function check.is_sparse(value)
  local meta = type(value) == "table" and getmetatable(value)
  return type(meta) == "table" and meta.is_sparse == true
end

---Whether `linear` and `embedding` take it as their weight.
---@param value any
---@return boolean
function check.is_weight(value) return check.is_tensor(value) or check.is_quantized(value) end

---A few words on a value, for a message.
---@param value any
---@return string
function check.describe(value)
  if check.is_tensor(value) then return "a tensor" end
  if check.is_quantized(value) then return "a quantised weight (see its dequantize method)" end
  if check.is_sparse(value) then return "a sparse matrix (see its to_dense method)" end
  if type(value) == "string" then return ("'%s'"):format(value:sub(1, 40)) end
  if type(value) == "number" or type(value) == "boolean" or value == nil or complex.is(value) then
    return tostring(value)
  end
  return "a " .. type(value)
end

---@param shape integer[]
---@return string
function check.shape_text(shape) return "[" .. table.concat(shape, ", ") .. "]" end

---The shape to which all these broadcast.
---@param name string
---@param shapes integer[][]
---@return integer[]
function check.broadcast(name, shapes)
  local joint = {}
  for _, shape in ipairs(shapes) do
    local wider, ndim = {}, math.max(#joint, #shape)
    for d = 1, ndim do
      local have, size = joint[d - ndim + #joint] or 1, shape[d - ndim + #shape] or 1
      if have ~= size and have ~= 1 and size ~= 1 then
        local first, second = check.shape_text(joint), check.shape_text(shape)
        check.fail(name, "shapes %s and %s do not broadcast", first, second)
      end
      wider[d] = have == 1 and size or have
    end
    joint = wider
  end
  return joint
end

---@param value any
---@return boolean
local function is_whole(value) return type(value) == "number" and value % 1 == 0 end

---@param value any
---@param is_entry fun(entry: any): boolean
---@return boolean
local function is_list(value, is_entry)
  if type(value) ~= "table" then return false end
  local count = 0
  for _ in pairs(value) do
    count = count + 1
    if not is_entry(value[count]) then return false end
  end
  return true
end

---@param name type
---@return fun(value: any): boolean
local function has_type(name)
  return function(value) return type(value) == name end
end

local is_number = has_type "number"

---Each kind of argument: how a message names it, and its test.
---@type table<string, { [1]: string, [2]: fun(value: any): boolean }>
local kinds = {
  tensor = { "a tensor", check.is_tensor },
  weight = { "a tensor", check.is_weight },
  sparse = { "a sparse matrix", check.is_sparse },
  matrix = { "a tensor", function(v) return check.is_tensor(v) or check.is_sparse(v) end },
  factor = {
    "a sparse matrix, a tensor or a number",
    function(v) return is_number(v) or check.is_tensor(v) or check.is_sparse(v) or complex.is(v) end,
  },
  operator = {
    "a sparse matrix, a tensor or a function",
    function(v) return check.is_tensor(v) or check.is_sparse(v) or type(v) == "function" end,
  },
  number = { "a number", is_number },
  scalar = { "a real or complex number", function(v) return is_number(v) or complex.is(v) end },
  boolean = { "true or false", has_type "boolean" },
  string = { "a string", has_type "string" },
  table = { "a table", has_type "table" },
  whole = { "a whole number", is_whole },
  count = { "a whole number, 0 or more", function(v) return is_whole(v) and v >= 0 end },
  size = { "a whole number above 0", function(v) return is_whole(v) and v > 0 end },
  amount = { "a number, 0 or more", function(v) return is_number(v) and v >= 0 end },
  share = { "a number from 0 to 1", function(v) return is_number(v) and v >= 0 and v <= 1 end },
  value = {
    "a tensor or a number",
    function(v) return is_number(v) or check.is_tensor(v) or type(v) == "boolean" or complex.is(v) end,
  },
  data = {
    "a number, a boolean or nested lists of them",
    function(v) return is_number(v) or type(v) == "boolean" or type(v) == "table" or complex.is(v) end,
  },
  shape = { "a list of whole numbers", function(v) return is_list(v, is_whole) end },
  wholes = {
    "a whole number or a list of them",
    function(v) return is_whole(v) or is_list(v, is_whole) end,
  },
  numbers = {
    "a number or a list of them",
    function(v) return is_number(v) or is_list(v, is_number) end,
  },
  mapped = {
    "a dimension, or a list with an entry for each value",
    function(v) return is_whole(v) or type(v) == "table" end,
  },
  order = { "a number or a name", function(v) return is_number(v) or type(v) == "string" end },
  padding = {
    "a whole number, a list of them, 'same' or 'valid'",
    function(v) return is_whole(v) or is_list(v, is_whole) or v == "same" or v == "valid" end,
  },
  ids = {
    "an integer tensor or a list of positions",
    function(v) return check.is_tensor(v) or type(v) == "table" end,
  },
  values = {
    "a tensor or a list of numbers",
    function(v) return check.is_tensor(v) or type(v) == "table" end,
  },
  several = {
    "a number, a list or a tensor",
    function(v) return is_number(v) or check.is_tensor(v) or type(v) == "table" end,
  },
  source = {
    "a name or a table",
    function(v) return type(v) == "string" or type(v) == "table" end,
  },
  pointer = {
    "an FFI pointer or array, or a light userdata",
    function(v)
      if type(v) == "userdata" then return debug.getfenv(v) == nil end
      return type(v) == "cdata" and tostring(require("ffi").typeof(v)):find "[*%]]>$" ~= nil
    end,
  },
  tensors = { "a list of tensors", function(v) return is_list(v, check.is_tensor) end },
  callable = {
    "a function",
    function(v)
      local meta = getmetatable(v)
      return type(v) == "function" or (type(meta) == "table" and meta.__call ~= nil)
    end,
  },
}

---Raises unless `value` is of this kind.
---@generic T
---@param name string of the function
---@param what string the argument
---@param kind string a key of `kinds`
---@param value T
---@return T
function check.argument(name, what, kind, value)
  local rule = kinds[kind]
  if not rule[2](value) then
    check.fail(name, "%s must be %s, not %s", what, rule[1], check.describe(value))
  end
  return value
end

---Whether a target of `to` is meant as a device, and not as a dtype.
---@param target string
---@return boolean
function check.names_device(target)
  return target == "cpu" or (target:find "^cuda" or target:find "^vulkan") ~= nil
end

---@param keys table<any, any>
---@return string[]
function check.sorted_keys(keys)
  local names = {}
  for key in pairs(keys) do
    names[#names + 1] = tostring(key)
  end
  table.sort(names)
  return names
end

---@param keys table<any, any>
---@return string
function check.key_list(keys)
  local names = check.sorted_keys(keys)
  return #names > 0 and table.concat(names, ", ") or "none"
end

---Makes a reader of options. An entry of `spec` is a default, or `{ kind, default }`.
---The reader's result may be shared, and must not be changed.
---@param name string
---@param spec table<string, any>
---@return fun(given: table?): table<string, any>
function check.options(name, spec)
  local defaults, kind_of = {}, {}
  for key, entry in pairs(spec) do
    if type(entry) == "table" then
      kind_of[key], defaults[key] = entry[1], entry[2]
    else
      kind_of[key], defaults[key] = type(entry), entry
    end
  end
  return function(given)
    if given == nil then return defaults end
    local options = {}
    for key, value in pairs(defaults) do
      options[key] = value
    end
    for key, value in pairs(check.argument(name, "the options", "table", given)) do
      if not kind_of[key] then
        check.fail(
          name,
          "unknown option %s; it takes %s",
          check.describe(key),
          check.key_list(spec)
        )
      end
      options[key] = check.argument(name, key, kind_of[key], value)
    end
    return options
  end
end

---@param value any
---@return boolean
local function is_options(value)
  if type(value) ~= "table" or getmetatable(value) then return false end
  for key in pairs(value) do
    if type(key) == "string" then return true end
  end
  return next(value) == nil
end

---Makes a reader of a whole argument list: it returns the arguments in order, then the options.
---`signature` is like "x dim:whole?": names, with a kind unless they are tensors, and "?" if they
---may be left out. A last argument of kind "shape" may be given as separate numbers.
---@param name string
---@param signature string
---@param spec table<string, any> see `check.options`
---@return fun(...): ...
function check.signature(name, signature, spec)
  local read_options = check.options(name, spec)
  local parameters, required = {}, 0
  for what, kind, mark in signature:gmatch "([%w_]+):?(%a*)(%??)" do
    parameters[#parameters + 1] = { what, kind == "" and "tensor" or kind, mark == "" }
    if mark == "" then required = #parameters end
  end
  local last = #parameters
  local spreads = last > 0 and parameters[last][2] == "shape"

  return function(...)
    local values, count, given = { ... }, select("#", ...), nil
    while count > 0 and values[count] == nil do
      count = count - 1
    end
    if count > required and is_options(values[count]) then
      given, values[count], count = values[count], nil, count - 1
    end
    if spreads and type(values[last]) == "number" then
      values[last], count = { unpack(values, last, count) }, last
    end
    if count > last then check.fail(name, "argument %d is one too many", last + 1) end
    for i = 1, last do
      local parameter = parameters[i]
      if parameter[3] or values[i] ~= nil then
        check.argument(name, parameter[1], parameter[2], values[i])
      end
    end
    values[last + 1] = read_options(given)
    return unpack(values, 1, last + 1)
  end
end

---Turns a position or dimension, which may count from the end, into one in 1..count.
---@param name string
---@param what "dimension"|"position"|"argument"
---@param position number
---@param count integer
---@return integer
function check.position(name, what, position, count)
  if not is_whole(position) then
    check.fail(name, "%s %s is not a whole number", what, check.describe(position))
  elseif position == 0 then
    check.fail(name, "there is no %s 0 (neap counts from 1: add 1 to 0-based ones)", what)
  elseif math.abs(position) > count then
    check.fail(name, "%s %.14g is outside 1..%.14g", what, position, count)
  end
  return position > 0 and position or count + position + 1
end

return check
