-- Whole jobs on language models, and the parts that they are made of. Each loads on first use.
local check = require "neap.base.check"
local define = require "neap.base.define"

local train = {}

---A job runs for long and calls its user's code, so unlike `define` this frees nothing at its end.
---@param name string which is also its file's
---@param signature string see `check.signature`
---@param options table<string, any> see `check.options`
---@param required string? the options that must be given, apart by spaces
---@return function
local function job(name, signature, options, required)
  local title, read = "train." .. name, nil
  local function public(...)
    read = read or check.signature(title, signature, options)
    local given = select(-1, read(...))
    for key in (required or ""):gmatch "%S+" do
      if given[key] == nil then check.fail(title, "the option %s is missing", key) end
    end
    return check.conclude(true, require("neap.train." .. name)(read(...)))
  end
  return public
end

---@type fun(options: table<string, any>): neap.Outcome
train.loop = job("loop", "", {
  model = { "table" },
  steps = { "size" },
  step = { "callable" },
  validate = { "callable" },
  validate_steps = { "size" },
  validate_first = false,
  checkpoint = { "string" },
  state = { "table" },
  settings = { "table" },
  notes = { "table" },
  save_seconds = { "amount", 600 },
  save_steps = { "size" },
  on_save = { "callable" },
  log = { "string" },
  peak = { "amount" },
  summary = { "string" },
  on_event = { "callable" },
}, "model steps step")

---@type fun(options: table<string, any>): neap.Metrics
train.evaluate = job("evaluate", "", {
  model = { "table" },
  tokenizer = { "table" },
  data = { "string" },
  column = { "string" },
  encoding = { "string" },
  context = { "size" },
  limit = { "size" },
  first_answer = { "count", 0 },
  precision = { "string" },
  on_event = { "callable" },
}, "model tokenizer data")

---@type fun(optimizers: Optimizer|Optimizer[], loss_of: function, options: { clip: number? }?): neap.TrainStep
train.step = job("step", "optimizers:table loss_of:callable", { clip = { "amount", 1 } })

---@type fun(options: table<string, any>): neap.Recipe
train.recipe = job("recipe", "", {
  tokens = { "size" },
  device = "cpu",
  depth = { "size" },
  vocab = { "size" },
  context = { "size" },
  batch = { "size" },
  steps = { "size" },
}, "tokens")

---@type fun(model: Module, options: { lr: number?, weight_decay: number? }?): Optimizer[]
train.optimizers =
  job("optimizers", "model:table", { lr = { "amount", 0.02 }, weight_decay = { "amount", 0.01 } })

-- What pretraining and fine-tuning both take.
local RUN_OPTIONS = {
  out = { "string" },
  column = { "string" },
  encoding = { "string" },
  context = { "size" },
  batch = { "size" },
  steps = { "size" },
  lr = { "amount" },
  precision = { "string" },
  device = { "string" },
  shard = false,
  shard_weights = false,
  tensor_parallel = { "size" },
  replicas = { "size" },
  log = { "string" },
  save_seconds = { "amount" },
  validate_steps = { "size" },
  on_event = { "callable" },
}

---@param own table<string, any>
---@return table<string, any>
local function run_options(own)
  for name, option in pairs(RUN_OPTIONS) do
    own[name] = option
  end
  return own
end

---@type fun(options: table<string, any>): neap.Outcome, Module?, BPE?
train.pretrain = job(
  "pretrain",
  "",
  run_options {
    data = { "string" },
    tokenizer = { "string" },
    depth = { "size" },
    vocab = { "size" },
    micro_batch = { "size" },
    seed = { "count" },
  },
  "data out"
)

---@type fun(options: table<string, any>): neap.Outcome, Module, BPE
train.finetune = job(
  "finetune",
  "",
  run_options {
    model = { "source" },
    data = { "source" },
    tokenizer = { "table" },
    reference = { "table" },
    format = "auto",
    long_rows = "skip",
    held_out = { "count" },
    shuffle = true,
    lora = { "size" },
    lora_alpha = { "amount" },
    lora_dropout = { "share" },
    lora_targets = { "table" },
    merge = false,
    reward = { "callable" },
    group = { "size" },
    max_tokens = { "size" },
    beta = { "amount" },
    pass_tokens = { "size" },
    epochs = { "amount" },
    seed = { "count", 1 },
  },
  "model data"
)

---@param name string in losses.lua
---@param signature string
---@param options table<string, any>
---@return function
local function formula(name, signature, options)
  local function body(...) return require("neap.train.losses")[name](...) end
  return define("train." .. name, signature, options, body)
end

---@type fun(chosen: Tensor, rejected: Tensor, reference_chosen: Tensor, reference_rejected: Tensor, options: { beta: number?, reduction: string? }?): Tensor, Tensor
train.dpo_loss = formula(
  "dpo_loss",
  "chosen rejected reference_chosen reference_rejected",
  { beta = { "amount", 0.1 }, reduction = "mean" }
)

---@type fun(rewards: Tensor): Tensor
train.advantages = formula("advantages", "rewards", {})

---@type fun(log_probs: Tensor, advantages: Tensor, mask: Tensor, options: table<string, any>?): Tensor, Tensor?
train.grpo_loss = formula("grpo_loss", "log_probs advantages mask", {
  old = { "tensor" },
  reference = { "tensor" },
  beta = { "amount", 0 },
  epsilon = { "share", 0.2 },
  reduction = "mean",
})

return train
