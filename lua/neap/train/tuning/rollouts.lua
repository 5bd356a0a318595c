-- GRPO's examples: a group of replies that the model draws for each prompt, with their advantages.
local check = require "neap.base.check"
local core = require "neap.core"
local job = require "neap.distributed.job"
local neap = require "neap.ops"
local seeded = require "neap.train.tuning.seeded"
local train = require "neap.train"
local turns = require "neap.tokenizer.turns"

---@param model Module
---@return table<integer, boolean>
local function stops_of(model)
  local is_stop = {}
  for _, id in ipairs(turns.stops(model)) do
    is_stop[id] = true
  end
  return is_stop
end

---Draws from the model's own distribution, whatever its settings for `generate` are, since the loss
---takes the replies to have come from that.
---@param tuning neap.Tuning
---@param prompts integer[][]
---@return Tensor[] replies with the tokens that ended them
local function draw(tuning, prompts)
  local model, is_stop = tuning.model, stops_of(tuning.model)
  local own = model.config.generation
  model.config.generation = nil
  local ok, replies = pcall(neap.autocast, tuning.precision, model.generate, model, prompts, {
    max_tokens = tuning.reply_tokens,
    temperature = 1,
    stop = {},
    on_token = function(id) return not is_stop[id] end,
  })
  model.config.generation = own
  return check.conclude(ok, replies)
end

---@param tuning neap.Tuning
---@param reply Tensor
---@param prompt neap.Example
---@return number
local function reward_of(tuning, reply, prompt)
  local noted, place = core.parse_json(prompt.note, nil, {}, {}), prompt.place
  local record = type(noted) == "number" and tuning.options.data[noted] or noted
  if stops_of(tuning.model)[reply:item(-1)] then reply = reply:narrow(1, 1, #reply - 1) end
  local text = tuning.speech.tok:decode(reply, { skip_special_tokens = true })
  local ok, reward = pcall(tuning.options.reward, text, record)
  if not ok then check.fail("finetune", "the reward failed on %s: %s", place, tostring(reward)) end
  reward = type(reward) == "boolean" and (reward and 1 or 0) or reward
  if type(reward) ~= "number" or reward - reward ~= 0 then
    local message = "the reward on %s is %s; it must be a finite number"
    check.fail("finetune", message, place, check.describe(reward))
  end
  return reward
end

---@param tuning neap.Tuning
---@param given neap.Example[] this rank's prompts
---@param step integer which with the rank decides the draws
---@return neap.Example[]
---@return number[] totals of the rewards and of the replies' tokens, and how many there are
return function(tuning, given, step)
  local group, prompts, examples, rewards, totals = assert(tuning.group), {}, {}, {}, { 0, 0, 0 }
  if not given[1] then return examples, totals end
  for i = 1, #given * group do
    prompts[i] = given[math.ceil(i / group)][1]
  end
  local replies = seeded(tuning.options.seed, step * job.size + job.rank, draw, tuning, prompts)
  for i, reply in ipairs(replies) do
    rewards[i] = reward_of(tuning, reply, given[math.ceil(i / group)])
    examples[i] =
      { neap.cat({ neap.tensor(prompts[i], { dtype = "int64" }), reply:neg() }):totable() }
    totals = { totals[1] + rewards[i], totals[2] + #reply, i }
  end
  local groups = neap.tensor(rewards, { dtype = "float64" }):view(-1, group)
  for i, advantage in ipairs(train.advantages(groups):flatten():totable()) do
    examples[i].value = advantage
  end
  return examples, totals
end
