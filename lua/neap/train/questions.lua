-- Reads a record as a multiple-choice question, under the names that published sets use.
local check = require "neap.base.check"

local TEXTS = { "context", "ctx", "prompt", "query", "question" }
local CHOICES = { "choices", "endings", "options" }
local ANSWERS = { "answer", "answerKey", "label", "gold" }

---@class neap.Question
---@field text string
---@field choices string[]
---@field answer integer from 1
---@field number integer? that stood for the answer in the record

local questions = {}

---@param record table
---@param names string[]
---@return any value of the first of those fields that it has
local function first_of(record, names)
  for _, name in ipairs(names) do
    if record[name] ~= nil then return record[name] end
  end
end

---@param list any
---@param value any
---@return integer?
local function place_in(list, value)
  for i, item in ipairs(type(list) == "table" and list or {}) do
    if item == value then return i end
  end
end

---@param record table
---@param column string?
---@return string? the fields that lead to the choices, a line each
local function text_of(record, column)
  local lines = {}
  for _, name in ipairs(column and { column } or TEXTS) do
    lines[#lines + 1] = type(record[name]) == "string" and record[name] or nil
  end
  return lines[1] and table.concat(lines, "\n")
end

---@param answer any
---@param choices string[]
---@param labels string[]?
---@param first integer the number of the first choice
---@return integer? place
---@return integer? number if the answer is one
local function place_of(answer, choices, labels, first)
  local named = place_in(labels, answer) or place_in(choices, answer)
  if named then return named end
  local is_text = type(answer) == "string"
  if is_text and answer:find "^%a$" then return answer:upper():byte() - ("A"):byte() + 1 end
  local number = (type(answer) == "number" or is_text and answer:find "^%d+$") and tonumber(answer)
  if number then return number - first + 1, number end
end

---@param record table
---@return boolean
function questions.is_one(record) return first_of(record, CHOICES) ~= nil end

---@param record table
---@param place string its file and line
---@param options { column: string?, first_answer: integer }
---@return neap.Question
function questions.read(record, place, options)
  local function fail(format, ...) check.fail("evaluate", "%s: " .. format, place, ...) end
  local given, answer = first_of(record, CHOICES), first_of(record, ANSWERS)
  local choices = type(given) == "table" and (given.text or given)
  if type(choices) ~= "table" or #choices < 2 then fail "choices must be a list of two or more" end
  for i, choice in
    ipairs(choices --[[@as table]])
  do
    if type(choice) ~= "string" or choice == "" then
      fail("choice %d is %s; it must be some text", i, check.describe(choice))
    end
  end
  local text = text_of(record, options.column)
  if not text then fail("there is no text in the field %s", options.column or "question") end
  if answer == nil then fail "the field answer is missing" end
  local right, number = place_of(answer, choices --[[@as table]], given.label, options.first_answer)
  if not choices[right] then
    local advice = number
      and (", which count from %d (see first_answer)"):format(options.first_answer)
    fail(
      "the answer %s is none of the %d choices%s",
      check.describe(answer),
      #choices,
      advice or ""
    )
  end
  return { text = text, choices = choices, answer = right, number = number }
end

return questions
