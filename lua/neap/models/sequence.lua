-- One reply while it is made: its options, tokens, text and random numbers, and why it ended.
local check = require "neap.base.check"
local core = require "neap.core"
local generation = require "neap.models.generation"
local generator = require "neap.base.generator"
local parts = require "neap.models.parts"
local utf8 = require "neap.base.utf8"

local MOST_STOPS, MOST_STOP_BYTES, MOST_LIKELIEST = 64, 1024, 20
local RANDOMS = 64 -- made at a time

local OPTIONS = {
  stop = "wholes",
  stop_strings = "source",
  tokenizer = "table",
  schema = "source",
  presence_penalty = "number",
  frequency_penalty = "number",
  logit_bias = "table",
  seed = "whole",
  log_probs = "count",
}

---@class neap.LogProb
---@field id integer
---@field log_prob number
---@field top neap.LogProb[]? the likeliest tokens, in order

---A model's own last change to a row of logits [V], in place, given the reply so far.
---@alias neap.LogitRule fun(logits: Tensor, ids: integer[])

---@class neap.Sequence
---@field options table with a neap.LogitRule as `rule`, if the model has one
---@field count integer the most tokens to draw
---@field least integer tokens before a stop token may come
---@field ids integer[] of the reply
---@field drawn integer how many tokens, a stop token too
---@field finish_reason "stop"|"length"|"error"?
---@field failure string? the message of an error
---@field log_probs neap.LogProb[]? one for each of `ids`
---@field changes_logits boolean
---@field guide neap.Guide? holds it to a schema
---@field reply neap.ReplyText?
---@field history integer[]? the prompt and the reply, for no_repeat_ngram_size
---@field seen table<integer, number>? repetition_penalty for each id in those
---@field uses table<integer, integer>? of each id in the reply, for the other two penalties
---@field key Tensor? of its own generator
---@field randoms number[] not yet used
---@field refills integer of those
local Sequence = {}
Sequence.__index = Sequence

