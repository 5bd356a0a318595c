-- Python's binary operators, by their spelling.
local budget = require "neap.tokenizer.jinja.budget"
local printer = require "neap.tokenizer.jinja.printer"
local text = require "neap.tokenizer.jinja.text"
local values = require "neap.tokenizer.jinja.values"

local kind_of, compare = values.kind, values.compare

---@type table<string, fun(a: any, b: any): any>
local operators = {
  ["=="] = values.equal,
  ["!="] = function(a, b) return not values.equal(a, b) end,
  ["<"] = function(a, b) return compare(a, b) < 0 end,
  ["<="] = function(a, b) return compare(a, b) <= 0 end,
  [">"] = function(a, b) return compare(a, b) > 0 end,
  [">="] = function(a, b) return compare(a, b) >= 0 end,
  ["in"] = function(a, b) return values.contains(b, a) end,
  ["not in"] = function(a, b) return not values.contains(b, a) end,
  ["~"] = function(a, b) return text.join { printer.str(a), printer.str(b) } end,
}

---@param symbol string
---@param fn fun(x: number, y: number): number, boolean? which may ask for a float
---@return fun(a: any, b: any): any
local function arithmetic(symbol, fn)
  return function(a, b)
    local x, y = values.number(a), values.number(b)
    if not (x and y) then
      if kind_of(b) == "undefined" then
        a, b = b, a
      end
      return values.misuse(a, ("cannot take %s with one of type %s"):format(symbol, kind_of(b)))
    end
    if y == 0 and symbol:find "[/%%]" then budget.fail "division by zero" end
    local result, is_float = fn(x, y)
    is_float = is_float or kind_of(a) == "float" or kind_of(b) == "float"
    return is_float and values.float(result) or values.int(result)
  end
end

---@param x number
---@param y number
---@return number quotient rounded down
---@return number remainder with the sign of `y`
local function divide(x, y)
  local rest = math.fmod(x, y)
  local quotient = (x - rest) / y
  if rest ~= 0 and (rest < 0) ~= (y < 0) then
    rest, quotient = rest + y, quotient - 1
  end
  local whole = math.floor(quotient)
  whole = quotient == 0 and 0 * (x / y) or quotient - whole > 0.5 and whole + 1 or whole
  return whole, rest == 0 and 0 / y or rest
end

local add = arithmetic("+", function(x, y) return x + y end)
local multiply = arithmetic("*", function(x, y) return x * y end)
local remainder = arithmetic("%", function(x, y) return (select(2, divide(x, y))) end)
operators["-"] = arithmetic("-", function(x, y) return x - y end)
operators["/"] = arithmetic("/", function(x, y) return x / y, true end)
operators["//"] = arithmetic("//", function(x, y) return (divide(x, y)) end)
operators["**"] = arithmetic("**", function(x, y)
  if x < 0 then budget.refuse "a power of a negative number" end -- Jinja's sign depends on the spelling
  if (x ^ y) * 0 ~= 0 then budget.refuse "a power that is not a finite number" end
  return x ^ y, y < 0
end)

operators["+"] = function(a, b)
  local kind = kind_of(a)
  if kind ~= kind_of(b) then return add(a, b) end
  if text.is_safe(a) or text.is_safe(b) then
    return printer.safe(text.join { printer.escape(a), printer.escape(b) })
  end
  if kind == "str" then return text.join { a, b } end
  if kind ~= "list" and kind ~= "tuple" then return add(a, b) end
  return values.new(kind, table.move(b, 1, #b, #a + 1, values.items(a)))
end

operators["*"] = function(a, b)
  if values.number(a) and not values.number(b) then
    a, b = b, a
  end
  local kind, items = kind_of(a), {}
  if kind == "str" then return text.rep(a, values.whole(b)) end
  if kind ~= "list" and kind ~= "tuple" then return multiply(a, b) end
  local count = #a * math.max(values.whole(b), 0)
  budget.spend(count)
  for i = 1, count do
    items[i] = a[(i - 1) % #a + 1]
  end
  return values.new(kind, items)
end

---@param field string such as "%5.2f"
---@param value any
---@return neap.Str
local function format_field(field, value)
  if field == "%s" then return printer.str(value) end
  if field == "%r" then return printer.repr(value) end
  local number = values.number(value)
  local is_known = field:find "^%%[-+0]?%d?%d?d$" or field:find "^%%[-+0]?%d?%d?%.?%d?f$"
  if not is_known or number and (number ~= number or math.abs(number) >= 2 ^ 53) then
    budget.refuse("the format '%s'", field:sub(1, 20))
  end
  return field:format(number or values.misuse(value, "is not a number"))
end

local MAY_GO_UNUSED = { dict = true, list = true, range = true, undefined = true }

operators["%"] = function(format, given)
  if kind_of(format) ~= "str" then return remainder(format, given) end
  if text.is_safe(format) then budget.refuse "formatting a safe string" end
  local items, parts, at, used = kind_of(given) == "tuple" and given or { given }, {}, 1, 0
  for first, field in text.bytes(format):gmatch "()(%%[^%a%%]*.?)" do
    parts[#parts + 1], at = text.sub(format, at, first - 1), first + #field
    used = used + (field == "%%" and 0 or 1)
    if used > #items then break end
    parts[#parts + 1] = field == "%%" and "%" or format_field(field, items[used])
  end
  if used > #items or used < #items and not MAY_GO_UNUSED[kind_of(given)] then
    budget.fail("the format has too %s values", used > #items and "few" or "many")
  end
  parts[#parts + 1] = text.sub(format, at)
  return text.join(parts)
end

return operators
