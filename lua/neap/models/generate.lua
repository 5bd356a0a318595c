-- model:generate: its arguments, its loop, and when each row ends.
local check = require "neap.base.check"
local core = require "neap.core"
local decoder = require "neap.models.decoder"
local dtype = require "neap.base.dtype"
local module = require "neap.nn.module"
local neap = require "neap"

local DEFAULT_TOKENS, MOST_TOKENS = 64, 2 ^ 24
local GPU_STEPS_UNREAD = 8 -- how far a GPU runs ahead of the host, when nobody is watching
local INT64 = { dtype = "int64" }

local read_options = check.options("generate", {
  max_tokens = { "count" },
  temperature = { "amount" },
  top_k = { "size" },
  top_p = { "share" },
  stop = { "wholes" },
  on_token = { "callable" },
})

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
---@param wanted integer?
---@return integer count of new tokens
local function token_budget(context, longest, wanted)
  local limit = context or MOST_TOKENS
  local count = wanted or math.max(1, math.min(DEFAULT_TOKENS, limit - longest))
  if longest + count > limit then
    local message = "a prompt of %d tokens and %.14g new ones are more than the context of %d"
    check.fail("generate", message, longest, count, limit)
  end
  return count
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

---@param model Module
---@param prompts Tensor[]
---@param options table
---@param collect fun(ids: integer[]): boolean
local function decode(model, prompts, options, collect)
  local shortest, longest = math.huge, 0
  for _, ids in ipairs(prompts) do
    shortest, longest = math.min(shortest, #ids), math.max(longest, #ids)
  end
  local count = token_budget(model.config.context, longest, options.max_tokens)
  if count == 0 then return end
  local own = decoder.take(model, #prompts, longest + count, shortest < longest, options)
  local ids = core.keep(core.mark(), own.start(prompts, longest))
  local most_unread = (ids.device == "cpu" or options.on_token) and 1 or GPU_STEPS_UNREAD
  local unread, is_open = {}, true
  for made = 1, count do
    ids = made > 1 and own.step(ids) or ids
    unread[#unread + 1] = ids
    if #unread == most_unread or made == count then
      for _, each in ipairs(neap.stack(unread):squeeze(3):totable()) do
        is_open = is_open and collect(each)
      end
      unread = {}
    end
    if not is_open then break end
  end
  decoder.keep(model, own)
end

---Calls `fn(...)` with no gradients and no dropout.
---@param model Module
---@param fn function
---@param ... any
local function evaluating(model, fn, ...)
  local modules, was_training = model:modules(), {}
  for i, part in ipairs(modules) do
    was_training[i], part.training = part.training, false
  end
  local ok, problem = pcall(neap.no_grad, fn, ...)
  for i, part in ipairs(modules) do
    part.training = was_training[i]
  end
  if not ok then error(problem, 0) end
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
  local options, vocab = read_options(given), model.config.vocab
  local prompts, is_batch = read_prompts(prompt, vocab)
  local stop = options.stop or model.config.stop or {}
  stop = type(stop) == "number" and { stop } or stop
  if #stop > 0 then read_prompt(stop, vocab) end
  local outputs = {}
  for row in ipairs(prompts) do
    outputs[row] = {}
  end
  evaluating(model, decode, model, prompts, options, collector(outputs, stop, options.on_token))
  for row, ids in ipairs(outputs) do
    outputs[row] = neap.tensor(ids, INT64)
  end
  return is_batch and outputs or outputs[1]
end
core.name_function(generate, "generate")

return generate
