-- A prompt's ids, and how many tokens may follow them.
local check = require "neap.base.check"
local dtype = require "neap.base.dtype"
local neap = require "neap.ops"
local parts = require "neap.models.parts"

local prompting = {}

local DEFAULT_TOKENS, MOST_TOKENS = 64, 2 ^ 24

---@param caller string
---@param model Module
---@param prompt any
---@return Tensor ids on the CPU
function prompting.read(caller, model, prompt)
  if type(prompt) == "string" then check.fail(caller, "it takes ids: use tok:encode(text)") end
  check.argument(caller, "the prompt", "ids", prompt)
  if not check.is_tensor(prompt) then
    prompt =
      neap.tensor(check.argument(caller, "a prompt of ids", "shape", prompt), { dtype = "int64" })
  end
  if prompt.ndim ~= 1 or not dtype.is_integer(prompt.dtype) or #prompt == 0 then
    local shape = check.shape_text(prompt.shape)
    check.fail(
      caller,
      "a prompt is %s %s; it must be a vector of one id or more",
      prompt.dtype,
      shape
    )
  end
  prompt = prompt:to("cpu"):to "int64"
  local embedding = parts.weight_of(model.tokens) -- a user's own checks its ids itself
  local vocab = embedding and #embedding or 2 ^ 31 - 1
  local low, high = prompt:min():item(), prompt:max():item()
  if low < 1 or high > vocab then
    local hint = low == 0 and " (add 1 to 0-based ids)" or ""
    check.fail(caller, "id %.14g is outside 1..%d%s", low < 1 and low or high, vocab, hint)
  end
  return prompt
end

---One prompt of `generate`, or a batch of them.
---@param model Module
---@param given any
---@return Tensor[] prompts
---@return boolean is_batch
function prompting.read_all(model, given)
  local is_batch
  if check.is_tensor(given) then
    is_batch = given.ndim == 2 and #given > 0
  else
    is_batch = type(given) == "table" and given[1] ~= nil and type(given[1]) ~= "number"
  end
  local prompts = {}
  for row = 1, is_batch and #given or 1 do
    prompts[row] = prompting.read("generate", model, is_batch and given[row] or given)
  end
  return prompts, is_batch
end

---@param caller string
---@param context integer?
---@param longest integer
---@param options table
---@param is_asked boolean whether the call itself gave `max_tokens`, which must then fit
---@return integer count of new tokens
function prompting.budget(caller, context, longest, options, is_asked)
  local limit, count = context or MOST_TOKENS, options.max_tokens
  if not count and options.max_length then
    count = options.max_length - longest
    if count < 1 then
      local message = "a prompt of %d tokens fills the max_length of %.14g; give max_tokens"
      check.fail(caller, message, longest, options.max_length)
    end
  end
  if not is_asked then count = math.min(count or DEFAULT_TOKENS, math.max(1, limit - longest)) end
  if longest + count > limit then
    local message = "a prompt of %d tokens and %.14g new ones are more than the context of %d"
    check.fail(caller, message, longest, count, limit)
  end
  return count
end

return prompting
