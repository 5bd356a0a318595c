-- Rewrites the layouts in which chats are published as the one that records.lua reads.
local dialects = {}

local ROLES = {
  user = "user",
  human = "user",
  assistant = "assistant",
  gpt = "assistant",
  chatgpt = "assistant",
  bot = "assistant",
  model = "assistant",
  system = "system",
}

---@param value any
---@return string?
local function filled(value) return type(value) == "string" and value ~= "" and value or nil end

---@param content any
---@return any content as one string, if it is a list of parts that are all text
local function joined(content)
  if type(content) ~= "table" or not content[1] then return content end
  local texts = {}
  for i, part in ipairs(content) do
    if type(part) ~= "table" or type(part.text) ~= "string" then return content end
    texts[i] = part.text
  end
  return table.concat(texts)
end

---@param given any
---@return any message the same table, unless it had to change
function dialects.message(given)
  if type(given) ~= "table" then return given end
  local role, content = given.role or given.from, joined(given.content or given.value)
  role = type(role) == "string" and ROLES[role:lower()] or role
  if role == given.role and content == given.content then return given end
  local message = {}
  for key, value in pairs(given) do
    message[key] = value
  end
  message.role, message.content = role, content
  return message
end

---@param record table with an instruction
---@return table[] messages
local function instructed(record)
  local messages, input = {}, filled(record.input) or filled(record.context)
  local function add(ask, answer)
    table.insert(messages, { role = "user", content = ask })
    table.insert(messages, { role = "assistant", content = answer })
  end
  for _, turn in ipairs(type(record.history) == "table" and record.history or {}) do
    add(turn[1], turn[2])
  end
  add(record.instruction .. (input and "\n\n" .. input or ""), record.output or record.response)
  return messages
end

---@param record table
---@return table record with `messages`, if it is ShareGPT's or Alpaca's
function dialects.record(record)
  if record.messages or record.prompt or record.completion then return record end
  local is_alpaca = type(record.instruction) == "string" and (record.output or record.response)
  local turns = record.conversations or is_alpaca and instructed(record)
  if type(turns) ~= "table" then return record end
  local first = dialects.message(turns[1])
  local has_system = type(first) == "table" and first.role == "system"
  local messages = {}
  if filled(record.system) and not has_system then
    messages[1] = { role = "system", content = record.system }
  end
  for _, turn in ipairs(turns) do
    table.insert(messages, turn)
  end
  return { messages = messages, tools = type(record.tools) == "table" and record.tools or nil }
end

return dialects
