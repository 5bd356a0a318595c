-- Python's values. An int is a Lua number, a bool a boolean, and a str a `neap.Str`. The rest are
-- tables whose metatable names their kind.
local budget = require "neap.tokenizer.jinja.budget"
local text = require "neap.tokenizer.jinja.text"
local unicode = require "neap.tokenizer.jinja.unicode"

local fail = budget.fail

local values = {}

local KINDS = { number = "int", boolean = "bool", string = "str" }
local TABLE_STEPS = 8

---@type table<string, { kind: string }>
local metatables = {}
for kind in
  ("none undefined float list tuple range view generator dict namespace loop function"):gmatch "%S+"
do
  metatables[kind] = { kind = kind }
end

---The kinds that keep their items at 1, 2, ...
local IS_ARRAY = { list = true, tuple = true, range = true, view = true }

---@param kind string
---@param fields table
---@return table
function values.new(kind, fields)
  budget.spend(TABLE_STEPS + #fields)
  return setmetatable(fields, metatables[kind])
end

values.none = values.new("none", {})

---@param value any
---@return string
function values.kind(value) return KINDS[type(value)] or getmetatable(value).kind end

local kind_of = values.kind

---@param name string what was asked for
---@return table
function values.undefined(name) return values.new("undefined", { name = name }) end

---@param number number
---@return table
function values.float(number) return values.new("float", { number = number }) end

---@param number number
---@return number
function values.int(number)
  if math.abs(number) < 2 ^ 53 then return number == 0 and 0 or number end
  return budget.refuse "an integer of 2^53 or more"
end

---Raises the error for a value that cannot be used in some way.
---@param value any
---@param use string
---@return any ... never
function values.misuse(value, use)
  if kind_of(value) == "undefined" then fail("'%s' is undefined", value.name:sub(1, 80)) end
  fail("a value of type %s %s", kind_of(value), use)
end

---@param value any
---@return number? number of an int, a bool or a float
function values.number(value)
  if type(value) == "number" then return value end
  if type(value) == "boolean" then return value and 1 or 0 end
  return kind_of(value) == "float" and value.number or nil
end

---@param value any
---@return integer
function values.whole(value)
  return kind_of(value) ~= "float" and values.number(value)
    or values.misuse(value, "is not an integer")
end

---@param value any
---@return string
function values.bytes(value)
  return kind_of(value) == "str" and text.bytes(value) or values.misuse(value, "is not a string")
end

---@param key any
---@return any
local function hash(key)
  local kind = kind_of(key)
  if kind == "str" then return text.bytes(key) end
  if kind == "none" or kind == "undefined" then return metatables[kind] end
  if kind == "list" or kind == "dict" then values.misuse(key, "cannot be a key") end
  local number = values.number(key)
  return number == number and number or budget.refuse("a key of type %s", kind)
end

---@class neap.Dict
---@field keys any[] in the order of insertion
---@field at table<any, any> the values, by the hashes of their keys

---@return neap.Dict
function values.dict()
  budget.spend(2 * TABLE_STEPS)
  return values.new("dict", { keys = {}, at = {} })
end

---@param dict neap.Dict
---@param key any
---@return any value or nil
function values.get(dict, key) return dict.at[hash(key)] end

---@param dict neap.Dict
---@param key any
---@param value any
function values.put(dict, key, value)
  budget.spend(4)
  if dict.at[hash(key)] == nil then dict.keys[#dict.keys + 1] = key end
  dict.at[hash(key)] = value
end

---@param dict neap.Dict
---@return table[] tuples of a key and its value
function values.pairs(dict)
  local items = {}
  for i, key in ipairs(dict.keys) do
    items[i] = values.new("tuple", { key, values.get(dict, key) })
  end
  return items
end

---@param value any
---@return any[] items a new list of what a loop over it would see
function values.items(value)
  local kind = kind_of(value)
  if kind == "str" then return unicode.characters(text.join { value }) end
  if kind == "generator" then
    if value.is_used then budget.refuse "a second use of one generator" end
    value.is_used = true
    if value.problem then error(value.problem, 0) end
  elseif kind == "dict" then
    value = value.keys
  elseif not IS_ARRAY[kind] and kind ~= "undefined" then
    values.misuse(value, "cannot be iterated")
  end
  budget.spend(#value)
  return table.move(value, 1, #value, 1, {})
end

---Reverses a list in place.
---@param items any[]
---@return any[]
function values.reverse(items)
  for i = 1, #items / 2 do
    items[i], items[#items + 1 - i] = items[#items + 1 - i], items[i]
  end
  return items
end

---@param value any
---@return integer
function values.length(value)
  local kind = kind_of(value)
  if kind == "str" then return unicode.length(text.bytes(value)) end
  if IS_ARRAY[kind] or kind == "undefined" then return #value end
  if kind == "loop" then return value.reach(math.huge) end
  return kind == "dict" and #value.keys or values.misuse(value, "has no length")
end

---@param value any
---@return boolean
function values.is_true(value)
  if type(value) == "boolean" then return value end
  local kind = kind_of(value)
  if kind == "str" then return text.bytes(value) ~= "" end
  if IS_ARRAY[kind] then return #value > 0 end
  if kind == "dict" then return #value.keys > 0 end
  return kind ~= "none" and kind ~= "undefined" and values.number(value) ~= 0
end

---@param a any
---@param b any
---@return boolean
function values.equal(a, b)
  local kind = kind_of(a)
  budget.spend(1)
  if values.number(a) then return values.number(a) == values.number(b) end
  if kind ~= kind_of(b) then return false end
  if kind == "str" then return text.bytes(a) == text.bytes(b) end
  if kind == "view" or kind == "function" then budget.refuse("comparing two %ss", kind) end
  if kind == "dict" then
    for key, value in pairs(a.at) do
      if b.at[key] == nil or not values.equal(value, b.at[key]) then return false end
    end
    return #a.keys == #b.keys
  end
  if not IS_ARRAY[kind] then return a == b or kind == "undefined" end
  for i = 1, #a == #b and #a or 0 do
    if not values.equal(a[i], b[i]) then return false end
  end
  return #a == #b
end

---@param a any
---@param b any
---@return number order below 0 if `a` comes first, and NaN if either is
function values.compare(a, b)
  local kind = kind_of(a)
  budget.spend(1)
  if values.number(a) and values.number(b) then
    a, b = values.number(a), values.number(b)
    return a == b and 0 or a - b
  elseif kind == "str" and kind_of(b) == "str" then
    a, b = text.bytes(a), text.bytes(b)
    budget.bytes(math.min(#a, #b))
    return a == b and 0 or a < b and -1 or 1
  elseif kind ~= kind_of(b) or kind ~= "list" and kind ~= "tuple" then
    values.misuse(a, "cannot be ordered against one of type " .. kind_of(b))
  end
  for i = 1, math.min(#a, #b) do
    if not values.equal(a[i], b[i]) then return values.compare(a[i], b[i]) end
  end
  return #a - #b
end

---@param container any
---@param item any
---@return boolean
function values.contains(container, item)
  local kind = kind_of(container)
  if kind == "str" then return text.find(text.bytes(container), values.bytes(item), 1) ~= nil end
  if kind == "dict" then return values.get(container, item) ~= nil end
  for _, held in ipairs(IS_ARRAY[kind] and container or values.items(container)) do
    if values.equal(held, item) then return true end
  end
  return false
end

---A function of the template's: it takes a list of arguments, and a dict of the named ones if any.
---@alias neap.Callable fun(arguments: any[], named: neap.Dict?): any

---Makes a callable of a Lua function that takes its arguments in order, with nil for those left out.
---@param name string
---@param signature string its parameters, with "?" after an optional one and "/" first if none has a name
---@param fn function
---@return neap.Callable
function values.callable(name, signature, fn)
  local places, count, required = {}, 0, 0
  for parameter, mark in signature:gmatch "([%w_]+)(%??)" do
    count = count + 1
    places[parameter], required =
      not signature:find "^/" and count, mark == "" and count or required
  end
  return function(arguments, named)
    if #arguments > count then fail("%s has too many arguments", name) end
    for key, value in pairs(named and named.at or {}) do
      if not places[key] or arguments[places[key]] ~= nil then
        fail("%s cannot take the argument '%s'", name, key)
      end
      arguments[places[key]] = value
    end
    for i = 1, required do
      if arguments[i] == nil then fail("%s has too few arguments", name) end
    end
    return fn(unpack(arguments, 1, count))
  end
end

---Gives a function that adds a callable to a table, under each of some names.
---@param all table<string, neap.Callable>
---@param start string? of every signature
---@return fun(names: string, signature: string, fn: function)
function values.definer(all, start)
  return function(names, signature, fn)
    for name in names:gmatch "%S+" do
      all[name] = values.callable(name, (start or "") .. signature, fn)
    end
  end
end

---@param value any an optional argument
---@return any value nil for none
function values.given(value)
  if value ~= values.none then return value end
end

---@param value any an optional argument
---@return boolean
function values.is_set(value) return value ~= nil and values.is_true(value) end

return values
