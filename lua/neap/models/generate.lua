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

local GPU_STEPS_UNREAD = 8 -- how far a GPU runs ahead of the host, when nobody is watching

local read_options = replies.reader {}

---@param model Module
---@param prompts Tensor[]
---@param options table
---@param is_asked boolean see `prompting.budget`
---@return neap.Job
local function job_for(model, prompts, options, is_asked)
  local shortest, longest = math.huge, 0
  for _, ids in ipairs(prompts) do
    shortest, longest = math.min(shortest, #ids), math.max(longest, #ids)
  end
  return {
    prompts = prompts,
    longest = longest,
    is_ragged = shortest < longest,
    count = prompting.budget("generate", parts.context(model), longest, options, is_asked),
    may_cache = options.cache or options.cache == nil and not parts.has_hooks(model),
  }
end

---Greedy rows that nobody watches need no word from the host, so a GPU runs ahead of it.
---@param ids Tensor [B, 1], the first
---@param step fun(ids: Tensor): Tensor
---@param sequences neap.Sequence[]
---@param report fun(): boolean
local function run_ahead(ids, step, sequences, report)
  local unread, count = {}, sequences[1].count
  for made = 1, count do
    ids = made > 1 and step(ids) or ids
    unread[#unread + 1] = ids
    if #unread == GPU_STEPS_UNREAD or made == count then
      for _, each in ipairs(neap.stack(unread):squeeze(3):totable()) do
        for row, id in ipairs(each) do
          sequences[row]:push(id)
        end
      end
      if not report() then return end
      unread = {}
    end
  end
end

---@param model Module
---@param job neap.Job
---@param sequences neap.Sequence[]
---@param options table
local function decode(model, job, sequences, options)
  local own, modules, report =
    Decoder.take(model, job), model:modules(), replies.reporter(sequences, options)
  local logits, step = core.keep(core.mark(), evaluating(modules, own.start, own, job, modules))
  local is_alone = sequences[1].is_plain and not (options.on_token or options.on_text)
  if is_alone and step == own.step and capabilities(logits.device).has_streams then
    local function greedy_step(ids) return evaluating(modules, own.greedy_step, ids) end
    run_ahead(logits:argmax(-1):unsqueeze(-1), greedy_step, sequences, report)
  else
    replies.draw(sequences, report, logits, function(ids) return evaluating(modules, step, ids) end)
  end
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
