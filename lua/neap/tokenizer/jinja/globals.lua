-- The functions that Transformers gives every template.
local budget = require "neap.tokenizer.jinja.budget"
local printer = require "neap.tokenizer.jinja.printer"
local text = require "neap.tokenizer.jinja.text"
local values = require "neap.tokenizer.jinja.values"

local MOST_RANGE = 100000 -- as in Jinja's sandbox

---@type table<string, neap.Callable>
local functions = {}

functions.range = values.callable("range", "/ start stop? step?", function(start, stop, step)
  if stop == nil then
    start, stop = 0, start
  end
  start, stop, step =
    values.whole(start), values.whole(stop), step == nil and 1 or values.whole(step)
  if step == 0 then budget.fail "a range's step is 0" end
  local count, items = math.ceil((stop - start) / step), {}
  if count > MOST_RANGE then budget.fail("a range is over the limit of %d items", MOST_RANGE) end
  for i = 1, count do
    items[i] = start + (i - 1) * step
  end
  return values.new("range", items)
end)

function functions.dict(arguments, named)
  if #arguments > 1 then budget.fail "dict has too many arguments" end
  local dict = values.dict()
  for _, source in ipairs(table.move({ named }, 1, 1, #arguments + 1, arguments)) do
    local kind = values.kind(source)
    if kind == "undefined" then values.misuse(source, "") end
    for _, pair in ipairs(kind == "dict" and values.pairs(source) or values.items(source)) do
      pair = values.items(pair)
      if #pair ~= 2 then budget.fail "dict needs pairs of a key and a value" end
      values.put(dict, pair[1], pair[2])
    end
  end
  return dict
end

function functions.namespace(arguments, named)
  local at = functions.dict(arguments, named).at
  for name in pairs(at) do
    if tostring(name):find "^_" then budget.fail "a namespace's names cannot start with _" end
  end
  return values.new("namespace", { at = at })
end

functions.raise_exception = values.callable(
  "raise_exception",
  "message",
  function(message) budget.fail("%s", text.bytes(printer.str(message)):sub(1, 1000)) end
)

functions.strftime_now = values.callable("strftime_now", "format", function(format)
  local now = os.time()
  budget.spend(8 * #values.bytes(format))
  return (
    values.bytes(format):gsub("%%%-?.?", function(field)
      if not field:find "^%%%-?[aAbBdeFHIjmMpSTyY%%]$" then
        budget.refuse("the date field '%s'", field)
      end
      return os.date(field, now)
    end)
  )
end)

for _, name in ipairs { "cycler", "joiner", "lipsum" } do
  functions[name] = function() budget.refuse("the function '%s'", name) end
end

---@type table<string, table>
local globals = {}
for name, call in pairs(functions) do
  globals[name] = values.new("function", { call = call })
end

return globals
