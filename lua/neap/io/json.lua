-- JSON. Objects and lists are tables, every number is a Lua number, and null is `json.null`.
local check = require "neap.base.check"
local core = require "neap.core"
local file = require "neap.io.file"
local utf8 = require "neap.base.utf8"

local json = {}

local MOST_BYTES, MOST_VALUES = 2 ^ 26, 2 ^ 22
local LIST, FLOAT = {}, {}

json.null = setmetatable({}, { __tostring = function() return "null" end })

---What Lua loses of decoded tables. A layout has a flag for each value, in order: "n" for null, "f"
---for a whole number that was written as a float, or "-". In an object's, the key and a zero byte
---follow each flag. A list whose flags are all "-" has none.
---@type table<table, string>
json.layouts = setmetatable({}, { __mode = "k" })

---Marks a table as a list, which `encode` cannot tell of an empty one. Decoded lists are marked.
---@generic T
---@param list T[]
---@return T[]
function json.list(list) return setmetatable(list, LIST) end

---Marks a number to be written as a float, `2.0`, for a reader that tells those from integers.
---@param value any
---@return any value as it is, unless it is a number
function json.float(value)
  return type(value) == "number" and setmetatable({ number = value }, FLOAT) or value
end

---@param value any
---@return boolean
function json.is_list(value)
  return type(value) == "table" and (getmetatable(value) == LIST or value[1] ~= nil)
end

---@param value any
---@return boolean
function json.is_object(value)
  return type(value) == "table" and value ~= json.null and not json.is_list(value)
end

---@param source string
---@return any value nil if it is not JSON, or repeats a key
---@return string? cause
function json.decode(source)
  local value, cause = core.parse_json(source, json.null, LIST, json.layouts)
  if value ~= nil then return value end
  local start = source:sub(1, 4)
  local is_wide = start:find "^\255\254"
    or start:find "^%z*\254\255"
    or start:find "^[{[]%z.%z"
    or start:find "^%z+[{[]"
  return nil, is_wide and "it begins like UTF-16 or UTF-32; save it as UTF-8" or cause
end

---Whether a text may hold over `limit` values, each of which takes far more memory than its bytes.
---@param source string
---@param limit integer
---@return boolean
function json.is_crowded(source, limit)
  return #source > limit and select(2, source:gsub("[,[{]", "", limit + 1)) > limit
end

---@param object table<string, any>
---@return string[] keys sorted
function json.keys(object)
  local keys = {}
  for key in pairs(object) do
    keys[#keys + 1] = check.argument("json", "a key", "string", key)
  end
  table.sort(keys)
  return keys
end

local ESCAPES = { ['"'] = '\\"', ["\\"] = "\\\\", ["\n"] = "\\n" }

---@param character string
---@return string
local function escape(character) return ESCAPES[character] or ("\\u%04x"):format(character:byte()) end

---@param value any
---@return string
local function encode_plain(value)
  if type(value) == "string" then
    if utf8.find_flaw(value) then check.fail("json", "%s is not UTF-8", check.describe(value)) end
    return '"' .. value:gsub('[%z\1-\31"\\]', escape) .. '"'
  elseif type(value) == "number" and math.abs(value) < math.huge then
    local short = ("%.15g"):format(value)
    return tonumber(short) == value and short or ("%.17g"):format(value)
  elseif type(value) == "boolean" or value == json.null then
    return tostring(value)
  end
  return check.fail("json", "JSON cannot hold %s", check.describe(value))
end

---@param value any
---@param margin string? what starts a line at this depth, if there are to be lines
---@return string
local function encode(value, margin)
  if getmetatable(value) == FLOAT then
    return (encode_plain(value.number):gsub("^-?%d+$", "%0.0"))
  end
  if type(value) ~= "table" or value == json.null then return encode_plain(value) end
  local inner, parts, is_list = margin and margin .. "  ", {}, json.is_list(value)
  for i, item in ipairs(is_list and value or json.keys(value)) do
    parts[i] = is_list and encode(item, inner)
      or encode_plain(item) .. (margin and ": " or ":") .. encode(value[item], inner)
  end
  local body = table.concat(parts, "," .. (inner or ""))
  if margin and #parts > 0 then body = inner .. body .. margin end
  return is_list and "[" .. body .. "]" or "{" .. body .. "}"
end

---JSON with its keys sorted.
---@param value any
---@param is_indented boolean? the default is one line, with no end
---@return string
function json.encode(value, is_indented)
  return is_indented and encode(value, "\n") .. "\n" or encode(value)
end

---The value in a file of up to 64 MiB and 2^22 values.
---@param caller string the public function at work
---@param path string
---@return any
function json.read(caller, path)
  return file.read(caller, path, function(reader)
    if reader.size > MOST_BYTES then reader:fail "it is over the limit of 64 MiB for JSON" end
    local source = reader:string(reader.size):gsub("^\239\187\191", "")
    if json.is_crowded(source, MOST_VALUES) then
      reader:fail "it is over the limit of 2^22 values for JSON"
    end
    local value, cause = json.decode(source)
    if value == nil then reader:fail("it is not JSON: %s", cause) end
    return value
  end)
end

---Replaces a file, atomically, with indented JSON.
---@param caller string the public function at work
---@param path string
---@param value any
function json.write(caller, path, value)
  file.write(caller, path, function(writer) writer:string(json.encode(value, true)) end)
end

return json
