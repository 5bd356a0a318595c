-- Trains a language model from nothing: from text to token files to a folder that Transformers loads.
local check = require "neap.base.check"
local data = require "neap.data"
local distributed = require "neap.distributed"
local feed = require "neap.train.feed"
local find_tokens = require "neap.train.tokens"
local machine = require "neap.train.machine"
local models = require "neap.models"
local neap = require "neap.ops"
local optim = require "neap.optim"
local sharding = require "neap.train.sharding"
local tokenizers = require "neap.tokenizer"
local train = require "neap.train"
local workspace = require "neap.train.workspace"

local BYTES_A_TOKEN = 3.5 -- a guess, until there is a tokenizer

-- A run keeps these for life, and remembers those until it is given others.
local FIXED = { "depth", "vocab", "context", "batch", "lr", "seed" }
local REMEMBERED =
  { "column", "encoding", "tokenizer", "micro_batch", "precision", "validate_steps" }

---The options, with those that were left out taken from the run that is being resumed.
---@param given table<string, any>
---@param saved table<string, any> the checkpoint's plain values
---@return table<string, any>
local function resumed_options(given, saved)
  local options, settings = setmetatable({}, { __index = given }), saved.settings
  if settings == nil then return options end
  if type(settings) ~= "table" or not settings.corpus then
    check.fail("train", "%s holds a checkpoint of another kind of job", given.out)
  end
  for _, name in ipairs(FIXED) do
    if given[name] and given[name] ~= settings[name] then
      local message =
        "%s is a run with %s = %s, not %s; leave that out to go on, or give another folder"
      check.fail("train", message, given.out, name, settings[name], given[name])
    end
    options[name] = settings[name]
  end
  for _, name in ipairs(REMEMBERED) do
    options[name] = given[name] or (saved.notes or {})[name]
  end
  options.steps = given.steps or saved.steps
  return options
end

---@param options table<string, any>
---@param tokens number
---@param vocab integer?
---@return neap.Recipe
local function recipe_for(options, tokens, vocab)
  return train.recipe {
    tokens = math.max(math.ceil(tokens), 1),
    device = options.device,
    depth = options.depth,
    vocab = vocab or options.vocab,
    context = options.context,
    batch = options.batch,
    steps = options.steps,
  }
end

---@param options table<string, any>
---@return BPE? tokenizer that the data is to be encoded with
---@return integer? vocab of the one to train, if there is none
local function tokenizer_for(options)
  if data.is_corpus(options.data) then return end
  if options.tokenizer then return tokenizers.load(options.tokenizer) end
  return nil, recipe_for(options, data.size(options.data) / BYTES_A_TOKEN).vocab
end

---@param options table<string, any>
---@param names string[]
---@return table<string, any>
local function pick(options, names)
  local picked = {}
  for _, name in ipairs(names) do
    picked[name] = options[name]
  end
  return picked
end

---@param recipe neap.Recipe
---@param corpus Corpus
---@param device string
---@return Module
local function new_model(recipe, corpus, device)
  local config = recipe.config
  config.device, config.stop = device, { corpus.separator }
  return models.Qwen3(config)
end

---Where the vocabulary is split across ranks, none gathers the logits.
---@param model Module
---@param ids Tensor
---@param targets Tensor
---@param documents Tensor
---@return Tensor
local function summed_loss(model, ids, targets, documents)
  local options = { documents = documents }
  if model.tokens.across then return model:log_probs(ids, targets, options):sum():neg() end
  return neap.cross_entropy(model(ids, options), targets, { reduction = "sum" })
end

