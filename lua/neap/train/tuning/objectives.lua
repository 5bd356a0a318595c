-- What supervised tuning, DPO and GRPO each read, and what each makes of a part of a batch.
local neap = require "neap.ops"
local records = require "neap.train.tuning.records"
local rollouts = require "neap.train.tuning.rollouts"
local train = require "neap.train"

---@class neap.Objective
---@field title string
---@field read neap.ReadRecord
---@field rates { full: number, lora: number } the default peaks
---@field batches { cpu: integer, gpu: integer } the default sizes
---@field beta number? the default, if it takes one; above 0, it needs a reference model
---@field weight fun(example: neap.Example): number in the mean that the loss is
---@field loss fun(scores: Tensor, reference: Tensor?, part: neap.Part, beta: number): Tensor, table?
---@field roll_out? fun(tuning: neap.Tuning, prompts: neap.Example[], step: integer): neap.Example[], number[]

---@param example neap.Example
---@return integer
local function learnt_tokens(example)
  local count = 0
  for _, id in ipairs(example[1]) do
    count = count + (id < 0 and 1 or 0)
  end
  return count
end

---@param scores Tensor [R, T]
---@param part neap.Part
---@return Tensor chosen [S / 2]
---@return Tensor rejected
local function pair_sums(scores, part)
  local zeros = neap.zeros_like(part.values):to(scores.dtype)
  local sums = zeros:index_add(1, part.documents:flatten(), scores:flatten())
  local both = sums:narrow(1, 1, #sums - 1):view(-1, 2)
  return both:select(2, 1), both:select(2, 2)
end

---@type table<string, neap.Objective>
local objectives = {}

objectives.supervised = {
  title = "supervised",
  read = records.supervised,
  rates = { full = 5e-5, lora = 5e-4 },
  batches = { cpu = 4, gpu = 16 },
  weight = learnt_tokens,
  loss = function(scores, _, part) return -scores:sum() * part.scale end,
}

objectives.dpo = {
  title = "DPO",
  read = records.preference,
  rates = { full = 2e-6, lora = 5e-5 },
  batches = { cpu = 4, gpu = 16 },
  beta = 0.1,
  weight = function() return 1 end,
  loss = function(scores, reference, part, beta)
    local chosen, rejected = pair_sums(scores, part)
    local old_chosen, old_rejected = pair_sums(assert(reference), part)
    local options = { beta = beta, reduction = "none" }
    local losses, margins = train.dpo_loss(chosen, rejected, old_chosen, old_rejected, options)
    local shares = part.values[{ { 1, -2, 2 } }] * part.scale
    return (losses * shares):sum(),
      { margin = (margins * shares):sum(), accuracy = (shares * margins:gt(0)):sum() }
  end,
}

objectives.grpo = {
  title = "GRPO",
  read = records.prompt,
  rates = { full = 5e-6, lora = 2e-4 },
  batches = { cpu = 2, gpu = 8 },
  beta = 0,
  weight = learnt_tokens,
  roll_out = rollouts,
  loss = function(scores, reference, part, beta)
    local options = { reference = reference, beta = beta, reduction = "sum" }
    local loss, divergence =
      train.grpo_loss(scores, part.values[part.documents], part.targets:gt(0), options)
    return loss * part.scale, { divergence = divergence and divergence * part.scale }
  end,
}

return objectives
