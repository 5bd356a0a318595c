-- Turns a request's fields into work for the engine: prompts as ids, and options for each choice.
-- Token ids count from 0 in a request, and from 1 from here on.
local json = require "neap.io.json"
local problem = require "neap.serve.problem"

local order = {}

local TEXT_TOKENS = 16 -- OpenAI's default for a plain completion
local BYTES_PER_TOKEN = 32 -- far above what real text has, so a longer one need not be encoded
local MOST_CHOICES, MOST_LOG_PROBS, SEEDS = 128, 2 ^ 18, 2 ^ 52

---What is being served.
---@class neap.Served
---@field name string
---@field tok BPE
---@field template string? for chats, if the tokenizer has none of its own
---@field vocab integer
---@field context integer
---@field defaults table<string, any> the model's settings for `generate`
---@field dimensions integer? of the vectors, if the model is an encoder

---@class neap.Choice
---@field prompt integer[]
---@field text string? of the prompt, where the answer needs it
---@field options table<string, any> for the engine

---@param id any
---@param vocab integer
---@param param string
---@return integer
local function read_id(id, vocab, param)
  if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= vocab then
    problem.raise("invalid_value", param, "%s takes token ids from 0 to %d", param, vocab - 1)
  end
  return id + 1
end
order.read_id, order.BYTES_PER_TOKEN = read_id, BYTES_PER_TOKEN

