-- Turns the caller's Lua values into a template's variables, as Transformers prepares them.
local added = require "neap.tokenizer.added"
local budget = require "neap.tokenizer.jinja.budget"
local check = require "neap.base.check"
local json = require "neap.io.json"
local text = require "neap.tokenizer.jinja.text"
local utf8 = require "neap.base.utf8"
local values = require "neap.tokenizer.jinja.values"

local fail = budget.fail

local inputs = {}

-- The marks of text that is not the template's own: an assistant's, and anyone else's.
inputs.GIVEN, inputs.REPLIED = 1, 2

local MOST_DEPTH = 100
local REASONING = { "reasoning_content", "thinking", "reasoning" }

-- A Lua table has no order. These keys come first, as they are usually written, and then the rest by name.
local USUAL_ORDER = {
  "role",
  "type",
  "name",
  "description",
  "function",
  "parameters",
  "arguments",
  "properties",
  "required",
}

-- An empty Lua table is a list under these keys, and otherwise a dict.
local HOLDS_LIST = {
  content = true,
  documents = true,
  enum = true,
  required = true,
  tool_calls = true,
  tools = true,
}

---A template may build a special token round such a word, as in `'<|' + role + '|>'`.
---@param value any
---@return boolean
local function is_word(value) return type(value) == "string" and value:find "^[%w_]+$" ~= nil end

---The keys of a table, in order, with the flags of `json.layouts` where it was decoded.
---@param object table
---@param key any under which it lies
---@param place string
---@return any[] keys
---@return table<any, string> flags
---@return boolean is_list
local function keys_of(object, key, place)
  local meta, layout = getmetatable(object), json.layouts[object]
  meta = type(meta) == "table" and meta or {}
  local is_list = json.is_list(object)
    or meta.__jsontype == "array"
    or HOLDS_LIST[key] and not (next(object) or layout or meta.__jsontype)
    or false
  local keys, flags, ranks, count = {}, {}, {}, 0
  for flag, name in (layout or ""):gmatch(is_list and "(.)" or "(.)(%Z*)%z") do
    name, count = name or count + 1, count + 1
    flags[name], ranks[name] = flag, count
    if flag == "n" and object[name] == nil then keys[#keys + 1] = name end
  end
  for rank, name in ipairs(meta.__jsonorder or not layout and USUAL_ORDER or {}) do
    ranks[name] = rank - 2 ^ 31
  end
  local function refuse()
    fail("%s must be a list with no gaps, or have only strings as keys", place)
  end
  for name in pairs(object) do
    keys[#keys + 1] = type(name) == (is_list and "number" or "string") and name or refuse()
  end
  budget.spend(#keys)
  table.sort(keys, function(a, b)
    local first, second = ranks[a] or math.huge, ranks[b] or math.huge
    return first < second or first == second and a < b
  end)
  for i = 1, is_list and #keys or 0 do
    if keys[i] ~= i then refuse() end
  end
  return keys, flags, is_list
end

---@param value any
---@param key any under which it lies
---@param flag string? as in `json.layouts`
---@param mark integer? for its strings
---@param place string what to call it in a message
---@param depth integer
---@return any
local function convert(value, key, flag, mark, place, depth)
  if type(value) == "string" then
    budget.bytes(#value)
    if utf8.find_flaw(value) then fail("%s holds text that is not UTF-8", place) end
    if key == "type" and is_word(value) then return value end
    return mark and text.new(value, string.char(mark):rep(#value)) or value
  elseif type(value) == "number" then
    return (flag == "f" or value % 1 ~= 0) and values.float(value) or values.int(value)
  elseif type(value) == "boolean" then
    return value
  elseif value == nil or value == json.null then
    return values.none
  elseif type(value) ~= "table" then
    fail("%s holds %s, which a template cannot read", place, check.describe(value))
  elseif depth > MOST_DEPTH then
    fail("%s nests over the limit of %d levels", place, MOST_DEPTH)
  end
  local keys, flags, is_list = keys_of(value, key, place)
  local result = is_list and values.new("list", {}) or values.dict()
  for _, name in ipairs(keys) do
    local item = convert(value[name], name, flags[name], mark, place, depth + 1)
    if is_list then
      result[name] = item
    else
      values.put(result, convert(name, nil, nil, mark, place, depth), item)
    end
  end
  return result
end

---Fields that are null are dropped, and reasoning goes under both names that templates read.
---@param message any
---@param place string
---@param is_marked boolean
---@return neap.Dict
local function read_message(message, place, is_marked)
  if not json.is_object(message) or type(message.role) ~= "string" then
    fail("%s must be a table with a role, such as { role = 'user', content = 'Hello' }", place)
  end
  local mark = is_marked and (message.role == "assistant" and inputs.REPLIED or inputs.GIVEN) or nil
  local given, dict, reasoning = convert(message, nil, nil, mark, place, 1), values.dict(), nil
  for _, name in ipairs(REASONING) do
    if reasoning == nil then reasoning = values.given(given.at[name]) end
  end
  if reasoning ~= nil then values.put(dict, "thinking", reasoning) end
  for _, key in ipairs(given.keys) do
    if values.get(given, key) ~= values.none then values.put(dict, key, values.get(given, key)) end
  end
  if reasoning ~= nil then values.put(dict, "reasoning_content", reasoning) end
  if is_word(message.role) then dict.at.role = message.role end
  return dict
end

---Raises a bare message if it cannot.
---@param messages table[]
---@param options table see `tok:render`
---@param config table tokenizer_config.json, for its special tokens
---@param is_marked boolean whether to mark the caller's text
---@return table<string, any>
function inputs.read(messages, options, config, is_marked)
  if #messages == 0 or not select(3, keys_of(messages, nil, "the messages")) then
    fail "the messages must be a list of one or more"
  end
  local mark = is_marked and inputs.GIVEN or nil
  local variables = { tools = values.none, documents = values.none }
  for name, token in pairs(config) do
    token = added.content(token)
    if name:find "_token$" and type(token) == "string" then variables[name] = token end
  end
  local given = options.variables or {}
  local names, flags, is_list = keys_of(given, nil, "the variables")
  if is_list then fail "the variables must have names" end
  for _, name in ipairs(names) do
    if name == "messages" or name == "tools" or name == "add_generation_prompt" then
      fail("%s cannot be among the variables", name)
    end
    local is_trusted = name:find "_token$" or is_word(given[name])
    variables[name] =
      convert(given[name], name, flags[name], not is_trusted and mark or nil, name, 1)
  end
  if options.tools then
    variables.tools = convert(options.tools, "tools", nil, mark, "tools", 1)
    if values.kind(variables.tools) ~= "list" then fail "tools must be a list" end
  end
  variables.messages = values.new("list", {})
  for i, message in ipairs(messages) do
    variables.messages[i] = read_message(message, "message " .. i, is_marked)
  end
  variables.add_generation_prompt = options.add_generation_prompt
  return variables
end

return inputs
