-- Reads the records of each objective. These raise bare messages, to which the caller adds the place.
local check = require "neap.base.check"
local dialects = require "neap.train.tuning.dialects"

local records = {}

---What is learnt as one: a sequence, or a chosen one and a rejected one. See speech.lua.
---@class neap.Example
---@field [integer] integer[]
---@field value number? that its objective needs
---@field note string? for a reward: its record as JSON, or the record's index in a list
---@field place string? of that record

---@param format string
---@param ... any
local function refuse(format, ...) error(format:format(...), 0) end

---@param record table
---@param field string
---@param role string? that a string has
---@return table[] messages
local function messages_in(record, field, role)
  local value = record[field]
  if role and type(value) == "string" then return { { role = role, content = value } } end
  if type(value) ~= "table" or value[1] == nil then
    local wanted = role and "a string or a list of messages" or "a list of messages"
    refuse("%s must be %s, not %s", field, wanted, check.describe(value))
  end
  local messages = {}
  for i, given in ipairs(value) do
    local message = dialects.message(given)
    local content = type(message) == "table" and (message.content or message.tool_calls)
    if
      not (type(content) == "string" or type(content) == "table")
      or type(message.role) ~= "string"
    then
      refuse("message %d of %s needs a role and a content, both strings", i, field)
    elseif message.weight == 0 and message.role == "assistant" then
      refuse("message %d of %s has a weight of 0, but every reply is learnt", i, field)
    end
    messages[i] = message
  end
  return messages
end

---@param speech neap.Speech
---@param prompt table[] messages
---@param rest table[] messages, whose replies are learnt
---@param record table
---@param field string that `rest` came from
---@return integer[] sequence
local function joined(speech, prompt, rest, record, field)
  local messages, count = {}, 0
  for i = 1, #prompt + #rest do
    messages[i] = prompt[i] or rest[i - #prompt]
    count = count + (i > #prompt and messages[i].role == "assistant" and 1 or 0)
  end
  if count == 0 then refuse("%s has no message with the role assistant", field) end
  speech:settle(type(record[field]) == "table" or type(record.prompt) == "table")
  local sequence = speech:conversation(messages, count, record.tools)
  while sequence[1] and sequence[#sequence] > 0 do
    sequence[#sequence] = nil
  end
  if not sequence[1] then refuse("%s is empty", field) end
  if sequence[1] < 0 then refuse "the prompt is empty" end
  return sequence
end

---@alias neap.ReadRecord fun(tuning: neap.Tuning, record: table, add: fun(example: neap.Example))

---@type neap.ReadRecord
function records.supervised(tuning, record, add)
  local speech, column = tuning.speech, tuning.options.column
  record = column and record or dialects.record(record)
  if column or not (record.messages or record.prompt or record.completion) then
    local text = record[column or "text"]
    if type(text) ~= "string" then
      local wanted = column and "a string in " .. column
        or "messages, a prompt and a completion, or a text"
      refuse("it needs %s; its fields are %s", wanted, check.key_list(record):sub(1, 200))
    end
    speech:text(text, tuning.window, function(sequence) add { sequence } end)
  elseif record.messages then
    add { joined(speech, {}, messages_in(record, "messages"), record, "messages") }
  elseif record.label == false then
    refuse "its label is false, but every completion is learnt; leave such rows out"
  else
    local prompt = messages_in(record, "prompt", "user")
    local completion = messages_in(record, "completion", "assistant")
    add { joined(speech, prompt, completion, record, "completion") }
  end
end

---Two whole conversations have their prompt in common.
---@param chosen table[]
---@param rejected table[]
---@return table[] prompt
---@return table[] chosen
---@return table[] rejected
local function split_prompt(chosen, rejected)
  local count = 0
  while count + 1 < math.min(#chosen, #rejected) do
    local a, b = chosen[count + 1], rejected[count + 1]
    if a.role ~= b.role or a.content ~= b.content then break end
    count = count + 1
  end
  if chosen[count + 1].role ~= "assistant" or rejected[count + 1].role ~= "assistant" then
    refuse "chosen and rejected must differ first in a reply"
  end
  return { unpack(chosen, 1, count) }, { unpack(chosen, count + 1) }, { unpack(rejected, count + 1) }
end

---@type neap.ReadRecord
function records.preference(tuning, record, add)
  local chosen = messages_in(record, "chosen", "assistant")
  local rejected = messages_in(record, "rejected", "assistant")
  local prompt
  if chosen[1].role == "assistant" and rejected[1].role == "assistant" then
    prompt = messages_in(record, "prompt", "user")
  else
    prompt, chosen, rejected = split_prompt(chosen, rejected)
  end
  add {
    joined(tuning.speech, prompt, chosen, record, "chosen"),
    joined(tuning.speech, prompt, rejected, record, "rejected"),
  }
end

---@type neap.ReadRecord
function records.prompt(tuning, record, add)
  local field = tuning.options.column or "prompt"
  local messages = messages_in(record, field, "user")
  if messages[#messages].role == "assistant" then refuse("%s ends in a reply", field) end
  tuning.speech:settle(type(record[field]) == "table")
  local sequence = tuning.speech:conversation(messages, 0, record.tools)
  if not sequence[1] then refuse "the prompt is empty" end
  add { sequence }
end

return records