---@param ids Tensor|any[]
---@param served neap.Served
---@param param string
local function check_length(ids, served, param)
  if #ids == 0 then problem.raise("invalid_value", param, "a prompt needs a token or more") end
  if #ids > served.context then
    local message = "the prompt has %d tokens, and the context is %d"
    problem.raise("context_length_exceeded", param, message, #ids, served.context)
  end
end

---@param bytes integer of a prompt's text
---@param served neap.Served
---@param param string
local function check_bytes(bytes, served, param)
  local most = served.context * BYTES_PER_TOKEN
  if bytes > most then
    local message = "the prompt is over the limit of %d bytes for a context of %d tokens"
    problem.raise("context_length_exceeded", param, message, most, served.context)
  end
end

---@param ids Tensor which it frees
---@param served neap.Served
---@param param string
---@return integer[]
local function as_list(ids, served, param)
  check_length(ids, served, param)
  local list = ids:totable()
  ids:free()
  return list
end

---@param prompt any
---@param served neap.Served
---@param needs_text boolean
---@return integer[] ids
---@return string? text
local function read_prompt(prompt, served, needs_text)
  if type(prompt) == "string" then
    check_bytes(#prompt, served, "prompt")
    local tok = served.tok
    local ids = problem.blaming("prompt", tok.encode, tok, prompt, { add_special_tokens = true })
    return as_list(ids, served, "prompt"), prompt
  elseif not json.is_list(prompt) then
    problem.raise("invalid_value", "prompt", "a prompt must be a string or a list of token ids")
  end
  check_length(prompt, served, "prompt")
  local ids = {}
  for i, id in ipairs(prompt) do
    ids[i] = read_id(id, served.vocab, "prompt")
  end
  return ids, needs_text and served.tok:decode(ids) or nil
end

---@param given table<string, any>
---@param served neap.Served
---@return integer[]
local function read_chat(given, served)
  local tok = served.tok
  if not (served.template or tok.chat_template) then
    problem.raise(
      "invalid_value",
      "messages",
      "the model has no chat template: use /v1/completions"
    )
  end
  local bytes = 0
  for _, message in ipairs(given.messages) do
    bytes = bytes + BYTES_PER_TOKEN + #message.content
    if message.role == "developer" then message.role = "system" end
  end
  check_bytes(bytes, served, "messages")
  local ids = problem.blaming("messages", tok.chat, tok, given.messages, {
    add_generation_prompt = true,
    chat_template = served.template,
    variables = given.chat_template_kwargs,
  })
  return as_list(ids, served, "messages")
end

---@param given table<string, any>
---@param length integer of the prompt
---@param served neap.Served
---@return integer
local function token_budget(given, length, served)
  local left, asked = served.context - length, given.max_completion_tokens or given.max_tokens
  if (asked or 1) > left then
    local message = "the prompt's %d tokens and %.14g new ones are more than the context of %d"
    local param = given.messages and "messages" or "prompt"
    problem.raise("context_length_exceeded", param, message, length, asked or 1, served.context)
  end
  return asked or math.min(left, given.prompt and TEXT_TOKENS or served.defaults.max_tokens or left)
end

---@param format table<string, any>?
---@return string? schema as text, by which each choice finds it compiled
local function schema_of(format)
  if not format then return nil end
  if (format.type == "json_schema") ~= (format.json_schema ~= nil) then
    local message = "response_format takes a json_schema if that is its type, and only then"
    problem.raise("invalid_value", "response_format", message)
  end
  if format.type == "json_object" then return '{"type":"object"}' end
  return format.json_schema and json.encode(format.json_schema.schema)
end

---@param given table<string, any>
---@return integer? count of alternatives, if log-probabilities are wanted
local function alternatives_of(given)
  if given.top_logprobs and given.top_logprobs > 0 and not given.logprobs then
    problem.raise("invalid_value", "top_logprobs", "top_logprobs needs logprobs to be true")
  elseif given.echo and given.logprobs then
    problem.raise("unsupported_parameter", "echo", "echo is not supported together with logprobs")
  end
  return given.logprobs == true and (given.top_logprobs or 0) or given.logprobs or nil
end

---@param given table<string, any>
---@param served neap.Served
---@return table<string, any> options that all the choices share
local function shared_options(given, served)
  local options = {
    tokenizer = served.tok,
    temperature = given.temperature or served.defaults.temperature or 1,
    top_k = given.top_k
      and (given.top_k > 0 and math.min(given.top_k, served.vocab) or served.vocab),
    top_p = given.top_p,
    min_p = given.min_p,
    frequency_penalty = given.frequency_penalty,
    presence_penalty = given.presence_penalty,
    repetition_penalty = given.repetition_penalty,
    logit_bias = given.logit_bias and {},
    stop = given.ignore_eos and {} or nil,
    stop_strings = given.stop,
    log_probs = alternatives_of(given),
    schema = schema_of(given.response_format),
  }
  for id, amount in pairs(given.logit_bias or {}) do
    options.logit_bias[read_id(id, served.vocab, "logit_bias")] = amount
  end
  return options
end

---@param choices neap.Choice[]
local function check_log_probs(choices)
  local count = 0
  for _, choice in ipairs(choices) do
    count = count + choice.options.max_tokens * ((choice.options.log_probs or -1) + 1)
  end
  if count > MOST_LOG_PROBS then
    local message = "the answer could hold %d logprobs, and the limit is %d: stream it, or "
    problem.raise("invalid_value", "logprobs", message .. "lower max_tokens", count, MOST_LOG_PROBS)
  end
end

---@param given table<string, any>
---@param most integer the choices that the server can hold at once
---@return any[] prompts as given; a chat has one
---@return integer count of choices in all
function order.measure(given, most)
  local prompt = given.prompt
  local is_batch = json.is_list(prompt) and prompt[1] ~= nil and type(prompt[1]) ~= "number"
  local prompts = is_batch and prompt or { prompt or false }
  local count = #prompts * (given.n or 1)
  most = math.min(most, MOST_CHOICES)
  if count > most then
    local message = "the request asks for %.14g choices, and the limit is %d"
    problem.raise("invalid_value", given.n and "n" or "prompt", message, count, most)
  end
  return prompts, count
end

---@param given table<string, any> see `fields.read`
---@param prompts any[] see `order.measure`
---@param served neap.Served
---@return neap.Choice[] choices `n` for each prompt in turn
function order.choices(given, prompts, served)
  local shared, choices = shared_options(given, served), {}
  for _, prompt in ipairs(prompts) do
    local ids, text
    if given.messages then
      ids = read_chat(given, served)
    else
      ids, text = read_prompt(prompt, served, given.echo or given.logprobs ~= nil)
    end
    for i = 1, given.n or 1 do
      local options = {
        max_tokens = token_budget(given, #ids, served),
        seed = given.seed and math.fmod(given.seed, SEEDS) + i - 1,
      }
      for name, value in pairs(shared) do
        options[name] = value
      end
      choices[#choices + 1] = { prompt = ids, text = text, options = options }
    end
  end
  if not given.stream then check_log_probs(choices) end
  return choices
end

return order
