-- model:generate: its arguments, its loop, and when each row ends.
local Decoder = require "neap.models.decoder"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local dtype = require "neap.base.dtype"
local generation = require "neap.models.generation"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"

local DEFAULT_TOKENS, MOST_TOKENS = 64, 2 ^ 24
local GPU_STEPS_UNREAD = 8 -- how far a GPU runs ahead of the host, when nobody is watching
local INT64 = { dtype = "int64" }

local OPTIONS = generation.options()
OPTIONS.stop, OPTIONS.on_token, OPTIONS.cache = { "wholes" }, { "callable" }, { "boolean" }
local read_options = check.options("generate", OPTIONS)

---@param prompt any
---@param vocab integer
---@return Tensor ids on the CPU
local function read_prompt(prompt, vocab)
  if not check.is_tensor(prompt) then
    prompt = neap.tensor(check.argument("generate", "a prompt of ids", "shape", prompt), INT64)
  end
  if prompt.ndim ~= 1 or not dtype.is_integer(prompt.dtype) or #prompt == 0 then
    local shape = check.shape_text(prompt.shape)
    check.fail(
      "generate",
      "a prompt is %s %s; it must be a vector of one id or more",
      prompt.dtype,
      shape
    )
  end
  prompt = prompt:to("cpu"):to "int64"
  local low, high = prompt:min():item(), prompt:max():item()
  if low < 1 or high > vocab then
    local hint = low == 0 and " (add 1 to 0-based ids)" or ""
    check.fail("generate", "id %.14g is outside 1..%d%s", low < 1 and low or high, vocab, hint)
  end
  return prompt
end

---@param given any
---@param vocab integer
---@return Tensor[] prompts
---@return boolean is_batch
local function read_prompts(given, vocab)
  if type(given) == "string" then check.fail("generate", "it takes ids: use tok:encode(text)") end
  check.argument("generate", "the prompt", "ids", given)
  local is_batch
  if check.is_tensor(given) then
    is_batch = given.ndim == 2 and #given > 0
  else
    is_batch = given[1] ~= nil and type(given[1]) ~= "number"
  end
  local prompts = {}
  for row = 1, is_batch and #given or 1 do
    prompts[row] = read_prompt(is_batch and given[row] or given, vocab)
  end
  return prompts, is_batch
end

---@param context integer?
---@param longest integer
---@param options table
---@param is_asked boolean whether the call itself gave `max_tokens`, which must then fit
---@return integer count of new tokens
local function token_budget(context, longest, options, is_asked)
  local limit, count = context or MOST_TOKENS, options.max_tokens
  if not count and options.max_length then
    count = options.max_length - longest
    if count < 1 then
      local message = "a prompt of %d tokens fills the max_length of %.14g; give max_tokens"
      check.fail("generate", message, longest, options.max_length)
    end
  end
  if not is_asked then count = math.min(count or DEFAULT_TOKENS, math.max(1, limit - longest)) end
  if longest + count > limit then
    local message = "a prompt of %d tokens and %.14g new ones are more than the context of %d"
    check.fail("generate", message, longest, count, limit)
  end
  return count
end

