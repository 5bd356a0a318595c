-- The methods of Python's strings. Each takes the string first.
local budget = require "neap.tokenizer.jinja.budget"
local printer = require "neap.tokenizer.jinja.printer"
local text = require "neap.tokenizer.jinja.text"
local unicode = require "neap.tokenizer.jinja.unicode"
local utf8 = require "neap.base.utf8"
local values = require "neap.tokenizer.jinja.values"

local bytes_of, given, SPACES = values.bytes, values.given, unicode.SPACES

---@type table<string, neap.Callable>
local strings = {}

local method = values.definer(strings)

for name, sides in pairs { strip = "lr", lstrip = "l", rstrip = "r" } do
  method(name, "/ self characters?", function(self, characters)
    local bytes, set = bytes_of(self), given(characters) == nil and SPACES or {}
    for _, character in ipairs(set == SPACES and {} or unicode.characters(bytes_of(characters))) do
      set[character] = true
    end
    local first = sides:find "l" and unicode.skip(bytes, 1, set) or 1
    local last = sides:find "r" and unicode.skip_back(bytes, #bytes, set) or #bytes
    budget.spend(first + #bytes - last)
    return text.sub(self, first, last)
  end)
end

---@param limit any
---@return number
local function count_of(limit)
  return (limit == nil or values.whole(limit) < 0) and math.huge or values.whole(limit)
end

---@param self neap.Str
---@param separator string
---@param limit number
---@return neap.Str[]
local function split_at(self, separator, limit)
  if separator == "" then budget.fail "the separator is empty" end
  local bytes, parts, at = bytes_of(self), {}, 1
  while #parts < limit do
    local found = text.find(bytes, separator, at)
    if not found then break end
    parts[#parts + 1], at = text.sub(self, at, found - 1), found + #separator
  end
  parts[#parts + 1] = text.sub(self, at)
  return parts
end

---@param self neap.Str
---@param limit number
---@return neap.Str[]
local function split_words(self, limit)
  local bytes, parts = bytes_of(self), {}
  budget.spend(#bytes)
  local first = unicode.skip(bytes, 1, SPACES)
  while first <= #bytes do
    local after = #parts < limit and first or #bytes + 1
    while after <= #bytes and not SPACES[unicode.at(bytes, after)] do
      after = after + #unicode.at(bytes, after)
    end
    parts[#parts + 1], first = text.sub(self, first, after - 1), unicode.skip(bytes, after, SPACES)
  end
  return parts
end

---@param self neap.Str
---@param separator any
---@param limit any
---@return neap.Str[]
local function split(self, separator, limit)
  if given(separator) == nil then return split_words(self, count_of(limit)) end
  return split_at(self, bytes_of(separator), count_of(limit))
end

---@param self neap.Str
---@return neap.Str
local function reverse(self) return text.join(values.reverse(unicode.characters(self))) end

method("split", "self sep? maxsplit?", function(...) return values.new("list", split(...)) end)

method("rsplit", "self sep? maxsplit?", function(self, separator, limit)
  if given(separator) ~= nil then separator = reverse(bytes_of(separator)) end
  local parts = split(reverse(self), separator, limit)
  for i, part in ipairs(parts) do
    parts[i] = reverse(part)
  end
  return values.new("list", values.reverse(parts))
end)

method("partition", "/ self separator", function(self, separator)
  local parts = split_at(self, bytes_of(separator), 1)
  local first = #bytes_of(parts[1]) + 1
  local middle = text.sub(self, first, first + #bytes_of(separator) - 1)
  return values.new("tuple", { parts[1], middle, parts[2] or "" })
end)

method("splitlines", "self keepends?", function(self, keeps_ends)
  local bytes, lines, first = bytes_of(self), {}, 1
  budget.bytes(#bytes)
  for at, character in bytes:gmatch "()([\n-\r\28-\30\194\226][\128-\191]*)" do
    ---@cast at any
    local is_end = #character == 1 or ("\u{85}\u{2028}\u{2029}"):find(character, 1, true)
    budget.spend(1)
    if is_end and at >= first then
      local after = at + (bytes:sub(at, at + 1) == "\r\n" and 2 or #character)
      lines[#lines + 1] = text.sub(self, first, (values.is_set(keeps_ends) and after or at) - 1)
      first = after
    end
  end
  if first <= #bytes then lines[#lines + 1] = text.sub(self, first) end
  return values.new("list", lines)
end)

method("replace", "/ self old new count?", function(self, old, new, count)
  bytes_of(new)
  if bytes_of(old) ~= "" then
    return text.join(split_at(self, bytes_of(old), count_of(count)), new)
  end
  if count ~= nil then budget.refuse "replacing an empty string a number of times" end
  local parts = unicode.characters(self)
  table.insert(parts, 1, "")
  parts[#parts + 1] = ""
  return text.join(parts, new)
end)

method("join", "/ self items", function(self, items)
  items = values.items(items)
  for _, item in ipairs(items) do
    bytes_of(item)
  end
  return text.join(items, self)
end)

for side, names in pairs {
  [1] = { "startswith", "removeprefix" },
  [-1] = { "endswith", "removesuffix" },
} do
  local function has(self, affix)
    local bytes, size = bytes_of(self), #bytes_of(affix)
    budget.bytes(size + 8)
    return size == 0 or bytes_of(affix) == (side == 1 and bytes:sub(1, size) or bytes:sub(-size))
  end
  method(names[1], "/ self affix", function(self, affixes)
    for _, affix in ipairs(values.kind(affixes) == "tuple" and affixes or { affixes }) do
      if has(self, affix) then return true end
    end
    return false
  end)
  method(names[2], "/ self affix", function(self, affix)
    local size = has(self, affix) and #bytes_of(affix) or 0
    return side == 1 and text.sub(self, size + 1) or text.sub(self, 1, -size - 1)
  end)
end

method("find", "/ self part start?", function(self, part, start)
  local bytes, from = bytes_of(self), given(start) ~= nil and values.whole(start) or 0
  local length, wanted = unicode.length(bytes), bytes_of(part)
  from = from < 0 and math.max(from + length, 0) or from
  local found = from <= length and text.find(bytes, wanted, unicode.offset(bytes, from))
  return found and unicode.length(bytes:sub(1, found - 1)) or -1
end)

method("rfind", "/ self part", function(self, part)
  local found = strings.find { reverse(bytes_of(self)), reverse(bytes_of(part)) }
  return found < 0 and -1 or values.length(self) - values.length(part) - found
end)

method("index", "/ self part start?", function(...)
  local found = strings.find { ... }
  return found >= 0 and found or budget.fail "index did not find the string"
end)

method("count", "/ self part", function(self, part)
  if bytes_of(part) == "" then return values.length(self) + 1 end
  return #split_at(bytes_of(self), bytes_of(part), math.huge) - 1
end)

---@param self neap.Str
---@param is_capital fun(previous: string): boolean of the character before, which is "" at the start
---@param is_title boolean?
---@return neap.Str
local function recase(self, is_capital, is_title)
  local bytes, at, previous = bytes_of(self), 1, ""
  return text.gsub(self, utf8.CHARACTER, function(character)
    local changed = is_capital(previous) and unicode.upper(character, is_title)
      or unicode.lower(character, bytes, at)
    at, previous = at + #character, character
    return changed
  end)
end

for name, is_capital in pairs {
  upper = function() return true end,
  lower = function() return false end,
  capitalize = function(previous) return previous == "" end,
  title = function(previous) return not unicode.is_cased(previous) end,
} do
  method(name, "/ self", function(self) return recase(self, is_capital, name ~= "upper") end)
end

for name, categories in pairs { isalpha = "L", isalnum = "[LN]", isdigit = "Nd", isspace = "" } do
  method(name, "/ self", function(self)
    for character in bytes_of(self):gmatch(utf8.CHARACTER) do
      budget.spend(4)
      local category = categories ~= "" and unicode.category(character)
      if name == "isdigit" and category == "No" then budget.refuse("isdigit of %s", character) end
      if not (category and category:find(categories) or not category and SPACES[character]) then
        return false
      end
    end
    return bytes_of(self) ~= ""
  end)
end

function strings.format(arguments, named)
  local self, parts, at, count, is_numbered = arguments[1], {}, 1, 0, false
  local bytes = bytes_of(self)
  for first, brace in bytes:gmatch "()([{}])" do
    ---@cast first any
    if first >= at then
      parts[#parts + 1] = text.sub(self, at, first - 1)
      local field, value = bytes:match("^{([%w_]*)}", first), nil
      if bytes:sub(first + 1, first + 1) == brace then
        field, value = "", text.sub(self, first, first)
      elseif not field then
        budget.refuse("the format '%s'", bytes:sub(first, first + 20))
      elseif field == "" then
        count, value = count + 1, arguments[count + 2]
      elseif field:find "^%d+$" then
        is_numbered, value = true, arguments[tonumber(field) + 2]
      elseif named then
        value = named.at[field]
      end
      if value == nil or is_numbered and count > 0 then
        budget.fail("format cannot fill {%s}", field)
      end
      parts[#parts + 1], at = printer.str(value), first + #field + 2
    end
  end
  parts[#parts + 1] = text.sub(self, at)
  return text.join(parts)
end

return strings
