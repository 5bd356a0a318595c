-- model:generate: its arguments, its loop, and when each row ends.
local Decoder = require "neap.models.decoder"
local Sequence = require "neap.models.sequence"
local capabilities = require "neap.base.capabilities"
local check = require "neap.base.check"
local core = require "neap.core"
local module = require "neap.nn.module"
local neap = require "neap.ops"
local parts = require "neap.models.parts"
local prompting = require "neap.models.prompting"
local replies = require "neap.models.replies"

local evaluating = parts.evaluating

local read_options = replies.reader {}

---@param model Module
---@param prompts Tensor[]
---@param options table
---@param is_asked boolean see `prompting.budget`
---@return neap.Job
local function job_for(model, prompts, options, is_asked)
  local shortest, longest, modules = math.huge, 0, model:modules()
  for _, ids in ipairs(prompts) do
    shortest, longest = math.min(shortest, #ids), math.max(longest, #ids)
  end
  return {
    prompts = prompts,
    longest = longest,
    is_ragged = shortest < longest,
    count = prompting.budget("generate", parts.context(model), longest, options, is_asked),
    modules = modules,
    may_cache = options.cache or options.cache == nil and not parts.has_hooks(model, modules),
  }
end

---@param model Module
---@param job neap.Job
---@param sequences neap.Sequence[]
---@param options table
local function decode(model, job, sequences, options)
  local own, modules, report =
    Decoder.take(model, job), job.modules, replies.reporter(sequences, options)
  local logits, step = core.keep(core.mark(), evaluating(modules, own.start, own, job, modules))
  local is_watched = options.on_token or options.on_text -- by code that may change the model
  local runs_ahead = not is_watched and step == own.step and capabilities(logits.device).has_streams
  local function evaluate(ids) return (evaluating(modules, step, ids)) end
  replies.draw(sequences, report, logits, evaluate, runs_ahead)
  own:keep()
end

---@param model Module
---@param prompt Tensor|integer[]|(Tensor|integer[])[]
---@param given table?
---@param ... nil
---@return Tensor|Tensor[] ids that follow, on the CPU
---@return table? details
local function generate(model, prompt, given, ...)
  if not module.is_module(model) then
    check.fail("generate", "call it with a colon, as in model:generate(ids)")
  elseif select(1, ...) ~= nil then
    check.fail("generate", "argument 3 is one too many")
  end
  local options = read_options(model, given)
  local prompts, is_batch = prompting.read_all(model, prompt)
  local job = job_for(model, prompts, options, given ~= nil and given.max_tokens ~= nil)
  local least = options.min_tokens or (options.min_length or 0) - job.longest
  local sequences = {}
  for row, ids in ipairs(prompts) do
    sequences[row] = Sequence.new(options, ids, job.count, least)
  end
  if job.count > 0 then neap.no_grad(decode, model, job, sequences, options) end
  return check.conclude(true, replies.results(sequences, options, is_batch))
end
core.name_function(generate, "generate")

return generate
