-- Jinja's tests, as in `x is defined`.
local budget = require "neap.tokenizer.jinja.budget"
local operators = require "neap.tokenizer.jinja.operators"
local values = require "neap.tokenizer.jinja.values"

---@type table<string, neap.Callable>
local tests = {}

local test = values.definer(tests)

for name, kinds in pairs {
  undefined = "undefined",
  none = "none",
  boolean = "bool",
  integer = "int",
  float = "float",
  number = "bool int float",
  string = "str",
  mapping = "dict",
  sequence = "str list tuple range dict undefined",
  iterable = "str list tuple range dict undefined view generator loop",
  callable = "function loop undefined",
} do
  local is_among = {}
  for kind in kinds:gmatch "%S+" do
    is_among[kind] = true
  end
  test(name, "value", function(value) return is_among[values.kind(value)] == true end)
end

test("defined", "value", function(value) return values.kind(value) ~= "undefined" end)
test("true", "value", function(value) return value == true end)
test("false", "value", function(value) return value == false end)

for _, names in ipairs {
  "== eq equalto",
  "!= ne",
  "< lt lessthan",
  "<= le",
  "> gt greaterthan",
  ">= ge",
  "in",
} do
  test(names, "/ a b", operators[names:match "%S+"])
end

---@param value any
---@param divisor any
---@param rest integer
---@return boolean
local function leaves(value, divisor, rest)
  return values.equal(operators["%"](value, divisor), rest)
end

test("even", "value", function(value) return leaves(value, 2, 0) end)
test("odd", "value", function(value) return leaves(value, 2, 1) end)
test("divisibleby", "value num", function(value, divisor) return leaves(value, divisor, 0) end)

test("sameas", "value other", function(value, other)
  local kind = values.kind(value)
  if kind ~= values.kind(other) or not values.equal(value, other) then return false end
  local is_sure = kind == "bool" or kind == "none" or kind == "dict" or kind == "namespace"
  return is_sure and value == other or not is_sure and budget.refuse("sameas on equal %ss", kind)
end)

return tests
