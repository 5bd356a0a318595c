-- Measures a language model on texts and on multiple-choice questions.
local Scorer = require "neap.train.scorer"
local check = require "neap.base.check"
local data = require "neap.data"
local machine = require "neap.train.machine"
local neap = require "neap.ops"
local questions = require "neap.train.questions"
local tasks = require "neap.models.tasks"
local turns = require "neap.tokenizer.turns"
local utf8 = require "neap.base.utf8"

local LONGEST_DEFAULT = 2048
local AS_TEXT = { split_special_tokens = true }
local ENOUGH_NUMBERS = 20 -- answers, of which one would surely be the first choice

---@class neap.Evaluation
---@field options table<string, any> see `train.evaluate`
---@field scorer neap.Scorer
---@field context integer
---@field opening Tensor what the tokenizer puts before every text
---@field start Tensor what a text follows: that, or else the end of another
---@field sums table<string, number>
local Evaluation = {}
Evaluation.__index = Evaluation

---@param name string
---@param amount number
function Evaluation:count(name, amount) self.sums[name] = (self.sums[name] or 0) + amount end

---@param text string
---@param before Tensor
---@return Tensor
function Evaluation:encode(text, before)
  return neap.cat { before, self.options.tokenizer:encode(text, AS_TEXT) }
end

---Scores each token once, in windows that overlap only to fill the last.
---@param text string
function Evaluation:add_text(text)
  local ids = self:encode(text, self.start)
  local function on_score(total) self:count("nats", -total) end
  local start = math.max(#self.start, 1) + 1
  for first = start, #ids, self.context do
    local last = math.min(first + self.context - 1, #ids)
    self.scorer:add(ids[{ { math.max(last - self.context, 1), last } }], last - first + 1, on_score)
  end
  if #ids < start then return end
  self:count("tokens", #ids - start + 1)
  self:count("bytes", #text - (#self.start == 0 and #self.options.tokenizer:decode(ids[1]) or 0))
end

---@param a Tensor
---@param b Tensor
---@return integer how many ids they begin with alike
local function shared_length(a, b)
  local length = math.min(#a, #b)
  local differs = a:narrow(1, 1, length):ne(b:narrow(1, 1, length))
  return differs:cumsum(1):eq(0):sum():item()
end

---@param scores number[]
---@return integer place of the first of the highest
local function best_of(scores)
  local best = 1
  for i, score in ipairs(scores) do
    if score ~= score then check.fail("evaluate", "the model's scores are NaN") end
    best = score > scores[best] and i or best
  end
  return best
end

---Each choice is encoded with its question, and scored from the first token that is not the question's.
---@param question neap.Question
---@param place string
function Evaluation:add_question(question, place)
  local before = question.text:find "%S" and self.opening or self.start
  local prompt, rows = self:encode(question.text, before), {}
  local known = #prompt
  for i, choice in ipairs(question.choices) do
    local is_apart = question.text == "" or question.text:find "%s$" or choice:find "^%s"
    rows[i] = self:encode(question.text .. (is_apart and "" or " ") .. choice, before)
    known = math.min(known, shared_length(prompt, rows[i]), #rows[i] - 1)
  end
  local totals, rates, waiting = {}, {}, #rows
  for i, ids in ipairs(rows) do
    local count, _, characters =
      #ids - math.max(known, 1), question.choices[i]:gsub(utf8.CHARACTER, "")
    if count < 1 or count > self.context then
      local message = "%s: choice %d has %d tokens to score, and must have 1 to %d"
      check.fail("evaluate", message, place, i, count, self.context)
    end
    self.scorer:add(ids[{ { math.max(#ids - self.context, 1), -1 } }], count, function(total)
      totals[i], rates[i], waiting = total, total / characters, waiting - 1
      if waiting > 0 then return end
      self:count("right", best_of(totals) == question.answer and 1 or 0)
      self:count("right_by_rate", best_of(rates) == question.answer and 1 or 0)
    end)
  end
  self:count("questions", 1)
  self:count("numbers", question.number and 1 or 0)
  self:count("zeros", question.number == 0 and 1 or 0)
end

---@param record table
---@param place string
function Evaluation:add(record, place)
  local options = self.options
  if questions.is_one(record) then
    return self:add_question(questions.read(record, place, options), place)
  end
  local column = options.column or "text"
  if type(record[column]) ~= "string" then
    check.fail("evaluate", "%s: there is no text in the field %s, and no choices", place, column)
  end
  self:add_text(record[column])
end

---@return neap.Metrics
function Evaluation:metrics()
  local sums, metrics = self.sums, { context = self.context }
  if not (sums.tokens or sums.questions) then
    check.fail("evaluate", "%s has no text to score", self.options.data)
  end
  if sums.tokens then
    metrics.tokens, metrics.bytes, metrics.loss = sums.tokens, sums.bytes, sums.nats / sums.tokens
    metrics.perplexity = math.exp(metrics.loss)
    metrics.bits_per_byte = sums.nats / sums.bytes / math.log(2)
  end
  if sums.questions then
    metrics.questions, metrics.accuracy = sums.questions, sums.right / sums.questions
    metrics.normalized_accuracy = sums.right_by_rate / sums.questions
  end
  return metrics
end

---@param model Module
---@param options table<string, any>
---@return neap.Evaluation
local function new_evaluation(model, options)
  local config, tok = model.config, options.tokenizer
  local context = options.context or math.min(config.context, LONGEST_DEFAULT)
  if context > config.context then
    check.fail("evaluate", "the context is %d, and the model's is %d", context, config.context)
  end
  local device = model:parameters()[1].device
  local precision = machine.precision(device, options.precision)
  local opening = neap.tensor((turns.frame(tok)), { dtype = "int64" })
  local ending = { tok:id "<|endoftext|>" or turns.stops(model)[1] }
  return setmetatable({
    options = options,
    scorer = Scorer.new(
      model,
      precision,
      device,
      machine.tokens_a_pass(device, precision, config, 0)
    ),
    context = context,
    opening = opening,
    start = #opening > 0 and opening or neap.tensor(ending, { dtype = "int64" }),
    sums = {},
  }, Evaluation)
end

---@param self neap.Evaluation
local function run(self)
  local options, done = self.options, 0
  local function tell(event) return options.on_event and options.on_event(event) end
  for record, place in data.records(options.data, { encoding = options.encoding }) do
    self:add(record, place)
    done = done + 1
    tell { kind = "record", step = done }
    if done == options.limit then break end
  end
  self.scorer:flush()
  if options.first_answer == 0 and self.sums.zeros == 0 and self.sums.numbers >= ENOUGH_NUMBERS then
    tell { kind = "note", text = "no answer is 0; if they count from 1, set first_answer to 1" }
  end
end

---@param options table<string, any> see `train.evaluate`
---@return neap.Metrics
return function(options)
  local model = options.model
  tasks.check("evaluate", model, "text-generation")
  if not model.log_probs then check.fail("evaluate", "the model must be one of neap.models") end
  local self, was_training = new_evaluation(model, options), model.training
  model:eval()
  local ok, problem = pcall(run, self)
  if was_training then model:train() end
  check.conclude(ok, problem)
  return self:metrics()
end
