-- What every `generate` does with its rows: draws their tokens, reports them and gives the results.
local Sequence = require "neap.models.sequence"
local check = require "neap.base.check"
local core = require "neap.core"
local neap = require "neap.ops"
local sampler = require "neap.models.sampler"

local replies = {}

---@param extra table<string, any> options beside those of every `generate`
---@return fun(model: Module, given: table?): table
function replies.reader(extra)
  extra.on_token, extra.on_text = { "callable" }, { "callable" }
  extra.cache, extra.details = { "boolean" }, { "boolean" }
  return Sequence.reader("generate", extra)
end

---Makes the function that reports what each step has added, and says whether any row wants more.
---@param sequences neap.Sequence[]
---@param options table
---@return fun(): boolean
function replies.reporter(sequences, options)
  local on_token, on_text, told = options.on_token, options.on_text, {}
  return function()
    local is_open = false
    for row, sequence in ipairs(sequences) do
      if sequence.failure then check.fail("generate", "%s", sequence.failure) end
      if on_token and #sequence.ids > (told[row] or 0) then
        told[row] = #sequence.ids
        if on_token(sequence.ids[told[row]], row) == false then sequence:finish() end
      end
      local text = on_text and sequence:take_text() or ""
      if text ~= "" then on_text(text, row) end
      is_open = is_open or not sequence.finish_reason
    end
    return is_open
  end
end

---Draws until every row has ended.
---@param sequences neap.Sequence[]
---@param report fun(): boolean
---@param logits Tensor [B, V], the first
---@param step neap.Step
---@param runs_ahead boolean? a step may start before its ids are reported, and turn out unneeded
function replies.draw(sequences, report, logits, step, runs_ahead)
  local placed, following = { dtype = "int64", device = logits.device }, nil
  local function go_on(ids) following = core.pin(step(ids)) end
  while true do
    local is_needed = runs_ahead and select(2, sampler.will_go_on(sequences))
    local ids = sampler.draw(sequences, logits, is_needed and go_on or nil)
    logits:free()
    if not report() then return following and following:free() end
    logits, following = following or step(neap.tensor(ids, placed):unsqueeze(2)), nil
  end
end

---@param sequences neap.Sequence[]
---@param options table
---@param is_batch boolean
---@return Tensor|Tensor[] ids on the CPU
---@return table? details
function replies.results(sequences, options, is_batch)
  local outputs, details = {}, {}
  for row, sequence in ipairs(sequences) do
    outputs[row], details[row] = neap.tensor(sequence.ids, { dtype = "int64" }), sequence:details()
  end
  if not (options.details or options.log_probs) then return is_batch and outputs or outputs[1] end
  return is_batch and outputs or outputs[1], is_batch and details or details[1]
end

return replies
