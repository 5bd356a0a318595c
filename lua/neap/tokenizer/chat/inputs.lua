-- Turns the caller's Lua values into a template's variables, as Transformers prepares them.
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
local RANKS = {}
for rank, key in ipairs {
  "role",
  "type",
  "name",
  "description",
  "function",
  "parameters",
  "arguments",
  "properties",
  "required",
} do
  RANKS[key] = rank
end

-- An empty Lua table is a list under these keys, and otherwise a dict.
local HOLDS_LIST = {
  content = true,
  documents = true,
  enum = true,
  required = true,
  tool_calls = true,
  tools = true,
}

---@param object table
---@param place string
---@return string[]
local function keys_of(object, place)
  local meta, keys, ranks = getmetatable(object), {}, {}
  local order = json.layouts[object] or type(meta) == "table" and meta.__jsonorder
  for rank, key in ipairs(order or {}) do
    ranks[key] = rank
  end
  ranks = order and ranks or RANKS
  for key in pairs(object) do
    keys[#keys + 1] = type(key) == "string" and key
      or fail("%s must be a list with no gaps, or have only strings as keys", place)
  end
  table.sort(keys, function(a, b)
    local first, second = ranks[a] or math.huge, ranks[b] or math.huge
    return first < second or first == second and a < b
  end)
  return keys
end

---@param value table
---@param key any under which it lies
---@return boolean
local function is_list(value, key)
  local meta = getmetatable(value)
  if type(meta) == "table" and meta.__jsontype then return meta.__jsontype == "array" end
  if next(value) == nil and HOLDS_LIST[key] and not json.layouts[value] then return true end
  local count = 0
  for _ in pairs(json.is_list(value) and value or {}) do
    count = count + 1
    if value[count] == nil then return false end
  end
  return json.is_list(value)
end

---@param holder table
---@param key any
---@param mark integer? for its strings
---@param place string what to call it in a message
---@param depth integer
---@return any
local function convert(holder, key, mark, place, depth)
  local value = holder[key]
  if type(value) == "string" then
    budget.bytes(#value)
    if utf8.find_flaw(value) then fail("%s holds text that is not UTF-8", place) end
    return mark and text.new(value, string.char(mark):rep(#value)) or value
  elseif type(value) == "number" then
    local layout = json.layouts[holder]
    local is_float = value % 1 ~= 0 or layout and layout.floats and layout.floats[key]
    return is_float and values.float(value) or values.int(value)
  elseif type(value) == "boolean" or value == json.null then
    return value == json.null and values.none or value
  elseif type(value) ~= "table" then
    fail("%s holds %s, which a template cannot read", place, check.describe(value))
  elseif depth > MOST_DEPTH then
    fail("%s nests over the limit of %d levels", place, MOST_DEPTH)
  end
  local is_array = is_list(value, key)
  local result = is_array and values.new("list", {}) or values.dict()
  for i, name in ipairs(is_array and value or keys_of(value, place)) do
    budget.spend(1)
    local item = convert(value, is_array and i or name, mark, place, depth + 1)
    if is_array then
      result[i] = item
    else
      values.put(result, convert({ name }, 1, mark, place, depth), item)
    end
  end
  return result
end

---A template may build a special token round such a word, as in `'<|' + role + '|>'`.
---@param value any
---@return boolean
local function is_word(value) return type(value) == "string" and value:find "^[%w_]+$" ~= nil end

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
  local given, dict, reasoning = convert({ message }, 1, mark, place, 1), values.dict(), nil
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
  if #messages == 0 or not is_list(messages) then
    fail "the messages must be a list of one or more"
  end
  local mark = is_marked and inputs.GIVEN or nil
  local variables = { tools = values.none, documents = values.none }
  for name, token in pairs(config) do
    token = json.is_object(token) and token.content or token
    if name:find "_token$" and type(token) == "string" then variables[name] = token end
  end
  for _, name in ipairs(keys_of(options.variables or {}, "variables")) do
    if name == "messages" or name == "tools" or name == "add_generation_prompt" then
      fail("%s cannot be among the variables", name)
    end
    local is_trusted = name:find "_token$" or is_word(options.variables[name])
    variables[name] = convert(options.variables, name, not is_trusted and mark or nil, name, 1)
  end
  if options.tools then
    variables.tools = convert(options, "tools", mark, "tools", 1)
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
