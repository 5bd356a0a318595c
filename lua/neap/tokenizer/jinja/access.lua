-- Attributes, items and slices, as Jinja's immutable sandbox gives them. Only the tables here can be
-- reached by a name, so a template sees nothing of Lua.
local budget = require "neap.tokenizer.jinja.budget"
local strings = require "neap.tokenizer.jinja.strings"
local text = require "neap.tokenizer.jinja.text"
local unicode = require "neap.tokenizer.jinja.unicode"
local values = require "neap.tokenizer.jinja.values"

local kind_of, callable = values.kind, values.callable

local access = {}

---@param name "keys"|"values"|"items"
---@return neap.Callable
local function view(name)
  return callable(name, "/ self", function(self)
    local items = name == "items" and values.pairs(self) or values.items(self)
    for i, key in ipairs(name == "values" and items or {}) do
      items[i] = values.get(self, key)
    end
    local result = values.new("view", items)
    result.name = name
    return result
  end)
end

local DICT = { keys = view "keys", values = view "values", items = view "items" }

DICT.get = callable("get", "/ self key default?", function(self, key, default)
  local value = values.get(self, key)
  if value ~= nil then return value end
  return default == nil and values.none or default
end)

local index = callable("index", "/ self item", function(self, item)
  for i, held in ipairs(self) do
    if values.equal(held, item) then return i - 1 end
  end
  budget.fail "index did not find the item"
end)

local count = callable("count", "/ self item", function(self, item)
  local total = 0
  for _, held in ipairs(self) do
    total = total + (values.equal(held, item) and 1 or 0)
  end
  return total
end)

---@param arguments any[]
---@return any
local function cycle(arguments)
  if #arguments == 1 then budget.fail "cycle has too few arguments" end
  return arguments[(arguments[1].index - 1) % (#arguments - 1) + 2]
end

local copy = callable("copy", "/ self", function(self) return self end)

---Python's other attributes must not read as undefined. Each is false if the sandbox hides it.
---@param methods table<string, neap.Callable>
---@param refused string names
---@param hidden string? names
---@return table<string, neap.Callable|false>
local function attributes(methods, refused, hidden)
  local all = setmetatable({}, { __index = methods }) ---@type table<string, any>
  for name in refused:gmatch "%S+" do
    all[name] = function() budget.refuse("the method '%s'", name) end
  end
  for name in (hidden or ""):gmatch "%S+" do
    all[name] = false
  end
  return all
end

DICT.copy = copy

local METHODS = {
  str = attributes(
    strings,
    [[casefold center encode expandtabs format_map isascii isdecimal isidentifier islower isnumeric
    isprintable istitle isupper ljust maketrans rindex rjust rpartition swapcase translate zfill]]
  ),
  dict = attributes(DICT, "fromkeys", "clear pop popitem setdefault update"),
  list = { index = index, count = count, copy = copy },
  tuple = { index = index, count = count },
  range = { index = index, count = count },
  loop = attributes({ cycle = cycle }, "changed"),
}

-- Attributes of numbers, views and generators.
local REFUSED = attributes(
  {},
  [[as_integer_ratio bit_count bit_length conjugate denominator imag is_integer numerator real hex
  from_bytes to_bytes fromhex isdisjoint mapping close send throw]]
)

---@class neap.JinjaLoop
---@field index integer
---@field items any[] those that are known so far to pass the loop's test
---@field reach fun(count: number): integer tests items until there are so many, and counts them

---@type table<string, fun(at: integer, loop: neap.JinjaLoop): any>
local LOOP = {
  index = function(at) return at end,
  index0 = function(at) return at - 1 end,
  revindex = function(at, loop) return loop.reach(math.huge) - at + 1 end,
  revindex0 = function(at, loop) return loop.reach(math.huge) - at end,
  first = function(at) return at == 1 end,
  last = function(at, loop) return loop.reach(at + 1) == at end,
  length = function(_, loop) return loop.reach(math.huge) end,
  previtem = function(at, loop) return loop.items[at - 1] end,
  nextitem = function(at, loop) return loop.reach(at + 1) and loop.items[at + 1] end,
  depth = function() return 1 end,
  depth0 = function() return 0 end,
}

---@param object any
---@param name string
---@return any value nil if Python's object has no such attribute
local function find_attribute(object, name)
  local kind = kind_of(object)
  if kind == "undefined" then values.misuse(object, "") end
  if kind == "function" and object.is_method then return nil end
  if kind == "namespace" then return object.at[name] end
  if kind == "loop" and LOOP[name] then return LOOP[name](object.index, object) end
  local methods = METHODS[kind]
  if kind == "function" or kind == "range" and name:find "^st" or not methods and REFUSED[name] then
    budget.refuse("the attribute '%s' of a value of type %s", name:sub(1, 40), kind)
  end
  local method = methods and methods[name]
  if not method then return method == false and values.undefined(name) or nil end
  if text.is_safe(object) then budget.refuse("the method '%s' of a safe string", name) end
  local function call(arguments, named)
    table.insert(arguments, 1, object)
    return method(arguments, named)
  end
  return values.new("function", { call = call, is_method = true })
end

---`object.name`
---@param object any
---@param name string
---@return any
function access.attribute(object, name)
  local value = find_attribute(object, name)
  if value == nil and kind_of(object) == "dict" then value = object.at[name] end
  return value == nil and values.undefined(name) or value
end

local IS_SEQUENCE = { str = true, list = true, tuple = true, range = true }

---`object[key]`
---@param object any
---@param key any
---@return any
function access.item(object, key)
  local kind, key_kind, value = kind_of(object), kind_of(key), nil
  if kind == "undefined" then values.misuse(object, "") end
  if kind == "dict" and key_kind ~= "list" and key_kind ~= "dict" then
    value = values.get(object, key)
  elseif IS_SEQUENCE[kind] and (key_kind == "int" or key_kind == "bool") then
    local at, length = values.whole(key), values.length(object)
    at = at < 0 and at + length or at
    if kind ~= "str" then
      value = object[at + 1]
    elseif at >= 0 and at < length then
      value = access.slice(object, at, at + 1)
    end
  end
  if value == nil and key_kind == "str" then value = find_attribute(object, text.bytes(key)) end
  if value ~= nil then return value end
  return values.undefined(key_kind == "str" and text.bytes(key) or "an item of a " .. kind)
end

---`object[start:stop:step]`
---@param object any
---@param start any
---@param stop any
---@param step any
---@return any
function access.slice(object, start, stop, step)
  local kind = kind_of(object)
  if not IS_SEQUENCE[kind] then values.misuse(object, "cannot be sliced") end
  step = values.given(step) == nil and 1 or values.whole(step)
  if step == 0 then budget.fail "a slice's step is 0" end
  local length, low = values.length(object), step < 0 and -1 or 0
  local function bound(given, is_low)
    if values.given(given) == nil then return is_low and low or low + length end
    local at = values.whole(given)
    return math.max(low, math.min(at < 0 and at + length or at, low + length))
  end
  start, stop = bound(start, step > 0), bound(stop, step < 0)
  if kind == "str" and step == 1 then
    local bytes = text.bytes(object)
    return text.sub(object, unicode.offset(bytes, start), unicode.offset(bytes, stop) - 1)
  end
  if text.is_safe(object) then budget.refuse "a slice with a step of a safe string" end
  local all, items = kind == "str" and unicode.characters(object) or object, {}
  for at = start, stop + (step < 0 and 1 or -1), step do
    items[#items + 1] = all[at + 1]
  end
  return kind == "str" and text.join(items) or values.new(kind, items)
end

return access
