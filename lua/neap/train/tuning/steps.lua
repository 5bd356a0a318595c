-- A tuning run's step and its validation, whatever the objective.
local Packer = require "neap.train.tuning.packing"
local check = require "neap.base.check"
local distributed = require "neap.distributed"
local job = require "neap.distributed.job"
local lora = require "neap.models.lora"
local neap = require "neap.ops"
local optim = require "neap.optim"
local scope = require "neap.base.scope"
local train = require "neap.train"

local SAMPLED_STEPS = 200 -- from which the sizes of parts are chosen
local REPLY_SHARES = { 0.1, 0.4, 1 } -- of the longest, since nothing says how long replies will be

local steps = {}

---@param numbers number[]
---@return number[] their sums over the ranks
local function summed(numbers)
  if job.data.size == 1 then return numbers end
  return distributed
    .all_reduce(neap.tensor(numbers, { dtype = "float64" }), { group = job.data })
    :totable()
end

---@param tuning neap.Tuning
---@return fun(part: neap.Part): Tensor, table<string, Tensor>?
local function loss_function(tuning)
  local model, reference, precision = tuning.model, tuning.reference, tuning.precision
  local loss, beta = tuning.objective.loss, tuning.beta or 0
  local function score(scorer, part)
    local options = { positions = part.positions, documents = part.documents }
    return neap.autocast(precision, scorer.log_probs, scorer, part.ids, part.targets, options)
  end
  return function(part)
    local old = reference == model and lora.without(model, neap.no_grad, score, model, part)
      or reference and neap.no_grad(score, reference, part)
    return loss(score(model, part), old or nil, part, beta)
  end
end

---@param tuning neap.Tuning
---@param indices integer[] of examples, over all ranks
---@param step integer
---@return neap.Example[] this rank's
---@return number[]? totals see rollouts.lua
local function examples_at(tuning, indices, step)
  local examples, roll_out = {}, tuning.objective.roll_out
  for i, index in ipairs((tuning.dataset:share(indices, job.data.rank))) do
    examples[i] = tuning.dataset.store:get(index)
  end
  if not roll_out then return examples end
  local replies, totals = roll_out(tuning, examples, step)
  return replies, summed(totals)
end

---@param tuning neap.Tuning
---@param examples neap.Example[]
---@return number weight of all ranks' examples
---@return integer tokens
local function weigh(tuning, examples)
  local weight, tokens = 0, 0
  for i, length in ipairs(Packer.lengths_of(examples)) do
    weight, tokens = weight + tuning.objective.weight(examples[i]), tokens + length
  end
  local totals = summed { weight, tokens }
  return totals[1], totals[2]
end

---@param tuning neap.Tuning
---@param count integer of steps
---@return integer[][] lengths that the first rank's examples may have in some of them
local function samples_of(tuning, count)
  local samples, dataset = {}, tuning.dataset
  for step = 1, math.min(count, SAMPLED_STEPS) do
    local _, lengths = dataset:share(dataset:of_step(step), 1)
    if tuning.group then
      local reply, prompts = math.ceil(tuning.reply_tokens * REPLY_SHARES[-step % 3 + 1]), lengths
      lengths = {}
      for i = 1, #prompts * tuning.group do
        lengths[i] = prompts[math.ceil(i / tuning.group)] + reply
      end
    end
    samples[step] = lengths
  end
  return samples
end

---@param tuning neap.Tuning
---@param opt Optimizer
---@param count integer of steps
---@return fun(step: integer): table
function steps.stepper(tuning, opt, count)
  local packer, most = tuning.packer, tuning.dataset.batch * 2 * (tuning.group or 1)
  local rate = optim.cosine_schedule(1, count, { warmup = math.floor(count / 10), final = 0.1 })
  local update = train.step(opt, loss_function(tuning))
  local config, recomputes = tuning.model.config, tuning.model.config.recompute
  packer:choose_sizes(samples_of(tuning, count))
  return function(step)
    local examples, totals = examples_at(tuning, tuning.dataset:of_step(step), step)
    local layouts = packer:lay_out(Packer.lengths_of(examples))
    packer:settle(layouts)
    local weight, tokens = weigh(tuning, examples)
    local scale = #layouts * job.data.size / weight -- the step takes the mean of its parts and ranks
    opt.lr_scale = rate(step)
    ---@type table<string, Tensor|number>
    local metrics = update(#layouts, function(i)
      config.recompute = recomputes or layouts[i].size > packer.capacity
      return packer:part(examples, layouts[i], most, scale)
    end)
    config.recompute = recomputes
    metrics.lr, metrics.tokens = opt.lr * opt.lr_scale, tokens
    if totals then
      metrics.reward, metrics.reply_tokens = totals[1] / totals[3], totals[2] / totals[3]
    end
    return metrics
  end
end

---The mean reward of replies to the held-out prompts, drawn with the same random numbers each time.
---@param tuning neap.Tuning
---@return neap.Metrics
local function validate_rewards(tuning)
  local indices, batch, reward, tokens = tuning.dataset:of_validation(), tuning.dataset.batch, 0, 0
  for first = 1, #indices, batch do
    local some = { unpack(indices, first, math.min(first + batch - 1, #indices)) }
    local totals = assert(select(2, examples_at(tuning, some, 2 ^ 24 + first)))
    reward, tokens = reward + totals[1], tokens + totals[2]
  end
  local count = #indices * tuning.group
  return { reward = reward / count, reply_tokens = tokens / count }
end

---@param tuning neap.Tuning
---@return neap.Metrics
function steps.validate(tuning)
  if tuning.objective.roll_out then return validate_rewards(tuning) end
  local examples = examples_at(tuning, tuning.dataset:of_validation(), 0)
  local packer, loss_of, scale = tuning.packer, loss_function(tuning), 1 / weigh(tuning, examples)
  local layouts, sums = packer:lay_out(Packer.lengths_of(examples)), {}
  local function add(layout)
    local loss, metrics = loss_of(packer:part(examples, layout, 2 * #examples + 2, scale))
    metrics = metrics or {}
    metrics.loss = loss
    for name, value in pairs(metrics) do
      sums[name] = (sums[name] or 0) + value:item()
    end
  end
  local passes = math.max(#layouts, 1) -- of which sharded ranks must all make as many
  for i = 1, job.size > 1 and job.most({ passes })[1] or passes do
    scope(add, layouts[i] or { size = 1 })
  end
  for _, name in ipairs(check.sorted_keys(sums)) do
    sums[name] = summed({ sums[name] })[1]
  end
  return sums
end

return steps
