-- Jinja's filters of single values, with Transformers' tojson. Each takes the filtered value first.
local budget = require "neap.tokenizer.jinja.budget"
local operators = require "neap.tokenizer.jinja.operators"
local printer = require "neap.tokenizer.jinja.printer"
local strings = require "neap.tokenizer.jinja.strings"
local text = require "neap.tokenizer.jinja.text"
local unicode = require "neap.tokenizer.jinja.unicode"
local values = require "neap.tokenizer.jinja.values"

local kind_of, given, is_set, str = values.kind, values.given, values.is_set, printer.str

---@type table<string, neap.Callable>
local filters = {}

local filter = values.definer(filters, "value ")

-- Strings

filter("string", "", str)
filter("safe", "", printer.safe)
filter("escape e", "", printer.escape)
filter("trim", "chars?", function(value, chars) return strings.strip { str(value), chars } end)

for _, name in ipairs { "upper", "lower", "capitalize" } do
  filter(name, "", function(value) return strings[name] { str(value) } end)
end

filter("title", "", function(value)
  local words, word = {}, {}
  local function finish()
    words[#words + 1] = strings.upper { table.remove(word, 1) or "" }
    words[#words + 1], word = strings.lower { text.join(word) }, {}
  end
  for _, character in ipairs(unicode.characters(str(value))) do
    local bytes = text.bytes(character)
    word[#word + 1] = character
    if unicode.SPACES[bytes] or bytes:find "[-({[<]" then finish() end
  end
  finish()
  return text.join(words)
end)

filter(
  "replace",
  "old new count?",
  function(value, old, new, count)
    return strings.replace { str(value), str(old), str(new), (given(count)) }
  end
)

---@param width any a string, or a number of spaces
---@return neap.Str
local function indentation(width)
  return kind_of(width) == "str" and width or text.rep(" ", values.whole(width))
end

filter("indent", "width? first? blank?", function(value, width, first, blank)
  if text.is_safe(value) then budget.refuse "indent on a safe string" end
  local margin = indentation(width == nil and 4 or width)
  local lines = strings.splitlines { operators["+"](value, "\n") }
  for i, line in ipairs(lines) do
    local is_indented = i == 1 and is_set(first) or i > 1 and (is_set(blank) or is_set(line))
    if is_indented then lines[i] = text.join { margin, line } end
  end
  return text.join(lines, "\n")
end)

function filters.format(arguments, named)
  if named then budget.refuse "the filter 'format' with named arguments" end
  local format = str(table.remove(arguments, 1))
  return operators["%"](format, values.new("tuple", arguments))
end

filter(
  "tojson",
  "ensure_ascii? indent? separators? sort_keys?",
  function(value, ascii, indent, marks, sorts)
    local style = { is_ascii = is_set(ascii), sorts = is_set(sorts), comma = ", ", colon = ": " }
    if given(indent) ~= nil then
      style.indent, style.comma = indentation(indent), ","
    end
    if given(marks) ~= nil then
      marks = values.items(marks)
      if #marks ~= 2 then budget.fail "tojson needs two separators" end
      style.comma, style.colon = values.bytes(marks[1]), values.bytes(marks[2])
    end
    return printer.json(value, style)
  end
)

-- Numbers

---@param value any
---@return number? number as Python's float() reads it
local function read_number(value)
  if kind_of(value) == "undefined" then values.misuse(value, "") end
  if kind_of(value) ~= "str" then return values.number(value) end
  local written = text.bytes(strings.strip { value }):lower()
  budget.spend(#written)
  for character in written:gmatch "[\192-\255][\128-\191]*" do
    if unicode.category(character) == "Nd" then budget.refuse("the digit %s", character) end
  end
  written = written:gsub(
    "()_",
    function(at) return written:sub(at - 1, at + 1):find "^%d_%d$" and "" or nil end
  )
  return not written:find "[xb%s%z]" and tonumber(written) or nil
end

filter("float", "default?", function(value, default)
  local number = read_number(value)
  if number or default == nil then return values.float(number or 0) end
  return default
end)

filter("int", "default?", function(value, default)
  local number = read_number(value)
  if number and number == number then return values.int((math.modf(number))) end
  return default == nil and 0 or default
end)

filter("abs", "", function(value)
  local number = math.abs(values.number(value) or values.misuse(value, "is not a number"))
  return kind_of(value) == "float" and values.float(number) or number
end)

-- Any value

filter("length count", "", values.length)

filter("default d", "default_value? boolean?", function(value, default, takes_false)
  if kind_of(value) ~= "undefined" and (is_set(value) or not is_set(takes_false)) then
    return value
  end
  return default == nil and "" or default
end)

return filters
