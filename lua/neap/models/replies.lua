-- What every `generate` does with its rows: draws their tokens, reports them and gives the results.
local Sequence = require "neap.models.sequence"
local check = require "neap.base.check"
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
function replies.draw(sequences, report, logits, step)
  local placed = { dtype = "int64", device = logits.device }
  local ids = sampler.draw(sequences, logits)
  while report() do
    logits:free()
    logits = step(neap.tensor(ids, placed):unsqueeze(2))
    ids = sampler.draw(sequences, logits)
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