---@param caller string
---@param options table
---@param vocab integer
local function check_ids(caller, options, vocab)
  local biased = {}
  for id, bias in pairs(options.logit_bias or {}) do
    biased[#biased + 1] = check.argument(caller, "a key of logit_bias", "whole", id)
    check.argument(caller, "a value of logit_bias", "number", bias)
    if bias ~= bias or bias > 1e30 then
      check.fail(caller, "the logit_bias of id %d is %s; it may be at most 1e30", id, bias)
    end
  end
  local at_first = options.begin_suppress_tokens or {}
  for _, ids in ipairs { options.stop, biased, at_first, options.suppress_tokens } do
    for _, id in ipairs(ids) do
      local hint = id == 0 and " (add 1 to 0-based ids)" or ""
      if id < 1 or id > vocab then
        check.fail(caller, "id %.14g is outside 1..%d%s", id, vocab, hint)
      end
    end
  end
end

---@param caller string
---@param given string|table
---@return string[]
local function read_stop_strings(caller, given)
  local list = type(given) == "table" and given or { given } ---@type any
  local stops = {}
  for _ in pairs(list) do
    local stop = check.argument(caller, "each of stop_strings", "string", list[#stops + 1])
    if #stops == MOST_STOPS then
      check.fail(caller, "stop_strings is over the limit of %d strings", MOST_STOPS)
    elseif #stop == 0 or #stop > MOST_STOP_BYTES or utf8.find_flaw(stop) then
      check.fail(caller, "each of stop_strings must be 1 to %d bytes of UTF-8", MOST_STOP_BYTES)
    end
    stops[#stops + 1] = stop
  end
  return stops
end

---@param caller string
---@param options table
local function check_ranges(caller, options)
  for _, name in ipairs { "presence_penalty", "frequency_penalty" } do
    local size = math.abs(options[name] or 0)
    if size ~= size or size > 1e30 then check.fail(caller, "%s must be within ±1e30", name) end
  end
  if math.abs(options.seed or 0) > 2 ^ 53 then check.fail(caller, "seed must be within ±2^53") end
  if (options.log_probs or 0) > MOST_LIKELIEST then
    check.fail(
      caller,
      "log_probs is %.14g; it may be at most %d",
      options.log_probs,
      MOST_LIKELIEST
    )
  end
  local tokenizer = options.tokenizer
  if tokenizer and not (tokenizer.size and tokenizer.bytes and tokenizer.stream) then
    check.fail(caller, "tokenizer must be one of neap.tokenizer's")
  end
  for _, name in ipairs { "stop_strings", "schema", "on_text" } do
    if options[name] and not tokenizer then
      check.fail(caller, "%s needs the option tokenizer", name)
    end
  end
end

---Makes the function that checks a call's options, and lays them over the model's own.
---@param caller string
---@param extra table<string, any>? the caller's own options, as `check.options` takes them
---@return fun(model: Module, given: table?): table
function Sequence.reader(caller, extra)
  local spec = generation.options()
  for name, kind in pairs(OPTIONS) do
    spec[name] = { kind }
  end
  for name, entry in pairs(extra or {}) do
    spec[name] = entry
  end
  local read = check.options(caller, spec)
  return function(model, given)
    local options = generation.settle(caller, model, read(given))
    local stop = check.argument(caller, "stop", "wholes", options.stop or model.config.stop or {})
    options.stop = type(stop) == "number" and { stop } or stop
    local embedding = parts.weight_of(model.tokens)
    check_ids(caller, options, embedding and #embedding or 2 ^ 31 - 1)
    check_ranges(caller, options)
    options.stop_strings = read_stop_strings(caller, options.stop_strings or {})
    options.parser = options.schema and require "neap.models.schema"(caller, options.schema)
    return options
  end
end

---@param seed integer? or else the global generator gives one
---@return Tensor
local function key_of(seed)
  if not seed then
    local key, draw = generator.next "cpu"
    seed = core.ops.randint(key, draw, 0, 2 ^ 52, "int64", { 1 }):item()
  end
  return core.pin(core.from_table({ seed, 0 }, "int64"))
end

---@param prompt Tensor|integer[]
---@return boolean is_needed
function Sequence:remember(prompt)
  local options = self.options
  self.seen = (options.repetition_penalty or 1) ~= 1 and {} or nil
  self.history = (options.no_repeat_ngram_size or 0) > 0 and {} or nil
  if self.seen or self.history then
    local ids = check.is_tensor(prompt) and prompt:totable() or prompt
    for _, id in
      ipairs(ids --[[@as integer[] ]])
    do
      self:note(id)
    end
  end
  local counts = (options.presence_penalty or 0) ~= 0 or (options.frequency_penalty or 0) ~= 0
  self.uses = counts and {} or nil
  return (self.seen or self.history or self.uses) ~= nil
end

---@param id integer
function Sequence:note(id)
  if self.seen then self.seen[id] = self.options.repetition_penalty end
  if self.history then self.history[#self.history + 1] = id end
  if self.uses then self.uses[id] = (self.uses[id] or 0) + 1 end
end

---@param options table from a `Sequence.reader`
---@param prompt Tensor|integer[] all the ids before the reply, on the CPU
---@param count integer the most tokens to draw
---@param least integer? before a stop token, if not as the options say
---@return neap.Sequence
function Sequence.new(options, prompt, count, least)
  local self = setmetatable({ options = options, count = count, ids = {}, drawn = 0 }, Sequence)
  self.least = least or options.min_tokens or (options.min_length or 0) - #prompt
  self.log_probs, self.randoms, self.refills = options.log_probs and {}, {}, 0
  self.key = options.temperature > 0 and key_of(options.seed) or nil
  if options.tokenizer then
    local last = check.is_tensor(prompt) and #prompt > 0 and prompt:item(-1) or prompt[#prompt]
    local ReplyText = require "neap.models.reply_text"
    self.reply = ReplyText.new(options.tokenizer, options.stop_strings, last)
  end
  self.guide = options.parser
    and require("neap.models.schema.guide").new(options.parser, options.tokenizer, options.stop)
  self.changes_logits = self:remember(prompt)
    or (self.guide or options.rule or options.logit_bias or next(self:penalties())) ~= nil
  if count == 0 then self:finish "length" end
  return self
end

---@return number uniform in [0, 1)
function Sequence:random()
  if #self.randoms == 0 then
    self.refills = self.refills + 1
    self.randoms = core.ops.rand(self.key, self.refills, 0, 1, "float64", { RANDOMS }):totable()
  end
  return table.remove(self.randoms)
end

---@return table<integer, number>? amounts to add to logits, by id
function Sequence:biases() return self.options.logit_bias end

---@return table<integer, number>? amounts to divide logits by, or to multiply negative ones by
function Sequence:divisors() return self.seen end

---Bans each token that would end a run of `size` tokens that the history already has.
---@param history integer[]
---@param size integer
---@param amounts table<integer, number>
local function ban_repeats(history, size, amounts)
  local length = #history
  for last = size, length do
    local back = 1
    while back < size and history[last - back] == history[length + 1 - back] do
      back = back + 1
    end
    if back == size then amounts[history[last]] = math.huge end
  end
end

---@return table<integer, number> amounts to take from logits, by id: infinity for a ban
function Sequence:penalties()
  local options, amounts = self.options, {}
  for id, uses in pairs(self.uses or {}) do
    amounts[id] = (options.presence_penalty or 0) + (options.frequency_penalty or 0) * uses
  end
  if self.history then ban_repeats(self.history, options.no_repeat_ngram_size, amounts) end
  local waits = self.drawn < self.least or self.guide and not self.guide.is_complete
  local at_first = self.drawn == 0 and options.begin_suppress_tokens or {}
  for _, ids in ipairs { waits and options.stop or {}, at_first, options.suppress_tokens } do
    for _, id in ipairs(ids) do
      amounts[id] = math.huge
    end
  end
  return amounts
end

---@param reason "stop"|"length"|"error"? "stop" by default
function Sequence:finish(reason)
  if self.finish_reason then return end
  local has_stopped = self.reply and self.reply:add(nil)
  self.finish_reason = has_stopped and reason == "length" and "stop" or reason or "stop"
end

---@param message string
function Sequence:fail(message)
  self.failure = message
  self:finish "error"
end

---Takes its next token.
---@param id integer
---@param log_prob neap.LogProb?
---@return boolean? is_refused by its guide, so that another must be drawn from the same logits
function Sequence:push(id, log_prob)
  if self.finish_reason then return end
  local is_stop = false
  for _, stop in ipairs(self.options.stop) do
    is_stop = is_stop or id == stop
  end
  if self.guide and not is_stop and not self.guide:advance(id) then return true end
  self.drawn = self.drawn + 1
  if is_stop then return self:finish() end
  self.ids[#self.ids + 1] = id
  self:note(id)
  if self.log_probs then self.log_probs[#self.ids] = log_prob end
  if self.reply and self.reply:add(id) then
    self.finish_reason = "stop"
  elseif self.guide and not self.guide.is_open then
    self:finish()
  elseif self.drawn == self.count then
    self:finish "length"
  end
end

---@return string text that has become ready since the last call
function Sequence:take_text() return self.reply and self.reply:take() or "" end

---@return string? text all that is ready, if it has a tokenizer
function Sequence:text() return self.reply and table.concat(self.reply.pieces) end

---@return { finish_reason: string?, text: string?, log_probs: neap.LogProb[]? }
function Sequence:details()
  return { finish_reason = self.finish_reason, text = self:text(), log_probs = self.log_probs }
end

return Sequence
