-- Adds Jinja's filters of collections to those of single values, and gives them all.
local access = require "neap.tokenizer.jinja.access"
local budget = require "neap.tokenizer.jinja.budget"
local filters = require "neap.tokenizer.jinja.scalar_filters"
local operators = require "neap.tokenizer.jinja.operators"
local printer = require "neap.tokenizer.jinja.printer"
local strings = require "neap.tokenizer.jinja.strings"
local tests = require "neap.tokenizer.jinja.tests"
local text = require "neap.tokenizer.jinja.text"
local values = require "neap.tokenizer.jinja.values"

local kind_of, given, is_set, str = values.kind, values.given, values.is_set, printer.str

local filter = values.definer(filters, "value ")

---What is lazy in Jinja is made at once here, but an error still waits for the first use.
---@param fn fun(): any[]
---@return table
local function generator(fn)
  local ok, result = pcall(fn)
  if not ok then budget.spend(256) end
  return values.new("generator", ok and result or { problem = result })
end

---@param attribute any a key, or a path of keys with dots between them
---@param ignores_case boolean?
---@param default any
---@return fun(item: any): any
local function getter(attribute, ignores_case, default)
  local path = kind_of(attribute or 0) == "str" and strings.split { text.bytes(attribute), "." }
    or { (given(attribute)) }
  return function(item)
    for _, key in ipairs(path) do
      budget.spend(2)
      item = access.item(item, type(key) == "string" and key:find "^%d+$" and tonumber(key) or key)
      if given(default) ~= nil and kind_of(item) == "undefined" then item = default end
    end
    return ignores_case and kind_of(item) == "str" and strings.lower { item } or item
  end
end

---@param value any
---@param fn fun(item: any): any
---@return any[] results but for nil
local function map(value, fn)
  local results = {}
  for _, item in ipairs(values.items(value)) do
    budget.spend(4)
    results[#results + 1] = fn(item)
  end
  return results
end

---A stable sort.
---@param value any
---@param key_of fun(item: any): any
---@param is_reversed boolean
---@return table list
local function sorted(value, key_of, is_reversed)
  local place = 0
  local rows = map(value, function(item)
    budget.spend(8)
    place = place + 1
    return { key = key_of(item), place = place, item = item }
  end)
  table.sort(rows, function(a, b)
    local order = a == b and 0 or values.compare(a.key, b.key) * (is_reversed and -1 or 1)
    if order ~= order then budget.refuse "sorting a NaN" end
    return order < 0 or order == 0 and a.place < b.place
  end)
  for i, row in ipairs(rows) do
    rows[i] = row.item
  end
  return values.new("list", rows)
end

filter("list", "", function(value) return values.new("list", values.items(value)) end)

filter("items", "", function(value)
  return generator(function()
    if kind_of(value) == "undefined" then return {} end
    return kind_of(value) == "dict" and values.pairs(value) or values.misuse(value, "has no items")
  end)
end)

for name, at in pairs { first = 1, last = -1 } do
  filter(name, "", function(value)
    local kind = kind_of(value)
    if at < 0 and kind == "generator" then values.misuse(value, "has no last item") end
    if at < 0 and text.is_safe(value) then return access.item(value, -1) end
    local items = kind == "list" and value or values.items(value)
    local item = items[at < 0 and #items or 1]
    return item == nil and values.undefined("the " .. name .. " item") or item
  end)
end

filter("reverse", "", function(value)
  if kind_of(value) == "str" then return access.slice(value, nil, nil, -1) end
  local kind = kind_of(value) == "generator" and "list" or "generator"
  return values.new(kind, values.reverse(values.items(value)))
end)

filter("join", "d? attribute?", function(value, separator, attribute)
  local get = getter(attribute)
  local parts = map(value, function(item) return str(get(item)) end)
  return text.join(parts, separator ~= nil and str(separator) or "")
end)

filter(
  "sort",
  "reverse? case_sensitive? attribute?",
  function(value, reverse, minds_case, attribute)
    if kind_of(attribute or 0) == "str" and text.bytes(attribute):find "," then
      budget.refuse "sorting by several attributes"
    end
    local get = getter(attribute, not is_set(minds_case))
    return sorted(
      value,
      function(item) return values.new("list", { get(item) }) end,
      is_set(reverse)
    )
  end
)

filter("dictsort", "case_sensitive? by? reverse?", function(value, minds_case, by, reverse)
  if kind_of(value) ~= "dict" then values.misuse(value, "has no items") end
  local place = ({ key = 0, value = 1 })[values.bytes(by == nil and "key" or by)]
  local get = getter(place or budget.fail "dictsort sorts by key or value", not is_set(minds_case))
  return sorted(values.new("list", values.pairs(value)), get, is_set(reverse))
end)

filter("unique", "case_sensitive? attribute?", function(value, minds_case, attribute)
  local get, seen = getter(attribute, not is_set(minds_case)), values.dict()
  local function keep_new(item)
    if values.get(seen, get(item)) then return nil end
    values.put(seen, get(item), true)
    return item
  end
  return generator(function() return map(value, keep_new) end)
end)

for name, sign in pairs { min = -1, max = 1 } do
  filter(name, "case_sensitive? attribute?", function(value, minds_case, attribute)
    local get, best = getter(attribute, not is_set(minds_case)), values.undefined("the " .. name)
    for i, item in ipairs(values.items(value)) do
      local key = get(item)
      if i == 1 or sign * values.compare(key, get(best)) > 0 then best = item end
    end
    return best
  end)
end

filter("sum", "attribute? start?", function(value, attribute, total)
  total = total == nil and 0 or total
  if kind_of(total) == "str" then values.misuse(total, "cannot start a sum") end
  for _, item in ipairs(map(value, getter(attribute))) do
    total = operators["+"](total, item)
  end
  return total
end)

---The filter or test that `arguments[at]` names, with the arguments that follow it.
---@param all table<string, neap.Callable>
---@param arguments any[]
---@param at integer
---@param named neap.Dict?
---@return fun(item: any): any
local function partial(all, arguments, at, named)
  local name = values.bytes(arguments[at] or values.none)
  local fn = all[name]
    or budget.refuse("the %s '%s'", all == tests and "test" or "filter", name:sub(1, 40))
  return function(item)
    budget.spend(#arguments)
    return fn({ item, unpack(arguments, at + 1) }, named)
  end
end

local mapping_getter = values.callable(
  "map",
  "attribute default?",
  function(attribute, default) return getter(attribute, false, default) end
)

function filters.map(arguments, named)
  return generator(function()
    if not is_set(arguments[1]) then return {} end
    local fn = #arguments == 1 and mapping_getter({}, named)
      or partial(filters, arguments, 2, named)
    return map(arguments[1], fn)
  end)
end

for _, name in ipairs { "select", "reject", "selectattr", "rejectattr" } do
  local at, wanted = name:find "attr" and 3 or 2, name:find "select" ~= nil
  filters[name] = function(arguments, named)
    return generator(function()
      if not is_set(arguments[1]) then return {} end
      if #arguments < at - 1 then budget.fail("%s has too few arguments", name) end
      local get = getter(at == 3 and arguments[2] or nil)
      local holds = #arguments < at and is_set or partial(tests, arguments, at, named)
      return map(arguments[1], function(item)
        if holds(get(item)) == wanted then return item end
      end)
    end)
  end
end

return filters
