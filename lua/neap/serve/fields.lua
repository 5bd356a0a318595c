-- The fields of OpenAI's requests. Each has a reader, which gives its value or raises a problem that
-- names it. A null field is an absent one, and a field with no reader is refused.
local check = require "neap.base.check"
local json = require "neap.io.json"
local problem = require "neap.serve.problem"

local fields = {}

local MOST_VALUES, MOST_ALTERNATIVES, MOST_STOPS, MOST_STOP_BYTES = 2 ^ 18, 20, 16, 256

---@alias neap.FieldReader fun(value: any, name: string): any

---@param value any
---@return string
local function describe(value)
  if value == json.null or type(value) ~= "table" then
    return value == json.null and "null" or check.describe(value)
  end
  return json.is_list(value) and (value[1] == nil and "an empty list" or "a list") or "an object"
end

---@param wanted string
---@param test fun(value: any): any
---@return neap.FieldReader
local function reader(wanted, test)
  return function(value, name)
    if test(value) then return value end
    problem.raise("invalid_value", name, "%s must be %s, not %s", name, wanted, describe(value))
  end
end

---@param low number
---@param high number
---@return neap.FieldReader
local function number(low, high)
  local wanted = ("a number from %g to %g"):format(low, high)
  return reader(wanted, function(v) return type(v) == "number" and v >= low and v <= high end)
end

---@param low number
---@param high number?
---@return neap.FieldReader
local function whole(low, high)
  local wanted = (high and "a whole number from %d to %d" or "a whole number, %d or more")
  return reader(
    wanted:format(low, high),
    function(v) return type(v) == "number" and v % 1 == 0 and v >= low and v <= (high or v) end
  )
end