---@param model Module
---@param prompts Tensor[]
---@param options table
---@param is_asked boolean see `token_budget`
---@return neap.Job
local function job_for(model, prompts, options, is_asked)
  local shortest, longest = math.huge, 0
  for _, ids in ipairs(prompts) do
    shortest, longest = math.min(shortest, #ids), math.max(longest, #ids)
  end
  local least = options.min_tokens or (options.min_length or 0) - longest
  return {
    prompts = prompts,
    longest = longest,
    is_ragged = shortest < longest,
    count = token_budget(parts.context(model), longest, options, is_asked),
    least = least,
    may_cache = options.cache or options.cache == nil and not parts.has_hooks(model),
    sampling = {
      temperature = options.temperature,
      top_k = options.top_k,
      top_p = options.top_p or 1,
      min_p = options.min_p or 0,
      repetition_penalty = options.repetition_penalty or 1,
      no_repeat_ngram_size = options.no_repeat_ngram_size or 0,
      suppress_tokens = options.suppress_tokens or {},
      held_back = least > 0 and options.stop or {},
    },
  }
end

---Makes the function that takes each step's ids, and says whether any row wants more.
---@param outputs integer[][] one for each row, to be filled
---@param stop integer[]
---@param on_token function?
---@return fun(ids: integer[]): boolean
local function collector(outputs, stop, on_token)
  local is_stop, has_ended, open = {}, {}, #outputs
  for _, id in ipairs(stop) do
    is_stop[id] = true
  end
  return function(ids)
    for row, id in ipairs(ids) do
      if not has_ended[row] then
        if not is_stop[id] then table.insert(outputs[row], id) end
        has_ended[row] = is_stop[id] or on_token and on_token(id, row) == false
        open = has_ended[row] and open - 1 or open
      end
    end
    return open > 0
  end
end

---Calls `fn(...)` with no dropout. The modules are as they were whenever `on_token` runs, so it may
---yield to a coroutine that trains them or generates too, and need never be resumed.
---@param modules Module[]
---@param fn function
---@param ... any
---@return any, any
local function evaluating(modules, fn, ...)
  local training = {}
  for i = 1, #modules do
    if modules[i].training then
      training[#training + 1], modules[i].training = modules[i], false
    end
  end
  local ok, first, second = pcall(fn, ...)
  for i = 1, #training do
    training[i].training = true
  end
  return check.conclude(ok, first, second)
end

---@param model Module
---@param job neap.Job
---@param is_watched boolean
---@param collect fun(ids: integer[]): boolean
local function decode(model, job, is_watched, collect)
  local own, modules = Decoder.take(model, job), model:modules()
  local ids, step = core.keep(core.mark(), evaluating(modules, own.start, own, job, modules))
  local runs_ahead = capabilities(ids.device).has_streams and not is_watched
  local most_unread = runs_ahead and GPU_STEPS_UNREAD or 1
  local unread, is_open = {}, true
  for made = 1, job.count do
    ids = made > 1 and evaluating(modules, step, ids) or ids
    unread[#unread + 1] = ids
    if #unread == most_unread or made == job.count then
      for _, each in ipairs(neap.stack(unread):squeeze(3):totable()) do
        is_open = is_open and collect(each)
      end
      unread = {}
    end
    if not is_open then break end
  end
  own:keep()
end

---@param model Module
---@param prompt Tensor|integer[]|(Tensor|integer[])[]
---@param given table?
---@param ... nil
---@return Tensor|Tensor[] ids that follow, on the CPU
local function generate(model, prompt, given, ...)
  if not module.is_module(model) then
    check.fail("generate", "call it with a colon, as in model:generate(ids)")
  elseif ... ~= nil then
    check.fail("generate", "argument 3 is one too many")
  end
  local options = generation.settle(model, read_options(given))
  local embedding = parts.weight_of(model.tokens) -- a user's own checks its ids itself
  local vocab = embedding and #embedding or 2 ^ 31 - 1
  local prompts, is_batch = read_prompts(prompt, vocab)
  local stop = options.stop or model.config.stop or {}
  options.stop = type(stop) == "number" and { stop } or stop
  for _, ids in ipairs { options.stop, options.suppress_tokens } do
    if #ids > 0 then read_prompt(ids, vocab) end
  end
  local job, outputs =
    job_for(model, prompts, options, given ~= nil and given.max_tokens ~= nil), {}
  for row in ipairs(prompts) do
    outputs[row] = {}
  end
  local collect = collector(outputs, options.stop, options.on_token)
  if job.count > 0 then neap.no_grad(decode, model, job, options.on_token ~= nil, collect) end
  for row, ids in ipairs(outputs) do
    outputs[row] = neap.tensor(ids, INT64)
  end
  return is_batch and outputs or outputs[1]
end
core.name_function(generate, "generate")

return generate
