-- Values as text, as Python's str, repr and json.dumps write them.
local budget = require "neap.tokenizer.jinja.budget"
local text = require "neap.tokenizer.jinja.text"
local unicode = require "neap.tokenizer.jinja.unicode"
local utf8 = require "neap.base.utf8"
local values = require "neap.tokenizer.jinja.values"

local kind_of = values.kind

local printer = {}

local ESCAPES = { ["\\"] = "\\\\", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t" }
local JSON_ESCAPES = { ['"'] = '\\"', ["\b"] = "\\b", ["\f"] = "\\f" }
local JSON_WORDS = {
  None = "null",
  True = "true",
  False = "false",
  nan = "NaN",
  inf = "Infinity",
  ["-inf"] = "-Infinity",
}
local ENTITIES =
  { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ["'"] = "&#39;", ['"'] = "&#34;" }

---The fewest digits that read back as the number.
---@param number number
---@return string
local function float_text(number)
  if number ~= number or math.abs(number) == math.huge then return tostring(number) end
  local written
  for precision = 0, 16 do
    budget.spend(4)
    written = ("%." .. precision .. "e"):format(number)
    if tonumber(written) == number then break end
  end
  local sign, digits, exponent = written:gsub("%.", ""):match "^(-?)(%d+)e(.+)$"
  local point = tonumber(exponent) + 1
  if point < -3 or point > 16 then return written end
  if point <= 0 then return sign .. "0." .. ("0"):rep(-point) .. digits end
  digits = digits .. ("0"):rep(point + 1 - #digits)
  return sign .. digits:sub(1, point) .. "." .. digits:sub(point + 1)
end

---@param value any
---@return string? text nil unless it is none, a bool or a number
local function scalar_text(value)
  local kind = kind_of(value)
  if kind == "bool" then return value and "True" or "False" end
  if kind == "int" then return ("%.0f"):format(value) end
  return kind == "none" and "None" or kind == "float" and float_text(value.number) or nil
end

---@param value neap.Str
---@return neap.Str
local function quote(value)
  local bytes = text.bytes(value)
  local mark = bytes:find("'", 1, true) and not bytes:find('"', 1, true) and '"' or "'"
  local escaped = text.gsub(value, "[%z\1-\31\\'\127-\255][\128-\191]*", function(character)
    if character == "'" then return mark == "'" and "\\'" or nil end
    if #character > 1 and not unicode.category(character):find "^[CZ]" then return nil end
    local code = unicode.code(character)
    local format = code < 256 and "\\x%02x" or code < 65536 and "\\u%04x" or "\\U%08x"
    return ESCAPES[character] or format:format(code)
  end)
  return text.join { mark, escaped, mark }
end

---@param value any
---@return neap.Str
function printer.repr(value)
  local kind, parts = kind_of(value), {}
  budget.spend(4)
  if text.is_safe(value) then return text.join { "Markup(", quote(value), ")" } end
  if kind == "str" then return quote(value) end
  if kind == "undefined" then return "Undefined" end
  if kind == "dict" then
    for i, key in ipairs(value.keys) do
      parts[i] = text.join { printer.repr(key), ": ", printer.repr(values.get(value, key)) }
    end
    return text.join { "{", text.join(parts, ", "), "}" }
  elseif kind ~= "list" and kind ~= "tuple" and kind ~= "view" then
    return scalar_text(value) or budget.refuse("printing a %s", kind)
  end
  for i, item in ipairs(value) do
    parts[i] = printer.repr(item)
  end
  local body = text.join(parts, ", ")
  if kind == "view" then return text.join { "dict_", value.name, "([", body, "])" } end
  return text.join(
    kind == "list" and { "[", body, "]" } or { "(", body, #parts == 1 and ",)" or ")" }
  )
end

---@param value any
---@return neap.Str
function printer.str(value)
  local kind = kind_of(value)
  return kind == "str" and value or kind == "undefined" and "" or printer.repr(value)
end

---@param value any
---@return neap.Str
function printer.safe(value)
  value = printer.str(value)
  budget.bytes(#text.bytes(value))
  return text.new(text.bytes(value), text.marks(value), true)
end

---@param value any
---@return neap.Str safe with HTML's entities, unless it was safe already
function printer.escape(value)
  if text.is_safe(value) then return value end
  return printer.safe(text.gsub(printer.str(value), "[&<>'\"]", function(c) return ENTITIES[c] end))
end

---@param character string
---@return string?
local function escape_json(character)
  local short, code = ESCAPES[character] or JSON_ESCAPES[character], unicode.code(character)
  if short or code >= 32 and code < 127 then return short end
  if code < 65536 then return ("\\u%04x"):format(code) end
  return ("\\u%04x\\u%04x"):format(0xd7c0 + math.floor(code / 1024), 0xdc00 + code % 1024)
end

---@class neap.JsonStyle
---@field is_ascii boolean
---@field sorts boolean
---@field indent neap.Str?
---@field comma neap.Str
---@field colon neap.Str

---@param value any
---@return neap.Str
local function json_word(value)
  if kind_of(value) == "str" then return value end
  local word = scalar_text(value) or values.misuse(value, "cannot be written as JSON")
  return JSON_WORDS[word] or word
end

---@param value any
---@param style neap.JsonStyle
---@param margin neap.Str? what starts a line at this depth
---@return neap.Str
function printer.json(value, style, margin)
  local kind, parts = kind_of(value), {}
  budget.spend(4)
  if kind == "str" then
    local pattern = style.is_ascii and utf8.CHARACTER or '[%z\1-\31"\\]'
    return text.join { '"', text.gsub(value, pattern, escape_json), '"' }
  elseif kind ~= "dict" and kind ~= "list" and kind ~= "tuple" then
    return json_word(value)
  end
  margin = style.indent and (margin or "\n") or ""
  local inner, items = text.join { margin, style.indent }, values.items(value)
  if kind == "dict" and style.sorts then
    table.sort(items, function(a, b) return values.compare(a, b) < 0 end)
  end
  for i, item in ipairs(items) do
    parts[i] = kind ~= "dict" and printer.json(item, style, inner)
      or text.join {
        printer.json(json_word(item), style),
        style.colon,
        printer.json(values.get(value, item), style, inner),
      }
  end
  local open, close = kind == "dict" and "{" or "[", kind == "dict" and "}" or "]"
  if #parts == 0 then return open .. close end
  return text.join { open, inner, text.join(parts, text.join { style.comma, inner }), margin, close }
end

return printer