---@param model Module
---@param optimizers Optimizer[]
---@param batches neap.Feed
---@param recipe neap.Recipe
---@param precision string
---@return fun(step: integer): table
local function stepper(model, optimizers, batches, recipe, precision)
  local corpus, tokens = batches.corpus, recipe.batch * recipe.context
  local rate = optim.trapezoid_schedule(
    1,
    recipe.steps,
    { warmup = math.min(40, math.floor(recipe.steps / 20)) }
  )
  local bits_a_nat = corpus.size / corpus.bytes / math.log(2)
  local weight = batches.parts * distributed.batch_group().size / tokens -- the last part may be padded
  local update = train.step(optimizers, function(ids, targets, documents)
    local loss = neap.autocast(precision, summed_loss, model, ids, targets, documents) * weight
    return loss, { bits_per_byte = loss * bits_a_nat }
  end)
  return function(step)
    for _, opt in ipairs(optimizers) do
      opt.lr_scale = rate(step)
    end
    local metrics = update(batches.parts, function(part) return batches:take(step, part) end)
    batches:fetch(step + 1, 1)
    metrics.lr, metrics.tokens = optimizers[1].lr * rate(step), tokens
    return metrics
  end
end

---@param given table<string, any>
---@param device string
---@param places neap.Workspace
---@return neap.Outcome
---@return Module?
---@return BPE?
local function run(given, device, places)
  local options = resumed_options(given, places.saved)
  options.device, options.lr, options.seed = device, options.lr or 0.02, options.seed or 1
  local tokenizer, vocab = tokenizer_for(options)
  local corpus, signal = find_tokens {
    options = options,
    folder = places.corpus,
    fingerprint = (places.saved.settings or {}).corpus,
    tokenizer = tokenizer,
    vocab = vocab,
    tell = function(event)
      if distributed.rank() == 1 and given.on_event then given.on_event(event) end
    end,
  }
  if not corpus then return { step = places.saved.step or 0, signal = signal } end
  local recipe, precision =
    recipe_for(options, corpus.size, corpus.tokenizer.size),
    machine.precision(device, options.precision)
  options.depth, options.vocab, options.context, options.batch =
    recipe.depth, options.vocab or vocab or corpus.tokenizer.size, recipe.context, recipe.batch
  local settings = pick(options, FIXED)
  settings.corpus = corpus.fingerprint

  neap.seed(options.seed)
  local model = sharding.make(options, new_model, recipe, corpus, device)
  local optimizers = train.optimizers(model, { lr = options.lr })
  distributed.parallel(model, optimizers, (sharding.read(options)))
  local most = machine.tokens_a_pass(
    device,
    precision,
    recipe.config,
    recipe.parameters * sharding.share(options)
  ) / recipe.context
  local batches = feed.new(corpus, recipe, options.micro_batch or most, options.seed, device)
  local summary = "depth %d, %d steps of %d × %d tokens from %.0f, in %s"
  summary =
    summary:format(recipe.depth, recipe.steps, recipe.batch, recipe.context, corpus.size, precision)
  local outcome = train.loop {
    model = model,
    steps = recipe.steps,
    step = stepper(model, optimizers, batches, recipe, precision),
    validate = batches:validator(model, precision),
    validate_steps = options.validate_steps or machine.validate_steps(recipe.steps),
    checkpoint = places.checkpoint,
    state = { model = model, muon = optimizers[1], adamw = optimizers[2] },
    settings = settings,
    notes = pick(options, REMEMBERED),
    save_seconds = options.save_seconds,
    on_save = function() models.save(places.model, model, { tokenizer = corpus.tokenizer }) end,
    log = options.log or places.logs,
    peak = distributed.size() * machine.peak(device, precision) / recipe.operations,
    summary = machine.describe(model, summary, device),
    on_event = given.on_event,
  }
  return outcome, model, corpus.tokenizer
end

---@param given table<string, any> see `train.pretrain`
---@return neap.Outcome
---@return Module?
---@return BPE?
return function(given)
  if given.tokenizer and given.vocab then
    check.fail("train", "give a tokenizer or a vocab, not both")
  end
  if (given.tokenizer or given.vocab) and data.is_corpus(given.data) then
    check.fail("train", "%s is prepared, so it has its own tokenizer", given.data)
  end
  local device = machine.device(given.device)
  machine.precision(device, given.precision)
  sharding.read(given)
  data.size(given.data) -- a wrong path makes no folder
  return workspace(given.out, given.data, function(places) return run(given, device, places) end)
end