local boolean = reader("true or false", function(v) return type(v) == "boolean" end)
local text = reader("a string", function(v) return type(v) == "string" end)
local any_object = reader("an object", json.is_object)
local any_list = reader("a list of one or more", function(v) return json.is_list(v) and #v > 0 end)

---For a field that does not change the answer.
local function unused() end

---For a field that neap lacks.
---@param ... string the JSON of the values that ask for nothing
---@return neap.FieldReader
local function unsupported(...)
  local harmless = { ... }
  return function(value, name)
    for _, source in ipairs(harmless) do
      if json.encode(value) == source then return end
    end
    local exception = harmless[1] and ", except as " .. table.concat(harmless, " or ") or ""
    problem.raise("unsupported_parameter", name, "%s is not supported%s", name, exception)
  end
end

---@param ... string
---@return neap.FieldReader
local function one_of(...)
  local words = {}
  for _, word in ipairs { ... } do
    words[word] = true
  end
  return reader(table.concat({ ... }, " or "), function(v) return words[v] end)
end

---@param readers table<string, neap.FieldReader>
---@param ... string the fields that are required
---@return neap.FieldReader
local function object(readers, ...)
  local required = { ... }
  return function(value, name)
    local read, prefix = {}, name == "" and "" or name .. "."
    for _, key in ipairs(json.keys(any_object(value, name))) do
      local path = prefix .. key
      if value[key] ~= json.null then
        local known = readers[key]
          or problem.raise("unknown_parameter", path, "%s is not a field that neap knows", path)
        read[key] = known(value[key], path)
      end
    end
    for _, key in ipairs(required) do
      if read[key] == nil then
        problem.raise("missing_required_parameter", prefix .. key, "%s%s is missing", prefix, key)
      end
    end
    return read
  end
end

---@param read_item neap.FieldReader
---@return neap.FieldReader
local function list(read_item)
  return function(value, name)
    local read = {}
    for i, item in ipairs(any_list(value, name)) do
      read[i] = read_item(item, ("%s[%d]"):format(name, i - 1))
    end
    return read
  end
end

local stop_string = reader(
  ("a string of 1 to %d bytes"):format(MOST_STOP_BYTES),
  function(v) return type(v) == "string" and #v > 0 and #v <= MOST_STOP_BYTES end
)

---@type neap.FieldReader
local function stops(value, name)
  if not json.is_list(value) then return { stop_string(value, name) } end
  if #value > MOST_STOPS then
    problem.raise("invalid_value", name, "%s takes at most %d strings", name, MOST_STOPS)
  end
  return value[1] ~= nil and list(stop_string)(value, name) or nil
end

local bias = number(-100, 100)

---@type neap.FieldReader
local function biases(value, name)
  local by_id = {}
  for key, amount in pairs(any_object(value, name)) do
    if not key:find "^%d+$" then
      problem.raise("invalid_value", name, "%s's key %s is no token id", name, describe(key))
    end
    by_id[tonumber(key)] = bias(amount, name .. "." .. key)
  end
  return next(by_id) and by_id
end

---@type neap.FieldReader
local function variables(value, name)
  for key, item in pairs(any_object(value, name)) do
    if key:find "_token$" or type(item) == "table" then -- a template trusts the first kind
      local message = "%s takes strings, numbers and booleans, and no special tokens; not %s"
      problem.raise("invalid_value", name, message, name, describe(key))
    end
  end
  return value
end

local text_part =
  object({ type = one_of "text", text = text, prompt_cache_breakpoint = unused }, "type", "text")

---@type neap.FieldReader
local function part(value, name)
  one_of "text"(any_object(value, name).type, name .. ".type")
  return text_part(value, name).text
end

---@type neap.FieldReader
local function content(value, name)
  if json.is_list(value) then return table.concat(list(part)(value, name), "\n") end
  return text(value, name)
end

local message = object({
  role = one_of("system", "developer", "user", "assistant"),
  content = content,
  name = text,
  reasoning_content = text,
  annotations = unused, -- these two come back with the replies that OpenAI's client has read
  parsed = unused,
  audio = unsupported(),
  function_call = unsupported(),
  refusal = unsupported(),
  tool_call_id = unsupported(),
  tool_calls = unsupported "[]",
}, "role", "content")

local response_format = object({
  type = one_of("text", "json_object", "json_schema"),
  json_schema = object(
    { schema = any_object, name = text, description = text, strict = boolean },
    "schema"
  ),
}, "type")

---@param own table<string, neap.FieldReader>
---@param required string
---@return neap.FieldReader
local function request(own, required)
  local readers = {
    model = text,
    n = whole(1),
    max_tokens = whole(0),
    temperature = number(0, 2),
    top_p = number(0, 1),
    frequency_penalty = number(-2, 2),
    presence_penalty = number(-2, 2),
    logit_bias = biases,
    seed = reader("a whole number", function(v) return type(v) == "number" and v % 1 == 0 end),
    stop = stops,
    response_format = response_format,
    stream = boolean,
    stream_options = object { include_usage = boolean, include_obfuscation = unused },
    user = unused,
    -- These are not OpenAI's, but other servers have them.
    top_k = whole(-1),
    min_p = number(0, 1),
    repetition_penalty = number(0.01, 100),
    ignore_eos = boolean,
  }
  for name, read in pairs(own) do
    readers[name] = read
  end
  return object(readers, required)
end

local REQUESTS = {
  text = request({
    prompt = function(value) return value end,
    echo = boolean,
    logprobs = whole(0, MOST_ALTERNATIVES),
    best_of = unsupported "1",
    suffix = unsupported '""',
  }, "prompt"),

  chat = request({
    messages = list(message),
    max_completion_tokens = whole(0),
    logprobs = boolean,
    top_logprobs = whole(0, MOST_ALTERNATIVES),
    chat_template_kwargs = variables,
    metadata = unused,
    parallel_tool_calls = unused,
    prediction = unused,
    prompt_cache_key = unused,
    prompt_cache_options = unused,
    prompt_cache_retention = unused,
    safety_identifier = unused,
    service_tier = unused,
    audio = unsupported(),
    function_call = unsupported('"none"', '"auto"'),
    functions = unsupported "[]",
    modalities = unsupported '["text"]',
    moderation = unsupported(),
    reasoning_effort = unsupported(),
    store = unsupported "false",
    tool_choice = unsupported('"none"', '"auto"'),
    tools = unsupported "[]",
    verbosity = unsupported '"medium"',
    web_search_options = unsupported(),
  }, "messages"),

  embedding = object({
    model = text,
    input = function(value) return value end,
    encoding_format = one_of("float", "base64"),
    dimensions = whole(1),
    user = unused,
  }, "input"),
}

---@param kind "text"|"chat"|"embedding"
---@param body string
---@return table<string, any>
function fields.read(kind, body)
  if json.is_crowded(body, MOST_VALUES) then
    problem.raise("request_too_large", nil, "the body is over the limit of %d values", MOST_VALUES)
  end
  local value, cause = json.decode(body)
  if not json.is_object(value) then
    problem.raise("invalid_json", nil, "the body is no JSON object: %s", cause or describe(value))
  end
  return REQUESTS[kind](value, "")
end

return fields
